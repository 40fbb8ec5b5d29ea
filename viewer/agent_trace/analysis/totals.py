"""Totals over traces, and by agent, model and tool."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from agent_trace.analysis.tree import Tree, own_time
from agent_trace.nodes import Node
from agent_trace.spans import Gap, Kind, Usage, combined

_AGENT, _MODEL, _TOOL = Kind.AGENT, Kind.MODEL, Kind.TOOL
_ADD_UP_EVERY = 200  # traces; until then their usage is kept in lists


class Call(NamedTuple):
    """What one row of the totals counts. After a handoff, each agent's part of the run is a call of that agent."""

    node: Node
    name: str
    duration: int
    own_time: int
    failed: bool


def calls(tree: Tree) -> Iterator[tuple[Node, str, int, int, bool]]:
    """The fields of each `Call`. Plain tuples are much quicker to make."""
    for node in tree.nodes:
        kind, duration = node.kind, node.end - node.start
        if kind is _TOOL:
            yield node, node.label, duration, own_time(node) if node.children else duration, node.span.failed
        elif kind is _MODEL:
            # Its span may have stayed open while the tools that it asked for ran.
            duration = own_time(node) if node.children else duration
            yield node, node.label, duration, duration, node.span.failed
        elif kind is _AGENT:
            if node in tree.shared_runs:
                yield from _parts(tree, node)
            else:
                yield node, node.label, duration, duration, node.span.failed


def _parts(tree: Tree, run: Node) -> Iterator[Call]:
    """A run with handoffs, as one call for each agent that had it."""
    steps = [step for step in tree.steps_under.get(run, ()) if step.kind is not _AGENT]
    name = steps[0].agent_name if steps else run.label
    start = reached = run.start
    for step in steps:
        if step.agent_name != name:
            yield Call(run, name, reached - start, reached - start, False)
            name, start = step.agent_name, reached
        reached = max(reached, min(step.end, run.end))
    yield Call(run, name, run.end - start, run.end - start, run.span.failed)


class Group:
    """The calls of one agent, model or tool. Its usage is its own, without sub-agents'."""

    def __init__(self) -> None:
        self.durations: list[int] = []
        self.own_time = 0
        self.errors = 0
        self.usages: list[Usage] = []

    @property
    def usage(self) -> Usage:
        return combined(self.usages)

    def percentile(self, share: float) -> int | None:
        """By nearest rank, so it is always a duration that occurred."""
        self.durations.sort()
        return self.durations[math.ceil(share * len(self.durations)) - 1] if self.durations else None


class Totals:
    def __init__(self, trees: Iterable[Tree]) -> None:
        self.traces = self.spans = self.unfinished_spans = self.error_spans = 0
        self.unpriced_calls = 0  # the trace has no cost for them
        self.estimated_calls = 0  # those of them that have an estimate
        self.gaps: Counter[Gap] = Counter()
        self.groups: dict[Kind, dict[str, Group]] = {kind: defaultdict(Group) for kind in (_AGENT, _MODEL, _TOOL)}
        # Adding up is costly, so it is done once for each pair of an agent and a model, and seldom.
        usages: dict[tuple[str, str | None], list[Usage]] = defaultdict(list)
        for tree in trees:
            self._add(tree)
            for node in tree.billed:
                usages[node.agent_name, node.label if node.kind is _MODEL else None].append(node.own)
                if node.own.cost is None:
                    self.unpriced_calls += 1
                    self.estimated_calls += node.own.estimated_cost is not None
            if not self.traces % _ADD_UP_EVERY:
                for each in usages.values():
                    if len(each) > 1:
                        each[:] = [combined(each)]
        sums = {key: combined(each) for key, each in usages.items()}
        self.usage = combined(list(sums.values()))
        for (agent, model), usage in sums.items():
            if agent:
                self.groups[_AGENT][agent].usages.append(usage)
            if model is not None:
                self.groups[_MODEL][model].usages.append(usage)

    def _add(self, tree: Tree) -> None:
        self.traces += 1
        self.spans += tree.span_count
        for node in tree.nodes:
            if node.span.failed:
                self.error_spans += 1
            if not node.span.end:
                self.unfinished_spans += node.unfinished
        for gap, nodes in tree.gaps.items():
            self.gaps[gap] += len(nodes)
        for node, name, duration, own, failed in calls(tree):
            group = self.groups[node.kind][name]
            group.durations.append(duration)
            group.own_time += own
            if failed:
                group.errors += 1

    @property
    def calls_left_out_of_cost(self) -> int:
        """0 if there is no cost at all, since then none can mislead."""
        return 0 if self.usage.spent is None else self.unpriced_calls - self.estimated_calls

    def calls(self, kind: Kind) -> int:
        return sum(len(group.durations) for group in self.groups[kind].values())

    def ranked(self, kind: Kind) -> list[tuple[str, Group]]:
        """Those that took the most time of their own first."""
        return sorted(self.groups[kind].items(), key=lambda entry: (-entry[1].own_time, entry[0]))
