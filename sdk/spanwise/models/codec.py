"""What the wire formats share: safe ids, signatures kept for their issuer, and encoding each item once."""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, TypeVar

import msgspec

from spanwise.errors import ModelFailure
from spanwise.events import Delta, DeltaOutputReasoning, DeltaOutputText
from spanwise.items import (
    ContextSummary,
    FileItem,
    InputText,
    Item,
    OutputItem,
    OutputReasoning,
    OutputText,
    ResultItem,
    ToolResultText,
    ToolUse,
    encodable,
    parse_object,
)
from spanwise.models.files import FilePolicy, WireFile
from spanwise.models.protocol import FinishReason, ModelRequest, ModelResponse
from spanwise.usage import UNREPORTED, Usage

Json = dict[str, Any]
STILL_WORKING = DeltaOutputText("")
_Event = TypeVar("_Event")
_MAX_DEPTH = 64
_SAFE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")


def wire_id(tool_use_id: str) -> str:
    if _SAFE_ID.fullmatch(tool_use_id):
        return tool_use_id
    return f"call_{hashlib.sha256(tool_use_id.encode()).hexdigest()[:24]}"


def wire_arguments(call: ToolUse) -> str:
    """Providers refuse a history that holds broken arguments. The call's result already says what was wrong."""
    arguments = parse_object(call.content)
    return "{}" if arguments is None or _too_deep(arguments) else call.content


def _too_deep(value: object) -> bool:
    level = [value]
    for _ in range(_MAX_DEPTH):
        containers = (each.values() if isinstance(each, dict) else each for each in level)
        level = [inner for container in containers for inner in container if isinstance(inner, dict | list)]  # type: ignore[attr-defined]
        if not level:
            return False
    return True


def wire_text(item: InputText | ContextSummary | ToolResultText) -> str:
    if isinstance(item, ContextSummary):
        return f"Summary of the conversation so far:\n{item.content}"
    if isinstance(item, ToolResultText):
        # Most formats have no error flag, and some refuse empty text.
        return f"Error: {item.content}" if item.is_error else item.content or "(no output)"
    return item.content


class Encoder(ABC):
    """A run's requests extend each other, so only the new items are encoded."""

    def __init__(self, issuer: str, files: FilePolicy) -> None:
        self._issuer = issuer
        self._files = files

    async def encode(self, request: ModelRequest, *, as_bytes: bool = False) -> list[Any]:
        """With `as_bytes` each message is JSON already, ready to be copied into a body."""
        key = (type(self), self._issuer, self._files, as_bytes)
        items = list(request.messages)
        known, encoded = request.cache.get(key, ([], []))
        new = items[len(known) :]
        if items[: len(known)] != known or (known and new and _role(known[-1]) == _role(new[0])):
            new, encoded = items, []
        added: list[Any] = []
        for role, group in groupby(new, _role):
            turn: list[Any] = list(group)
            if role == "assistant":
                added += self.assistant(turn)
                continue
            parts = [
                (
                    item,
                    await self._files.prepare(item, request.cache) if isinstance(item, FileItem) else wire_text(item),
                )
                for item in turn
            ]
            if role == "user":
                added += self.user([part for _, part in parts])
            else:
                by_call = groupby(parts, lambda pair: wire_id(pair[0].tool_use_id))
                added += self.results([(call_id, [part for _, part in pairs]) for call_id, pairs in by_call])
        encoded = encoded + ([msgspec.Raw(msgspec.json.encode(message)) for message in added] if as_bytes else added)
        request.cache[key] = (items, encoded)
        return list(encoded)

    def own_state(self, item: Item) -> Json:
        """The item's signatures, if this model's provider issued them."""
        data = parse_object(item.provider_data) if item.provider_data else None
        return data if data and data.pop("issuer", None) == self._issuer else {}

    @abstractmethod
    def user(self, parts: Sequence[str | WireFile]) -> Iterable[Json]: ...

    @abstractmethod
    def assistant(self, items: Sequence[OutputItem]) -> Iterable[Json]: ...

    @abstractmethod
    def results(self, results: Sequence[tuple[str, Sequence[str | WireFile]]]) -> Iterable[Json]: ...


def _role(item: Item) -> str:
    return "assistant" if isinstance(item, OutputItem) else "tool" if isinstance(item, ResultItem) else "user"


@dataclass(slots=True)
class PartialCall:
    id: str
    name: str
    arguments: list[str] = field(default_factory=list)
    state: Json = field(default_factory=dict)
    announced: bool = False


class Decoder(ABC):
    """Builds one response from its stream."""

    def __init__(self, issuer: str) -> None:
        self._issuer = issuer
        self._segments: list[tuple[type[OutputText | OutputReasoning], list[str]]] = []
        self.calls: list[PartialCall] = []
        self.state: Json = {}
        self.usage = UNREPORTED
        self.finish_reason: FinishReason | None = None
        self.response_id: str | None = None
        self.model: str | None = None
        self.received_any = False
        self._half_character = ""

    @abstractmethod
    def feed_json(self, event: bytes) -> list[Any]:
        """The deltas and tool starts in one event."""

    def text(self, text: str) -> Delta:
        return DeltaOutputText(self._extend(OutputText, text))

    def reasoning(self, text: str) -> Delta:
        return DeltaOutputReasoning(self._extend(OutputReasoning, text))

    def _extend(self, item_class: type[OutputText | OutputReasoning], text: str) -> str:
        if self._half_character or not text.isascii():
            # A server that counts in UTF-16 can end a chunk in the middle of a character.
            text, self._half_character = self._half_character + text, ""
            if "\ud800" <= text[-1:] <= "\udbff":
                text, self._half_character = text[:-1], text[-1]
            if not (text := _mended(text)):
                return text
        if self._segments and self._segments[-1][0] is item_class:
            self._segments[-1][1].append(text)
        else:
            self._segments.append((item_class, [text]))
        return text

    def _sealed(self, state: Json) -> str | None:
        return _mended(json.dumps({"issuer": self._issuer, **state}, ensure_ascii=False)) if state else None

    def response(self, finish_reason: FinishReason) -> ModelResponse:
        items: list[OutputItem] = [item_class("".join(parts)) for item_class, parts in self._segments]
        if self.state:
            thoughts = [position for position, item in enumerate(items) if isinstance(item, OutputReasoning)]
            if thoughts:
                items[thoughts[-1]] = items[thoughts[-1]].replace(provider_data=self._sealed(self.state))
            else:
                items.append(OutputReasoning("", provider_data=self._sealed(self.state)))
        for call in self.calls:
            arguments = _mended("".join(call.arguments)) or "{}"
            if arguments == "{}" and finish_reason == "length" and call is self.calls[-1]:
                # A call cut off before its arguments must not pass for one that has none.
                arguments = "{"
            items.append(ToolUse(call.id, call.name, arguments, provider_data=self._sealed(call.state)))
        if self.calls and finish_reason == "stop":
            finish_reason = "tool_call"
        return ModelResponse(items, finish_reason, self.usage, self.response_id, self.model)


def _mended(text: str) -> str:
    """Join the halves of surrogate pairs, and replace those that stay alone."""
    return encodable(text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass"))


def event_reader(shape: type[_Event]) -> Callable[[bytes], _Event]:
    decode = msgspec.json.Decoder(shape).decode

    def read(event: bytes) -> _Event:
        try:
            return decode(event)
        except (ValueError, RecursionError):
            pass
        try:
            # Slower, but it takes the lone surrogates that msgspec refuses.
            return msgspec.convert(json.loads(event.decode(errors="replace")), shape)
        except (ValueError, RecursionError) as error:
            raise malformed(error) from None

    return read


def malformed(error: Exception) -> ModelFailure:
    return ModelFailure("server", f"The stream is malformed: {error}")


def read_usage(usage: Any, input_key: str, output_key: str) -> Usage:
    """Both formats nest their details under KEY_details. All zeros is how litellm says that nothing was reported."""
    if not usage or not (usage.get(input_key) or usage.get(output_key)):
        return UNREPORTED
    inputs, outputs = usage.get(f"{input_key}_details") or {}, usage.get(f"{output_key}_details") or {}
    cost = usage.get("cost")
    return Usage(
        input_tokens=usage.get(input_key),
        output_tokens=usage.get(output_key),
        cache_read_tokens=inputs.get("cached_tokens"),
        cache_write_tokens=inputs.get("cache_write_tokens", inputs.get("cache_creation_tokens")),
        reasoning_tokens=outputs.get("reasoning_tokens"),
        cost=float(cost) if isinstance(cost, int | float) else None,
        complete=usage.get(input_key) is not None and usage.get(output_key) is not None,
    )
