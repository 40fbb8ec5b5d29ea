"""Turning values into text that is safe for a terminal."""

import ast
import json
import re
from datetime import datetime
from typing import Any

from agent_trace.spans import MAX_DEPTH, SECOND, Usage

# Controls, bidirectional overrides and lone surrogates: all that could drive a terminal or disguise text.
_UNSAFE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out unsafe characters, keeping line breaks."""
    spaced = text.replace("\r\n", "\n").replace("\t", "    ")
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], spaced)


def one_line(text: str, limit: int = 200) -> str:
    line = printable(" ".join(text[: limit * 4].split()))
    return line if len(line) <= limit and len(text) <= limit * 4 else line[: limit - 1] + "…"


def to_json(value: Any, indent: int | None = 2) -> str:
    """JSON that keeps non-ASCII text readable and escapes what `printable` would."""
    try:
        text = json.dumps(value, indent=indent, ensure_ascii=False, default=repr, allow_nan=False)
    except ValueError:  # JSON has no NaN or Infinity, so they become strings
        return to_json(json.loads(json.dumps(value, default=repr), parse_constant=str), indent)
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def parsed(value: Any) -> Any:
    """The object or array that a string holds as JSON; anything else unchanged."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        try:
            document = json.loads(value)
        except (ValueError, RecursionError):
            return value
        return value if _is_too_deep(document) else document
    return value


def parsed_any(value: Any) -> Any:
    """Like `parsed`, but also for a string, a number or a flag in JSON."""
    match parsed(f"[{value}]") if isinstance(value, str) else None:
        case [only]:
            return only
    return value


def parsed_python(value: Any) -> Any:
    """Like `parsed`, but also for a dict or a list as Python prints it."""
    document = parsed(value)
    if document is not value or not isinstance(value, str) or value[:1] not in ("{", "["):
        return document
    try:
        return parsed(json.dumps(ast.literal_eval(value), default=repr))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return value


def _is_too_deep(document: Any) -> bool:
    level = [document]
    for _ in range(MAX_DEPTH):
        inside = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [each for values in inside for each in values if isinstance(each, dict | list)]):
            return False
    return True


def as_text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=repr)


def pretty(text: str, indent: int | None = 2) -> str:
    """Respell JSON to be read. Very long text is left alone, since parsing it would stall the screen."""
    value = parsed(text) if len(text) < 100_000 else text
    return text if value is text else to_json(value, indent)


def duration(nanoseconds: float) -> str:
    seconds = nanoseconds / SECOND
    if seconds < 0.0009995:
        return f"{seconds * 1e6:.0f}µs"
    if seconds < 0.9995:
        return f"{seconds * 1e3:.0f}ms"
    if seconds < 59.95:
        return f"{seconds:.2f}s" if seconds < 9.995 else f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes}m{rest:02}s"
    return f"{minutes // 60}h{minutes % 60:02}m" if minutes < 6000 else f"{minutes // 1440}d"


def count(number: int | None) -> str:
    if number is None:
        return ""
    if number < 10_000:
        return f"{number:,}"
    return f"{number / 1e3:.1f}k" if number < 999_950 else f"{number / 1e6:.1f}M"


def dollars(amount: float | None) -> str:
    if amount is None:
        return ""
    if 0 < amount < 0.00005:
        return "<$.0001"
    return f"${amount:.4f}" if amount < 1 else f"${amount:,.2f}"


def cost(usage: Usage) -> str:
    """With a tilde when any of it is an estimate."""
    if usage.estimated_cost is None:
        return dollars(usage.cost)
    shown = dollars(usage.spent)
    if shown.startswith("<"):  # "~<$.0001" would not fit the column
        return "~$" + f"{usage.spent:.5f}".lstrip("0")
    return f"~{shown}"


def at_least(figure: str, is_short: bool) -> str:
    """With a plus after a figure that leaves something out."""
    return f"{figure}+" if figure and is_short else figure


def clock(nanoseconds: int, layout: str = "%Y-%m-%d %H:%M:%S") -> str:
    return datetime.fromtimestamp(nanoseconds // SECOND).strftime(layout)


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def dotted(*parts: str) -> str:
    """The parts that are not empty, with a dot between them."""
    return " · ".join(part for part in parts if part)
