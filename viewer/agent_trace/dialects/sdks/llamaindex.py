"""LlamaIndex, through OpenInference. A span is named `Class.method`, and takes its kind from the class alone."""

import re
from typing import Any

from msgspec.structs import replace

from agent_trace.dialects.dialect import Dialect
from agent_trace.nodes import Node
from agent_trace.spans import Attributes, Facts, Kind, SpanData
from agent_trace.text import parsed

_AGENT_RUN = r"(\w*Agent|AgentWorkflow)\.run"
_AGENT_STEP = r"\w+\.(run_agent_step|setup_agent)"
_HELPER = r"\w+\._(prepare_\w+|a?retrieve|a?get_\w+_embeddings?)"
_TOOL = r"\w*Tool\.(a?call|__call__)"
_is_llamaindex_name = re.compile("|".join((_AGENT_RUN, _AGENT_STEP, _HELPER, _TOOL))).fullmatch
_AGENT_NAME = re.compile(r"current_agent_name='([^']+)'")


def _name_after_first_step(agent: Node) -> None:
    agent.label = next((step.span.facts.agent for step in agent.children if step.span.facts.agent), agent.label)


def _identify(facts: Facts, attributes: Attributes) -> Facts:
    if re.fullmatch(_HELPER, facts.name):
        return replace(facts, kind=Kind.WRAPPER)
    if re.fullmatch(_AGENT_RUN, facts.name):
        return replace(facts, kind=Kind.AGENT, reshape=_name_after_first_step)
    # The name is only in the printed event that a step was given, after the messages.
    if re.fullmatch(_AGENT_STEP, facts.name) and (names := _AGENT_NAME.findall(str(attributes.get("input.value")))):
        return replace(facts, agent=names[-1], names_active_agent=True)
    return facts


def _arguments(span: SpanData) -> Any:
    match parsed(span.attributes.get("input.value")):
        case {"kwargs": keywords, **others} if not others.get("args"):
            return keywords
    return None


def _result(span: SpanData) -> Any:
    match parsed(span.attributes.get("output.value")):
        case {"tool_name": _, "raw_output": output}:
            return output
    return None


DIALECT = Dialect(
    recognises=lambda name, keys: "openinference.span.kind" in keys and bool(_is_llamaindex_name(name)),
    identify=_identify,
    identify_by=r"input\.value",
    content={"arguments": _arguments, "result": _result},
)
