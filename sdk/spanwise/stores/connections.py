"""A pool of database connections.

Callers connect on their own thread. psycopg_pool connects on threads of its own, so a wrong password would reach the
caller as a timeout, and a forked child would inherit the pool without them.
"""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

_WAIT = 10


class Connections:
    """Opens up to `limit` of them with `connect`, as they are needed."""

    def __init__(self, connect: Callable[[], Any], limit: int) -> None:
        self._connect, self._limit = connect, limit
        # By process id: a forked child must neither use nor close its parent's.
        self._idle: dict[int, list[Any]] = {}
        self._semaphores: dict[int, threading.Semaphore] = {}
        weakref.finalize(self, _close_own, self._idle)

    @contextmanager
    def borrow(self, *, urgent: bool = False) -> Iterator[Any]:
        """An `urgent` caller does not queue, and may go one over the limit."""
        idle = self._idle.setdefault(os.getpid(), [])
        with nullcontext() if urgent else self._within_limit():
            try:
                connection = idle.pop()
            except IndexError:
                connection = None
            connection = connection or self._connect()
            try:
                yield connection
            finally:
                if not connection.closed:
                    idle.append(connection)

    @contextmanager
    def _within_limit(self) -> Iterator[None]:
        if os.getpid() not in self._semaphores:
            self._semaphores.setdefault(os.getpid(), threading.Semaphore(self._limit))
        semaphore = self._semaphores[os.getpid()]
        if not semaphore.acquire(timeout=_WAIT):
            raise ConnectionError(f"All {self._limit} connections to the store stayed busy for {_WAIT} s.")
        try:
            yield
        finally:
            semaphore.release()

    def close_idle(self) -> None:
        _close_own(self._idle)


def _close_own(idle: dict[int, list[Any]]) -> None:
    with suppress(IndexError, KeyError):
        while True:
            idle[os.getpid()].pop().close()
