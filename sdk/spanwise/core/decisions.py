"""What a caller may say about a call that waits."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from spanwise.tools.options import require


@dataclass(frozen=True)
class Approve:
    """Let a waiting call run: `run(..., approvals={id: Approve(by="ada")})`. `True` is short for `Approve()`.

    Args:
        arguments: All the arguments to run it with, in place of the model's. They are validated like the model's.
        by: Who decided. It is kept on the call and on its span.
    """

    arguments: Mapping[str, Any] | None = None
    by: str | None = None

    def __post_init__(self) -> None:
        require(isinstance(self.arguments, Mapping | None), "Approve", "arguments", "a dict", self.arguments)
        require(isinstance(self.by, str | None), "Approve", "by", "a string", self.by)


@dataclass(frozen=True)
class Deny:
    """Close a waiting call without running it. `False` is short for `Deny()`.

    Args:
        reason: Why, for the model to read.
        by: Who decided. It is kept on the call and on its span.
    """

    reason: str | None = None
    by: str | None = None

    def __post_init__(self) -> None:
        require(isinstance(self.reason, str | None), "Deny", "reason", "a string", self.reason)
        require(isinstance(self.by, str | None), "Deny", "by", "a string", self.by)

    def __bool__(self) -> bool:
        """False, so that a hook's `if ctx.approvals[id]` means "it will run"."""
        return False


@dataclass(frozen=True)
class Supply:
    """Close a waiting call with a result of yours: anything that a tool may return, or a `ToolError` for a failure."""

    result: Any

    def __bool__(self) -> bool:
        """False, so that a hook's `if ctx.approvals[id]` means "it will run"."""
        return False


Decision = Approve | Deny | Supply
Approvals = Mapping[str, bool | Decision]


def to_decision(given: bool | Decision) -> Decision:
    if isinstance(given, bool):
        return Approve() if given else Deny()
    if not isinstance(given, Decision):
        raise TypeError("Each approval must be True or False, or an Approve, a Deny or a Supply.")
    return given
