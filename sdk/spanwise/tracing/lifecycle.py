"""When to flush: at exit, on SIGTERM, and after each run in a process that can be frozen or killed without notice."""

import atexit
import os
import sys
import time
import weakref
from typing import TYPE_CHECKING, Protocol

from opentelemetry import trace

from spanwise.tracing import flushing
from spanwise.tracing.export_queue import EXIT_WAIT, LONGEST_EXIT_WAIT
from spanwise.tracing.host import is_serverless
from spanwise.tracing.provider import dispatcher
from spanwise.tracing.sigterm import SigtermGuard

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan

AFTER_RUN_WAIT = 2.0


class OpenSpan(Protocol):
    otel: trace.Span

    def cancel(self, end_time: int) -> None: ...


# Weak, so that a span which its owner forgot to end is not kept for ever. A WeakSet cannot be copied
# safely while other threads change it.
_open_spans: set[weakref.ref[OpenSpan]] = set()
_open_runs: set[weakref.ref[OpenSpan]] = set()
_skips_exit_handlers = False
_has_multiprocessing_finalizer = False
# The last flush that failed. While it still hangs, no run waits for another.
_failed_flush: flushing.BackgroundCall | None = None


def is_watching() -> bool:
    """Whether to call `span_started` and `span_ended`. An application's own set-up is left alone on ordinary hosts."""
    return bool(dispatcher.processors) or is_serverless()


def span_started(span: OpenSpan, *, is_run: bool) -> None:
    is_first = not _open_spans
    _open_spans.add(weakref.ref(span, _open_spans.discard))
    if is_first:
        prepare_for_exit()
    if is_run:
        _open_runs.add(weakref.ref(span, _open_runs.discard))


def span_ended(span: OpenSpan) -> None:
    reference = weakref.ref(span)
    was_run = reference in _open_runs
    _open_spans.discard(reference)
    _open_runs.discard(reference)
    if (was_run or not _open_spans) and _may_stop_unannounced():
        _flush_if_idle(span.otel)
        if _is_idle_pool_worker():
            _sigterm.uninstall()


def score_recorded() -> None:
    """Arrange for a queued score to be sent, however this process ends."""
    prepare_for_exit()
    if _may_stop_unannounced():
        _flush_if_idle(None)


def _may_stop_unannounced() -> bool:
    """Whether the process can be frozen, or end with no exit handler, as soon as a run returns."""
    return _skips_exit_handlers or is_serverless()


def _flush_if_idle(ended: object) -> None:
    """Flushing blocks the event loop, so it waits for a moment when no run is in progress."""
    global _failed_flush
    if _open_runs or _sigterm.is_terminating:
        return
    _enclosing_span.watch(getattr(ended, "parent", None))
    if _failed_flush is None or _failed_flush.done.is_set():
        processors = flushing.every_processor() if is_serverless() else dispatcher
        flush = flushing.start_flush(processors, AFTER_RUN_WAIT)
        if not flush.succeeds_by(time.monotonic() + AFTER_RUN_WAIT + 0.1):
            _failed_flush = flush
        elif _skips_exit_handlers and not _open_spans:
            # Nothing is left to save.
            _sigterm.uninstall()
    flushing.warn_of_trouble()


class _EnclosingSpan:
    """A processor that flushes again when the span around a flushed run ends, such as that of the web request."""

    span_id: int | None = None

    def watch(self, parent: trace.SpanContext | None) -> None:
        dispatcher.remove(self)
        if parent is not None and not parent.is_remote:
            self.span_id = parent.span_id
            dispatcher.add(self)

    def on_end(self, span: "ReadableSpan") -> None:
        if span.context.span_id == self.span_id:
            _flush_if_idle(span)


def prepare_for_exit() -> None:
    """Hook the ways out that run no exit handler. It is called again and again, since others undo such hooks."""
    global _has_multiprocessing_finalizer, _skips_exit_handlers
    if not _is_idle_pool_worker():
        _sigterm.install()
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process() and not _has_multiprocessing_finalizer:
        from multiprocessing.util import Finalize

        _has_multiprocessing_finalizer = True
        Finalize(None, _at_multiprocessing_exit, exitpriority=0)
        # A pool kills its workers as soon as it has their results.
        _skips_exit_handlers |= _is_pool_worker()


def _is_pool_worker() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and "PoolWorker" in multiprocessing.current_process().name


def _is_idle_pool_worker() -> bool:
    """Such a worker must keep SIGTERM's default action.

    Python misses a signal that comes just as a thread begins to wait for a lock. The worker would then wait for its
    next task for ever, and the pool for the worker.
    """
    return not _open_spans and _is_pool_worker()


def prepare_again_at_next_span() -> None:
    """A child process can be hooked only once it runs, and its first span may be the application's own."""
    dispatcher.replace([_next_span], [_next_span])


class _NextSpan:
    def on_start(self, span: object, parent_context: object = None) -> None:
        dispatcher.remove(self)
        prepare_for_exit()


def _cancel_open_spans() -> None:
    references = _open_spans.copy()
    _open_spans.clear()
    _open_runs.clear()
    now = time.time_ns()
    for reference in references:
        if span := reference():
            span.cancel(now)


def _at_exit() -> None:
    global _skips_exit_handlers
    if _sigterm.is_terminating:
        # The signal came first, so it gives the exit status.
        time.sleep(LONGEST_EXIT_WAIT)
    if dispatcher.processors:
        _cancel_open_spans()
        flushing.shut_down_processors()
    # An exit handler that runs after this one may still start a run, or record a score.
    _skips_exit_handlers = True


def _at_multiprocessing_exit() -> None:
    """This comes before the process waits for its threads, so runs that are still open may yet finish."""
    global _skips_exit_handlers
    _skips_exit_handlers = True
    flushing.flush_for_the_last_time()


def _after_fork() -> None:
    global _skips_exit_handlers, _has_multiprocessing_finalizer, _failed_flush
    # A forked child usually ends with os._exit.
    _skips_exit_handlers, _has_multiprocessing_finalizer, _failed_flush = True, False, None
    _open_spans.clear()
    _open_runs.clear()
    dispatcher.after_fork()
    if dispatcher.processors:
        prepare_again_at_next_span()


_enclosing_span = _EnclosingSpan()
_next_span = _NextSpan()
_sigterm = SigtermGuard(_cancel_open_spans, flushing.flush_for_the_last_time, EXIT_WAIT + 1)
atexit.register(_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
