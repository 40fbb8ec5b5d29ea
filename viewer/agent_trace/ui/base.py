"""What the screens share: work off the event loop, a search box, and saving a replay fixture."""

import os
import threading
from collections.abc import Callable
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from textual.binding import Binding, BindingType
from textual.message import Message
from textual.screen import Screen
from textual.widgets import Input

from agent_trace import text
from agent_trace.analysis.replay import fixture
from agent_trace.analysis.tree import Tree
from agent_trace.spans import Trace, ViewerError
from agent_trace.ui.widgets import Pager

T = TypeVar("T")
# The columns from which panes go side by side, and the rows from which there is room for messages.
WIDE, TALL = 140, 36
# With priority the focus moves before the next key is routed, so that fast typing is not taken for commands.
SEARCH_KEY = Binding("slash", "search", "Search", priority=True)


class OpenTrace(Message):
    """Asks the application to show a trace, at a span if one is given."""

    def __init__(self, trace: Trace, span_id: str = "") -> None:
        super().__init__()
        self.trace, self.span_id = trace, span_id


class SearchBox(Input):
    """Hidden until it is opened, and again once it is empty."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "accept", "Keep", priority=True),
        Binding("down", "accept", show=False),
        Binding("escape", "dismiss", "Clear"),
    ]

    def __init__(self, placeholder: str) -> None:
        super().__init__(placeholder=placeholder, compact=True, select_on_focus=False)
        self.cursor_blink = False

    def open(self) -> None:
        self.display = True
        self.screen.set_focus(self)

    def on_input_changed(self) -> None:
        self.display = bool(self.value) or self.screen.focused is self

    def action_accept(self) -> None:
        self.display = bool(self.value)
        self.screen.set_focus(self.screen.query_one("#main"))

    def action_dismiss(self) -> None:
        self.value = ""
        self.action_accept()


class ViewerScreen(Screen[None]):
    AUTO_FOCUS = "#main"

    def __init__(self) -> None:
        super().__init__()
        # A job that is running, and the request that waits for it, if any.
        self._jobs: dict[str, Callable[[], None] | None] = {}

    def is_busy(self, job: str) -> bool:
        return job in self._jobs

    def in_background(self, job: str, work: Callable[[], T], then: Callable[[T], object]) -> None:
        """Run `work` in a thread, and `then` here. A job runs once at a time, and only its last request counts."""
        if job in self._jobs:
            self._jobs[job] = partial(self.in_background, job, work, then)
            return
        self._jobs[job] = None

        def run() -> None:
            outcome: Callable[[], object]
            try:
                outcome = partial(then, work())
            except (ViewerError, OSError) as error:
                outcome = partial(self.say, str(error), problem=True)
            except Exception as error:
                outcome = partial(_raise, error)
            self.call_later(finish, outcome)

        def finish(outcome: Callable[[], Any]) -> None:
            if newer_request := self._jobs.pop(job):
                newer_request()
            else:
                outcome()

        # Not a Textual worker, which quitting would have to wait for.
        threading.Thread(target=run, name=job, daemon=True).start()

    def say(self, message: str, problem: bool = False) -> None:
        self.notify(text.printable(message), severity="error" if problem else "information", markup=False)

    def copy_page(self, pager: Pager) -> None:
        def copy(page: str) -> None:
            self.app.copy_to_clipboard(page)
            self.say(f"Copied {text.plural(len(page), 'character')}")

        self.in_background("copy", pager.as_text, copy)

    def save_replay(self, trace: Trace) -> None:
        self.in_background("replay", partial(_write_fixture, trace), lambda path: self.say(f"Saved {path}"))


def _raise(error: Exception) -> None:
    raise error


def _write_fixture(trace: Trace) -> Path:
    document = text.to_json(fixture(Tree(trace))) + "\n"
    suffixes = chain([""], (f"-{number}" for number in count(2)))
    names = (f"replay-{trace.trace_id[:8]}{suffix}.json" for suffix in suffixes)
    path = Path(next(name for name in names if not os.path.lexists(name)))
    with open(path, "x", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(document)
    return path
