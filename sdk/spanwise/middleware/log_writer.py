"""Appends to a conversation's log while its lock is held, and notices when the store has lost part of it."""

import msgspec

from spanwise.errors import ConversationBusyError
from spanwise.middleware.conversation_log import Line
from spanwise.stores import LockingStore, LockLostError, extend

_OVERTAKEN = "Another run has written to this conversation, so this one was stopped."


class LogWriter:
    """`text` is what the log holds now."""

    def __init__(self, store: LockingStore, key: str, text: str) -> None:
        self._store, self._key = store, key
        self._parts = [text]
        self._size = len(text.encode())
        # Lines whose write failed. The store may have one of them, or part of one.
        self._in_doubt: list[str] = []

    @property
    def last_write_succeeded(self) -> bool:
        return not self._in_doubt

    async def append(self, line: Line) -> None:
        encoded = msgspec.json.encode(line) + b"\n"
        text, knows_size = encoded.decode(), self.last_write_succeeded
        self._in_doubt.append(text)
        try:
            if not (knows_size and await extend(self._store, self._key, text, self._size)):
                # The store may have only the start of what we sent, after a rollback, an eviction or a failed write.
                await self._replace("".join(self._parts) + text)
        except LockLostError as error:
            raise ConversationBusyError(_OVERTAKEN) from error
        self._parts.append(text)
        self._size += len(encoded)
        self._in_doubt.clear()

    async def undo(self) -> None:
        """Remove every line that this writer has sent."""
        original = self._parts[0]
        await self._replace(original)
        self._parts, self._size = [original], len(original.encode())
        self._in_doubt.clear()

    async def _replace(self, text: str) -> None:
        """Write the whole log. Whatever the store has that we did not send, another run wrote."""
        known = "".join(self._parts)
        # A write that broke off may have cut a character in two.
        stored = (await self._store.read(self._key) or "").removesuffix("\ufffd")
        if not any((known + sent).startswith(stored) for sent in ("", *self._in_doubt)):
            raise ConversationBusyError(_OVERTAKEN)
        await self._store.write(self._key, text)
