"""The record of a run and of its sub-agents: their histories and progress, and the changes that are not yet stored."""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from spanwise.core import calls
from spanwise.core.history import Change, History
from spanwise.core.repair import repair, repair_earlier_turns
from spanwise.core.state import Progress
from spanwise.errors import AgentError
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


Save = Callable[[Commit], Awaitable[object]]


class Record:
    """One for the outermost run, shared by its `as_tool` sub-agents at any depth."""

    def __init__(self, run_id: str | None = None) -> None:
        self.histories: dict[Key, History] = {None: History()}
        self.progress: dict[Key, Progress] = {None: Progress()}
        # Set for a durable run. Such a run leaves its calls open when it fails, so that it can go on.
        self.run_id = run_id
        # The rows that a store already has. None if nothing stores this run.
        self.stored: Sequence[Item] | None = None
        # Whether this run goes on from an earlier attempt with the same run_id.
        self.same_run = False
        # From `begin` to `end` the rows are sorted by agent. Outside that, the outermost history holds them all.
        self.active = False
        # What went wrong with a call that stays open. The outermost run raises it, once the other calls are settled.
        self.setback: AgentError | None = None
        # What a failed commit raised. No tool or hook may absorb it.
        self.failure: BaseException | None = None
        # Each store's way to save, with the changes that it has not taken yet.
        self._stores: Sequence[tuple[Save, list[tuple[Key, Change]]]] = ()
        # Whether any store takes its commits.
        self.is_saved = False
        # How many changes there have been, and how many of them every store has taken.
        self._changed = self._saved = 0

    @cached_property
    def _saving(self) -> asyncio.Lock:
        return asyncio.Lock()

    def restore(self, rows: Sequence[Item], progress: Mapping[Key, Progress] | None) -> None:
        self.histories[None].rewrite(rows, "caller")
        self.stored = self.histories[None].copy()
        if progress:
            self.progress = dict(progress)
            # An attempt that no model answered has removed its message again, so the run begins anew.
            self.same_run = self.progress[None].began_after is not None

    def fail_after_turn(self, error: AgentError) -> None:
        self.setback = self.setback or error

    def begin(self, saves: Sequence[Save]) -> None:
        """Sort the incoming rows by agent and repair them. Every change from the stored rows on goes to `saves`."""
        if not saves and all(type(row) is InputText and not row.parent_call_id for row in self.histories[None]):
            # The commonest input, a plain message that nothing stores, needs none of the work below.
            self.active = True
            return
        incoming = _repaired(split_rows(self.histories[None]))
        self._stores = [(save, []) for save in saves]
        self.active, self.is_saved = True, bool(saves)
        stored = split_rows(self.stored or ()) if saves else {}
        for key in dict.fromkeys([*incoming, *stored]):
            history = self.histories.setdefault(key, History())
            if saves:
                # Start from what is stored, so that only the differences are noted as changes.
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
            if self._stores:
                self.histories[key].subscribers.append(partial(self._note, key))
        self.progress.setdefault(key, Progress())

    def drop(self, key: str) -> None:
        """Remove the sub-agent under this call, if there is one, now that the call is closed."""
        self.progress.pop(key, None)
        if (history := self.histories.pop(key, None)) is not None:
            for call_id in list(history.open_calls):
                self.drop(call_id)
            history.rewrite((), "loop")

    def _note(self, key: Key, change: Change) -> None:
        for _, unsaved in self._stores:
            unsaved.append((key, change))
        self._changed += 1

    async def commit(self) -> None:
        """Return once every change so far is stored. Parallel calls that commit together share one write."""
        needed = self._changed
        if self._saved >= needed:
            return
        async with self._saving:
            if self._saved >= needed:
                return
            if self.failure is not None:
                raise self.failure
            await uninterrupted(self._save_unsaved())

    async def commit_last(self) -> None:
        """Store the final progress even if no item has changed, and offer again what a failed commit did not store."""
        async with self._saving:
            await uninterrupted(self._save_unsaved())

    async def _save_unsaved(self) -> None:
        outermost, changed = self.histories[None], self._changed
        self.progress[None].last_item = outermost[-1].item_id if outermost else None
        # All are made before the first is saved, since parallel calls go on changing the record meanwhile.
        commits = [self._commit_of(unsaved) for _, unsaved in self._stores]
        for (save, unsaved), commit in zip(self._stores, commits, strict=True):
            try:
                await save(commit)
            except Exception as error:
                self.failure = error
                raise
            del unsaved[: len(commit.changes)]
        self._saved = changed

    def _commit_of(self, changes: Sequence[tuple[Key, Change]]) -> Commit:
        """With the progress of the outermost agent, and of each sub-agent that has changed and is still running."""
        keys = {None, *(key for key, _ in changes)} & self.progress.keys()
        return Commit(list(changes), {key: copy.copy(self.progress[key]) for key in keys})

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

    def is_idle(self, key: str) -> bool:
        """Whether the sub-agent under this call has nothing to do but wait for decisions."""
        history = self.histories.get(key)
        open_calls = history.open_calls.values() if history else ()
        return bool(open_calls) and all(call.waits_for or self.is_idle(call.tool_use_id) for call in open_calls)

    def left_in_progress(self) -> tuple[str, ...]:
        """The item_ids of the open calls, at any depth, that are not known to wait."""
        found = (call for history in self.histories.values() for call in history.open_calls.values())
        return tuple(call.item_id for call in found if not (call.waits_for or any(self.waiting(call.tool_use_id))))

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
    """Each agent's rows, repaired. A sub-agent's are kept only if the call that it runs under is open."""
    kept: dict[Key, list[Item]] = {}
    unvisited: list[tuple[Key, int]] = [(None, 1)]
    open_ids: set[str] = set()
    while unvisited:
        key, depth = unvisited.pop()
        if depth > MAX_DEPTH:
            raise ValueError(f"The history has agents nested more than {MAX_DEPTH} deep.")
        kept[key] = repair_earlier_turns(by_agent[key])
        for call in kept[key]:
            if isinstance(call, ToolUse) and call.call_status != "done":
                if call.tool_use_id in open_ids:
                    raise ValueError(f"The history has two open calls with the id {call.tool_use_id!r}.")
                open_ids.add(call.tool_use_id)
                if call.tool_use_id in by_agent:
                    unvisited.append((call.tool_use_id, depth + 1))
    return kept


def pending_calls(rows: Sequence[Item]) -> list[ToolUse]:
    """The calls that wait in these flat rows, at any depth."""
    record = Record()
    record.histories[None].add(rows, "caller")
    record.begin(())
    return list(record.waiting(None))
