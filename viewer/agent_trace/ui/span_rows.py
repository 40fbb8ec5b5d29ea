"""The rows of the span tree: which are visible, and what each looks like."""

from bisect import bisect_right
from collections.abc import Set
from operator import attrgetter

from agent_trace import text
from agent_trace.analysis.conversation import Conversations
from agent_trace.analysis.outline import Outline
from agent_trace.nodes import Node, ancestors
from agent_trace.pages import spans
from agent_trace.pages.blocks import Line, fit, spread
from agent_trace.spans import Kind
from agent_trace.ui.paint import highlighted

_ORDER = attrgetter("order")
_QUIET = (Kind.MESSAGE, Kind.LOG, Kind.WRAPPER)
_FIGURE_WIDTHS = {"time": 8, "own": 8, "tokens": 8, "cost": 9}


class SpanRows:
    """Choices are kept by span id, so that they outlive a tree that new spans replace."""

    def __init__(self, conversations: Conversations, shows_messages: bool) -> None:
        self.conversations = conversations
        self.hidden = {Kind.WRAPPER} if shows_messages else {Kind.WRAPPER, Kind.MESSAGE}
        self.folded: set[str] = set()
        self.zoomed: list[str] = []
        self.matches: Set[str] | None = None
        self.needle = ""
        self.shows_critical_path = False
        self.rebuild()

    def rebuild(self) -> None:
        tree = self.conversations.tree
        root = tree.by_id.get(self.zoomed[-1]) if self.zoomed else None
        only = None if self.matches is None else {tree.by_id[each] for each in self.matches if each in tree.by_id}
        self.outline = Outline(tree, self.hidden, root, only)
        self.refold()

    def refold(self) -> None:
        """Make `rows` of the outline's nodes, without those under a folded one. It copies the stretches between."""
        nodes, by_id = self.outline.nodes, self.conversations.tree.by_id
        self.rows: list[Node] = []
        orders = list(map(_ORDER, nodes)) if self.folded else []
        done = 0
        for node in sorted((by_id[each] for each in self.folded if each in by_id), key=_ORDER):
            after = bisect_right(orders, node.order)
            if after > done and nodes[after - 1] is node:
                self.rows += nodes[done:after]
                done = bisect_right(orders, node.order + node.size - 1)
        self.rows += nodes[done:]

    def index(self, node: Node) -> int | None:
        index = bisect_right(self.rows, node.order, key=_ORDER) - 1
        return index if index >= 0 and self.rows[index] is node else None

    def nearest_index(self, node: Node) -> int:
        """The row of a span, or of its nearest visible ancestor."""
        found = (self.index(each) for each in (node, *ancestors(node)))
        return next((index for index in found if index is not None), 0)

    def uncover(self, node: Node) -> None:
        if self.index(node) is None:
            above = {each.span.span_id for each in ancestors(node)}
            self.folded -= above
            self.zoomed = [each for each in self.zoomed if each in above]
            self.hidden.discard(node.kind)
            self.rebuild()

    def _columns(self, width: int) -> tuple[int, list[str], int]:
        """The width of the names, the figures that fit, and the width of the waterfall."""
        usage = self.conversations.tree.usage
        figures = ["time"]
        if usage.tokens is not None:
            figures += ["own", "tokens"] if width >= 110 else ["tokens"]
        if usage.spent is not None and width >= 70:
            figures.append("cost")
        rest = width - sum(_FIGURE_WIDTHS[figure] for figure in figures) - 1
        waterfall = rest * 3 // 10
        return rest - waterfall, figures, waterfall

    def header(self, width: int) -> Line:
        names, figures, waterfall = self._columns(width)
        span = text.duration(self.outline.end - self.outline.start)
        return [
            *fit([(text.dotted("spans", *self._modes()), "muted")], names),
            ("".join(name.rjust(_FIGURE_WIDTHS[name]) for name in figures) + " ", "muted"),
            *spread([("0", "muted")], [(span, "muted")], waterfall),
        ]

    def _modes(self) -> list[str]:
        return [
            "" if self.matches is None else f"{len(self.matches):,} found",
            "zoomed" if self.zoomed else "",
            "* critical path" if self.shows_critical_path else "",
            "m shows messages" if Kind.MESSAGE in self.hidden and self.conversations.tree.has_messages else "",
            "wrappers" if Kind.WRAPPER not in self.hidden else "",
        ]

    def draw(self, index: int, width: int) -> Line:
        node, tree = self.rows[index], self.conversations.tree
        names, figures, waterfall = self._columns(width)
        critical = self.shows_critical_path and node in tree.critical_path
        matched = self.matches is not None and node.span.span_id in self.matches
        faded = (self.shows_critical_path and not critical) or (self.matches is not None and not matched)
        colour = "muted" if faded else "error" if node.span.failed else node.kind
        folded = node.span.span_id in self.folded and self.outline.has_children(node)
        name: Line = [
            (self.outline.guide(node, max(names // 4, 3)), "faint"),
            *spans.name(node, colour, "underline" if matched else ""),
            (f" +{node.size - 1:,}" if folded else "", "accent bold"),
            *spans.spaced_marks(node),
            *spans.preview(self.conversations, node),
        ]
        values = spans.figures(node)
        gap, bar = self.outline.bar(node, waterfall)
        quiet = faded or node.kind in _QUIET
        return [
            *fit(highlighted(name, self.needle), names),
            *(
                (values[each].rjust(_FIGURE_WIDTHS[each]), "muted" if quiet or each == "own" else "")
                for each in figures
            ),
            ("*" if critical else " ", "warning bold"),
            (" " * gap + bar, "faint" if quiet else colour),
        ]
