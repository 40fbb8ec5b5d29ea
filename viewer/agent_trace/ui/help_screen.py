"""Every key, mark and filter term."""

from collections.abc import Iterator
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Footer

from agent_trace.analysis.filters import TERMS
from agent_trace.pages.blocks import Block
from agent_trace.pages.spans import GLYPHS
from agent_trace.spans import Kind
from agent_trace.ui.base import ViewerScreen
from agent_trace.ui.widgets import Bar, Pager

_EXPLAINED = (Kind.AGENT, Kind.MODEL, Kind.TOOL, Kind.RETRIEVAL, Kind.MESSAGE, Kind.WAIT, Kind.WRAPPER)
KEYS = {
    "In a trace": {
        "e": "the root cause, then each other error",
        "f F": "the next or previous finding",
        "enter": "read the detail on the whole screen",
        "1 2 3": "detail, the whole request, attributes",
        "/ n N": "search all text; the next or previous match",
        "space ← →": "fold or unfold",
        "- +": "fold all steps, or unfold them",
        "z": "zoom into a span; escape zooms out",
        "c": "the critical path",
        "m w": "show or hide messages, or frameworks' wrappers",
        "[ ]": "the previous or next run of the conversation",
        "o": "the run that this one resumed",
        "y": "copy the detail",
    },
    "In the list": {
        "enter e": "open the trace, or open it at its root cause",
        "/": f"filter: {TERMS}",
        "c": "one row for each conversation, or for each trace",
        "!": "only traces with an error",
        "s S": "sort by the next column, or reverse",
        "d": "diff: press it on one trace, then on another",
        "y": "copy the trace id",
    },
    "Anywhere": {
        "↑ ↓ j k g G": "move; also page up, page down and the mouse",
        "tab": "the other pane",
        "t": "totals by agent, model and tool; enter lists a row's calls",
        "C": "the trace's whole conversation, as one transcript",
        "r": "save the trace as a replay fixture",
        "T": "light or dark",
        "escape q": "back; quit",
    },
}


class HelpScreen(ViewerScreen):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "app.pop_screen", "Back")]

    def __init__(self) -> None:
        super().__init__()
        self._pager = Pager(_help)
        self._pager.id = "main"

    def compose(self) -> ComposeResult:
        yield Bar(lambda width: [(" Help", "bold")], panel=True)
        yield self._pager
        yield Footer(compact=True)


def _help() -> Iterator[Block]:
    yield Block(lead=[(f"{GLYPHS[kind]} {kind}  ", kind) for kind in _EXPLAINED])
    yield Block("∥ in parallel  ↻ retry  ↪ fallback  ✗ failed  ▶ running  +N folded", "muted")
    yield Block("#N turn  → handoff  ~$ estimated cost  $1.00+ at least", "muted")
    for title, keys in KEYS.items():
        yield Block()
        yield Block(title.upper(), "muted bold")
        for key, meaning in keys.items():
            yield Block(meaning, lead=[(f"{key:<13}", "accent bold")], hang=[(" " * 13, "")])
