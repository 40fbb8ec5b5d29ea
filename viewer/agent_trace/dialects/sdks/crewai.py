"""CrewAI, through OpenInference. An agent that is given work by another may have no span of its own."""

from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from agent_trace.dialects.dialect import Dialect, at
from agent_trace.nodes import Node, stand_in
from agent_trace.spans import Attributes, Facts, Kind, SpanData
from agent_trace.text import as_text, parsed


def _recognises(name: str, keys: Collection[str]) -> bool:
    is_delegation = "coworker" in name and "tool.name" in keys
    is_agent = "graph.node.id" in keys and (name.endswith(("._execute_core", ".execute", ".kickoff")))
    return is_delegation or is_agent


def _add_coworker(tool: Node) -> Node | None:
    if not tool.children or any(child.kind is Kind.AGENT for child in tool.children):
        return None
    name = tool.span.facts.agent
    coworker = stand_in(f"{tool.span.span_id}-agent", Facts(Kind.AGENT, name, name, name), tool.start, tool.end)
    coworker.parent, coworker.children, tool.children = tool, tool.children, [coworker]
    for child in coworker.children:
        child.parent = coworker
    return coworker


def _identify(facts: Facts, attributes: Attributes) -> Facts:
    if facts.kind is Kind.AGENT and (role := as_text(attributes.get("graph.node.id")).strip()):
        return replace(facts, label=role, agent=role)
    if facts.kind is Kind.TOOL and (role := as_text(at(parsed(attributes.get("input.value")), "coworker")).strip()):
        return replace(facts, agent=role, reshape=_add_coworker)
    return facts


def _task(span: SpanData, field: str, role: str) -> Any:
    """From a task's output, which has the task and the answer without CrewAI's prompt around them."""
    text = at(parsed(span.attributes.get("output.value")), field)
    return [{"role": role, "content": text}] if text and "graph.node.id" in span.attributes else None


DIALECT = Dialect(
    recognises=_recognises,
    identify=_identify,
    identify_by=r"graph\.node\.id|input\.value",
    content={
        "request": lambda span: _task(span, "description", "user"),
        "response": lambda span: _task(span, "raw", "assistant"),
    },
)
