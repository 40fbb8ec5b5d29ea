"""One attempt at a run on a worker: the ordinary loop, with what the ticket says."""

import asyncio
import json
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

from temporalio import activity
from temporalio.service import RPCError

from spanwise.agent import Agent, Budget
from spanwise.core.decisions import Approvals
from spanwise.errors import AgentError, ApprovalError, ConversationBusyError
from spanwise.temporal.decisions import load_decision
from spanwise.temporal.failures import store_error
from spanwise.temporal.handover import HandOver, WorkerStopping
from spanwise.temporal.hooks import NoteDecisions
from spanwise.temporal.snapshot import Snapshot
from spanwise.temporal.tickets import Delivery, Request, TicketSlot, close, conversation_of
from spanwise.temporal.turns import TakeTurns
from spanwise.temporal.workflow import RunWorkflow
from spanwise.threads import resolved
from spanwise.tracing.propagation import inside_trace

logger = logging.getLogger("spanwise.temporal")

State = Literal["waiting", "failed", "ended"]
MakeDeps = Callable[[Any], Any]


class Attempt:
    """`token` names the delivery to carry out, and is empty if there is none."""

    def __init__(self, agent: Agent[Any], make_deps: MakeDeps | None, slot: TicketSlot, token: str) -> None:
        self._agent, self._make_deps, self._slot, self._token = agent, make_deps, slot, token
        self._conversation = conversation_of(agent)
        self._delivery = Delivery({})
        self._telling: asyncio.Task[None] | None = None

    @property
    def is_carried_out(self) -> bool:
        return bool(self._delivery.decisions) and self._delivery.taken >= self._delivery.decisions.keys()

    async def run(self) -> State:
        """An error of the run goes into the ticket. A temporary one is raised, for Temporal to try again."""
        ticket = await self._slot.read()
        if (request := ticket.request) is None:
            return "ended"
        # Missing if the decider has withdrawn it.
        self._delivery = ticket.deliveries.get(self._token, self._delivery)
        approvals = await self._approvals(request)
        if self._token and not approvals and (await self._snapshot(request)).is_paused:
            return await self._record_pause()
        try:
            is_paused = await self._run_agent(request, approvals)
        except Exception as error:
            if is_temporary(error, self._slot):
                raise
            is_refusal = bool(approvals) and (isinstance(error, ApprovalError) or not self.is_carried_out)
            await self._record_error(request, error, is_refusal)
            return "waiting" if is_refusal else "failed"
        if is_paused:
            return await self._record_pause()
        async with self._slot.edit() as ticket:
            close(ticket)
        return "ended"

    async def _snapshot(self, request: Request) -> Snapshot:
        return await Snapshot.read(self._conversation, request.conversation_id, request.run_id)

    async def _approvals(self, request: Request) -> Approvals:
        """The decisions that are left to carry out. An earlier attempt's count as done unless the call waits again."""
        decisions, done = self._delivery.decisions, set(self._delivery.taken)
        if done:
            done -= {call.tool_use_id for call in (await self._snapshot(request)).pending()}
        if self.is_carried_out:
            self._tell_workflow()
        return {call_id: load_decision(stored) for call_id, stored in decisions.items() if call_id not in done}

    async def _run_agent(self, request: Request, approvals: Approvals) -> bool:
        """Returns whether the run has paused."""
        hand_over = HandOver(self._slot.store, self._conversation.key(request.conversation_id))
        take_turns = TakeTurns(self._conversation, request.conversation_id)
        hooks = take_turns, NoteDecisions(approvals.keys(), self._note_taken), hand_over
        agent = self._agent.with_middleware(*hooks, after=self._agent.middleware[-1])
        with inside_trace(request.trace_headers):
            deps = await resolved(self._make_deps(json.loads(request.context_json))) if self._make_deps else None
            agent_run = agent.run(
                request.input,
                deps=deps,
                conversation_id=request.conversation_id,
                run_id=request.run_id,
                approvals=approvals,
                budget=None if request.budget is None else Budget(**request.budget),
                max_turns=request.max_turns,
                attributes=json.loads(request.attributes_json),
            )
            result = await hand_over.run(agent_run)
        return result.finish_reason == "approval"

    async def _note_taken(self, call_ids: set[str]) -> None:
        """Recorded, so that a later attempt can tell its own decisions from those that someone else made meanwhile."""
        async with self._slot.edit() as ticket:
            if (stored := ticket.deliveries.get(self._token)) is not None:
                stored.taken |= call_ids
        self._delivery.taken |= call_ids
        if self.is_carried_out:
            self._tell_workflow()

    def _tell_workflow(self) -> None:
        """Signal that the decisions are carried out, without making the tool wait. The activity's result repeats it."""

        async def tell() -> None:
            workflow = activity.client().get_workflow_handle(activity.info().workflow_id or "")
            with suppress(RPCError):
                await workflow.signal(RunWorkflow.carried_out, self._token)

        self._telling = self._telling or asyncio.create_task(tell())

    async def _record_pause(self) -> State:
        async with self._slot.edit() as ticket:
            if ticket.request is not None:
                ticket.request.input = []
                ticket.deliveries.pop(self._token, None)
        return "waiting"

    async def _record_error(self, request: Request, error: Exception, is_refusal: bool) -> None:
        """A refusal is an error that stopped only the decisions: their decider gets it, and the run waits on."""
        if not isinstance(error, AgentError):
            logger.error("A run of %s failed.", self._agent.name, exc_info=error)
        failure = store_error(error, await self._conversation.load(request.conversation_id) or ())
        async with self._slot.edit() as ticket:
            decider_waits = ticket.deliveries.pop(self._token, None) is not None
            if ticket.request is not None and not is_refusal:
                ticket.failure = failure
            elif decider_waits and not self.is_carried_out:
                ticket.refusals[self._token] = failure


def is_temporary(error: BaseException, slot: TicketSlot) -> bool:
    """Whether to try again: the worker is stopping, another holds the conversation, or the store has failed."""
    return isinstance(error, WorkerStopping | ConversationBusyError) or slot.is_outage(error)
