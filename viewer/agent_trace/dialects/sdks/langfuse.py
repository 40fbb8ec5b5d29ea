"""The Langfuse SDKs, from version 3, with their LangChain and OpenAI integrations."""

from typing import Any

from msgspec.structs import replace

from agent_trace.dialects import bodies
from agent_trace.dialects.dialect import Dialect, at, attribute, has_key, to_amount, to_count
from agent_trace.dialects.sdks import langchain
from agent_trace.spans import Attributes, Facts, Kind, SpanData, Usage
from agent_trace.text import parsed, parsed_python

_PREFIX = "langfuse.observation."
_input, _output = attribute(_PREFIX + "input"), attribute(_PREFIX + "output")


def _usage(details: dict[str, Any]) -> Usage:
    """Langfuse's own counts do not overlap: `input` leaves out `input_cache_read`, and so on."""
    if not details.keys() & {"input", "output"}:
        return bodies.usage(details)
    # A service tier is the exception: its count repeats the others.
    counts = {key: to_count(value) or 0 for key, value in details.items() if "priority" not in key}

    def total(*words: str) -> int | None:
        found = [count for key, count in counts.items() if any(word in key for word in words)]
        return sum(found) if found else None

    return Usage(
        input_tokens=total("input", "cached_modality"),
        output_tokens=total("output"),
        cache_read_tokens=total("cache_read", "input_cached", "cached_modality"),
        cache_write_tokens=total("cache_creation", "cache_write"),
        reasoning_tokens=total("reasoning"),
    )


def _count(usage: Usage, _: Facts, attributes: Attributes) -> Usage:
    if isinstance(details := parsed(attributes.get(_PREFIX + "usage_details")), dict) and details:
        usage = _usage(details)
    if isinstance(costs := parsed(attributes.get(_PREFIX + "cost_details")), dict) and costs:
        total = to_amount(costs.get("total"))
        usage = replace(usage, cost=sum(to_amount(each) or 0 for each in costs.values()) if total is None else total)
    return usage


def _is_definition(message: Any) -> bool:
    """The LangChain integration lists the tools after the messages, each as a tool message that answers no call."""
    return at(message, "role") == "tool" and isinstance(at(message, "content"), dict) and "tool_call_id" not in message


def _is_generation(span: SpanData) -> bool:
    return span.attributes.get(_PREFIX + "type") == "generation"


def _request(span: SpanData) -> Any:
    if (messages := langchain.request(_input(span))) is None:
        return _input(span) if _is_generation(span) else None
    return [message for message in messages if not _is_definition(message)]


def _response(span: SpanData) -> Any:
    return langchain.response(_output(span)) or (_output(span) if _is_generation(span) else None)


def _tools(span: SpanData) -> Any:
    recorded = parsed(_input(span))
    if isinstance(recorded, list):
        return [message["content"] for message in recorded if _is_definition(message)] or None
    return at(recorded, "tools")


DIALECT = Dialect(
    recognises=has_key(_PREFIX),
    kinds={
        _PREFIX + "type": {
            "agent": Kind.AGENT,
            "generation": Kind.MODEL,
            "tool": Kind.TOOL,
            "retriever": Kind.RETRIEVAL,
            "chain": Kind.WRAPPER,
            "event": Kind.LOG,
            **dict.fromkeys(("embedding", "evaluator", "guardrail"), Kind.OTHER),
        }
    },
    facts={"model": (_PREFIX + "model.name",)},
    conversation=("session.id", "langfuse.session.id"),
    count=_count,
    count_by=r"langfuse\.observation\.(usage|cost)_details",
    content={
        "request": _request,
        "response": _response,
        "tools": _tools,
        "arguments": lambda span: parsed_python(_input(span)),
        "result": lambda span: langchain.tool_result(_output(span)),
        "input": _input,
        "output": _output,
        "documents": lambda span: langchain.documents(_output(span)),
    },
)
