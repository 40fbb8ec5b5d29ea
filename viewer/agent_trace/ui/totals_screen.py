"""The totals, and the calls behind one of their rows."""

import textwrap
from typing import ClassVar, NamedTuple

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Footer

from agent_trace import text
from agent_trace.analysis.summaries import brief_tree
from agent_trace.analysis.totals import Totals, calls
from agent_trace.dialects import content
from agent_trace.pages import tables
from agent_trace.pages.blocks import Line, fit
from agent_trace.pages.spans import GLYPHS, PREVIEW_LIMIT
from agent_trace.spans import Kind, Trace, Usage
from agent_trace.ui.base import OpenTrace, ViewerScreen
from agent_trace.ui.widgets import Bar, Rows


def _table_row(name: Line, cells: list[str], style: str, width: int) -> Line:
    cell = 6 if width < 110 else 9
    room = min(max(width - 8 * (cell + 1) - 2, 12), 40)
    widths = [cell] * 7 + [cell + 2]  # the eighth is the cost
    figures = "".join(f" {each:>{size}}" for each, size in zip(cells, widths, strict=False))
    return [*fit(name, room), (figures, style)]


class TotalsScreen(ViewerScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "app.pop_screen", "Back"),
        Binding("enter,right,l", "open", "Its calls"),
    ]

    def __init__(self, traces: list[Trace]) -> None:
        super().__init__()
        self._traces = traces
        self._lines: list[tuple[Line, list[str], str]] = [([("Adding up…", "muted")], [], "")]
        self._groups: dict[int, tuple[Kind, str]] = {}  # by row
        self._rows = Rows(self._draw, lambda: None, self.action_open, id="main")

    def compose(self) -> ComposeResult:
        yield Bar(lambda width: [(" Totals", "bold")], panel=True)
        yield self._rows
        yield Footer(compact=True)

    def on_mount(self) -> None:
        self._rows.show(1, -1)
        self.in_background("totals", lambda: Totals(map(brief_tree, self._traces)), self._take)

    def _take(self, totals: Totals) -> None:
        paragraphs = [(each, "") for each in tables.headline(totals)] + [(n, "warning") for n in tables.notes(totals)]
        width = max(self.size.width - 3, 20)
        self._lines = [([(line, style)], [], "") for each, style in paragraphs for line in textwrap.wrap(each, width)]
        for kind, header, rows in tables.tables(totals):
            self._lines += [([], [], ""), ([(kind.upper(), "muted bold")], header, "muted")]
            for name, cells in rows:
                self._groups[len(self._lines)] = kind, name
                self._lines.append(([(f"{GLYPHS[kind]} {text.one_line(name)}", kind)], cells, ""))
        self._rows.selectable = self._groups.__contains__ if self._groups else None
        self._rows.show(len(self._lines), min(self._groups, default=0))

    def _draw(self, index: int, width: int) -> Line:
        name, cells, style = self._lines[index]
        return _table_row(name, cells, style, width) if cells else name

    def action_open(self) -> None:
        if group := self._groups.get(self._rows.cursor):
            self.app.push_screen(CallsScreen(self._traces, *group))


class _CallRow(NamedTuple):
    """A call without its tree, of which there may be too many to hold."""

    own_time: int
    duration: int
    start: int
    span_id: str
    failed: bool
    agent: str
    usage: Usage
    trace: Trace


class CallsScreen(ViewerScreen):
    """The calls of one agent, model or tool, the slowest first."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "app.pop_screen", "Back"),
        Binding("enter,right,l", "open", "Open"),
    ]

    def __init__(self, traces: list[Trace], kind: Kind, name: str) -> None:
        super().__init__()
        self._traces, self._kind, self._name_of_calls = traces, kind, name
        self._calls: list[_CallRow] = []
        self._count: int | None = None
        self._rows = Rows(self._draw_call, lambda: None, self.action_open, id="main")

    def compose(self) -> ComposeResult:
        yield Bar(self._draw_title, panel=True)
        yield Bar(lambda width: [(" ", ""), *self._columns(["own", "time", "tokens", "started", "agent"], "muted")])
        yield self._rows
        yield Footer(compact=True)

    def on_mount(self) -> None:
        self.in_background("calls", self._find, self._take)

    def _find(self) -> list[_CallRow]:
        found = []
        for trace in self._traces:
            for node, name, duration, own, failed in calls(brief_tree(trace)):
                if node.kind is self._kind and name == self._name_of_calls:
                    place = (node.start, node.span.span_id)
                    found.append(_CallRow(own, duration, *place, failed, node.agent_name, node.own, trace))
        return sorted(found, key=lambda call: -call.own_time)

    def _take(self, found: list[_CallRow]) -> None:
        self._calls, self._count = found, len(found)
        self._rows.show(len(found), 0)
        self.query(Bar).refresh()

    def _draw_title(self, width: int) -> Line:
        counted = "finding its calls…" if self._count is None else f"{text.plural(self._count, 'call')}, slowest first"
        name = f" {GLYPHS[self._kind]} {text.one_line(self._name_of_calls)}"
        return [(name, f"{self._kind} bold"), (f"  {counted}", "muted")]

    def _columns(self, cells: list[str], style: str) -> Line:
        own, duration, tokens, started, agent = cells
        figure = {Kind.TOOL: f"{own:>8}", Kind.MODEL: f"{tokens:>8}"}.get(self._kind, "")
        return [(f"{duration:>8}{figure}  ", style), (f"{started:16}", "muted"), *fit([(agent, "muted")], 16)]

    def _draw_call(self, index: int, width: int) -> Line:
        call = self._calls[index]
        times = map(text.duration, (call.own_time, call.duration))
        cells = [*times, text.count(call.usage.tokens), text.clock(call.start, "%m-%d %H:%M:%S"), call.agent]
        return [*self._columns(cells, ""), (f" {_about(call)}", "error" if call.failed else "")]

    def action_open(self) -> None:
        if self._calls:
            call = self._calls[self._rows.cursor]
            self.post_message(OpenTrace(call.trace, call.span_id))


def _about(call: _CallRow) -> str:
    """What tells a call from the others, from its span alone."""
    span = call.trace.spans.get(call.span_id)
    if span is None or span.size >= PREVIEW_LIMIT:
        return ""
    data = span.read()
    if call.failed:
        return f"✗ {content.failure(data).headline}"
    arguments = content.tool_call(data).arguments if span.facts.kind is Kind.TOOL else None
    return text.one_line(text.pretty(arguments, indent=None)) if arguments else f"trace {call.trace.trace_id[:8]}"
