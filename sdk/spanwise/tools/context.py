"""What a tool may know about the run that calls it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic

from typing_extensions import TypeVar

from spanwise.errors import ToolError

Deps = TypeVar("Deps", covariant=True, default=Any)


@dataclass
class RunContext(Generic[Deps]):
    """Give a tool a parameter such as `ctx: RunContext[Database]`. The model never sees it.

    Attributes:
        deps: What the run was given as `deps`.
        tool_use_id: The id of this call.
        conversation_id: The run's. A sub-agent has none.
        cancelled: True once the call should stop. A thread cannot be interrupted, so a long sync tool should poll it.
        idempotency_key: The same each time that this call runs, and unique across runs and conversations.
        owner: The user whose conversation this is, "" for an anonymous caller of the service, or else None.
            Reading it raises `ToolError` if the run may be a user's but whose is unknown, as in a pool's thread.
        private_to: A name for that user, or for the anonymous caller's conversation, that is safe in a path or a log.
            It raises as `owner` does.
    """

    deps: Deps
    tool_use_id: str
    conversation_id: str | None = None
    cancelled: bool = False
    idempotency_key: str = field(default="", kw_only=True)
    owner: str | None = field(default=None, kw_only=True, repr=False, compare=False)
    private_to: str | None = field(default=None, kw_only=True, repr=False, compare=False)
    _report: Callable[[str], None] | None = field(default=None, kw_only=True, repr=False, compare=False)

    def progress(self, text: str) -> None:
        """Tell the run's stream how a long tool is getting on, from any thread. The model does not see it."""
        if self._report is not None:
            self._report(str(text))


_UNKNOWN_OWNER = (
    "The owner of this run is unknown: it runs outside any user's call, as in a thread pool or a background task. "
    'Give file_tools and task_tools scope="shared" or a function of ctx.deps, or set ctx.owner in a before_agent hook.'
)


class _UnknownOwner:
    """A descriptor that Python consults only when a context has no value of its own for the attribute."""

    def __get__(self, context: object, context_type: type) -> None:
        if context is not None:
            # A ToolError goes only to the model, and it is the developer who can mend this.
            logging.getLogger("spanwise.tools").error(_UNKNOWN_OWNER)
            raise ToolError(_UNKNOWN_OWNER)


RunContext.owner = RunContext.private_to = _UnknownOwner()  # type: ignore[assignment]


def without_owner(context: RunContext[Any]) -> RunContext[Any]:
    """Make `owner` and `private_to` raise. None would read as the application's own run, and open what is shared."""
    del context.owner, context.private_to
    return context
