"""OpenTelemetry's GenAI conventions, current and older: content on attributes, span events or log records."""

from typing import Any

from msgspec.structs import replace

from agent_trace.dialects.dialect import CONVENTION, Dialect, Read, attribute, first, unflatten
from agent_trace.dialects.items import blocks_or_text, is_message
from agent_trace.spans import Attributes, Event, Facts, Kind, SpanData
from agent_trace.text import parsed

_DETAILS = "gen_ai.client.inference.operation.details"
# What Google's instrumentation writes in place of content that it does not capture.
_NOT_CAPTURED = "<elided>"


def _fields(event: Event) -> Attributes:
    """A span event has its fields as attributes, and a log record in its body."""
    body = parsed(event.body)
    return event.attributes | body if isinstance(body, dict) else event.attributes


def _recorded(key: str) -> Read:
    def read(span: SpanData) -> Any:
        places = (span.attributes, *(_fields(event) for event in reversed(span.events) if event.name == _DETAILS))
        return next((place[key] for place in places if place.get(key) is not None), None)

    return read


def _messages(span: SpanData, current: str, older: str) -> Any:
    messages = _recorded(current)(span)
    if messages is None:
        messages = span.attributes.get(older)
    if messages is None and (flattened := unflatten(span.attributes, older)):
        role = "user" if older == "gen_ai.prompt" else "assistant"
        return [{"role": role, **each, "content": blocks_or_text(each.get("content"))} for each in flattened]
    return messages


def _as_messages(recorded: Any, role: str) -> list[Any]:
    value = parsed(recorded)
    entries = value if isinstance(value, list) else [value]
    return entries if all(map(is_message, entries)) else [{"role": role, "content": blocks_or_text(recorded)}]


def _request(span: SpanData) -> Any:
    if messages := _messages(span, "gen_ai.input.messages", "gen_ai.prompt"):
        return messages
    messages = []
    for event in span.events:
        match event.name.split("."):
            case ["gen_ai", "content", "prompt"]:
                messages += _as_messages(event.attributes.get("gen_ai.prompt"), "user")
            case ["gen_ai", role, "message"] if (fields := _fields(event)).get("content") != _NOT_CAPTURED:
                messages.append(_event_message(role, fields))
    return messages or None


def _event_message(role: str, fields: Attributes) -> Any:
    content = fields.get("content")
    if isinstance(content, dict) and "parts" in content:
        return {"role": role, **content}
    return {
        "role": fields.get("role") or role,
        "content": blocks_or_text(content),
        "tool_calls": parsed(fields.get("tool_calls")),
        "tool_call_id": fields.get("id") if role == "tool" else None,
    }


def _response(span: SpanData) -> Any:
    if messages := _messages(span, "gen_ai.output.messages", "gen_ai.completion"):
        return messages
    messages = []
    for event in span.events:
        if event.name in ("gen_ai.choice", "gen_ai.content.completion"):
            answer = first(_fields(event), "message", "gen_ai.completion", "content")
            if isinstance(message := parsed(answer), dict) and message.keys() == {"content"}:
                answer = message["content"]
            if answer not in (None, {}, _NOT_CAPTURED):
                messages += _as_messages(answer, "assistant")
    return messages or None


def _identify(facts: Facts, attributes: Attributes) -> Facts:
    if attributes.get("gen_ai.transfer.mode") != "pass_control":
        return facts
    return replace(facts, handoff=str(attributes.get("gen_ai.transfer.target.name") or "another agent"))


DIALECT = Dialect(
    rank=CONVENTION,
    kinds={
        "gen_ai.operation.name": {
            "invoke_agent": Kind.AGENT,
            **dict.fromkeys(("chat", "generate_content", "text_completion"), Kind.MODEL),
            "execute_tool": Kind.TOOL,
            "retrieval": Kind.RETRIEVAL,
            **dict.fromkeys(("embeddings", "rerank", "create_agent", "invoke_workflow"), Kind.OTHER),
            **dict.fromkeys(("execute_task", "agent_step"), Kind.WRAPPER),
        }
    },
    labels={Kind.TOOL: ("gen_ai.tool.name",)},
    facts={
        "agent": ("gen_ai.agent.name",),
        "model": ("gen_ai.request.model", "gen_ai.response.model"),
        "answering_model": ("gen_ai.response.model",),
        "provider": ("gen_ai.provider.name", "gen_ai.system"),
        "error_type": ("error.type",),
    },
    usage={
        "input_tokens": ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens"),
        "output_tokens": ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens"),
        "cache_read_tokens": ("gen_ai.usage.cache_read.input_tokens", "gen_ai.usage.cache_read_input_tokens"),
        "cache_write_tokens": (
            "gen_ai.usage.cache_write.input_tokens",
            "gen_ai.usage.cache_creation.input_tokens",
            "gen_ai.usage.cache_creation_input_tokens",
        ),
        "reasoning_tokens": ("gen_ai.usage.reasoning.output_tokens", "gen_ai.usage.reasoning_tokens"),
        "cost": ("gen_ai.usage.cost",),
    },
    conversation=("gen_ai.conversation.id", "session.id"),
    identify=_identify,
    identify_by=r"gen_ai\.transfer\.(mode|target\.name)",
    content={
        "request": _request,
        "response": _response,
        "instructions": _recorded("gen_ai.system_instructions"),
        "tools": _recorded("gen_ai.tool.definitions"),
        "arguments": attribute("gen_ai.tool.call.arguments"),
        "result": attribute("gen_ai.tool.call.result"),
        "call_id": attribute("gen_ai.tool.call.id"),
        "input": attribute("gen_ai.retrieval.query.text"),
        "documents": _recorded("gen_ai.retrieval.documents"),
        "finish_reason": attribute("gen_ai.response.finish_reasons", "gen_ai.completion.0.finish_reason"),
    },
)
