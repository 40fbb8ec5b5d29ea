"""Providers' own request and response bodies, which several frameworks record as they are."""

from typing import Any

from agent_trace.dialects.dialect import at, first, to_count
from agent_trace.spans import NO_USAGE, Usage


def request_messages(body: Any) -> Any:
    """The messages of an OpenAI, Anthropic or Gemini request, with its instructions first."""
    if not isinstance(body, dict) or (messages := first(body, "messages", "contents", "input")) is None:
        return None
    system = first(body, "system", "instructions", "system_instruction", "systemInstruction")
    if isinstance(system, dict):
        system = system.get("parts")
    listed = messages if isinstance(messages, list) else [{"role": "user", "content": messages}]
    return [{"role": "system", "content": system}, *listed] if system else listed


def response_messages(body: Any) -> Any:
    match body:
        case {"choices": [{"message": message}, *_]} | {"candidates": [{"content": message}, *_]}:
            return [message]
        case {"choices": [{"text": text}, *_]}:
            return [{"role": "assistant", "content": text}]
        case {"output": list(items)}:
            return items
        case {"role": _, "content": content}:
            return [{"role": "assistant", "content": content, "tool_calls": body.get("tool_calls")}]
    return None


def finish_reason(body: Any) -> Any:
    match body:
        case {"choices": [{"finish_reason": reason}, *_]} | {"candidates": [{"finishReason": reason}, *_]}:
            return reason
    return at(body, "stop_reason")


def usage(reported: Any) -> Usage:
    """From a response's usage object, with cache counts inside the input and reasoning inside the output."""
    if not isinstance(reported, dict):
        return NO_USAGE

    def number(*paths: str) -> int | None:
        return next((found for path in paths if (found := to_count(at(reported, *path.split(".")))) is not None), None)

    input_tokens = number("prompt_tokens", "input_tokens", "promptTokenCount", "inputTokens")
    output_tokens = number("completion_tokens", "output_tokens", "candidatesTokenCount", "outputTokens")
    read = number("cache_read_input_tokens", "cacheReadInputTokens")
    written = number("cache_creation_input_tokens", "cacheWriteInputTokens")
    thoughts = number("thoughtsTokenCount")
    # Anthropic and Bedrock leave cached tokens out of the input, and Gemini its thoughts out of the output.
    if input_tokens is not None and "prompt_tokens" not in reported:
        input_tokens += (read or 0) + (written or 0)
    if thoughts:
        output_tokens = (output_tokens or 0) + thoughts
    cached = ("prompt_tokens_details.cached_tokens", "input_tokens_details.cached_tokens", "cachedContentTokenCount")
    reasoning = ("completion_tokens_details.reasoning_tokens", "output_tokens_details.reasoning_tokens")
    return Usage(input_tokens, output_tokens, read or number(*cached), written, thoughts or number(*reasoning))
