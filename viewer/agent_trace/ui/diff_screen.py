"""Two traces side by side."""

from collections.abc import Iterator
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Footer

from agent_trace import text
from agent_trace.analysis.diff import MARKS, Diff, Pair, Step
from agent_trace.analysis.tree import Tree
from agent_trace.pages.blocks import Block, Line, fit, spread
from agent_trace.pages.spans import GLYPHS, spaced_marks
from agent_trace.spans import Trace
from agent_trace.ui.base import ViewerScreen
from agent_trace.ui.widgets import Bar, Pager, Rows


def _halves(left: Line, mark: tuple[str, str], right: Line, width: int) -> Line:
    half = (width - 3) // 2
    return [*fit(left, half), (f" {mark[0]} ", mark[1]), *fit(right, half)]


def _side(step: Step | None, pair: Pair, width: int) -> Line:
    if step is None:
        return []
    node = step.node
    indent = "  " * min(pair.depth, width // 6)
    style = node.kind if pair.state == "same" else f"{pair.state} bold"
    name = [(f"{indent}{GLYPHS[node.kind]} {text.one_line(node.label)}", style)]
    name += spaced_marks(node)
    tokens = f"{text.count(node.total.tokens):>8}" if width >= 48 else ""
    return spread(name, [(f"{text.duration(node.duration):>7}{tokens}", "muted")], width)


def _changes(pair: Pair) -> Iterator[Block]:
    yield Block(pair.description, f"{pair.state} bold")
    for state, line in pair.lines():
        if state == "field":
            yield Block(line.upper(), "muted bold")
        else:
            yield Block(line, state, [(f"{MARKS[state]} ", state)], [("  ", "")])


class DiffScreen(ViewerScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "app.pop_screen", "Back"),
        Binding("n", "difference(1)", "Next difference"),
        Binding("N", "difference(-1)", "Previous"),
    ]

    def __init__(self, before: Trace, after: Trace) -> None:
        super().__init__()
        self._traces = before, after
        self._diff: Diff | None = None
        self._pairs: list[Pair] = []
        self._scope = self._figures = ""
        self._rows = Rows(self._draw_pair, self._show_changes, id="main")
        self._pager = Pager()

    def compose(self) -> ComposeResult:
        yield Bar(self._draw_title, panel=True)
        yield Bar(lambda width: [(f" {self._scope}", "muted")], panel=True)
        yield Bar(self._draw_header)
        yield self._rows
        yield Bar(lambda width: [(f" {self._figures}", "")], panel=True)
        yield self._pager
        yield Footer(compact=True)

    def on_mount(self) -> None:
        self.in_background("diff", lambda: Diff(*map(Tree, self._traces)), self._take)

    def _take(self, diff: Diff) -> None:
        self._diff, self._pairs, self._scope, self._figures = diff, diff.pairs, diff.scope(), diff.figures()
        self._rows.show(len(diff.pairs), 0)
        self._rows.action_move(diff.pairs.index(diff.first_divergence) if diff.first_divergence else 0)
        self.query(Bar).refresh()

    def _draw_title(self, width: int) -> Line:
        if not self._diff:
            return [(" Comparing…", "muted")]
        style = "changed bold" if self._diff.differences or not self._diff.compares_content else "ok bold"
        return [(f" {self._diff.verdict()}", style)]

    def _draw_header(self, width: int) -> Line:
        left, right = (
            [(f"{side} ", "accent bold"), (f"{trace.trace_id[:8]} · {text.clock(trace.start)}", "muted")]
            for side, trace in zip("AB", self._traces, strict=True)
        )
        return [(" ", ""), *_halves(left, ("│", "faint"), right, width - 2)]

    def _draw_pair(self, index: int, width: int) -> Line:
        pair, half = self._pairs[index], (width - 3) // 2
        mark = ("│", "faint") if pair.state == "same" else (MARKS[pair.state], f"{pair.state} bold")
        return _halves(_side(pair.before, pair, half), mark, _side(pair.after, pair, half), width)

    def _show_changes(self) -> None:
        pair = self._pairs[self._rows.cursor]
        self._pager.show(lambda: _changes(pair))

    def action_difference(self, step: int) -> None:
        self._rows.move_to_next(lambda index: self._pairs[index].state != "same", step)
