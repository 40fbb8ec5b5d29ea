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

from spanwise.items import FileItem, InputText, Item, OutputItem, inline_bytes, to_items

Cases = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
_FIELDS = ("input", "id", "expected", "metadata")
# What may stand between two cases. A byte order mark does where two files were joined.
_SEPARATORS = re.compile(r"[\s\ufeff,]*")


class Case(TypedDict):
    """A case as a scorer gets it: `case["expected"]`. That key is absent if the case has no expected value."""

    id: str
    input: Any
    metadata: dict[str, Any]
    expected: NotRequired[Any]


@dataclass(frozen=True)
class CheckedCase:
    """A case, with its input as history items."""

    case: Case
    items: list[Item]
    # These two as plain JSON values, for the trace.
    expected: Any
    metadata: Any
    # A digest of the input and the expected value.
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
    rows: Iterable[tuple[int, Any]]
    if isinstance(cases, str | os.PathLike):
        rows, unit, source = _rows_in_file(Path(cases)), "line", f" of {cases}"
    else:
        rows, unit, source = enumerate(cases, 1), "case", ""
    checked: list[CheckedCase] = []
    number_by_id: dict[str, int] = {}
    for number, row in rows:
        try:
            one = _check(row)
            case_id = one.case["id"]
            if first := number_by_id.get(case_id):
                same = "input and expected value" if case_id == one.digest else f"id, {case_id!r},"
                raise ValueError(f"It has the same {same} as {unit} {first}. Give each an id of its own.")
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"{unit.capitalize()} {number}{source} is not a valid case. {error}") from None
        checked.append(one)
        number_by_id[case_id] = number
    if not checked:
        raise ValueError(f"There are no cases in {cases}." if source else "There are no cases.")
    return checked


def _rows_in_file(path: Path) -> Iterator[tuple[int, Any]]:
    """Each JSON value with the line that it starts on. They may be pretty-printed, or the elements of one array."""
    try:
        text = path.read_text(encoding="utf-8-sig").rstrip()
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8. Save it as UTF-8, with one JSON object a line.") from None
    start, end = _skip_separators(text, 0), len(text)
    if text.startswith("[", start) and text.endswith("]"):
        start, end = _skip_separators(text, start + 1), end - 1
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    line, counted_up_to = 1, 0
    while start < end:
        line += text.count("\n", counted_up_to, start)
        counted_up_to = start
        try:
            row, after = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            advice = 'Write one object a line, such as {"input": "Hello."}'
            raise ValueError(f"Line {line} of {path} is not valid JSON: {error}. {advice}") from None
        yield line, row
        start = _skip_separators(text, after)


def _skip_separators(text: str, position: int) -> int:
    separators = _SEPARATORS.match(text, position)
    return separators.end() if separators else position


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
    # An item's repr has what a model is sent, and none of its random ids. Stored evaluations are paired by this
    # digest, so it must stay the same from release to release.
    digest = hashlib.sha256(ascii((items, plain_expected)).encode()).hexdigest()[:12]
    case = new_case(digest if given_id in (None, "") else str(given_id), fields["input"], expected, metadata)
    return CheckedCase(case, items, plain_expected, as_json_value(metadata), digest)


def _items(input: Any) -> list[Item]:
    if not isinstance(input, str | list | tuple):
        raise ValueError("It needs an input: a string, or a list of history items.")
    items: list[Item] = [InputText(input)] if isinstance(input, str) else to_items(input)
    if not any(item.content.strip() for item in items):
        raise ValueError("Its input is empty.")
    if isinstance(items[-1], OutputItem):
        raise ValueError(f"Its input ends with the model's own {items[-1].type}. An answer belongs in expected.")
    for position, item in enumerate(items):
        try:
            if isinstance(item, FileItem):
                inline_bytes(item.content)
        except ValueError as error:
            raise ValueError(f"Item {position} is a file whose base64 is damaged: {error}.") from None
    return items


def as_json_value(value: Any) -> Any:
    return msgspec.json.decode(msgspec.json.encode(value, enc_hook=_dump_model, order="sorted"))


def _dump_model(value: Any) -> Any:
    if not hasattr(value, "model_dump"):
        raise TypeError(f"Its expected value and metadata must fit in JSON, which a {type(value).__name__} does not.")
    return value.model_dump(mode="json")
