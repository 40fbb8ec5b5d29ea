"""pydantic-ai, where it departs from the GenAI conventions. Version 1.0 names an operation only for model calls."""

from typing import Any

from msgspec.structs import replace

from agent_trace.dialects.dialect import OLDER_CONVENTION, Dialect, at, attribute
from agent_trace.spans import Attributes, Facts, Kind, SpanData
from agent_trace.text import as_text, parsed

_DETAILS = "gen_ai.usage.details."
_CHOICE = "gen_ai.choice"


def _identify(facts: Facts, attributes: Attributes) -> Facts:
    if facts.kind is not Kind.OTHER:
        return facts
    if facts.agent and facts.name.startswith(("agent run", "invoke_agent ")):
        return replace(facts, kind=Kind.AGENT, label=facts.agent)
    if (tool := attributes.get("gen_ai.tool.name")) and facts.name.startswith(("running tool", "execute_tool ")):
        return replace(facts, kind=Kind.TOOL, label=str(tool))
    return replace(facts, kind=Kind.WRAPPER) if facts.name == "running tools" else facts


def _events(span: SpanData) -> list[dict[str, Any]]:
    """Its first format has a model call's message events in one attribute."""
    events = parsed(span.attributes.get("events"))
    listed = events if isinstance(events, list) else []
    return [event for event in listed if as_text(at(event, "event.name")).startswith("gen_ai.")]


def _request(span: SpanData) -> Any:
    messages = [event for event in _events(span) if event["event.name"] != _CHOICE]
    return [each | {"tool_call_id": each.get("id")} for each in messages] or None


def _response(span: SpanData) -> Any:
    if (result := span.attributes.get("final_result")) is not None:
        return [{"role": "assistant", "content": as_text(result)}]
    return [event.get("message") for event in _events(span) if event["event.name"] == _CHOICE] or None


DIALECT = Dialect(
    rank=OLDER_CONVENTION,
    facts={"agent": ("agent_name",)},
    usage={
        "cache_read_tokens": (_DETAILS + "cache_read_tokens", _DETAILS + "cache_read_input_tokens"),
        "cache_write_tokens": (_DETAILS + "cache_write_tokens", _DETAILS + "cache_creation_input_tokens"),
        "reasoning_tokens": (_DETAILS + "reasoning_tokens",),
        "cost": ("operation.cost",),
    },
    identify=_identify,
    content={
        "request": _request,
        "response": _response,
        "tools": lambda span: at(parsed(span.attributes.get("model_request_parameters")), "function_tools"),
        "arguments": attribute("tool_arguments"),
        "result": attribute("tool_response"),
    },
)
