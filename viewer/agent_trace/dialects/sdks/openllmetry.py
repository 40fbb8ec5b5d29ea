"""OpenLLMetry, Traceloop's instrumentations. They write the GenAI conventions and attributes of their own."""

from typing import Any

from msgspec.structs import replace

from agent_trace.dialects.dialect import Dialect, attribute, first, has_key, unflatten
from agent_trace.dialects.sdks import genai
from agent_trace.nodes import Node
from agent_trace.spans import Attributes, Facts, Kind, SpanData
from agent_trace.text import parsed

_NAME = ("traceloop.entity.name",)


def _adopt_sibling_task(agent: Node) -> None:
    """A nested agent's span is left empty, and its work is under a later sibling task of the same name."""
    if agent.children or not agent.parent:
        return
    siblings = agent.parent.children
    for task in siblings[siblings.index(agent) + 1 :]:
        if task.kind is Kind.WRAPPER and task.label in (f"execute_task {agent.label}", f"{agent.label}.task"):
            siblings.remove(task)
            task.parent, agent.children = agent, [task]
            return


def _identify(facts: Facts, _: Attributes) -> Facts:
    return replace(facts, reshape=_adopt_sibling_task) if facts.kind is Kind.AGENT else facts


def _arguments(span: SpanData) -> Any:
    arguments = first(span.attributes, "gen_ai.tool.call.arguments", "traceloop.entity.input")
    match parsed(arguments):
        case {"input_str": text, **wrapper}:
            return wrapper.get("inputs") or text
        case {"args": [], "kwargs": keywords}:
            return keywords
    return arguments


def _result(span: SpanData) -> Any:
    result = first(span.attributes, "gen_ai.tool.call.result", "traceloop.entity.output")
    match parsed(result):
        case {"output": {"kwargs": {"content": output}}} | {"output": output, "kwargs": _}:
            return output
    return result


DIALECT = Dialect(
    recognises=has_key("traceloop.", "llm.request.", "gen_ai.workflow.nodes"),
    labels={Kind.AGENT: _NAME, Kind.TOOL: ("gen_ai.tool.name", *_NAME)},
    kinds={
        # Its own kinds are coarser than the operation, where it writes both.
        **genai.DIALECT.kinds,
        "traceloop.span.kind": {"agent": Kind.AGENT, "tool": Kind.TOOL, "task": Kind.WRAPPER, "workflow": Kind.WRAPPER},
        "llm.request.type": {"chat": Kind.MODEL, "completion": Kind.MODEL, "embedding": Kind.OTHER},
    },
    identify=_identify,
    content={
        "tools": lambda span: unflatten(span.attributes, "llm.request.functions") or None,
        "arguments": _arguments,
        "result": _result,
        "call_id": attribute("gen_ai.tool.call.id", "traceloop.association.properties.lc_tool_call_id"),
        "input": attribute("traceloop.entity.input"),
        "output": attribute("traceloop.entity.output"),
    },
)
