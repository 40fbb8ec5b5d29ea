"""Agno, through OpenInference. For version 1, a model span has the provider's response and nothing read from it."""

import re
from collections.abc import Collection
from typing import Any

from agent_trace.dialects import bodies
from agent_trace.dialects.dialect import Dialect, at, has_key
from agent_trace.spans import NO_USAGE, Attributes, Facts, Kind, SpanData, Usage
from agent_trace.text import as_text, parsed

_is_run = has_key("agno.agent", "agno.team")
_is_call_name = re.compile(r"\w+\.a?invoke(_stream)?").fullmatch


def _recognises(name: str, keys: Collection[str]) -> bool:
    is_unread = "llm.token_count.prompt" not in keys and "llm.output_messages.0.message.role" not in keys
    return "openinference.span.kind" in keys and (_is_run(name, keys) or bool(is_unread and _is_call_name(name)))


def _count(usage: Usage, facts: Facts, attributes: Attributes) -> Usage:
    output = parsed(attributes.get("output.value")) if facts.kind is Kind.MODEL else None
    last = parsed(output[-1]) if isinstance(output, list) and output else output
    return bodies.usage(at(last, "usage")) if usage == NO_USAGE else usage


def _chunk_text(chunk: Any) -> str:
    match parsed(chunk):
        case {"choices": [{"delta": {"content": text}}, *_]}:
            return as_text(text)
    return ""


def _response(span: SpanData) -> Any:
    match output := parsed(span.attributes.get("output.value")):
        case {"content": content, "content_type": _}:  # of a whole run
            return [{"role": "assistant", "content": as_text(content)}]
        case list(chunks) if _is_call_name(span.name):
            return [{"role": "assistant", "content": "".join(map(_chunk_text, chunks))}]
    return bodies.response_messages(output) if _is_call_name(span.name) else None


DIALECT = Dialect(
    recognises=_recognises,
    labels={Kind.AGENT: ("agno.agent", "agno.team")},
    count=_count,
    count_by=r"output\.value",
    content={"response": _response},
)
