"""Saves spans before an unhandled SIGTERM ends the process, and otherwise changes nothing about the signal."""

import _thread
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from spanwise.tracing.export_queue import EXPORT_THREAD

# Docker kills a container ten seconds after its SIGTERM.
INIT_PROCESS_GRACE = 5.0
_LOCK_WAIT = 1.0
_MAX_POSTPONEMENTS = 100


class SigtermGuard:
    """Stands in for the signal's default action. `end_spans` and then `send_spans` get to run before it."""

    def __init__(self, end_spans: Callable[[], None], send_spans: Callable[[], None], send_wait: float) -> None:
        self._end_spans = end_spans
        self._send_spans = send_spans
        self._send_wait = send_wait
        self.is_terminating = False
        self._postponements = 0
        self._has_looked_for_uvicorn = False
        self._blocked_for_fork = threading.local()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._before_fork, after_in_parent=self._unblock, after_in_child=self._in_child)

    def __eq__(self, other: object) -> bool:
        # Some applications install their handler only if they find the default one.
        return other is self or other is signal.SIG_DFL

    __hash__ = object.__hash__

    def install(self) -> None:
        """Take the signal if nothing else has. Only the main thread can."""
        handler = signal.getsignal(signal.SIGTERM)
        if not self._has_looked_for_uvicorn:
            self._has_looked_for_uvicorn = True
            self._follow_uvicorn(handler)
        is_free = handler is signal.SIG_DFL and not self.is_terminating
        if is_free and threading.current_thread() is threading.main_thread() and not _has_native_handler():
            with suppress(ValueError):  # An embedded interpreter may have no say over signals.
                signal.signal(signal.SIGTERM, self)

    def _follow_uvicorn(self, handler: object) -> None:
        """After a graceful shutdown, uvicorn puts back the handler that it found and raises the signal again.

        If it started before us, as its worker processes do, that ends the process with no call to us.
        """
        server: Any = getattr(handler, "__self__", None)
        uvicorn = sys.modules.get("uvicorn")
        if not uvicorn or uvicorn.Server not in type(server).__mro__:
            return
        shut_down = server.shutdown

        async def shut_down_and_send(*arguments: object, **keywords: object) -> None:
            await shut_down(*arguments, **keywords)
            self._end_spans()
            self._send_spans()

        server.shutdown = shut_down_and_send

    def uninstall(self) -> None:
        if self._is_installed():
            with suppress(ValueError):
                signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _is_installed(self) -> bool:
        return signal.getsignal(signal.SIGTERM) is self

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if not self._is_installed():
            # The application's handler replaced this one and calls it as a courtesy. The signal is the application's.
            return
        # The work gets a thread, since the interrupted code may hold a lock that the work needs.
        if os.getpid() == 1:
            _thread.start_new_thread(self._outlive_signal, ())
            return
        self.is_terminating = True
        if self._postponements < _MAX_POSTPONEMENTS and _is_writing_a_span(frame):
            # A span that is halfway through ending is neither open nor queued.
            self._postponements += 1
            _thread.start_new_thread(_signal_again, ())
            return
        self.uninstall()
        ended = threading.Event()
        _thread.start_new_thread(self._terminate, (ended,))
        if threading.current_thread().name == EXPORT_THREAD:
            # Under gevent any thread can be the one that is interrupted, and this one has the sending to do.
            return
        # The application stands still, as if it were already dead, unless it has to move on to let go of a lock.
        with suppress(AssertionError):  # gevent refuses to wait inside its event loop.
            if ended.wait(_LOCK_WAIT):
                time.sleep(self._send_wait)

    def _terminate(self, ended: threading.Event) -> None:
        try:
            self._end_spans()
            ended.set()
            self._send_spans()
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    def _outlive_signal(self) -> None:
        """The kernel ignores an unhandled SIGTERM for process 1, so its runs go on until the SIGKILL that follows."""
        time.sleep(INIT_PROCESS_GRACE)
        self._end_spans()
        self._send_spans()

    def _before_fork(self) -> None:
        # Python forgets a signal that reaches a new child too early, so `start(); terminate()` would end nothing.
        self._blocked_for_fork.value = False
        if self._is_installed():
            already_blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            self._blocked_for_fork.value = signal.SIGTERM not in already_blocked

    def _unblock(self) -> None:
        if getattr(self._blocked_for_fork, "value", False):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    def _in_child(self) -> None:
        self.is_terminating = self._has_looked_for_uvicorn = False
        self.uninstall()
        self._unblock()


def _is_writing_a_span(frame: FrameType | None) -> bool:
    while frame and frame.f_globals.get("__name__") != f"{__package__}.span":
        frame = frame.f_back
    return frame is not None


def _signal_again() -> None:
    time.sleep(0.001)
    os.kill(os.getpid(), signal.SIGTERM)


def _has_native_handler() -> bool:
    """Python does not know of a handler that C code installed, as uWSGI does. Linux does."""
    with suppress(OSError), open("/proc/self/status", "rb") as status:
        for line in status:
            if line.startswith(b"SigCgt:"):
                caught_signals = int(line.split()[1], 16)
                return bool(caught_signals & (1 << (signal.SIGTERM - 1)))
    return False
