"""Holds ended spans until their destination takes them, and sends them from a thread.

OTel's own batch processor drops spans in a burst or an outage, and sizes batches by count when receivers limit bytes.
"""

import random
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from opentelemetry import context, trace

from spanwise.tracing.destination import Destination, Refused, TooLarge, Unavailable
from spanwise.tracing.host import memory_limit
from spanwise.tracing.losses import LossReport

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan, Span

EXPORT_THREAD = "spanwise-export"
INTERVAL = 0.2
MAX_BATCH_BYTES = 3_000_000
MAX_QUEUED_BYTES = 512_000_000
MAX_BACKOFF = 5.0
MAX_RETRY_AFTER = 300.0
# How long exit waits for a destination that takes nothing.
EXIT_WAIT = 3.0
# How long it waits, at most, for one that is catching up.
LONGEST_EXIT_WAIT = 20.0
# An ended span holds this much memory besides its text. It is also more than it takes on the wire.
_SPAN_OVERHEAD = 3_000
# An instrumented HTTP client makes a span for each export. Those get this trace id and are not sent, or it would loop.
_SENDING_TRACE_ID = 0x5E4D_0000_0000_0000_0000_0000_0000_0001
_NO_ANSWER = "it did not answer in time"

# Spans, each with its estimated bytes.
_Batch = list[tuple["ReadableSpan", int]]


class ExportQueue:
    """A span processor that delivers to one destination. Its thread works in rounds, each sending all that waits."""

    def __init__(self, destination: Destination) -> None:
        self.destination = destination
        # A collector that stays down must not get a small container killed for its memory.
        self._max_bytes = min(MAX_QUEUED_BYTES, memory_limit() / 4)
        self._reset()
        self._start_thread()

    def _reset(self) -> None:
        # Reentrant, since the garbage collector can end a span on a thread that holds it.
        self._lock = threading.RLock()
        self._round_ended = threading.Condition(self._lock)
        self._wake = threading.Event()
        self._thread: threading.Thread | None = None
        self._stopped = False
        self._ended: deque[tuple[ReadableSpan, int]] = deque()
        self._batches: deque[_Batch] = deque()
        self._unsent_spans = self._unsent_bytes = self._reported_unsent = 0
        self._rounds_started = self._last_full_round = 0
        self._losses = LossReport(self.destination.name, self.destination.cargo)
        # Why the destination is taking nothing, or None while it is well.
        self._outage: str | None = None
        self._backoff = self._backoff_ends = self._retry_after_ends = self._last_progress = 0.0

    def after_fork(self) -> None:
        """Start empty: the parent sends what it had queued."""
        self._reset()
        self.destination.after_fork()

    def _start_thread(self) -> None:
        with self._lock:
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name=EXPORT_THREAD, daemon=True)
                self._thread.start()

    def on_start(self, span: "Span", parent_context: context.Context | None = None) -> None:
        if self._thread is None:
            self._start_thread()

    def on_end(self, span: "ReadableSpan") -> None:
        if self.destination.cargo == "spans" and is_exported(span):
            self.put(span)

    def put(self, span: "ReadableSpan") -> None:
        if self._thread is None:
            self._start_thread()
        size = _estimate_bytes(span)
        with self._lock:
            if self._unsent_bytes + size > self._max_bytes:
                self._losses.add(1, "the export queue is full")
                return
            self._unsent_bytes += size
            self._unsent_spans += 1
            self._ended.append((span, size))

    def _work(self) -> None:
        _stop_tracing_this_thread()
        while not self._stopped:
            self._wake.wait(INTERVAL)
            self._wake.clear()
            with self._lock:
                self._rounds_started += 1
            sent_all = self._run_round()
            with self._lock:
                if sent_all:
                    self._last_full_round, self._outage = self._rounds_started, None
                self._round_ended.notify_all()
            self._losses.warn_if_due(self._unsent_spans, self._outage)

    def _run_round(self) -> bool:
        """Send what waits now. False if an outage leaves some of it waiting."""
        if time.monotonic() < max(self._backoff_ends, self._retry_after_ends):
            return False
        self._form_batches()
        while self._batches and not self._stopped:
            batch = self._batches.popleft()
            try:
                self._send(batch)
            except Unavailable as outage:
                # To the back, so that a batch which always fails holds up no other.
                self._batches.append(batch)
                self._back_off(outage)
                return False
        return not self._batches

    def _form_batches(self) -> None:
        batch: _Batch = []
        total = 0
        for _ in range(len(self._ended)):
            span, size = self._ended.popleft()
            if not batch or total + size > MAX_BATCH_BYTES or len(batch) == self.destination.max_batch_spans:
                batch, total = [], 0
                self._batches.append(batch)
            batch.append((span, size))
            total += size

    def _send(self, batch: _Batch) -> None:
        try:
            self.destination.send([span for span, _ in batch])
        except Unavailable:
            raise
        except Refused as refusal:
            self._losses.add(min(refusal.count or len(batch), len(batch)), str(refusal))
        except Exception as error:
            # Too large, or one of its spans cannot be encoded. Halving it saves the others.
            if len(batch) > 1:
                middle = len(batch) // 2
                self._batches.extendleft([batch[middle:], batch[:middle]])
                return
            self._losses.add(1, str(error) if isinstance(error, TooLarge) else f"{type(error).__name__} in encoding")
        with self._lock:
            self._unsent_spans -= len(batch)
            self._unsent_bytes -= sum(size for _, size in batch)
            self._reported_unsent = max(self._reported_unsent - len(batch), 0)
            self._outage, self._backoff, self._last_progress = None, 0.0, time.monotonic()

    def _back_off(self, outage: Unavailable) -> None:
        self._outage = str(outage)
        self._backoff = min(self._backoff * 2 or INTERVAL, MAX_BACKOFF)
        now = time.monotonic()
        # Not the `random` module's own generator, which the application may have seeded.
        self._backoff_ends = now + self._backoff * random.SystemRandom().uniform(0.5, 1)
        self._retry_after_ends = now + min(outage.retry_after, MAX_RETRY_AFTER)

    def _request_round(self) -> int:
        """The number of the first round that will cover every span that has ended so far."""
        with self._lock:
            number = self._rounds_started + 1
        self._wake.set()
        return number

    def force_flush(self, timeout_millis: float = 30_000) -> bool:
        """Wait for the ended spans to be sent, but not through an outage, which would slow every caller."""
        if self._thread is None:
            return True
        number = self._request_round()
        with self._lock:
            if not self._round_ended.wait_for(
                lambda: self._last_full_round >= number or self._outage, timeout_millis / 1000
            ):
                self._outage = _NO_ANSWER
            return self._last_full_round >= number

    def wait_until_sent(self, deadline: float, *, extend_by: float = 0) -> bool:
        """Wait through an outage too, until `deadline`, or until `extend_by` seconds after a batch was last taken."""
        if self._thread is None:
            return True
        started = time.monotonic()
        self._backoff_ends = 0.0
        number = self._request_round()
        with self._lock:
            while self._last_full_round < number:
                extended = min(self._last_progress + extend_by, started + LONGEST_EXIT_WAIT) if extend_by else 0
                remaining = max(deadline, extended) - time.monotonic()
                if remaining <= 0:
                    self._outage = self._outage or _NO_ANSWER
                    return False
                self._round_ended.wait(min(remaining, INTERVAL))
                self._backoff_ends = min(self._backoff_ends, time.monotonic() + INTERVAL)
        return True

    def warn_of_trouble(self) -> None:
        self._losses.warn_if_due(self._unsent_spans, self._outage, urgent=True)

    def begin_last_round(self) -> None:
        """Send now, even against a Retry-After, since the spans would otherwise be lost."""
        self._backoff_ends = self._retry_after_ends = 0.0
        self._wake.set()

    def report_unsent(self, deadline: float) -> None:
        """Wait for the spans to be sent, and report those that are not as dropped. No span is waited for twice."""
        if not self._reported_unsent or self._unsent_spans > self._reported_unsent:
            self.wait_until_sent(deadline, extend_by=EXIT_WAIT)
        with self._lock:
            if self._unsent_spans > self._reported_unsent:
                self._losses.add(self._unsent_spans - self._reported_unsent, self._outage or _NO_ANSWER)
                self._reported_unsent = self._unsent_spans
        self._losses.warn_of_dropped()

    def stop(self) -> None:
        """Send what can be sent, and end the thread."""
        send_or_report([self])
        self._stopped = True


def send_or_report(queues: Sequence[ExportQueue]) -> None:
    """The queues' last chance to send. They share one wait, and then report what is left."""
    deadline = time.monotonic() + EXIT_WAIT
    for queue in queues:
        queue.begin_last_round()
    for queue in queues:
        queue.report_unsent(deadline)


def is_exported(span: "ReadableSpan") -> bool:
    identity = span.context
    return identity is not None and identity.trace_flags.sampled and identity.trace_id != _SENDING_TRACE_ID


def attributes_of(span: "ReadableSpan") -> dict[str, Any]:
    """A plain copy, which is several times quicker to walk than OTel's own mapping."""
    attributes: Any = span.attributes or {}
    copied: dict[str, Any] = attributes.copy()
    return copied


def _estimate_bytes(span: "ReadableSpan") -> int:
    values = [span.name, *attributes_of(span).values()]
    for event in span.events:
        values += (event.attributes or {}).values()
    size = _SPAN_OVERHEAD
    for value in values:
        if type(value) is str:
            size += len(value) if value.isascii() else len(value.encode(errors="replace"))
        elif type(value) is not int:
            size += len(repr(value))
    return size


def _stop_tracing_this_thread() -> None:
    unsampled = trace.NonRecordingSpan(trace.SpanContext(_SENDING_TRACE_ID, 1, is_remote=False))
    quiet = trace.set_span_in_context(unsampled)
    # A sampler may ignore the unsampled parent, so OTel's private switch is set too, in versions that have it.
    if switch := getattr(context, "_SUPPRESS_INSTRUMENTATION_KEY", None):
        quiet = context.set_value(switch, True, quiet)
    context.attach(quiet)
