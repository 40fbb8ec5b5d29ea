"""Choosing the traces that a report or a script asks for."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from agent_trace.analysis.filters import TraceFilter
from agent_trace.analysis.summaries import SORT_KEYS, Summaries, brief_tree, score_order, summarise
from agent_trace.analysis.tree import Tree
from agent_trace.spans import Trace, ViewerError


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


def worst_first(traces: Iterable[Trace], figure: str) -> list[Trace]:
    """By `duration`, `tokens`, `cost`, `score` (each trace's lowest) or `score:NAME`."""
    column, _, name = figure.lower().partition(":")
    if column != "score" and figure.lower() not in ("duration", "tokens", "cost"):
        raise ViewerError(f"cannot sort by {figure!r}. Use duration, tokens, cost, score or score:NAME.")
    summaries = {trace: summarise(brief_tree(trace), with_text=False) for trace in traces}
    if column != "score":
        return sorted(summaries, key=lambda trace: SORT_KEYS[column](summaries[trace]), reverse=True)
    names = {each.name.lower() for summary in summaries.values() for each in summary.scores}
    if name and summaries and name not in names:
        raise ViewerError(f"no trace has the score {name!r}. They have: {', '.join(sorted(names)) or 'none'}.")
    return sorted(summaries, key=lambda trace: score_order(summaries[trace], name))
