"""Spans for the application's own work."""

import functools
import inspect
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any, Self, TypeVar, cast

from opentelemetry import propagate, trace
from opentelemetry.context import Context

from spanwise.items import encodable
from spanwise.tracing.span import Span, user_attributes

_Function = TypeVar("_Function", bound=Callable[..., Any])


class TraceHandle:
    """A span to use with `with`, `async with`, as a decorator, or by hand until `end()`."""

    def __init__(self, start: Callable[[], Span]) -> None:
        self._start = start

    @functools.cached_property
    def _span(self) -> Span:
        # Started on first use, since a decorator must not start one where it is defined.
        return self._start()

    @property
    def trace_id(self) -> str | None:
        """The trace's id in hex, as `agent-trace --trace` and `record_score` take it. None while tracing is off."""
        return self._span.trace_id

    def set(self, attributes: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Add attributes, as in `span.set(order=42)` or `span.set({"shop.order": 42})`."""
        self._span.set_known(user_attributes({**(attributes or {}), **more}))

    def log(self, message: str, /, **attributes: Any) -> None:
        """Add an instant child span, named by `message`."""
        fields = {**user_attributes(attributes), "spanwise.type": "log"}
        Span(encodable(message), fields, parent=self._span.as_parent(), part_of=self._span).end()

    def end(self, error: BaseException | None = None) -> None:
        """End a span that no `with` block ends. Pass the exception to mark it as failed."""
        if error is not None:
            self._span.fail(error)
        self._span.end()

    def __enter__(self) -> Self:
        self._span.__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, stack: TracebackType | None) -> None:
        self._span.__exit__(kind, error, stack)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, stack: TracebackType | None) -> None:
        self.__exit__(kind, error, stack)

    def __call__(self, function: _Function) -> _Function:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("A span cannot stay current across a yield. Trace the code that consumes the generator.")

        @functools.wraps(function)
        def traced(*arguments: Any, **keywords: Any) -> Any:
            with self._start():
                return function(*arguments, **keywords)

        @functools.wraps(function)
        async def traced_async(*arguments: Any, **keywords: Any) -> Any:
            with self._start():
                return await function(*arguments, **keywords)

        return cast(_Function, traced_async if inspect.iscoroutinefunction(function) else traced)


def _custom(name: str, attributes: Mapping[str, Any], **options: Any) -> Span:
    return Span(encodable(name), {**user_attributes(attributes), "spanwise.type": "custom"}, **options)


def with_trace(name: str, /, **attributes: Any) -> TraceHandle:
    """A span for your own work, under the current span. Agents that run inside it become its children.

        with with_trace("checkout", order=42) as span:
            span.log("card accepted")

    It also works with `async with`, and as a decorator.
    """
    return TraceHandle(lambda: _custom(name, attributes))


def new_trace(name: str, /, **attributes: Any) -> TraceHandle:
    """Start a trace of its own now, linked to the current span: `with new_trace("nightly job"): ...`.

    Use it for work that outlives the request that began it. Outside a `with` block, call `end()` when it is done.
    """

    def start() -> Span:
        current = trace.get_current_span().get_span_context()
        root = trace.set_span_in_context(trace.INVALID_SPAN)
        return _custom(name, attributes, parent=root, links=[trace.Link(current)] if current.is_valid else [])

    handle = TraceHandle(start)
    handle.set()
    return handle


def continue_trace(method: str, route: str, headers: Mapping[str, str], request_id: str) -> TraceHandle:
    """The span of an HTTP request: under the current span if there is one, or else under its `traceparent`."""
    instrumented = trace.get_current_span().get_span_context().is_valid
    parent: Context | None = None if instrumented else propagate.extract(headers)
    kind = trace.SpanKind.INTERNAL if instrumented else trace.SpanKind.SERVER
    attributes = {"http.request.method": method, "http.route": route, "spanwise.request.id": request_id}
    return TraceHandle(lambda: _custom(f"{method} {route}", attributes, parent=parent, kind=kind))
