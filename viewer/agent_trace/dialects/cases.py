"""The case that a spanwise evaluation ran in a trace. docs/trace-format.md describes the attributes."""

from typing import Any

from msgspec import Struct

from agent_trace.dialects.dialect import to_count
from agent_trace.spans import Trace
from agent_trace.text import as_text, parsed, parsed_any


class Case(Struct, frozen=True):
    """One run of a case. `expected` and `metadata` are None if it has none, and `repeat` counts from 1.

    `digest` changes with the case's input and `expected`. The rest describes the whole evaluation: its name, a
    digest of what it ran, how many runs it has when it is complete, and the scores that each run should get.
    """

    id: str
    repeat: int
    expected: Any
    metadata: Any
    digest: str
    evaluation: str
    version: str
    runs: int
    scorers: list[str]


def case_of(trace: Trace) -> Case | None:
    root = next((span for span in list(trace.spans.values()) if not span.parent_id), None)
    attributes = root.read().attributes if root and root.facts.from_spanwise else {}
    if "spanwise.eval.case" not in attributes:
        return None
    scorers = parsed(attributes.get("spanwise.eval.scorers"))
    return Case(
        id=as_text(attributes["spanwise.eval.case"]),
        repeat=to_count(attributes.get("spanwise.eval.repeat")) or 1,
        expected=parsed_any(attributes.get("spanwise.eval.expected")),
        metadata=parsed_any(attributes.get("spanwise.eval.metadata")),
        digest=as_text(attributes.get("spanwise.eval.case_digest")),
        evaluation=as_text(attributes.get("spanwise.eval.name")),
        version=as_text(attributes.get("spanwise.eval.version")),
        runs=to_count(attributes.get("spanwise.eval.runs")) or 0,
        scorers=list(map(as_text, scorers)) if isinstance(scorers, list) else [],
    )
