"""The list of traces."""

import textwrap
import time
from collections.abc import Callable
from operator import attrgetter
from typing import Any, ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Footer, Input

from agent_trace import text
from agent_trace.analysis.filters import TraceFilter
from agent_trace.analysis.summaries import SORT_KEYS, Summaries, Summary, score_order
from agent_trace.pages import tables
from agent_trace.pages.blocks import Block, Line, fit, spread, width_of
from agent_trace.pages.spans import STATUS_MARKS
from agent_trace.sources.loader import HOW_TO_PRODUCE, Loader
from agent_trace.spans import Trace, ViewerError
from agent_trace.ui import garbage
from agent_trace.ui.base import SEARCH_KEY, SearchBox, ViewerScreen
from agent_trace.ui.conversation_screen import ConversationScreen
from agent_trace.ui.diff_screen import DiffScreen
from agent_trace.ui.totals_screen import TotalsScreen
from agent_trace.ui.trace_screen import TraceScreen
from agent_trace.ui.widgets import Bar, Pager, Rows

_SORT_ORDER = ("started", *SORT_KEYS)
_FIGURES = ("duration", "tokens", "cost")
# A larger trace is summarised off the event loop.
_QUICK_SPANS = 300
_LOADING_REDRAW_SECONDS = 1


def _by_conversation(traces: list[Trace]) -> dict[Trace, list[Trace]]:
    """Each conversation's traces, oldest first, under the newest. A trace without one stands alone."""
    groups: dict[object, list[Trace]] = {}
    for trace in sorted(traces, key=attrgetter("start")):
        groups.setdefault(trace.conversation or trace, []).append(trace)
    return {runs[-1]: runs for runs in groups.values()}


class ListScreen(ViewerScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter,right,l", "open", "Open"),
        Binding("e", "open(True)", "Error"),
        SEARCH_KEY,
        Binding("s", "sort", "Sort"),
        Binding("d", "diff", "Diff"),
        Binding("t", "totals", "Totals"),
        Binding("c", "group", "Group"),
        Binding("C", "conversation", show=False),
        Binding("S", "reverse", show=False),
        Binding("exclamation_mark", "only_errors", show=False),
        Binding("escape", "clear", show=False),
        Binding("r", "replay", show=False),
        Binding("y", "copy", show=False),
    ]

    def __init__(self, loader: Loader, listening: str, wanted: str | None, where: str) -> None:
        super().__init__()
        self._loader, self._listening, self._wanted = loader, listening, wanted
        self._summaries = Summaries()
        self._filter = TraceFilter(where, self._summaries)
        self._filter_problem = ""
        self._traces: list[Trace] = []
        self._is_grouped = False
        self._runs: dict[Trace, list[Trace]] = {}  # while grouped, the traces that each row stands for
        self._column, self._descending = "started", True
        self._marked: Trace | None = None
        self._listed_state: object = None
        self._listed_at = 0.0
        self._was_loaded = False
        self._keeps_selection = False  # true once the first load is over, or the user has chosen a row
        self._rows = Rows(self._draw_trace, self._keep_selection, self.action_open, id="main")
        self._title = Bar(self._draw_title, panel=True)
        self._empty = Pager(self._explain_emptiness)
        self._search = SearchBox("words  agent:  tool:  status:  since:1h  >2s  cost>0.01  score:  -term")
        self._problem = Pager()
        self._problem.id = "problem"

    def compose(self) -> ComposeResult:
        yield self._title
        yield Bar(self._draw_header, self._press_header)
        yield self._empty
        yield self._rows
        yield self._problem
        yield self._search
        yield Footer(compact=True)

    def on_mount(self) -> None:
        self._empty.can_focus = self._problem.can_focus = False
        self._search.value = self._filter.query
        self._follow()
        self.set_interval(0.05, self._follow)
        self.set_interval(0.2, self._show_progress)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return self.focused is not self._search

    @property
    def _selected(self) -> Trace | None:
        return self._traces[self._rows.cursor] if self._traces else None

    @property
    def _trouble(self) -> str:
        return text.dotted(self._filter_problem, self._loader.problem, *self._loader.store.warnings)

    def _keep_selection(self) -> None:
        self._keeps_selection = True

    def _show_progress(self) -> None:
        if self._loader.progress is not None:
            self._title.refresh()

    def _follow(self) -> None:
        if not self.is_active:
            return
        loading = self._loader.progress is not None
        state = (self._loader.store.version, loading, self._trouble)
        # Redrawing the rows takes time from loading them.
        too_soon = loading and self._traces and time.monotonic() - self._listed_at < _LOADING_REDRAW_SECONDS
        if state != self._listed_state and not self.is_busy("list") and not too_soon:
            self._listed_state, self._listed_at = state, time.monotonic()
            self._relist()
        if loading or not self._was_loaded:  # the only trace may be about to open, and then needs no summary
            return
        rows = self._traces[self._rows.top : self._rows.top + self._rows.size.height]
        visible = [trace for row in rows for trace in self._runs.get(row, [row])]
        stale = [trace for trace in visible if not self._summaries.is_current(trace, with_text=True)]
        if stale and not self.is_busy("summaries"):
            self.in_background(
                "summaries", lambda: [self._summaries.of(each, True) for each in stale], lambda _: self._rows.refresh()
            )

    def _summary(self, runs: list[Trace], with_text: bool) -> Summary:
        summaries = self._summaries
        return summaries.of(runs[0], with_text) if len(runs) == 1 else summaries.of_conversation(runs, with_text)

    def _relist(self, to_top: bool = False) -> None:
        wanted, column, descending, grouped = self._filter, self._column, self._descending, self._is_grouped
        loaded, store = self._loader.progress is None, self._loader.store

        def arrange() -> tuple[list[Trace], dict[Trace, list[Trace]]]:
            traces = list(store.traces.values())
            if len(self._summaries.known) > len(traces):
                self._summaries.keep_only(store.traces)
            if wanted.query:  # ends early once the filter is outdated
                traces = [trace for trace in traces if wanted is self._filter and wanted.admits(trace)]
            runs = _by_conversation(traces) if grouped else {}

            def key(row: Trace) -> Any:
                summary = self._summary(runs.get(row, [row]), with_text=column == "input")
                if column == "scores":
                    return score_order(summary, wanted.score_name, descending)
                return SORT_KEYS[column](summary)

            rows = sorted(runs or traces, key=attrgetter("start") if column == "started" else key, reverse=descending)
            return rows, runs

        self.in_background("list", arrange, lambda found: self._take(*found, loaded, to_top))
        self.query(Bar).refresh()

    def _take(self, traces: list[Trace], runs: dict[Trace, list[Trace]], loaded: bool, to_top: bool) -> None:
        selected = self._selected if self._keeps_selection and not to_top else None
        selected = next((row for row, members in runs.items() if selected in members), selected)
        self._traces, self._runs = traces, runs
        self._rows.show(len(traces), traces.index(selected) if selected in traces else 0)
        if to_top:
            self._rows.select(0)
        self._empty.display = loaded and not traces
        self._empty.show(self._explain_emptiness)
        self._problem.display = bool(self._trouble)
        self._problem.styles.height = len(textwrap.wrap(self._trouble, max(self.size.width - 6, 8)))
        self._problem.show(self._explain_trouble)
        self.query(Bar).refresh()
        if loaded and not self._was_loaded:
            self._was_loaded = True
            garbage.freeze_if_large(len(traces))
            if not self._keeps_selection and self.is_current:
                self._open_first_choice()
            self._keeps_selection = True

    def _open_first_choice(self) -> None:
        """Open the trace that was asked for, or the only one."""
        try:
            chosen = self._loader.store.select(self._wanted)
        except ViewerError as error:
            self.say(str(error), problem=True)
            return
        if len(chosen) == 1 and chosen[0] in self._traces and (self._wanted or not self._trouble):
            self._rows.select(self._traces.index(chosen[0]))
            self.action_open()

    def _explain_trouble(self) -> list[Block]:
        return [Block(self._trouble, "warning", [("! ", "warning")], [("  ", "")])]

    def _explain_emptiness(self) -> list[Block]:
        if self._filter_problem:
            return []
        if self._loader.store.traces:
            return [Block(), Block("No trace matches the filter. Escape clears it.", "muted")]
        waiting = f"Waiting for traces in {self._loader.name}"
        return [
            Block(),
            Block(waiting, "bold"),
            Block(self._listening, "accent"),
            Block(),
            Block(HOW_TO_PRODUCE, "muted"),
        ]

    def _draw_title(self, width: int) -> Line:
        total, progress = len(self._loader.store.traces), self._loader.progress
        shown = sum(map(len, self._runs.values())) if self._runs else len(self._traces)
        counted = (f"{shown:,} of " if self._filter.query else "") + text.plural(total, "trace")
        counted += f" in {text.plural(len(self._runs), 'conversation')}" if self._runs else ""
        right: Line = [(f" {counted} ", "")]
        if progress is not None:
            done = round(progress * 12)
            right += [("━" * done, "accent"), ("─" * (12 - done), "faint"), (f" {progress:4.0%} ", "muted")]
        elif self.is_busy("list") and (self._filter.query or self._column != "started"):
            right.insert(0, (" working…", "muted"))
        hint = "choose the other trace, then press d" if self._marked else ""
        place = text.dotted(self._listening, self._loader.name)
        return spread(
            [(" agent-trace  ", "accent bold"), (hint or place, "warning" if hint else "muted")], right, width
        )

    def _widths(self, width: int) -> dict[str, int]:
        wide = width >= 110
        widths = {"status": 13 if wide else 3, "started": 16 if wide else 12, "name": max(width // 7, 12)}
        if self._runs:
            widths["runs"] = 5
        widths["input"] = 0  # holds its place in the order; it gets what is left
        if self._loader.store.has_scores:
            widths["scores"] = width // 6
        widths |= {"duration": 10, "tokens": 8, "cost": 10}
        if not wide and self._column != "tokens" and widths.keys() & {"runs", "scores"}:
            del widths["tokens"]
        return widths | {"input": max(width - sum(widths.values()), 0)}

    def _columns(self, cells: dict[str, Line], width: int) -> Line:
        line: Line = []
        widths = self._widths(width)
        if not width_of(cells.get("scores", [])):
            widths["input"] += widths.pop("scores", 0)
        for column, room in widths.items():
            cell = cells.get(column, [])
            line += spread([], cell, room) if column in _FIGURES else [*fit(cell, room - 1), (" ", "")]
        return line

    def _draw_header(self, width: int) -> Line:
        widths = self._widths(width - 2)
        names = {column: "" if column == "status" and room < len(column) else column for column, room in widths.items()}
        cells = {column: [(name, "muted")] for column, name in names.items()}
        cells[self._column] = [(names.get(self._column, "") + ("↓" if self._descending else "↑"), "accent")]
        return [(" ", ""), *self._columns(cells, width - 2)]

    def _press_header(self, x: int) -> None:
        for column, room in self._widths(self._rows.line_width - 1).items():
            if 0 < x <= room and column in _SORT_ORDER:
                self._sort_by(column)
            x -= room

    def _summary_to_draw(self, trace: Trace) -> Summary | None:
        """None if it is not known yet, and would take too long to make while drawing."""
        runs, known = self._runs.get(trace, [trace]), self._summaries.known
        unread = [each for each in runs if each not in known or known[each].version != each.version]
        if sum(len(each.spans) for each in unread) >= _QUICK_SPANS:
            return known.get(trace) if len(runs) == 1 else None
        for each in unread:
            self._summaries.of(each, with_text=True)
        return self._summaries.known.get(trace) if len(runs) == 1 else self._summaries.of_conversation(runs)

    def _draw_trace(self, index: int, width: int) -> Line:
        trace, wide = self._traces[index], width >= 110
        cells = {
            "started": [(text.clock(trace.start, "%m-%d %H:%M:%S" if wide else "%m-%d %H:%M"), "muted")],
            "runs": [(f"{len(self._runs.get(trace, ())):>4}", "accent")],
        }
        if summary := self._summary_to_draw(trace):
            cells |= {column: [(figure, "")] for column, figure in tables.figures(summary).items()}
            cells |= {
                "status": [(STATUS_MARKS[summary.status] + (f" {summary.status}" if wide else ""), summary.status)],
                "name": [(text.one_line(summary.name), "agent bold")],
                "input": tables.input_or_error(summary, self._widths(width)["input"]),
                "scores": [(tables.score_text(summary), "accent")],
            }
        if trace is self._marked:
            cells["status"] = [("A", "match bold")]
        return self._columns(cells, width)

    def _sort_by(self, column: str) -> None:
        if column == self._column:
            self._descending = not self._descending
        else:
            self._descending = column not in ("name", "input", "scores")
        self._column = column
        self._relist(to_top=True)

    def action_sort(self) -> None:
        order = [column for column in _SORT_ORDER if column != "scores" or self._loader.store.has_scores]
        self._sort_by(order[(order.index(self._column) + 1) % len(order)])

    def action_reverse(self) -> None:
        self._sort_by(self._column)

    def action_search(self) -> None:
        self._search.open()

    def action_only_errors(self) -> None:
        terms = self._search.value.split()
        others = [term for term in terms if term != "error:"]
        self._search.value = " ".join(others if "error:" in terms else [*others, "error:"])
        self._search.action_accept()

    def action_clear(self) -> None:
        self._marked = None
        self._search.action_dismiss()
        self._relist()

    def on_input_changed(self, event: Input.Changed) -> None:
        if event.value == self._filter.query and not self._filter_problem:
            return
        self._keeps_selection = self._keeps_selection or bool(event.value)
        try:
            self._filter, self._filter_problem = TraceFilter(event.value, self._summaries), ""
        except ViewerError as error:
            self._filter_problem = str(error)
        self._relist()

    def _with_selected(self, act: Callable[[Trace], object]) -> None:
        if trace := self._selected:
            self._keeps_selection = True
            act(trace)

    def action_open(self, at_error: bool = False) -> None:
        def open_row(row: Trace) -> None:
            runs, store = self._runs.get(row, [row]), self._loader.store
            if len(runs) > 1 and not at_error:
                self.app.push_screen(ConversationScreen(store, runs[0]))
            else:
                failed = (trace for trace in runs[:-1] if self._summaries.of(trace).status == "error")
                self.app.push_screen(TraceScreen(store, next(failed, row), at_error))

        self._with_selected(open_row)

    def action_group(self) -> None:
        self._keeps_selection, self._is_grouped = True, not self._is_grouped
        self._relist()

    def action_conversation(self) -> None:
        self._with_selected(lambda trace: self.app.push_screen(ConversationScreen(self._loader.store, trace)))

    def action_replay(self) -> None:
        self._with_selected(self.save_replay)

    def action_copy(self) -> None:
        if trace := self._selected:
            self.app.copy_to_clipboard(trace.trace_id)
            self.say(f"Copied {trace.trace_id}")

    def action_totals(self) -> None:
        self.app.push_screen(TotalsScreen([trace for row in self._traces for trace in self._runs.get(row, [row])]))

    def action_diff(self) -> None:
        self._keeps_selection = True
        marked, selected = self._marked, self._selected
        self._marked = None if marked else selected
        if marked and selected and marked is not selected:
            self.app.push_screen(DiffScreen(marked, selected))
        self._rows.refresh()
        self.query(Bar).refresh()
