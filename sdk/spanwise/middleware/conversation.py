"""Keeps a history under its conversation_id, and with it all that a run needs to go on after a pause or a crash."""

import logging
import re
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

import msgspec

from spanwise.agent import Commit, Context, Middleware, Progress, RunResult, pending_calls
from spanwise.conversation_ids import digest
from spanwise.errors import ConversationBusyError
from spanwise.items import Item, ToolUse, encodable, trailing_inputs
from spanwise.middleware.conversation_log import VERSION, Line, Log, to_splice
from spanwise.middleware.following import Update, follow
from spanwise.middleware.log_writer import LogWriter
from spanwise.middleware.resuming import current_run, earlier_attempt, input_digest, new_part
from spanwise.stores import LockingStore, Store, check_key
from spanwise.tools.store_tools import delete_private_keys

logger = logging.getLogger("spanwise.middleware")


@dataclass
class _Open:
    """A conversation that a run holds."""

    id: str
    writer: LogWriter
    # What the log does not say yet, for the next line that this run writes.
    unsaved_owner: str | None
    unsaved_input: str | None
    refusals: int
    # If so, it may be in the index of waiting conversations from an earlier run.
    had_open_calls: bool
    # Whether this run has added it to that index.
    is_indexed: bool = False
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

    async def progress(self, conversation_id: str, run_id: str) -> Progress | None:
        """How far this durable run has come, with its `ending` if it has one. None if it has stored nothing."""
        log = await self._read(self.key(conversation_id))
        return log.runs[run_id].progress()[None] if log and run_id in log.runs else None

    def follow(self, conversation_id: str, interval: float = 0.2) -> AsyncIterator[Update]:
        """Watch a conversation from any process: `async for update in conversation.follow(id)`.

        The first update has all that is stored. Another comes every `interval` seconds, empty or not, until you stop.
        """
        return follow(self.store, self.key(conversation_id), interval)

    async def claim(self, conversation_id: str, owner: str) -> None:
        """Record whose conversation this is, and create it if it is new. Its runs then have this `ctx.owner`."""
        async with self.store.lock(key := self.key(conversation_id), self.wait):
            _, writer = await self._open(key)
            await writer.append(Line(VERSION, owner=encodable(owner)))

    async def owner(self, conversation_id: str) -> str | None:
        """Who has claimed this conversation. None if nobody has, or if there is no such conversation."""
        log = await self._read(self.key(conversation_id))
        return None if log is None else await self._owner_of(log)

    async def delete(self, conversation_id: str, *, tool_stores: Iterable[Store] = ()) -> None:
        """Remove a conversation, each key that begins with its `key` and a dot, and the files and tasks private to it.

        Waits for a run that is using it, which would otherwise write it again.

        Args:
            tool_stores: The stores of the agent's `file_tools` and `task_tools`, if they are not this one.
        """
        async with self.store.lock(key := self.key(conversation_id), self.wait):
            # Before the log, so that after a failure the conversation is still there to be deleted again.
            for store in {id(store): store for store in (self.store, *tool_stores)}.values():
                await delete_private_keys(store, conversation_id)
            await self.store.delete(key)
            for beside in await self.store.list_keys(f"{key}."):
                # Wait for anyone who is changing it, or they would write it again.
                async with self.store.lock(beside, self.wait):
                    await self.store.delete(beside)
            await self.store.delete(self._index_key(_name(conversation_id)))

    async def before_agent(self, ctx: Context) -> None:
        if ctx.conversation_id is None or ctx.is_handed_off:
            return
        key = self.key(ctx.conversation_id)
        lock = ctx.state[self, "lock"] = AsyncExitStack()
        try:
            await lock.enter_async_context(self.store.lock(key, self.wait))
        except TimeoutError:
            raise ConversationBusyError("Another run is using this conversation. Try again when it ends.") from None
        log, writer = await self._open(key)
        stored, given = log.items(), list(ctx.history)
        if (owner := await self._owner_of(log)) is not None:
            ctx.owner = owner
        has_open_calls = any(isinstance(item, ToolUse) and item.call_status != "done" for item in stored)
        if ctx.run_id is None and not given and (ctx.approvals or not has_open_calls):
            # With no message and no run_id, the caller means the durable run that is paused or unfinished, if any.
            ctx.run_id = current_run(log)
        new = new_part(stored, given)
        progress = earlier_attempt(log, ctx.run_id, trailing_inputs(new)) if ctx.run_id else None
        if progress is not None:
            # The earlier attempt stored the input, unless it failed before any answer and removed its message.
            new = trailing_inputs(new) if progress[None].began_after is None else ()
        counters = progress or {None: Progress()}
        counters[None].refusals = log.refusals
        ctx.restore(stored, counters, used_call_ids=log.waited)
        ctx.history.extend(new)
        ctx.state[self] = _Open(
            ctx.conversation_id,
            writer,
            unsaved_owner=owner if log.owner is None else None,
            unsaved_input=None if progress else input_digest(new),
            refusals=log.refusals,
            had_open_calls=has_open_calls,
        )

    async def on_commit(self, ctx: Context, commit: Commit) -> None:
        opened: _Open | None = ctx.state.get(self)
        if opened is None:
            return
        line = Line(VERSION, [to_splice(under, change) for under, change in commit.changes], opened.unsaved_owner)
        refusals = commit.progress[None].refusals
        line.refusals = None if refusals == opened.refusals else refusals
        if ctx.run_id is not None:
            line.run, line.input = ctx.run_id, opened.unsaved_input
            line.progress = {key or "": msgspec.Raw(msgspec.json.encode(one)) for key, one in commit.progress.items()}
        if line == Line(VERSION):
            return
        if not opened.is_indexed and any(_waits(item) for _, change in commit.changes for item in change.added):
            # Index it before writing the log. After a crash between the two, a stale entry only costs `pending` a
            # read, where a missing one would hide the call.
            await self.store.write(self._index_key(_name(opened.id)), opened.id)
            opened.is_indexed = True
        await opened.writer.append(line)
        opened.unsaved_owner = opened.unsaved_input = None
        opened.refusals, opened.has_written = refusals, True

    async def undo(self, ctx: Context) -> None:
        """Remove all that this run has stored, so the conversation is as the run found it.

        Call it from the `after_agent` of middleware that comes before this one, while the run still holds the lock.
        The record of any tool that ran goes too.
        """
        opened: _Open | None = ctx.state.get(self)
        if opened is None:
            return
        await opened.writer.undo()
        opened.has_written = False
        if opened.refusals:
            # Later runs go by this count to get past an item that the model keeps refusing.
            await opened.writer.append(Line(VERSION, refusals=opened.refusals))

    async def after_agent(self, ctx: Context, result: RunResult[Any]) -> None:
        lock: AsyncExitStack | None = ctx.state.get((self, "lock"))
        if lock is None:
            return
        async with lock:  # Leaving this block releases it.
            opened: _Open | None = ctx.state.get(self)
            if opened is None or not (opened.has_written and opened.writer.last_write_succeeded):
                return
            if opened.had_open_calls or opened.is_indexed:
                # The index entry is written even if it should be there, in case the store has rolled back.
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
            # Version 1 kept the owner beside the log. The next run copies it in.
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
    # Only a lower-case id is used as it is, since some file systems ignore case.
    return conversation_id if re.fullmatch(r"[a-z0-9_-]{1,100}", conversation_id) else digest(conversation_id)


def _waits(item: Item) -> bool:
    return isinstance(item, ToolUse) and item.call_status == "waiting"
