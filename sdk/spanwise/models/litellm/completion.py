"""Any provider, through plain `litellm.acompletion`."""

import asyncio
import importlib
import os
import sys
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import msgspec

from spanwise.errors import ModelFailure, import_extra
from spanwise.models.authentication import missing_key
from spanwise.models.base import ProviderModel, settings_if_changed
from spanwise.models.codecs.anthropic import fit_thinking, has_thinking_budget
from spanwise.models.codecs.chat import ChatDecoder, ChatEncoder, Chunk
from spanwise.models.codecs.decoder import Json, read_usage
from spanwise.models.failures import cut_stream
from spanwise.models.litellm.clients import NATIVE_PREFIXES, NO_TIMEOUT, connection, without_openais_headers
from spanwise.models.litellm.exceptions import classify_exception
from spanwise.models.litellm.loader import litellm
from spanwise.models.litellm.questions import map_parameters
from spanwise.models.litellm.tap import Tap
from spanwise.models.protocol import ModelOutputEvent, ModelRequest, ModelResponse
from spanwise.models.sse import event_too_large
from spanwise.usage import UNREPORTED, Usage

_OPENAI_PREFIXES = ("openai", "custom_openai", "text-completion-openai", "aiohttp_openai")
GENERIC_PREFIXES = (*_OPENAI_PREFIXES, "hosted_vllm", "litellm_proxy")
# With no key of their own, litellm would send OPENAI_API_KEY to these, besides those that it lists as compatible.
_MAY_GET_OPENAIS_KEY = (*GENERIC_PREFIXES, "volcengine", "anyscale", "nebius", "wandb", "clarifai", "baseten")
# These sign in by other means.
_NEEDS_NO_KEY = ("azure", "github_copilot", "chatgpt", "bedrock")
_TAKES_SCHEMA = (*GENERIC_PREFIXES, "openrouter", "azure", "ollama_chat")
# litellm calls all reasoning text `reasoning_content`, a field that only these providers take in a request.
_TAKES_REASONING_TEXT = (*GENERIC_PREFIXES, "deepseek", "moonshot", "zai", "minimax")
_NO_PROVIDER_TOOLS = (
    "This model goes through litellm.acompletion, which may drop a provider's tool without a word. "
    "Use the provider's own factory, or give this model litellm's web_search_options or tools as an option."
)
# litellm imports these during its first call, which would stall the loop.
_LAZY_MODULES = (
    "openai.resources.chat",
    "anyio._backends._asyncio",
    "litellm.litellm_core_utils.logging_callback_manager",
    "litellm.llms.github_copilot.per_user_auth",
    "litellm.proxy.spend_tracking.savings",
)


@cache
def _warm_up() -> None:
    litellm()
    for name in _LAZY_MODULES:
        # Only a head start, so it does not matter if one has been renamed.
        with suppress(ImportError):
            importlib.import_module(name)


class LitellmModel(ProviderModel):
    @property
    def _prefix(self) -> str:
        return self._route.provider.litellm_prefix

    @property
    def _litellm_name(self) -> str:
        return f"{self._prefix}/{self.name}"

    async def prepare(self) -> None:
        route, prefix = self._route, self._prefix
        await route.authentication.prepare()
        # It raises if the provider's variable holds a bad URL.
        route.endpoint.address()
        if not self._is_prepared:
            await asyncio.to_thread(_warm_up)
            if prefix not in litellm().provider_list:
                raise ModelFailure("client", f'litellm has no provider "{prefix}". Write the model as provider:name.')
            if prefix == "vertex_ai":
                await asyncio.to_thread(import_extra, "google.auth", "vertex")
            await self._look_up()
            self._is_prepared = True
        if (
            route.authentication.is_set()
            or self._key_from_environment()
            or route.endpoint.given
            or prefix.startswith(_NEEDS_NO_KEY)
        ):
            return
        missing = litellm().validate_environment(self._litellm_name)["missing_keys"]
        if self._may_get_openais_key():
            missing = [name for name in missing if name.endswith("_API_KEY")] or [f"{prefix.upper()}_API_KEY"]
        # Cloud credentials have sources that this cannot see, such as roles, so only plain keys are required.
        if missing and all(name.endswith("_API_KEY") for name in missing):
            raise missing_key(missing)

    def _may_get_openais_key(self) -> bool:
        prefix = self._prefix
        listed = (
            prefix in _MAY_GET_OPENAIS_KEY
            or prefix in litellm().openai_compatible_providers
            or "ft:gpt-3.5" in self.name
        )
        return listed and not prefix.startswith(_NEEDS_NO_KEY)

    def _key_from_environment(self) -> str | None:
        """The provider's own key or a placeholder, wherever litellm would otherwise use OpenAI's."""
        if not self._may_get_openais_key():
            return None
        prefix, base_url = self._prefix, self._route.endpoint.given
        if prefix in _OPENAI_PREFIXES:
            return "no-key" if base_url else os.environ.get("OPENAI_API_KEY") or litellm().api_key
        key = litellm().get_llm_provider(self._litellm_name, api_base=base_url)[2]
        own_server = base_url or (prefix in GENERIC_PREFIXES and f"{prefix.upper()}_API_BASE" in os.environ)
        return key or os.environ.get(f"{prefix.upper()}_API_KEY") or ("no-key" if own_server else None)

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ModelOutputEvent, None]:
        key, stream, tap, quirks = None, None, None, self._quirks
        # A run inside an `except` block has that exception at the end of every chain.
        callers_error = sys.exception()
        try:
            if not self._is_prepared:
                await self.prepare()
            key = await self._route.authentication.key() or self._key_from_environment()
            if request.provider_tools:
                raise ModelFailure("unsupported_tool", _NO_PROVIDER_TOOLS)
            encoder = ChatEncoder(self._dialect(request), self._with_forced_call_in_words(request))
            body = await encoder.body(self._envelope(encoder))
            sent = encoder.sent_settings(body)
            if has_thinking_budget(body):
                sent = replace(sent, reasoning_effort=encoder.dialect.effort)
            if settings := settings_if_changed(sent, request):
                yield settings
            decoder = ChatDecoder(encoder.origin())
            decoder.keeps_reasoning_text = self._prefix in _TAKES_REASONING_TEXT
            stream = await litellm().acompletion(**await self._arguments(body, key))
            if stream.completion_stream is None:
                await stream.fetch_stream()
            # litellm would take a repetitive answer, such as a table of zeros, for a broken stream.
            stream.raise_on_model_repetition = lambda: None
            tap = Tap(stream.completion_stream, encoder.origin())
            try:
                async for chunk in stream:
                    tap.bytes_since_chunk = 0
                    decoder.read(_read_chunk(chunk))
                    for delta in decoder.take():
                        yield delta
            except Exception:
                # litellm refuses some answers that are whole, such as one with no finish reason.
                if not tap.shows_whole(decoder):
                    raise
            decoder.close_part()
            for delta in decoder.take():
                yield delta
            response = _response(decoder, stream, tap)
        except Exception as error:
            cause = error if isinstance(error, ModelFailure) else classify_exception(error, callers_error)
            if tap and tap.overflowed:
                cause = event_too_large()
            failure = self._reportable(cause, key, _usage(stream, tap) if tap else UNREPORTED, quirks)
        else:
            response.usage = await self._billed(response.usage, tap.decoder or decoder)
            yield response
            return
        finally:
            # Closing some of litellm's streams leaves their response open.
            for closable in filter(None, (stream, tap.response if tap else None)):
                with suppress(Exception):
                    await closable.aclose()
        # Raised outside the `except` block, so that litellm's exception, with the key and prompt, is not chained to it.
        raise failure

    def _envelope(self, encoder: ChatEncoder) -> Json:
        request, prefix = encoder.request, self._prefix
        holds_to_schema = prefix in _TAKES_SCHEMA and not self._is_claude and not request.tools
        fitted = self._fit(request, holds_to_schema=holds_to_schema)
        parameters = fitted.parameters
        # An agent's fallbacks share their settings, so one that this model does not take is left out.
        shared = (parameters.keys() & {"reasoning_effort", "parallel_tool_calls"}) - self._route.options.keys()
        if shared:
            for name in shared.difference(litellm().get_supported_openai_params(self.name, prefix) or ()):
                del parameters[name]
        asked: Json = {name: parameters[name] for name in ("temperature", "reasoning_effort") if name in parameters}
        taken = map_parameters(prefix, self.name, asked) if asked else {}
        if "temperature" not in taken:
            parameters.pop("temperature", None)
        if self._is_claude and prefix in ("anthropic", "vertex_ai", "bedrock"):
            if "thinking" in taken:
                parameters.setdefault("thinking", taken["thinking"])
            if has_thinking_budget(parameters):
                parameters.pop("reasoning_effort", None)
                if encoder.continues_unsigned_turn():
                    del parameters["thinking"]
            fit_thinking(parameters)
        return encoder.envelope(parameters, fitted.tools, fitted.output)

    async def _arguments(self, body: Json, key: str | None) -> Json:
        prefix, endpoint = self._prefix, self._route.endpoint
        headers: Json = dict(self._route.headers)
        # To litellm, a provider such as Tributary is only OpenAI at another address.
        is_openai_compatible = prefix == "openai" and self.provider != "openai"
        base_url = endpoint.custom_url() or (endpoint.provider.default_url if is_openai_compatible else None)
        if prefix == "azure" or (self._may_get_openais_key() and (base_url or prefix not in _OPENAI_PREFIXES)):
            headers = without_openais_headers(headers, key)
        return {
            "model": self._litellm_name,
            "api_key": key,
            **await connection(prefix, base_url, key),
            "extra_headers": headers or None,
            "timeout": NO_TIMEOUT,
            # Fallbacks share their settings. On other routes this would also turn on a hidden retry.
            "drop_params": prefix in NATIVE_PREFIXES or None,
            **body,
            "messages": msgspec.json.decode(msgspec.json.encode(body["messages"])),
            "max_retries": 0,
            "num_retries": None,
        }


def _read_chunk(source: Any) -> Chunk:
    return msgspec.convert(source.model_dump(exclude_none=True, warnings=False), Chunk)


def _response(decoder: ChatDecoder, stream: Any, tap: Tap) -> ModelResponse:
    """The content is litellm's, so that its callbacks can change it. The rest is the provider's own."""
    wire = tap.decoder
    if wire and wire.received_any:
        if tap.failure and not wire.reason:
            raise tap.failure
        if tap.parser.is_plain_json:
            wire.close_part()
            return wire.response()
        decoder.reason, decoder.ended, decoder.received_any = wire.reason, wire.ended, True
        decoder.take_signatures(wire)
    elif not (stream.received_finish_reason or stream.intermittent_finish_reason):
        raise tap.failure or cut_stream(bool(decoder.parts))
    decoder.usage = _usage(stream, tap)
    return decoder.response()


def _usage(stream: Any, tap: Tap) -> Usage:
    """litellm's last chunk may hold its own estimate. The chunks that it has kept hold only what it was told."""
    if tap.decoder and (usage := tap.decoder.reported_usage()) is not UNREPORTED:
        return usage
    counts: Json = {}
    for chunk in stream.chunks:
        if reported := getattr(chunk, "usage", None):
            counts |= {name: value for name, value in reported.model_dump(exclude_none=True).items() if value}
    return read_usage(counts, "prompt_tokens", "completion_tokens")
