"""What a tool returns, as history items."""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from spanwise.items import File, ResultItem, ToolResultFile, ToolResultText
from spanwise.tools.json_values import JsonWriter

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
    writer = JsonWriter()
    try:
        text = writer.write(value)
    except Exception:
        logger.exception("A tool returned a %s that cannot be written as JSON.", type(value).__name__)
        return f"The call ran, but its result, of the type {type(value).__name__}, cannot be shown."
    stand_ins = []
    if writer.left_out:
        logger.warning("A tool's result holds a %s, which cannot be written as JSON.", writer.left_out[0])
        stand_ins.append("<its type>")
    if writer.has_replaced_characters:
        logger.warning("A tool's result holds a lone surrogate, which cannot be written as JSON.")
        stand_ins.append('"?" for a character')
    if stand_ins:
        return f"The call ran. What cannot be shown of its result is given as {', or '.join(stand_ins)}: {text}"
    return text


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
