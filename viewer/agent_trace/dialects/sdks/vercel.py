"""The Vercel AI SDK up to version 6, and version 7's legacy telemetry. Version 7 itself writes the conventions."""

from typing import Any

from msgspec.structs import replace

from agent_trace.dialects.dialect import Dialect, attribute, first
from agent_trace.nodes import Node
from agent_trace.spans import Attributes, Facts, Kind, SpanData
from agent_trace.text import as_text, parsed, parsed_any

_RUNS = {
    "ai.generatetext": "dogenerate",
    "ai.streamtext": "dostream",
    "ai.generateobject": "dogenerate",
    "ai.streamobject": "dostream",
}


def _fail_with_last_call(stream: Node) -> None:
    """A stream hands an error to its reader as one more part, and its own span ends well."""
    calls = [child for child in stream.children if child.kind is Kind.MODEL]
    if calls and calls[-1].span.failed:
        stream.span = replace(stream.span, failed=True)


def _identify(facts: Facts, attributes: Attributes) -> Facts:
    is_stream = attributes.get("ai.operationId") in ("ai.streamText", "ai.streamObject")
    return replace(facts, reshape=_fail_with_last_call) if is_stream else facts


def _request(span: SpanData) -> Any:
    if (messages := span.attributes.get("ai.prompt.messages")) is not None:
        return messages
    prompt = parsed(span.attributes.get("ai.prompt"))
    return first(prompt, "messages", "prompt") if isinstance(prompt, dict) else None


def assistant_message(reasoning: Any, text: Any, calls: Any) -> Any:
    """A response as the AI SDK, and frameworks built on it, give it."""
    parts = [{"type": "reasoning", "text": reasoning}] if reasoning else []
    parts += [{"type": "text", "text": as_text(text)}] if text else []
    for call in calls if isinstance(calls, list) else ():
        if isinstance(call, dict):
            parts.append(call | {"type": "tool-call"})
    return [{"role": "assistant", "content": parts}] if parts else None


def _response(span: SpanData) -> Any:
    attributes = span.attributes
    text = first(attributes, "ai.response.text", "ai.response.object", "ai.result.text", "ai.result.object")
    calls = parsed(first(attributes, "ai.response.toolCalls", "ai.result.toolCalls"))
    return assistant_message(attributes.get("ai.response.reasoning"), text, calls)


def _result(span: SpanData) -> Any:
    """It is JSON, even when the tool returned a string."""
    result = span.attributes.get("ai.toolCall.result")
    text = parsed_any(result)
    return text if isinstance(text, str) else result


DIALECT = Dialect(
    recognises=lambda name, keys: "ai.operationId" in keys,
    kinds={
        "ai.operationId": {
            **dict.fromkeys((*_RUNS, "ai.workflowagent.stream"), Kind.AGENT),
            **{f"{run}.{call}": Kind.MODEL for run, call in _RUNS.items()},
            "ai.toolcall": Kind.TOOL,
            **dict.fromkeys(("ai.embed", "ai.embed.doembed", "ai.embedmany", "ai.embedmany.doembed"), Kind.OTHER),
            **dict.fromkeys(("ai.rerank", "ai.rerank.dorerank", "ai.generatespeech", "ai.transcribe"), Kind.OTHER),
        }
    },
    labels={Kind.TOOL: ("ai.toolCall.name",)},
    facts={"agent": ("ai.telemetry.functionId",), "model": ("ai.model.id",), "provider": ("ai.model.provider",)},
    usage={
        "input_tokens": ("ai.usage.inputTokens", "ai.usage.promptTokens", "ai.usage.tokens"),
        "output_tokens": ("ai.usage.outputTokens", "ai.usage.completionTokens"),
        "cache_read_tokens": ("ai.usage.inputTokenDetails.cacheReadTokens", "ai.usage.cachedInputTokens"),
        "cache_write_tokens": ("ai.usage.inputTokenDetails.cacheWriteTokens",),
        "reasoning_tokens": ("ai.usage.outputTokenDetails.reasoningTokens", "ai.usage.reasoningTokens"),
    },
    conversation=("ai.telemetry.metadata.sessionId",),
    identify=_identify,
    content={
        "request": _request,
        "response": _response,
        "tools": attribute("ai.prompt.tools"),
        "arguments": attribute("ai.toolCall.args"),
        "result": _result,
        "call_id": attribute("ai.toolCall.id"),
        "input": attribute("ai.value", "ai.values"),
        "finish_reason": attribute("ai.response.finishReason"),
    },
)
