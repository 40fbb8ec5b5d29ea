"""The theme, and turning lines into strips. No text here passes through a markup parser."""

from functools import cache
from typing import Any

from rich.segment import Segment
from rich.style import Style
from textual.app import App
from textual.strip import Strip
from textual.theme import Theme

from agent_trace.pages import palette
from agent_trace.pages.blocks import Line, fit


def theme(name: str) -> Theme:
    dark = name == "dark"
    colours = {each: palette.colour(each, dark) for each in palette.COLOURS}
    return Theme(
        name,
        dark=dark,
        primary=colours["accent"],
        accent=colours["accent"],
        foreground=colours["text"],
        background=colours["background"],
        surface=colours["background"],
        panel=colours["panel"],
        success=colours["ok"],
        warning=colours["warning"],
        error=colours["error"],
        variables={
            "footer-background": colours["panel"],
            "footer-key-foreground": colours["accent"],
            "footer-description-foreground": colours["muted"],
            "scrollbar": colours["faint"],
            "scrollbar-background": colours["background"],
        },
    )


@cache
def _style(names: str, background: str, dark: bool, no_color: bool) -> Style:
    words = names.split()
    colour = next((word for word in words if word in palette.COLOURS or word in palette.ALIASES), "text")
    matched, selected = "match" in words, background == "cursor"
    emphasis = Style(bold="bold" in words, italic="italic" in words, underline="underline" in words, reverse=matched)
    if no_color:
        quiet = palette.ALIASES.get(colour, colour) in ("muted", "faint")
        return emphasis + Style(reverse=matched != selected, dim=quiet and not selected)
    return emphasis + Style(
        color=palette.colour("warning" if matched else colour, dark), bgcolor=palette.colour(background, dark)
    )


def highlighted(line: Line, needle: str) -> Line:
    marked: Line = []
    for piece, style in line:
        while needle and (at := piece.lower().find(needle)) >= 0:
            marked += [(piece[:at], style), (piece[at : at + len(needle)], "match")]
            piece = piece[at + len(needle) :]
        marked.append((piece, style))
    return marked


def paint(line: Line, width: int, app: App[Any], background: str = "background") -> Strip:
    look = background, app.current_theme.dark, app.no_color
    return Strip([Segment(piece, _style(style, *look)) for piece, style in fit(line, width) if piece], width)
