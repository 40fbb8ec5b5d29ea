"""litellm's `otel` callback.

It writes each call's attributes on a `litellm_request` span or, by default, over those of the application's current
span. Either way it adds a child with the provider's own request and response, field by field, as Python prints them.
"""

import re
from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from agent_trace.dialects import bodies
from agent_trace.dialects.dialect import FRAMEWORK, Dialect, at, first, unflatten
from agent_trace.nodes import Node
from agent_trace.spans import Attributes, Facts, Gap, Kind, SpanData, Usage
from agent_trace.text import parsed, parsed_python

_RAW_SPAN = "raw_gen_ai_request"
# Such as `llm.openai.messages`. The second step is the provider.
_RAW_KEY = re.compile(r"llm\.(?!request\.|token_count\.|usage\.)(\w+)\.(\w+)")
# Keys that only litellm writes.
_MARKS = ("litellm.call_id", "hidden_params", "metadata.user_api_key_hash")
_OVERWRITTEN = {"invoke_agent": Kind.AGENT, "execute_tool": Kind.TOOL}
_ONLY_THE_LAST = Gap(
    "litellm wrote each call over the one before on the application's span, so earlier calls may be missing; "
    "set USE_OTEL_LITELLM_REQUEST_SPAN=true"
)


def _raw_fields(attributes: Attributes) -> Attributes:
    return {match[2]: value for key, value in attributes.items() if (match := _RAW_KEY.fullmatch(key))}


def _recognises(name: str, keys: Collection[str]) -> bool:
    # The raw span's name can be configured.
    is_raw = name == _RAW_SPAN or _raw_fields(dict.fromkeys(keys)).keys() & {"messages", "contents"}
    return "spanwise.type" not in keys and (bool(is_raw) or any(key in keys for key in _MARKS))


def _warn_unless_calls_are_kept(overwritten: Node) -> None:
    if not any(child.kind is Kind.MODEL for child in overwritten.children):
        overwritten.gap = _ONLY_THE_LAST


def _identify(facts: Facts, attributes: Attributes) -> Facts:
    if raw := next(filter(None, map(_RAW_KEY.fullmatch, attributes)), None):
        model = str(first(_raw_fields(attributes), "model", "modelVersion") or raw[1])
        is_chat = _raw_fields(attributes).keys() & {"messages", "contents", "output", "choices"}
        kind, label = (Kind.MODEL, model) if is_chat else (Kind.OTHER, facts.name)
        return replace(facts, kind=kind, label=label, model=model, provider=raw[1], unread="")
    operation, _, subject = facts.name.partition(" ")
    if facts.name in ("litellm_request", _RAW_SPAN) or operation in ("chat", "embeddings", "text_completion"):
        return facts
    if operation in _OVERWRITTEN:
        facts = replace(facts, kind=_OVERWRITTEN[operation], label=subject or facts.agent or operation)
    elif facts.agent:
        facts = replace(facts, kind=Kind.AGENT, label=facts.agent)
    return replace(facts, reshape=_warn_unless_calls_are_kept)


def _count(usage: Usage, _: Facts, attributes: Attributes) -> Usage:
    reported = first(attributes, "metadata.usage_object") or first(_raw_fields(attributes), "usage", "usageMetadata")
    found = bodies.usage(parsed_python(reported))
    return usage if found.tokens is None else replace(found, cost=usage.cost)


def _body(span: SpanData, *fields: str) -> Attributes:
    raw = _raw_fields(span.attributes)
    return {field: parsed_python(raw[field]) for field in fields if field in raw}


def _request(span: SpanData) -> Any:
    fields = ("messages", "contents", "input", "system", "instructions", "system_instruction", "systemInstruction")
    return bodies.request_messages(_body(span, *fields))


def _response(span: SpanData) -> Any:
    if messages := bodies.response_messages(_body(span, "choices", "candidates", "output", "role", "content")):
        return messages
    # The output messages leave out the tool calls.
    match parsed(span.attributes.get("gen_ai.output.messages")):
        case [{"finish_reason": "tool_calls"} as message] if not message.get("tool_calls"):
            calls = [at(each, "function_call") for each in unflatten(span.attributes, "gen_ai.completion")]
            return [message | {"tool_calls": calls}]
    return None


DIALECT = Dialect(
    rank=FRAMEWORK - 1,
    recognises=_recognises,
    usage={"cost": ("gen_ai.cost.total_cost",)},
    identify=_identify,
    identify_by=r"llm\.(?!request\.)\w+\.(model|modelVersion|messages|contents|output|choices)",
    count=_count,
    count_by=r"llm\.\w+\.usage(Metadata)?|metadata\.usage_object",
    content={
        "request": _request,
        "response": _response,
        "tools": lambda span: _body(span, "tools").get("tools"),
        "finish_reason": lambda span: bodies.finish_reason(_body(span, "choices", "candidates", "stop_reason")),
    },
)
