"""Carries the current trace to another process, in headers."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from opentelemetry import context, propagate, trace


@contextmanager
def propagating_without_spans() -> Iterator[dict[str, str]]:
    """Yields the headers that continue the current trace. Inside, a library's own spans are not sampled.

    For a client whose span would repeat our tool span, and would quote the server's errors with capture off.
    """
    headers = trace_headers()
    current = trace.get_current_span().get_span_context()
    unsampled = trace.NonRecordingSpan(trace.SpanContext(current.trace_id or 1, current.span_id or 1, is_remote=False))
    token = context.attach(trace.set_span_in_context(unsampled))
    try:
        yield headers
    finally:
        context.detach(token)


def trace_headers() -> dict[str, str]:
    """The headers with which another process can continue the current trace."""
    headers: dict[str, str] = {}
    propagate.inject(headers)
    return headers


@contextmanager
def inside_trace(headers: Mapping[str, str]) -> Iterator[None]:
    """Spans in this block continue the trace of `trace_headers`, whatever is current. It adds no span of its own."""
    token = context.attach(propagate.extract(headers, context.Context()))
    try:
        yield
    finally:
        context.detach(token)
