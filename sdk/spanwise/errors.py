"""Exceptions.

Those that end a run share a base:

    AgentError            a run ended without an answer
      ModelError            every model failed
        ContextOverflowError
      MaxTurnsError
      OutputError           no valid structured output
      BudgetError
      NestingError          sub-agents are nested in a way that cannot work
      MiddlewareError       a critical hook raised
      ApprovalError         a decision was not carried out
      ConversationBusyError
      RunIdError            a run_id does not fit the stored run
    ModelFailure          one attempt failed; a Model raises it
    ToolError             a tool's deliberate message
    ScriptError           a test's script or recording does not match the run
"""

import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any, Literal, get_args

from spanwise.items import Item
from spanwise.usage import Usage

FailureKind = Literal[
    "network",
    "timeout",
    "rate_limit",
    "quota_exceeded",
    "server",
    "model_unavailable",
    "auth",
    "client",
    "context_overflow",
    "unsupported_file",
    "unsupported_tool",
    "content_filter",
    "unknown",
]


class ModelFailure(Exception):
    """One failed attempt. A model of your own, or a script, raises it: `ModelFailure("server", "It is down.")`.

    It has `kind` (its cause), `message`, the HTTP `status`, `retry_after` in seconds, and the `model` that failed.
    """

    def __init__(
        self,
        kind: FailureKind,
        message: str = "",
        *,
        status: int | None = None,
        retry_after: float | None = None,
        usage: Usage | None = None,
    ) -> None:
        if kind not in get_args(FailureKind):
            raise ValueError(f"Unknown failure kind {kind!r}. Use one of: {', '.join(get_args(FailureKind))}.")
        super().__init__(kind, message)
        self.kind = kind
        self.message = message
        self.status = status
        self.retry_after = retry_after
        self.usage = usage
        self.model = ""

    def __str__(self) -> str:
        status = f" (HTTP {self.status})" if self.status else ""
        return ": ".join(filter(None, (self.model, f"{self.kind}{status}", self.message)))


class AgentError(Exception):
    """A run ended without an answer. `history` can be stored and sent again, and `new_items` is what the run did."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.history: list[Item] = []
        self.new_items: list[Item] = []
        self.usage = Usage()
        self.trace_id: str | None = None


_ADVICE: dict[FailureKind, str] = {
    "auth": "Check the API key.",
    "quota_exceeded": "Check the account's credit and quota.",
    "model_unavailable": "Check the model's name, or add a fallback model.",
    "context_overflow": "Shorten the input, or add the Compactor middleware.",
    "unsupported_file": "Convert the file, or add a model that takes it.",
    "unsupported_tool": "Remove the provider's tool, or add a model that has it.",
    "content_filter": "Change the input, or add a fallback model.",
    "client": "Check the model's settings and the request.",
    "network": "Check the server's address, or add a fallback model.",
}


class ModelError(AgentError):
    """No model answered. `attempts` lists each failure, and `kind` is the last one's.

    `by_model` has the last failure of each model that was tried, in fallback order.
    """

    def __init__(self, attempts: Sequence[ModelFailure], by_model: Sequence[ModelFailure] = ()) -> None:
        self.attempts = list(attempts)
        self.by_model = list(by_model or attempts[-1:])
        self.kind = self.attempts[-1].kind
        super().__init__("\n".join([self._headline(), *(f"  {attempt}" for attempt in attempts)]))

    def _headline(self) -> str:
        return f"No model answered. {_ADVICE.get(self.kind, 'Try again later, or add a fallback model.')}"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.attempts,), vars(self)


class ContextOverflowError(ModelError):
    """The conversation no longer fits the first model's context window, and no other model answered."""

    def _headline(self) -> str:
        return f"The conversation does not fit the model's context window. {_ADVICE['context_overflow']}"


class MaxTurnsError(AgentError):
    """The model gave no answer within `max_turns`."""


class OutputError(AgentError):
    """The model gave no valid structured output within `RetryStrategy.output_repairs`."""


class BudgetError(AgentError):
    """The run's `Budget` is spent, or cannot be kept."""


class NestingError(AgentError):
    """Agents nest too deep, or one must pause inside an ordinary tool."""


class MiddlewareError(AgentError):
    """A critical hook raised. Its exception is `__cause__`."""


class ApprovalError(AgentError):
    """A decision was not carried out: its call does not wait, it does not fit the call, or a hook refused it."""


class ConversationBusyError(AgentError):
    """Another run holds the conversation, or has written to it during this one."""


class RunIdError(AgentError):
    """The `run_id` was used with another input, or its unfinished run has been overtaken by a later one."""


class ToolError(Exception):
    """`raise ToolError("There is no such order.")` in a tool. It is not retried, and the model and end users see it."""


class ScriptError(AssertionError):
    """A scripted model or a replay did not match the run. No fallback, tool or hook absorbs it."""


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(f'This needs the "{extra}" extra: pip install "spanwise[{extra}]"') from error
