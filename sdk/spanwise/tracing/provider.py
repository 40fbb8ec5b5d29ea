"""Which tracer our spans go to, and the processors that we add to its provider."""

import logging
import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakSet

from opentelemetry import trace
from opentelemetry.context import Context

from spanwise.tracing.export_queue import ExportQueue, send_or_report

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan, Span, TracerProvider

SCOPE = "spanwise"
logger = logging.getLogger("spanwise.tracing")


class Diversion(NamedTuple):
    """Takes spans and scores, with their content, in place of all that the application has set up."""

    tracer: trace.Tracer
    add_score: Callable[["ReadableSpan"], None]


# Set while an evaluation runs a case or a scorer. Tasks, sub-agents and tools' threads inherit it.
current_diversion: ContextVar[Diversion | None] = ContextVar("spanwise_diversion", default=None)


class Dispatcher:
    """The one processor that we add to a provider. Providers cannot remove processors, and this can."""

    def __init__(self) -> None:
        self.processors: tuple[Any, ...] = ()
        # For each hook that has been called: the processors that have it, each with its bound method.
        self._methods: dict[str, list[tuple[object, Callable[..., object]]]] = {}
        self._failed: set[int] = set()
        self._lock = threading.RLock()

    def replace(self, outdated: Sequence[object], added: Sequence[object]) -> None:
        """Swap processors in one step, so that no span falls between them."""
        gone = set(map(id, outdated))
        with self._lock:
            self.processors = (*(other for other in self.processors if id(other) not in gone), *added)
            self._methods = {}
            self._failed -= gone
        # Join now, so that the application's own spans arrive before any of ours has started.
        current_tracer()

    def add(self, processor: object) -> None:
        self.replace([], [processor])

    def remove(self, processor: object) -> None:
        self.replace([processor], [])

    def takes_spans(self) -> bool:
        """False if its processors only carry scores, or wait for others' spans."""
        takers = (one for one in self.processors if hasattr(one, "on_end"))
        return any(not isinstance(one, ExportQueue) or one.destination.cargo == "spans" for one in takers)

    def queues(self) -> list[ExportQueue]:
        return [processor for processor in self.processors if isinstance(processor, ExportQueue)]

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        for queue in self.queues():
            queue.after_fork()

    def _call(self, hook: str, *arguments: Any, **keywords: Any) -> bool:
        methods = self._methods
        if hook not in methods:
            methods[hook] = [(one, getattr(one, hook)) for one in self.processors if hasattr(one, hook)]
        succeeded = True
        for processor, method in methods[hook]:
            try:
                succeeded &= method(*arguments, **keywords) is not False
            except Exception:
                succeeded = False
                if id(processor) not in self._failed:
                    self._failed.add(id(processor))
                    logger.exception("The tracer %r raised. Its later errors are not logged.", processor)
        return succeeded

    def on_start(self, span: "Span", parent_context: Context | None = None) -> None:
        self._call("on_start", span, parent_context)

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return self._call("force_flush", timeout_millis)

    def shutdown(self) -> None:
        send_or_report(self.queues())

    def __getattr__(self, hook: str) -> Callable[..., bool]:
        """Pass on `on_end`, and any other hook that this version of OTel gives its processors."""
        from opentelemetry.sdk.trace import SpanProcessor

        if not hasattr(SpanProcessor, hook):
            raise AttributeError(hook)
        forward = partial(self._call, hook)
        setattr(self, hook, forward)
        return forward


dispatcher = Dispatcher()
_joined: WeakSet[trace.TracerProvider] = WeakSet()
_private: "TracerProvider | None" = None
# The global provider and our processors when last seen, and the tracer that they gave.
_resolved: tuple[trace.TracerProvider | None, tuple[Any, ...], trace.Tracer | None] = (None, (), None)
_resolving = threading.RLock()


def application_provider() -> trace.TracerProvider | None:
    provider = trace.get_tracer_provider()
    return None if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider) else provider


def current_tracer() -> trace.Tracer | None:
    """None when spans would go nowhere. The application may set its provider at any time, so ask for each span."""
    global _resolved
    provider, processors = trace.get_tracer_provider(), dispatcher.processors
    last_provider, last_processors, tracer = _resolved
    if last_provider is not provider or last_processors is not processors:
        with _resolving:
            tracer = _resolve(bool(processors))
            _resolved = (provider, processors, tracer)
    return tracer


def _resolve(has_processors: bool) -> trace.Tracer | None:
    global _private
    provider = application_provider()
    if provider is None:
        if not dispatcher.takes_spans():
            return None
        from opentelemetry.sdk.trace import TracerProvider

        # Not made global: that can be done only once, and is the application's to do.
        provider = _private = _private or TracerProvider(shutdown_on_exit=False)
    if has_processors and provider not in _joined:
        _joined.add(provider)
        if hasattr(provider, "add_span_processor"):
            provider.add_span_processor(dispatcher)
        else:
            logger.warning("%s takes no span processors, so spans go only to it.", type(provider).__name__)
    return provider.get_tracer(SCOPE)
