"""Keeps a networked store's locks alive, all from one thread, so that a busy event loop cannot lose them."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass


@dataclass(frozen=True)
class Lease:
    key: str
    holder: str
    # By the server's clock. If the server names a later holder, this lease is lost. If it names an earlier one, the
    # server has rolled back, and this lease still holds.
    taken_at: int


class Leases:
    """The locks that this process holds in one store. `renew` is called with all of them, every `interval` seconds."""

    def __init__(self, renew: Callable[[list[Lease]], None], interval: float) -> None:
        self._renew, self._interval = renew, interval
        self._by_key: dict[str, Lease] = {}
        self._mutex = threading.Lock()
        # The id of the process in which the thread runs. A forked child inherits this object but not the thread.
        self._renewing_in: int | None = None

    def get(self, key: str) -> Lease | None:
        return self._by_key.get(key)

    def add(self, lease: Lease) -> None:
        with self._mutex:
            if self._renewing_in != os.getpid():
                self._renewing_in, self._by_key = os.getpid(), {}
                threading.Thread(target=self._keep_alive, name="spanwise-leases", daemon=True).start()
            self._by_key[lease.key] = lease

    def remove(self, lease: Lease) -> None:
        with self._mutex:
            if self._by_key.get(lease.key) is lease:
                del self._by_key[lease.key]

    def _keep_alive(self) -> None:
        while True:
            time.sleep(self._interval)
            with self._mutex:
                held = list(self._by_key.values())
                if not held:
                    self._renewing_in = None
                    return
            # The next round tries again, and each write checks its own lock.
            with suppress(Exception):
                self._renew(held)
