"""What a stream yields, and the conversions between events and items."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from spanwise.errors import FailureKind
from spanwise.items import (
    ContextSummary,
    Item,
    OutputReasoning,
    OutputText,
    ProviderToolResult,
    ProviderToolUse,
    ResultItem,
    ToolResultFile,
    ToolResultText,
    ToolUse,
    WaitsFor,
    result_position,
)
from spanwise.usage import Usage


@dataclass(kw_only=True)
class _Event:
    agent: str | None = field(default=None, repr=False)
    # On a sub-agent's events: the tool call that it runs under.
    parent_call_id: str | None = field(default=None, repr=False)


@dataclass(kw_only=True)
class _ItemEvent(_Event):
    item_id: str | None = field(default=None, repr=False, compare=False)
    # Events can arrive out of order. This many items that were sent earlier belong after this one in the history.
    # For a result, only results are counted.
    later_items: int = field(default=0, repr=False)
    span_id: str | None = field(default=None, repr=False)
    provider_data: str | None = field(default=None, repr=False)


@dataclass(kw_only=True)
class _ResultEvent(_ItemEvent):
    # What else the call did. These belong on its `ToolUse`, whose own event came before they were known.
    handed_to: str | None = field(default=None, repr=False)
    run_output: str | None = field(default=None, repr=False)


@dataclass
class DeltaOutputText(_ItemEvent):
    """The next piece of the answer.

    `starts_item` begins a new text. An empty `delta` may carry a text's signature or its citations.
    """

    delta: str
    starts_item: bool = False
    citations: str | None = field(default=None, kw_only=True, repr=False)
    type: Literal["delta_output_text"] = field(default="delta_output_text", init=False, repr=False)


@dataclass
class DeltaOutputReasoning(_ItemEvent):
    """The next piece of the model's reasoning, with the fields of `DeltaOutputText`."""

    delta: str
    starts_item: bool = False
    type: Literal["delta_output_reasoning"] = field(default="delta_output_reasoning", init=False, repr=False)


@dataclass
class ToolUseStart(_Event):
    """The model has named a tool and is still writing its arguments."""

    tool_use_id: str
    name: str
    type: Literal["tool_use_start"] = field(default="tool_use_start", init=False, repr=False)


@dataclass
class DeltaToolArguments(_Event):
    """The next piece of a call's JSON arguments."""

    tool_use_id: str
    delta: str
    type: Literal["delta_tool_arguments"] = field(default="delta_tool_arguments", init=False, repr=False)


@dataclass
class ToolUseEvent(_ItemEvent):
    """A whole call, with its JSON arguments in `content`."""

    tool_use_id: str
    name: str
    content: str
    is_answer: bool | None = field(default=None, repr=False)
    type: Literal["tool_use"] = field(default="tool_use", init=False, repr=False)


@dataclass
class ApprovalRequested(_Event):
    """A call has begun to wait. The run pauses once the turn's other calls have finished."""

    tool_use_id: str
    name: str
    content: str
    waits_for: WaitsFor
    type: Literal["approval_requested"] = field(default="approval_requested", init=False, repr=False)


@dataclass
class ToolResultTextEvent(_ResultEvent):
    """What a call gave. Results arrive as their tools finish."""

    tool_use_id: str
    content: str
    is_error: bool = False
    crashed: bool | None = field(default=None, repr=False)
    type: Literal["tool_result_text"] = field(default="tool_result_text", init=False, repr=False)


@dataclass
class ToolResultFileEvent(_ResultEvent):
    """A file that a call gave, with its MIME type and its URL."""

    tool_use_id: str
    kind: str
    content: str
    type: Literal["tool_result_file"] = field(default="tool_result_file", init=False, repr=False)


@dataclass
class ProviderToolUseEvent(_ItemEvent):
    """A call that the provider ran itself, such as a web search."""

    tool_use_id: str
    name: str
    content: str
    type: Literal["provider_tool_use"] = field(default="provider_tool_use", init=False, repr=False)


@dataclass
class ProviderToolResultEvent(_ItemEvent):
    """What the provider's own call found."""

    tool_use_id: str
    content: str
    type: Literal["provider_tool_result"] = field(default="provider_tool_result", init=False, repr=False)


@dataclass
class ContextSummaryEvent(_ItemEvent):
    """A summary has taken the place of older turns."""

    content: str
    type: Literal["context_summary"] = field(default="context_summary", init=False, repr=False)


@dataclass
class PartialOutput(_Event):
    """The structured answer so far, as plain data that has not been validated. Its last string may be unfinished.

    A long answer is reported each time that it grows by 1/64.
    """

    output: Any
    type: Literal["partial_output"] = field(default="partial_output", init=False, repr=False)


@dataclass
class AnswerSentBack(_Event):
    """The answer that was just streamed is not valid, so the model is asked again."""

    problem: str
    type: Literal["answer_sent_back"] = field(default="answer_sent_back", init=False, repr=False)


@dataclass
class ToolProgress(_Event):
    """What a running tool passed to `ctx.progress`."""

    tool_use_id: str
    name: str
    text: str
    type: Literal["tool_progress"] = field(default="tool_progress", init=False, repr=False)


@dataclass
class Handoff(_Event):
    """Another agent has taken over the conversation."""

    from_agent: str
    to_agent: str
    type: Literal["handoff"] = field(default="handoff", init=False, repr=False)


@dataclass
class UsageEvent(_Event):
    """What one model call used."""

    usage: Usage
    type: Literal["usage"] = field(default="usage", init=False, repr=False)


@dataclass
class AttemptDiscarded(_Event):
    """An attempt failed half-way. Drop what it streamed: its tool starts, and the last `item_count` items."""

    kind: FailureKind
    item_count: int
    type: Literal["attempt_discarded"] = field(default="attempt_discarded", init=False, repr=False)


@dataclass
class ModelSwitched(_Event):
    """The call goes on to a fallback, after a failure of this `kind`."""

    from_model: str
    to_model: str
    kind: FailureKind
    type: Literal["model_switched"] = field(default="model_switched", init=False, repr=False)


Delta = DeltaOutputText | DeltaOutputReasoning
Event = (
    Delta
    | ToolUseStart
    | DeltaToolArguments
    | ToolUseEvent
    | ApprovalRequested
    | ProviderToolUseEvent
    | ProviderToolResultEvent
    | ToolResultTextEvent
    | ToolResultFileEvent
    | ContextSummaryEvent
    | PartialOutput
    | AnswerSentBack
    | ToolProgress
    | Handoff
    | UsageEvent
    | AttemptDiscarded
    | ModelSwitched
)

# For each type of item that arrives whole: its class, its event's class, and the fields that they share.
_WHOLE: dict[str, tuple[type[Any], type[Any], tuple[str, ...]]] = {
    "tool_use": (ToolUse, ToolUseEvent, ("tool_use_id", "name", "content", "is_answer")),
    "tool_result_text": (ToolResultText, ToolResultTextEvent, ("tool_use_id", "content", "is_error", "crashed")),
    "tool_result_file": (ToolResultFile, ToolResultFileEvent, ("tool_use_id", "kind", "content")),
    "provider_tool_use": (ProviderToolUse, ProviderToolUseEvent, ("tool_use_id", "name", "content")),
    "provider_tool_result": (ProviderToolResult, ProviderToolResultEvent, ("tool_use_id", "content")),
    "context_summary": (ContextSummary, ContextSummaryEvent, ("content",)),
}


def _copy_fields(source: Item | Event, names: tuple[str, ...]) -> dict[str, Any]:
    """Those of `names`, and of the fields that all items share, that `source` has a value for."""
    values = ((name, getattr(source, name, None)) for name in (*names, "item_id", "span_id", "provider_data"))
    return {name: value for name, value in values if value is not None}


def text_event(item: OutputText | OutputReasoning, delta: str, *, starts_item: bool, later_items: int) -> Delta:
    """An event with `delta` as its text, and with all of the item's other fields."""
    event_class = DeltaOutputText if isinstance(item, OutputText) else DeltaOutputReasoning
    return event_class(delta, starts_item, later_items=later_items, **_copy_fields(item, ("citations",)))


def item_event(item: Item, later_items: int = 0, call: ToolUse | None = None) -> Event | None:
    """The one event that carries a whole item. Inputs have none. For a result, `call` is the call that it closes."""
    if isinstance(item, OutputText | OutputReasoning):
        return text_event(item, item.content, starts_item=True, later_items=later_items)
    if item.type not in _WHOLE:
        return None
    _, event_class, names = _WHOLE[item.type]
    event: Event = event_class(later_items=later_items, **_copy_fields(item, names))
    if call and isinstance(event, _ResultEvent):
        event.handed_to, event.run_output = call.handed_to, call.run_output
    return event


def items_to_stream(items: Iterable[Item]) -> Iterator[Event]:
    """The events that would have produced these items. Inputs and a paused sub-agent's rows have none."""
    calls: dict[str, ToolUse] = {}
    for item in items:
        if item.parent_call_id is not None:
            continue
        if isinstance(item, ToolUse):
            calls[item.tool_use_id] = item
            yield ToolUseStart(item.tool_use_id, item.name)
        if event := item_event(item, call=calls.get(item.tool_use_id) if isinstance(item, ResultItem) else None):
            yield event


def add_stream_item(history: list[Item], event: Event) -> None:
    """Apply one event to `history`, in place. Sub-agents' events are not part of it, and are skipped."""
    if event.parent_call_id is not None:
        return
    if isinstance(event, Delta):
        _add_delta(history, event)
    elif isinstance(event, AttemptDiscarded):
        del history[max(len(history) - event.item_count, 0) :]
    elif isinstance(event, ApprovalRequested):
        _change_call(history, event.tool_use_id, call_status="waiting", waits_for=event.waits_for)
    elif isinstance(event, _ItemEvent):
        item_class, _, names = _WHOLE[event.type]
        _insert(history, item_class(**_copy_fields(event, names)), event.later_items)
        if isinstance(event, _ResultEvent) and (event.handed_to or event.run_output):
            _change_call(history, event.tool_use_id, handed_to=event.handed_to, run_output=event.run_output)


def _insert(history: list[Item], item: Item, later_items: int) -> None:
    is_result = isinstance(item, ResultItem)
    history.insert(result_position(history, later_items) if is_result else max(len(history) - later_items, 0), item)


def _change_call(history: list[Item], tool_use_id: str, **changes: str | None) -> None:
    for position in reversed(range(len(history))):
        if isinstance(call := history[position], ToolUse) and call.tool_use_id == tool_use_id:
            history[position] = call.replace(**changes)
            return


def _add_delta(history: list[Item], event: Delta) -> None:
    item_class = OutputText if isinstance(event, DeltaOutputText) else OutputReasoning
    # A signature or citations arrive last, when other items may already follow the one that they belong to.
    position = len(history) - 1 - event.later_items
    if event.starts_item or position < 0 or not isinstance(item := history[position], item_class):
        _insert(history, item_class(event.delta, **_copy_fields(event, ("citations",))), event.later_items)
    else:
        late_fields = {name: value for name in ("provider_data", "citations") if (value := getattr(event, name, None))}
        history[position] = item.replace(content=item.content + event.delta, **late_fields)
