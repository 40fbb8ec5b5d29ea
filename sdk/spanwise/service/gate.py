"""The checks of a request that must be made while its run holds the conversation's lock."""

from collections.abc import Sequence
from dataclasses import dataclass

from spanwise.agent import Context
from spanwise.errors import ApprovalError
from spanwise.items import InputItem
from spanwise.service.access import not_found
from spanwise.service.asks import Ask
from spanwise.service.messages import own_rows
from spanwise.service.problems import Refusal
from spanwise.service.rewinding import Rewind
from spanwise.service.stored import is_answered


@dataclass(eq=False)
class Gate:
    """Middleware for one request. It goes straight after `Conversation`."""

    owner: str
    ask: Ask
    # The run's input.
    message: Sequence[InputItem]
    # Whether a new message may close calls that wait for approval.
    message_overrules: bool
    # The id to give the run, unless `Conversation` has found an earlier run to go on with.
    run_id: str
    # For a client that posts its history, and so can replace part of it.
    rewind: Rewind | None
    critical = True

    def before_agent(self, ctx: Context) -> None:
        if ctx.owner != self.owner:
            raise not_found()
        ctx.run_id = ctx.run_id or self.run_id
        is_resumed = ctx.progress.began_after is not None
        adds_message = bool(self.message) and not is_resumed
        if adds_message and self.rewind:
            new_ids = {item.item_id for item in self.message}
            stored = [row for row in ctx.history if row.item_id not in new_ids]
            ctx.history, adds_message = self.rewind.place(stored, self.message)
        pending = ctx.pending
        need_approval = {call.tool_use_id for call in pending if call.waits_for == "approval"}
        if ctx.approvals.keys() - {call.tool_use_id for call in pending}:
            raise ApprovalError("No such call waits for a decision.")
        if need_approval.intersection(self.ask.results):
            raise Refusal(409, "not_pending", "That call waits for a decision, and not for a result.")
        if adds_message and not self.message_overrules and need_approval - ctx.approvals.keys():
            raise Refusal(409, "approval_pending", "A call waits for an approver. Send the message once it is decided.")
        has_work = bool(self.message or ctx.approvals or pending or is_resumed)
        if not has_work and is_answered(own_rows(ctx.history)):
            raise Refusal(409, "nothing_to_do", "The conversation has its answer. Send a message.")
