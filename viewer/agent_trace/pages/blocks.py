"""What a page is made of. Text in it is as the trace had it, so whatever draws it must make it safe."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from rich.cells import cell_len, set_cell_size

from agent_trace.text import printable

# Pieces of text, each with the names of its styles, such as "agent bold". `palette` has their colours.
Line = list[tuple[str, str]]


@dataclass
class Block:
    """A paragraph. In a terminal, `lead` starts its first line and `hang` the others.

    The lead of a `title`, a `section` or a `label` starts with our own words, and the rest of it is the trace's.
    The lead of a `quote` is only its margin.
    """

    text: str = ""
    style: str = ""
    lead: Line = field(default_factory=list)
    hang: Line = field(default_factory=list)
    role: Literal["text", "title", "section", "label", "quote"] = "text"


Page = Callable[[], Iterable[Block]]


def section(title: str, note: str = "") -> Iterator[Block]:
    yield Block()
    yield Block(lead=[(title.upper(), "muted bold"), (f"  {note}", "muted")], role="section")


def quote(body: str, colour: str, style: str = "") -> Block:
    margin: Line = [("▎ ", colour)]
    return Block(body, style, margin, margin, "quote")


def plain(line: Line) -> str:
    return "".join(piece for piece, _ in line)


def width_of(line: Line) -> int:
    return sum(cell_len(piece) for piece, _ in line)


def fit(line: Line, width: int) -> Line:
    """Exactly `width` cells of safe text: padded, or cut with an ellipsis."""
    fitted: Line = []
    for piece, style in line:
        piece = printable(piece[: 4 * width + 4]).replace("\n", " ")
        size = cell_len(piece)
        if size > width:
            return [*fitted, (set_cell_size(piece, width - 1) + "…", style)] if width > 0 else fitted
        fitted.append((piece, style))
        width -= size
    return [*fitted, (" " * width, "")]


def spread(left: Line, right: Line, width: int) -> Line:
    """One line with `right` at its right edge, and `left` cut or padded to fill the rest."""
    return fit(left, max(width - width_of(right), 0)) + right
