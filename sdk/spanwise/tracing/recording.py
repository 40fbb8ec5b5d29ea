"""What an evaluation records: spans with their content, held apart from all that the application has set up."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanLimits, SpanProcessor, Tracer, sampling
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from spanwise.items import encodable, to_json
from spanwise.tracing import content
from spanwise.tracing.directory import TraceFile
from spanwise.tracing.otlp_json import encode_line, encode_scores_line
from spanwise.tracing.provider import SCOPE, Diversion, current_diversion
from spanwise.tracing.scores import new_score
from spanwise.tracing.span import Span

_RESOURCE = Resource({"service.name": "spanwise-eval"})
_SCOPE = InstrumentationScope(SCOPE)
# Recorded but not sampled, so that other libraries and services export no child spans of their own.
_SAMPLER = sampling.StaticSampler(sampling.Decision.RECORD_ONLY)
# The application's limits are meant for its backend, and here would cut the answers that scorers read.
_NO_LIMITS = SpanLimits(*[SpanLimits.UNSET] * 8)


class _UnseededIds(IdGenerator):
    """OTel's come from the `random` module. A script that seeds it would give a resumed evaluation its old ids."""

    def generate_span_id(self) -> int:
        return int.from_bytes(os.urandom(8)) or 1

    def generate_trace_id(self) -> int:
        return int.from_bytes(os.urandom(16)) or 1


class Recording(SpanProcessor):
    """The spans and scores of one piece of work, in memory until they are taken."""

    def __init__(self) -> None:
        self._spans: list[ReadableSpan] = []
        self._scores: list[ReadableSpan] = []
        self._is_closed = False
        # The tracer is made directly, because a provider would obey OTEL_SDK_DISABLED.
        arguments: Any = (_SAMPLER, _RESOURCE, self, _UnseededIds(), None, _NO_LIMITS, _SCOPE)
        self._diversion = Diversion(Tracer(*arguments), self._keep_score)

    def on_end(self, span: ReadableSpan) -> None:
        if not self._is_closed:
            self._spans.append(span)

    def _keep_score(self, score: ReadableSpan) -> None:
        if not self._is_closed:
            self._scores.append(score)

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """All that starts in this block is recorded here alone. What outlives the block is recorded nowhere."""
        token = current_diversion.set(self._diversion)
        try:
            with trace.use_span(trace.INVALID_SPAN):
                yield
        finally:
            self._is_closed = True
            current_diversion.reset(token)

    @property
    def span_count(self) -> int:
        return len(self._spans)

    def take_spans(self, trace_id: str | None = None) -> bytes:
        """One trace's spans, or all that are left, as a line of OTLP JSON. Empty if there are none."""
        wanted = trace_id and int(trace_id, 16)
        taken = [span for span in self._spans if wanted in (None, span.context.trace_id)]
        self._spans = [span for span in self._spans if wanted not in (None, span.context.trace_id)]
        return encode_line(taken) if taken else b""

    def add_score(
        self, trace_id: str, name: str, value: float | None, explanation: str | None, error: str | None, version: str
    ) -> None:
        self._scores.append(
            new_score(trace_id, name, value, explanation, _RESOURCE, error=error, scorer_version=version)
        )

    def take_scores(self) -> bytes:
        """As a line of OTLP JSON. Empty if there are none."""
        taken, self._scores = self._scores, []
        return encode_scores_line(taken) if taken else b""


class Folder:
    """A trace directory that is written at once and never pruned. Writing raises OSError."""

    def __init__(self, path: Path) -> None:
        self._spans, self._scores = TraceFile(path, "otlp"), TraceFile(path, "scores")

    def write(self, *, spans: bytes = b"", scores: bytes = b"") -> None:
        if spans:
            self._spans.append(spans)
        if scores:
            self._scores.append(scores)


def case_span(
    *,
    evaluation: str,
    version: str,
    runs: int,
    scorers: Sequence[str],
    case_id: str,
    digest: str,
    repeat: int,
    expected: Any,
    metadata: Any,
) -> Span:
    """The root of one run of a case. `expected` and `metadata` are plain JSON values."""
    attributes = {
        "spanwise.type": "custom",
        "spanwise.eval.name": evaluation,
        "spanwise.eval.version": version,
        "spanwise.eval.runs": runs,
        "spanwise.eval.scorers": scorers,
        "spanwise.eval.case": encodable(case_id),
        "spanwise.eval.case_digest": digest,
        "spanwise.eval.repeat": repeat,
    }
    span = Span(f"case {encodable(case_id)}", attributes, parent=Context())
    span.set_known({"spanwise.eval.expected": _redacted(expected), "spanwise.eval.metadata": _redacted(metadata)})
    return span


def scorer_span(name: str, scored_trace_id: str) -> Span:
    """The root of whatever a scorer runs."""
    attributes = {"spanwise.type": "custom", "spanwise.eval.scored_trace": scored_trace_id}
    return Span(f"scorer {name}", attributes, parent=Context())


def _redacted(value: Any) -> str | None:
    if value is None:
        return None
    text: str | None = content.guarded(
        lambda redact: content.redact_text(to_json(content.redact_values(value, redact)), redact)
    )
    return text
