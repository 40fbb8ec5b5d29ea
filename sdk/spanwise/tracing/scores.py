"""Scores: what a person or a program thought of a run, as `gen_ai.evaluation.result` log records."""

import math
import re
import time
from functools import cache
from typing import TYPE_CHECKING, Any

from opentelemetry import trace

from spanwise.items import encodable
from spanwise.tracing import content
from spanwise.tracing.provider import current_diversion, logger

if TYPE_CHECKING:
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import ReadableSpan

# What the viewer's `score:` filter can name.
_NAME = r"\w[\w.-]{0,63}"
MAX_EXPLANATION = 16_000


def record_score(trace_id: str | None, name: str, value: bool | float, explanation: str | None = None) -> None:
    """Score a run, from any process: `record_score(result.trace_id, "helpful", False, "Wrong price.")`.

    The score goes to the trace directory, and to OTLP with `OTEL_LOGS_EXPORTER=otlp`. It is delivered as spans are.

    Args:
        trace_id: The run's. It is None when tracing is off, and nothing is then recorded.
        name: Up to 64 letters, digits, `_`, `.` and `-`. A later score replaces an earlier one of the same name.
        value: A flag, which counts as 1 or 0, or a number. Higher is better.
        explanation: Why. It is content, so it is kept only while content is captured, and `redact` sees it.
    """
    record_span_score(trace_id, None, name, value, explanation)


def record_span_score(
    trace_id: str | None, span_id: str | None, name: str, value: bool | float, explanation: str | None
) -> None:
    """`record_score`, for a caller that also knows the span of the run."""
    from spanwise.tracing import score_delivery

    check_name(name)
    number = to_number(value)
    if not isinstance(explanation, str | None):
        raise TypeError(f"The explanation must be a string, not {type(explanation).__name__}.")
    if trace_id is None:
        _warn_once("A score was not recorded, since its run has no trace. Call configure_tracing() before the run.")
        return
    if not (isinstance(trace_id, str) and re.fullmatch(r"[0-9a-fA-F]{32}", trace_id) and int(trace_id, 16)):
        raise ValueError(f"trace_id must be the 32 hex digits of a run's trace_id, not {trace_id!r:.80}.")
    diversion = current_diversion.get()
    if explanation and not content.capturing(diversion):
        _warn_once("Scores are recorded without explanations, which need configure_tracing(capture_content=True).")
        explanation = None
    score = new_score(trace_id, name, number, explanation, score_delivery.resource(), span_id=span_id)
    if diversion:
        diversion.add_score(score)
    else:
        score_delivery.deliver(score)


def check_name(name: object) -> str:
    if not (isinstance(name, str) and re.fullmatch(_NAME, name)):
        raise ValueError(f"A score's name must be 1 to 64 letters, digits, '_', '.' or '-', and not {name!r:.80}.")
    return name


def to_number(value: Any) -> float:
    # numpy's strings can be converted too.
    if isinstance(value, str) or not hasattr(value, "__float__"):
        raise TypeError(f"A score must be True, False or a number, not {type(value).__name__}.")
    if not math.isfinite(number := float(value)):
        raise ValueError(f"A score must be a finite number, not {number}.")
    return number


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)


def new_score(
    trace_id: str,
    name: str,
    value: float | None,
    explanation: str | None,
    resource: "Resource",
    *,
    span_id: str | None = None,
    error: str | None = None,
    scorer_version: str | None = None,
) -> "ReadableSpan":
    """A score in the shape of a span, so that spans' queues can carry it. Destinations encode it as a log record."""
    from opentelemetry.sdk.trace import ReadableSpan

    redacted = explanation and content.guarded(lambda redact: content.redact_text(encodable(explanation), redact))
    attributes = {
        "gen_ai.evaluation.name": name,
        "gen_ai.evaluation.score.value": value,
        "gen_ai.evaluation.explanation": redacted[:MAX_EXPLANATION] if redacted else None,
        "error.type": error,
        "spanwise.eval.scorer_version": scorer_version,
    }
    known = {key: given for key, given in attributes.items() if given is not None}
    scored = trace.SpanContext(int(trace_id, 16), int(span_id or "0", 16), is_remote=True)
    return ReadableSpan("gen_ai.evaluation.result", scored, None, resource, known, start_time=time.time_ns())
