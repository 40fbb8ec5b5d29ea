"""The checks of a request that must be made while its run holds the conversation's lock."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from spanwise.agent import Context, RunResult
from spanwise.errors import ApprovalError
from spanwise.items import Item, OutputReasoning, OutputText, ResultItem, ToolUse
from spanwise.service.access import not_found
from spanwise.service.problems import Refusal


@dataclass(eq=False)
class Gate:
    """Middleware for one request. It goes straight after `Conversation`."""

    owner: str
    has_message: bool
    # The ids of the calls whose results the request supplies.
    supplied: Sequence[str]
    # Whether a new message may close calls that wait for approval.
    message_overrules: bool
    # Set once the request is let in, or its run has failed before that.
    decided: asyncio.Event = field(default_factory=asyncio.Event)
    admitted: bool = False
    # How the run ended, even if it failed or was cancelled.
    result: RunResult[Any] | None = None
    critical = True

    def before_agent(self, ctx: Context) -> None:
        if ctx.owner != self.owner:
            raise not_found()
        pending = ctx.pending
        need_approval = {call.tool_use_id for call in pending if call.waits_for == "approval"}
        if ctx.approvals.keys() - {call.tool_use_id for call in pending}:
            raise ApprovalError("No such call waits for a decision.")
        if need_approval.intersection(self.supplied):
            raise Refusal(409, "not_pending", "That call waits for a decision, and not for a result.")
        if self.has_message and not self.message_overrules and need_approval - ctx.approvals.keys():
            raise Refusal(409, "approval_pending", "A call waits for an approver. Send the message once it is decided.")
        if not (self.has_message or ctx.approvals or pending or ctx.progress.ending) and _is_answered(ctx.history):
            raise Refusal(409, "nothing_to_do", "The conversation has its answer. Send a message.")
        self.admitted = True
        self.decided.set()

    def after_agent(self, ctx: Context, result: RunResult[Any]) -> None:
        self.result = result
        self.decided.set()


def _is_answered(history: Sequence[Item]) -> bool:
    """Whether the history is empty, or ends with a run's output."""
    if not history or isinstance(history[-1], OutputText | OutputReasoning):
        return True
    last_turn = takewhile(lambda item: isinstance(item, ResultItem | ToolUse), reversed(history))
    return any(isinstance(call, ToolUse) and call.run_output is not None for call in last_turn)
