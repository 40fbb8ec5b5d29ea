"""Models whose requests our own codecs and transport carry."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing

import msgspec
from msgspec import Struct

from spanwise.errors import ModelFailure
from spanwise.models import transport
from spanwise.models.base import ProviderModel, Route, settings_if_changed
from spanwise.models.codecs import FORMATS
from spanwise.models.codecs.anthropic import has_thinking_budget
from spanwise.models.codecs.decoder import Json
from spanwise.models.codecs.encoder import Dialect, Encoder
from spanwise.models.endpoint import Address, first_set
from spanwise.models.litellm.answers import ask
from spanwise.models.litellm.questions import UnexpectedAnswer, request_shape
from spanwise.models.options import deep_merge
from spanwise.models.protocol import ModelOutputEvent, ModelRequest, SentSettings
from spanwise.models.provider_tools import definitions_for
from spanwise.usage import UNREPORTED

_MAX_PLANS = 64


class _Plan(Struct, frozen=True):
    """All of a request but its key and messages. It depends only on the tools and settings, so runs share it."""

    url: str
    proxy: str | None
    encoder_class: type[Encoder]
    dialect: Dialect
    envelope: Json
    betas: list[str]
    sent_settings: SentSettings | None
    # Whether it turns on thinking that Claude refuses within a tool turn that another model began.
    needs_signed_turn: bool


class DirectModel(ProviderModel):
    """`substitute` is the same model on `acompletion`, for when litellm cannot be asked in the way that we know."""

    def __init__(self, route: Route, substitute: ProviderModel | None = None) -> None:
        super().__init__(route)
        self._substitute = substitute
        self._uses_substitute = False
        self._plans: dict[tuple[object, ...], _Plan] = {}

    async def prepare(self) -> None:
        route = self._route
        if first_set(route.provider.sign_in_variables) and not route.authentication.is_set():
            # Only litellm can sign in by these variables.
            self._uses_substitute = True
        if self._substitute and self._uses_substitute:
            await self._substitute.prepare()
        else:
            await route.authentication.prepare()
            route.endpoint.check()
            await transport.load()
        await self._look_up()
        self._is_prepared = True

    def stream(self, request: ModelRequest) -> AsyncGenerator[ModelOutputEvent, None]:
        if self._substitute and self._uses_substitute:
            return self._substitute.stream(request)
        return self._stream(request)

    async def _stream(self, request: ModelRequest) -> AsyncGenerator[ModelOutputEvent, None]:
        key, decoder, quirks = None, None, self._quirks
        try:
            if not self._is_prepared:
                await self.prepare()
            address = self._route.endpoint.address()
            key = await self._route.authentication.key()
            plan, encoder = await self._plan(self._with_forced_call_in_words(request), address)
            body = await encoder.body(plan.envelope)
            headers = self._headers(key, address, [*plan.betas, *encoder.betas(body)])
            decoder, data = encoder.decoder_class(encoder.origin()), _json(body)
            # The garbage collector walks whatever a waiting run holds, and there may be hundreds of them.
            del encoder, body
            decoder.joins_deltas = not request.is_watched
            if plan.sent_settings:
                yield plan.sent_settings
            reader = await transport.post(plan.url, plan.proxy, headers, data)
            try:
                while not (decoder.ended or reader.at_end):
                    events = await reader.read()
                    try:
                        decoder.feed(events)
                    finally:
                        for delta in decoder.take():
                            yield delta
                await reader.drain()
            finally:
                reader.close()
            decoder.close_part()
            for delta in decoder.take():
                yield delta
            response = decoder.response()
        except UnexpectedAnswer as error:
            _warn_once(str(error))
            self._uses_substitute = True
            async with aclosing(self.stream(request)) as substituted:
                async for output in substituted:
                    yield output
            return
        except ModelFailure as error:
            failure = self._reportable(error, key, decoder.reported_usage() if decoder else UNREPORTED, quirks)
        else:
            response.usage = await self._billed(response.usage, decoder)
            yield response
            return
        # Raised outside the `except` block, so that the original, which may quote the key, is not chained to it.
        raise failure

    async def _plan(self, request: ModelRequest, address: Address | None) -> tuple[_Plan, Encoder]:
        settings = (request.temperature, request.max_tokens, request.reasoning_effort)
        tools = [
            request.tools,
            request.output,
            request.provider_tools,
            request.tool_choice,
            request.parallel_tool_calls,
        ]
        key: tuple[object, ...] = (address, self._quirks, settings, _json(tools))
        plan = self._plans.get(key) or await self._new_plan(key, request, address, may_think=True)
        encoder = plan.encoder_class(plan.dialect, request)
        if plan.needs_signed_turn and encoder.continues_unsigned_turn():
            key = (*key, "without thinking")
            plan = self._plans.get(key) or await self._new_plan(key, request, address, may_think=False)
        return plan, encoder

    async def _new_plan(
        self, key: tuple[object, ...], request: ModelRequest, address: Address | None, *, may_think: bool
    ) -> _Plan:
        route, listing = self._route, await self._look_up()
        formats = list(route.provider.paths)
        provider_tools = definitions_for(route.provider, request.provider_tools)
        if provider_tools and "responses" in formats:
            # OpenAI's own tools exist only in this format.
            formats = ["responses"]
        fitted = self._fit(request, holds_to_schema=self._holds_to_schema(request, listing, formats[0]))
        extra_body = fitted.parameters.pop("extra_body", {})
        shape: Json = {"format": formats[0], "parameters": fitted.parameters, "betas": [], "system_role": "system"}
        if prefix := route.provider.litellm_prefix:
            base_url = address.origin + address.path if address else ""
            # litellm would take the version from the environment, which is no part of a remembered question.
            version = route.endpoint.api_version(address)
            asked = fitted.parameters | {"api_version": version} if version else fitted.parameters
            question = (prefix, route.listed_name, formats, base_url, asked, bool(fitted.tools))
            shape = await asyncio.to_thread(ask, request_shape, *question)
        parameters = shape["parameters"] | {"model": self.name.removeprefix("responses/")} | route.provider.fields
        parameters = {name: value for name, value in parameters.items() if value is not None}
        if not may_think:
            del parameters["thinking"]
        if provider_tools:
            parameters["tools"] = [*parameters.get("tools", ()), *provider_tools]
            if fitted.tools:
                parameters |= route.provider.for_mixed_tools

        dialect = self._dialect(request, shape["system_role"])
        encoder = FORMATS[shape["format"]](dialect, request)
        envelope = encoder.envelope(parameters, fitted.tools, fitted.output)
        # Other models, such as GLM and DeepSeek, have an option of the same name and no such rule.
        needs_signed_turn = (self._is_claude or shape["format"] == "anthropic") and has_thinking_budget(envelope)
        envelope = deep_merge(envelope, extra_body)
        sent_settings = settings_if_changed(encoder.sent_settings(envelope), request)
        if "tools" in envelope:
            envelope["tools"] = msgspec.Raw(_json(envelope["tools"]))
        url = route.endpoint.url(address, shape["format"], self.name, listing.row)
        if len(self._plans) >= _MAX_PLANS:
            self._plans.clear()
        proxy = transport.proxy_for(url)
        plan = _Plan(url, proxy, type(encoder), dialect, envelope, shape["betas"], sent_settings, needs_signed_turn)
        self._plans[key] = plan
        return plan

    def _headers(self, key: str | None, address: Address | None, betas: list[str]) -> dict[str, str]:
        route = self._route
        headers = {"content-type": "application/json", **route.provider.headers}
        for name, variable in route.provider.header_variables.items():
            if value := first_set([variable]):
                headers[name] = value
        if address and address.basic_authorization:
            headers["authorization"] = address.basic_authorization
        headers |= route.authentication.headers(key)
        headers |= route.headers
        if route.provider.token_beta and route.authentication.is_token(key):
            betas = [*betas, route.provider.token_beta]
        if betas:
            given = [beta.strip() for beta in headers.get("anthropic-beta", "").split(",") if beta.strip()]
            headers["anthropic-beta"] = ",".join(dict.fromkeys([*given, *betas]))
        return headers


_has_warned = False


def _warn_once(cause: str) -> None:
    global _has_warned
    if not _has_warned:
        _has_warned = True
        logging.getLogger("spanwise.models").warning(
            "This version of litellm does not answer as expected (%s). Requests go through its slower acompletion.",
            cause,
        )


def _json(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except (TypeError, ValueError) as error:
        raise ModelFailure("client", f"The instructions, tools or options cannot be sent as JSON: {error}") from None
