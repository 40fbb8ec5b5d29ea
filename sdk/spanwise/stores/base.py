"""The async interface of our stores, over blocking operations, which suit any thread and any event loop."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from spanwise.stores.protocol import check_key
from spanwise.threads import run_in_thread, uninterrupted

_Result = TypeVar("_Result")
Release = Callable[[], None]


class BlockingStore(ABC):
    def __init__(self) -> None:
        # For each key that this process has locked or is locking, a marker of the caller whose turn it is.
        self._held: dict[str, object] = {}

    async def _run(self, operation: Callable[..., _Result], *arguments: Any) -> _Result:
        return await uninterrupted(run_in_thread(lambda: operation(*arguments)))

    async def read(self, key: str) -> str | None:
        """The key's text, or None if there is no such key."""
        data = await self._run(self._read, check_key(key), 0)
        # A crash can cut an append in the middle of a character.
        return None if data is None else data.decode(errors="replace")

    async def read_from(self, key: str, offset: int) -> bytes:
        """The key's UTF-8 from this byte on, which is empty if there is no more."""
        return await self._run(self._read, check_key(key), offset) or b""

    async def write(self, key: str, content: str) -> None:
        """Create or replace the key. A reader never sees half of the change."""
        await self._run(self._write, check_key(key), content.encode())

    async def append(self, key: str, content: str) -> None:
        """Add to the end of the key, creating it if need be. Appends never interleave."""
        await self._run(self._append, check_key(key), content.encode(), None)

    async def extend(self, key: str, content: str, size: int) -> bool:
        """Append only if the key holds exactly `size` bytes of UTF-8, and say whether it did. A missing key has 0."""
        return await self._run(self._append, check_key(key), content.encode(), size)

    async def delete(self, key: str) -> None:
        """Remove the key, if it exists."""
        await self._run(self._delete, check_key(key))

    async def list_keys(self, prefix: str = "") -> list[str]:
        """The keys that start with `prefix`, sorted."""
        return sorted(key for key in await self._run(self._keys, prefix) if key.startswith(prefix))

    @asynccontextmanager
    async def lock(self, key: str, timeout: float = 30) -> AsyncIterator[None]:
        """Hold the key against other tasks and processes. Raises TimeoutError after waiting `timeout` seconds."""
        check_key(key)
        deadline, pause = time.monotonic() + timeout, 0.001
        marker = object()
        release: Release | None = None

        def try_lease() -> None:
            # Not returned, because a cancel that arrives meanwhile would lose the result and leave the key locked.
            nonlocal release
            release = self._try_lease(key)

        try:
            while True:
                if self._held.setdefault(key, marker) is marker:
                    await self._run(try_lease)
                if release is not None:
                    break
                if time.monotonic() >= deadline:
                    raise TimeoutError(f"{key!r} stayed locked for {timeout:g} s.")
                pause = min(pause * 1.5, 0.05)
                await asyncio.sleep(pause)
            yield
        finally:
            try:
                if release is not None:
                    await self._run(release)
            finally:
                if self._held.get(key) is marker:
                    del self._held[key]

    @abstractmethod
    def _read(self, key: str, offset: int) -> bytes | None: ...

    @abstractmethod
    def _write(self, key: str, data: bytes) -> None: ...

    @abstractmethod
    def _append(self, key: str, data: bytes, size: int | None) -> bool:
        """With a `size`, append only if that is the key's size now."""

    @abstractmethod
    def _delete(self, key: str) -> None: ...

    @abstractmethod
    def _keys(self, prefix: str) -> list[str]: ...

    @abstractmethod
    def _try_lease(self, key: str) -> Release | None:
        """Lock the key against other processes, or return None if one of them has."""
