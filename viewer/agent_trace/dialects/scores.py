"""Scores, which are log records in OpenTelemetry's GenAI conventions."""

from collections.abc import Iterable

from msgspec import Struct

from agent_trace.dialects.content import finite
from agent_trace.spans import LogData, Trace, read_logs
from agent_trace.text import as_text

EVENT = "gen_ai.evaluation.result"


class Evaluation(Struct, frozen=True):
    """One recorded score. It has a number in `value`, a word in `label`, or the `error` that its scorer raised.

    `scorer_version` tells one edition of a spanwise scorer's code from another.
    """

    name: str
    value: float | None
    label: str | None
    explanation: str | None
    error: str | None
    span_id: str | None
    scorer_version: str | None

    @property
    def score(self) -> float | str | None:
        """The value, or else the label."""
        return self.label if self.value is None else self.value

    def __str__(self) -> str:
        shown = " ".join(filter(None, ("" if self.value is None else f"{self.value:.4g}", self.label)))
        return f"{self.name}={shown or 'not scored'}"


def evaluations(trace: Trace) -> list[Evaluation]:
    """Oldest first."""
    return list(map(_evaluation, read_logs([log for log in trace.all_logs() if log.event_name == EVENT])))


def latest(recorded: Iterable[Evaluation]) -> dict[str, Evaluation]:
    """A later score replaces an earlier one of the same name."""
    return {each.name: each for each in recorded}


def _evaluation(log: LogData) -> Evaluation:
    attributes = log.event.attributes
    return Evaluation(
        as_text(attributes.get("gen_ai.evaluation.name")) or "unnamed",
        finite(attributes.get("gen_ai.evaluation.score.value")),
        as_text(attributes.get("gen_ai.evaluation.score.label")) or None,
        as_text(attributes.get("gen_ai.evaluation.explanation")) or None,
        as_text(attributes.get("error.type")) or None,
        log.span_id or None,
        as_text(attributes.get("spanwise.eval.scorer_version")) or None,
    )
