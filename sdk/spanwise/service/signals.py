"""What replicas tell each other through the store: that a conversation has a run, and that it should stop.

A run holds its conversation's lock, and a replica that dies loses its locks, so the lock is the only sign of running.
"""

import asyncio
import secrets
import time
from contextlib import AsyncExitStack

from spanwise.errors import ConversationBusyError
from spanwise.middleware import Conversation

POLL_SECONDS = 0.2
# Another replica that only checks the lock holds it for less than this.
_CHECK_PATIENCE = 0.05
_STOP_PATIENCE = 15


class Signals:
    def __init__(self, conversations: Conversation) -> None:
        self._conversations, self._store = conversations, conversations.store
        # By conversation id: the check of its lock that is under way.
        self._checks: dict[str, asyncio.Task[bool]] = {}

    async def is_running(self, conversation_id: str) -> bool:
        """A check takes the lock, so callers share one. Otherwise they would take each other for a run."""
        if conversation_id not in self._checks:
            self._checks[conversation_id] = asyncio.create_task(self._is_locked(conversation_id))
        return await asyncio.shield(self._checks[conversation_id])

    async def _is_locked(self, conversation_id: str) -> bool:
        async with AsyncExitStack() as held:
            try:
                lock = self._store.lock(self._conversations.key(conversation_id), _CHECK_PATIENCE)
                await held.enter_async_context(lock)
            except TimeoutError:
                return True
            finally:
                # Before the lock is released: a run may begin then, and later callers must see it.
                del self._checks[conversation_id]
        return False

    async def cancel_request(self, conversation_id: str) -> str | None:
        """The token of the stored request to stop, if there is one."""
        return await self._store.read(self._cancel_key(conversation_id))

    async def withdraw(self, conversation_id: str, token: str) -> None:
        if await self.cancel_request(conversation_id) == token:
            await self._store.delete(self._cancel_key(conversation_id))

    async def ask_to_stop(self, conversation_id: str) -> str:
        token = secrets.token_hex(8)
        await self._store.write(self._cancel_key(conversation_id), token)
        return token

    async def wait_until_stopped(self, conversation_id: str, token: str) -> None:
        deadline = time.monotonic() + _STOP_PATIENCE
        try:
            while await self.is_running(conversation_id):
                if await self.cancel_request(conversation_id) is None:
                    # A later run has the lock now, and has withdrawn the request.
                    return
                if time.monotonic() > deadline:
                    raise ConversationBusyError("The run has not stopped.")
                await asyncio.sleep(POLL_SECONDS / 2)
            # Keep the request a little longer, so that followers and waiting retries see why the run ended.
            await asyncio.sleep(3 * POLL_SECONDS)
        finally:
            await self.withdraw(conversation_id, token)

    def _cancel_key(self, conversation_id: str) -> str:
        return f"{self._conversations.key(conversation_id)}.cancel"
