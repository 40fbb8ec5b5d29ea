"""A span in its place in a tree."""

from __future__ import annotations

import time
from collections.abc import Iterator

from msgspec import Struct

from agent_trace.spans import NO_USAGE, SECOND, Facts, Gap, Kind, Span, Usage

STEPS = frozenset({Kind.AGENT, Kind.MODEL, Kind.TOOL})
# A running spanwise process touches its file of unfinished spans every second.
_STILL_RUNNING = 5 * SECOND


class Node(Struct, eq=False):
    """Its kind, label, times and usage begin as its span's, and may be corrected from the spans around it."""

    span: Span
    kind: Kind
    label: str
    start: int
    end: int
    reported: Usage
    children: list[Node]
    parent: Node | None = None
    step: Node | None = None  # the agent, model or tool that this span works for
    agent: Node | None = None  # the nearest agent above
    agent_name: str = ""  # the agent that this span is or works for; after a handoff, the one that took over
    twin: Node | None = None  # another span that recorded the same model call
    gap: Gap | None = None
    order: int = -1  # its position in `Tree.nodes`
    own: Usage = NO_USAGE  # counted on this span and no other
    # A brief tree leaves the rest unset.
    direct: Usage = NO_USAGE  # for an agent, that of all its spans but not its sub-agents'; otherwise `own`
    total: Usage = NO_USAGE  # that of the whole subtree
    size: int = 1  # how many nodes its subtree has
    parallel: bool = False
    reason: str = ""
    turn: int = 0

    def __repr__(self) -> str:
        return f"<{self.kind} {self.label}>"

    @property
    def duration(self) -> int:
        return self.end - self.start

    @property
    def unfinished(self) -> bool:
        return not self.span.end and self.span.origin is not None

    @property
    def inferred(self) -> bool:
        """The trace has no span for this agent run, but shows that it happened."""
        return self.span.origin is None and self.kind is Kind.AGENT

    @property
    def handoff(self) -> str:
        """The agent that took over with this call."""
        return self.span.facts.handoff if self.span.facts.handoff and self.status == "ok" else ""

    @property
    def status(self) -> str:
        if self.unfinished:
            return "running" if time.time_ns() - self.span.last_written < _STILL_RUNNING else "unfinished"
        if self.span.failed:
            return "error"
        return "cancelled" if self.span.facts.cancelled else "ok"

    def make_wrapper(self) -> None:
        self.kind, self.label = Kind.WRAPPER, self.span.facts.name


def stand_in(span_id: str, facts: Facts, start: int, end: int = 0) -> Node:
    """A node for which the trace has no span."""
    return Node(Span(span_id, "", start, end, False, facts), facts.kind, facts.label, start, end, NO_USAGE, [])


def ancestors(node: Node) -> Iterator[Node]:
    while node.parent:
        node = node.parent
        yield node
