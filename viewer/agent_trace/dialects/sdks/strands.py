"""Strands Agents, which records a tool's call as message events."""

from typing import Any

from msgspec.structs import replace

from agent_trace.dialects.dialect import OLDER_CONVENTION, Dialect, attribute
from agent_trace.dialects.items import blocks_or_text, result_text
from agent_trace.spans import Attributes, Facts, Kind, SpanData

_CYCLE = "execute_event_loop_cycle"


def _event_field(span: SpanData, event_name: str, field: str) -> Any:
    return next((event.attributes.get(field) for event in reversed(span.events) if event.name == event_name), None)


def _result(span: SpanData) -> Any:
    message = _event_field(span, "gen_ai.choice", "message")
    return None if message is None else result_text(blocks_or_text(message))


def _identify(facts: Facts, attributes: Attributes) -> Facts:
    # Early versions name no operation for a cycle, and give a failed tool no error status.
    if facts.name == _CYCLE:
        return replace(facts, kind=Kind.WRAPPER)
    if facts.provider != "strands-agents":
        return facts
    return replace(facts, usage_may_be_cumulative=True, failed=attributes.get("tool.status") == "error")


DIALECT = Dialect(
    rank=OLDER_CONVENTION,
    kinds={"gen_ai.operation.name": {_CYCLE: Kind.WRAPPER}},
    usage={"cache_write_tokens": ("gen_ai.usage.cache_write_input_tokens",)},
    identify=_identify,
    identify_by=r"tool\.status",
    content={
        "instructions": attribute("system_prompt"),
        "arguments": lambda span: _event_field(span, "gen_ai.tool.message", "content"),
        "result": _result,
        "error": lambda span: _result(span) if span.attributes.get("tool.status") == "error" else None,
    },
)
