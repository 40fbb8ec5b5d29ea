"""Choosing the traces that a report or a script asks for."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from agent_trace.analysis.filters import TraceFilter
from agent_trace.analysis.summaries import Summaries, brief_tree
from agent_trace.analysis.tree import Tree
from agent_trace.spans import Trace


class Selection:
    """The traces that pass a filter. Make it before loading anything, since a bad filter raises `ViewerError`."""

    def __init__(self, where: str | None) -> None:
        # The tree that the filter needed is also the one that the report needs next.
        self._tree_of = lru_cache(maxsize=1)(brief_tree)
        self._summaries = Summaries(self._tree_of)
        self._filter = TraceFilter(where or "", self._summaries)

    def traces(self, traces: Sequence[Trace], only_last: bool = False) -> Iterator[Trace]:
        for trace in reversed(traces) if only_last else traces:
            admitted = not self._filter.query or self._filter.admits(trace)
            self._summaries.known.clear()
            if admitted:
                yield trace
                if only_last:
                    return

    def brief_tree(self, trace: Trace) -> Tree:
        return self._tree_of(trace)
