"""Runs a coroutine from sync code, on event loops that are kept, so that their connections are too."""

import asyncio
import atexit
import contextvars
import os
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from spanwise.threads import gevent_has_patched

_Result = TypeVar("_Result")
_MAX_IDLE = 32

_LoopFactory = Callable[[], asyncio.AbstractEventLoop]

# Kept apart by their factory, since a loop from before gevent patched the process would block every greenlet.
_idle: dict[_LoopFactory, list[asyncio.Runner]] = {}
# A forked child keeps its parent's loops here, unused. Closing one would unregister the parent's sockets.
_inherited: list[asyncio.Runner] = []


def run_blocking(coroutine: Coroutine[Any, Any, _Result]) -> _Result:
    """Run `coroutine` to its end, from any thread or greenlet, even one in which a loop is running."""
    context = contextvars.copy_context()
    if gevent_has_patched("socket"):
        from spanwise.agent.gevent_loops import new_loop, private_asyncio

        with private_asyncio():
            return _run(coroutine, context, [], new_loop)
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _run_beside_loop(coroutine, context)
    return _run(coroutine, context, [])


def _run_beside_loop(coroutine: Coroutine[Any, Any, _Result], context: contextvars.Context) -> _Result:
    """A thread can run only one loop, so this one runs in another thread. Ctrl-C cancels it."""
    tasks: list[asyncio.Task[Any]] = []
    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(_run, coroutine, context, tasks).result()
        except KeyboardInterrupt:
            for task in tasks:
                task.get_loop().call_soon_threadsafe(task.cancel)
            raise


def _run(
    coroutine: Coroutine[Any, Any, _Result],
    context: contextvars.Context,
    tasks: list[asyncio.Task[Any]],
    new_loop: _LoopFactory = asyncio.new_event_loop,
) -> _Result:
    """Run it on an idle loop, or on a new one. Its task is added to `tasks`, so that another thread can cancel it."""
    results: list[_Result] = []

    async def main() -> None:
        if task := asyncio.current_task():
            tasks.append(task)
        # The loop stood still while it was idle. Let it notice connections that were closed meanwhile.
        for _ in range(3):
            await asyncio.sleep(0)
        # Not returned: the runner's signal handling takes the task's repr, which is slow for a large result.
        results.append(await coroutine)

    idle = _idle.setdefault(new_loop, [])
    try:
        runner = idle.pop()
    except IndexError:
        runner = asyncio.Runner(loop_factory=new_loop)
    try:
        runner.run(main(), context=context)
        return results[0]
    finally:
        if len(idle) < _MAX_IDLE and all(task.done() for task in tasks):
            idle.append(runner)
        else:
            runner.close()
        coroutine.close()


def _take_idle() -> list[asyncio.Runner]:
    runners = []
    while _idle:
        runners += _idle.popitem()[1]
    return runners


@atexit.register
def _close_idle() -> None:
    for runner in _take_idle():
        loop = runner.get_loop()
        # Runner.close would start a thread, which an exiting interpreter refuses.
        with suppress(RuntimeError):
            loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()


def _after_fork() -> None:
    _inherited.extend(_take_idle())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
