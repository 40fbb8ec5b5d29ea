"""The progress bar."""

import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from spanwise.evals.report import Result

_REDRAW_SECONDS = 0.1


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[Result], None]]:
    """Draw a bar on standard error, if that is a terminal. Yields the function that counts a finished run."""
    counts = {"failed": 0, "not scored": 0}
    undrawn, drawn_at = 0, 0.0
    # A line that wraps cannot be redrawn, so the bar leaves room for the rest of it.
    width = min(max(shutil.get_terminal_size().columns - 72, 5), 30)

    def trouble(_: object) -> str:
        return ", ".join(f"{count} {word}" for word, count in counts.items() if count)

    def advance(result: Result) -> None:
        nonlocal undrawn, drawn_at
        counts["failed"] += result.status == "failed"
        counts["not scored"] += bool(result.not_scored)
        undrawn += 1
        if time.monotonic() - drawn_at > _REDRAW_SECONDS:
            bar.update(undrawn)
            undrawn, drawn_at = 0, time.monotonic()

    look: dict[str, Any] = {"fill_char": "━", "empty_char": "─", "bar_template": "%(label)s %(bar)s %(info)s"}
    with click.progressbar(
        length=total,
        label=label[:16],
        width=width,
        show_pos=True,
        item_show_func=trouble,
        file=sys.stderr,
        hidden=not sys.stderr.isatty(),
        **look,
    ) as bar:
        try:
            yield advance
        finally:
            bar.update(undrawn)
