"""Appends to a conversation's log while its lock is held, and notices when the store has lost part of it."""

import msgspec

from spanwise.errors import ConversationBusyError
from spanwise.middleware.conversation_log import Line
from spanwise.stores import LockingStore, LockLostError, extend

_OVERTAKEN = "Another run has written to this conversation, so this one was stopped."


class LogWriter:
    """`text` is what the log should hold now."""

    def __init__(self, store: LockingStore, key: str, text: str) -> None:
        self._store, self._key = store, key
        self._parts = [text]
        self._size = len(text.encode())
        # False while a line may be missing from the store, or be torn there.
        self.is_stored = True

    def keep(self, line: Line) -> None:
        """Add a line without storing it. The next `append` stores it too."""
        encoded = msgspec.json.encode(line) + b"\n"
        self._parts.append(encoded.decode())
        self._size += len(encoded)
        self.is_stored = False

    async def append(self, line: Line) -> None:
        size_before, was_stored = self._size, self.is_stored
        self.keep(line)
        try:
            if not (was_stored and await extend(self._store, self._key, self._parts[-1], size_before)):
                await self._put_back()
        except LockLostError as error:
            raise ConversationBusyError(_OVERTAKEN) from error
        self.is_stored = True

    async def _put_back(self) -> None:
        """After a rollback, an eviction or a failed write, the store has only a beginning of the log."""
        whole, stored = "".join(self._parts), await self._store.read(self._key) or ""
        # A write that broke off may have cut a character in two.
        if not whole.startswith(stored.removesuffix("\ufffd")):
            raise ConversationBusyError(_OVERTAKEN)
        await self._store.write(self._key, whole)
