"""The application."""

import os
import sys
from typing import ClassVar

from textual.app import App
from textual.binding import Binding, BindingType

from agent_trace.sources.loader import Loader
from agent_trace.ui import garbage, paint
from agent_trace.ui.base import TALL, WIDE, OpenTrace
from agent_trace.ui.help_screen import HelpScreen
from agent_trace.ui.list_screen import ListScreen
from agent_trace.ui.trace_screen import TraceScreen


class ViewerApp(App[None]):
    TITLE = "agent-trace"
    CSS_PATH = "app.tcss"
    ENABLE_COMMAND_PALETTE = False
    ALLOW_SELECT = False
    HORIZONTAL_BREAKPOINTS = [(0, "narrow"), (WIDE, "wide")]  # noqa: RUF012 - Textual's own annotation
    VERTICAL_BREAKPOINTS = [(0, "short"), (TALL, "tall")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("question_mark", "help", "Help"),
        Binding("q", "quit", "Quit"),
        Binding("ctrl+c", "quit", show=False),
        Binding("T", "switch_theme", show=False),
    ]

    def __init__(
        self, loader: Loader, theme: str = "dark", listening: str = "", trace: str | None = None, where: str = ""
    ) -> None:
        super().__init__(ansi_color="NO_COLOR" in os.environ)  # otherwise Textual would paint in greys
        self._loader, self._listening, self._trace, self._where = loader, listening, trace, where
        for name in ("dark", "light"):
            self.register_theme(paint.theme(name))
        self.theme = theme

    def get_default_screen(self) -> ListScreen:
        return ListScreen(self._loader, self._listening, self._trace, self._where)

    def on_ready(self) -> None:
        # Each time the event loop gives way to a busy thread, it waits this long to get the interpreter back.
        sys.setswitchinterval(0.0005)
        garbage.disable_automatic_collection()
        self.set_interval(0.1, garbage.collect_if_due)
        self._loader.start()

    def on_unmount(self) -> None:
        self._loader.stop()
        garbage.enable_automatic_collection()

    def on_open_trace(self, request: OpenTrace) -> None:
        self.push_screen(TraceScreen(self._loader.store, request.trace, at_span=request.span_id))

    def action_help(self) -> None:
        if isinstance(self.screen, HelpScreen):
            self.pop_screen()
        else:
            self.push_screen(HelpScreen())

    def action_switch_theme(self) -> None:
        self.theme = "light" if self.current_theme.dark else "dark"
