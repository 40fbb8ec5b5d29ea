"""Splits a docstring between a tool's description and its parameters, in Google, NumPy, Sphinx or epydoc style.

Only an entry that names a known parameter is taken out. All else stays in the description as it was written, so a
layout that is not recognised still reaches the model.
"""

import re
import textwrap
from collections.abc import Iterator, Mapping

from msgspec import Struct

_HEADING = re.compile(r"((keyword|other) )?(args|arguments|parameters|params):?", re.IGNORECASE)
_UNDERLINE = re.compile(r"-{3,}")
_NAMES = r"(?P<names>\*{0,2}\w+(, *\w+)*)"
# name (type): text
_GOOGLE = re.compile(rf"([-*] +)?`?{_NAMES}`? *(\((?P<type>.*?)\))? *:(?P<text>.*)")
# name : type
_NUMPY = re.compile(rf"{_NAMES}( *:(?P<type>.*))?(?P<text>)")
# :param type name: text
_FIELD = re.compile(r"[:@](param|parameter|arg|argument|key|keyword) +((?P<type>[^:]+) )?(?P<names>\w+) *:(?P<text>.*)")
# :type name: type
_FIELD_TYPE = re.compile(r"[:@]type +(?P<names>\w+) *:(?P<type>.*)(?P<text>)")
_WORD = re.compile(r"\w+")
_FILLER_WORDS = {"optional", "required", "of", "or"}


class _Entry(Struct):
    names: list[str]
    type: str
    text: str
    lines: range


def split_docstring(docstring: str, types: Mapping[str, str]) -> tuple[str, dict[str, str]]:
    """The description, and what is said of each parameter in `types`, which maps its name to its type as text."""
    lines = docstring.splitlines()
    moved: set[int] = set()
    said: dict[str, list[str]] = {}
    for heading, entries in _sections(lines, types):
        known = [entry for entry in entries if all(name in types for name in entry.names)]
        if known and len(known) == len(entries):
            moved.update(heading)
        for entry in known:
            moved.update(entry.lines)
            for name in entry.names:
                said.setdefault(name, []).extend([entry.text, _type_note(entry.type, types[name])])
    kept: list[str] = []
    for number, line in enumerate(lines):
        # Taking a section out must not leave two blank lines in a row.
        is_extra_blank = not line.strip() and number - 1 in moved and not (kept and kept[-1].strip())
        if number not in moved and not is_extra_blank:
            kept.append(line)
    return "\n".join(kept).strip(), {name: " ".join(filter(None, parts)) for name, parts in said.items()}


def _type_note(written: str, annotation: str) -> str:
    """An entry's type, if it says more than the schema does, as "ISO date" does of a string."""
    new_words = set(_WORD.findall(written.lower())) - set(_WORD.findall(annotation.lower())) - _FILLER_WORDS
    return f"({written})" if new_words else ""


def _sections(lines: list[str], types: Mapping[str, str]) -> Iterator[tuple[range, list[_Entry]]]:
    """Each list of parameters: the lines of its heading, if it has one, and its entries."""
    number = 0
    while number < len(lines):
        line = lines[number].strip()
        entries = []
        if _HEADING.fullmatch(line):
            start = number + 2 if _is_underlined(lines, number) else number + 1
            entries = list(_entries_under(lines, number, start, types))
        elif match := _FIELD.fullmatch(line) or _FIELD_TYPE.fullmatch(line):
            entries = [_entry(match, lines, number, runs_on=True)]
        if entries:
            yield range(number, entries[0].lines.start), entries
        number = entries[-1].lines.stop if entries else number + 1


def _entries_under(lines: list[str], heading: int, number: int, types: Mapping[str, str]) -> Iterator[_Entry]:
    pattern = _NUMPY if _is_underlined(lines, heading) else _GOOGLE
    indent = None
    while number < len(lines):
        line = lines[number]
        if not line.strip():
            number += 1
            continue
        indent = _indent(line) if indent is None else indent
        match = pattern.fullmatch(line.strip())
        if not match or _indent(line) != indent:
            return
        is_indented = indent > _indent(lines[heading])
        # Where entries are level with their heading, only a word such as "Returns" shows that the list has ended.
        if not is_indented and match["names"] not in types and match["names"][0].isupper():
            return
        entry = _entry(match, lines, number, runs_on=is_indented)
        yield entry
        number = entry.lines.stop


def _entry(match: re.Match[str], lines: list[str], start: int, *, runs_on: bool) -> _Entry:
    """An entry goes on over deeper lines. With `runs_on`, also over adjacent level ones that start nothing new."""
    indent, stop = _indent(lines[start]), start + 1
    for number in range(start + 1, len(lines)):
        line = lines[number].strip()
        if not line:
            continue
        depth = _indent(lines[number]) - indent
        is_plain_text = not line.startswith((":", "@")) and not _GOOGLE.fullmatch(line)
        if not (depth > 0 or (runs_on and depth == 0 and number == stop and is_plain_text)):
            break
        stop = number + 1
    rest = textwrap.dedent("\n".join(lines[start + 1 : stop]))
    names = [name.strip() for name in match["names"].split(",")]
    return _Entry(names, (match["type"] or "").strip(), f"{match['text']}\n{rest}".strip(), range(start, stop))


def _is_underlined(lines: list[str], number: int) -> bool:
    return number + 1 < len(lines) and bool(_UNDERLINE.fullmatch(lines[number + 1].strip()))


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
