"""Where each dialect keeps prompts, answers, tool arguments and errors."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct

from agent_trace.dialects.facts import TOOL_RETRY_EVENT, first, is_true
from agent_trace.dialects.items import INSTRUCTIONS, Item, blocks_or_text, from_message, from_messages, result_text
from agent_trace.spans import Attributes, SpanData
from agent_trace.text import as_text, parsed

MESSAGE_CONTENT = "spanwise.message.content"
SYSTEM_INSTRUCTIONS = "gen_ai.system_instructions"
TOOL_DEFINITIONS = "gen_ai.tool.definitions"
TOOL_ARGUMENTS = "gen_ai.tool.call.arguments"
_MESSAGES = ("gen_ai.input.messages", "gen_ai.output.messages")
_FINISH_REASONS = {"tool_calls": "tool_call", "tool_use": "tool_call", "max_tokens": "length", "end_turn": "stop"}


class Exchange(Struct):
    """A request and its response. `instructions` and `tools` are None when they were not recorded."""

    instructions: str | None
    tools: list[dict[str, Any]] | None
    request: Sequence[Item]
    response: list[Item]


class Listing(Struct):
    """A spanwise request: the first `shared` messages of the request of span `base_id`, then those in `ranges`."""

    base_id: str
    shared: int
    ranges: list[range]


class ToolCall(Struct):
    tool_use_id: str
    arguments: str | None
    result: list[Item]


class Failure(Struct):
    type: str
    message: str
    stack: str
    http_status: int | None


def _with_details(span: SpanData) -> Attributes:
    details = (e.attributes for e in span.events if e.name == "gen_ai.client.inference.operation.details")
    return {key: value for attributes in (*details, span.attributes) for key, value in attributes.items()}


def exchange(span: SpanData) -> Exchange:
    attributes = _with_details(span)
    request = _side(attributes, "user", _MESSAGES[0], "llm.input_messages", "gen_ai.prompt")
    response = _side(attributes, "assistant", _MESSAGES[1], "llm.output_messages", "gen_ai.completion")
    request = request or list(_request_events(span))
    response = response or list(_response_events(span))
    if not response and "final_result" in attributes:
        response = [Item("output_text", as_text(attributes["final_result"]))]
    system = [item.content for item in request if item.type == INSTRUCTIONS]
    return Exchange(
        instructions(span) or "\n".join(system) or None,
        tool_definitions(span),
        [item for item in request if item.type != INSTRUCTIONS],
        response,
    )


def _side(attributes: Attributes, role: str, current: str, openinference: str, older: str) -> list[Item]:
    if (messages := first(attributes, current, older)) is not None:
        return from_messages(messages, role)
    flattened = _unflatten(attributes, openinference) or _unflatten(attributes, older)
    return [item for each in flattened for item in from_message(_decoded_blocks(each), role)]


def _decoded_blocks(message: dict[str, Any]) -> dict[str, Any]:
    return {**message, "content": blocks_or_text(message.get("content"))}


def _unflatten(attributes: Attributes, prefix: str) -> list[dict[str, Any]]:
    """The list of objects that keys such as `PREFIX.0.message.tool_calls.1.tool_call.id` spell out."""
    root: dict[str, Any] = {}
    for key, value in attributes.items():
        if key.startswith(prefix + "."):
            steps = key[len(prefix) + 1 :].split(".", 12)
            *path, last = [s for s in steps if s not in ("message", "tool_call", "message_content", "tool")] or [""]
            branch: Any = root
            for step in path:
                branch = branch.setdefault(step, {}) if isinstance(branch, dict) else None
            if isinstance(branch, dict):
                branch[last] = value
    entries = _numbered_to_lists({key: value for key, value in root.items() if key.isdecimal()})
    return [entry for entry in entries if isinstance(entry, dict)]


def _numbered_to_lists(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if all(key.isdecimal() for key in value):
        return [_numbered_to_lists(value[key]) for key in sorted(value, key=lambda key: (len(key), key))]
    return {key: _numbered_to_lists(each) for key, each in value.items()}


def _request_events(span: SpanData) -> Iterator[Item]:
    for event in span.events:
        match event.name.split("."):
            case ["gen_ai", "content", "prompt"]:
                yield from from_messages(event.attributes.get("gen_ai.prompt"), "user")
            case ["gen_ai", role, "message"]:
                message = _decoded_blocks(event.attributes)
                message["tool_calls"] = parsed(message.get("tool_calls"))
                message["tool_call_id"] = message.get("id") if role == "tool" else None
                yield from from_message(message, role)


def _response_events(span: SpanData) -> Iterator[Item]:
    for event in span.events:
        if event.name in ("gen_ai.choice", "gen_ai.content.completion"):
            answer = first(event.attributes, "message", "gen_ai.completion", "content")
            if isinstance(message := parsed(answer), dict) and message.keys() == {"content"}:
                answer = message["content"]
            yield from from_messages(answer, "assistant")


def instructions(span: SpanData) -> str | None:
    recorded = _with_details(span).get(SYSTEM_INSTRUCTIONS)
    return None if recorded is None else "\n".join(item.content for item in from_messages(recorded, "system"))


def tool_definitions(span: SpanData) -> list[dict[str, Any]] | None:
    attributes = _with_details(span)
    entries = parsed(attributes.get(TOOL_DEFINITIONS))
    if not isinstance(entries, list):
        entries = [parsed(each.get("json_schema")) for each in _unflatten(attributes, "llm.tools")]
        entries = entries or _unflatten(attributes, "llm.request.functions")
        if not entries:
            return None
    functions = (each.get("function", each) for each in entries if isinstance(each, dict))
    return [
        {
            "name": as_text(each.get("name")),
            "description": as_text(each.get("description")),
            "parameters": parsed(first(each, "parameters", "input_schema")) or {},
        }
        for each in functions
        if isinstance(each, dict)
    ]


def tool_call(span: SpanData) -> ToolCall:
    attributes = span.attributes
    events = {event.name: event.attributes for event in span.events}
    arguments = first(attributes, TOOL_ARGUMENTS, "input.value", "traceloop.entity.input", "tool_arguments")
    result = first(attributes, "gen_ai.tool.call.result", "output.value", "traceloop.entity.output", "tool_response")
    if arguments is None:
        arguments = events.get("gen_ai.tool.message", {}).get("content")
    if result is None and "gen_ai.choice" in events:
        result = result_text(blocks_or_text(events["gen_ai.choice"].get("message")))
    if "traceloop.span.kind" in attributes:
        match parsed(arguments):
            case {"input_str": text, **wrapper}:
                arguments = wrapper.get("inputs") or text
            case {"args": [], "kwargs": keywords}:
                arguments = keywords
        match parsed(result):
            case {"output": {"kwargs": {"content": output}}} | {"output": output, "kwargs": _}:
                result = output
    call_id = as_text(
        first(attributes, "gen_ai.tool.call.id", "tool.id", "traceloop.association.properties.lc_tool_call_id")
    )
    return ToolCall(
        call_id,
        None if arguments is None else as_text(arguments),
        [] if result is None else [Item("tool_result_text", as_text(result), call_id)],
    )


def message(span: SpanData) -> Item | None:
    """The item that a spanwise message span records, if content was captured."""
    recorded = parsed(span.attributes.get(MESSAGE_CONTENT))
    items = from_message(recorded, "user") if isinstance(recorded, dict) else []
    if items and span.attributes.get("spanwise.message.type") == "context_summary":
        return Item("context_summary", items[0].content)
    return items[0] if items else None


def request_listing(span: SpanData) -> Listing | None:
    listed = span.attributes.get("spanwise.request.messages")
    if listed is None:
        return None
    bounds = (part.partition("-") for part in str(listed).split(",") if part)
    try:
        return Listing(
            as_text(span.attributes.get("spanwise.request.base_span")),
            max(int(str(span.attributes.get("spanwise.request.base_messages", 0))), 0),
            [range(int(low), int(high or low) + 1) for low, _, high in bounds],
        )
    except ValueError:
        return None


def holder_id(span: SpanData, attribute: str) -> str:
    """The id of the span that holds this one's instructions or tool definitions, when they were not repeated."""
    pointer = "instructions_span" if attribute == SYSTEM_INSTRUCTIONS else "tools_span"
    return as_text(span.attributes.get(f"spanwise.request.{pointer}"))


def was_cut(span: SpanData, attribute: str) -> bool:
    names = parsed(span.attributes.get("spanwise.truncated"))
    return isinstance(names, list | str) and attribute in names


def lost_content(span: SpanData) -> bool:
    """Whether OpenTelemetry's own limits dropped attributes, or cut messages so that they are no longer JSON."""
    texts = (span.attributes.get(key) for key in (*_MESSAGES, SYSTEM_INSTRUCTIONS, TOOL_DEFINITIONS))
    broken = any(isinstance(text, str) and text.startswith("[{") and parsed(text) is text for text in texts)
    return broken or bool(span.dropped_attributes or span.dropped_events)


def failure(span: SpanData) -> Failure:
    exception = next((event.attributes for event in reversed(span.events) if event.name == "exception"), {})
    status = str(span.attributes.get("http.response.status_code"))
    return Failure(
        as_text(span.attributes.get("error.type") or exception.get("exception.type")),
        as_text(exception.get("exception.message") or span.status_message),
        as_text(exception.get("exception.stacktrace")),
        int(status) if status.isdecimal() else None,
    )


def provider(span: SpanData) -> str:
    return as_text(first(span.attributes, "gen_ai.provider.name", "gen_ai.system", "llm.provider", "llm.system"))


def finish_reason(span: SpanData) -> str:
    keys = ("gen_ai.response.finish_reasons", "llm.finish_reason", "gen_ai.completion.0.finish_reason")
    reasons = parsed(first(span.attributes, *keys))
    reason = as_text(reasons[0] if isinstance(reasons, list) and reasons else reasons or None).lower()
    return _FINISH_REASONS.get(reason, reason)


def ends_run(span: SpanData) -> bool:
    return is_true(span.attributes.get("spanwise.tool.ends_run"))


def is_paused(span: SpanData) -> bool:
    return is_true(span.attributes.get("spanwise.tool.paused"))


def decision(span: SpanData) -> str:
    """What became of a call that waited, in words."""
    words = {"approve": "was approved", "deny": "was denied", "supply": "was given its result"}
    decided, by = (as_text(span.attributes.get(f"spanwise.approval.{name}")) for name in ("decision", "by"))
    edited = is_true(span.attributes.get("spanwise.approval.edited"))
    return words.get(decided, decided) + (f" by {by}" if by else "") + (", with other arguments" if edited else "")


def edited_arguments(span: SpanData) -> str:
    return as_text(span.attributes.get("spanwise.approval.arguments"))


def skipped_models(span: SpanData) -> list[str]:
    skipped = parsed(span.attributes.get("spanwise.attempt.skipped"))
    return list(map(as_text, skipped)) if isinstance(skipped, list) else []


def last_retry_time(span: SpanData) -> int:
    return max((event.time for event in span.events if event.name == TOOL_RETRY_EVENT), default=span.start)


def plain_input_output(span: SpanData) -> tuple[str, str]:
    """What went into and came out of a span that is not an agent, a model or a tool."""
    return (
        as_text(first(span.attributes, "input.value", "traceloop.entity.input")),
        as_text(first(span.attributes, "output.value", "traceloop.entity.output")),
    )
