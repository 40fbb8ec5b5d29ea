"""Anthropic, Gemini, Vertex AI and every other provider, through `litellm.acompletion`."""

import asyncio
import os
import re
import sys
from collections.abc import AsyncGenerator, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from spanwise.errors import FailureKind, ModelFailure, import_extra
from spanwise.models import litellm_loader
from spanwise.models.base import ProviderModel, changed_settings, missing_key
from spanwise.models.chat_decoder import ChatDecoder, Chunk
from spanwise.models.chat_encoder import ChatEncoder, chat_parameters
from spanwise.models.codec import Json
from spanwise.models.failures import classify, cut_stream
from spanwise.models.info import ModelInfo, table_cost, table_info
from spanwise.models.litellm_loader import litellm
from spanwise.models.options import with_options
from spanwise.models.per_loop import PerLoop
from spanwise.models.protocol import ModelOutputEvent, ModelRequest
from spanwise.usage import Usage

_OPENAI_PREFIXES = ("openai", "custom_openai", "text-completion-openai", "aiohttp_openai")
_GENERIC_PREFIXES = (*_OPENAI_PREFIXES, "hosted_vllm", "litellm_proxy")
# With no key of their own, litellm would send OPENAI_API_KEY to these, besides those that it lists as compatible.
_BORROWS_KEY = (*_GENERIC_PREFIXES, "volcengine", "anyscale", "nebius", "wandb", "clarifai", "baseten")
# These sign in by other means.
_NEEDS_NO_KEY = ("azure", "github_copilot", "chatgpt", "bedrock")
_NATIVE_PREFIXES = ("anthropic", "gemini", "vertex_ai")
# litellm gives all reasoning text one name, which only these take back.
_TAKES_REASONING_TEXT = (*_GENERIC_PREFIXES, "deepseek", "moonshot", "zai", "minimax")
_LEAST_THINKING_TOKENS = 1024
# The loop's own timeouts come first.
_NO_TIMEOUT = 86_400
_BY_CLASS: tuple[tuple[FailureKind, str], ...] = (
    ("timeout", "Timeout"),
    ("network", "ConnectError|ReadError|WriteError|ProtocolError|Disconnected"),
    ("auth", "RefreshError|CredentialsError"),
)


# litellm's own clients follow redirects, with the key, and are never closed.
_clients: PerLoop[Any] = PerLoop(
    lambda: litellm().llms.custom_httpx.http_handler.AsyncHTTPHandler(timeout=_NO_TIMEOUT, follow_redirects=False)
)


class LitellmModel(ProviderModel):
    @property
    def _route(self) -> str:
        return f"{self._spec.litellm_prefix}/{self.name}"

    def _borrows_key(self) -> bool:
        prefix = self._spec.litellm_prefix
        listed = prefix in _BORROWS_KEY or prefix in litellm().openai_compatible_providers or "ft:gpt-3.5" in self.name
        return listed and not prefix.startswith(_NEEDS_NO_KEY)

    def _key(self) -> str | None:
        if (key := super()._key()) or not self._borrows_key():
            return key
        prefix = self._spec.litellm_prefix
        if prefix in _OPENAI_PREFIXES:
            return "no-key" if self._base_url else os.environ.get("OPENAI_API_KEY") or litellm().api_key
        key = litellm().get_llm_provider(self._route, api_base=self._base_url)[2]
        own_server = self._base_url or (prefix in _GENERIC_PREFIXES and f"{prefix.upper()}_API_BASE" in os.environ)
        return key or os.environ.get(f"{prefix.upper()}_API_KEY") or ("no-key" if own_server else None)

    async def _load(self) -> None:
        await litellm_loader.load()
        prefix = self._spec.litellm_prefix
        if prefix not in litellm().provider_list:
            raise ModelFailure("client", f'litellm has no provider "{prefix}". Write the model as provider:name.')
        if prefix == "vertex_ai" and "google.auth" not in sys.modules:
            await asyncio.to_thread(import_extra, "google.auth", "vertex")
        if self._key() or self._base_url or prefix.startswith(_NEEDS_NO_KEY):
            return
        missing = litellm().validate_environment(self._route)["missing_keys"]
        if self._borrows_key():
            missing = [name for name in missing if name.endswith("_API_KEY")] or [f"{prefix.upper()}_API_KEY"]
        # Cloud credentials have sources that this cannot see, such as roles, so only plain keys are required.
        if missing and all(name.endswith("_API_KEY") for name in missing):
            raise missing_key(missing)

    async def _arguments(self, request: ModelRequest, issuer: str) -> Json:
        prefix = self._spec.litellm_prefix
        marks_cache = self._marks_cache and prefix not in _GENERIC_PREFIXES
        messages = await ChatEncoder(issuer, self._files).messages(request, mark_cache=marks_cache)
        native_output = not self._is_claude and prefix in (*_GENERIC_PREFIXES, "openrouter", "azure", "ollama_chat")
        parameters = with_options(chat_parameters(request, native_output=native_output), self._options)
        if request.reasoning_effort and not self._takes("reasoning_effort"):
            parameters.pop("reasoning_effort", None)
        if self._is_claude and prefix in ("anthropic", "vertex_ai", "bedrock"):
            _fit_thinking(parameters, messages, self.name)
        headers: Json = dict(self._headers)
        if prefix == "azure" or (self._borrows_key() and (self._base_url or prefix not in _OPENAI_PREFIXES)):
            # Blank, or the OpenAI client would fill them in from the environment.
            headers = {"OpenAI-Organization": "", "OpenAI-Project": ""} | headers
        return {
            "model": self._route,
            "messages": messages,
            "api_key": self._key(),
            "api_base": self._custom_url(),
            "extra_headers": headers or None,
            "timeout": _NO_TIMEOUT,
            "client": await _clients.get() if prefix in _NATIVE_PREFIXES else None,
            # Fallbacks share their settings. On other routes this would also turn on a hidden retry.
            "drop_params": prefix in _NATIVE_PREFIXES or None,
            **parameters,
            "max_retries": 0,
            "num_retries": None,
        }

    def _takes(self, parameter: str) -> bool:
        return parameter in (litellm().get_supported_openai_params(self.name, self._spec.litellm_prefix) or ())

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ModelOutputEvent, None]:
        issuer = self._issuer()
        decoder = ChatDecoder(issuer, keeps_reasoning_text=self._spec.litellm_prefix in _TAKES_REASONING_TEXT)
        stream = http_response = None
        # A run inside an `except` block has that exception at the end of every chain.
        callers_error = sys.exception()
        try:
            arguments = await self._arguments(request, issuer)
            if settings := changed_settings(request, arguments):
                yield settings
            stream = await litellm().acompletion(**arguments)
            with suppress(AttributeError):
                # Closing a stream that is bridged to the Responses API leaves this open.
                http_response = stream.completion_stream.streaming_response.response
            wire_reasons = _watch_finish_reasons(stream.completion_stream)
            async for chunk in stream:
                for delta in decoder.feed(_read_chunk(chunk)):
                    yield delta
            # litellm makes up a "stop" for a stream that never gave a reason.
            if wire_reasons == {None} or not (stream.received_finish_reason or stream.intermittent_finish_reason):
                raise cut_stream(bool(decoder.response("stop").items))
            for reason in filter(None, wire_reasons):
                decoder.finish(reason)
            response = self._finish(decoder)
        except Exception as error:
            safe = self._without_secrets(error if isinstance(error, ModelFailure) else _classify(error, callers_error))
        else:
            yield response
            return
        finally:
            for closable in filter(None, (stream, http_response)):
                with suppress(Exception):
                    await closable.aclose()
        # Raised out here: litellm's exception holds the key and the prompt.
        raise safe

    def _listed_info(self) -> ModelInfo | None:
        return table_info(self._route)

    def _listed_cost(self, usage: Usage) -> float | None:
        return table_cost(self._route, usage)


def _fit_thinking(parameters: Json, messages: list[Json], model: str) -> None:
    """Claude refuses these settings while it thinks, and cannot think in a tool turn that another model began."""
    if parameters.get("reasoning_effort", "none") == "none" and "thinking" not in parameters:
        return
    turn_start: Json = {}
    for message in reversed(messages):
        if message["role"] == "assistant":
            if "tool_calls" not in message:
                break
            turn_start = message
    max_tokens = parameters.get("max_tokens")
    if (turn_start and "thinking_blocks" not in turn_start) or (max_tokens and max_tokens <= _LEAST_THINKING_TOKENS):
        parameters.pop("reasoning_effort", None)
        parameters.pop("thinking", None)
        return
    parameters.pop("temperature", None)
    parameters.pop("tool_choice", None)
    if max_tokens and (effort := parameters.get("reasoning_effort")):
        mapped = litellm().get_optional_params(
            model, custom_llm_provider="anthropic", reasoning_effort=effort, drop_params=True
        )
        if mapped.get("thinking", {}).get("budget_tokens", 0) >= max_tokens:
            del parameters["reasoning_effort"]
            parameters["thinking"] = {"type": "enabled", "budget_tokens": max(max_tokens // 2, _LEAST_THINKING_TOKENS)}


def _watch_finish_reasons(source: Any) -> set[str | None]:
    """Fills with the reasons that a Chat Completions server really gave, which litellm turns into "stop"."""
    reasons: set[str | None] = set()
    parse = getattr(source, "chunk_parser", None)

    def watch(chunk: Json) -> Any:
        reasons.update(choice.get("finish_reason") or None for choice in chunk.get("choices") or ())
        return parse and parse(chunk)

    if parse:
        source.chunk_parser = watch
    return reasons


def _read_chunk(source: Any) -> Chunk:
    chunk = msgspec.convert(source.model_dump(exclude_none=True, warnings=False), Chunk)
    if chunk.usage:
        # litellm writes 0 for these when it does not know.
        chunk.usage["cost"] = chunk.usage.get("cost") or None
        details = chunk.usage.get("completion_tokens_details", {})
        details["reasoning_tokens"] = details.get("reasoning_tokens") or None
    return chunk


def _chain(error: BaseException | None, stop: BaseException | None) -> Iterator[Any]:
    seen = {id(stop)}
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = getattr(error, "original_exception", None) or error.__cause__ or error.__context__


def _classify(error: Exception, callers_error: BaseException | None) -> ModelFailure:
    """litellm's class and status are often its own guess. The real ones are further down the chain."""
    chain = list(_chain(error, callers_error))
    names = " ".join(type(link).__name__ for link in chain)
    for link in reversed(chain):
        if type(link).__name__.endswith("HTTPStatusError"):
            text = ""
            with suppress(Exception):
                text = link.response.text
            return classify(link.response.status_code, text or str(error), link.response.headers)
    for kind, pattern in _BY_CLASS:
        if re.search(pattern, names):
            return ModelFailure(kind, f"{type(chain[-1]).__name__}: {chain[-1]}"[:1000])
    if isinstance(chain[-1], StopAsyncIteration):
        return cut_stream(received_any=True)
    status = getattr(chain[-1], "status_code", None)
    return classify(status if isinstance(status, int) and 400 <= status != 500 else None, str(chain[-1]))
