"""What the workflow asks of a worker. Nothing that these return or raise holds content."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from spanwise.agent import Agent
from spanwise.temporal.attempt import Attempt, MakeDeps, is_temporary
from spanwise.temporal.closing import close_open_calls
from spanwise.temporal.failures import RunCancelledError, store_error
from spanwise.temporal.handover import WorkerStopping, is_given_up
from spanwise.temporal.snapshot import Snapshot, has_answered
from spanwise.temporal.tickets import TicketSlot, close, conversation_of
from spanwise.temporal.workflow import Job

logger = logging.getLogger("spanwise.temporal")

# A cancel comes back as the answer to a heartbeat, so this is also how soon one reaches a tool.
HEARTBEAT_INTERVAL = timedelta(seconds=1)


class Activities:
    def __init__(self, agents: Mapping[str, Agent[Any]], make_deps: MakeDeps | None) -> None:
        self._agents, self._make_deps = agents, make_deps

    @activity.defn(name="spanwise.advance")
    async def advance(self, job: Job, token: str) -> tuple[str, bool]:
        """Run until the agent answers, pauses or fails. Also says whether the token's decisions were carried out."""
        async with self._working_on(job) as (agent, slot):
            attempt = Attempt(agent, self._make_deps, slot, token)
            return await attempt.run(), attempt.is_carried_out

    @activity.defn(name="spanwise.watch")
    async def watch(self, job: Job) -> None:
        """Returns once a paused run has moved on outside Temporal. Until then it fails, and Temporal calls it again."""
        async with self._working_on(job) as (agent, slot):
            if (request := (await slot.read()).request) is None:
                return
            conversation = conversation_of(agent)
            if not (await Snapshot.read(conversation, request.conversation_id, request.run_id)).is_paused:
                try:
                    async with slot.store.lock(conversation.key(request.conversation_id), 0):
                        return
                except TimeoutError:
                    pass  # Another process is at work on it.
        raise _retryable("The run is waiting.", "Waiting")

    @activity.defn(name="spanwise.fail")
    async def fail(self, job: Job) -> None:
        """Make the ticket's failure final. `advance` cannot, since an attempt may fail after another has taken over."""
        async with self._working_on(job) as (_, slot), slot.edit() as ticket:
            close(ticket, ticket.failure)

    @activity.defn(name="spanwise.cancel")
    async def cancel(self, job: Job) -> None:
        """Close the run's open calls, and leave a `RunCancelledError` in its ticket unless it has answered."""
        async with self._working_on(job) as (agent, slot):
            if (request := (await slot.read()).request) is None:
                return
            conversation = conversation_of(agent)
            ids = request.conversation_id, request.run_id
            snapshot = before = await Snapshot.read(conversation, *ids)
            # Done even if no call is open: it takes the conversation's lock, so a frozen worker can write no more.
            if before.is_latest:
                await close_open_calls(agent.name, conversation, request)
                snapshot = await Snapshot.read(conversation, *ids)
            error = RunCancelledError("The run was cancelled.")
            if before.progress is not None:
                error.history, error.new_items = snapshot.history(), snapshot.new_items()
                error.usage, error.trace_id = before.progress.usage, before.progress.trace_id
            failure = None if has_answered(snapshot.progress) else store_error(error, snapshot.items)
            async with slot.edit() as ticket:
                if ticket.request is not None:
                    close(ticket, failure)

    @asynccontextmanager
    async def _working_on(self, job: Job) -> AsyncIterator[tuple[Agent[Any], TicketSlot]]:
        """Sends heartbeats. An error's message goes to this worker's log, and only its type to Temporal."""
        if (agent := self._agents.get(job.agent)) is None:
            # Retried, since during a deploy another worker may have it.
            raise ApplicationError(f"This worker has no agent named {job.agent!r}.", type="UnknownAgent")
        slot = TicketSlot(conversation_of(agent).store, job.ticket_key)
        heartbeats = asyncio.create_task(_send_heartbeats())
        try:
            yield agent, slot
        except WorkerStopping:
            raise _retryable("The worker is stopping.", "WorkerStopping", timedelta(milliseconds=1)) from None
        except asyncio.CancelledError:
            if is_given_up():
                # For a cancel that it did not ask for, Temporal would log a stack trace.
                logger.info("A run of %s has been taken from this worker.", job.agent)
                raise _retryable("This attempt no longer counts.", "TakenOver") from None
            raise
        except Exception as error:
            name = type(error).__name__
            if is_temporary(error, slot):
                logger.warning("A run of %s will be tried again. %s: %s", job.agent, name, error)
                raise _retryable("The store has failed, or the conversation is busy.", name) from None
            logger.exception("A run of %s cannot go on.", job.agent)
            raise ApplicationError("The worker's log has the cause.", type=name, non_retryable=True) from None
        finally:
            heartbeats.cancel()


async def _send_heartbeats() -> None:
    while True:
        await asyncio.sleep(HEARTBEAT_INTERVAL.total_seconds() / 2)
        activity.heartbeat()


def _retryable(message: str, kind: str, retry_after: timedelta | None = None) -> ApplicationError:
    """A failure that Temporal retries, and leaves out of its own logs and metrics."""
    return ApplicationError(message, type=kind, next_retry_delay=retry_after, category=ApplicationErrorCategory.BENIGN)
