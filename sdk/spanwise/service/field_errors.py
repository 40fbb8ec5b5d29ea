"""Says what is wrong with a request in the client's terms: by its own field names, and each mistake once."""

from collections.abc import Mapping
from json import JSONDecodeError
from typing import Any

from fastapi.exceptions import RequestValidationError

from spanwise.service.schemas import FieldError, WrongField

_MOST_ERRORS = 20


def field_errors(error: RequestValidationError) -> list[FieldError]:
    if isinstance(error.__cause__, JSONDecodeError):
        return [FieldError(field="body", message=f"Invalid JSON. {error.__cause__}")]
    # Several dependencies may ask for one header, and each reports it.
    found = dict.fromkeys(_describe(entry, error.body) for entry in error.errors()[:_MOST_ERRORS])
    # A value is tried as each type that its field allows. The type that failed furthest in is the one that was meant.
    return [
        FieldError(field=field, message=message)
        for field, message in found
        if not any(other.startswith(f"{field}.") for other, _ in found)
    ]


def _describe(entry: Mapping[str, Any], body: Any) -> tuple[str, str]:
    """The field and the message of one of pydantic's errors."""
    source, *location = entry["loc"] or ["body"]
    cause = entry.get("ctx", {}).get("error")
    if isinstance(cause, WrongField):
        return cause.field, str(cause)
    if source == "body":
        missing_name = [location.pop()] if location and entry["type"] == "missing" else []
        location = _path_in(body, location) + missing_name
    return ".".join(map(str, location)) or source, entry["msg"].removeprefix("Value error, ")


def _path_in(value: Any, location: list[str | int]) -> list[str | int]:
    """Without the names of types, which pydantic puts between the keys."""
    path = []
    for step in location:
        is_key = isinstance(value, dict) and step in value
        is_index = isinstance(value, list) and isinstance(step, int)
        if is_key or is_index:
            path.append(step)
            value = value[step]
    return path
