"""A store in Redis, which replicas can share."""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from spanwise.errors import import_extra
from spanwise.stores.leases import Lease
from spanwise.stores.networked import Edit, NetworkedStore

_CONNECTIONS = 32
_SOCKET_TIMEOUT = 10

# Lua that goes before each script. A lock's record is "HOLDER TAKEN_AT EXPIRES TAKEN_OVER", with times in microseconds.
# `hold` renews the caller's lease, or returns false if a later holder has it.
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
# Returns 1 if the edit is done, 0 if the key has another size, and -1 if the lease is lost. An append that is
# sent again is known by its receipt or, if it states a size, by its data being there already.
_CHANGE = """
local value, receipt, kind, data, size = KEYS[2], KEYS[3], ARGV[4], ARGV[5], tonumber(ARGV[6])
if holder ~= '' and not hold() then return -1 end
if kind == 'write' then
  redis.call('SET', value, data)
elseif kind == 'delete' then
  redis.call('DEL', value)
elseif not size then
  if redis.call('EXISTS', receipt) == 0 then
    -- In this order, so that an append which Redis refuses leaves no receipt.
    redis.call('APPEND', value, data)
    redis.call('SET', receipt, '', 'EX', 120)
  end
elseif redis.call('STRLEN', value) == size then
  redis.call('APPEND', value, data)
elseif data == '' or redis.call('GETRANGE', value, size, -1) ~= data then
  return 0
end
return 1
"""


class RedisStore(NetworkedStore):
    """A store in the Redis server at `url`, such as `redis://localhost:6379`. Needs the `redis` extra.

    Args:
        prefix: Goes before the name of each Redis key.
        lease: Seconds after which another process may take the lock of one that has died or frozen.
    """

    def __init__(self, url: str, *, prefix: str = "spanwise:", lease: float = 10) -> None:
        super().__init__(lease)
        self._redis = import_extra("redis", "redis")
        _check_url(url)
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
        self._prefix = prefix

    def _name(self, key: str) -> str:
        return f"{self._prefix}value:{key}"

    def _recover_from(self, error: Exception) -> bool:
        errors = self._redis.exceptions
        if isinstance(error, errors.AuthenticationError | errors.NoPermissionError):
            # The client's own error leaves the reason out of its repr, which is what a failed run quotes.
            raise PermissionError(f"Redis denies access: {error}") from error
        if isinstance(error, errors.ReadOnlyError | errors.MasterDownError):
            # The address may lead to the new primary by now.
            self._client.connection_pool.disconnect(inuse_connections=False)
        # Our commands are always the same, so any other refusal comes from the server's state: busy, full, loading,
        # short of replicas. That can pass.
        return isinstance(error, errors.ConnectionError | errors.TimeoutError | errors.ResponseError)

    def _script(self, body: str, lease: Lease, keys: list[str], arguments: list[Any], client: Any = None) -> Any:
        lock = f"{self._prefix}lock:{lease.key}"
        lock_arguments = [lease.holder, lease.taken_at, self._lease_microseconds]
        return self._scripts[body]([lock, *keys], [*lock_arguments, *arguments], client)

    def _script_for_each(self, body: str, leases: list[Lease]) -> None:
        if len(leases) == 1:
            # A pipeline would first ask the server whether it has the script.
            self._script(body, leases[0], [], [])
            return
        with self._client.pipeline(transaction=False) as pipeline:
            for lease in leases:
                self._script(body, lease, [], [], pipeline)
            pipeline.execute()

    def _send_read(self, key: str, offset: int) -> bytes | None:
        name = self._name(key)
        data: bytes | None = self._client.getrange(name, offset, -1) if offset else self._client.get(name)
        return data

    def _send_list(self, prefix: str) -> list[str]:
        pattern = re.sub(r"([*?\[\]\\])", r"\\\1", self._name(prefix)) + "*"
        return [name.decode().removeprefix(self._name("")) for name in set(self._client.scan_iter(pattern, 1000))]

    def _send_edit(self, lease: Lease, edit: Edit) -> bool | None:
        keys = [self._name(lease.key), f"{self._prefix}sent:{edit.receipt}"]
        outcome = self._script(_CHANGE, lease, keys, [edit.kind, edit.data, "" if edit.size is None else edit.size])
        return None if outcome < 0 else bool(outcome)

    def _send_acquire(self, wanted: Lease) -> int | None:
        taken_at: int | None = self._script(_ACQUIRE, wanted, [], [])
        return taken_at

    def _send_renew(self, leases: list[Lease]) -> None:
        self._script_for_each(_RENEW, leases)

    def _send_release(self, leases: list[Lease]) -> None:
        self._script_for_each(_RELEASE, leases)


def _check_url(url: str) -> None:
    """The client takes part of a password with / ? # or [ in it for the host or the port, and then quotes that."""
    if not isinstance(url, str):
        raise TypeError(f"The Redis URL must be a string, not {type(url).__name__}.")
    with suppress(ValueError):
        parts = urlsplit(url)
        # An option's value may hold an @, and so may the path of a socket.
        after_the_host = parts.path + parts.query.partition("=")[0] + parts.fragment
        if parts.port != 0 and (parts.scheme == "unix" or "@" not in after_the_host):
            return
    raise ValueError(
        "The Redis URL cannot be read. Write redis://USER:PASSWORD@HOST:PORT/DATABASE, "
        "with any / ? # [ or ] in the password percent-encoded."
    )
