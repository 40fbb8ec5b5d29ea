"""Every error as RFC 9457 problem+json. Details are our own words, never an exception's."""

import json
import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from spanwise.errors import (
    ApprovalError,
    BudgetError,
    ContextOverflowError,
    ConversationBusyError,
    MaxTurnsError,
    ModelError,
    OutputError,
    ToolError,
)
from spanwise.service.field_errors import field_errors
from spanwise.service.schemas import Problem
from spanwise.stores import StoreUnavailableError

MEDIA_TYPE = "application/problem+json"
# For a route's `responses`.
DOCUMENTED: dict[int | str, Any] = {"default": {"description": "A problem", "model": Problem}}
_RETRY_SOON = {"Retry-After": "1"}
logger = logging.getLogger("spanwise.service")

_AGENT_ERRORS: dict[type[BaseException], tuple[int, str, str]] = {
    ModelError: (502, "model_error", "No model answered."),
    ContextOverflowError: (
        422,
        "context_overflow",
        "The conversation does not fit the model. Send less or start a new one; the agent may need a Compactor.",
    ),
    MaxTurnsError: (422, "max_turns", "The agent gave no answer within its limit of turns."),
    OutputError: (502, "invalid_output", "The model gave no valid answer."),
    BudgetError: (422, "budget_exceeded", "The run reached its budget."),
    ApprovalError: (409, "not_pending", "No such call waits for this decision. It may be decided already."),
    ConversationBusyError: (409, "conversation_busy", "Another request is using this conversation."),
}


class Refusal(Exception):
    def __init__(self, status: int, code: str, detail: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(detail)
        self.status, self.code, self.detail, self.headers = status, code, detail, headers


class Reported(Exception):
    """A run's failure, which has been logged already."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem


def cancelled() -> Refusal:
    return Refusal(409, "cancelled", "The run was cancelled.")


def invalid(detail: str) -> Refusal:
    return Refusal(400, "invalid_request", detail)


def log(level: int, event: str, error: BaseException | None = None, **fields: Any) -> None:
    if logger.isEnabledFor(level):
        logger.log(level, json.dumps({"event": event, **fields}), exc_info=error, extra=fields)


def _as_refusal(error: BaseException) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, RequestValidationError):
        return Refusal(400, "invalid_request", "The request is not valid.")
    if isinstance(error, HTTPException):
        code = "invalid_request" if error.status_code == 400 else HTTPStatus(error.status_code).name.lower()
        # FastAPI says only that it could not parse the body.
        reason = (
            ": it is not UTF-8." if isinstance(error.__cause__, UnicodeDecodeError) and error.status_code == 400 else ""
        )
        return Refusal(error.status_code, code, f"{error.detail}{reason}", error.headers)
    if isinstance(error.__cause__, Refusal):
        return error.__cause__
    if isinstance(error, StoreUnavailableError) or isinstance(error.__cause__, StoreUnavailableError):
        return Refusal(503, "store_unavailable", "Conversations cannot be read or saved just now.")
    if isinstance(error, ApprovalError) and isinstance(error.__cause__, ValueError):
        return Refusal(422, "invalid_arguments", str(error.__cause__))
    if isinstance(error, ModelError) and error.kind == "unsupported_file":
        return Refusal(422, "unsupported_file", "The model cannot read a file in the conversation.")
    if isinstance(error.__cause__, ToolError):
        return Refusal(422, "refused", str(error.__cause__))
    return Refusal(*_AGENT_ERRORS.get(type(error), (500, "internal_error", "Something went wrong on the server.")))


def to_problem(error: BaseException, state: Mapping[str, Any]) -> Problem:
    refusal = _as_refusal(error)
    expected = refusal.status < 500 or isinstance(error, Refusal)
    level = logging.INFO if refusal.status < 500 else logging.ERROR
    log(level, "problem", None if expected else error, request_id=state["request_id"], code=refusal.code)
    return Problem(
        title=HTTPStatus(refusal.status).phrase,
        status=refusal.status,
        code=refusal.code,
        detail=refusal.detail,
        request_id=state["request_id"],
        conversation_id=state.get("conversation_id"),
        tool_calls=state.get("tool_calls") or None,
        errors=field_errors(error) if isinstance(error, RequestValidationError) else None,
    )


def to_response(error: Exception, state: Mapping[str, Any]) -> Response:
    problem = error.problem if isinstance(error, Reported) else to_problem(error, state)
    headers = _as_refusal(error).headers or (_RETRY_SOON if problem.status == 503 else None)
    return Response(as_json(problem), problem.status, headers, MEDIA_TYPE)


def as_json(problem: Problem) -> str:
    """Without the fields that do not apply. A null inside one, such as a hidden tool's result, stays."""
    return problem.model_dump_json(exclude={name for name, value in problem if value is None})
