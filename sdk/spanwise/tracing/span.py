"""The base of all our spans: it never raises, and describes errors without quoting them unless content is captured."""

import asyncio
from collections.abc import Mapping, Sequence
from contextvars import Token
from types import TracebackType
from typing import Any, Self

import msgspec
from opentelemetry import context, trace
from opentelemetry.context import Context

from spanwise.errors import ModelError, ModelFailure
from spanwise.items import encodable
from spanwise.tracing import content, lifecycle
from spanwise.tracing.exceptions import describe_exception
from spanwise.tracing.provider import Diversion, current_diversion, current_tracer, logger

# A provider does not publish its limit on an attribute's length, so we learn it from the first value that it cuts.
_length_limits: dict[trace.Tracer | None, int] = {}


def without_none(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in attributes.items() if value is not None}


def user_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Values that every exporter can encode: one that it cannot would cost the whole batch."""
    return {key: _attribute(value) for key, value in attributes.items() if value is not None}


def _attribute(value: Any) -> Any:
    if isinstance(value, bool | float) or (isinstance(value, int) and abs(value) < 2**63):
        return value
    if isinstance(value, list | tuple):
        return [_attribute(element) for element in value]
    try:
        return encodable(str(value)[: content.FULL_BYTES // 4])
    except Exception:
        return f"<{type(value).__name__}>"


class Span:
    """Used in a `with` block, it is the current span there.

    A span that is `part_of` another goes where that one goes, from whichever task or thread it is started. So content
    that an evaluation captures cannot reach the application's exporters.
    """

    def __init__(
        self,
        name: str,
        attributes: Mapping[str, Any],
        *,
        parent: Context | None = None,
        kind: trace.SpanKind = trace.SpanKind.INTERNAL,
        links: Sequence[trace.Link] = (),
        start_time: int | None = None,
        part_of: "Span | None" = None,
    ) -> None:
        self.diversion: Diversion | None = part_of.diversion if part_of else current_diversion.get()
        self.otel: trace.Span = trace.INVALID_SPAN
        self.error_type: str | None = None
        self._truncated: tuple[str, ...] = ()
        self._token: Token[Context] | None = None
        self._tracer: trace.Tracer | None = None
        self._is_watched = False
        try:
            self._tracer = self.diversion.tracer if self.diversion else current_tracer()
            if self._tracer:
                self.otel = self._tracer.start_span(name, parent, kind, attributes, links, start_time)
                if not self.diversion and lifecycle.is_watching() and self.otel.is_recording():
                    self._is_watched = True
                    lifecycle.span_started(self, is_run=attributes.get("spanwise.type") == "agent")
        except Exception:
            logger.exception("Could not start a span.")
        self.recording = self.otel.is_recording()
        self._context: Context | None = None

    @property
    def span_id(self) -> str | None:
        return f"{self.otel.get_span_context().span_id:016x}" if self.recording else None

    @property
    def trace_id(self) -> str | None:
        trace_id = self.otel.get_span_context().trace_id
        return f"{trace_id:032x}" if trace_id else None

    def as_parent(self) -> Context:
        """The context in which a new span becomes this one's child."""
        return self._context or trace.set_span_in_context(self.otel)

    def set_known(self, attributes: Mapping[str, Any]) -> None:
        """Set the attributes whose value is not None."""
        if self.recording and (known := without_none(attributes)):
            self.otel.set_attributes(known)

    def set_content(self, key: str, value: Any, cap: int) -> None:
        """Set `value` as JSON, cut to `cap` bytes. The caller has already redacted it."""
        if value is not None and (fitted := content.guarded(lambda _: content.fit(value, cap))):
            self.set_fitted(key, *fitted)

    def set_fitted(self, key: str, encoded: str, was_cut: bool) -> None:
        """Set JSON text. It stays valid under the provider's length limit, which would cut it anywhere."""
        limit = _length_limits.get(self._tracer)
        if limit is not None and len(encoded) > limit:
            encoded, was_cut = content.fit(msgspec.json.decode(encoded), limit)[0], True
        self.otel.set_attribute(key, encoded)
        kept = getattr(self.otel, "attributes", {}).get(key, encoded)
        if limit is None and len(kept) < len(encoded):
            _length_limits[self._tracer] = len(kept)
            self.set_fitted(key, encoded, was_cut)
        elif was_cut:
            self._truncated += (key,)
            self.otel.set_attribute("spanwise.truncated", self._truncated)

    def fail(self, error: BaseException, error_type: str | None = None) -> None:
        if isinstance(error, asyncio.CancelledError | KeyboardInterrupt | GeneratorExit) and error_type is None:
            self.otel.set_attribute("spanwise.cancelled", True)
            return
        own_type = error.kind if isinstance(error, ModelFailure | ModelError) else type(error).__name__
        self.error_type = error_type or own_type
        if not self.recording:
            return
        event = describe_exception(error, content.capturing(self.diversion))
        self.otel.add_event("exception", event)
        self.otel.set_attribute("error.type", self.error_type)
        self.otel.set_status(trace.StatusCode.ERROR, event.get("exception.message"))

    def end(self, end_time: int | None = None) -> None:
        if not self.recording:
            return
        self.recording = False
        try:
            self.otel.end(end_time)
            if self._is_watched:
                lifecycle.span_ended(self)
        except Exception:
            logger.exception("Could not end a span.")

    def cancel(self, end_time: int) -> None:
        """End the span from outside, because the process is stopping. What its owner records later is ignored."""
        if self.recording:
            self.recording = False
            live, self.otel = self.otel, trace.NonRecordingSpan(self.otel.get_span_context())
            live.set_attribute("spanwise.cancelled", True)
            live.end(end_time)

    def __enter__(self) -> Self:
        if self.otel is not trace.INVALID_SPAN:
            self._context = trace.set_span_in_context(self.otel)
            self._token = context.attach(self._context)
        return self

    def __exit__(self, kind: object, error: BaseException | None, stack: TracebackType | None) -> None:
        if error is not None:
            self.fail(error)
        # Only a coroutine that is being garbage-collected gets GeneratorExit, and its context is gone by then.
        if self._token is not None and not isinstance(error, GeneratorExit):
            context.detach(self._token)
        self.end()
