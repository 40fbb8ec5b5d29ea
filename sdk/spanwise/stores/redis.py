"""A store in Redis, which replicas can share."""

import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from spanwise.errors import import_extra
from spanwise.stores.base import BlockingStore, Release
from spanwise.stores.leases import Lease, Leases
from spanwise.stores.protocol import LockLostError

_Result = TypeVar("_Result")

_CONNECTIONS = 32
_SOCKET_TIMEOUT = 10
# Seconds to wait for Redis to come back. Giving up on a write loses work; giving up on the rest does not.
_WRITE_PATIENCE = 60
_READ_PATIENCE = 3

# A lock's record outlives its lease, so a holder that stalled keeps the lock unless somebody else has asked for it.
# After such a takeover the record stays for a day, to turn the old holder away when it wakes.
_LOCKS = """
local lock, holder, taken_at, lease = KEYS[1], ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
local clock = redis.call('TIME')
local now = clock[1] * 1000000 + clock[2]
local record = redis.call('GET', lock)
local owner, since, expires, taken_over = string.match(record or '', '^(%S+) (%d+) (%d+) (%d)$')

local function save(until_time)
  local text = string.format('%s %.0f %.0f %s', holder, taken_at, until_time, taken_over or '0')
  redis.call('SET', lock, text, 'EX', 86400)
end

local function hold()
  if record and owner ~= holder and (not owner or tonumber(since) >= taken_at) then return false end
  save(now + lease)
  return true
end
"""
_ACQUIRE = """
if record and owner ~= holder then
  if not owner or tonumber(expires) > now then return false end
  taken_over = '1'
end
taken_at = math.max(now, (tonumber(since) or 0) + 1)
save(now + lease)
return taken_at
"""
_RENEW = "return hold()"
_RELEASE = """
if owner ~= holder then return end
if taken_over == '1' then save(0) else redis.call('DEL', lock) end
"""
# A change whose answer was lost is sent again, so each kind must be safe to repeat.
_CHANGE = """
local value, receipt, kind, data, size = KEYS[2], KEYS[3], ARGV[4], ARGV[5], tonumber(ARGV[6])
if holder ~= '' and not hold() then return -1 end
if kind == 'write' then
  redis.call('SET', value, data)
elseif kind == 'delete' then
  redis.call('DEL', value)
elseif not size then
  if redis.call('SET', receipt, '', 'NX', 'EX', 120) then redis.call('APPEND', value, data) end
elseif redis.call('STRLEN', value) == size then
  redis.call('APPEND', value, data)
elseif data == '' or redis.call('GETRANGE', value, size, -1) ~= data then
  return 0
end
return 1
"""


class RedisStore(BlockingStore):
    """A store in the Redis server at `url`, such as `redis://localhost:6379`. Needs the `redis` extra.

    Args:
        prefix: Goes before the name of each Redis key.
        lease: Seconds after which another process may take the lock of one that has died or frozen.
    """

    def __init__(self, url: str, *, prefix: str = "spanwise:", lease: float = 10) -> None:
        if not lease > 0:
            raise ValueError("lease must be above 0.")
        super().__init__()
        self._redis = import_extra("redis", "redis")
        pool = self._redis.BlockingConnectionPool.from_url(
            url,
            max_connections=_CONNECTIONS,
            timeout=_SOCKET_TIMEOUT,
            socket_timeout=_SOCKET_TIMEOUT,
            socket_connect_timeout=_SOCKET_TIMEOUT,
            retry=None,
        )
        self._client = self._redis.Redis.from_pool(pool)
        self._scripts = {
            body: self._client.register_script(_LOCKS + body) for body in (_ACQUIRE, _RENEW, _RELEASE, _CHANGE)
        }
        self._prefix, self._lease_microseconds = prefix, round(lease * 1e6)
        self._leases = Leases(self._renew, lease / 3)

    def _name(self, key: str) -> str:
        return f"{self._prefix}value:{key}"

    def _patiently(self, patience: float, request: Callable[[], _Result]) -> _Result:
        """Wait out a stall, a restart or a failover. There is always a second try, on a fresh connection."""
        deadline, tries = time.monotonic() + patience, 0
        while True:
            tries += 1
            try:
                return request()
            except (self._redis.ConnectionError, self._redis.TimeoutError, self._redis.ReadOnlyError) as error:
                if isinstance(error, self._redis.AuthenticationError) or (tries > 1 and time.monotonic() > deadline):
                    raise
                if isinstance(error, self._redis.ReadOnlyError):
                    # The address may lead to the new primary by now.
                    self._client.connection_pool.disconnect(inuse_connections=False)
            time.sleep(min(0.05 * tries, 1))

    def _script(self, body: str, lease: Lease, keys: list[str], arguments: list[Any], client: Any = None) -> Any:
        lock = f"{self._prefix}lock:{lease.key}"
        lock_arguments = [lease.holder, lease.taken_at, self._lease_microseconds]
        return self._scripts[body]([lock, *keys], [*lock_arguments, *arguments], client)

    def _change(self, kind: str, key: str, data: bytes = b"", size: int | None = None) -> bool:
        lease = self._leases.get(key) or Lease(key, holder="", taken_at=0)
        keys = [self._name(key), f"{self._prefix}sent:{os.urandom(12).hex()}"]
        arguments = [kind, data, "" if size is None else size]
        outcome = self._patiently(_WRITE_PATIENCE, lambda: self._script(_CHANGE, lease, keys, arguments))
        if outcome < 0:
            raise LockLostError
        return bool(outcome)

    def _read(self, key: str, offset: int) -> bytes | None:
        patience = _WRITE_PATIENCE if self._leases.get(key) else _READ_PATIENCE
        name = self._name(key)
        request = partial(self._client.getrange, name, offset, -1) if offset else partial(self._client.get, name)
        data: bytes | None = self._patiently(patience, request)
        return data

    def _write(self, key: str, data: bytes) -> None:
        self._change("write", key, data)

    def _append(self, key: str, data: bytes, size: int | None) -> bool:
        return self._change("append", key, data, size)

    def _delete(self, key: str) -> None:
        self._change("delete", key)

    def _keys(self, prefix: str) -> list[str]:
        pattern = re.sub(r"([*?\[\]\\])", r"\\\1", self._name(prefix)) + "*"
        names = self._patiently(_READ_PATIENCE, lambda: set(self._client.scan_iter(pattern, 1000)))
        return [name.decode().removeprefix(self._name("")) for name in names]

    def _try_lease(self, key: str) -> Release | None:
        wanted = Lease(key, holder=os.urandom(12).hex(), taken_at=0)
        taken_at = self._patiently(_READ_PATIENCE, lambda: self._script(_ACQUIRE, wanted, [], []))
        if taken_at is None:
            return None
        lease = Lease(key, wanted.holder, taken_at)
        self._leases.add(lease)
        return lambda: self._release(lease)

    def _release(self, lease: Lease) -> None:
        self._leases.remove(lease)
        # If this fails, the lease runs out by itself.
        with suppress(self._redis.RedisError):
            self._patiently(0, lambda: self._script(_RELEASE, lease, [], []))

    def _renew(self, leases: list[Lease]) -> None:
        with self._client.pipeline(transaction=False) as pipeline:
            for lease in leases:
                self._script(_RENEW, lease, [], [], pipeline)
            pipeline.execute()
            # Renewing puts back a record that is missing, as after a restart. Undo that for locks released meanwhile.
            for lease in leases:
                if self._leases.get(lease.key) is not lease:
                    self._script(_RELEASE, lease, [], [], pipeline)
            pipeline.execute()
