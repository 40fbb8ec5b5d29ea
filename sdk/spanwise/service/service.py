"""What any route can do: find a caller's conversation, and start, follow, stop or read its runs."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, replace

from spanwise.conversation_ids import new_secret_id
from spanwise.errors import ConversationBusyError
from spanwise.service import ids
from spanwise.service.access import Caller, Place, not_found
from spanwise.service.answering import Answering, Retelling
from spanwise.service.asks import Ask
from spanwise.service.feed import Feed
from spanwise.service.problems import Refusal, cancelled, invalid
from spanwise.service.run import Run
from spanwise.service.schemas import PendingCall, WaitingCall
from spanwise.service.settings import Settings
from spanwise.service.signals import POLL_SECONDS
from spanwise.service.stored import Stored, is_answered
from spanwise.service.updates import Update

# Each run asks the store whether it should stop. A busy replica spaces those reads out, to about this many in all.
_CANCEL_CHECKS_A_SECOND = 100
_LONGEST_BETWEEN_CANCEL_CHECKS = 5
_LONGEST_NAME = 255

# What `start` and `follow` return. A response stays inside it until the answer ends or the client disconnects.
Reading = AbstractAsyncContextManager[Feed]


@dataclass(frozen=True)
class View:
    """A conversation as its user may see it."""

    updates: list[Update]
    pending: list[PendingCall]
    running: bool
    # Whether a run was stopped in its last turn.
    is_unfinished: bool


def _overloaded(what: str) -> Refusal:
    return Refusal(503, "overloaded", f"Too many {what} are in progress.")


class Service:
    """`caller` is a FastAPI dependency that gives the request's `Caller`."""

    def __init__(self, settings: Settings, caller: Callable[..., object]) -> None:
        self.settings, self.caller = settings, caller
        self._conversations, self._signals = settings.conversations, settings.signals
        self._runs: dict[str, list[Run]] = {}
        self._run_count = self._follower_count = 0

    # Owners.

    def new_conversation(self, who: Caller) -> Place:
        if who.idempotency_key is None:
            return Place(new_secret_id(), who.id, is_new=True)
        _check_name(who, who.idempotency_key, "The Idempotency-Key")
        return Place(ids.key_conversation(who.id, who.idempotency_key), who.id, is_new=True)

    async def find(self, who: Caller, name: str, *, only_to_decide: bool = False) -> Place:
        """The caller's conversation with this id or thread id. With `only_to_decide`, an approver gets anyone's."""
        for conversation_id in (name, ids.thread_conversation(who.id, name)):
            owner = await self._conversations.owner(conversation_id)
            if owner is not None and (owner == who.id or (only_to_decide and who.approver_id is not None)):
                who.state["conversation_id"] = conversation_id
                return Place(conversation_id, owner)
        raise not_found()

    async def thread(self, who: Caller, thread_id: str) -> Place:
        """Like `find`, for a client that chooses the id of a new conversation itself."""
        try:
            return await self.find(who, thread_id)
        except Refusal:
            _check_name(who, thread_id, "The thread's id")
            return Place(ids.thread_conversation(who.id, thread_id), who.id, is_new=True)

    # Runs.

    async def only_what_waits(self, place: Place, ask: Ask) -> Ask:
        """Drop the decisions and results for which no call waits. A client's posted history repeats old ones."""
        if not (ask.approvals or ask.results):
            return ask
        calls = (await self._conversations.pending(place.id)).get(place.id, ())
        waits_for = {call.tool_use_id: call.waits_for for call in calls}
        approvals = {key: verdict for key, verdict in ask.approvals.items() if waits_for.get(key) == "approval"}
        results = {key: result for key, result in ask.results.items() if waits_for.get(key) == "result"}
        return replace(ask, approvals=approvals, results=results)

    @asynccontextmanager
    async def start(self, who: Caller, place: Place, ask: Ask) -> AsyncIterator[Feed]:
        """Start a run. The block's exit waits for it, so that the request's dependencies and span outlast it."""
        if place.is_new and not ask.message:
            raise not_found()
        run = Run(self.settings, who, place, ask, self._seconds_between_cancel_checks)
        if self._run_count >= self.settings.max_runs:
            raise _overloaded("runs")
        self._run_count += 1
        self._runs.setdefault(place.id, []).append(run)
        run.start(on_end=lambda: self._forget(run))
        try:
            yield run.feed
        finally:
            if self.settings.cancels_on_disconnect:
                run.stop(cancelled())
            await run.ended()

    def _forget(self, run: Run) -> None:
        self._run_count -= 1
        self._runs[run.conversation_id].remove(run)
        if not self._runs[run.conversation_id]:
            del self._runs[run.conversation_id]

    def _seconds_between_cancel_checks(self) -> float:
        return min(max(POLL_SECONDS, self._run_count / _CANCEL_CHECKS_A_SECOND), _LONGEST_BETWEEN_CANCEL_CHECKS)

    def _held_here(self, place: Place) -> Run | None:
        return next((run for run in self._runs.get(place.id, ()) if run.feed.opened), None)

    async def is_running(self, place: Place) -> bool:
        return not place.is_new and (self._held_here(place) is not None or await self._signals.is_running(place.id))

    @asynccontextmanager
    async def follow(self, who: Caller, place: Place) -> AsyncIterator[Feed]:
        """Read the conversation's last turn from its start to its end, whichever replica runs it."""
        if self._follower_count >= self.settings.max_runs:
            raise _overloaded("streams")
        answering: Answering | None = self._held_here(place)
        if answering is None:
            answering = Retelling(self.settings, place.id, who.state)
            answering.start()
        self._follower_count += 1
        try:
            yield answering.feed
        finally:
            self._follower_count -= 1
            if isinstance(answering, Retelling):
                answering.stop(cancelled())

    async def cancel(self, place: Place) -> None:
        """Returns once the conversation's run has stopped, on whichever replica."""
        here = list(self._runs.get(place.id, ()))
        if not (here or await self.is_running(place)):
            return
        try:
            token = await self._signals.ask_to_stop(place.id)
        finally:
            for run in here:
                run.stop(cancelled())
        await self._signals.wait_until_stopped(place.id, token)

    async def close(self) -> None:
        """Stop the runs that the server has given up waiting for."""
        runs = [run for of_one_conversation in self._runs.values() for run in of_one_conversation]
        for run in runs:
            run.stop(cancelled())
        await asyncio.gather(*(run.ended() for run in runs))

    # Conversations.

    async def view(self, place: Place) -> View:
        display = self.settings.display
        # In this order: if nothing is running, what we then read has all that the last run wrote.
        running = await self.is_running(place)
        stored = await Stored.read(self._conversations, place.id)
        pending = display.pending(stored.rows)
        has_answer = is_answered(stored.items) and not stored.has_unchecked_answer()
        is_unfinished = not (running or pending or has_answer)
        return View(stored.as_updates(display, running=running), pending, running, is_unfinished)

    async def delete(self, place: Place) -> None:
        await self.cancel(place)
        # Only an anonymous caller's files and tasks belong to one conversation.
        specs = [] if place.owner else self.settings.agent.reachable_specs()
        stores = [tool.private_store for spec in specs for tool in spec.tools if tool.private_store is not None]
        try:
            await self._conversations.delete(place.id, tool_stores=stores)
        except TimeoutError:
            raise ConversationBusyError("Another run has begun.") from None

    async def waiting_for_approval(self, who: Caller) -> list[WaitingCall]:
        if who.approver_id is None:
            raise Refusal(403, "not_an_approver", "Only an approver may list the calls that wait.")
        found = []
        for conversation_id in await self._conversations.pending():
            owner = await self._conversations.owner(conversation_id)
            # A conversation with no owner is the application's own, and cannot be decided through the service.
            rows = None if owner is None else await self._conversations.load(conversation_id)
            found += [
                WaitingCall(
                    id=call.id, name=call.name, input=call.input, conversation_id=conversation_id, owner=owner or None
                )
                for call in self.settings.display.pending(rows or (), for_approver=True)
                if call.waits_for == "approval"
            ]
        return found


def _check_name(who: Caller, name: str, what: str) -> None:
    if not 0 < len(name) <= _LONGEST_NAME:
        raise invalid(f"{what} must have 1 to {_LONGEST_NAME} characters.")
    if not who.id and not ids.looks_random(name):
        raise Refusal(
            400,
            "guessable_id",
            f"{what} is all that protects an anonymous conversation, so it must be random, such as a UUID. "
            "To use any id, give the service an owner.",
        )
