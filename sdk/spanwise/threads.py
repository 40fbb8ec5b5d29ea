"""Runs blocking work, such as sync tools, in threads.

The standard pool is bounded, so tools that wait for nested agents could use it up, and it joins its threads at exit,
so a hung tool would hang the process.
"""

import asyncio
import contextvars
import inspect
import os
import queue
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

_IDLE_SECONDS = 10

_Result = TypeVar("_Result")
# A job does its work, and returns a function that reports the outcome to its caller.
_Job = Callable[[], Callable[[], None]]
# The inbox of each thread that is waiting for a job.
_idle: list["queue.SimpleQueue[_Job]"] = []


def gevent_has_patched(module: str) -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_module_patched(module))


async def run_in_thread(function: Callable[[], _Result]) -> _Result:
    """Call `function` with the caller's context variables. A cancel stops the waiting, and not the function."""
    loop = asyncio.get_running_loop()
    context = contextvars.copy_context()
    outcome: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()

    def settle(value: Any, error: BaseException | None) -> None:
        if not outcome.done():
            outcome.set_result((value, error))

    def job() -> Callable[[], None]:
        value, error = None, None
        try:
            value = context.run(function)
        except BaseException as raised:
            error = raised

        def report() -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(settle, value, error)

        return report

    _start(job)
    value, error = await outcome
    if error is not None:
        raise error
    result: _Result = value
    return result


async def uninterrupted(work: Awaitable[_Result]) -> _Result:
    """Await `work`, and put off any cancel until it has finished. For work that cannot be stopped, such as a write."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        while not task.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([task])
        if not task.cancelled():
            task.exception()  # Or asyncio would log it as never retrieved.
        raise


async def resolved(value: Any) -> Any:
    """What a user's function gave, whether it is sync or async."""
    return await value if inspect.isawaitable(value) else value


def _start(job: _Job) -> None:
    if gevent_has_patched("threading"):
        # Threads are greenlets now. One is cheap to start, and cannot be kept for a caller on another OS thread.
        sys.modules["gevent"].spawn(_work_and_report, job)
        return
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="spanwise-worker", daemon=True).start()
    inbox.put(job)


def _work_and_report(job: _Job) -> None:
    report = job()
    report()


def _serve(inbox: "queue.SimpleQueue[_Job]") -> None:
    while True:
        try:
            job = inbox.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            with suppress(ValueError):  # A caller has just taken this thread.
                _idle.remove(inbox)
                return
        else:
            report = job()
            # Become idle before reporting, so that the caller's next job can reuse this thread.
            _idle.append(inbox)
            report()
            del job, report  # An idle thread must not keep the last call's arguments and result alive.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)
