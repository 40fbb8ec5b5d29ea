"""Turns what a follower of a conversation sees into the events of one run."""

from collections.abc import Iterable, Iterator

from spanwise.agent import Progress
from spanwise.events import ApprovalRequested, Event, items_to_stream
from spanwise.items import InputItem, Item, ResultItem, ToolUse
from spanwise.middleware.following import Update
from spanwise.temporal.snapshot import has_paused


class RunEvents:
    def __init__(self, run_id: str, nested: bool) -> None:
        self._run_id, self._nested = run_id, nested
        self._seen_items: set[str] = set()
        self._announced_calls: set[str] = set()
        self._unanswered_calls: set[str] = set()
        self._has_seen_progress = False
        # Whether to ask which calls wait. An update does not say, and asking reads the whole log.
        self.may_have_paused = False

    def of_update(self, update: Update) -> Iterator[Event]:
        progress = update.runs.get(self._run_id)
        self._unanswered_calls -= {item.tool_use_id for item in update.items if isinstance(item, ResultItem)}
        # After a refused decision the run waits with no ending, and its other decisions may have led to new calls.
        is_unsure = bool(self._unanswered_calls) or not self._has_seen_progress
        self.may_have_paused = progress is not None and (has_paused(progress) or is_unsure)
        self._has_seen_progress |= progress is not None
        for item in self._own_items(update.items, progress):
            if self._nested or not item.parent_call_id:
                for event in items_to_stream([item.replace(parent_call_id=None)]):
                    event.parent_call_id = item.parent_call_id
                    yield event

    def of_waiting(self, calls: Iterable[ToolUse]) -> Iterator[Event]:
        for call in calls:
            if call.tool_use_id not in self._announced_calls:
                self._announced_calls.add(call.tool_use_id)
                self._unanswered_calls.add(call.tool_use_id)
                waits_for = call.waits_for or "approval"
                yield ApprovalRequested(
                    call.tool_use_id, call.name, call.content, waits_for, parent_call_id=call.parent_call_id
                )

    def _own_items(self, items: list[Item], progress: Progress | None) -> Iterator[Item]:
        """Other runs may have items in the same update: before this run's first, or from the next message on."""
        is_own = progress is not None
        for item in items:
            if item.item_id in self._seen_items:
                continue
            if progress and progress.last_item in self._seen_items and isinstance(item, InputItem):
                is_own = is_own and bool(item.parent_call_id)
            if is_own and progress and progress.began_after in self._seen_items:
                yield item
            self._seen_items.add(item.item_id)
