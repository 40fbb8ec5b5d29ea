"""Google's Agent Development Kit. Version 1 has content on spans, and version 2 in log records."""

import re
from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from agent_trace.dialects import bodies
from agent_trace.dialects.dialect import Dialect, at, has_key, to_count
from agent_trace.dialects.items import reports_error
from agent_trace.spans import Attributes, Facts, Gap, Kind, SpanData, Usage
from agent_trace.text import parsed

_PREFIX = "gcp.vertex.agent."
_REASONING = "gen_ai.usage.reasoning.output_tokens"
_OLDER_REASONING = "gen_ai.usage.experimental.reasoning_tokens"
# The models that ADK calls itself. It reaches all others through litellm.
_NATIVE_MODEL = re.compile(r"(gemini|gemma|claude)-|(projects|publishers|models|tunedModels|apigee)/")
_CORRECTED = Gap(
    "Google ADK adds reasoning tokens to the output of litellm models a second time, so they were taken off once",
    leaves_out=False,
)
_is_marked = has_key(_PREFIX)
# Early versions and OpenInference have an agent's name only in that of its span.
_agent_run = re.compile(r"agent_run \[(.+)\]").fullmatch


def _recognises(name: str, keys: Collection[str]) -> bool:
    return _is_marked(name, keys) or bool(_agent_run(name)) or (name == "invocation" and not keys)


def _identify(facts: Facts, attributes: Attributes) -> Facts:
    if run := _agent_run(facts.name):
        return replace(facts, kind=Kind.AGENT, label=run[1], agent=run[1])
    # The merged span repeats the results of parallel calls, and each of those has a span of its own.
    if facts.name == "invocation" or facts.name.startswith("invoke_workflow") or facts.label == "(merged tools)":
        return replace(facts, kind=Kind.WRAPPER)
    if to_count(attributes.get(_REASONING)) and facts.model and not _NATIVE_MODEL.match(facts.model):
        return replace(facts, gap=_CORRECTED)
    return facts


def _count(usage: Usage, facts: Facts, attributes: Attributes) -> Usage:
    """ADK takes every model to report its reasoning apart from its output, as Gemini does and litellm does not."""
    output = usage.output_tokens or 0
    if facts.gap is _CORRECTED and output >= 2 * (usage.reasoning_tokens or 0):
        return replace(usage, output_tokens=output - (usage.reasoning_tokens or 0))
    if reasoning := to_count(attributes.get(_OLDER_REASONING)):
        left_out = reasoning if _NATIVE_MODEL.match(facts.model) else 0
        usage = replace(usage, output_tokens=output + left_out, reasoning_tokens=reasoning)
    response = parsed(attributes.get(_PREFIX + "llm_response"))
    cached = to_count(at(response, "usage_metadata", "cached_content_token_count"))
    return usage if cached is None else replace(usage, cache_read_tokens=cached)


def _recorded(span: SpanData, name: str) -> Any:
    """With content capture off, each of these attributes is an empty object."""
    return parsed(span.attributes.get(_PREFIX + name)) or None


def _request(span: SpanData) -> Any:
    request = _recorded(span, "llm_request")
    instructions = at(request, "config", "system_instruction")
    return bodies.request_messages({"contents": at(request, "contents"), "system": instructions})


def _response(span: SpanData) -> Any:
    last_event = parsed(span.attributes.get("output.value")) if _agent_run(span.name) else None
    return at(_recorded(span, "llm_response") or last_event, "content")


def _tools(span: SpanData) -> Any:
    groups = at(_recorded(span, "llm_request"), "config", "tools")
    declared = (at(group, "function_declarations") for group in (groups if isinstance(groups, list) else ()))
    return [tool for tools in declared if isinstance(tools, list) for tool in tools] or None


def _arguments(span: SpanData) -> Any:
    return _recorded(span, "tool_call_args") or ({} if _recorded(span, "tool_response") else None)


DIALECT = Dialect(
    recognises=_recognises,
    conversation=("gen_ai.conversation.id", _PREFIX + "session_id"),
    identify=_identify,
    identify_by=re.escape(_REASONING),
    count=_count,
    count_by=f"{_OLDER_REASONING}|{_PREFIX}llm_response",
    content={
        "request": _request,
        "response": _response,
        "tools": _tools,
        "arguments": _arguments,
        "result": lambda span: _recorded(span, "tool_response"),
        "result_is_error": lambda span: reports_error(_recorded(span, "tool_response")),
    },
)
