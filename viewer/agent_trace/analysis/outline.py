"""Which spans of a tree are shown, with the guides that lead to each and its bar in the waterfall."""

from collections.abc import Set
from operator import attrgetter

from agent_trace.analysis.tree import Tree
from agent_trace.nodes import Node
from agent_trace.spans import Kind


class Outline:
    """The spans under `root` that are not of a `hidden` kind; the children of a hidden span move up.

    With `only`, just those spans and their ancestors are shown. Lists are indexed by `Node.order`.
    """

    def __init__(
        self, tree: Tree, hidden: Set[Kind] = frozenset(), root: Node | None = None, only: Set[Node] | None = None
    ) -> None:
        nodes = tree.below(root) if root else tree.nodes
        self.start = min(map(attrgetter("start"), nodes)) if root else tree.start
        self.end = max(map(attrgetter("end"), nodes)) if root else tree.end
        if only is not None:
            needed = set(only)
            for node in reversed(nodes):
                if node in needed and node.parent:
                    needed.add(node.parent)
            nodes = [node for node in nodes if node in needed]
        size = len(tree.nodes)
        # -1 stands for "no parent", and as an index it reaches the extra last slot.
        self.parent, self.depth, self.last_child = [-1] * size, [-1] * (size + 1), [-1] * (size + 1)
        self.nodes: list[Node] = []
        nearest_shown = [-1] * size
        parents, depths, last_child, shown = self.parent, self.depth, self.last_child, self.nodes
        for node in nodes:
            order = node.order
            above = nearest_shown[node.parent.order] if node.parent else -1
            if node.kind in hidden and above >= 0 and not node.span.failed and not (only and node in only):
                nearest_shown[order] = above
            else:
                nearest_shown[order] = last_child[above] = order
                parents[order] = above
                depths[order] = depths[above] + 1
                shown.append(node)

    def has_children(self, node: Node) -> bool:
        return self.last_child[node.order] >= 0

    def guide(self, node: Node, levels: int) -> str:
        """The lines that lead to a span. Past `levels`, its depth is written instead of the outer ones."""
        order, depth = node.order, self.depth[node.order]
        cells: list[str] = []
        for _ in range(min(depth, levels)):
            is_last = self.last_child[self.parent[order]] == order
            if cells:
                cells.append("  " if is_last else "│ ")
            else:
                cells.append("└ " if is_last else "├ ")
            order = self.parent[order]
        drawn = "".join(reversed(cells))
        if depth <= levels:
            return drawn
        number = f"{depth}… "
        return number + drawn[len(number) :]

    def bar(self, node: Node, width: int) -> tuple[int, str]:
        """The cells before a span's bar, and the bar, to half a cell."""
        scale = 2 * width / max(self.end - self.start, 1)
        left = min(int((node.start - self.start) * scale), 2 * width - 1)
        right = min(max(round((node.end - self.start) * scale), left + 1), 2 * width)
        opening, whole, closing = "╶─╴" if node.kind in (Kind.MESSAGE, Kind.LOG, Kind.BACKOFF, Kind.WAIT) else "╺━╸"
        drawn = opening * (left % 2) + whole * (right // 2 - (left + 1) // 2) + closing * (right % 2)
        return left // 2, drawn[:-1] + "▸" if node.unfinished else drawn
