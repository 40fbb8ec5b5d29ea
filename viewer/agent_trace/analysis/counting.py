"""Chooses the one span on which each token counts, and notes what the totals leave out."""

from collections import Counter

from msgspec.structs import replace

from agent_trace.analysis.prices import with_estimate
from agent_trace.nodes import Node
from agent_trace.spans import NO_USAGE, Gap, Kind, Usage

# Looking up an enum's member is slow, and the loops below run for every span.
_AGENT, _MODEL, _TOOL = Kind.AGENT, Kind.MODEL, Kind.TOOL
NO_USAGE_REPORTED = Gap("the totals leave out model calls that reported no usage")
UNKNOWN_DIALECT = Gap("the totals leave out what seems to be an agent's work, in a dialect that is not known")
_HALF_REPORTED = Gap("the totals leave out the input or the output of model calls that did not report it")
_CALLS_MISSING = Gap("an agent reports more tokens than the spans below it, so the totals may leave out calls")
_CACHE_APART = Gap("this SDK leaves cached tokens out of the input; they were added only where they exceed it")


class Count:
    """Sets the `own` usage of a tree's nodes, which are given parents first."""

    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = nodes
        self.billed: list[Node] = []  # the spans on which usage is counted
        self.gaps: dict[Gap, list[Node]] = {}
        self._count()

    @property
    def lacks_tokens(self) -> bool:
        """Whether the run may have used more tokens than were counted."""
        return any(gap.leaves_out for gap in self.gaps)

    def _count(self) -> None:
        """Choose the spans on which usage counts, note what the totals leave out, and give each span an end."""
        covered: set[Node | None] = set()  # they have usage below them
        uncounted = []  # they should have usage, and have none that could be read
        summing = []  # agents that report a sum of what is below them
        for node in reversed(self.nodes):
            usage, facts = node.reported, node.span.facts
            # Agents and wrappers often repeat the usage below them.
            if usage is not NO_USAGE and (node.kind is _MODEL or node not in covered):
                if usage.cache_read_tokens or usage.cache_write_tokens:
                    usage = self._with_cache_in_input(node)
                node.own = with_estimate(usage, facts) if usage.cost is None else usage
                self.billed.append(node)
                if (usage.input_tokens is None or usage.output_tokens is None) and _is_whole_call(node):
                    self.gaps.setdefault(_HALF_REPORTED, []).append(node)
                covered.add(node.parent)
            elif node.children and node in covered:
                covered.add(node.parent)
                if usage.input_tokens and node.kind is _AGENT and not facts.usage_may_be_cumulative:
                    summing.append(node)
                elif node.kind is _MODEL and any(child.kind is _TOOL for child in node.children):
                    uncounted.append(node)  # what is below it was used by the tools that it asked for
            elif facts.unread or node.kind is _MODEL:
                uncounted.append(node)
            if gap := node.gap or facts.gap:
                self.gaps.setdefault(gap, []).append(node)
            if node.end <= node.start:
                # An unfinished span lasts until it was last seen. One that ends before its start gets no duration.
                last_seen = [] if node.end else [node.span.last_written, *(child.end for child in node.children)]
                node.end = max([node.start, *last_seen])
        if uncounted:
            self._note_uncounted(uncounted)
        if summing and not self.lacks_tokens:
            self._check_sums(summing)

    def _check_sums(self, agents: list[Node]) -> None:
        """An agent that reports more than was counted below it made calls whose spans were lost, or never written."""
        counted: Counter[Node | None] = Counter()
        for node in reversed(self.nodes):
            counted[node.parent] += counted[node] + (node.own.input_tokens or 0)
        if short := [agent for agent in agents if (agent.reported.input_tokens or 0) > counted[agent]]:
            self.gaps[_CALLS_MISSING] = short

    def _with_cache_in_input(self, node: Node) -> Usage:
        """Some SDKs pass on Anthropic's and Bedrock's input, which is without the cached tokens."""
        usage = node.reported
        cached = (usage.cache_read_tokens or 0) + (usage.cache_write_tokens or 0)
        if usage.input_tokens is None or cached <= usage.input_tokens:
            return usage
        self.gaps.setdefault(_CACHE_APART, []).append(node)
        return replace(usage, input_tokens=usage.input_tokens + cached)

    def _note_uncounted(self, uncounted: list[Node]) -> None:
        """Note a gap in the totals for each of these, unless a span above it has reported its usage."""
        under_billed: set[Node] = set()
        for node in self.nodes:
            if not (parent := node.parent):
                continue
            # A model call's usage never includes that of the tools that ran inside its span.
            is_apart = parent.kind is _MODEL and node.kind is _TOOL
            if parent in under_billed or (parent.own is not NO_USAGE and not is_apart):
                under_billed.add(node)
        has_calls = any(node.kind is _MODEL for node in self.nodes)
        for node in uncounted:
            if node in under_billed:
                continue
            if node.kind is _MODEL:
                if node.status == "ok":
                    self.gaps.setdefault(NO_USAGE_REPORTED, []).append(node)
            elif node.span.facts.unread == "tokens" or not has_calls:
                self.gaps.setdefault(UNKNOWN_DIALECT, []).append(node)


def _is_whole_call(node: Node) -> bool:
    return node.kind is _MODEL and node.status == "ok"
