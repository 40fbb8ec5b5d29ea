"""Decisions as plain data, for their way through the store to a worker."""

import json

from msgspec import Struct

from spanwise.agent import Approve, Deny, Supply
from spanwise.core.decisions import Decision
from spanwise.core.output import output_json
from spanwise.errors import ApprovalError, ToolError
from spanwise.items import File, ToolResultFile, ToolUse, encodable
from spanwise.tools import ModelOutput
from spanwise.tools.results import to_result, to_text


class _Approval(Struct, tag="approve"):
    arguments_json: str | None
    by: str | None


class _Denial(Struct, tag="deny"):
    reason: str | None
    by: str | None


class _Result(Struct, tag="result"):
    parts: list[str | File]


class _Error(Struct, tag="error"):
    message: str


class _Output(Struct, tag="output"):
    value_json: str


StoredDecision = bool | _Approval | _Denial | _Result | _Error | _Output


def store_decision(call: ToolUse, decision: bool | Decision) -> StoredDecision:
    if isinstance(decision, bool):
        return decision
    if isinstance(decision, Approve):
        arguments = None if decision.arguments is None else _arguments_json(call, dict(decision.arguments))
        return _Approval(arguments, decision.by and encodable(decision.by))
    if isinstance(decision, Deny):
        return _Denial(decision.reason and encodable(decision.reason), decision.by and encodable(decision.by))
    result = decision.result
    if isinstance(result, ToolError):
        return _Error(encodable(str(result)))
    if isinstance(result, BaseException):
        raise TypeError(f"To supply a failure, give a ToolError, not {type(result).__name__}.")
    if isinstance(result, ModelOutput):
        return _Output(output_json(call, result.value))
    items = to_result(call.tool_use_id, result).items
    return _Result([File(one.kind, one.content) if isinstance(one, ToolResultFile) else one.content for one in items])


def _arguments_json(call: ToolUse, arguments: dict[str, object]) -> str:
    try:
        json.loads(text := to_text(arguments))
    except ValueError:
        raise ApprovalError(f"The arguments for {call.tool_use_id!r} cannot be written as JSON.") from None
    return text


def load_decision(stored: StoredDecision) -> bool | Decision:
    match stored:
        case _Approval(arguments_json, by):
            return Approve(None if arguments_json is None else json.loads(arguments_json), by)
        case _Denial(reason, by):
            return Deny(reason, by)
        case _Result(parts):
            return Supply(parts[0] if len(parts) == 1 else parts)
        case _Error(message):
            return Supply(ToolError(message))
        case _Output(value_json):
            return Supply(ModelOutput(json.loads(value_json)))
    return stored
