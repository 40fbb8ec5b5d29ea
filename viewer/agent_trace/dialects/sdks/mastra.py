"""Mastra. A model call's response is on the step around it, and its request is only a preview."""

import re
from typing import Any

from msgspec.structs import replace

from agent_trace.dialects.dialect import Dialect, Read, at
from agent_trace.dialects.sdks.vercel import assistant_message
from agent_trace.nodes import Node
from agent_trace.spans import Attributes, Facts, Gap, Kind, SpanData
from agent_trace.text import as_text, parsed

_TYPE = "mastra.span.type"
_PLACEHOLDER = re.compile(r"\[tool(-result)?: [^\]]*\]")
_ONE_SPAN_FOR_ALL_STEPS = Gap("this version of Mastra records all the steps of a run as one model call")


def _pair_with_step(call: Node) -> None:
    if call.parent and call.parent.span.facts.name.startswith(("agent_step", "model_step")):
        call.twin = call.parent


def _identify(facts: Facts, attributes: Attributes) -> Facts:
    match attributes.get(_TYPE):
        case "model_inference":
            return replace(facts, reshape=_pair_with_step)
        case "model_generation" if facts.kind is Kind.MODEL:
            return replace(facts, gap=_ONE_SPAN_FOR_ALL_STEPS)
        case "model_generation" | "model_step" | "model_chunk" | "processor_run" | "generic" | "mapping":
            return replace(facts, kind=Kind.WRAPPER, unread="")
    return facts


def _step_attribute(side: str) -> Read:
    return lambda span: span.attributes.get(f"mastra.{span.attributes.get(_TYPE)}.{side}")


def _has_placeholder(message: Any) -> bool:
    return at(message, "role") in ("assistant", "tool") and bool(_PLACEHOLDER.search(as_text(message)))


def _recorded_request(span: SpanData) -> Any:
    recorded = parsed(span.attributes.get("gen_ai.input.messages") or _step_attribute("input")(span))
    return at(recorded, "messages") or recorded


def _request(span: SpanData) -> Any:
    """Without the messages in which `[tool: NAME]` stands for a call or a result; the tool spans have those."""
    messages = _recorded_request(span)
    if not isinstance(messages, list) or not any(map(_has_placeholder, messages)):
        return messages
    return [each for each in messages if not _has_placeholder(each) and at(each, "role") != "tool"]


def _is_shortened(span: SpanData) -> bool:
    messages = _recorded_request(span)
    return isinstance(messages, list) and any(map(_has_placeholder, messages))


def _response(span: SpanData) -> Any:
    output = parsed(_step_attribute("output")(span))
    return assistant_message(None, at(output, "text") or at(output, "object"), at(output, "toolCalls"))


DIALECT = Dialect(
    recognises=lambda name, keys: _TYPE in keys,
    conversation=("gen_ai.conversation.id", "mastra.metadata.threadId"),
    identify=_identify,
    identify_by=re.escape(_TYPE),
    content={
        "request": _request,
        "response": _response,
        "shortened": _is_shortened,
        "input": _step_attribute("input"),
        "output": _step_attribute("output"),
    },
)
