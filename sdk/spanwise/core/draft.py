"""A response while it arrives: its items get their ids, their message spans and their events."""

import zlib
from collections.abc import Sequence
from typing import TypeVar

from msgspec import Struct

from spanwise.core.partial_output import PartialReader
from spanwise.core.repair import claim_id
from spanwise.core.run import Run
from spanwise.events import Delta, DeltaOutputText, DeltaToolArguments, Event, ToolUseStart, text_event
from spanwise.item_ids import new_item_id, random_id
from spanwise.items import OutputItem, OutputReasoning, OutputText, ToolUse, encodable, with_fields
from spanwise.tracing.span import Span

_Text = OutputText | OutputReasoning
_Finished = TypeVar("_Finished", bound=OutputItem)


class _Part(Struct):
    """An item that has begun to arrive."""

    type: str
    item_id: str
    span: Span | None
    span_id: str | None
    last_delta_at: int
    pieces: list[str] = []
    tool_use_id: str = ""
    name: str = ""
    # For a part that may be the structured answer.
    partial: PartialReader | None = None

    def identify(self, item: _Finished, **more: str | bool | None) -> _Finished:
        """The finished item, with the ids under which this part was traced and streamed."""
        return with_fields(item, {"item_id": self.item_id, "span_id": self.span_id, **more})

    def so_far(self) -> OutputItem:
        if self.type == "tool_use":
            return ToolUse(self.tool_use_id, self.name, "".join(self.pieces))
        return (OutputText if self.type == "output_text" else OutputReasoning)("".join(self.pieces))


class Draft:
    """Collects one attempt's deltas. With `emits`, it also sends them to the run's stream."""

    def __init__(self, run: Run, model_span: Span, *, emits: bool) -> None:
        self._run, self._model_span, self._emits = run, model_span, emits
        # The parts that no finished item has been matched with yet.
        self.texts: list[_Part] = []
        self.calls: list[_Part] = []
        # The calls by the id that the model gave them, which may not be the one that the history gets.
        self._by_given_id: dict[str, _Part] = {}
        self._answer_reader: PartialReader | None = None
        self._latest_delta_class: type[Delta] | None = None

    def _begin(self, item_type: str, now: int) -> _Part:
        span = self._run.span.messages.start(item_type, "model", self._model_span, now)
        item_id = random_id() if item_type == "tool_use" else new_item_id()
        return _Part(item_type, item_id, span, span.span_id if span else None, now)

    def add_text(self, event: Delta, now: int) -> None:
        if not event.delta:
            # An empty delta is only a sign of life. Count the time towards the call that is being written, if any.
            if self.calls:
                self.calls[-1].last_delta_at = now
            return
        starts = event.starts_item or type(event) is not self._latest_delta_class
        if starts:
            self._start_text(event, now)
        part = self.texts[-1]
        part.pieces.append(event.delta)
        part.last_delta_at = now
        if self._emits:
            self._run.events.emit(type(event)(event.delta, starts, item_id=part.item_id, span_id=part.span_id))
            if part.partial:
                self._emit(part.partial.add(event.delta))

    def _start_text(self, event: Delta, now: int) -> None:
        is_output = isinstance(event, DeltaOutputText)
        part = self._begin("output_text" if is_output else "output_reasoning", now)
        part.partial = self._text_reader() if is_output else None
        self.texts.append(part)
        self._latest_delta_class = type(event)

    def _new_reader(self) -> PartialReader | None:
        output_tool = self._run.spec.output_tool
        return PartialReader(is_wrapped=output_tool.is_wrapped) if self._emits and output_tool else None

    def _text_reader(self) -> PartialReader | None:
        """A provider may split the JSON over several text items, and put one with words of its own before them."""
        if not (self._answer_reader and self._answer_reader.has_found_json):
            self._answer_reader = self._new_reader()
        return self._answer_reader

    def _emit(self, event: Event | None) -> None:
        if event is not None:
            self._run.events.emit(event)

    def start_call(self, event: ToolUseStart, now: int) -> None:
        part = self._by_given_id[event.tool_use_id] = self._begin("tool_use", now)
        tool = self._run.toolbox.by_name.get(event.name)
        part.tool_use_id = unique_call_id(self._run, event.tool_use_id, event.name)
        part.name = tool.name if tool else event.name
        part.partial = self._new_reader() if tool and tool is self._run.spec.output_tool else None
        self.calls.append(part)
        if self._emits:
            self._run.events.emit(ToolUseStart(part.tool_use_id, part.name))

    def add_arguments(self, event: DeltaToolArguments, now: int) -> None:
        if not self.calls:
            return
        part = self._by_given_id.get(event.tool_use_id, self.calls[-1])
        part.pieces.append(event.delta)
        part.last_delta_at = now
        if self._emits and event.delta:
            self._run.events.emit(DeltaToolArguments(part.tool_use_id, event.delta))
            if part.partial:
                self._emit(part.partial.add(event.delta))

    def finish(self, items: Sequence[OutputItem], now: int) -> list[OutputItem]:
        """Match each finished item with what was streamed of it, and stream whatever was not."""
        # Reversed, so that each item takes the earliest part from the end of its list.
        self.texts.reverse()
        self.calls.reverse()
        finished = [self._finish_item(item, now) for item in items]
        self.discard()
        return finished

    def _finish_item(self, item: OutputItem, now: int) -> OutputItem:
        run = self._run
        if isinstance(item, ToolUse):
            if not self.calls:
                self.start_call(ToolUseStart(item.tool_use_id, item.name), now)
            part, tool = self.calls.pop(), run.toolbox.by_name.get(item.name)
            is_answer = True if tool and tool is run.spec.output_tool else None
            name = tool.name if tool else item.name
            item = part.identify(item, tool_use_id=part.tool_use_id, name=name, is_answer=is_answer)
        elif isinstance(item, _Text) and item.content and self.texts and self.texts[-1].type == item.type:
            part = self.texts.pop()
            item = part.identify(item)
            if self._emits and (item.provider_data or getattr(item, "citations", None)):
                run.events.emit(text_event(item, "", starts_item=False, later_items=len(self.texts)))
        else:
            part = self._begin(item.type, now)
            item = part.identify(item)
            if self._emits:
                run.events.emit_item(item, later_items=len(self.texts))
        if part.partial:
            if not part.pieces:
                # Some providers send a call's arguments only whole.
                self._emit(part.partial.add(item.content))
            self._emit(part.partial.read())
        run.span.messages.finish(part.span, item, end_time=part.last_delta_at)
        return item

    def discard(self) -> None:
        """End the spans of the parts that never became items."""
        for part in (*self.texts, *self.calls):
            self._run.span.messages.finish(part.span, part.so_far(), end_time=part.last_delta_at, discarded=True)


def unique_call_id(run: Run, wanted: str, tool_name: str) -> str:
    """`wanted`, or a variation of it that no other call has, in this run or in those that it nests with."""
    tool = run.toolbox.by_name.get(tool_name)
    if tool and tool.may_pause and run.scope and run.scope.call:
        # A sub-agent's rows, and so its ids, leave the history when it ends. Add the parent call's id, so that an
        # earlier approval cannot match a new call.
        suffix = f"_{zlib.crc32(run.scope.call.tool_use_id.encode()):08x}"
        wanted += "" if suffix in wanted else suffix
    return claim_id(encodable(wanted), run.nest.taken_ids)
