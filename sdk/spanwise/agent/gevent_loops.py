"""Lets each greenlet run an event loop of its own. Imported only in a process that gevent has patched.

asyncio keeps its running loop for each OS thread, and all of gevent's greenlets share one. A second run would find
the first one's loop running, and so would the application: Django's ORM, for one, then refuses to work. So a loop of
ours is hidden whenever its greenlet gives way to gevent's hub, and shown again when the hub resumes that greenlet.
"""

import asyncio
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import gevent  # type: ignore[import-untyped]
import greenlet  # type: ignore[import-untyped]
from gevent.monkey import get_original  # type: ignore[import-untyped]
from gevent.socket import wait_read  # type: ignore[import-untyped]

_SystemSelector: Any = get_original("selectors", "DefaultSelector")


class _YieldingSelector(_SystemSelector):  # type: ignore[misc]
    """epoll or kqueue, which lets other greenlets run while it waits.

    gevent's own selector leaves its watchers on between calls. When a server closed the connection of an idle loop,
    the process would spin until the next run.
    """

    def select(self, timeout: float | None = None) -> Any:
        if timeout is not None and timeout <= 0:
            gevent.sleep(0)
        else:
            with gevent.Timeout(timeout, False):
                wait_read(self.fileno())
        return super().select(0)


class _YieldingChildWatcher:
    """Waits for a subprocess, such as an MCP server, through gevent's `os.waitpid`.

    Where there is no pidfd, as on macOS, Python 3.14 uses `os.waitid`. gevent leaves that one blocking, so it would
    stop every greenlet for as long as the subprocess lives.
    """

    def add_child_handler(self, pid: int, callback: Callable[..., None], *arguments: Any) -> None:
        loop = asyncio.get_running_loop()

        def wait() -> None:
            exit_code = 255  # What asyncio reports when someone else has collected the status.
            with suppress(ChildProcessError):
                exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(callback, pid, exit_code, *arguments)

        gevent.spawn(wait)


def new_loop() -> asyncio.AbstractEventLoop:
    """A loop that never keeps other greenlets waiting while it has nothing to do."""
    # Windows has only select(), which gevent has patched.
    selector = _YieldingSelector() if hasattr(_SystemSelector, "fileno") else _SystemSelector()
    loop = asyncio.SelectorEventLoop(selector)
    # asyncio offers no public way to choose the watcher.
    if hasattr(loop, "_watcher"):
        loop._watcher = _YieldingChildWatcher()
    return loop


class _ThreadState(NamedTuple):
    """What asyncio keeps for each OS thread."""

    loop: asyncio.AbstractEventLoop | None = None
    task: asyncio.Task[Any] | None = None
    generator_hooks: tuple[Any, Any] = (None, None)


def _swap(new: _ThreadState) -> _ThreadState:
    """The underscored functions are those that asyncio exports for other implementations of loops and tasks."""
    loop = asyncio._get_running_loop()
    task = asyncio.current_task(loop) if loop else None
    old = _ThreadState(loop, task, sys.get_asyncgen_hooks())
    if loop and task:
        asyncio._leave_task(loop, task)
    asyncio._set_running_loop(new.loop)
    if new.loop and new.task:
        asyncio._enter_task(new.loop, new.task)
    sys.set_asyncgen_hooks(*new.generator_hooks)
    return old


class _Switcher:
    """Watches one OS thread's greenlet switches, for as long as it has a run in progress."""

    def __init__(self, hub: Any) -> None:
        self._hub = hub
        self.runs = 0
        # While a run has the thread: the state that the application had. Otherwise None.
        self.outside: _ThreadState | None = None
        self._suspended: dict[Any, _ThreadState] = {}
        self.earlier_tracer = greenlet.settrace(self)

    def __call__(self, event: str, greenlets: tuple[Any, Any]) -> None:
        origin, target = greenlets
        # Other switches, such as those inside SQLAlchemy's asyncio support, stay within one run.
        if target is self._hub and self.outside is not None:
            self._suspended[origin], self.outside = _swap(self.outside), None
        elif target in self._suspended:
            self.outside = _swap(self._suspended.pop(target))
        if self.earlier_tracer is not None:
            self.earlier_tracer(event, greenlets)


_switchers: dict[Any, _Switcher] = {}


@contextmanager
def private_asyncio() -> Iterator[None]:
    """Inside, this greenlet sees no other's event loop, and no other sees its own."""
    hub = gevent.get_hub()
    if hub not in _switchers:
        _switchers[hub] = _Switcher(hub)
    switcher = _switchers[hub]
    switcher.runs += 1
    enclosing = _swap(_ThreadState())
    # A coroutine of one run may itself call run_sync. The application's state is put aside already then.
    is_outermost = switcher.outside is None
    if is_outermost:
        switcher.outside = enclosing
    try:
        yield
    finally:
        if is_outermost and switcher.outside is not None:
            enclosing, switcher.outside = switcher.outside, None
        _swap(enclosing)
        switcher.runs -= 1
        # A tracer that was set after ours still calls it, so then it has to stay.
        if not switcher.runs and greenlet.gettrace() is switcher:
            greenlet.settrace(switcher.earlier_tracer)
            del _switchers[hub]
