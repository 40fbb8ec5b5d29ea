"""A conversation: its runs, and one transcript of them all."""

from functools import partial
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Footer

from agent_trace import text
from agent_trace.analysis.summaries import Summaries, Summary
from agent_trace.pages import tables, transcripts
from agent_trace.pages.blocks import Line, spread
from agent_trace.pages.spans import STATUS_MARKS
from agent_trace.sources.store import Store
from agent_trace.spans import Trace
from agent_trace.ui.base import OpenTrace, ViewerScreen
from agent_trace.ui.widgets import Bar, Pager, Rows


class ConversationScreen(ViewerScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "app.pop_screen", "Back"),
        Binding("enter", "open", "Open the run"),
        Binding("left_square_bracket", "step(-1)", "Previous run"),
        Binding("right_square_bracket", "step(1)", "Next run"),
        Binding("y", "copy", show=False),
    ]

    def __init__(self, store: Store, trace: Trace) -> None:
        super().__init__()
        self._store, self._first_choice = store, trace
        self._summaries = Summaries()
        self._runs: list[tuple[Trace, Summary]] = []
        self._whole: Summary | None = None
        self._version = -1
        self._rows = Rows(self._draw_run, self._show_transcript, self.action_open, id="runs")
        self._pager = Pager()
        self._pager.id = "main"

    def compose(self) -> ComposeResult:
        yield Bar(self._draw_title, panel=True)
        yield self._rows
        yield Bar(lambda width: [("─" * width, "faint")])
        yield self._pager
        yield Footer(compact=True)

    def on_mount(self) -> None:
        self._follow()
        self.set_interval(0.5, self._follow)

    def _follow(self) -> None:
        if self._version != self._store.version and not self.is_busy("runs"):
            self._version = self._store.version
            self.in_background("runs", self._read, self._take)

    def _read(self) -> list[tuple[Trace, Summary]]:
        traces = self._store.runs_with(self._first_choice)
        return [(trace, self._summaries.of(trace, with_text=True)) for trace in traces]

    def _take(self, runs: list[tuple[Trace, Summary]]) -> None:
        if [(trace, each.version) for trace, each in runs] == [(trace, each.version) for trace, each in self._runs]:
            return
        chosen = self._runs[self._rows.cursor][0] if self._runs else self._first_choice
        self._runs, traces = runs, [trace for trace, _ in runs]
        self._whole = self._summaries.of_conversation(traces)
        self._rows.styles.height = len(runs)
        self._rows.show(len(runs), traces.index(chosen) if chosen in traces else 0)
        self._show_transcript(keep_place=True)
        self.query(Bar).refresh()

    def _show_transcript(self, keep_place: bool = False) -> None:
        traces = [trace for trace, _ in self._runs]
        self._pager.show(partial(transcripts.conversation, traces, self._rows.cursor), keep_place)

    def _draw_title(self, width: int) -> Line:
        name = [(" Conversation ", "bold"), (text.one_line(self._first_choice.conversation), "accent")]
        if not self._whole:
            return name
        duration, tokens, cost = tables.figures(self._whole).values()
        figures = text.dotted(text.plural(len(self._runs), "run"), duration, tokens and f"{tokens} tokens", cost)
        return spread(name, [(f" {figures} ", "")], width)

    def _draw_run(self, index: int, width: int) -> Line:
        trace, summary = self._runs[index]
        figures = "".join(f"{each:>10}" for each in tables.figures(summary).values())
        start = [(f"{index + 1:>3} ", "muted"), (f"{STATUS_MARKS[summary.status]} ", summary.status)]
        start.append((text.clock(trace.start, "%H:%M:%S "), "muted"))
        return spread([*start, *tables.input_or_error(summary, width - 45)], [(figures, "")], width)

    def action_step(self, step: int) -> None:
        self._rows.action_move(step)

    def action_open(self) -> None:
        if self._runs:
            self.post_message(OpenTrace(self._runs[self._rows.cursor][0]))

    def action_copy(self) -> None:
        self.copy_page(self._pager)
