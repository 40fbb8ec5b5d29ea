"""Middleware that a worker adds to a run. It goes last, so that a commit is stored before it is seen here."""

from collections.abc import Awaitable, Callable, Collection

from spanwise.agent import Commit, Context, Middleware
from spanwise.items import ToolUse


def latest_calls(commit: Commit) -> dict[str, ToolUse]:
    added = (item for _, change in commit.changes for item in change.added)
    return {item.tool_use_id: item for item in added if isinstance(item, ToolUse)}


class NoteDecisions(Middleware):
    """Calls `taken` with those of the decided calls that a commit has moved on from waiting."""

    def __init__(self, call_ids: Collection[str], taken: Callable[[set[str]], Awaitable[None]]) -> None:
        self._left, self._taken = set(call_ids), taken

    async def on_commit(self, ctx: Context, commit: Commit) -> None:
        if not self._left:
            return
        calls = latest_calls(commit)
        if moved := {call_id for call_id in calls.keys() & self._left if calls[call_id].call_status != "waiting"}:
            await self._taken(moved)
            self._left -= moved
