"""What a tool returns, as history items."""

import json
import logging
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from spanwise.items import File, ResultItem, ToolResultFile, ToolResultText

logger = logging.getLogger("spanwise.tools")

Value = TypeVar("Value")


@dataclass(frozen=True)
class ModelOutput(Generic[Value]):
    """Return `ModelOutput(value)` from a tool to end the run, with `value` as its output and no further model call."""

    value: Value


@dataclass
class ToolResult:
    """One call's outcome, as an `after_tool` hook gets it.

    `items` is what the model will see, and the hook may edit it. `output` is the `ModelOutput` that the tool
    returned, if any.
    """

    items: list[ResultItem]
    output: ModelOutput[Any] | None = None

    @property
    def is_error(self) -> bool:
        """Whether the model is told that the call failed."""
        return any(isinstance(item, ToolResultText) and item.is_error for item in self.items)

    @property
    def text(self) -> str:
        """The text items, joined. Files are left out."""
        return "\n".join(item.content for item in self.items if isinstance(item, ToolResultText))


def to_text(value: object) -> str:
    """A string as it is, and anything else as JSON.

    It never raises. The tool has run by now, and a model that was told of a failure would call it again.
    """
    if isinstance(value, str):
        return value
    import pydantic_core

    left_out: list[str] = []

    def encode_unknown(part: object) -> object:
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(part, numpy.generic | numpy.ndarray):
            return _from_numpy(part)
        # Only the type: an object's repr can hold a secret.
        left_out.append(type(part).__name__)
        return f"<{left_out[-1]}>"

    try:
        text = pydantic_core.to_json(value, fallback=encode_unknown).decode()
    except Exception:
        logger.exception("A tool returned a %s that cannot be written as JSON.", type(value).__name__)
        return f"The call ran, but its result, of the type {type(value).__name__}, cannot be shown."
    if left_out:
        logger.warning("A tool's result holds a %s, which cannot be written as JSON.", left_out[0])
        return f"The call ran. What cannot be shown of its result is given as <its type>: {text}"
    return text


def _from_numpy(value: Any) -> object:
    if value.dtype.kind in "mM":
        # tolist would give some times and durations as bare counts of nanoseconds.
        return [_from_numpy(part) for part in value] if value.ndim else str(value)
    if value.dtype.kind == "f" and value.dtype.itemsize != 8:
        # By way of text, so that a float32 of 0.1 is not shown as 0.10000000149011612.
        return value.astype(str).astype(float).tolist()
    return value.tolist()


def to_result(tool_use_id: str, value: object) -> ToolResult:
    """The result of a call that returned `value`. It is never an error."""
    if isinstance(value, ModelOutput):
        text = to_text(value.value)
        if isinstance(value.value, str):
            # A string that looks like JSON is quoted, so that a replay can tell "42" from 42.
            with suppress(ValueError, RecursionError):
                json.loads(text)
                text = json.dumps(text, ensure_ascii=False)
        return ToolResult([ToolResultText(tool_use_id, text)], value)
    has_files = isinstance(value, list | tuple) and any(isinstance(part, File) for part in value)
    parts: Any = value if has_files else [value]
    return ToolResult([_to_item(tool_use_id, part) for part in parts])


def _to_item(tool_use_id: str, part: object) -> ResultItem:
    if isinstance(part, File):
        return ToolResultFile(tool_use_id, part.kind, part.content)
    return ToolResultText(tool_use_id, to_text(part))
