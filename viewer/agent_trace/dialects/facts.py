"""What kind of span this is and what it used, from the few attributes that the index reads."""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from agent_trace.spans import NO_USAGE, Attribute, Attributes, Facts, Kind, Usage

TOOL_RETRY_EVENT = "spanwise.tool.retry"

# The first attribute that a span has decides its kind.
_KINDS = {
    "spanwise.type": {
        "agent": Kind.AGENT,
        "model": Kind.MODEL,
        "tool": Kind.TOOL,
        "message": Kind.MESSAGE,
        "log": Kind.LOG,
        "custom": Kind.OTHER,
    },
    "gen_ai.operation.name": {
        "invoke_agent": Kind.AGENT,
        "chat": Kind.MODEL,
        "generate_content": Kind.MODEL,
        "text_completion": Kind.MODEL,
        "execute_tool": Kind.TOOL,
        "embeddings": Kind.OTHER,
        "create_agent": Kind.OTHER,
        "invoke_workflow": Kind.OTHER,
        "execute_task": Kind.WRAPPER,
        "execute_event_loop_cycle": Kind.WRAPPER,
    },
    "openinference.span.kind": {
        "agent": Kind.AGENT,
        "llm": Kind.MODEL,
        "tool": Kind.TOOL,
        "chain": Kind.WRAPPER,
        "embedding": Kind.OTHER,
    },
    "traceloop.span.kind": {"agent": Kind.AGENT, "tool": Kind.TOOL, "task": Kind.WRAPPER, "workflow": Kind.WRAPPER},
    "llm.request.type": {"chat": Kind.MODEL, "completion": Kind.MODEL, "embedding": Kind.OTHER},
}
_AGENT = ("gen_ai.agent.name", "agent.name", "agent_name")
_MODEL = ("gen_ai.request.model", "llm.model_name", "gen_ai.response.model")
_LABELS = {
    Kind.AGENT: (*_AGENT, "traceloop.entity.name"),
    Kind.MODEL: _MODEL,
    Kind.TOOL: ("gen_ai.tool.name", "tool.name", "traceloop.entity.name"),
    Kind.MESSAGE: ("spanwise.message.type",),
    Kind.WRAPPER: ("traceloop.entity.name",),
}
_USAGE = {
    "input_tokens": ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt"),
    "output_tokens": ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens", "llm.token_count.completion"),
    "cache_read_tokens": (
        "gen_ai.usage.cache_read.input_tokens",
        "gen_ai.usage.cache_read_input_tokens",
        "llm.token_count.prompt_details.cache_read",
    ),
    "cache_write_tokens": (
        "gen_ai.usage.cache_write.input_tokens",
        "gen_ai.usage.cache_creation.input_tokens",
        "gen_ai.usage.cache_creation_input_tokens",
        "llm.token_count.prompt_details.cache_write",
    ),
    "reasoning_tokens": (
        "gen_ai.usage.reasoning.output_tokens",
        "gen_ai.usage.reasoning_tokens",
        "llm.token_count.completion_details.reasoning",
    ),
    "cost": ("spanwise.cost", "operation.cost", "gen_ai.usage.cost", "llm.cost.total"),
}
_IDENTITY = (
    *_KINDS,
    *(key for keys in _LABELS.values() for key in keys),
    "error.type",
    "spanwise.attempt.reason",
    "spanwise.attempt.skipped",
    "spanwise.approval.decision",
    "spanwise.cancelled",
    "spanwise.message.index",
    "spanwise.message.discarded",
)
_PURPOSES = {
    **dict.fromkeys(_IDENTITY, "identity"),
    **{key: field for field, keys in _USAGE.items() for key in keys},
    "gen_ai.conversation.id": "conversation",
    "session.id": "session",
}


def first(attributes: Attributes, *keys: str) -> Any:
    return next((attributes[key] for key in keys if attributes.get(key) is not None), None)


def interpret(name: str, attributes: Iterable[Attribute], retries: int) -> tuple[Facts, Usage, Any]:
    """The facts, usage and conversation id. This runs for every span loaded, so it makes one pass."""
    identity = []
    amounts: dict[str, Any] = {}
    conversation = None
    for each in attributes:
        if each.key not in _PURPOSES or each.value is None:
            continue
        purpose = _PURPOSES[each.key]
        if purpose == "identity":
            identity.append(each)
        elif purpose in _USAGE:
            if (amount := _amount(each.value.get())) is not None:
                amounts[purpose] = amount if purpose == "cost" else int(amount)
        elif purpose == "conversation" or not conversation:
            conversation = each.value.get() or conversation
    return _facts(name, retries, *identity), Usage(**amounts) if amounts else NO_USAGE, conversation


def _amount(value: Any) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if 0 <= number < math.inf else None


@lru_cache(maxsize=8192)
def _facts(name: str, retries: int, *identity: Attribute) -> Facts:
    attributes = {each.key: each.value.get() for each in identity if each.value}
    kind = _kind(name, attributes)
    index = _amount(attributes.get("spanwise.message.index"))
    unprefixed = name.removeprefix("invoke_agent ").removeprefix("execute_tool ").removeprefix("chat ")
    return Facts(
        kind=kind,
        name=name,
        label=str(first(attributes, *_LABELS.get(kind, ())) or (unprefixed if kind in _LABELS else name)),
        agent=str(first(attributes, *_AGENT) or ""),
        error_type=str(attributes.get("error.type") or ""),
        reason=str(attributes.get("spanwise.attempt.reason") or ""),
        cancelled=is_true(attributes.get("spanwise.cancelled")),
        from_spanwise="spanwise.type" in attributes,
        message_index=None if index is None else int(index),
        discarded=is_true(attributes.get("spanwise.message.discarded")),
        retries=retries,
        decision=str(attributes.get("spanwise.approval.decision") or ""),
        skipped_models="spanwise.attempt.skipped" in attributes,
    )


def _kind(name: str, attributes: Attributes) -> Kind:
    if name == "backoff" and "spanwise.type" in attributes:
        return Kind.BACKOFF
    for key, kinds in _KINDS.items():
        if kind := kinds.get(str(attributes.get(key)).lower()):
            return kind
    # The oldest conventions name no operation.
    return Kind.MODEL if first(attributes, *_MODEL) else Kind.OTHER


def is_true(value: Any) -> bool:
    """Some backends store booleans as strings."""
    return str(value).lower() == "true"
