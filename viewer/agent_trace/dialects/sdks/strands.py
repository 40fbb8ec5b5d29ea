"""Strands Agents, which records a tool's call as message events."""

from typing import Any

from msgspec.structs import replace

from agent_trace.dialects.dialect import OLDER_CONVENTION, Dialect, at, attribute, first
from agent_trace.dialects.items import blocks_or_text, result_text
from agent_trace.spans import Attributes, Facts, Kind, SpanData
from agent_trace.text import parsed

_CYCLE = "execute_event_loop_cycle"


def _event_field(span: SpanData, event_name: str, field: str) -> Any:
    values = (event.attributes.get(field) for event in reversed(span.events) if event.name == event_name)
    return next((value for value in values if value is not None), None)


def _only_part(span: SpanData, field: str) -> Any:
    """With the latest conventions, the call and its result are each a message of one part."""
    match parsed(_event_field(span, "gen_ai.client.inference.operation.details", field)):
        case [{"parts": [part]}]:
            return part
    return None


def _arguments(span: SpanData) -> Any:
    arguments = _event_field(span, "gen_ai.tool.message", "content")
    return at(_only_part(span, "gen_ai.input.messages"), "arguments") if arguments is None else arguments


def _result(span: SpanData) -> Any:
    message = _event_field(span, "gen_ai.choice", "message")
    if message is None:
        message = at(_only_part(span, "gen_ai.output.messages"), "response")
    return None if message is None else result_text(blocks_or_text(message))


def _has_failed(attributes: Attributes) -> bool:
    return bool(first(attributes, "gen_ai.tool.status", "tool.status") == "error")


def _identify(facts: Facts, attributes: Attributes) -> Facts:
    # Early versions name no operation for a cycle, and give a failed tool no error status.
    if facts.name == _CYCLE:
        return replace(facts, kind=Kind.WRAPPER)
    if facts.provider != "strands-agents":
        return facts
    return replace(facts, usage_may_be_cumulative=True, failed=_has_failed(attributes))


DIALECT = Dialect(
    rank=OLDER_CONVENTION,
    kinds={"gen_ai.operation.name": {_CYCLE: Kind.WRAPPER}},
    usage={"cache_write_tokens": ("gen_ai.usage.cache_write_input_tokens",)},
    identify=_identify,
    identify_by=r"(gen_ai\.)?tool\.status",
    content={
        "instructions": attribute("system_prompt"),
        "arguments": _arguments,
        "result": _result,
        "error": lambda span: _result(span) if _has_failed(span.attributes) else None,
    },
)
