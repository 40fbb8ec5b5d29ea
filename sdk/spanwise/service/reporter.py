"""Writes a run's feed, on the replica that holds the run."""

from collections.abc import Collection, Iterator
from typing import Any

from spanwise.agent import Commit, Context, RunResult
from spanwise.errors import MiddlewareError
from spanwise.events import Event
from spanwise.items import ResultItem
from spanwise.service.display import Display
from spanwise.service.feed import Feed
from spanwise.service.messages import own_rows, position_after
from spanwise.service.narrator import Endings, Narrator
from spanwise.service.schemas import PendingCall
from spanwise.service.stored import open_turn
from spanwise.service.updates import Called, Returned


class Reporter:
    """Middleware for one request. It goes straight after the gate, so a refused request writes nothing."""

    critical = True

    def __init__(self, display: Display, feed: Feed, decided: Collection[str]) -> None:
        self._display, self._feed, self._decided = display, feed, decided
        self._narrator: Narrator | None = None
        # The sub-agents' calls that the request decides. The user has been shown them, and must learn their end.
        self._nested: dict[str, Called] = {}
        self._result: RunResult[Any] | None = None
        self._was_ended_by_hook = False

    def before_agent(self, ctx: Context) -> None:
        items = own_rows(ctx.history)
        # The work of an earlier attempt at this request is told again, since the client never got it.
        before = items[: position_after(items, ctx.progress.began_after)]
        self._narrator, opened = open_turn(self._display, before, Endings.in_progress(before), self._decided)
        self._feed.add([opened, *self._narrator.catch_up(items, Endings.in_progress(items))])
        nested = (call for call in ctx.pending if call.parent_call_id and call.tool_use_id in self._decided)
        self._nested = {call.tool_use_id: Called(call.tool_use_id, call.name, None) for call in nested}

    def hear(self, event: Event) -> None:
        if self._narrator and (updates := self._narrator.hear(event)):
            self._feed.add(updates)

    def on_commit(self, ctx: Context, commit: Commit) -> None:
        if self._nested:
            self._feed.add(self._nested_results(commit))
        if self._narrator and any(under is None for under, _ in commit.changes):
            self._feed.add(self._narrator.catch_up(ctx.history, Endings.in_progress(ctx.history)))

    def after_agent(self, ctx: Context, result: RunResult[Any]) -> None:
        self._result, self._was_ended_by_hook = result, isinstance(ctx.error, MiddlewareError)

    def finish(self, *, succeeded: bool) -> list[PendingCall]:
        """Tell the accepted answer, or else which calls were interrupted. Returns the calls that wait."""
        if self._narrator is None or self._result is None:
            return []
        result, items = self._result, own_rows(self._result.history)
        has_answered = succeeded and result.finish_reason != "approval"
        endings = Endings({items[-1].item_id: result.output_text}) if has_answered else Endings.in_progress(items)
        self._feed.add(self._narrator.catch_up(items, endings))
        if self._was_ended_by_hook:
            self._feed.add(self._narrator.withdraw_draft())
        return self._display.pending(result.history)

    def _nested_results(self, commit: Commit) -> Iterator[Returned]:
        added = (item for _, change in commit.changes for item in change.added)
        # A call's last result says how it went.
        results = {item.tool_use_id: item for item in added if isinstance(item, ResultItem)}
        for call_id in results.keys() & self._nested.keys():
            ok = not getattr(results[call_id], "is_error", False)
            yield Returned(self._nested.pop(call_id), ok, is_nested=True)
