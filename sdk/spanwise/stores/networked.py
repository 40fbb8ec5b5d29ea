"""What the stores on a server share: locks that are leases, and requests that wait out an outage."""

import os
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from spanwise.stores.base import BlockingStore, Release
from spanwise.stores.leases import Lease, Leases
from spanwise.stores.outages import READ_PATIENCE, WRITE_PATIENCE, wait_out
from spanwise.stores.protocol import LockLostError

_Result = TypeVar("_Result")


def _random_name() -> str:
    return os.urandom(12).hex()


@dataclass(frozen=True)
class Edit:
    """One change to a key. If its answer is lost it is sent again, with the same `receipt`, and must happen once."""

    kind: Literal["write", "append", "delete"]
    data: bytes = b""
    # For an append: the size that the key must have.
    size: int | None = None
    receipt: str = field(default_factory=_random_name)


class NetworkedStore(BlockingStore):
    """A lock's record outlives its lease, so a holder that stalled keeps the lock unless another has asked for it.

    After such a takeover the record stays for a day, to turn the old holder away when it wakes.
    """

    def __init__(self, lease: float) -> None:
        if not lease > 0:
            raise ValueError("lease must be above 0.")
        super().__init__()
        self._lease_microseconds = round(lease * 1e6)
        self._leases = Leases(self._renew, lease / 3)

    def _with_retries(self, patience: float, request: Callable[[], _Result]) -> _Result:
        return wait_out(patience, request, self._recover_from)

    def _read(self, key: str, offset: int) -> bytes | None:
        patience = WRITE_PATIENCE if self._leases.get(key) else READ_PATIENCE
        return self._with_retries(patience, lambda: self._send_read(key, offset))

    def _write(self, key: str, data: bytes) -> None:
        self._edit(key, Edit("write", data))

    def _append(self, key: str, data: bytes, size: int | None) -> bool:
        return self._edit(key, Edit("append", data, size))

    def _delete(self, key: str) -> None:
        self._edit(key, Edit("delete"))

    def _edit(self, key: str, edit: Edit) -> bool:
        lease = self._leases.get(key) or Lease(key, holder="", taken_at=0)
        is_done = self._with_retries(WRITE_PATIENCE, lambda: self._send_edit(lease, edit))
        if is_done is None:
            raise LockLostError
        return is_done

    def _keys(self, prefix: str) -> list[str]:
        return self._with_retries(READ_PATIENCE, lambda: self._send_list(prefix))

    def _try_lease(self, key: str) -> Release | None:
        wanted = Lease(key, holder=_random_name(), taken_at=0)
        taken_at = self._with_retries(READ_PATIENCE, lambda: self._send_acquire(wanted))
        if taken_at is None:
            return None
        lease = Lease(key, wanted.holder, taken_at)
        self._leases.add(lease)
        return lambda: self._release(lease)

    def _release(self, lease: Lease) -> None:
        self._leases.remove(lease)
        # If this fails, the lease runs out by itself.
        with suppress(Exception):
            self._with_retries(0, lambda: self._send_release([lease]))

    def _renew(self, leases: list[Lease]) -> None:
        self._with_retries(0, lambda: self._send_renew(leases))
        # Renewing puts back a record that is missing, as after a restart. Undo that for locks released meanwhile.
        if released := [lease for lease in leases if self._leases.get(lease.key) is not lease]:
            self._send_release(released)

    @abstractmethod
    def _recover_from(self, error: Exception) -> bool:
        """Get ready to try a failed request again, or return False if that cannot help."""

    @abstractmethod
    def _send_read(self, key: str, offset: int) -> bytes | None: ...

    @abstractmethod
    def _send_list(self, prefix: str) -> list[str]: ...

    @abstractmethod
    def _send_edit(self, lease: Lease, edit: Edit) -> bool | None:
        """False if the key has another size, and None if the lease is lost. A lease with no holder is not checked."""

    @abstractmethod
    def _send_acquire(self, wanted: Lease) -> int | None:
        """The new lease's `taken_at`, or None if another's has not run out."""

    @abstractmethod
    def _send_renew(self, leases: list[Lease]) -> None: ...

    @abstractmethod
    def _send_release(self, leases: list[Lease]) -> None: ...
