"""The flat history: frozen items with scalar fields, and the tool definitions that go to a model beside them."""

import base64
import mimetypes
import os
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, Self, TypeVar, get_args
from urllib.parse import unquote_to_bytes

import msgspec

from spanwise.item_ids import new_item_id

CallStatus = Literal["proposed", "waiting", "running", "done"]
WaitsFor = Literal["approval", "result"]

# The files that every model takes: images and PDFs as they are, and text types as text.
IMAGES_AND_PDF = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")
TEXT_TYPES = re.compile(r"text/.*|.*[/+](json|xml|yaml|x-yaml|csv|toml|sql|javascript|x-ndjson|jsonl|x-sh)")

# Python's own table lacks these on some versions, and a slim container has no system table to add them.
_MIME_TYPES = {
    ".webp": "image/webp",
    ".heic": "image/heic",
    ".md": "text/markdown",
    ".markdown": "text/markdown",
    ".log": "text/plain",
    ".yaml": "application/yaml",
    ".yml": "application/yaml",
    ".toml": "application/toml",
    ".jsonl": "application/jsonl",
    ".ndjson": "application/x-ndjson",
    ".sql": "application/sql",
    ".flac": "audio/flac",
    ".m4a": "audio/mp4",
    ".ogg": "audio/ogg",
    ".flv": "video/x-flv",
    ".mkv": "video/x-matroska",
    ".wmv": "video/x-ms-wmv",
}
# Built once: `msgspec.json.decode(type=...)` takes longer to prepare than to read a call's arguments.
_object_decoder = msgspec.json.Decoder(dict[str, Any])


def encodable(text: str) -> str:
    """Replace lone surrogates (as in undecodable file names), which no wire format can carry."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def to_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def parse_object(text: str) -> dict[str, Any] | None:
    """The JSON object in `text`, or None if it holds anything else."""
    try:
        return _object_decoder.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return None


@dataclass(frozen=True, kw_only=True)
class _Item:
    item_id: str = field(default_factory=new_item_id, compare=False, repr=False)
    span_id: str | None = field(default=None, compare=False, repr=False)
    provider_data: str | None = field(default=None, repr=False)
    parent_call_id: str | None = field(default=None, repr=False)
    # The kind of failure for which a model refused this item. Requests carry a note in its place.
    set_aside: str | None = field(default=None, compare=False, repr=False)
    # True if it may have caused a refusal. It is still sent, but is left out first if a request is refused again.
    suspect: bool | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        self._check_and_clean(self.__dict__)

    def _check_and_clean(self, fields: Mapping[str, object]) -> None:
        if not isinstance(content := fields.get("content", ""), str):
            raise TypeError(f"{type(self).__name__}.content must be a string, not {type(content).__name__}.")
        for name, value in fields.items():
            if value and type(value) is str and not value.isascii():
                self.__dict__[name] = encodable(value)

    def replace(self, **changes: str | bool | None) -> Self:
        """A copy with some fields changed, as in `item.replace(content="[hidden]")`. It keeps its `item_id`."""
        if not self.__dataclass_fields__.keys() >= changes.keys() or "type" in changes:
            names = [name for name in self.__dataclass_fields__ if name != "type"]
            unknown = min(changes.keys() - names)
            raise TypeError(f"{type(self).__name__} has no field {unknown} to change. It has: {', '.join(names)}.")
        copy = with_fields(self, changes)
        copy._check_and_clean(changes)
        return copy


_SomeItem = TypeVar("_SomeItem", bound=_Item)


def with_fields(item: _SomeItem, changes: dict[str, Any]) -> _SomeItem:
    """`item.replace` without its checks, for the ids and statuses that a run gives its items at every step."""
    copy = object.__new__(type(item))
    object.__setattr__(copy, "__dict__", item.__dict__ | changes)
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
        """A file that holds `data`, whose MIME type is `kind`."""
        return cls(kind, f"data:{media_type(kind)};base64,{base64.b64encode(data).decode()}")

    @classmethod
    def from_path(cls, path: str | os.PathLike[str], kind: str | None = None) -> Self:
        """Read a file from disk. Its MIME type comes from its name, unless `kind` gives it."""
        guess, compression = mimetypes.guess_type(path)
        guess = _MIME_TYPES.get(Path(path).suffix.lower(), guess)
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
    """A user's message: `InputText("Hello.")`."""

    content: str
    type: Literal["input_text"] = field(default="input_text", kw_only=True, repr=False)
    # True on the message with which a run sends an invalid answer back. No user wrote it.
    sends_back: bool | None = field(default=None, kw_only=True, compare=False, repr=False)


@dataclass(frozen=True)
class InputFile(_Item, File):
    """A user's file: `InputFile(kind, url)`, `InputFile.from_path(path)` or `InputFile.from_bytes(data, kind)`."""

    type: Literal["input_file"] = field(default="input_file", kw_only=True, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_url(self.content)


@dataclass(frozen=True)
class OutputText(_Item):
    """Text that a model wrote: `OutputText("Hello.")`."""

    content: str
    type: Literal["output_text"] = field(default="output_text", kw_only=True, repr=False)
    # The sources that a provider gave for this text, as a JSON list of `Citation`s.
    citations: str | None = field(default=None, kw_only=True, compare=False, repr=False)
    # Once there has been a handoff: the agent that had the conversation.
    written_by: str | None = field(default=None, kw_only=True, compare=False, repr=False)


@dataclass(frozen=True)
class OutputReasoning(_Item):
    """A model's reasoning: `OutputReasoning("Let me think.")`. It goes back only to the model's own provider."""

    content: str
    type: Literal["output_reasoning"] = field(default="output_reasoning", kw_only=True, repr=False)


@dataclass(frozen=True)
class ContextSummary(_Item):
    """Stands for everything before it: the model sees the history from the last one on."""

    content: str
    type: Literal["context_summary"] = field(default="context_summary", kw_only=True, repr=False)


@dataclass(frozen=True)
class ToolUse(_Item):
    """A model's call of a tool: `ToolUse(tool_use_id, name, content)`, where `content` is its JSON arguments.

    The run records what became of the call in the other fields, which are not part of equality.
    """

    tool_use_id: str
    name: str
    content: str
    type: Literal["tool_use"] = field(default="tool_use", kw_only=True, repr=False)
    call_status: CallStatus | None = field(default=None, kw_only=True, compare=False, repr=False)
    # While it waits: what for, and the trace in which it began to, so that the resumed trace can link back.
    waits_for: WaitsFor | None = field(default=None, kw_only=True, compare=False, repr=False)
    paused_trace_id: str | None = field(default=None, kw_only=True, compare=False, repr=False)
    # From its decision: who made it, and the JSON arguments that they put in place of the model's.
    decided_by: str | None = field(default=None, kw_only=True, compare=False, repr=False)
    edited_arguments: str | None = field(default=None, kw_only=True, compare=False, repr=False)
    # True on the call through which the model gives a structured answer.
    is_answer: bool | None = field(default=None, kw_only=True, compare=False, repr=False)
    # Once there has been a handoff: the agent that had the conversation.
    written_by: str | None = field(default=None, kw_only=True, compare=False, repr=False)
    # The agent to which the call handed the conversation.
    handed_to: str | None = field(default=None, kw_only=True, compare=False, repr=False)
    # As JSON, if the call ended the run with an output.
    run_output: str | None = field(default=None, kw_only=True, compare=False, repr=False)


@dataclass(frozen=True)
class ToolResultText(_Item):
    """What a call gave: `ToolResultText(tool_use_id, content, is_error=False)`. A call may have several results."""

    tool_use_id: str
    content: str
    is_error: bool = False
    type: Literal["tool_result_text"] = field(default="tool_result_text", kw_only=True, repr=False)
    # True when the text is not for end users: the tool raised no ToolError, or the text lists a sub-agent's calls.
    crashed: bool | None = field(default=None, kw_only=True, compare=False, repr=False)


@dataclass(frozen=True)
class ToolResultFile(_Item):
    """A file that a call gave: `ToolResultFile(tool_use_id, kind, content)`, with a MIME type and a URL."""

    tool_use_id: str
    kind: str
    content: str
    type: Literal["tool_result_file"] = field(default="tool_result_file", kw_only=True, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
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
_CallOrResult = ToolUse | ResultItem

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
        fields = {name: value for name, value in row.items() if value is not None}
        if "item_id" in fields:
            # A table may have a numeric column of this name.
            fields["item_id"] = str(fields["item_id"])
        try:
            items.append(msgspec.convert(fields, cls, strict=False))
        except msgspec.ValidationError as error:
            raise ValueError(f"Item {position} is not a valid {cls.type}: {error}") from None
    return items


def dump_history(items: Iterable[Item]) -> str:
    """The items as a JSON array of flat rows, which `load_history` reads."""
    return to_json([to_row(item) for item in items])


def load_history(text: str | bytes) -> list[Item]:
    """The items in JSON text from `dump_history`. Raises ValueError, with the cause, if it is damaged."""
    try:
        rows = msgspec.json.decode(text.decode("utf-8-sig") if isinstance(text, bytes) else text.lstrip("\ufeff"))
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"The history is not valid JSON: {error}") from None
    if not isinstance(rows, list):
        raise ValueError("The history must be a JSON array of items, as dump_history writes it.")
    return to_items(rows)


def trailing_inputs(items: Sequence[Item]) -> list[Item]:
    """The user's message that these items end with, if any."""
    position = len(items)
    while position and _is_from_user(items[position - 1]):
        position -= 1
    return list(items[position:])


def _is_from_user(item: Item) -> bool:
    return not item.sends_back if isinstance(item, InputText) else isinstance(item, InputFile)


def visible_from(items: Sequence[Item]) -> int:
    """The position of the last summary, from which the model sees the history. 0 if there is none."""
    return next((at for at in range(len(items) - 1, -1, -1) if isinstance(items[at], ContextSummary)), 0)


def result_position(items: Sequence[Item], later_results: int) -> int:
    """Where a result goes: after the last response that made calls, and before `later_results` of its results."""
    # Go back to just after this agent's last call or result.
    position = len(items)
    while position and (items[position - 1].parent_call_id or not isinstance(items[position - 1], _CallOrResult)):
        position -= 1
    if not position:
        return len(items)
    if isinstance(items[position - 1], ResultItem):
        return max(position - later_results, 0)
    # This is the turn's first result. The response may go on after its last call.
    while position < len(items) and isinstance(items[position], OutputItem):
        position += 1
    return position


@dataclass(frozen=True)
class ToolDef:
    """A tool as the model sees it. `parameters` is a JSON schema with an object at its root."""

    name: str
    description: str
    parameters: dict[str, Any]


@dataclass(frozen=True)
class ProviderTool:
    """A tool that the provider runs. One from `web_search()` fits any provider, so it has only a name."""

    name: str
    provider: str | None = None
    definition: dict[str, Any] | None = None


@dataclass(frozen=True)
class Citation:
    """A source of an answer, from `result.citations`. `text` is the passage that the provider tied to it, if any."""

    url: str
    title: str | None = None
    text: str | None = None


@lru_cache(maxsize=4096)
def wire_name(name: str) -> str:
    """The spelling of a tool name that every provider accepts."""
    safe = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    if not re.match(r"[A-Za-z_]", safe):
        safe = f"_{safe}"
    if len(safe) > 64 or not name.isascii():
        return f"{safe[:55]}_{zlib.crc32(name.encode()):08x}"
    return safe
