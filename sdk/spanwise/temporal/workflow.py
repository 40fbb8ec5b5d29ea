"""The workflow: it retries a run's activity, and waits for decisions. It never sees any content.

Temporal replays this code against the histories of open runs, so a change to the order of what it does needs
`workflow.patched`. tests/temporal/histories/ holds histories that it must still replay.
"""

import asyncio
from collections import deque
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError
from temporalio.workflow import ActivityCancellationType

from spanwise.threads import uninterrupted

_RETRY = RetryPolicy(initial_interval=timedelta(seconds=0.25), maximum_interval=timedelta(seconds=10))
# Unlike a timer, a retry adds nothing to the history, however long a run waits.
_WATCH_RETRY = RetryPolicy(initial_interval=timedelta(seconds=2), maximum_interval=timedelta(minutes=5))
# Temporal requires a time limit. It is the heartbeat that finds a dead worker.
_NO_LIMIT = timedelta(days=3650)
# Past this many events the workflow starts afresh, since a worker that takes it over replays them all.
_MOST_EVENTS = 500


@dataclass(frozen=True)
class Job:
    agent: str
    # Where the run's ticket is in the agent's store.
    ticket_key: str
    heartbeat_timeout: float


# Not in the sandbox, which would import all of spanwise again for each run.
@workflow.defn(name="spanwise.run", sandboxed=False)
class RunWorkflow:
    def __init__(self) -> None:
        # Each token names one call of `decide`, whose decisions are in the ticket.
        self._queue: deque[str] = deque()
        self._not_carried_out: set[str] = set()
        self._carried_out: set[str] = set()
        self._should_look = False
        self._is_ending = False

    @workflow.run
    async def run(self, job: Job, is_waiting: bool) -> None:
        try:
            state = "waiting" if is_waiting else await self._advance(job)
            while state == "waiting":
                if not self._queue and workflow.info().get_current_history_length() > _MOST_EVENTS:
                    await workflow.wait_condition(lambda: bool(self._queue) or workflow.all_handlers_finished())
                    if not self._queue:
                        workflow.continue_as_new(args=[job, True])
                await self._wait(job)
                state = await self._advance(job)
        except (asyncio.CancelledError, ActivityError):
            # Ask Temporal whether it was a cancel. If a worker dies after one, the error is a timeout.
            await self._end(job, "spanwise.cancel" if _is_cancelled() else None)
            if _is_cancelled():
                raise asyncio.CancelledError from None
            raise
        await self._end(job, "spanwise.fail" if state == "failed" else None)
        if state == "failed":
            raise ApplicationError("The run failed. Its error is in the agent's store.", type="RunFailed")

    @workflow.update(name="decide")
    async def decide(self, token: str) -> bool:
        """Whether the decisions were carried out."""
        self._queue.append(token)
        await workflow.wait_condition(
            lambda: token in self._carried_out or token in self._not_carried_out or self._is_ending
        )
        return token in self._carried_out

    @workflow.signal(name="carried_out")
    def carried_out(self, token: str) -> None:
        """From the activity, so that a decider need not wait for the rest of the run."""
        self._carried_out.add(token)

    @workflow.signal(name="look")
    def look(self) -> None:
        """From a client that has seen the run finish outside Temporal."""
        self._should_look = True

    async def _advance(self, job: Job) -> str:
        token = self._queue.popleft() if self._queue else ""
        # A cancelled workflow would otherwise close while its tool is still running.
        waiting = ActivityCancellationType.WAIT_CANCELLATION_COMPLETED
        state, is_carried_out = await _start("spanwise.advance", job, token, cancellation_type=waiting)
        if token:
            (self._carried_out if is_carried_out else self._not_carried_out).add(token)
        # The activity may have ended by itself before it heard of a cancel, which Temporal then drops.
        if state == "waiting" and _is_cancelled():
            raise asyncio.CancelledError
        return str(state)

    async def _wait(self, job: Job) -> None:
        """Until there is a decision, or the run has moved on without us."""
        if not (self._queue or self._should_look):
            watch = _start("spanwise.watch", job, retry_policy=_WATCH_RETRY)
            await workflow.wait_condition(lambda: bool(self._queue) or self._should_look or watch.done())
            watch.cancel()
            await asyncio.gather(watch, return_exceptions=True)
        self._should_look = False

    async def _end(self, job: Job, last_activity: str | None) -> None:
        self._is_ending = True
        if last_activity is not None:
            await uninterrupted(_start(last_activity, job))
        await workflow.wait_condition(workflow.all_handlers_finished)


def _is_cancelled() -> bool:
    return workflow.cancellation_reason() is not None


def _start(name: str, job: Job, *arguments: object, **options: Any) -> workflow.ActivityHandle[Any]:
    options.setdefault("retry_policy", _RETRY)
    return workflow.start_activity(
        name,
        args=[job, *arguments],
        start_to_close_timeout=_NO_LIMIT,
        heartbeat_timeout=timedelta(seconds=job.heartbeat_timeout),
        **options,
    )
