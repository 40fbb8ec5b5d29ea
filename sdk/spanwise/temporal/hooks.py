"""The middleware that a worker adds to a run. Both go last, so that a commit is stored before they see it."""

from collections.abc import Awaitable, Callable, Collection

from temporalio import activity

from spanwise.agent import Commit, Context, Middleware
from spanwise.errors import AgentError
from spanwise.items import ToolUse


class WorkerStopping(AgentError):
    """The worker is stopping, so this attempt ends and another worker goes on."""


def _latest_calls(commit: Commit) -> dict[str, ToolUse]:
    added = (item for _, change in commit.changes for item in change.added)
    return {item.tool_use_id: item for item in added if isinstance(item, ToolUse)}


class HandOver(Middleware):
    """Once the worker is stopping, ends the attempt at the first commit at which no tool is running.

    A tool that was cut off would have an unknown outcome. A call that this commit starts has not begun, and the loop
    takes it back.
    """

    def __init__(self) -> None:
        self._running: set[str] = set()
        # A sub-agent's call counts as running too, but it can go on from its rows.
        self._sub_agent_calls: set[str | None] = set()
        self._has_stopped = False

    def on_commit(self, ctx: Context, commit: Commit) -> None:
        self._sub_agent_calls.update(under for under, _ in commit.changes)
        calls = _latest_calls(commit)
        started = {call_id for call_id, call in calls.items() if call.call_status == "running"}
        self._running -= calls.keys() - started
        may_stop = not self._has_stopped and commit.progress[None].ending is None
        if may_stop and activity.is_worker_shutdown() and self._running <= self._sub_agent_calls:
            self._has_stopped = True
            raise WorkerStopping("The worker is stopping. Another will go on with the run.")
        self._running |= started


class NoteDecisions(Middleware):
    """Calls `taken` with those of the decided calls that a commit has moved on from waiting."""

    def __init__(self, call_ids: Collection[str], taken: Callable[[set[str]], Awaitable[None]]) -> None:
        self._left, self._taken = set(call_ids), taken

    async def on_commit(self, ctx: Context, commit: Commit) -> None:
        if not self._left:
            return
        calls = _latest_calls(commit)
        if moved := {call_id for call_id in calls.keys() & self._left if calls[call_id].call_status != "waiting"}:
            await self._taken(moved)
            self._left -= moved
