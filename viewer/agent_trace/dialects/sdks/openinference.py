"""OpenInference, the convention of Arize Phoenix's instrumentations."""

from typing import Any

from msgspec.structs import replace

from agent_trace.dialects.dialect import OLDER_CONVENTION, Dialect, Read, attribute, first, unflatten
from agent_trace.dialects.items import blocks_or_text
from agent_trace.spans import Attributes, Facts, Kind, SpanData
from agent_trace.text import parsed_python

# What stands in place of content that was configured to be hidden.
HIDDEN = "__REDACTED__"


def _messages(prefix: str, role: str) -> Read:
    def read(span: SpanData) -> Any:
        messages = (each for each in unflatten(span.attributes, prefix) if each.get("content") != HIDDEN)
        return [{"role": role, **each, "content": blocks_or_text(each.get("content"))} for each in messages] or None

    return read


def _value(key: str) -> Read:
    return lambda span: None if (value := first(span.attributes, key)) == HIDDEN else value


def _arguments(span: SpanData) -> Any:
    match arguments := parsed_python(_value("input.value")(span)):
        case {"args": [], "kwargs": dict(keywords)}:
            return keywords
    return arguments


def _identify(facts: Facts, attributes: Attributes) -> Facts:
    """Its LangChain instrumentation takes even a tool for an agent, if that word is in its name."""
    if attributes.get("openinference.span.kind") == "AGENT" and attributes.get("tool.name") == facts.name:
        return replace(facts, kind=Kind.TOOL)
    return facts


DIALECT = Dialect(
    rank=OLDER_CONVENTION,
    kinds={
        "openinference.span.kind": {
            "agent": Kind.AGENT,
            "llm": Kind.MODEL,
            "tool": Kind.TOOL,
            **dict.fromkeys(("retriever", "reranker"), Kind.RETRIEVAL),
            "chain": Kind.WRAPPER,
            **dict.fromkeys(("embedding", "guardrail", "evaluator", "prompt"), Kind.OTHER),
        }
    },
    labels={Kind.TOOL: ("tool.name",)},
    facts={
        "agent": ("agent.name",),
        "model": ("llm.model_name", "embedding.model_name"),
        "provider": ("llm.provider", "llm.system"),
    },
    usage={
        "input_tokens": ("llm.token_count.prompt",),
        "output_tokens": ("llm.token_count.completion",),
        "cache_read_tokens": ("llm.token_count.prompt_details.cache_read",),
        "cache_write_tokens": ("llm.token_count.prompt_details.cache_write",),
        "reasoning_tokens": ("llm.token_count.completion_details.reasoning",),
        "cost": ("llm.cost.total",),
    },
    identify=_identify,
    content={
        "request": _messages("llm.input_messages", "user"),
        "response": _messages("llm.output_messages", "assistant"),
        "tools": lambda span: [each.get("json_schema") for each in unflatten(span.attributes, "llm.tools")] or None,
        "arguments": _arguments,
        "result": _value("output.value"),
        "call_id": attribute("tool.id"),
        "input": _value("input.value"),
        "output": _value("output.value"),
        "documents": lambda span: (
            unflatten(span.attributes, "retrieval.documents")
            or unflatten(span.attributes, "reranker.output_documents")
            or None
        ),
        "finish_reason": attribute("llm.finish_reason"),
    },
)
