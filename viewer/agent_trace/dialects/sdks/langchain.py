"""LangChain and LangGraph, whoever records them: the metadata of a graph, and serialised objects."""

import re
from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from agent_trace.dialects import bodies
from agent_trace.dialects.dialect import FRAMEWORK, Dialect, at, has_key
from agent_trace.dialects.items import is_message, result_text
from agent_trace.nodes import Node
from agent_trace.spans import Attributes, Facts, Kind
from agent_trace.text import as_text, parsed

_METADATA = ("langsmith.metadata.", "langfuse.observation.metadata.")
_SIGNALS = ("ParentCommand(", "GraphInterrupt(", "(Interrupt(")
_EXECUTOR = "AgentExecutor"
_is_executor_part = re.compile(r"Runnable\w+<.*>|\w*OutputParser").fullmatch
_has_metadata = has_key(*_METADATA)
_ROLES = {"human": "user", "ai": "assistant", "system": "system", "tool": "tool", "developer": "system"}


def _clear_signal(node: Node) -> None:
    """LangGraph hands off and pauses by raising exceptions, which its tracers record as failures."""
    if node.span.failed:
        span = node.span.read()
        messages = [span.status_message, *(as_text(event.attributes.get("exception.message")) for event in span.events)]
        if any(message.startswith(_SIGNALS) for message in messages):
            node.span = replace(node.span, failed=False)


def _make_graph_an_agent(graph_node: Node) -> None:
    """Nothing marks the run of a graph, except that its children are the graph's nodes."""
    graph = graph_node.parent
    if graph and graph.kind is Kind.WRAPPER:
        graph.kind = Kind.AGENT
    _clear_signal(graph_node)


def identify_chain(facts: Facts, metadata: Attributes) -> Facts:
    """Langfuse and OpenInference take any chain with "agent" in its name for an agent, and no other."""
    if facts.kind not in (Kind.WRAPPER, Kind.AGENT):
        return facts
    if facts.name in (metadata.get("lc_agent_name"), _EXECUTOR):
        return replace(facts, kind=Kind.AGENT, agent=facts.name)
    if metadata.get("langgraph_node") == facts.name:
        return replace(facts, kind=Kind.WRAPPER, reshape=_make_graph_an_agent)
    if metadata.get("langgraph_node") or _is_executor_part(facts.name):
        return replace(facts, kind=Kind.WRAPPER)
    return facts


def _identify(facts: Facts, attributes: Attributes) -> Facts:
    # Langfuse writes each value as JSON.
    metadata = {key.rpartition(".")[2]: as_text(value).strip('"') for key, value in attributes.items()}
    return identify_chain(replace(facts, reshape=facts.reshape or _clear_signal), metadata)


def _recognises(name: str, keys: Collection[str]) -> bool:
    return _has_metadata(name, keys) or name == _EXECUTOR or bool(_is_executor_part(name))


DIALECT = Dialect(
    rank=FRAMEWORK - 1,
    recognises=_recognises,
    conversation=tuple(prefix + key for prefix in _METADATA for key in ("thread_id", "session_id", "conversation_id")),
    identify=_identify,
    identify_by=r"(langsmith|langfuse\.observation)\.metadata\.(lc_agent_name|langgraph_node)",
)


def _fields(serialised: Any) -> Any:
    match serialised:
        case {"lc": _}:
            return serialised.get("kwargs")
        case {"type": kind, "data": dict(fields)}:
            return {"type": kind} | fields
    return serialised


def _message(entry: Any) -> Any:
    match _fields(entry):
        case [str(role), content]:
            return {"role": _ROLES.get(role, role), "content": content}
        case {"content": _, **fields} as message if "role" not in fields:
            # LangChain for JavaScript gives the type only as the name of the class.
            # That is the last string in its id, as in ["langchain_core", "messages", "AIMessage"].
            class_name = as_text(at(entry, "id")).rstrip('"]').rpartition('"')[2]
            kind = fields.get("type") or class_name
            kind = as_text(kind).lower().removesuffix("chunk").removesuffix("message")
            return message | {"role": _ROLES.get(kind, "user"), "type": None}
        case str(text):
            return {"role": "user", "content": text}
    return entry


def _messages(entries: Any) -> Any:
    if not isinstance(entries, list):
        return None
    messages = list(map(_message, entries))
    return messages if all(map(is_message, messages)) else None


def request(recorded: Any) -> Any:
    """The messages that went into a model, a graph or a provider's client."""
    match inputs := parsed(recorded):
        case {"messages": [[dict(), *_] as batch]} | {"prompts": batch}:
            return _messages(batch)
        case dict():
            return _messages(bodies.request_messages(inputs))
    return _messages(inputs)


def response(recorded: Any) -> Any:
    match outputs := parsed(recorded):
        case {"generations": [[dict(generation), *_], *_]}:
            return _messages([generation.get("message") or ["ai", generation.get("text")]])
        case {"messages": [*_, last]}:  # a graph's whole state
            return _messages([last])
    return _messages(bodies.response_messages(outputs))


def finish_reason(recorded: Any) -> Any:
    match outputs := parsed(recorded):
        case {"generations": [[generation, *_], *_]}:
            metadata = at(_fields(at(generation, "message")), "response_metadata")
            return at(generation, "generation_info", "finish_reason") or at(metadata, "stop_reason")
    return bodies.finish_reason(outputs)


def tool_result(recorded: Any) -> Any:
    """Without the `ToolMessage` around it."""
    message = _fields(parsed(recorded))
    return result_text(message.get("content")) if at(message, "tool_call_id") else recorded


def documents(recorded: Any) -> Any:
    found = parsed(recorded)
    found = at(found, "documents") or at(found, "output") or found
    return list(map(_fields, found)) if isinstance(found, list) else None
