"""Reads a dataset, and checks all of it before anything runs."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import msgspec

from spanwise.items import InputText, Item, to_items

Cases = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
_FIELDS = ("input", "id", "expected", "metadata")
_SPACE = re.compile(r"[\s\ufeff,]*")


class Case(TypedDict):
    """A case as a scorer gets it: `case["expected"]`. That key is absent if the case has no expected value."""

    id: str
    input: Any
    metadata: dict[str, Any]
    expected: NotRequired[Any]


@dataclass(frozen=True)
class CheckedCase:
    case: Case
    items: list[Item]
    # As plain JSON values, for the trace.
    expected: Any
    metadata: Any
    # Of the input and the expected value.
    digest: str


def new_case(case_id: str, input: Any, expected: Any, metadata: Any) -> Case:
    case = Case(id=case_id, input=input, metadata=metadata or {})
    if expected is not None:
        case["expected"] = expected
    return case


def read_cases(cases: Cases) -> list[CheckedCase]:
    """Raises ValueError, which names the line or the position of a bad case."""
    if isinstance(cases, Mapping):
        raise TypeError("cases must be a path or a list of dicts, and not one dict.")
    is_file = isinstance(cases, str | os.PathLike)
    unit, source = ("line", f" of {cases}") if is_file else ("case", "")
    rows = _rows_in_file(Path(cases)) if isinstance(cases, str | os.PathLike) else enumerate(cases, 1)
    checked: list[CheckedCase] = []
    numbers: dict[str, int] = {}
    for number, row in rows:
        try:
            checked.append(one := _check(row))
            if (case_id := one.case["id"]) in numbers:
                same = "input and expected value" if case_id == one.digest else f"id, {case_id!r},"
                raise ValueError(f"It has the same {same} as {unit} {numbers[case_id]}. Give each an id of its own.")
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"{unit.capitalize()} {number}{source} is not a valid case. {error}") from None
        numbers[case_id] = number
    if not checked:
        raise ValueError(f"There are no cases{f' in {cases}' * is_file}.")
    return checked


def _rows_in_file(path: Path) -> Iterator[tuple[int, Any]]:
    """Each JSON value with the line that it starts on. They may be pretty-printed, or the elements of one array."""
    try:
        text = path.read_text(encoding="utf-8-sig").rstrip()
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8. Save it as UTF-8, with one JSON object a line.") from None
    start, end = _after_space(text, 0), len(text)
    if text.startswith("[", start) and text.endswith("]"):
        start, end = _after_space(text, start + 1), end - 1
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    line, counted = 1, 0
    while start < end:
        line, counted = line + text.count("\n", counted, start), start
        try:
            row, after = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            advice = 'Write one object a line, such as {"input": "Hello."}'
            raise ValueError(f"Line {line} of {path} is not valid JSON: {error}. {advice}") from None
        yield line, row
        start = _after_space(text, after)


def _after_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(row := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"it has the key {max(row, key=keys.count)!r} twice")
    return row


def _check(row: Any) -> CheckedCase:
    if not isinstance(row, Mapping):
        raise ValueError('It must be an object, such as {"input": "Hello."}.')
    fields = {str(key).strip().lower(): value for key, value in row.items()}
    if len(fields) < len(row):
        raise ValueError("It has two spellings of one field.")
    if unknown := fields.keys() - _FIELDS:
        raise ValueError(f"It has the field {min(unknown)!r}. The fields are: {', '.join(_FIELDS)}.")
    given_id, expected, metadata = fields.get("id"), fields.get("expected"), fields.get("metadata")
    if isinstance(given_id, bool) or not isinstance(given_id, str | int | None):
        raise ValueError("Its id must be a string or a whole number.")
    if not isinstance(metadata, Mapping | None):
        raise ValueError("Its metadata must be an object.")
    items, plain_expected = _items(fields.get("input")), as_json_value(expected)
    # An item's repr has what a model is sent, and none of its random ids.
    digest = hashlib.sha256(ascii((items, plain_expected)).encode()).hexdigest()[:12]
    case = new_case(digest if given_id in (None, "") else str(given_id), fields["input"], expected, metadata)
    return CheckedCase(case, items, plain_expected, as_json_value(metadata), digest)


def _items(input: Any) -> list[Item]:
    if not isinstance(input, str | list | tuple):
        raise ValueError("It needs an input: a string, or a list of history items.")
    items: list[Item] = [InputText(input)] if isinstance(input, str) else to_items(input)
    if not any(item.content.strip() for item in items):
        raise ValueError("Its input is empty.")
    return items


def as_json_value(value: Any) -> Any:
    return msgspec.json.decode(msgspec.json.encode(value, enc_hook=_dump_model, order="sorted"))


def _dump_model(value: Any) -> Any:
    if not hasattr(value, "model_dump"):
        raise TypeError(f"Its expected value and metadata must fit in JSON, which a {type(value).__name__} does not.")
    return value.model_dump(mode="json")
