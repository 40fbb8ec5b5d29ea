"""What replicas tell each other through the store: that a conversation has a run, and that it should stop.

A run holds its conversation's lock, and a replica that dies loses its locks, so the lock is the only sign of running.
"""

import asyncio
import secrets
import time

from spanwise.errors import ConversationBusyError
from spanwise.middleware import Conversation

POLL_SECONDS = 0.2
# Someone else who only looks holds the lock for less than this.
_GLANCE_SECONDS = 0.05
_STOP_PATIENCE = 15


class Signals:
    def __init__(self, conversations: Conversation) -> None:
        self._conversations, self._store = conversations, conversations.store

    async def is_running(self, conversation_id: str, patience: float = _GLANCE_SECONDS) -> bool:
        try:
            async with self._store.lock(self._conversations.key(conversation_id), patience):
                return False
        except TimeoutError:
            return True

    async def cancel_request(self, conversation_id: str) -> str | None:
        """A token that names the standing request to stop, if there is one."""
        return await self._store.read(self._cancel_key(conversation_id))

    async def withdraw(self, conversation_id: str, token: str) -> None:
        if await self.cancel_request(conversation_id) == token:
            await self._store.delete(self._cancel_key(conversation_id))

    async def ask_to_stop(self, conversation_id: str) -> str:
        await self._store.write(self._cancel_key(conversation_id), token := secrets.token_hex(8))
        return token

    async def wait_until_stopped(self, conversation_id: str, token: str) -> None:
        deadline = time.monotonic() + _STOP_PATIENCE
        try:
            # A run that began after the request withdraws it.
            while await self.is_running(conversation_id, POLL_SECONDS):
                if await self.cancel_request(conversation_id) is None:
                    return
                if time.monotonic() > deadline:
                    raise ConversationBusyError("The run has not stopped.")
            # Long enough for followers, and for a retry that waits, to learn why the run ended.
            await asyncio.sleep(3 * POLL_SECONDS)
        finally:
            await self.withdraw(conversation_id, token)

    def _cancel_key(self, conversation_id: str) -> str:
        return f"{self._conversations.key(conversation_id)}.cancel"
