"""The two forms of a span: the small `Span` kept in memory, and the whole `SpanData` read back on demand."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import StrEnum
from operator import attrgetter
from typing import Any, Protocol

from msgspec import Raw, Struct
from msgspec.structs import astuple

Attributes = dict[str, Any]
STATUS_ERROR = 2
SECOND = 1_000_000_000
# How deeply a value may nest. What walks values is recursive, and this keeps it well within the stack.
MAX_DEPTH = 100
# How many of the low bits of `Span.extent` hold the size.
SIZE_BITS = 32


class ViewerError(Exception):
    """A problem with the user's input. Its message names the cause."""


class Kind(StrEnum):
    AGENT = "agent"
    MODEL = "model"
    TOOL = "tool"
    RETRIEVAL = "retrieval"
    MESSAGE = "message"
    LOG = "log"
    BACKOFF = "backoff"
    WAIT = "wait"
    WRAPPER = "wrapper"
    OTHER = "span"
    MISSING = "missing"


class Attribute(Struct, gc=False):
    """An attribute as the index sees it. Its value is still OTLP JSON, since few are ever decoded."""

    key: str = ""
    value: Raw = Raw(b"null")


class Event(Struct):
    """A span event, or a log record, which also has a body and a severity."""

    name: str
    time: int
    attributes: Attributes
    body: Any = None
    severity: str = ""


class LogData(Struct):
    """Everything recorded in a log record."""

    trace_id: str
    span_id: str
    event: Event
    severity_number: int = 0
    resource: Attributes = {}
    scope_name: str = ""
    scope_version: str = ""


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
    """What was reported; None where nothing was. Cache counts are part of input, and reasoning part of output.

    Costs are in US dollars. `estimated_cost` covers only calls for which the trace has no `cost`.
    """

    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
    cost: float | None = None
    estimated_cost: float | None = None

    @property
    def tokens(self) -> int | None:
        """Input and output together."""
        tokens: int | None = _plus(self.input_tokens, self.output_tokens)
        return tokens

    @property
    def spent(self) -> float | None:
        """The reported and the estimated cost together."""
        spent: float | None = _plus(self.cost, self.estimated_cost)
        return spent

    def __add__(self, other: Usage) -> Usage:
        if self is NO_USAGE or other is NO_USAGE:
            return other if self is NO_USAGE else self
        return Usage(*map(_plus, astuple(self), astuple(other)))


def _plus(left: Any, right: Any) -> Any:
    if left is None:
        return right
    return left if right is None else left + right


NO_USAGE = Usage()


def combined(usages: Sequence[Usage], how: Callable[[list[Any]], Any] = sum) -> Usage:
    """Each field's sum, or `how` of its values. For many usages this is much faster than adding them in turn."""
    columns = ([each for each in column if each is not None] for column in zip(*map(astuple, usages), strict=True))
    usage = Usage(*[how(column) if column else None for column in columns])
    return NO_USAGE if usage == NO_USAGE else usage


class Gap(Struct, frozen=True):
    """A reason to doubt a total. `leaves_out` is false when the viewer could correct for it."""

    text: str
    leaves_out: bool = True


class Facts(Struct, frozen=True, gc=False):
    """What a span is, in any dialect. Spans that are alike share one instance."""

    kind: Kind
    name: str
    label: str
    agent: str = ""
    model: str = ""
    answering_model: str = ""  # as the response names it; `model` may be an alias or a deployment
    provider: str = ""
    error_type: str = ""
    failed: bool = False  # by its attributes, whatever its status says
    retries: int = 0
    handoff: str = ""  # the agent that this call passes the run to
    names_active_agent: bool = False  # `agent` holds even where the agent span above has another name
    unread: str = ""  # `tokens` or `content`, if it seems to have them under names that no dialect knows
    usage_may_be_cumulative: bool = False  # it may include that of the agent's earlier runs
    gap: Gap | None = None
    # Mends the tree around this span's `Node`, and returns the node that it added, if any.
    reshape: Callable[[Any], Any] | None = None
    # Only spanwise records the rest.
    from_spanwise: bool = False
    reason: str = ""
    turn: int = 0
    cancelled: bool = False
    message_index: int | None = None
    from_history: bool = False
    discarded: bool = False
    decision: str = ""
    skipped_models: bool = False
    stored_result: bool = False
    missing_agent: str = ""
    failed_check: str = ""


class Origin(Protocol):
    """Where the bytes of a span or a log record lie."""

    @property
    def last_written(self) -> int: ...

    @property
    def resource(self) -> Attributes: ...

    def raw(self, record: Span | Log) -> bytes: ...

    def read(self, span: Span) -> SpanData: ...

    def read_log(self, log: Log) -> LogData | None: ...


class Span(Struct, gc=False):
    span_id: str
    parent_id: str
    start: int
    end: int
    failed: bool
    facts: Facts
    usage: Usage = NO_USAGE
    origin: Origin | None = None
    extent: int = 0  # its offset and size as one number, which takes half the memory of two

    @property
    def offset(self) -> int:
        return self.extent >> SIZE_BITS

    @property
    def size(self) -> int:
        return self.extent & ((1 << SIZE_BITS) - 1)

    @property
    def last_written(self) -> int:
        return self.origin.last_written if self.origin else 0

    def read(self) -> SpanData:
        return self.origin.read(self) if self.origin else SpanData(span_id=self.span_id, name=self.facts.name)


class Log(Struct, gc=False):
    """A log record in the index. Those that were written in one request share a `batch`."""

    event_name: str
    batch: object
    origin: Origin
    offset: int
    size: int


# A trace's log records by span id. Those of the trace as a whole are under "".
Logs = dict[str, list[Log]]


class Trace:
    """The spans that share a trace id. One thread adds to it while others read, so readers copy what they iterate."""

    __slots__ = ("_conversation_start", "conversations", "logs", "spans", "start", "trace_id", "version")

    def __init__(self, trace_id: str, first: Span, logs: Logs | None) -> None:
        self.trace_id = trace_id
        self.spans = {first.span_id: first}
        self.logs = logs
        self.conversations: tuple[str, ...] = ()
        self.start = self._conversation_start = first.start
        self.version = 0

    @property
    def conversation(self) -> str:
        """That of the earliest span to name one, since some SDKs give each sub-agent a conversation of its own."""
        return self.conversations[0] if self.conversations else ""

    def add_conversation(self, conversation: str, start: int) -> None:
        """Note that a span which began at `start` names this conversation."""
        if not self.conversations or start < self._conversation_start:
            self._conversation_start = start
            self.conversations = tuple(dict.fromkeys((conversation, *self.conversations)))
        elif conversation not in self.conversations:
            self.conversations += (conversation,)

    def read(self, span: Span) -> SpanData:
        """A span whose events include its log records."""
        data = span.read()
        if self.logs and (logs := self.logs.get(span.span_id)):
            data.events = sorted(data.events + [log.event for log in read_logs(logs)], key=attrgetter("time"))
        return data

    def all_logs(self) -> list[Log]:
        return [log for logs in list((self.logs or {}).values()) for log in logs]


def read_logs(logs: Sequence[Log]) -> list[LogData]:
    """Oldest first. A record that came again in another request counts once; equal records in one request all count."""
    first_batches: dict[str, object] = {}
    found = []
    for log in logs:
        if data := log.origin.read_log(log):
            first_batch = first_batches.setdefault(repr(data), log.batch)
            if first_batch is log.batch:
                found.append(data)
    return sorted(found, key=attrgetter("event.time"))
