"""Keeps a new run from overtaking an earlier one of its conversation, which holds no lock while it changes workers."""

from temporalio import activity
from temporalio.client import WorkflowExecutionStatus
from temporalio.service import RPCError, RPCStatusCode

from spanwise.agent import Context, Middleware
from spanwise.errors import ConversationBusyError
from spanwise.middleware import Conversation
from spanwise.middleware.conversation_log import Log
from spanwise.middleware.resuming import current_run
from spanwise.temporal.snapshot import Snapshot
from spanwise.temporal.tickets import TicketSlot, ticket_key


class TakeTurns(Middleware):
    """Put it after `Conversation`, so that it looks with the lock held."""

    critical = True

    def __init__(self, conversation: Conversation, conversation_id: str) -> None:
        self._conversation, self._conversation_id = conversation, conversation_id

    async def before_agent(self, ctx: Context) -> None:
        if ctx.progress.began_after is None and await self._has_run_in_progress():
            raise ConversationBusyError("An earlier run of this conversation has yet to finish.")

    async def _has_run_in_progress(self) -> bool:
        """One that waits for a decision does not count, since a new message may come instead."""
        store, key = self._conversation.store, self._conversation.key(self._conversation_id)
        log = Log.parse(key, await store.read(key) or "")
        if (run_id := current_run(log)) is None:
            return False
        ticket = await TicketSlot(store, ticket_key(self._conversation, self._conversation_id, run_id)).read()
        if ticket.request is None:
            return False
        # An approved call waits again if its worker stopped just before it began.
        is_decided = any(delivery.taken for delivery in ticket.deliveries.values())
        if Snapshot(log.items(), log.runs[run_id].progress()[None]).is_paused and not is_decided:
            return False
        return await _may_be_open(ticket.request.workflow_id)


async def _may_be_open(workflow_id: str) -> bool:
    """A workflow that was terminated leaves its ticket behind."""
    try:
        described = await activity.client().get_workflow_handle(workflow_id).describe()
    except RPCError as error:
        return error.status != RPCStatusCode.NOT_FOUND
    return described.status == WorkflowExecutionStatus.RUNNING
