"""Prompts, answers, tool calls, documents and errors, from whichever dialect recorded them.

A dialect's `content` may answer these questions:

    request, response, instructions   messages in any shape that `items` reads
    tools                             a list of tool definitions
    arguments, result, call_id        of a tool call; `result_is_error` if the span's status does not say so
    error                             why it failed, if neither its status nor an exception says
    answer                            of an agent, where that is not what its last model call said
    input, output                     of any other span
    documents                         what a retrieval found: objects with `id`, `score`, `content` and `metadata`
    finish_reason                     in the provider's words
    shortened                         true if the request, as recorded, is not all that the model saw
"""

import math
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from agent_trace.dialects.dialect import first
from agent_trace.dialects.items import INSTRUCTIONS, Item, from_messages
from agent_trace.dialects.lookup import dialects_of
from agent_trace.spans import SpanData
from agent_trace.text import as_text, one_line, parsed

_FINISH_REASONS = {
    **dict.fromkeys(("tool_calls", "tool_use", "function_call"), "tool_call"),
    **dict.fromkeys(("max_tokens", "max_output_tokens"), "length"),
    "safety": "content_filter",
    "end_turn": "stop",
}


class CallContent(Struct):
    """What a model or an agent was sent, and what it said. `instructions` and `tools` are None if not recorded."""

    instructions: str | None
    tools: list[dict[str, Any]] | None
    request: Sequence[Item]
    response: list[Item]


class ToolCall(Struct):
    tool_use_id: str
    arguments: str | None
    result: list[Item]


class Document(Struct, frozen=True):
    """One result of a retrieval. What was not recorded is empty, or None for the score."""

    id: str
    score: float | None
    content: str
    metadata: str


class Failure(Struct):
    type: str
    message: str
    stack: str
    http_status: int | None

    @property
    def headline(self) -> str:
        name = self.type.rpartition(".")[2]
        if self.message == name or self.message.startswith(f"{name}:"):
            name = ""
        return one_line(": ".join(filter(None, (name, self.message))))


def _ask(span: SpanData, question: str) -> Any:
    for dialect in dialects_of(span.name, span.attributes):
        if (read := dialect.content.get(question)) and (answer := read(span)) is not None:
            return answer
    return None


def _messages(span: SpanData, question: str, role: str) -> list[Item]:
    messages = _ask(span, question)
    return [] if messages is None else from_messages(messages, role)


def call_content(span: SpanData) -> CallContent:
    request = _messages(span, "request", "user")
    system = [item.content for item in request if item.type == INSTRUCTIONS]
    return CallContent(
        instructions(span) or "\n".join(system) or None,
        tool_definitions(span),
        [item for item in request if item.type != INSTRUCTIONS],
        _messages(span, "response", "assistant"),
    )


def instructions(span: SpanData) -> str | None:
    recorded = _ask(span, "instructions")
    return None if recorded is None else "\n".join(item.content for item in from_messages(recorded, "system"))


def tool_definitions(span: SpanData) -> list[dict[str, Any]] | None:
    entries = parsed(_ask(span, "tools"))
    if not isinstance(entries, list):
        return None
    functions = (each.get("function", each) for each in map(parsed, entries) if isinstance(each, dict))
    schema_keys = ("parameters", "input_schema", "inputSchema", "parameters_json_schema")
    return [
        {
            "name": as_text(each.get("name")),
            "description": as_text(each.get("description")),
            "parameters": parsed(first(each, *schema_keys)) or {},
        }
        for each in functions
        if isinstance(each, dict)
    ]


def tool_call(span: SpanData) -> ToolCall:
    call_id, arguments, result = as_text(_ask(span, "call_id")), _ask(span, "arguments"), _ask(span, "result")
    is_error = bool(_ask(span, "result_is_error"))
    return ToolCall(
        call_id,
        None if arguments is None else as_text(arguments),
        [] if result is None else [Item("tool_result_text", as_text(result), call_id, is_error=is_error)],
    )


def plain_input_output(span: SpanData) -> tuple[str, str]:
    """What went into and came out of a span that is not an agent, a model or a tool."""
    return as_text(_ask(span, "input")), as_text(_ask(span, "output"))


def given_answer(span: SpanData) -> str:
    return as_text(_ask(span, "answer"))


def documents(span: SpanData) -> list[Document]:
    entries = parsed(_ask(span, "documents"))
    return [_document(entry) for entry in entries] if isinstance(entries, list) else []


def _document(entry: Any) -> Document:
    if not isinstance(entry, dict):
        return Document("", None, as_text(entry), "")
    metadata = parsed(entry.get("metadata"))
    score = first(entry, "score")
    if score is None and isinstance(metadata, dict):
        score = first(metadata, "score", "relevance_score")
    return Document(
        as_text(entry.get("id")),
        finite(score),
        as_text(first(entry, "content", "page_content", "pageContent", "text")),
        as_text(metadata or None),
    )


def finite(value: Any) -> float | None:
    try:
        return number if math.isfinite(number := float(value)) else None
    except (TypeError, ValueError, OverflowError):
        return None


def finish_reason(span: SpanData) -> str:
    reasons = parsed(_ask(span, "finish_reason"))
    reason = as_text(reasons[0] if isinstance(reasons, list) and reasons else reasons or None).lower().replace("-", "_")
    return _FINISH_REASONS.get(reason, reason)


def is_shortened(span: SpanData) -> bool:
    return bool(_ask(span, "shortened"))


def lost_content(span: SpanData) -> bool:
    """Whether OpenTelemetry's own limits dropped attributes, or cut messages so that they are no longer JSON."""
    texts = (_ask(span, question) for question in ("request", "response", "instructions", "tools"))
    broken = any(isinstance(text, str) and text.startswith("[{") and parsed(text) is text for text in texts)
    return broken or bool(span.dropped_attributes or span.dropped_events)


def failure(span: SpanData) -> Failure:
    exception = next((event.attributes for event in reversed(span.events) if event.name == "exception"), {})
    status = str(span.attributes.get("http.response.status_code"))
    return Failure(
        as_text(span.attributes.get("error.type") or exception.get("exception.type")),
        as_text(exception.get("exception.message") or span.status_message or _ask(span, "error")),
        as_text(exception.get("exception.stacktrace")),
        int(status) if status.isdecimal() else None,
    )
