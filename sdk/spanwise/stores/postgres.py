"""A store in PostgreSQL, which replicas can share."""

import hashlib
import re
from functools import partial
from types import ModuleType
from typing import Any

from spanwise.errors import import_extra
from spanwise.stores import postgres_sql as sql
from spanwise.stores.connections import Connections
from spanwise.stores.leases import Lease
from spanwise.stores.networked import Edit, NetworkedStore

# Postgres allows 100 by default, to be shared by all replicas.
_CONNECTIONS = 10
# Defaults, which the URL can override. With them, a server that vanishes is noticed in about ten seconds.
_SETTINGS = {
    "connect_timeout": 10,
    "tcp_user_timeout": 10_000,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "fallback_application_name": "spanwise",
}
# Postgres silently cuts a name at 63 bytes, and ours get a suffix of 6.
_LONGEST_TABLE_NAME = 57
# An index entry holds about 2,700 bytes, and a key may have 4,000.
_INDEXED_BYTES = 1000


class PostgresStore(NetworkedStore):
    """A store in the PostgreSQL database at `url`, such as `postgresql://app@db/shop`. Needs the `postgres` extra.

    Args:
        table: A name, or `schema.name`. On first use the store creates it, `NAME_parts` and `NAME_locks`.
        lease: Seconds after which another process may take the lock of one that has died or frozen.
    """

    def __init__(self, url: str, table: str = "spanwise", *, lease: float = 10) -> None:
        super().__init__(lease)
        psycopg = self._psycopg = import_extra("psycopg", "postgres")
        settings = _SETTINGS | _read_url(psycopg, url)
        connect = partial(
            psycopg.connect,
            autocommit=True,
            # It leaves a statement as it is, so a % in the table's name means nothing.
            cursor_factory=psycopg.RawCursor,
            # Behind a pooler that mixes sessions, the name of a prepared statement could lead to another statement.
            prepare_threshold=None,
            **settings,
        )
        self._connections = Connections(connect, _CONNECTIONS)
        self._tables = _quoted_tables(psycopg, table)

    def _execute(self, statement: str, *arguments: Any, urgent: bool = False) -> list[Any]:
        """The first column of each row. An `urgent` statement does not wait for a free connection."""
        text = statement.format_map(self._tables)
        with self._connections.borrow(urgent=urgent) as connection:
            try:
                cursor = connection.execute(text, arguments, binary=True)
            except self._psycopg.errors.UndefinedTable:
                # Tables are created only when missing, so that a role which may not create them can use existing ones.
                connection.execute(sql.CREATE.format_map(self._tables))
                cursor = connection.execute(text, arguments, binary=True)
            return [row[0] for row in cursor.fetchall()] if cursor.rownumber is not None else []

    def _recover_from(self, error: Exception) -> bool:
        errors = self._psycopg.errors
        # Another writer came between what a statement saw and what it wrote, or every connection was busy.
        if isinstance(error, errors.UniqueViolation | errors.SerializationFailure | ConnectionError):
            return True
        # The two classes that blame the server's state, and not the statement, its data or the role's rights.
        if isinstance(error, errors.OperationalError | errors.InternalError):
            # Connect anew: a restart has killed every connection, and a failover may have moved the address.
            self._connections.close_idle()
            return True
        return False

    def _send_read(self, key: str, offset: int) -> bytes | None:
        return next(iter(self._execute(sql.READ, _name(key), offset)), None)

    def _send_list(self, prefix: str) -> list[str]:
        return [key.decode() for key in self._execute(sql.LIST, prefix.encode()[:_INDEXED_BYTES])]

    def _send_edit(self, lease: Lease, edit: Edit) -> bool | None:
        statement = {"write": sql.WRITE, "delete": sql.DELETE, "append": sql.EXTEND if edit.size else sql.APPEND}
        lock = _name(lease.key), lease.holder, lease.taken_at, self._lease_microseconds
        rows = self._execute(statement[edit.kind], *lock, lease.key.encode(), edit.data, edit.size, edit.receipt)
        return next(iter(rows), None)

    def _send_acquire(self, wanted: Lease) -> int | None:
        rows = self._execute(sql.ACQUIRE, _name(wanted.key), wanted.holder, self._lease_microseconds)
        return next(iter(rows), None)

    def _send_renew(self, leases: list[Lease]) -> None:
        columns = zip(*((_name(lease.key), lease.holder, lease.taken_at) for lease in leases), strict=True)
        self._execute(sql.RENEW, *map(list, columns), self._lease_microseconds, urgent=True)
        self._execute(sql.FORGET_OLD_LOCKS, urgent=True)

    def _send_release(self, leases: list[Lease]) -> None:
        for lease in leases:
            self._execute(sql.RELEASE, _name(lease.key), lease.holder)


def _name(key: str) -> bytes:
    """What a key is found by: itself, or the beginning of a long one and a digest."""
    encoded = key.encode()
    if len(encoded) <= _INDEXED_BYTES:
        return encoded
    return encoded[:_INDEXED_BYTES] + hashlib.sha256(encoded).hexdigest().encode()


def _read_url(psycopg: ModuleType, url: str) -> dict[str, Any]:
    """libpq quotes what it cannot parse, and takes part of a password with @ or / in it for the host or the port."""
    if not isinstance(url, str):
        raise TypeError(f"The Postgres URL must be a string, not {type(url).__name__}.")
    try:
        settings: dict[str, Any] | None = psycopg.conninfo.conninfo_to_dict(url)
    except psycopg.ProgrammingError:
        settings = None
    if (
        settings is None
        or "@" in settings.get("host", "") + settings.get("dbname", "")
        or not re.fullmatch(r"[\d,]*", settings.get("port", ""))
    ):
        raise ValueError(
            "The Postgres URL cannot be read. Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE?OPTION=VALUE, "
            "with libpq's options, and with any @ / % or space in the password percent-encoded."
        )
    return settings


def _quoted_tables(psycopg: ModuleType, table: str) -> dict[str, str]:
    *schema, name = parts = table.split(".")
    if len(schema) > 1 or not all(
        0 < len(part.encode()) <= _LONGEST_TABLE_NAME and part.isprintable() for part in parts
    ):
        raise ValueError(f"table must be a name or schema.name, each of 1 to {_LONGEST_TABLE_NAME} bytes: {table!r}")
    suffixes = {"values": "", "parts": "_parts", "locks": "_locks"}
    return {role: psycopg.sql.Identifier(*schema, name + suffix).as_string() for role, suffix in suffixes.items()}
