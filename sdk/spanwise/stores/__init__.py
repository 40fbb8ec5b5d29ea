"""Text by key: in memory, on disk, in Redis or in Postgres."""

from spanwise.stores.disk import DiskStore
from spanwise.stores.memory import MemoryStore
from spanwise.stores.postgres import PostgresStore
from spanwise.stores.protocol import (
    LockingStore,
    LockLostError,
    Store,
    StoreUnavailableError,
    check_key,
    check_usable,
    extend,
    read_from,
)
from spanwise.stores.redis import RedisStore

__all__ = [
    "DiskStore",
    "LockLostError",
    "LockingStore",
    "MemoryStore",
    "PostgresStore",
    "RedisStore",
    "Store",
    "StoreUnavailableError",
    "check_key",
    "check_usable",
    "extend",
    "read_from",
]
