"""Text by key: in memory, on disk, or in Redis."""

from spanwise.stores.disk import DiskStore
from spanwise.stores.memory import MemoryStore
from spanwise.stores.protocol import LockingStore, LockLostError, Store, check_key, check_usable, extend, read_from
from spanwise.stores.redis import RedisStore

__all__ = [
    "DiskStore",
    "LockLostError",
    "LockingStore",
    "MemoryStore",
    "RedisStore",
    "Store",
    "check_key",
    "check_usable",
    "extend",
    "read_from",
]
