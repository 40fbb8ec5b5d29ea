"""A span twice over: the small `Span` kept in memory, and the whole `SpanData` read back on demand."""

from __future__ import annotations

from enum import StrEnum
from typing import Any, Protocol

from msgspec import Struct

Attributes = dict[str, Any]
STATUS_ERROR = 2
SECOND = 1_000_000_000
# How deeply a value may nest. What walks values is recursive, and this keeps it well within the stack.
MAX_DEPTH = 100


class ViewerError(Exception):
    """A problem with the user's input. Its message names the cause."""


class Kind(StrEnum):
    AGENT = "agent"
    MODEL = "model"
    TOOL = "tool"
    MESSAGE = "message"
    LOG = "log"
    BACKOFF = "backoff"
    WRAPPER = "wrapper"
    OTHER = "span"
    MISSING = "missing"


class Scalar(Struct, rename="camel", frozen=True, gc=False):
    string_value: str | None = None
    int_value: str | int | float | None = None
    double_value: float | str | None = None
    bool_value: bool | None = None

    def get(self) -> Any:
        """An integer may still be a string, as OTLP spells it."""
        return self.string_value or self.bool_value or (self.double_value if self.int_value is None else self.int_value)


class Attribute(Struct, frozen=True, gc=False):
    """An attribute as the index sees it: in OTLP's shape, hashable, and empty if it is an array or a map."""

    key: str = ""
    value: Scalar | None = None


class Event(Struct):
    name: str
    time: int
    attributes: Attributes


class Link(Struct):
    trace_id: str
    span_id: str
    attributes: Attributes = {}


class SpanData(Struct):
    """Everything recorded about a span. Times are Unix nanoseconds, and `end` is 0 while it is unfinished."""

    trace_id: str = ""
    span_id: str = ""
    parent_id: str = ""
    name: str = ""
    start: int = 0
    end: int = 0
    kind: int = 0
    status: int = 0
    status_message: str = ""
    attributes: Attributes = {}
    events: list[Event] = []
    links: list[Link] = []
    resource: Attributes = {}
    scope_name: str = ""
    scope_version: str = ""
    trace_state: str = ""
    flags: int = 0
    dropped_attributes: int = 0
    dropped_events: int = 0
    damage: str = ""  # why only what the index knew could be read


class Usage(Struct, frozen=True, gc=False):
    """What was reported; None where nothing was. Cache counts are part of input, and reasoning part of output."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
    cost: float | None = None

    @property
    def tokens(self) -> int | None:
        tokens: int | None = _plus(self.input_tokens, self.output_tokens)
        return tokens

    def __add__(self, other: Usage) -> Usage:
        if self is NO_USAGE or other is NO_USAGE:
            return other if self is NO_USAGE else self
        return Usage(
            _plus(self.input_tokens, other.input_tokens),
            _plus(self.output_tokens, other.output_tokens),
            _plus(self.cache_read_tokens, other.cache_read_tokens),
            _plus(self.cache_write_tokens, other.cache_write_tokens),
            _plus(self.reasoning_tokens, other.reasoning_tokens),
            _plus(self.cost, other.cost),
        )


def _plus(left: Any, right: Any) -> Any:
    return right if left is None else left if right is None else left + right


NO_USAGE = Usage()


class Facts(Struct, frozen=True, gc=False):
    """What a span is, in any dialect. Spans that are alike share one instance."""

    kind: Kind
    name: str
    label: str
    agent: str = ""
    error_type: str = ""
    reason: str = ""
    cancelled: bool = False
    from_spanwise: bool = False
    message_index: int | None = None
    discarded: bool = False
    retries: int = 0
    decision: str = ""
    skipped_models: bool = False


class Origin(Protocol):
    """Where a span's bytes lie."""

    @property
    def last_written(self) -> int: ...

    def raw(self, span: Span) -> bytes: ...

    def read(self, span: Span) -> SpanData: ...


class Span(Struct, gc=False):
    span_id: str
    parent_id: str
    start: int
    end: int
    failed: bool
    facts: Facts
    usage: Usage = NO_USAGE
    origin: Origin | None = None
    offset: int = 0
    size: int = 0

    @property
    def last_written(self) -> int:
        return self.origin.last_written if self.origin else 0

    def read(self) -> SpanData:
        return self.origin.read(self) if self.origin else SpanData(span_id=self.span_id, name=self.facts.name)


class Trace:
    """The spans that share a trace id. One thread adds to it while others read, so readers copy what they iterate."""

    __slots__ = ("conversations", "spans", "start", "trace_id", "version")

    def __init__(self, trace_id: str, first: Span) -> None:
        self.trace_id = trace_id
        self.spans = {first.span_id: first}
        self.conversations: set[str] = set()
        self.start = first.start
        self.version = 0

    def add(self, span: Span) -> None:
        if span.end or not (known := self.spans.get(span.span_id)) or not known.end:
            self.spans[span.span_id] = span
            if span.start < self.start:
                self.start = span.start
            self.version += 1
