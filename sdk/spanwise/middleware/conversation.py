"""Keeps a history under its conversation_id, and with it all that a run needs to go on after a pause or a crash."""

import hashlib
import logging
import re
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

import msgspec

from spanwise.agent import Commit, Context, Middleware, Progress, RunResult, pending_calls
from spanwise.conversation_ids import digest
from spanwise.errors import ConversationBusyError, RunIdError
from spanwise.items import InputItem, Item, ToolUse
from spanwise.middleware.conversation_log import VERSION, Line, Log, to_splice
from spanwise.middleware.log_writer import LogWriter
from spanwise.stores import LockingStore, check_key

logger = logging.getLogger("spanwise.middleware")


@dataclass
class _Open:
    """A conversation that a run holds."""

    id: str
    writer: LogWriter
    # For the first line that this run writes.
    unsaved_owner: str | None
    unsaved_input: str | None
    refusals: int
    # Whether the index of waiting conversations may list it, and whether this run has put it there.
    may_be_indexed: bool
    indexed: bool = False
    has_written: bool = False


class Conversation(Middleware):
    """Stores each run's history under its `conversation_id`: `Agent(middleware=[Conversation(DiskStore("data"))])`.

    Pass only the new message as input. Put it first in the list, so that other hooks see the loaded history.

    Args:
        store: One with `lock` and `delete`, as all of ours have.
        prefix: Goes before each key in the store.
        wait: Seconds that a second run on one conversation waits, before it raises `ConversationBusyError`.
    """

    critical = True

    def __init__(self, store: LockingStore, *, prefix: str = "conversations/", wait: float = 30) -> None:
        if not isinstance(store, LockingStore):
            raise TypeError("Conversation needs a store that has lock(key), such as DiskStore or RedisStore.")
        if not wait >= 0:
            raise ValueError("wait must be at least 0.")
        check_key(f"{prefix}name")
        self.store, self.prefix, self.wait = store, prefix, wait

    def key(self, conversation_id: str) -> str:
        """Where this conversation's log is in the store."""
        return f"{self.prefix}{_name(conversation_id)}.jsonl"

    async def load(self, conversation_id: str) -> list[Item] | None:
        """The stored history, or None if there is no such conversation."""
        log = await self._read(self.key(conversation_id))
        return None if log is None else log.items()

    async def pending(self, conversation_id: str | None = None) -> dict[str, list[ToolUse]]:
        """The calls that wait, by conversation id: in one conversation, or in all. One that has none is left out."""
        if conversation_id is not None:
            calls = pending_calls(await self.load(conversation_id) or ())
            return {conversation_id: calls} if calls else {}
        await self._index_earlier_releases()
        found: dict[str, list[ToolUse]] = {}
        for key in await self.store.list_keys(self._index_key("")):
            if listed_id := await self.store.read(key):
                found |= await self._pending_if_readable(listed_id)
        return found

    async def claim(self, conversation_id: str, owner: str) -> None:
        """Record whose conversation this is, and create it if it is new. Its runs then have this `ctx.owner`."""
        async with self.store.lock(key := self.key(conversation_id), self.wait):
            _, writer = await self._open(key)
            await writer.append(Line(VERSION, owner=owner))

    async def owner(self, conversation_id: str) -> str | None:
        """Who has claimed this conversation. None if nobody has, or if there is no such conversation."""
        log = await self._read(self.key(conversation_id))
        return None if log is None else await self._owner_of(log)

    async def delete(self, conversation_id: str) -> None:
        """Remove a conversation. Waits for a run that is using it, which would otherwise write it again."""
        async with self.store.lock(key := self.key(conversation_id), self.wait):
            await self.store.delete(key)
            await self.store.delete(f"{key}.owner")
            await self.store.delete(self._index_key(_name(conversation_id)))

    async def before_agent(self, ctx: Context) -> None:
        if ctx.conversation_id is None:
            return
        key, lease = self.key(ctx.conversation_id), AsyncExitStack()
        ctx.state[self, "lease"] = lease
        try:
            await lease.enter_async_context(self.store.lock(key, self.wait))
        except TimeoutError:
            raise ConversationBusyError("Another run is using this conversation. Try again when it ends.") from None
        log, writer = await self._open(key)
        stored, given = log.items(), list(ctx.history)
        if (owner := await self._owner_of(log)) is not None:
            ctx.owner = owner
        ctx.run_id = ctx.run_id or (None if given else _paused_run(log))
        progress = _earlier_attempt(log, ctx.run_id, stored, given)
        ctx.restore(stored, progress)
        ctx.progress.refusals = log.refusals
        if ctx.progress.began_after is None:
            ctx.history.extend(_beyond(stored, given))
        ctx.state[self] = _Open(
            ctx.conversation_id,
            writer,
            unsaved_owner=owner if log.owner is None else None,
            unsaved_input=None if progress else _input_digest(given),
            refusals=log.refusals,
            may_be_indexed=any(isinstance(item, ToolUse) and item.call_status != "done" for item in stored),
        )

    async def on_commit(self, ctx: Context, commit: Commit) -> None:
        opened: _Open | None = ctx.state.get(self)
        if opened is None:
            return
        line = Line(VERSION, [to_splice(under, change) for under, change in commit.changes], opened.unsaved_owner)
        if (refusals := commit.progress[None].refusals) != opened.refusals:
            line.refusals = opened.refusals = refusals
        if ctx.run_id is not None:
            line.run, line.input = ctx.run_id, opened.unsaved_input
            line.progress = {
                under or "": msgspec.Raw(msgspec.json.encode(one)) for under, one in commit.progress.items()
            }
        if line == Line(VERSION) and opened.writer.is_stored:
            return
        try:
            if not opened.indexed and any(_waits(item) for _, change in commit.changes for item in change.added):
                # Before the log says so: a stale entry costs `pending` one read, but a missing one hides a call.
                await self.store.write(self._index_key(_name(opened.id)), opened.id)
                opened.indexed = opened.may_be_indexed = True
        except Exception:
            opened.writer.keep(line)
            raise
        await opened.writer.append(line)
        if opened.unsaved_owner is not None:
            await self.store.delete(f"{self.key(opened.id)}.owner")
        opened.unsaved_owner, opened.unsaved_input, opened.has_written = None, None, True

    async def after_agent(self, ctx: Context, result: RunResult[Any]) -> None:
        opened: _Open | None = ctx.state.get(self)
        async with ctx.state.get((self, "lease")) or AsyncExitStack():
            if opened and opened.may_be_indexed and opened.has_written and opened.writer.is_stored:
                # Written even if it should be there, in case the store has rolled back.
                key = self._index_key(_name(opened.id))
                await (self.store.write(key, opened.id) if ctx.pending else self.store.delete(key))

    async def _read(self, key: str) -> Log | None:
        text = await self.store.read(key)
        return None if text is None else Log.parse(key, text)

    async def _open(self, key: str) -> tuple[Log, LogWriter]:
        """Call it with the lock held."""
        text = await self.store.read(key) or ""
        log = Log.parse(key, text)
        if log.text != text:
            await self.store.write(key, log.text)
        return log, LogWriter(self.store, key, log.text)

    async def _owner_of(self, log: Log) -> str | None:
        if log.owner is None and log.began_as_version_1:
            # Version 1 kept the owner beside the log. The next run moves it in.
            return await self.store.read(f"{log.key}.owner")
        return log.owner

    def _index_key(self, name: str) -> str:
        return f"{self.prefix}waiting/{name}"

    async def _pending_if_readable(self, conversation_id: str) -> dict[str, list[ToolUse]]:
        try:
            return await self.pending(conversation_id)
        except ValueError:
            logger.exception("A damaged conversation is left out of the pending calls.")
            return {}

    async def _index_earlier_releases(self) -> None:
        """Version 1 had no index, so each store's logs are read once to start it."""
        if await self.store.read(marker := self._index_key(".complete")) is not None:
            return
        for key in await self.store.list_keys(self.prefix):
            name = key.removeprefix(self.prefix).removesuffix(".jsonl")
            if key == self.key(name) and await self._pending_if_readable(name):
                await self.store.write(self._index_key(name), name)
        await self.store.write(marker, "")


def _name(conversation_id: str) -> str:
    # Lower case only, since some file systems would take two other ids for one.
    return conversation_id if re.fullmatch(r"[a-z0-9_-]{1,100}", conversation_id) else digest(conversation_id)


def _waits(item: Item) -> bool:
    return isinstance(item, ToolUse) and item.call_status == "waiting"


def _beyond(stored: Sequence[Item], given: Sequence[Item]) -> Sequence[Item]:
    """An input that starts with all that is stored, such as an error's history, is the whole conversation."""
    stored_own, given_own = ([item for item in items if not item.parent_call_id] for items in (stored, given))
    if not stored_own or given_own[: len(stored_own)] != stored_own:
        return given
    stored_agents = {item.parent_call_id for item in stored}
    return given_own[len(stored_own) :] + [row for row in given if row.parent_call_id not in stored_agents]


def _input_digest(given: Sequence[Item]) -> str:
    return hashlib.sha256(msgspec.json.encode([(item.type, item.content) for item in given])).hexdigest()


def _paused_run(log: Log) -> str | None:
    """A decision goes to the durable run that asked for it, even from someone who does not know that run's id."""
    for run_id in list(log.runs)[-1:]:
        progress = log.runs[run_id].progress()[None]
        if progress.ending and progress.ending.reason == "approval" and progress.last_item == log.last_item():
            return run_id
    return None


def _earlier_attempt(
    log: Log, run_id: str | None, stored: Sequence[Item], given: Sequence[Item]
) -> dict[str | None, Progress] | None:
    run = log.runs.get(run_id) if run_id else None
    if run is None:
        return None
    progress = run.progress()
    own = progress[None]
    # Only a new message is another input. The run's own history may be passed back, as with any run.
    has_message = any(isinstance(item, InputItem) for item in _beyond(stored, given))
    if has_message and _input_digest(given) != run.input:
        raise RunIdError(f"The run {run_id!r} was started with another input. Use a new run_id.")
    if own.began_after is not None and own.ending is None and own.last_item != log.last_item():
        raise RunIdError(f"The run {run_id!r} did not finish, and the conversation has gone on without it.")
    return progress
