"""What every store does, whether it is ours or a user's."""

import os
import re
from contextlib import AbstractAsyncContextManager
from typing import Protocol, runtime_checkable

# DiskStore keeps its locks and temporary files here, so no key may use the name.
RESERVED_FOLDER = ".spanwise"


@runtime_checkable
class Store(Protocol):
    """Text by key. A key is a relative path, such as `notes/today.md`. Any object with these methods will do."""

    async def read(self, key: str) -> str | None:
        """The key's text, or None if there is no such key."""

    async def write(self, key: str, content: str) -> None:
        """Create or replace the key. A reader never sees half of the change."""

    async def append(self, key: str, content: str) -> None:
        """Add to the end of the key, creating it if need be."""

    async def list_keys(self, prefix: str = "") -> list[str]:
        """The keys that start with `prefix`, sorted."""


@runtime_checkable
class LockingStore(Store, Protocol):
    """A store that can hold conversations and tasks. It may also have `extend` and `read_from`, which save reads."""

    async def delete(self, key: str) -> None:
        """Remove the key, if it exists."""

    def lock(self, key: str, timeout: float = 30) -> AbstractAsyncContextManager[None]:
        """A lease that a dead process loses. Raises TimeoutError if it is not free within `timeout` seconds."""


class LockLostError(Exception):
    """This process stalled for longer than its lease, and another took the lock. The write was refused."""

    def __init__(self, message: str = "Another process has taken this lock over, so the write was refused.") -> None:
        super().__init__(message)


class StoreUnavailableError(ConnectionError):
    """The store is down, full or refusing requests, and may work later. Raise it from a store of your own too."""


async def extend(store: LockingStore, key: str, content: str, size: int) -> bool:
    """Append only if the key holds exactly `size` bytes of UTF-8, and say whether it did. Hold the key's lock."""
    if _may_use_quick_method(store, "extend", "append"):
        return bool(await store.extend(key, content, size))  # type: ignore[attr-defined]
    if len((await store.read(key) or "").encode()) != size:
        return False
    await store.append(key, content)
    return True


async def read_from(store: Store, key: str, offset: int) -> bytes:
    """The key's UTF-8 from this byte on, which is empty if there is no more."""
    if _may_use_quick_method(store, "read_from", "read"):
        return bytes(await store.read_from(key, offset))  # type: ignore[attr-defined]
    return (await store.read(key) or "").encode()[offset:]


def _may_use_quick_method(store: Store, quick: str, plain: str) -> bool:
    """A subclass that overrides the plain method, to encrypt for example, must not be bypassed by the quick one."""
    for layer in (store, *type(store).__mro__):
        if defined := {plain, quick} & getattr(layer, "__dict__", {}).keys():
            return quick in defined
    return False


async def check_usable(store: LockingStore) -> None:
    """Lock, write and delete a scratch key. Raises ConnectionError, with the cause, if the store cannot."""
    key = f"start-up-check-{os.urandom(8).hex()}"
    try:
        async with store.lock(key):
            await store.write(key, "")
            await store.delete(key)
    except Exception as error:
        cause = (error.__cause__ or error) if isinstance(error, StoreUnavailableError) else error
        raise ConnectionError(f"The store cannot be written. {type(cause).__name__}: {cause}") from error


def check_key(key: str) -> str:
    """Return the key, or raise ValueError if it could lead outside a store."""
    parts = key.split("/")
    if re.search(r"[\\\x00-\x1f]", key) or any(part.lower() in ("", ".", "..", RESERVED_FOLDER) for part in parts):
        raise ValueError(f"{key!r} is not a valid key. Use a relative path such as notes/today.md, without '..'.")
    if len(key) > 1000 or any(len(part.encode()) > 255 for part in parts):
        raise ValueError("The key is too long. The limit is 1,000 characters, and 255 bytes between slashes.")
    return key
