"""A trace as a tree in which every token belongs to exactly one span. Nothing here recurses: trees can be deep."""

from bisect import bisect_right
from functools import cached_property
from operator import attrgetter

from agent_trace.analysis.counting import Count
from agent_trace.nodes import STEPS, Node, stand_in
from agent_trace.spans import NO_USAGE, SECOND, Facts, Kind, Trace, Usage, combined

# Looking up an enum's member is slow, and the loops below run for every span.
_AGENT, _MODEL, _TOOL = Kind.AGENT, Kind.MODEL, Kind.TOOL
_MISSING = Facts(Kind.MISSING, "parent not received", "parent not received")
# Most spans have no children, and share this empty list. So never append to it: give the node a new one.
_LEAF: list[Node] = []
_BY_START = attrgetter("start", "span.end", "span.span_id")


class Tree:
    """A `brief` tree has all that totals and filters need, and leaves out what only serves to draw it."""

    def __init__(self, trace: Trace, brief: bool = False) -> None:
        self.trace = trace
        self.version = trace.version
        self.by_id = {
            span.span_id: Node(span, span.facts.kind, span.facts.label, span.start, span.end, span.usage, _LEAF)
            for span in list(trace.spans.values())
        }
        self.span_count = len(self.by_id)
        self.roots = self._link()
        self.nodes = self._walk()
        self.shared_runs: set[Node] = set()  # agent runs in which another agent took over
        if self._assign_owners():
            self._merge_duplicate_steps()
            self._assign_owners()
        count = Count(self.nodes)
        self.billed, self.gaps, self.lacks_tokens = count.billed, count.gaps, count.lacks_tokens
        self.start = min([node.start for node in self.nodes])
        self.end = max([node.end for node in self.nodes])
        if not brief:
            self._number_turns()
            self._add_up()

    @cached_property
    def usage(self) -> Usage:
        return combined([node.own for node in self.billed])

    @cached_property
    def unpriced(self) -> list[Node]:
        """The spans that used tokens and have no cost, reported or estimated."""
        return [node for node in self.billed if node.own.spent is None and node.own.tokens]

    @property
    def lacks_cost(self) -> bool:
        """Whether the run may have cost more than `usage` has."""
        return self.lacks_tokens or bool(self.unpriced)

    def below(self, node: Node) -> list[Node]:
        """The node and its descendants, parents first."""
        return self.nodes[node.order : node.order + node.size]

    @cached_property
    def tops(self) -> list[Node]:
        """The outermost spans that really arrived."""
        return [top for root in self.roots for top in (root.children if root.kind is Kind.MISSING else [root])]

    @cached_property
    def agents(self) -> list[Node]:
        """The outermost agent runs, in start order. The sub-agents of one whose span has not arrived are not."""
        agents = [node for node in self.nodes if node.kind is _AGENT and not node.agent]
        if missing := {root for root in self.roots if root.kind is Kind.MISSING and len(root.children) > 1}:
            # A missing span was an agent's if it has both model calls and tools that belong to no other.
            for kind in (_MODEL, _TOOL):
                missing &= {self._root_of(node) for node in self.nodes if node.kind is kind and not node.step}
            agents = [agent for agent in agents if self._root_of(agent) not in missing]
        return sorted(agents, key=_BY_START)

    def _root_of(self, node: Node) -> Node:
        return self.roots[bisect_right(self.roots, node.order, key=attrgetter("order")) - 1]

    @cached_property
    def name(self) -> str:
        top = self.tops[0]
        if top.kind is Kind.WRAPPER or top.parent:
            return next((node.agent_name for node in self.nodes if node.agent_name), top.label)
        return top.label

    @cached_property
    def status(self) -> str:
        """`recovered` is a run that ended well although something in it failed."""
        open_states = {node.status for node in self.nodes if not node.span.end and node.unfinished}
        if open_states:
            return min(open_states)
        outcomes = {node.status for node in self.nodes if not node.step and self.decides_outcome(node)}
        for outcome in ("error", "cancelled"):
            if outcome in outcomes:
                return outcome
        return "recovered" if any(node.span.failed for node in self.nodes) else "ok"

    @cached_property
    def has_messages(self) -> bool:
        return any(node.kind is Kind.MESSAGE for node in self.nodes)

    def decides_outcome(self, node: Node) -> bool:
        """Whether the run fails if this span does: it is a root or an outermost agent, or stands in for both."""
        if node.parent is None or (node.step is None and node.kind is Kind.AGENT and self.agents):
            return True
        return node.parent.kind is Kind.MISSING and not self.agents and node is self._last_top

    @cached_property
    def _last_top(self) -> Node:
        return max(self.tops, key=attrgetter("end"))

    def _link(self) -> list[Node]:
        """Join each node to its parent, let dialects mend the shape, and return the roots."""
        roots, misshapen = [], []
        for node in sorted(self.by_id.values(), key=_BY_START):
            if node.span.facts.reshape:
                misshapen.append((node, node.span.facts.reshape))
            if parent_id := node.span.parent_id:
                parent = self.by_id.get(parent_id)
                if parent is None:
                    parent = self.by_id[parent_id] = stand_in(parent_id, _MISSING, node.start)
                    roots.append(parent)
                node.parent = parent
                if parent.children:
                    parent.children.append(node)
                else:
                    parent.children = [node]
            else:
                roots.append(node)
        for node, reshape in misshapen:
            if added := reshape(node):
                self.by_id[added.span.span_id] = added
        return roots

    def _walk(self) -> list[Node]:
        """Every node, parents first. Those that no root leads to are in a cycle, which is cut."""
        nodes: list[Node] = []
        self._descend(self.roots, nodes)
        if len(nodes) < len(self.by_id):
            for node in sorted(self.by_id.values(), key=_BY_START):
                if node.order < 0:
                    self.roots.append(_cut_cycle(node))
                    self._descend(self.roots[-1:], nodes)
        return nodes

    @staticmethod
    def _descend(roots: list[Node], nodes: list[Node]) -> None:
        stack = roots[::-1]
        while stack:
            node = stack.pop()
            node.order = len(nodes)
            nodes.append(node)
            if node.children:
                stack += node.children[::-1]

    def _assign_owners(self) -> bool:
        """Set each node's step and agent. True if a step is directly inside one of its own kind."""
        nested = False
        for node in self.nodes:
            kind, facts = node.kind, node.span.facts
            if parent := node.parent:
                step = parent if parent.kind in STEPS else parent.step
                if step and step.kind is kind:
                    nested = True
                elif step and kind is _TOOL and step.kind is _MODEL:
                    step = step.step  # some SDKs run a tool inside the span of the call that asked for it
                node.step = step
                node.agent = agent = parent if parent.kind is _AGENT else parent.agent
                if not agent:
                    node.agent_name = facts.agent or parent.agent_name
                elif facts.names_active_agent and facts.agent != agent.label:
                    node.agent_name = facts.agent
                    self.shared_runs.add(agent)
                else:
                    node.agent_name = parent.agent_name
            else:
                node.agent_name = facts.agent
            if kind is _AGENT:
                node.agent_name = node.label
        return nested

    def _merge_duplicate_steps(self) -> None:
        """Where instrumentation wrote two spans for one agent run, model call or tool, make one of them a wrapper."""
        working = {node.step for node in self.nodes if node.kind in (_MODEL, _TOOL)}
        inside: dict[Node, list[Node]] = {}
        for node in self.nodes:
            if node.step and node.step.kind is node.kind and not node.span.facts.from_spanwise:
                inside.setdefault(node.step, []).append(node)
        for outer, inners in sorted(inside.items(), key=lambda entry: -entry[0].order):
            if outer.kind is _MODEL:
                # Deeper spans were merged first, and those that are left stand for any that became a wrapper.
                inside[outer] = [call for each in inners for call in ([each] if each.kind is _MODEL else inside[each])]
                _merge_calls(outer, inside[outer])
                continue
            for inner in inners:
                if inner.kind is outer.kind and inner.label == outer.label:
                    inner.make_wrapper()
                elif inner.kind is _AGENT and not outer.span.facts.agent and outer not in working:
                    outer.make_wrapper()

    def _number_turns(self) -> None:
        """Attempts at one request share a turn. A span that names no agent belongs to the one that is active."""
        last_call: dict[Node | None, Node] = {}
        active: dict[Node | None, str] = {}
        for node in self.nodes:
            facts = node.span.facts
            if facts.names_active_agent:
                active[node.agent] = node.handoff or facts.agent
            elif facts.from_spanwise and node.parent is node.agent and node.kind is not _AGENT:
                node.agent_name = active.get(node.agent, node.agent_name)
            if node.kind is _MODEL:
                before = last_call.get(node.step)
                again = before is not None and before.span.failed and before.end <= node.start
                node.reason = facts.reason
                if before and again and not node.reason:
                    node.reason = "retry" if before.label == node.label else "fallback"
                previous_turn = before.turn if before else 0
                node.turn = facts.turn or (previous_turn if again else previous_turn + 1)
                last_call[node.step] = node

    def _add_up(self) -> None:
        """Set each node's `direct`, `total`, `size` and `parallel`."""
        direct: dict[Node, list[Usage]] = {}
        for node in reversed(self.nodes):
            if node.own is not NO_USAGE:
                node.direct = node.total = node.own
                if owner := node if node.kind is _AGENT else node.agent:
                    direct.setdefault(owner, []).append(node.own)
            if children := node.children:
                node.size += sum([child.size for child in children])
                usages = [each.total for each in (node, *children) if each.total is not NO_USAGE]
                if usages:
                    node.total = usages[0] if len(usages) == 1 else combined(usages)
                if len(children) > 1:
                    _mark_parallel(children)
        callers = {node.agent for node in self.nodes if node.kind is _AGENT}
        for agent, usages in direct.items():
            agent.direct = combined(usages) if agent in callers else agent.total

    @cached_property
    def steps_under(self) -> dict[Node | None, list[Node]]:
        """For each step, and None for the trace itself, the steps directly under it in start order."""
        steps: dict[Node | None, list[Node]] = {}
        for node in sorted((node for node in self.nodes if node.kind in STEPS), key=attrgetter("start")):
            steps.setdefault(node.step, []).append(node)
        return steps

    @cached_property
    def critical_path(self) -> set[Node]:
        """The spans that the end of the trace waited for: from each span's end, backwards through its children."""
        path: set[Node] = set()
        pending = [self.roots]
        while pending:
            reached = None
            for node in sorted(pending.pop(), key=attrgetter("end"), reverse=True):
                if node.kind not in (Kind.MESSAGE, Kind.LOG) and (reached is None or not _overlaps(node, reached)):
                    path.add(node)
                    pending.append(node.children)
                    reached = node.start
        return path


def own_time(node: Node) -> int:
    """A step's time outside the agents, model calls and tools that ran inside it."""
    inside, pending = [], list(node.children)
    while pending:
        each = pending.pop()
        if each.kind in STEPS:
            inside.append((max(each.start, node.start), min(each.end, node.end)))
        else:
            pending += each.children
    return node.duration - covered_time(inside) if inside else node.duration


def covered_time(intervals: list[tuple[int, int]]) -> int:
    """Wall time, in which parallel intervals count once."""
    total = reached = 0
    for start, end in sorted(intervals):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def _merge_calls(outer: Node, inners: list[Node]) -> None:
    """Decide whether the model spans inside another are the same call again, by what each of them reports."""
    reports = [inner.reported for inner in inners if inner.reported is not NO_USAGE]
    if outer.reported is not NO_USAGE and not reports:
        for inner in inners:
            inner.make_wrapper()
        outer.twin = outer.twin or inners[-1]
    elif outer.reported is NO_USAGE or any(_repeats(outer.reported, each) for each in (combined(reports), *reports)):
        outer.make_wrapper()
        if len(inners) == 1:
            # One of the two often leaves out the cost, the cached tokens or the content.
            inners[0].reported = combined([inners[0].reported, outer.reported], max)
            inners[0].twin = inners[0].twin or outer


def _repeats(outer: Usage, inner: Usage) -> bool:
    """SDKs disagree on whether cached and reasoning tokens are included, so one equal side is enough."""
    pairs = ((outer.input_tokens, inner.input_tokens), (outer.output_tokens, inner.output_tokens))
    known = [left == right for left, right in pairs if left is not None and right is not None]
    return not known or any(known)


def _overlaps(node: Node, later_start: int) -> bool:
    # A sliver of overlap is clock skew or rounding.
    return node.end - later_start > min(node.duration // 100, SECOND // 1000)


def _mark_parallel(siblings: list[Node]) -> None:
    longest = None
    for node in siblings:
        if node.kind in STEPS:
            if longest and _overlaps(longest, node.start):
                longest.parallel = node.parallel = True
            if not longest or node.end > longest.end:
                longest = node


def _cut_cycle(node: Node) -> Node:
    """Detach the earliest span of the cycle that `node` is in or under."""
    seen: dict[Node, int] = {}
    while node not in seen and node.parent:
        seen[node] = len(seen)
        node = node.parent
    root = min(list(seen)[seen[node] :], key=_BY_START)
    if root.parent:
        root.parent.children.remove(root)
    root.parent = None
    return root
