"""The flat history: frozen items with scalar fields, and the tool definitions that go to a model beside them."""

import base64
import mimetypes
import re
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self, get_args
from urllib.parse import unquote_to_bytes

import msgspec


def encodable(text: str) -> str:
    """Replace lone surrogates (as in undecodable file names), which no wire format can carry."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def to_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def parse_object(text: str) -> dict[str, Any] | None:
    """The JSON object in `text`, or None if it holds anything else."""
    try:
        return msgspec.json.decode(text, type=dict)
    except (msgspec.DecodeError, RecursionError):
        return None


@dataclass(frozen=True, kw_only=True)
class _Item:
    span_id: str | None = field(default=None, compare=False, repr=False)
    provider_data: str | None = field(default=None, repr=False)
    parent_call_id: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        content = self.__dict__["content"]
        if not isinstance(content, str):
            raise TypeError(f"{type(self).__name__}.content must be a string, not {type(content).__name__}.")
        self.__dict__["content"] = encodable(content)

    def replace(self, **changes: str | None) -> Self:
        """A copy with some fields changed."""
        copy = object.__new__(type(self))
        copy.__dict__.update(self.__dict__, **changes)
        return copy


@dataclass(frozen=True)
class File:
    """A file that a tool returns. `kind` is its MIME type; `content` is an http(s) or data URL."""

    kind: str
    content: str

    def __post_init__(self) -> None:
        _require_url(self.content)

    @classmethod
    def from_bytes(cls, data: bytes, kind: str) -> Self:
        return cls(kind, f"data:{media_type(kind)};base64,{base64.b64encode(data).decode()}")

    @classmethod
    def from_path(cls, path: str | PathLike[str], kind: str | None = None) -> Self:
        guess, compression = mimetypes.guess_type(path)
        if kind is None and (guess is None or compression):
            raise ValueError(f"Cannot tell the MIME type of {path} from its name. Pass kind=.")
        return cls.from_bytes(Path(path).read_bytes(), kind or str(guess))


def _require_url(content: str) -> None:
    if not content[:8].lower().startswith(("data:", "http://", "https://")):
        raise ValueError("A file's content must be an http(s) or data URL. Use from_path or from_bytes for others.")


def media_type(kind: str) -> str:
    return kind.partition(";")[0].strip().lower()


def inline_bytes(url: str) -> bytes | None:
    """The bytes of a data URL; None for a link."""
    if url[:5].lower() != "data:":
        return None
    header, _, data = url.partition(",")
    return base64.b64decode(data) if header.lower().endswith(";base64") else unquote_to_bytes(data)


@dataclass(frozen=True)
class InputText(_Item):
    content: str
    type: Literal["input_text"] = field(default="input_text", kw_only=True, repr=False)


@dataclass(frozen=True)
class InputFile(_Item, File):
    type: Literal["input_file"] = field(default="input_file", kw_only=True, repr=False)

    def __post_init__(self) -> None:
        _require_url(self.content)


@dataclass(frozen=True)
class OutputText(_Item):
    content: str
    type: Literal["output_text"] = field(default="output_text", kw_only=True, repr=False)


@dataclass(frozen=True)
class OutputReasoning(_Item):
    content: str
    type: Literal["output_reasoning"] = field(default="output_reasoning", kw_only=True, repr=False)


@dataclass(frozen=True)
class ContextSummary(_Item):
    """Stands for everything before it: the model sees the history from the last one on."""

    content: str
    type: Literal["context_summary"] = field(default="context_summary", kw_only=True, repr=False)


@dataclass(frozen=True)
class ToolUse(_Item):
    tool_use_id: str
    name: str
    content: str
    type: Literal["tool_use"] = field(default="tool_use", kw_only=True, repr=False)
    # Set while the call waits for approval, so that the resumed trace can link back.
    paused_trace_id: str | None = field(default=None, kw_only=True, compare=False, repr=False)


@dataclass(frozen=True)
class ToolResultText(_Item):
    tool_use_id: str
    content: str
    is_error: bool = False
    type: Literal["tool_result_text"] = field(default="tool_result_text", kw_only=True, repr=False)


@dataclass(frozen=True)
class ToolResultFile(_Item):
    tool_use_id: str
    kind: str
    content: str
    type: Literal["tool_result_file"] = field(default="tool_result_file", kw_only=True, repr=False)

    def __post_init__(self) -> None:
        _require_url(self.content)


@dataclass(frozen=True)
class ProviderToolUse(_Item):
    """A call that the provider ran itself, such as a web search. `content` is its JSON arguments."""

    tool_use_id: str
    name: str
    content: str
    type: Literal["provider_tool_use"] = field(default="provider_tool_use", kw_only=True, repr=False)


@dataclass(frozen=True)
class ProviderToolResult(_Item):
    """What a `ProviderToolUse` found, as text for people to read. Its issuer gets `provider_data` back instead."""

    tool_use_id: str
    content: str
    type: Literal["provider_tool_result"] = field(default="provider_tool_result", kw_only=True, repr=False)


InputItem = InputText | InputFile
OutputItem = OutputText | OutputReasoning | ToolUse | ProviderToolUse | ProviderToolResult
ResultItem = ToolResultText | ToolResultFile
FileItem = InputFile | ToolResultFile
Item = InputItem | OutputItem | ResultItem | ContextSummary

_CLASSES: dict[str, type[Item]] = {cls.type: cls for cls in get_args(Item)}


def to_row(item: Item) -> dict[str, Any]:
    values = ((name, getattr(item, name)) for name in item.__dataclass_fields__)
    return {"type": item.type} | {name: value for name, value in values if value is not None}


def to_items(rows: Iterable[Item | Mapping[str, Any]]) -> list[Item]:
    """Items from items or table rows. Null and unrelated columns are ignored, and 0 or 1 can stand for a flag."""
    items: list[Item] = []
    for position, row in enumerate(rows):
        if isinstance(row, Item):
            items.append(row)
            continue
        cls = _CLASSES.get(str(row.get("type"))) if isinstance(row, Mapping) else None
        if cls is None:
            raise ValueError(f"Item {position} must be an item, or a dict whose type is one of: {', '.join(_CLASSES)}.")
        try:
            items.append(msgspec.convert({k: v for k, v in row.items() if v is not None}, cls, strict=False))
        except msgspec.ValidationError as error:
            raise ValueError(f"Item {position} is not a valid {cls.type}: {error}") from None
    return items


def dump_history(items: Iterable[Item]) -> str:
    return to_json([to_row(item) for item in items])


def load_history(text: str | bytes) -> list[Item]:
    try:
        rows = msgspec.json.decode(text.decode("utf-8-sig") if isinstance(text, bytes) else text.lstrip("\ufeff"))
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"The history is not valid JSON: {error}") from None
    if not isinstance(rows, list):
        raise ValueError("The history must be a JSON array of items, as dump_history writes it.")
    return to_items(rows)


def insert_result(history: list[Item], result: ResultItem) -> None:
    """Put a tool result after its turn's calls, in call order, whichever tool finished first."""
    start = next(
        (
            position
            for position in range(len(history) - 1, -1, -1)
            if isinstance(call := history[position], ToolUse) and call.tool_use_id == result.tool_use_id
        ),
        len(history),
    )
    later_calls = set()
    position = start + 1
    while position < len(history) and isinstance(item := history[position], OutputItem):
        if isinstance(item, ToolUse):
            later_calls.add(item.tool_use_id)
        position += 1
    while position < len(history) and isinstance(item := history[position], ResultItem):
        if item.tool_use_id in later_calls:
            break
        position += 1
    history.insert(position, result)


@dataclass(frozen=True)
class ToolDef:
    """A tool as the model sees it. `parameters` is a JSON schema with an object at its root."""

    name: str
    description: str
    parameters: dict[str, Any]


@lru_cache(maxsize=4096)
def wire_name(name: str) -> str:
    """The spelling of a tool name that every provider accepts."""
    safe = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    if not re.match(r"[A-Za-z_]", safe):
        safe = f"_{safe}"
    if len(safe) > 64 or not name.isascii():
        return f"{safe[:55]}_{zlib.crc32(name.encode()):08x}"
    return safe
