"""Where a queue sends its spans, and the ways in which that can fail."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan
    from opentelemetry.sdk.trace.export import SpanExporter

_FAILURES_BEFORE_REFUSAL = 5

# What a destination takes. A score travels as a span of no length, and is encoded as a log record.
Cargo = Literal["spans", "scores"]


class Unavailable(Exception):
    """An outage: the batch waits and is sent again, after `retry_after` seconds if the destination said so."""

    def __init__(self, cause: str, retry_after: float = 0) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


class Refused(Exception):
    """Sending again would not help: `count` spans of the batch are dropped, or else all of them."""

    def __init__(self, cause: str, count: int | None = None) -> None:
        super().__init__(cause)
        self.count = count


class TooLarge(Exception):
    """The batch may be taken in smaller parts."""


class Destination:
    """Takes batches of spans, one at a time, on its queue's thread."""

    name: str
    cargo: Cargo = "spans"
    max_batch_spans = 1_000

    def send(self, spans: Sequence["ReadableSpan"]) -> None:
        """Deliver the spans, or raise `Unavailable`, `Refused` or `TooLarge`."""
        raise NotImplementedError

    def after_fork(self) -> None:
        """Stop using the files and connections that belong to the parent process."""

    def shutdown(self) -> None:
        """The process is ending."""


class ExporterDestination(Destination):
    """An OTel exporter, which does not say why it failed.

    A failure counts as an outage, unless the same batch keeps failing while others get through.
    """

    def __init__(self, exporter: "SpanExporter") -> None:
        self.name = type(exporter).__name__
        self._exporter = exporter
        self._successes = 0
        # For each failing batch, by its first span's id: the values that `_successes` had when it failed.
        self._failures: dict[int, set[int]] = {}

    def send(self, spans: Sequence["ReadableSpan"]) -> None:
        batch_id = spans[0].context.span_id
        failures = self._failures.pop(batch_id, set())
        cause = self._export(spans)
        if cause is None:
            self._successes += 1
            return
        failures.add(self._successes)
        if len(failures) >= _FAILURES_BEFORE_REFUSAL:
            raise Refused(cause)
        self._failures[batch_id] = failures
        raise Unavailable(cause)

    def _export(self, spans: Sequence["ReadableSpan"]) -> str | None:
        """The cause of the failure, if there was one."""
        from opentelemetry.sdk.trace.export import SpanExportResult

        try:
            return "the exporter failed" if self._exporter.export(spans) is SpanExportResult.FAILURE else None
        except Exception as error:
            return f"{type(error).__name__}: {error}"

    def shutdown(self) -> None:
        if hasattr(self._exporter, "shutdown"):
            self._exporter.shutdown()
