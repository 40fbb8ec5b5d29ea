"""What a tool may know about the run that calls it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic

from typing_extensions import TypeVar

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
        private_to: A name for that user, or for the anonymous caller's conversation, that is safe in a path or a log.
    """

    deps: Deps
    tool_use_id: str
    conversation_id: str | None = None
    cancelled: bool = False
    idempotency_key: str = field(default="", kw_only=True)
    owner: str | None = field(default=None, kw_only=True)
    private_to: str | None = field(default=None, kw_only=True)
    _report: Callable[[str], None] | None = field(default=None, kw_only=True, repr=False, compare=False)

    def progress(self, text: str) -> None:
        """Tell the run's stream how a long tool is getting on, from any thread. The model does not see it."""
        if self._report is not None:
            self._report(str(text))
