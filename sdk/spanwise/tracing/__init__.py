"""The only package that knows OpenTelemetry or attribute names."""

from typing import TYPE_CHECKING

from spanwise.importing import on_first_use

if TYPE_CHECKING:
    from spanwise.tracing.configure import configure_tracing
    from spanwise.tracing.custom import TraceHandle, continue_trace, new_trace, with_trace
    from spanwise.tracing.flushing import flush_tracing
    from spanwise.tracing.plain_tracer import TraceEvent
    from spanwise.tracing.register import register_global_tracer
    from spanwise.tracing.scores import record_score
else:
    __getattr__ = on_first_use(
        __name__,
        {
            "spanwise.tracing.configure": ["configure_tracing"],
            "spanwise.tracing.custom": ["TraceHandle", "continue_trace", "new_trace", "with_trace"],
            "spanwise.tracing.flushing": ["flush_tracing"],
            "spanwise.tracing.plain_tracer": ["TraceEvent"],
            "spanwise.tracing.register": ["register_global_tracer"],
            "spanwise.tracing.scores": ["record_score"],
        },
    )

__all__ = [
    "TraceEvent",
    "TraceHandle",
    "configure_tracing",
    "continue_trace",
    "flush_tracing",
    "new_trace",
    "record_score",
    "register_global_tracer",
    "with_trace",
]
