"""What every built-in model shares, whoever carries its requests."""

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping
from dataclasses import replace
from typing import Any

from msgspec import Struct

from spanwise.errors import ModelFailure
from spanwise.items import InputText, ToolDef, encodable, wire_name
from spanwise.models.authentication import ApiKey, without_secrets
from spanwise.models.catalogue import Catalogue, Listing
from spanwise.models.codecs import FORMATS
from spanwise.models.codecs.decoder import Decoder, Json
from spanwise.models.codecs.encoder import Dialect
from spanwise.models.endpoint import Endpoint
from spanwise.models.files import FilePolicy
from spanwise.models.info import ModelInfo, Prices
from spanwise.models.options import asks_for_reasoning, require_no_answer_format, with_options
from spanwise.models.protocol import ModelOutputEvent, ModelRequest, SentSettings
from spanwise.models.providers import Provider
from spanwise.models.quirks import Quirk, known_quirks, quirks_shown_by
from spanwise.usage import UNREPORTED, Usage

_MAX_MESSAGE = 1000
_REASONS_UNASKED = re.compile(r"\b(o\d|gpt-[5-9]|gemini-(2\.5|[3-9])|grok-[4-9]|claude-[a-z]+-[5-9])")


class Route(Struct, frozen=True):
    """A model as its factory put it together."""

    provider: Provider
    name: str
    endpoint: Endpoint
    authentication: ApiKey
    catalogue: Catalogue
    files: FilePolicy
    headers: Mapping[str, str]
    options: Mapping[str, Any]
    # The name under which it is listed, where that is not its own.
    listed_name: str
    context_window: int | None
    prices: Prices | None
    prompt_caching: bool
    max_concurrency: int | None

    # The usual one would show the headers and options, which may hold secrets.
    __repr__ = object.__repr__


class FittedRequest(Struct, frozen=True):
    """A request without its messages, in OpenAI's terms and fitted to one model."""

    parameters: Json
    tools: list[ToolDef]
    # The schema that the provider holds the answer to. Where it cannot, the answer is one of the tools.
    output: ToolDef | None


class ProviderModel(ABC):
    runs_provider_tools = True

    def __init__(self, route: Route) -> None:
        self.provider = route.provider.name
        self.name = route.name
        self.max_concurrency = route.max_concurrency
        self._route = route
        self._is_claude = "claude" in route.name.lower()
        self._quirks = known_quirks(self.provider, route.listed_name)
        self._listing: Listing | None = None
        self._is_prepared = False

    def __repr__(self) -> str:
        return f"<Model {self.provider}:{self.name}>"

    @property
    def server(self) -> tuple[str, int] | None:
        address = self._route.endpoint.address()
        return address.server if address else None

    @abstractmethod
    async def prepare(self) -> None:
        """Check the key and load what the route needs, before any attempt is timed."""

    @abstractmethod
    def stream(self, request: ModelRequest) -> AsyncGenerator[ModelOutputEvent, None]: ...

    async def info(self) -> ModelInfo:
        route, listed = self._route, None
        if route.context_window is None or route.prices is None:
            listed = (await self._look_up()).info or await asyncio.to_thread(route.catalogue.info, route.listed_name)
        listed = listed or ModelInfo()
        window = route.context_window or listed.context_window
        return ModelInfo(window, listed.max_output_tokens, route.prices or listed.prices)

    def reasons_in_silence(self, request: ModelRequest) -> bool:
        """Whether the model may think for minutes before its first event. Valid after `prepare()`."""
        options, listing = self._route.options, self._listing
        if (asked := asks_for_reasoning(options)) is not None:
            return asked
        if effort := options.get("reasoning_effort", request.reasoning_effort):
            return bool(effort != "none")
        if listing and listing.is_listed:
            return listing.reasons_unasked()
        # An Azure deployment's name says nothing of its model.
        return self._route.provider.litellm_prefix == "azure" or bool(_REASONS_UNASKED.search(self.name))

    async def _look_up(self) -> Listing:
        if self._listing is None:
            self._listing = await asyncio.to_thread(self._route.catalogue.listing, self._route.listed_name)
        return self._listing

    def _dialect(self, request: ModelRequest, system_role: str = "system") -> Dialect:
        route = self._route
        # A signature's issuer includes the model's maker, since a router or a cloud serves those of several.
        maker = "claude" if self._is_claude else self.name.rpartition("/")[0]
        servers = [self.server or ("", "")]
        if route.endpoint.given is None:
            # litellm_model stores no address when litellm finds it, so such signatures count as this model's too.
            servers.append(("", ""))
        issuers = tuple(f"{self.provider} {host}:{port} {maker}".strip() for host, port in servers)
        marks_cache = route.prompt_caching and route.provider.takes_cache_marks and self._is_claude
        effort = route.options.get("reasoning_effort", request.reasoning_effort)
        effort = effort if isinstance(effort, str) else None
        return Dialect(self.name, issuers, route.files, self._quirks, marks_cache, system_role, effort)

    def _with_forced_call_in_words(self, request: ModelRequest) -> ModelRequest:
        """A model that refuses a forced call, as Claude does while it thinks, is asked for the call in words."""
        choice = request.tool_choice
        if choice is None or choice == "none":
            return request
        if Quirk.NO_FORCED_CALL not in self._quirks and not (self._is_claude and self.reasons_in_silence(request)):
            return request
        wish = InputText(f"Begin by calling {'a tool' if choice == 'required' else wire_name(choice)}.")
        return replace(request, messages=[*request.messages, wish], tool_choice=None)

    def _fit(self, request: ModelRequest, *, holds_to_schema: bool) -> FittedRequest:
        options, quirks = self._route.options, self._quirks
        tools, output, choice = list(request.tools), request.output, request.tool_choice
        parameters: Json = {
            "stream": True,
            "stream_options": {"include_usage": True},
            "temperature": request.temperature,
            "max_tokens": request.max_tokens,
            "reasoning_effort": request.reasoning_effort,
            "parallel_tool_calls": request.parallel_tool_calls,
        }
        if output:
            require_no_answer_format(options)
        if output and choice not in (None, "none"):
            # A tool call is forced, and offering the output tool would let the model answer instead.
            output = None
        if output and (not holds_to_schema or Quirk.NO_OUTPUT_SCHEMA in quirks):
            tools = [output] if choice == "none" else [*tools, output]
            output = None
            # Many models refuse a forced call while they reason, and one would cut a provider's search short.
            cannot_force = request.reasoning_effort or request.provider_tools or Quirk.NO_FORCED_CALL in quirks
            choice = None if cannot_force else "required"
        if choice not in (None, "none", "required"):
            parameters["tool_choice"] = {"type": "function", "function": {"name": wire_name(choice)}}
        else:
            parameters["tool_choice"] = choice
        if Quirk.NO_TEMPERATURE in quirks:
            del parameters["temperature"]
        parameters = with_options(parameters, options)
        if Quirk.NO_MAX_TOKENS in quirks and "max_tokens" in parameters:
            parameters["max_completion_tokens"] = parameters.pop("max_tokens")
        if not tools and not parameters.get("tools"):
            # They are refused without tools, as in a request for a summary.
            parameters.pop("tool_choice", None)
            parameters.pop("parallel_tool_calls", None)
        return FittedRequest(parameters, tools, output)

    def _holds_to_schema(self, request: ModelRequest, listing: Listing, wire_format: str) -> bool:
        """Whether to ask for the output by a JSON schema. That binds even a small model, but often rules out tools."""
        provider = self._route.provider
        if request.output is None or not FORMATS[wire_format].takes_schema(request.output.parameters):
            return False
        has_tools = request.tools or request.provider_tools
        if not listing.is_listed:
            return not has_tools and not self._is_claude and wire_format != "anthropic"
        beside_tools = provider.schema_beside_tools and re.search(provider.schema_beside_tools, self.name)
        return bool(listing.row.get(provider.schema_column) and (beside_tools or not has_tools))

    async def _billed(self, usage: Usage, decoder: Decoder) -> Usage:
        """A response's usage. Its cost includes any other model that the provider consulted; its tokens do not."""
        total = self._priced(usage, decoder)
        for name, used in decoder.consulted:
            listing = await asyncio.to_thread(self._route.catalogue.listing, name)
            cost = listing.cost(used)
            total = replace(total, cost=None if cost is None or total.cost is None else total.cost + cost)
        return total

    def _priced(self, usage: Usage, decoder: Decoder | None = None) -> Usage:
        """The usage with its cost. `decoder` has the audio tokens and searches, which are priced apart."""
        prices, listing = self._route.prices, self._listing
        if usage.input_tokens is None or (usage.cost is not None and not prices):
            return usage
        audio_tokens = decoder.audio_tokens() if decoder else 0
        listed_cost = listing.cost(usage, audio_tokens) if listing and not prices else None
        cost = prices.cost(usage) if prices else listed_cost
        if cost is None:
            return usage
        if decoder and decoder.searches and listing:
            cost += listing.search_cost(decoder.searches, self._route.provider.search_price)
        return replace(usage, cost=cost)

    def _reportable(
        self, failure: ModelFailure, key: str | None, usage: Usage, quirks: frozenset[Quirk]
    ) -> ModelFailure:
        """The failure without secrets, and with what the attempt had used. `quirks` are those that it allowed for."""
        route = self._route
        secrets = [key, *(value.rpartition(" ")[2] for value in route.headers.values())]
        secrets += route.endpoint.secrets()
        kind = failure.kind
        message = encodable(without_secrets(failure.message, secrets, route.options.items()))[:_MAX_MESSAGE]
        if learnt := quirks_shown_by(failure) - quirks:
            self._quirks |= learnt
            # Unlike other refusals, this one is worth another attempt on the same model.
            kind, message = "server", f"{message} The next request to this model will allow for that."
        counted = None if usage is UNREPORTED else self._priced(replace(usage, complete=False))
        return ModelFailure(kind, message, status=failure.status, retry_after=failure.retry_after, usage=counted)


def settings_if_changed(sent: SentSettings, request: ModelRequest) -> SentSettings | None:
    """None if the settings that are sent are those that the request asked for."""
    return None if sent == SentSettings(request.temperature, request.max_tokens, request.reasoning_effort) else sent
