"""A run on Temporal, as a client sees it."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

from temporalio.client import (
    Client,
    WorkflowFailureError,
    WorkflowUpdateFailedError,
    WorkflowUpdateRPCTimeoutOrCancelledError,
)
from temporalio.exceptions import CancelledError, TerminatedError
from temporalio.service import RPCError, RPCStatusCode

from spanwise.agent import Agent, RunResult
from spanwise.agent.options import read_options
from spanwise.core.decisions import Approvals
from spanwise.core.result import Output
from spanwise.errors import AgentError, ApprovalError, RunIdError
from spanwise.events import Event
from spanwise.items import ToolUse
from spanwise.temporal.decisions import store_decision
from spanwise.temporal.failures import RunCancelledError, load_error
from spanwise.temporal.run_events import RunEvents
from spanwise.temporal.snapshot import Snapshot, has_answered
from spanwise.temporal.tickets import Delivery, TicketSlot, conversation_of, ticket_key
from spanwise.temporal.workflow import RunWorkflow

_Result = TypeVar("_Result")

# How often a waiting client asks the store, or a server that is down.
_POLL_SECONDS = 1


class RunHandle(Generic[Output]):
    """A run on Temporal, from `start_run` or `get_run`. It needs the agent's store, but no deps and no model key.

    Attributes:
        conversation_id: With `run_id`, what `get_run` needs to find the run again.
        workflow_id: The run's name in Temporal.
    """

    def __init__(self, client: Client, agent: Agent[Output, Any], conversation_id: str, run_id: str) -> None:
        if conversation_id is None or run_id is None:
            raise TypeError("A run on Temporal needs a conversation_id and a run_id.")
        read_options(None, {"conversation_id": conversation_id, "run_id": run_id})
        self._agent, self._conversation = agent, conversation_of(agent)
        self._slot = TicketSlot(self._conversation.store, ticket_key(self._conversation, conversation_id, run_id))
        self.conversation_id, self.run_id = conversation_id, run_id
        self.workflow_id = f"{agent.name}/{self._slot.key}"
        self._workflow = client.get_workflow_handle(self.workflow_id)

    async def result(self) -> RunResult[Output]:
        """Wait for the answer, through any pauses. Raises the run's `AgentError`, or `RunCancelledError`."""
        watcher = asyncio.create_task(self._report_an_outside_answer())
        # The outcome is in the store. How the workflow ended only chooses the error to raise if it is not.
        try:
            await _through_outages(self._workflow.result)
            fallback = AgentError("No worker has found this run in its store. Give clients and workers the same store.")
        except WorkflowFailureError as error:
            if isinstance(error.cause, CancelledError | TerminatedError):
                fallback = RunCancelledError("The run was stopped in Temporal.")
            else:
                fallback = AgentError("The run's workflow has failed. Its worker's log has the cause.")
        except RPCError as error:
            # Temporal forgets a closed workflow after some days. The store does not.
            _raise_unless_not_found(error)
            fallback = self._unknown_to_temporal()
        finally:
            watcher.cancel()
        ticket, snapshot = await self._slot.read(), await self._snapshot()
        if ticket.request is None and ticket.failure is not None:
            raise load_error(ticket.failure, snapshot.items)
        if (result := snapshot.result(self._agent)) is not None:
            return result
        if ticket.request is None:
            raise RunIdError(f"The store has no run {self.run_id!r}. It was never started on Temporal, or was deleted.")
        raise fallback

    async def pending(self) -> list[ToolUse]:
        """The calls that wait for a decision or a result now, in sub-agents too."""
        return (await self._snapshot()).pending()

    async def decide(self, approvals: Approvals) -> None:
        """Decide waiting calls, as with `Agent.run(approvals=)`. It returns once a worker has recorded the decisions.

        If one cannot be carried out, it raises the reason, usually an `ApprovalError`, and that call keeps waiting.
        Cancelling it withdraws the decisions, unless a worker has them already.
        """
        read_options(None, {"approvals": approvals})
        waiting = {call.tool_use_id: call for call in await self.pending()}
        if stray := approvals.keys() - waiting.keys():
            raise ApprovalError(f"No call with the id {min(stray)!r} waits for a decision. It may be decided already.")
        if not approvals:
            return
        token = uuid.uuid4().hex
        delivery = Delivery({call_id: store_decision(waiting[call_id], one) for call_id, one in approvals.items()})
        is_carried_out, refusal = False, None
        try:
            async with self._slot.edit() as ticket:
                if ticket.request is None:
                    raise ApprovalError(
                        "The run has ended on Temporal. Start it again with its run_id, and decide then."
                    )
                ticket.deliveries[token] = delivery
            is_carried_out = await self._deliver(token)
        finally:
            if not is_carried_out:
                async with self._slot.edit() as ticket:
                    ticket.deliveries.pop(token, None)
                    refusal = ticket.refusals.pop(token, None)
        if refusal is not None:
            raise load_error(refusal, (await self._snapshot()).items)
        if not is_carried_out:
            raise ApprovalError("The run ended, or its calls were closed, before this decision reached it.")

    async def cancel(self) -> None:
        """Ask the run to stop. Its running tools are cancelled, and its open calls are closed, waiting ones too.

        It returns at once. `result()` then waits until the run has stopped. A run that has ended stays as it is.
        """
        try:
            await self._workflow.cancel()
        except RPCError as error:
            _raise_unless_not_found(error)
            raise self._unknown_to_temporal() from None

    async def events(self, *, nested: bool = False) -> AsyncIterator[Event]:
        """The run's items as they are stored, from its first, as the events of `Agent.stream`. Text comes whole.

        Each call that waits has an `approval_requested`, at the latest when the run pauses. With `nested`,
        sub-agents' items arrive too. It ends when the run does, and raises what `result()` raises.
        """
        ending, events = asyncio.create_task(self.result()), RunEvents(self.run_id, nested)
        try:
            has_read = has_ended = False
            while not has_ended:
                try:
                    # Noted before each read, so that one more read follows the run's end and gets its last items.
                    was_done = ending.done()
                    async for update in self._conversation.follow(self.conversation_id):
                        has_read = True
                        for event in events.of_update(update):
                            yield event
                        for event in events.of_waiting(await self.pending() if events.may_have_paused else ()):
                            yield event
                        has_ended, was_done = was_done, ending.done()
                        if has_ended:
                            break
                except Exception as error:
                    # A store that has never answered may be the wrong one, or have another password.
                    if not (has_read and self._slot.is_outage(error)):
                        raise
                    await asyncio.sleep(_POLL_SECONDS)
            await ending
        finally:
            ending.cancel()
            await asyncio.gather(ending, return_exceptions=True)

    def _unknown_to_temporal(self) -> AgentError:
        return RunIdError(f"Temporal has no workflow {self.workflow_id}. Check the ids, and the client's namespace.")

    async def _snapshot(self) -> Snapshot:
        return await Snapshot.read(self._conversation, self.conversation_id, self.run_id)

    async def _deliver(self, token: str) -> bool:
        update = partial(self._workflow.execute_update, RunWorkflow.decide, token, id=token)
        while True:
            try:
                return bool(await _through_outages(update))
            except WorkflowUpdateFailedError:
                return False
            except WorkflowUpdateRPCTimeoutOrCancelledError as error:
                # Temporal's client gives this for our own cancel too. After a timeout, the same id finds the update.
                if isinstance(error.__cause__, asyncio.CancelledError):
                    raise error.__cause__ from None
            except RPCError as error:
                # Temporal lets only a few updates of one workflow wait at a time.
                if error.status != RPCStatusCode.RESOURCE_EXHAUSTED:
                    _raise_unless_not_found(error)
                    return False
            await asyncio.sleep(_POLL_SECONDS)

    async def _report_an_outside_answer(self) -> None:
        """A decision made outside Temporal may finish the run. Workers would notice too, but minutes later."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            with suppress(Exception):
                async for update in self._conversation.follow(self.conversation_id, _POLL_SECONDS):
                    if has_answered(update.runs.get(self.run_id)):
                        await self._workflow.signal(RunWorkflow.look)
                        return


def get_run(client: Client, agent: Agent[Output, Any], conversation_id: str, run_id: str) -> RunHandle[Output]:
    """The handle of a run that was started before, from any process: `get_run(client, agent, "chat-1", run_id)`."""
    return RunHandle(client, agent, conversation_id, run_id)


async def _through_outages(request: Callable[[], Awaitable[_Result]]) -> _Result:
    """Temporal's client gives up after a few seconds, which is less than a restart of its server takes."""
    while True:
        try:
            return await request()
        except RPCError as error:
            if error.status not in (RPCStatusCode.UNAVAILABLE, RPCStatusCode.DEADLINE_EXCEEDED):
                raise
        await asyncio.sleep(_POLL_SECONDS)


def _raise_unless_not_found(error: RPCError) -> None:
    if error.status != RPCStatusCode.NOT_FOUND:
        raise error
