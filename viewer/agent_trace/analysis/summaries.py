"""What the list of traces shows of each, and sorts and filters by."""

import math
import time
from collections.abc import Callable, Container, Sequence
from functools import lru_cache
from typing import Any

from msgspec import Struct

from agent_trace import text
from agent_trace.analysis.conversation import Conversations
from agent_trace.analysis.findings import root_cause
from agent_trace.analysis.transcript import question
from agent_trace.analysis.tree import Tree
from agent_trace.dialects import scores
from agent_trace.dialects.scores import Evaluation
from agent_trace.nodes import STEPS
from agent_trace.spans import Kind, Trace, Usage, combined

# The least worrying first.
STATUSES = ("ok", "running", "cancelled", "recovered", "unfinished", "error")


class Summary(Struct, gc=False):
    """`input` and `error` take longer to find, and are None until they are asked for."""

    version: int
    made_at: float
    name: str
    status: str
    duration: int
    usage: Usage
    lacks_tokens: bool
    lacks_cost: bool
    steps: frozenset[tuple[Kind, str]]
    scores: tuple[Evaluation, ...]
    input: str | None = None
    error: str | None = None


def brief_tree(trace: Trace) -> Tree:
    return Tree(trace, brief=True)


@lru_cache(maxsize=256)
def _interned(steps: frozenset[tuple[Kind, str]]) -> frozenset[tuple[Kind, str]]:
    """The same instance for equal sets, which saves memory."""
    return steps


class Summaries:
    """Made when first asked for, and again once the trace has changed."""

    def __init__(self, tree_of: Callable[[Trace], Tree] = brief_tree) -> None:
        self.known: dict[Trace, Summary] = {}
        self._tree_of = tree_of

    def is_current(self, trace: Trace, with_text: bool) -> bool:
        summary = self.known.get(trace)
        if summary is None or summary.version != trace.version or (with_text and summary.input is None):
            return False
        return summary.status not in ("running", "unfinished") or time.monotonic() - summary.made_at < 1

    def of(self, trace: Trace, with_text: bool = False) -> Summary:
        if self.is_current(trace, with_text) and (summary := self.known.get(trace)):
            return summary
        self.known[trace] = summary = summarise(self._tree_of(trace), with_text)
        return summary

    def keep_only(self, trace_ids: Container[str]) -> None:
        self.known = {trace: summary for trace, summary in self.known.copy().items() if trace.trace_id in trace_ids}

    def of_conversation(self, traces: Sequence[Trace], with_text: bool = False) -> Summary:
        """One summary of a conversation's traces, oldest first: the first input, the worst status and the sums."""
        parts = [self.of(trace) for trace in traces]
        worst = max(range(len(parts)), key=lambda index: STATUSES.index(parts[index].status))
        return Summary(
            version=sum(part.version for part in parts),
            made_at=time.monotonic(),
            name=parts[0].name,
            status=parts[worst].status,
            duration=sum(part.duration for part in parts),
            usage=combined([part.usage for part in parts]),
            lacks_tokens=any(part.lacks_tokens for part in parts),
            lacks_cost=any(part.lacks_cost for part in parts),
            steps=frozenset(),
            scores=tuple(scores.latest(each for part in parts for each in part.scores).values()),
            input=self.of(traces[0], with_text).input,
            error=self.of(traces[worst], with_text).error,
        )


def summarise(tree: Tree, with_text: bool) -> Summary:
    steps = {(node.kind, node.label) for node in tree.nodes if node.kind in STEPS}
    if tree.shared_runs or not tree.agents:
        steps |= {(Kind.AGENT, node.agent_name) for node in tree.nodes if node.agent_name}
    latest = tuple(scores.latest(scores.evaluations(tree.trace)).values()) if tree.trace.logs else ()
    duration = tree.end - tree.start
    summary = Summary(
        tree.version,
        time.monotonic(),
        tree.name,
        tree.status,
        duration,
        tree.usage,
        tree.lacks_tokens,
        tree.lacks_cost,
        _interned(frozenset(steps)),
        latest,
    )
    if with_text:
        conversations = Conversations(tree)
        summary.input = text.one_line(question(conversations) or "")
        summary.error = root_cause(conversations) if tree.status == "error" else ""
    return summary


def score_order(summary: Summary, name: str = "", descending: bool = False) -> float:
    """A key to sort by the score of this name, or else by the lowest. A trace without one comes last."""
    named = (each for each in summary.scores if name in ("", each.name.lower()))
    return min((each.value for each in named if each.value is not None), default=-math.inf if descending else math.inf)


SORT_KEYS: dict[str, Callable[[Summary], Any]] = {
    "duration": lambda summary: summary.duration,
    "tokens": lambda summary: summary.usage.tokens or 0,
    "cost": lambda summary: summary.usage.spent or 0,
    "status": lambda summary: STATUSES.index(summary.status),
    "name": lambda summary: summary.name.lower(),
    "input": lambda summary: (summary.input or "").lower(),
    "scores": score_order,
}
