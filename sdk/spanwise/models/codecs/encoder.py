"""What the encoders share: turns that alternate, safe ids, state kept for its issuer, and encoding each turn once."""

import hashlib
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any, ClassVar

import msgspec
from msgspec import Struct

from spanwise.items import (
    ContextSummary,
    FileItem,
    InputText,
    Item,
    OutputItem,
    OutputReasoning,
    OutputText,
    ProviderToolResult,
    ProviderToolUse,
    ResultItem,
    ToolDef,
    ToolResultText,
    ToolUse,
    encodable,
    parse_object,
)
from spanwise.models.codecs.decoder import Decoder, Json
from spanwise.models.files import FilePolicy, WireFile
from spanwise.models.protocol import ModelRequest, SentSettings
from spanwise.models.quirks import Quirk

Content = str | WireFile

_SAFE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
_STRICT_ID = re.compile(r"[A-Za-z0-9]{9}")
# Gemini's parser stops at 100 levels, of which the request itself takes some.
_MAX_DEPTH = 64


class Dialect(Struct, frozen=True):
    """What an encoder must know of one model."""

    model: str
    # The names that stored signatures may give for this model's provider. New ones get the first.
    issuers: tuple[str, ...]
    files: FilePolicy
    quirks: frozenset[Quirk]
    marks_cache: bool = False
    system_role: str = "system"
    # The reasoning effort that was asked for, which some formats send as a number of tokens.
    effort: str | None = None


class CallResult(Struct):
    """Everything that answers one call."""

    call_id: str
    content: list[Content] = []
    is_error: bool = False


class TurnPair(Struct):
    """One turn of the model's, and the tool results and user input after it. The first pair has no `output`."""

    output: list[OutputItem] = []
    results: dict[str, CallResult] = {}
    user_input: list[Content] = []


class _EncodedStart(Struct, gc=False):
    """The start of a history, already encoded. It ends with a tool result or user input."""

    items: list[Item]
    messages: list[msgspec.Raw]
    checksum: int


class Encoder(ABC):
    """Encodes one request."""

    decoder_class: ClassVar[type[Decoder]]

    def __init__(self, dialect: Dialect, request: ModelRequest) -> None:
        self.dialect = dialect
        self.request = request
        self.instructions = "" if is_blank(request.instructions or "") else encodable(request.instructions or "")
        # Whether reasoning that was signed after other messages than these has to be left out.
        self.drops_stale_reasoning = Quirk.BINDS_REASONING in dialect.quirks
        self._checksum = 0

    # What depends only on the tools and settings, and is shared by many requests.

    @classmethod
    def takes_schema(cls, schema: Json) -> bool:
        """Whether the format can hold the answer to this schema."""
        return True

    @abstractmethod
    def envelope(self, parameters: Json, tools: Sequence[ToolDef], output: ToolDef | None) -> Json:
        """A body without its messages. `parameters` are already under this format's names, and may be changed."""

    @abstractmethod
    def sent_settings(self, envelope: Json) -> SentSettings: ...

    # What is particular to this request.

    @abstractmethod
    async def body(self, envelope: Json) -> Json: ...

    def betas(self, body: Json) -> Iterable[str]:
        """The `anthropic-beta` features that this body uses."""
        return ()

    @abstractmethod
    def encode_pair(self, pair: TurnPair) -> list[Json]:
        """The pair as this format's messages."""

    def needs_closing_user_input(self, items: Sequence[OutputItem]) -> bool:
        """Whether a history that ends with these items is refused, as when another provider paused the turn."""
        return any(isinstance(item, ProviderToolUse) and not self.own_state(item) for item in items)

    def origin(self) -> Json:
        """What to store with the next answer's signatures: who issued them, and after which messages."""
        origin: Json = {"issuer": self.dialect.issuers[0]}
        if self.drops_stale_reasoning:
            origin["after"] = self._checksum
        return origin

    async def history(self) -> list[Any]:
        """The messages as JSON. With `marks_cache` the last is left as a dict, for its mark."""
        request, items = self.request, list(self.request.messages)
        preamble = _checksum([self.instructions, request.all_tools]) if self.drops_stale_reasoning else 0
        key = (type(self), self.dialect, preamble)
        start, pairs = await self._unencoded_pairs(items, request.cache.get(key), preamble)
        last = pairs[-1]
        if not last.results and not last.user_input and self.needs_closing_user_input(last.output):
            last.user_input.append("Continue.")

        added: list[Json] = []
        self._checksum = start.checksum
        for pair in pairs:
            encoded = self.encode_pair(pair)
            added += encoded
            if self.drops_stale_reasoning:
                self._checksum = _checksum(encoded, self._checksum)
        messages = start.messages + [msgspec.Raw(msgspec.json.encode(message)) for message in added]
        if items and not isinstance(items[-1], OutputItem):
            request.cache[key] = _EncodedStart(items, messages, self._checksum)
        return [*messages[:-1], *added[-1:]] if self.dialect.marks_cache else list(messages)

    async def _unencoded_pairs(
        self, items: list[Item], start: _EncodedStart | None, preamble: int
    ) -> tuple[_EncodedStart, list[TurnPair]]:
        """A run's requests extend each other, so usually only the newest pair is left to encode."""
        if start and items[: len(start.items)] == start.items:
            pairs = await self._pairs(items[len(start.items) :])
            if pairs[0].output:
                return start, pairs
        pairs = await self._pairs(items)
        if pairs[0].output:
            # Strict servers want the user to speak first.
            pairs.insert(0, TurnPair(user_input=["(no text)"]))
        return _EncodedStart([], [], preamble), pairs

    async def _pairs(self, items: list[Item]) -> list[TurnPair]:
        """Strict servers want the two sides to alternate, so a turn with nothing to send does not count as one."""
        pairs: list[TurnPair] = []
        for by_model, group in groupby(items, lambda item: isinstance(item, OutputItem)):
            turn: list[Any] = list(group)
            if not by_model:
                pairs = pairs or [TurnPair()]
                for item in turn:
                    await self._add_reply(pairs[-1], item)
            elif any(map(self._says_something, turn)):
                pairs.append(TurnPair(turn))
        return pairs or [TurnPair()]

    def _says_something(self, item: OutputItem) -> bool:
        if isinstance(item, ProviderToolUse | ProviderToolResult):
            return bool(self.own_state(item))
        return isinstance(item, ToolUse) or (isinstance(item, OutputText) and not is_blank(item.content))

    async def _add_reply(self, pair: TurnPair, item: InputText | ContextSummary | FileItem | ResultItem) -> None:
        if isinstance(item, FileItem):
            content = await self.dialect.files.prepare(item, self.request.cache)
        else:
            content = _text(item)
        if not isinstance(item, ResultItem):
            pair.user_input.append(content)
            return
        if (result := pair.results.get(item.tool_use_id)) is None:
            result = pair.results[item.tool_use_id] = CallResult(self.call_id(item.tool_use_id))
        result.content.append(content)
        result.is_error |= isinstance(item, ToolResultText) and item.is_error

    def own_state(self, item: Item) -> Json:
        """The item's signatures and raw block, if this model's provider issued them and would still take them."""
        state = parse_object(item.provider_data) if item.provider_data else None
        if not state or state.get("issuer") not in self.dialect.issuers:
            return {}
        follows_other_messages = state.get("after", self._checksum) != self._checksum
        if follows_other_messages and self.drops_stale_reasoning and isinstance(item, OutputReasoning):
            return {}
        return state

    def continues_unsigned_turn(self) -> bool:
        """Whether the history ends within a round of tool calls that did not begin with this provider's thinking."""
        opening_turn: list[Any] = []
        for by_model, group in groupby(reversed(self.request.messages), lambda item: isinstance(item, OutputItem)):
            if by_model:
                turn = list(group)
                if not any(isinstance(item, ToolUse | ProviderToolUse) for item in turn):
                    break
                opening_turn = turn
            elif not any(isinstance(item, ResultItem) for item in group):
                break
        is_signed = any(isinstance(item, OutputReasoning) and self.own_state(item) for item in opening_turn)
        return bool(opening_turn) and not is_signed

    def call_id(self, tool_use_id: str) -> str:
        """The id itself if this model takes it, or else a hash of it."""
        strict = Quirk.STRICT_TURNS in self.dialect.quirks
        if (_STRICT_ID if strict else _SAFE_ID).fullmatch(tool_use_id):
            return tool_use_id
        digest = hashlib.sha256(tool_use_id.encode(errors="replace")).hexdigest()
        return digest[:9] if strict else f"call_{digest[:24]}"


def _checksum(value: object, so_far: int = 0) -> int:
    return zlib.crc32(msgspec.json.encode(value), so_far)


def is_blank(text: str) -> bool:
    return not text or text.isspace()


def _text(item: InputText | ContextSummary | ToolResultText) -> str:
    """Some formats refuse blank text, and most have no error flag."""
    if isinstance(item, ContextSummary):
        return f"Summary of the conversation so far:\n{item.content}"
    if isinstance(item, InputText):
        return "(no text)" if is_blank(item.content) else item.content
    if item.is_error:
        return f"Error: {item.content}"
    return "(no output)" if is_blank(item.content) else item.content


def wire_arguments(call: ToolUse) -> str:
    """Providers refuse a history that holds broken arguments. The call's result already says what was wrong."""
    arguments = parse_object(call.content)
    may_be_deep = len(call.content) > 2 * _MAX_DEPTH
    return "{}" if arguments is None or (may_be_deep and _too_deep(arguments)) else call.content


def _too_deep(arguments: Json) -> bool:
    level: list[Any] = [arguments]
    for _ in range(_MAX_DEPTH):
        children = (value.values() if isinstance(value, dict) else value for value in level)
        level = [child for values in children for child in values if isinstance(child, dict | list)]
        if not level:
            return False
    return True


def separate_files(results: Iterable[CallResult]) -> tuple[list[str], list[Content]]:
    """For formats whose results hold only text: each result's text, and the files for a user message to follow."""
    texts: list[str] = []
    attachments: list[Content] = []
    for result in results:
        lines = []
        for part in result.content:
            if isinstance(part, str):
                lines.append(part)
            else:
                number = len(attachments) // 2 + 1
                lines.append(f"({part.kind} file, attached below as file {number})")
                attachments += [f"File {number}, from a tool:", part]
        texts.append("\n".join(lines))
    return texts, attachments
