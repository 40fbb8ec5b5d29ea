"""A store that lives and dies with the process."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

from spanwise.stores.base import BlockingStore, Release

_Result = TypeVar("_Result")


class MemoryStore(BlockingStore):
    """A store for tests and scripts, as in `Conversation(MemoryStore())`.

    Past `max_bytes`, if given, it forgets the keys that were written longest ago, except locked ones.
    """

    def __init__(self, max_bytes: int | None = None) -> None:
        if max_bytes is not None and not max_bytes >= 0:
            raise ValueError("max_bytes must be at least 0, or None.")
        super().__init__()
        self._values: OrderedDict[str, bytearray] = OrderedDict()
        self._max_bytes, self._size = max_bytes, 0
        self._mutex = threading.Lock()

    async def _run(self, operation: Callable[..., _Result], *arguments: Any) -> _Result:
        with self._mutex:
            return operation(*arguments)

    def _read(self, key: str, offset: int) -> bytes | None:
        return bytes(self._values[key][offset:]) if key in self._values else None

    def _write(self, key: str, data: bytes) -> None:
        self._delete(key)
        self._append(key, data, None)

    def _append(self, key: str, data: bytes, size: int | None) -> bool:
        if size not in (None, len(self._values.get(key, b""))):
            return False
        self._values.setdefault(key, bytearray()).extend(data)
        self._values.move_to_end(key)
        self._size += len(data)
        while self._max_bytes is not None and self._size > self._max_bytes:
            oldest = next((old for old in self._values if old not in self._held and old != key), None)
            if oldest is None:
                break
            self._delete(oldest)
        return True

    def _delete(self, key: str) -> None:
        self._size -= len(self._values.pop(key, b""))

    def _keys(self, prefix: str) -> list[str]:
        return list(self._values)

    def _try_lease(self, key: str) -> Release:
        return lambda: None
