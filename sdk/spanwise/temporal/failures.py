"""A run's error as plain data, for its way through the store to whoever waits for the run."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from spanwise import errors
from spanwise.errors import AgentError, FailureKind, ModelError, ModelFailure
from spanwise.items import Item, encodable, to_items, to_row
from spanwise.usage import Usage


class RunCancelledError(AgentError):
    """The run was cancelled, with `RunHandle.cancel` or in Temporal."""


_CLASSES: dict[str, type[AgentError]] = {
    one.__name__: one
    for one in (*vars(errors).values(), RunCancelledError)
    if isinstance(one, type) and issubclass(one, AgentError)
}


class _Attempt(Struct):
    kind: FailureKind
    message: str
    status: int | None
    retry_after: float | None
    usage: Usage | None
    model: str


class Failure(Struct, omit_defaults=True):
    # The name of one of our error classes.
    error: str
    message: str
    usage: Usage = Usage()
    trace_id: str | None = None
    # Each is an item_id if the conversation's log has the item, and otherwise the item's whole row.
    history: list[str | dict[str, Any]] = []
    new_item_ids: list[str] = []
    attempts: list[_Attempt] = []
    by_model: list[_Attempt] = []


def store_error(error: Exception, logged: Sequence[Item]) -> Failure:
    """An error of another kind becomes an AgentError that names it, and a subclass of ours becomes its base."""
    if not isinstance(error, AgentError):
        return Failure("AgentError", encodable(f"The run failed on its worker. {type(error).__name__}: {error}"))
    logged_ids = {item.item_id for item in logged}
    failure = Failure(
        next(one.__name__ for one in type(error).__mro__ if _CLASSES.get(one.__name__) is one),
        encodable(str(error)),
        error.usage,
        error.trace_id,
        [item.item_id if item.item_id in logged_ids else to_row(item) for item in error.history],
        [item.item_id for item in error.new_items],
    )
    if isinstance(error, ModelError):
        failure.attempts = [_store_attempt(one) for one in error.attempts]
        failure.by_model = [_store_attempt(one) for one in error.by_model]
    return failure


def load_error(failure: Failure, logged: Sequence[Item]) -> AgentError:
    kind = _CLASSES.get(failure.error, AgentError)
    error: AgentError
    if issubclass(kind, ModelError):
        error = kind([_load_attempt(one) for one in failure.attempts], [_load_attempt(one) for one in failure.by_model])
    else:
        error = kind(failure.message)
    by_id, new_ids = {item.item_id: item for item in logged}, set(failure.new_item_ids)
    rows = (by_id.get(entry) if isinstance(entry, str) else entry for entry in failure.history)
    error.history = to_items(row for row in rows if row is not None)
    error.new_items = [item for item in error.history if item.item_id in new_ids]
    error.usage, error.trace_id = failure.usage, failure.trace_id
    return error


def _store_attempt(attempt: ModelFailure) -> _Attempt:
    message = encodable(attempt.message)
    return _Attempt(attempt.kind, message, attempt.status, attempt.retry_after, attempt.usage, attempt.model)


def _load_attempt(stored: _Attempt) -> ModelFailure:
    attempt = ModelFailure(
        stored.kind, stored.message, status=stored.status, retry_after=stored.retry_after, usage=stored.usage
    )
    attempt.model = stored.model
    return attempt
