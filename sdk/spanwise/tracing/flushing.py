"""Flushes every processor, ours and others', within a time limit."""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from spanwise.tracing.export_queue import EXIT_WAIT, ExportQueue, send_or_report
from spanwise.tracing.provider import application_provider, dispatcher, logger

_SHUTDOWN_WAIT = 0.5


class BackgroundCall:
    """A call into others' code, which gets a thread because OTel's processors ignore the timeouts they are given."""

    def __init__(self, owner: object, function: Callable[[], object]) -> None:
        self.name = type(owner).__name__
        self.done = threading.Event()
        self._succeeded = False
        try:
            threading.Thread(target=self._run, args=(function,), name="spanwise-flush", daemon=True).start()
        except RuntimeError:  # Some releases of Python 3.12 start no thread during exit.
            self._run(function)

    def _run(self, function: Callable[[], object]) -> None:
        try:
            self._succeeded = function() is not False
        except Exception:
            logger.exception("%s raised while it was flushed.", self.name)
        finally:
            self.done.set()

    def succeeds_by(self, deadline: float) -> bool:
        return self.done.wait(max(deadline - time.monotonic(), 0)) and self._succeeded


def start_flush(target: Any, seconds: float) -> BackgroundCall:
    return BackgroundCall(target, partial(target.force_flush, int(seconds * 1000)))


def every_processor() -> Any:
    """What to flush to reach the application's processors as well as ours."""
    provider = application_provider()
    return provider if hasattr(provider, "force_flush") else dispatcher


def flush_tracing(timeout: float = 5) -> bool:
    """Block until the ended spans are exported, for at most `timeout` seconds. False if time ran out.

    Spans that are not yet exported keep waiting, and a warning counts them. Exit and SIGTERM flush by themselves.
    """
    deadline = time.monotonic() + timeout
    sent = [queue.wait_until_sent(deadline) for queue in dispatcher.queues()]
    flushed = start_flush(every_processor(), timeout).succeeds_by(deadline)
    warn_of_trouble()
    return all(sent) and flushed


def warn_of_trouble() -> None:
    """For a process that may get no later chance to say that spans were dropped or are held up."""
    for queue in dispatcher.queues():
        queue.warn_of_trouble()


def flush_removed(processor: object) -> None:
    """Give a processor that gets no more spans the chance to export those that it holds."""
    if isinstance(processor, ExportQueue):
        processor.stop()
    elif hasattr(processor, "force_flush"):
        start_flush(processor, EXIT_WAIT).succeeds_by(time.monotonic() + EXIT_WAIT)


def flush_for_the_last_time() -> None:
    """For a process that is about to end with no exit handlers, so the application's processors are included."""
    deadline = time.monotonic() + EXIT_WAIT
    call = start_flush(every_processor(), EXIT_WAIT)
    send_or_report(dispatcher.queues())
    _wait_or_warn([call], deadline)


def shut_down_processors() -> None:
    """Flush and shut down what we were given. The application's provider does so for its own."""
    deadline = time.monotonic() + EXIT_WAIT
    queues = dispatcher.queues()
    others = [processor for processor in dispatcher.processors if not isinstance(processor, ExportQueue)]
    dispatcher.replace(others, [])
    calls = [BackgroundCall(other, partial(_flush_and_shut_down, other)) for other in others]
    send_or_report(queues)
    calls += [BackgroundCall(queue.destination, queue.destination.shutdown) for queue in queues]
    _wait_or_warn(calls, deadline)


def _flush_and_shut_down(processor: Any) -> None:
    if hasattr(processor, "force_flush"):
        processor.force_flush(int(EXIT_WAIT * 1000))
    if hasattr(processor, "shutdown"):
        processor.shutdown()


def _wait_or_warn(calls: list[BackgroundCall], deadline: float) -> None:
    deadline = max(deadline, time.monotonic() + _SHUTDOWN_WAIT)
    for call in calls:
        if not call.done.wait(max(deadline - time.monotonic(), 0)):
            logger.warning("%s did not finish before exit, so what it held may be lost.", call.name)
