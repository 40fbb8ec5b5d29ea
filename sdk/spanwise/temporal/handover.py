"""Ends an attempt early, so that another can go on, without cutting a tool off: its outcome would be unknown."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from temporalio import activity
from temporalio.api.enums.v1 import PendingActivityState
from temporalio.client import WorkflowExecutionStatus
from temporalio.service import RPCError, RPCStatusCode

from spanwise.agent import Commit, Context, Middleware
from spanwise.core.record import MAX_DEPTH
from spanwise.stores import LockingStore, LockLostError, extend
from spanwise.temporal.hooks import latest_calls
from spanwise.threads import uninterrupted

_Result = TypeVar("_Result")

# Seconds between the checks of an attempt that no longer hears from Temporal.
_CHECK_INTERVAL = 1


class WorkerStopping(Exception):
    """The worker is stopping, so this attempt has ended and another worker goes on."""


def is_given_up() -> bool:
    """Whether Temporal has stopped counting on this attempt, as it does when heartbeats fail to arrive."""
    why = activity.cancellation_details()
    return why is not None and (why.not_found or why.timed_out) and not why.cancel_requested


class HandOver(Middleware):
    """Once the worker is stopping or Temporal has given up, cancels the run at a commit at which no tool is running.

    It is a cancel and not an error, so that spans and hooks report no failure. A call that this commit starts has not
    begun, and the loop takes it back. Put it after `Conversation`, whose log is at `log_key`, and start with `run`.
    """

    _task: asyncio.Task[Any]

    def __init__(self, store: LockingStore, log_key: str) -> None:
        self._store, self._log_key = store, log_key
        self._running: set[str] = set()
        # These are in `_running` too, but need not be waited for: a sub-agent goes on from its stored rows.
        self._sub_agent_calls: set[str | None] = set()
        self._has_stopped = False

    @property
    def _is_tool_running(self) -> bool:
        return not self._running <= self._sub_agent_calls

    async def run(self, agent_run: Coroutine[Any, Any, _Result]) -> _Result:
        """The run's result. Raises WorkerStopping if it was stopped for another worker."""
        task = asyncio.create_task(agent_run)
        self._task = task
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            # After an outage Temporal gives up even on healthy attempts, so let running tools finish. The next
            # attempt cannot begin meanwhile, since we hold the conversation's lock.
            while is_given_up() and not task.done() and self._is_tool_running and await self._is_still_wanted():
                await asyncio.wait([task], timeout=_CHECK_INTERVAL)
            raise
        finally:
            task.cancel()
            await uninterrupted(asyncio.gather(task, return_exceptions=True))
        if task.cancelled() and self._has_stopped:
            raise WorkerStopping
        return task.result()

    async def on_commit(self, ctx: Context, commit: Commit) -> None:
        self._sub_agent_calls.update(under for under, _ in commit.changes)
        calls = latest_calls(commit)
        started = {call_id for call_id, call in calls.items() if call.call_status == "running"}
        self._running -= calls.keys() - started
        may_stop = not (self._has_stopped or self._is_tool_running) and commit.progress[None].ending is None
        if may_stop and (activity.is_worker_shutdown() or is_given_up()):
            self._has_stopped = True
            self._task.cancel()
            # A cancel goes down one agent in each pass of the event loop. It must arrive before a tool begins.
            for _ in range(2 * MAX_DEPTH):
                await asyncio.sleep(0)
        self._running |= started

    async def _is_still_wanted(self) -> bool:
        """A cancel no longer reaches an attempt that was given up, so it has to ask. No answer counts as a yes."""
        return not activity.is_worker_shutdown() and await self._has_lock() and await _is_run_wanted()

    async def _has_lock(self) -> bool:
        with suppress(Exception):
            try:
                # An empty append changes nothing, but is refused like any write if another worker has the lock.
                await extend(self._store, self._log_key, "", 1)
            except LockLostError:
                return False
        return True


async def _is_run_wanted() -> bool:
    info = activity.info()
    workflow = activity.client().get_workflow_handle(info.workflow_id or "", run_id=info.workflow_run_id)
    try:
        described = await workflow.describe()
    except RPCError as error:
        return error.status != RPCStatusCode.NOT_FOUND
    return described.status == WorkflowExecutionStatus.RUNNING and any(
        one.activity_id == info.activity_id
        and one.state != PendingActivityState.PENDING_ACTIVITY_STATE_CANCEL_REQUESTED
        for one in described.raw_description.pending_activities
    )
