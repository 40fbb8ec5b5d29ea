"""One request's run: its idempotency key, its time limit, and its watch for a cancel from another replica."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AsyncExitStack

from spanwise.errors import ConversationBusyError
from spanwise.service import ids
from spanwise.service.access import Caller, Decisions, Place
from spanwise.service.answering import Answering
from spanwise.service.asks import Ask
from spanwise.service.attachments import to_input, to_result
from spanwise.service.client_tools import with_client_tools
from spanwise.service.gate import Gate
from spanwise.service.problems import Refusal, cancelled, log
from spanwise.service.reporter import Reporter
from spanwise.service.retelling import retell
from spanwise.service.rewinding import Rewind
from spanwise.service.schemas import ChatResponse
from spanwise.service.settings import Settings
from spanwise.service.stored import Stored
from spanwise.service.updates import Queued, finished_calls, sources
from spanwise.tracing.run_spans import hiding_attributes


class Run(Answering):
    """`poll_seconds` gives the time between two checks of the store for a request to stop."""

    def __init__(
        self, settings: Settings, who: Caller, place: Place, ask: Ask, poll_seconds: Callable[[], float]
    ) -> None:
        super().__init__(settings, place.id, who.state)
        self._who, self._place, self._ask, self._poll_seconds = who, place, ask, poll_seconds
        results = {call_id: to_result(result) for call_id, result in ask.results.items()}
        self._decisions = settings.access.decisions(who, ask.approvals, results)
        self._agent = settings.agent
        if ask.tools and settings.takes_client_tools:
            self._agent = with_client_tools(self._agent, ask.tools, settings.display)
        # The digest of the idempotency key, if the request has one.
        self._key: str | None = None
        if who.idempotency_key:
            key_scope = (who.id, who.approver_id, ask.posted.digest if ask.posted else None)
            self._key = ids.digest_of(key_scope, who.idempotency_key)
        self._run_id = ids.run_id(self._key, ask.digest() if self._key else "")
        # A request to stop that was made before this request, and so is meant for another run.
        self._earlier_cancel: str | None = None

    async def _answer(self) -> ChatResponse:
        # With a key, the conversation that this request begins may exist from an earlier attempt.
        if self._key or not self._place.is_new:
            self._earlier_cancel = await self._settings.signals.cancel_request(self.conversation_id)
        async with AsyncExitStack() as held:
            held.push_async_callback(self._withdraw_earlier_cancel)
            held.callback(asyncio.create_task(self._watch_for_cancel()).cancel)
            if self._key is None:
                return await self._first_attempt()
            await self._hold_key(held)
            return await self._keyed_attempt(self._key)

    async def _watch_for_cancel(self) -> None:
        while True:
            await asyncio.sleep(self._poll_seconds())
            try:
                if await self._is_asked_to_stop():
                    self.stop(cancelled())
                    return
                await self._withdraw_earlier_cancel()
            except Exception as error:
                log(logging.WARNING, "cancel_check_failed", error, request_id=self._state["request_id"])

    async def _withdraw_earlier_cancel(self) -> None:
        """Once this run holds the lock, the run that an earlier cancel was meant for has ended. So remove it."""
        if self._earlier_cancel and self.feed.opened:
            await self._settings.signals.withdraw(self.conversation_id, self._earlier_cancel)
            self._earlier_cancel = None

    async def _is_asked_to_stop(self) -> bool:
        return await self._settings.signals.cancel_request(self.conversation_id) not in (None, self._earlier_cancel)

    async def _hold_key(self, held: AsyncExitStack) -> None:
        """Requests with one idempotency key take turns, on any replica."""
        conversations = self._settings.conversations
        name = f"{conversations.key(self.conversation_id)}.{self._key}"
        try:
            await held.enter_async_context(conversations.store.lock(name, 0))
            return
        except TimeoutError:
            self.feed.add([Queued()])
        try:
            await held.enter_async_context(conversations.store.lock(name, self._settings.timeout + conversations.wait))
        except TimeoutError:
            raise ConversationBusyError("An earlier copy of the request is still running.") from None
        if await self._is_asked_to_stop():
            raise cancelled()

    async def _keyed_attempt(self, key: str) -> ChatResponse:
        stored = await Stored.read(self._settings.conversations, self.conversation_id)
        if any(ids.is_run_of_key(run_id, key) and run_id != self._run_id for run_id in stored.runs):
            raise Refusal(422, "idempotency_key_reused", "This Idempotency-Key came with another request before.")
        progress = stored.runs.get(self._run_id)
        if progress is None or progress.began_after is None:
            return await self._first_attempt()
        if progress.ending or stored.run_id_at(stored.items) != self._run_id:
            # It has ended, or a later request has taken its turn further.
            return await retell(self._settings, self.conversation_id, self.feed, progress.began_after, self._decisions)
        waiting = {call.id for call in self._settings.display.pending(stored.rows)}
        still_to_do = {call_id: decision for call_id, decision in self._decisions.items() if call_id in waiting}
        return await self._run(self._run_id, still_to_do)

    async def _first_attempt(self) -> ChatResponse:
        if not self._ask.message:
            stored = await Stored.read(self._settings.conversations, self.conversation_id)
            latest_id = stored.run_id_at(stored.items)
            was_started_elsewhere = latest_id is not None and not ids.is_run_of_a_request(latest_id)
            if was_started_elsewhere or stored.has_unchecked_answer():
                # The latest run must finish under its own id. `Conversation` goes on with it if it is given none.
                return await self._run(None, self._decisions)
        return await self._run(self._run_id, self._decisions)

    async def _run(self, run_id: str | None, decisions: Decisions) -> ChatResponse:
        settings, place = self._settings, self._place
        message = await to_input(self._ask.message)
        deps = await settings.access.deps_in(place.owner, self._who)
        if place.is_new:
            try:
                await settings.conversations.claim(place.id, place.owner)
            except TimeoutError:
                raise ConversationBusyError("Another request has just begun this conversation.") from None
        self._state["conversation_id"] = place.id
        rewind = Rewind(settings.conversations, self._ask.posted) if self._ask.posted else None
        gate = Gate(place.owner, self._ask, message, settings.access.callers_decide, self._run_id, rewind)
        reporter = Reporter(settings.display, self.feed, self._decisions)
        agent = self._agent.with_middleware(rewind) if rewind else self._agent
        stream = agent.with_middleware(gate, reporter, after=settings.conversations).stream(
            message,
            deps=deps,
            conversation_id=place.id,
            run_id=run_id,
            approvals=decisions,
            budget=settings.budget,
            attributes=hiding_attributes(place.id),
        )
        too_long = Refusal(504, "timeout", f"The run took more than {settings.timeout:g} s.")
        timer = asyncio.get_running_loop().call_later(settings.timeout, self.stop, too_long)
        result = None
        try:
            async with stream:
                async for event in stream:
                    reporter.hear(event)
            result = stream.result
        finally:
            timer.cancel()
            self._pending = reporter.finish(succeeded=result is not None)
        return ChatResponse(
            answer=result.output_text,
            agent=result.agent,
            sources=sources(self.feed.updates),
            conversation_id=place.id,
            finish_reason=result.finish_reason,
            iterations=result.turns,
            tool_calls=finished_calls(self.feed.updates),
            pending=self._pending,
            usage=result.usage,
            trace_id=result.trace_id,
        )
