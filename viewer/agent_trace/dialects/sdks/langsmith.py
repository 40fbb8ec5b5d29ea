"""LangSmith's OpenTelemetry export. Every run's input and output, whatever its kind, is a prompt and a completion."""

from typing import Any

from msgspec.structs import replace

from agent_trace.dialects.dialect import Dialect, at, attribute, to_count
from agent_trace.dialects.sdks import langchain
from agent_trace.spans import Attributes, Facts, Kind, SpanData, Usage
from agent_trace.text import parsed, parsed_python

_input, _output = attribute("gen_ai.prompt"), attribute("gen_ai.completion")


def _count(usage: Usage, _: Facts, attributes: Attributes) -> Usage:
    metadata = parsed(attributes.get("langsmith.metadata.usage_metadata"))
    inputs, outputs = (
        at(metadata, key) or parsed_python(attributes.get(f"gen_ai.usage.{key}"))
        for key in ("input_token_details", "output_token_details")
    )
    found = {
        "input_tokens": at(metadata, "input_tokens"),
        "output_tokens": at(metadata, "output_tokens"),
        "cache_read_tokens": at(inputs, "cache_read"),
        "cache_write_tokens": at(inputs, "cache_creation"),
        "reasoning_tokens": at(outputs, "reasoning"),
    }
    return replace(usage, **{field: to_count(value) for field, value in found.items() if value is not None})


def _arguments(span: SpanData) -> Any:
    """Older versions have them as Python prints them."""
    match parsed(_input(span)):
        case {"input": str(printed), **others} if not others and isinstance(arguments := parsed_python(printed), dict):
            return arguments
    return _input(span)


def _result(span: SpanData) -> Any:
    match parsed(_output(span)):
        case {"output": output, **others} if not others:
            return langchain.tool_result(output)
    return _output(span)


DIALECT = Dialect(
    recognises=lambda name, keys: "langsmith.span.kind" in keys,
    # Its operation names mislead: a prompt template is a `chat`, and a retriever `embeddings`.
    kinds={
        "langsmith.span.kind": {
            "llm": Kind.MODEL,
            "tool": Kind.TOOL,
            "retriever": Kind.RETRIEVAL,
            "embedding": Kind.OTHER,
            **dict.fromkeys(("chain", "prompt", "parser"), Kind.WRAPPER),
        }
    },
    facts={
        "model": ("gen_ai.request.model", "langsmith.metadata.ls_model_name"),
        "provider": ("langsmith.metadata.ls_provider",),
    },
    count=_count,
    count_by=r"langsmith\.metadata\.usage_metadata|gen_ai\.usage\.(in|out)put_token_details",
    content={
        "request": lambda span: langchain.request(_input(span)),
        "response": lambda span: langchain.response(_output(span)),
        "finish_reason": lambda span: langchain.finish_reason(_output(span)),
        "arguments": _arguments,
        "result": _result,
        "input": _input,
        "output": _output,
        "documents": lambda span: langchain.documents(_output(span)),
    },
)
