"""Where indexed bytes lie, and reading them back.

Nothing here refers to the store or to a trace. Spans are hidden from the garbage collector, so a cycle through one
would keep its files open for good.
"""

from __future__ import annotations

import os
import tempfile
import time
import weakref
from collections.abc import Callable

from agent_trace.formats import otlp_json, records
from agent_trace.spans import Attributes, Log, LogData, Span, SpanData

_SPOOL_FILE_SIZE = 32 * 2**20


class OpenFile:
    """Closed once every `Place` in it is released, or nothing refers to it. `places` counts them."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.places = 0
        self.close = weakref.finalize(self, os.close, descriptor)

    @property
    def is_open(self) -> bool:
        return self.close.alive

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self.descriptor, size, offset) if self.is_open else b""

    def release(self) -> None:
        self.places -= 1
        if not self.places:
            self.close()


class HeldBytes:
    """Stands in for a file, for bytes that are in memory already."""

    is_open = True

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.places = 0

    def read(self, offset: int, size: int) -> bytes:
        return self._data[offset : offset + size]

    def release(self) -> None:
        """There is nothing to close."""


Storage = OpenFile | HeldBytes


class Spool:
    """Nameless temporary files, for bytes that could not be read again from where they came.

    There are several, so that the disk of those that are no longer needed can be given back.
    """

    def __init__(self) -> None:
        self._file: OpenFile | None = None
        self._size = 0

    def append(self, data: bytes) -> tuple[OpenFile, int]:
        if not self._file or not self._file.is_open or self._size >= _SPOOL_FILE_SIZE:
            with tempfile.TemporaryFile() as file:
                self._file, self._size = OpenFile(os.dup(file.fileno())), 0
        offset, rest = self._size, memoryview(data)
        while rest:
            written = os.pwrite(self._file.descriptor, rest, self._size)
            self._size, rest = self._size + written, rest[written:]
        return self._file, offset


class Unreadable:
    """What was indexed, and only later found to be damaged. `tell` hears of each problem once."""

    def __init__(self) -> None:
        self.problems: dict[str, str] = {}
        self.tell: Callable[[str], None] | None = None

    def add(self, key: str, problem: str) -> None:
        if key not in self.problems and self.tell:
            self.tell(problem)
        self.problems[key] = problem


class Stream:
    """A file or a pipe, as its spans know it."""

    def __init__(self, name: str, unreadable: Unreadable) -> None:
        self.name = name
        self.unreadable = unreadable
        self.last_written = time.time_ns()
        self.overrides: set[Stream] = set()  # other streams, some of whose spans this one has replaced


class Place:
    """The `Origin` of the spans and log records that share a stream, a file, a resource and a scope."""

    def __init__(self, stream: Stream, file: Storage, resource: bytes, scope: bytes) -> None:
        self.stream = stream
        self._file, self._resource, self._scope = file, resource, scope
        file.places += 1

    def release(self) -> None:
        self._file.release()

    @property
    def last_written(self) -> int:
        return self.stream.last_written

    @property
    def resource(self) -> Attributes:
        try:
            return otlp_json.decode_resource(self._resource)
        except records.DAMAGE:
            return {}

    def raw(self, record: Span | Log) -> bytes:
        return self._file.read(record.offset, record.size)

    def read(self, span: Span) -> SpanData:
        try:
            data = otlp_json.decode_span(self.raw(span), self._resource, self._scope)
        except records.DAMAGE as damage:
            cause = records.describe(damage)
        else:
            if data.span_id == span.span_id:
                return data
            cause = "another span is in its place"
        problem = self._report(span.span_id, f"span {span.span_id}", cause)
        return SpanData(span_id=span.span_id, parent_id=span.parent_id, name=span.facts.name, damage=problem)

    def read_log(self, log: Log) -> LogData | None:
        try:
            return otlp_json.decode_log(self.raw(log), self._resource, self._scope)
        except records.DAMAGE as damage:
            self._report(f"{self.stream.name}@{log.offset}", "a log record", records.describe(damage))
            return None

    def _report(self, key: str, what: str, cause: str) -> str:
        if not self._file.is_open:
            return f"{self.stream.name} was deleted"
        problem = f"{what} is damaged, or {self.stream.name} was overwritten ({cause})"
        self.stream.unreadable.add(key, problem)
        return problem
