"""LangChain and LangGraph, through OpenInference, which has a run's metadata in one attribute."""

from typing import Any

from agent_trace.dialects.dialect import Dialect
from agent_trace.dialects.sdks import langchain
from agent_trace.spans import Attributes, Facts, Kind, SpanData
from agent_trace.text import parsed

_KIND = "openinference.span.kind"


def _identify(facts: Facts, attributes: Attributes) -> Facts:
    metadata = parsed(attributes.get("metadata")) if facts.kind in (Kind.WRAPPER, Kind.AGENT) else None
    return langchain.identify_chain(facts, metadata) if isinstance(metadata, dict) else facts


def _state(span: SpanData, key: str) -> Any:
    """A graph's state, if it holds messages. Its `llm.input_messages` has only the first of them."""
    state = parsed(span.attributes.get(key)) if span.attributes[_KIND] in ("CHAIN", "AGENT") else None
    return state if isinstance(state, dict) and "messages" in state else None


def _result(span: SpanData) -> Any:
    recorded = span.attributes.get("output.value")
    result = langchain.tool_result(recorded)
    return None if result is recorded else result


DIALECT = Dialect(
    # A graph that is no part of another may have no metadata.
    recognises=lambda name, keys: _KIND in keys and "llm.model_name" not in keys,
    identify=_identify,
    identify_by="metadata",
    content={
        "request": lambda span: langchain.request(_state(span, "input.value")),
        "response": lambda span: langchain.response(_state(span, "output.value")),
        "result": _result,
    },
)
