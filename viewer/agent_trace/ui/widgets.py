"""Three widgets that draw only their visible lines: a bar, a list with a cursor, and a pager."""

import re
import time
from collections.abc import Callable, Iterator
from itertools import chain
from typing import ClassVar

from rich.cells import cell_len, chop_cells
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Region, Size
from textual.scroll_view import ScrollView
from textual.strip import Strip
from textual.widget import Widget

from agent_trace.pages.blocks import Block, Line, Page, plain, width_of
from agent_trace.text import printable
from agent_trace.ui.paint import highlighted, paint

# A move by this many lines reaches either end.
_FAR = 10**9
# The pager's wanted top while it looks for a match. No move can reach it.
_SEEKING = 3 * _FAR
# How long the pager may wrap lines before it lets key presses through.
_SLICE_SECONDS = 0.01


class Bar(Widget):
    """One line, which `draw` makes for a given width."""

    def __init__(
        self, draw: Callable[[int], Line], on_press: Callable[[int], None] | None = None, panel: bool = False
    ) -> None:
        super().__init__()
        self._draw, self._on_press = draw, on_press
        self._background = "panel" if panel else "background"

    def render_line(self, y: int) -> Strip:
        return paint(self._draw(self.size.width), self.size.width, self.app, self._background)

    def on_click(self, event: events.Click) -> None:
        if self._on_press:
            self._on_press(event.x)


class _Lines(ScrollView, can_focus=True):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)", show=False),
        Binding("down,j", "move(1)", show=False),
        Binding("pageup,ctrl+u", "page(-1)", show=False),
        Binding("pagedown,ctrl+d", "page(1)", show=False),
        Binding("home,g", f"move(-{_FAR})", show=False),
        Binding("end,G", f"move({_FAR})", show=False),
    ]

    @property
    def line_width(self) -> int:
        return max(self.size.width - 1, 0)  # the scrollbar's column is always kept free

    @property
    def top(self) -> int:
        return self.scroll_offset.y

    def _set_height(self, lines: int, top: int) -> None:
        self.virtual_size = Size(1, lines)
        self.scroll_to(y=top, animate=False, force=True, immediate=True)
        self.refresh()

    def render_lines(self, crop: Region) -> list[Strip]:
        # These lines have no CSS borders or padding, so Textual's pass for those, which is costly, is skipped.
        (gutter,) = paint([], 1, self.app)
        return [self.render_line(y).crop_extend(crop.x, crop.right, gutter.style) for y in crop.line_range]

    def action_move(self, lines: int) -> None:
        raise NotImplementedError

    def action_page(self, pages: int) -> None:
        self.action_move(pages * max(self.size.height - 1, 1))


class Rows(_Lines):
    """`draw(index, width)` makes a row. `on_move` hears of the user's moves, and `on_choose` of a double click."""

    def __init__(
        self,
        draw: Callable[[int, int], Line],
        on_move: Callable[[], None],
        on_choose: Callable[[], None] | None = None,
        id: str | None = None,
    ) -> None:
        super().__init__(id=id)
        self._draw, self._on_move, self._on_choose = draw, on_move, on_choose
        self.count = self.cursor = 0
        self.selectable: Callable[[int], bool] | None = None  # the cursor passes over other rows

    def show(self, count: int, cursor: int) -> None:
        """New rows, with the cursor's row left where it is on the screen."""
        self.count, cursor = count, min(max(cursor, -1), count - 1)
        # At the very top, rows that arrive above the cursor should come into view.
        top = 0 if self.top == 0 and cursor < self.size.height else self.top + cursor - self.cursor
        self.cursor = cursor
        self._set_height(count, top)

    def select(self, index: int) -> None:
        self.cursor = max(min(index, self.count - 1), 0)
        self.reveal_cursor()

    def reveal_cursor(self) -> None:
        height = max(self.size.height, 1)
        margin = min(height // 4, 3)
        self._set_height(self.count, max(min(self.top, self.cursor - margin), self.cursor + margin - height + 1))

    def action_move(self, lines: int) -> None:
        if self.count:
            wanted = max(min(self.cursor + lines, self.count - 1), 0)
            if self.selectable:
                onward, back = range(wanted, self.count), range(wanted, -1, -1)
                wanted = next(filter(self.selectable, chain(onward, back) if lines > 0 else chain(back, onward)))
            self.select(wanted)
            if lines < 0 and self.selectable and not any(map(self.selectable, range(wanted))):
                self._set_height(self.count, max(wanted - self.size.height + 1, 0))  # what is above comes into view
            self._on_move()

    def move_to_next(self, wanted: Callable[[int], bool], step: int) -> None:
        """Go round in the direction of `step`, to the first row that is wanted."""
        indexes = ((self.cursor + step * distance) % self.count for distance in range(1, self.count + 1))
        self.action_move(next(filter(wanted, indexes), self.cursor) - self.cursor)

    def on_resize(self) -> None:
        self.reveal_cursor()

    def on_click(self, event: events.Click) -> None:
        if (spot := event.get_content_offset(self)) is not None and self.top + spot.y < self.count:
            self.action_move(self.top + spot.y - self.cursor)
            if event.chain == 2 and self._on_choose:
                self._on_choose()

    def render_line(self, y: int) -> Strip:
        index, width = self.top + y, self.line_width
        selected = index == self.cursor and index < self.count
        line = self._draw(index, width - 1) if index < self.count else []
        gutter = ("▌" if selected else " ", "accent" if self.has_focus else "faint")
        background = ("cursor" if self.has_focus else "panel") if selected else "background"
        return paint([gutter, *line], width, self.app, background)


def _wrapped(block: Block, width: int) -> Iterator[Line]:
    prefix = block.lead
    room = max(width - max(width_of(block.lead), width_of(block.hang)), 8)
    if not block.text:
        yield prefix
    # A row is a whole line that fits, or else the most that ends at a space, or else as much as fits.
    for match in re.finditer(rf"[^\n]{{0,{room}}}\r?\n|[^\n]{{1,{room}}}(?:\Z| )|[^\n]{{{room}}}", block.text):
        row = printable(match[0]).rstrip("\n ")
        for piece in chop_cells(row, room) if cell_len(row) > room else [row]:
            yield [*prefix, (piece, block.style)]
            prefix = block.hang


class Pager(_Lines):
    """Shows a document, reading and wrapping it only as far as it is scrolled."""

    def __init__(self, document: Page = tuple) -> None:
        super().__init__()
        self.needle = ""
        self._document = document
        self._lines: list[Line] = []
        self._rest: Iterator[Line] = iter(())
        self._wanted_top = self._wrapped_to = 0

    def show(self, document: Page, keep_place: bool = False) -> None:
        self._document, self._lines, self._wrapped_to = document, [], self.line_width
        width = self._wrapped_to - 2
        self._rest = (line for block in document() for line in _wrapped(block, width)) if width > 0 else iter(())
        self._go_to(self.top if keep_place else 0)

    def as_text(self) -> str:
        whole = (block.text if block.role == "quote" else plain(block.lead) + block.text for block in self._document())
        lines = (line.rstrip(" ") for line in whole)
        return printable("\n".join(lines))

    def go_to_match(self) -> None:
        """Bring the first line that holds `needle` into view, if there is one."""
        lines, self._lines = chain(self._lines, self._rest), []
        self._rest = self._watch_for_match(lines)
        self._go_to(_SEEKING)

    def _watch_for_match(self, lines: Iterator[Line]) -> Iterator[Line]:
        for number, line in enumerate(lines):
            if self._wanted_top == _SEEKING and any(self.needle in piece.lower() for piece, _ in line):
                self._wanted_top = 0 if number < self.size.height else number - self.size.height // 3
            yield line
        if self._wanted_top == _SEEKING:
            self._wanted_top = 0

    def _go_to(self, top: int) -> None:
        self._wanted_top = top
        self._approach()

    def _approach(self) -> None:
        """Scroll towards the wanted top, as far as the lines have been wrapped, and come back if there is more."""
        if not self._read_ahead():
            self.set_timer(0.001, self._approach)  # lets key presses through
        self._set_height(len(self._lines), min(self._wanted_top, len(self._lines)))

    def _read_ahead(self, top: int = 0) -> bool:
        """Wrap lines until two screens past `top` and the wanted top; False if time ran out first."""
        deadline, ahead = time.monotonic() + _SLICE_SECONDS, 2 * self.size.height
        while len(self._lines) < max(self._wanted_top, top) + ahead and (line := next(self._rest, None)) is not None:
            self._lines.append(line)
            if time.monotonic() > deadline and len(self._lines) >= self.size.height:
                return False
        return True

    def action_move(self, lines: int) -> None:
        self._go_to(max(self.top + lines, 0))

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        self._read_ahead(round(new_value))  # for the wheel and the scrollbar
        self.virtual_size = Size(1, len(self._lines))

    def on_resize(self) -> None:
        if self.line_width != self._wrapped_to:
            self.show(self._document, keep_place=True)
        else:
            self._go_to(self.top)

    def render_line(self, y: int) -> Strip:
        line = self._lines[self.top + y] if self.top + y < len(self._lines) else []
        return paint([(" ", ""), *highlighted(line, self.needle)], self.line_width, self.app)
