"""The record of a run and of its sub-agents: their histories and progress, and the changes that are not yet stored."""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from spanwise.core import calls
from spanwise.core.history import Change, History
from spanwise.core.repair import repair, repair_earlier_turns
from spanwise.core.state import Progress
from spanwise.errors import ApprovalError
from spanwise.items import InputText, Item, ToolUse
from spanwise.threads import uninterrupted

# Which agent's part of the record: the id of the call that it runs under, or None for the outermost one.
Key = str | None
MAX_DEPTH = 16


@dataclass(frozen=True)
class Commit:
    """What has happened since the last commit, to be stored all or not at all. See `Middleware.on_commit`.

    Both fields are keyed by the id of the call that a sub-agent runs under, or None for the outermost agent.
    """

    changes: Sequence[tuple[Key, Change]]
    progress: Mapping[Key, Progress]


class Record:
    def __init__(self) -> None:
        self.histories: dict[Key, History] = {None: History()}
        self.progress: dict[Key, Progress] = {None: Progress()}
        # The rows that a store already has. None if nothing stores this run.
        self.stored: Sequence[Item] | None = None
        # Whether the progress is that of an earlier attempt with the same run_id.
        self.same_run = False
        # Set for a durable run. Such a run leaves its calls open when it fails, so that it can go on.
        self.run_id: str | None = None
        # From `begin` to `end` the rows are sorted by agent. Outside that, the outermost history holds them all.
        self.active = False
        # Why a decision could not be carried out. The outermost run raises it, once the other calls are settled.
        self.refusal: ApprovalError | None = None
        # What a failed commit raised. No tool or hook may absorb it.
        self.failure: BaseException | None = None
        self._save: Callable[[Commit], Awaitable[object]] | None = None
        self._unsaved: list[tuple[Key, Change]] = []
        self._reported = self._saved = 0
        self._saving = asyncio.Lock()

    def begin(self, save: Callable[[Commit], Awaitable[object]] | None) -> None:
        """Sort the incoming rows by agent and repair them. Every change from the stored rows on goes to `save`."""
        if save is None and all(type(row) is InputText and not row.parent_call_id for row in self.histories[None]):
            self.active = True
            return
        incoming = _repaired(split_rows(self.histories[None]))
        self._save, self.active = save, True
        stored = split_rows(self.stored or ()) if save else {}
        for key in dict.fromkeys([*incoming, *stored]):
            history = self.histories.setdefault(key, History())
            if save:
                history.rewrite(stored.get(key, ()), "caller")
                history.subscribers.append(partial(self._note, key))
            history.rewrite(incoming.get(key, ()), "caller")
            if key not in incoming:
                del self.histories[key]

    def end(self, rows: Sequence[Item]) -> None:
        """Give hooks the flat rows again, sub-agents' included, as they were before `begin`."""
        self.active = False
        self.histories[None].subscribers.clear()
        if self.histories[None].open_calls or len(self.histories[None]) != len(rows):
            self.histories[None].rewrite(rows, "loop")

    def open(self, key: str) -> None:
        """Make room for the sub-agent under this call, unless it has rows to go on from."""
        if key not in self.histories:
            self.histories[key] = History()
            if self._save:
                self.histories[key].subscribers.append(partial(self._note, key))
        self.progress.setdefault(key, Progress())

    def drop(self, key: str) -> None:
        """A sub-agent's rows leave the record when the call that it ran under is closed."""
        self.progress.pop(key, None)
        if (history := self.histories.pop(key, None)) is not None:
            for call_id in list(history.open_calls):
                self.drop(call_id)
            history.rewrite((), "loop")

    @property
    def is_saved(self) -> bool:
        """Whether anything takes its commits."""
        return self._save is not None

    def _note(self, key: Key, change: Change) -> None:
        self._unsaved.append((key, change))
        self._reported += 1

    async def commit(self, *, final: bool = False) -> None:
        """Return once every change so far is stored. Parallel calls that commit together share one write.

        After a failed commit only the final one is tried, which carries the progress even if no item has changed.
        """
        needed = self._reported
        if self._save is None or (self._saved >= needed and not final):
            return
        async with self._saving:
            if final or (self._saved < needed and self.failure is None):
                await uninterrupted(self._save_unsaved(self._save))
            elif self._saved < needed and self.failure is not None:
                raise self.failure

    async def _save_unsaved(self, save: Callable[[Commit], Awaitable[object]]) -> None:
        changes, self._unsaved, reported = self._unsaved, [], self._reported
        outermost = self.histories[None]
        self.progress[None].last_item = outermost[-1].item_id if outermost else None
        keys = {None, *(key for key, _ in changes)} & self.progress.keys()
        try:
            await save(Commit(changes, {key: copy.copy(self.progress[key]) for key in keys}))
        except Exception as error:
            self.failure = error
            raise
        self._saved = reported

    def waiting(self, key: Key) -> Iterator[ToolUse]:
        """The calls that wait in this agent or below it."""
        history = self.histories.get(key)
        for call in list(history.open_calls.values()) if history else ():
            if call.tool_use_id in self.histories:
                yield from self.waiting(call.tool_use_id)
            # A row without a status may wait too. Only its own agent can tell, when it goes on.
            elif call.call_status in ("waiting", None):
                yield call.replace(parent_call_id=key, waits_for=call.waits_for or "approval")

    def is_paused(self, call: ToolUse) -> bool:
        """Whether this open call waits, itself or in its sub-agent."""
        if call.tool_use_id in self.histories:
            return any(self.waiting(call.tool_use_id))
        return call.call_status in ("waiting", None)

    def closing_note(self, call: ToolUse) -> str:
        return calls.closing_note(call, waiting_below=any(self.waiting(call.tool_use_id)))

    def rows(self, key: Key) -> list[Item]:
        """This agent's history as flat rows that can be run again. Only paused calls are open in it."""
        history = self.histories.get(key) or History()
        if not (history.open_calls and self.active):
            return list(history)
        paused = [call for call in history.open_calls.values() if self.is_paused(call)]
        rows = repair(history.copy(), {call.item_id for call in paused})
        for call in paused:
            below = self.rows(call.tool_use_id)
            rows += [row if row.parent_call_id else row.replace(parent_call_id=call.tool_use_id) for row in below]
        return rows


def split_rows(rows: Sequence[Item]) -> dict[Key, list[Item]]:
    by_agent: dict[Key, list[Item]] = {None: []}
    for row in rows:
        item = row.replace(parent_call_id=None) if row.parent_call_id else row
        by_agent.setdefault(row.parent_call_id or None, []).append(item)
    return by_agent


def _repaired(by_agent: dict[Key, list[Item]]) -> dict[Key, list[Item]]:
    """Only the rows under an open call are kept."""
    kept: dict[Key, list[Item]] = {}
    keys: list[tuple[Key, int]] = [(None, 1)]
    open_ids: set[str] = set()
    while keys:
        key, depth = keys.pop()
        if depth > MAX_DEPTH:
            raise ValueError(f"The history has agents nested more than {MAX_DEPTH} deep.")
        items = kept[key] = repair_earlier_turns(by_agent[key])
        for call in items:
            if isinstance(call, ToolUse) and call.call_status != "done":
                if call.tool_use_id in open_ids:
                    raise ValueError(f"The history has two open calls with the id {call.tool_use_id!r}.")
                open_ids.add(call.tool_use_id)
                keys += [(call.tool_use_id, depth + 1)] if call.tool_use_id in by_agent else []
    return kept


def pending_calls(rows: Sequence[Item]) -> list[ToolUse]:
    """The calls that wait in these flat rows, at any depth."""
    record = Record()
    record.histories[None].add(rows, "caller")
    record.begin(None)
    return list(record.waiting(None))
