"""Checks a request's body against the types of the provider's own package."""

from functools import cache

from anthropic.types.beta.message_create_params import MessageCreateParamsStreaming
from google.genai import types as google
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from pydantic import TypeAdapter

_TYPES = {
    "chat": CompletionCreateParamsStreaming,
    "responses": ResponseCreateParamsStreaming,
    "anthropic": MessageCreateParamsStreaming,
}


class _GeminiRequest(google.GenerationConfig.__base__):
    contents: list[google.Content]
    system_instruction: google.Content | None = None
    tools: list[google.Tool] | None = None
    tool_config: google.ToolConfig | None = None
    safety_settings: list[google.SafetySetting] | None = None
    generation_config: google.GenerationConfig | None = None


@cache
def _adapter(wire_format):
    return TypeAdapter(_TYPES[wire_format])


def _read_out(value):
    """Lists in these types are validated only as they are read."""
    if isinstance(value, dict):
        # A schema may hold any keyword.
        return {name: _read_out(inner) for name, inner in value.items() if name != "input_schema"}
    return value if isinstance(value, str | int | float | None) else list(map(_read_out, value))


def assert_official(wire_format, body):
    if wire_format == "gemini":
        # It forbids unknown fields itself.
        _GeminiRequest.model_validate(body)
    else:
        # Unknown fields are dropped, so they show as a difference.
        known = _read_out(_adapter(wire_format).validate_python(body))
        assert known == _read_out(body), (known, body)
