"""Strands Agents, which records a tool's call as message events."""

from typing import Any

from msgspec.structs import replace

from agent_trace.dialects.dialect import OLDER_CONVENTION, Dialect
from agent_trace.dialects.items import blocks_or_text, result_text
from agent_trace.spans import Attributes, Facts, Kind, SpanData


def _event_field(span: SpanData, event_name: str, field: str) -> Any:
    return next((event.attributes.get(field) for event in reversed(span.events) if event.name == event_name), None)


def _result(span: SpanData) -> Any:
    message = _event_field(span, "gen_ai.choice", "message")
    return None if message is None else result_text(blocks_or_text(message))


def _identify(facts: Facts, _: Attributes) -> Facts:
    return replace(facts, usage_may_be_cumulative=True) if facts.provider == "strands-agents" else facts


DIALECT = Dialect(
    rank=OLDER_CONVENTION,
    kinds={"gen_ai.operation.name": {"execute_event_loop_cycle": Kind.WRAPPER}},
    identify=_identify,
    content={"arguments": lambda span: _event_field(span, "gen_ai.tool.message", "content"), "result": _result},
)
