"""Sends spans to a processor, an exporter or a plain object of the application's."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from spanwise.tracing import flushing, lifecycle
from spanwise.tracing.destination import ExporterDestination
from spanwise.tracing.export_queue import ExportQueue
from spanwise.tracing.plain_tracer import PlainTracer, PlainTracerProcessor
from spanwise.tracing.provider import dispatcher

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import SpanProcessor
    from opentelemetry.sdk.trace.export import SpanExporter

_MISSPELLING_CLOSENESS = 0.85


def register_global_tracer(tracer: "SpanProcessor | SpanExporter | PlainTracer") -> Callable[[], None]:
    """Send every span to `tracer` too, until the returned function is called, which also flushes it.

    `tracer` is an OTel `SpanProcessor` or `SpanExporter`, or an object with `event(e)` and optionally `start(e)`,
    which get a `TraceEvent`. One that is still registered at exit is flushed and shut down.
    """
    processor = _as_processor(tracer)
    dispatcher.add(processor)
    lifecycle.prepare_for_exit()

    def unregister() -> None:
        if any(other is processor for other in dispatcher.processors):
            dispatcher.remove(processor)
            flushing.flush_removed(processor)

    return unregister


def _as_processor(tracer: Any) -> object:
    from opentelemetry.sdk.trace import SpanProcessor
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    if hasattr(tracer, "on_end"):
        _check_hooks(tracer, ("on_start", "on_end", "force_flush", "shutdown"), SpanProcessor)
        return tracer
    if isinstance(tracer, InMemorySpanExporter):
        # Tests read it straight after a run, and it cannot block.
        return SimpleSpanProcessor(tracer)
    if hasattr(tracer, "export"):
        _check_hooks(tracer, ("export", "shutdown"), SpanExporter)
        return ExportQueue(ExporterDestination(tracer))
    if hasattr(tracer, "event"):
        _check_hooks(tracer, ("start", "event"), object)
        return PlainTracerProcessor(tracer)
    raise TypeError("A tracer must be a SpanProcessor, a SpanExporter, or an object with a sync event(e).")


def _check_hooks(tracer: Any, hooks: tuple[str, ...], base: type) -> None:
    """Refuse a tracer whose methods would never run."""
    if isinstance(tracer, type) and any(inspect.isfunction(vars(tracer).get(hook)) for hook in hooks):
        raise TypeError(f"Register an instance of {tracer.__name__}, not the class.")
    owner = type(tracer)
    methods = [name for name in dir(owner) if not name.startswith("_") and callable(getattr(owner, name, None))]
    for hook in hooks:
        if inspect.iscoroutinefunction(getattr(tracer, hook, None)):
            raise TypeError(f"{owner.__name__}.{hook} must be sync, since nothing awaits it.")
        if getattr(owner, hook, None) is getattr(base, hook, None):
            for name in methods:
                if name not in hooks and _is_misspelling(name, hook):
                    raise TypeError(f"{owner.__name__}.{name} would never be called. Did you mean {hook}?")


def _is_misspelling(name: str, hook: str) -> bool:
    from difflib import SequenceMatcher

    return (
        name == f"on_{hook}"
        or sorted(name) == sorted(hook)
        or SequenceMatcher(None, name.lower(), hook).ratio() >= _MISSPELLING_CLOSENESS
    )
