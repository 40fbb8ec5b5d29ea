"""Message spans, and how a model span refers to them so that a trace grows linearly."""

import weakref
from collections.abc import Sequence
from itertools import takewhile
from operator import eq
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from spanwise.items import Item, OutputText, ToolDef, encodable, with_fields
from spanwise.tracing import content
from spanwise.tracing.content import FULL_BYTES, PREVIEW_BYTES
from spanwise.tracing.span import Span

Origin = Literal["input", "history", "model", "tool", "added"]
_MAX_RANGES_LENGTH = 200


class _Recorded(Struct):
    item: Item
    index: int
    message: dict[str, Any] | None
    preview: tuple[str, bool] | None = None


class _Definition(NamedTuple):
    """Instructions or tools as JSON, and the first model span that held them."""

    # Keeps the tools alive, because definitions are looked up by their `id()`.
    source: object
    text: str
    was_cut: bool
    first_span_id: str | None


class MessageLog:
    """The messages of one agent run."""

    def __init__(self, agent_span: Span, capture: bool, attributes: dict[str, Any]) -> None:
        self._attributes = attributes
        # Weak, since that span holds this log. A cycle would leave both to the garbage collector.
        self._agent_span: Span = weakref.proxy(agent_span)
        self.capture = capture
        self._by_item_id: dict[str, _Recorded] = {}
        # A hook may build an equal item afresh for every request.
        self._by_value: dict[Item, _Recorded] = {}
        self._count = 0
        self._last_request: tuple[str | None, Sequence[int]] = (None, ())
        self._definitions: dict[object, _Definition] = {}

    def start(self, item_type: str, origin: Origin, parent: Span, start_time: int | None = None) -> Span | None:
        if not parent.recording:
            return None
        attributes = {
            **self._attributes,
            "spanwise.type": "message",
            "spanwise.message.type": item_type,
            "spanwise.message.origin": origin,
        }
        return Span(
            f"message {item_type}", attributes, parent=parent.as_parent(), start_time=start_time, part_of=parent
        )

    def finish(self, span: Span | None, item: Item, *, end_time: int | None = None, discarded: bool = False) -> None:
        """End the item's span."""
        if span is None or not span.recording:
            return
        span.otel.set_attribute("spanwise.message.size", content.item_size(item))
        if discarded:
            span.otel.set_attribute("spanwise.message.discarded", True)
        if self.capture:
            message = content.to_message(item)
            span.set_content("spanwise.message.content", message, FULL_BYTES)
            if isinstance(item, OutputText) and item.citations:
                span.set_content("spanwise.message.citations", content.redacted_json(item.citations), FULL_BYTES)
            if not discarded:
                span.otel.set_attribute("spanwise.message.index", self._count)
                self._by_item_id[item.item_id] = self._by_value[item] = _Recorded(item, self._count, message)
                self._count += 1
        span.end(end_time)

    def record(self, items: Sequence[Item], origin: Origin, parent: Span | None = None) -> list[Item]:
        """Give each item a span. Returns copies that carry their span's id, for the run to keep if it likes."""
        recorded = []
        for item in items:
            span = self.start(item.type, origin, parent or self._agent_span)
            span_id = span.span_id if span else None
            recorded.append(with_fields(item, {"span_id": span_id}) if span_id and item.span_id is None else item)
            self.finish(span, recorded[-1])
        return recorded

    def _find(self, item: Item) -> _Recorded | None:
        """The record of the item as it now reads. One that a hook has changed or added is recorded here."""
        entry = self._by_item_id.get(item.item_id)
        if entry and (entry.item is item or entry.item == item):
            # The run may hold a newer copy, with another status. Keeping that one makes the next look-up quick.
            entry.item = item
            return entry
        if item not in self._by_value:
            self.record([item], "added")
        return self._by_value.get(item)

    def parts(self, items: Sequence[Item]) -> list[dict[str, Any]]:
        """The redacted GenAI parts of these items."""
        found = (self._find(item) for item in items)
        return [entry.message["parts"][0] for entry in found if entry and entry.message]

    def describe_request(
        self, span: Span, instructions: str | None, items: Sequence[Item], tools: Sequence[ToolDef]
    ) -> None:
        entries = [entry for item in items if (entry := self._find(item))]
        self._list_messages(span, [entry.index for entry in entries])
        previewed = self._preview(span, entries)
        span.otel.set_attribute("spanwise.request.omitted_messages", len(items) - previewed)
        if instructions:
            self._define(span, "gen_ai.system_instructions", "spanwise.request.instructions_span", instructions)
        if tools:
            self._define(span, "gen_ai.tool.definitions", "spanwise.request.tools_span", list(tools))

    def _list_messages(self, span: Span, indexes: list[int]) -> None:
        """Name the request's messages, as in "0-7,9".

        Parallel results and edits make that list long. A long one says how much of the last request it repeats, and
        names only the rest.
        """
        last_span_id, last_indexes = self._last_request
        self._last_request = (span.span_id, indexes)
        ranges = _ranges(indexes)
        if len(ranges) > _MAX_RANGES_LENGTH and (shared := _common_prefix_length(last_indexes, indexes)):
            span.set_known({"spanwise.request.base_span": last_span_id, "spanwise.request.base_messages": shared})
            ranges = _ranges(indexes[shared:])
        span.otel.set_attribute("spanwise.request.messages", ranges)

    def describe_input(self, span: Span, items: Sequence[Item]) -> None:
        self._preview(span, [entry for item in items if (entry := self._find(item))])

    def _preview(self, span: Span, entries: list[_Recorded]) -> int:
        """Set the newest messages that fit, and return how many did."""
        newest: list[str] = []
        room, any_cut = PREVIEW_BYTES - 1, False
        for entry in reversed(entries):
            entry.preview = entry.preview or _fit_preview(entry.message)
            if entry.preview is None:
                break
            text, was_cut = entry.preview
            room -= len(text.encode()) + 1
            if room < 0:
                break
            newest.append(text)
            any_cut |= was_cut
        if newest:
            span.set_fitted("gen_ai.input.messages", f"[{','.join(reversed(newest))}]", any_cut)
        return len(newest)

    def _define(self, span: Span, key: str, pointer: str, source: str | list[ToolDef]) -> None:
        """Put instructions or tools in `key`. If they are long and an earlier span has them, name it in `pointer`."""
        identity = source if isinstance(source, str) else tuple(map(id, source))
        if identity not in self._definitions:
            value = content.guarded(lambda redact: _definition(source, redact))
            if value is None:
                return
            self._definitions[identity] = _Definition(source, *content.fit(value, FULL_BYTES), span.span_id)
        _, text, was_cut, first_span_id = self._definitions[identity]
        if first_span_id is None or first_span_id == span.span_id or len(text) <= PREVIEW_BYTES:
            span.set_fitted(key, text, was_cut)
        else:
            span.otel.set_attribute(pointer, first_span_id)


def _common_prefix_length(first: Sequence[int], second: list[int]) -> int:
    leading_matches = takewhile(bool, map(eq, first, second))
    return sum(leading_matches)


def _fit_preview(message: dict[str, Any] | None) -> tuple[str, bool] | None:
    fitted: tuple[str, bool] | None = content.guarded(lambda _: message and content.fit(message, PREVIEW_BYTES - 2))
    return fitted


def _definition(source: str | list[ToolDef], redact: content.Redact | None) -> list[dict[str, Any]]:
    if isinstance(source, str):
        return [{"type": "text", "content": content.redact_text(encodable(source), redact)}]
    return [
        {
            "type": "function",
            "name": tool.name,
            "description": content.redact_text(tool.description, redact),
            "parameters": content.redact_values(tool.parameters, redact),
        }
        for tool in source
    ]


def _ranges(indexes: list[int]) -> str:
    runs: list[list[int]] = []
    for index in indexes:
        if runs and runs[-1][1] == index - 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
