"""Cutting a byte stream into records, so that damage costs only the record that it touches."""

import re
from abc import ABC, abstractmethod
from typing import Protocol

from agent_trace.spans import ViewerError

MAX_RECORD = 256 * 2**20

# Brackets and commas between records are skipped like spaces, so a top-level array streams too.
_BETWEEN = re.compile(rb"(?:[\s,\[\]]++|\xef\xbb\xbf)*+")
# Runs to the next brace outside a string, unclosed string, or line that starts with a brace.
_NEXT_BRACE = re.compile(rb'(?:[^{}"\n]++|\n(?!\{|\Z)|"(?:[^"\\\n]++|\\.)*+")*+')
_OTLP_START = re.compile(rb'\n\{\s*"resource(Spans|Logs)"')
# Indented lines, and the closing brace after them.
_REST_OF_RECORD = re.compile(rb"(?:\n[ \t][^\n]*+)*+(?:\n\})?")


class RecordSink(Protocol):
    def json_record(self, record: bytes, offset: int) -> bool:
        """Take a record, or return False if it is not one well-formed JSON value."""

    def proto_record(self, record: bytes) -> None: ...

    def skip(self, reason: str) -> None: ...


class Splitter(ABC):
    def __init__(self, sink: RecordSink) -> None:
        self._sink = sink
        self._buffer = bytearray()
        self._offset = 0

    @property
    def has_partial_record(self) -> bool:
        return bool(self._buffer)

    def feed(self, data: bytes) -> None:
        """Take more bytes. Empty data means that there are no more for now."""
        self._buffer += data
        while self._buffer and self._advance(at_end=not data):
            pass
        if len(self._buffer) > MAX_RECORD:
            raise ViewerError(f"one record is larger than {MAX_RECORD >> 20} MB; write it as JSON lines")

    @abstractmethod
    def _advance(self, at_end: bool) -> bool:
        """Consume something from the buffer, or return False to wait for more."""

    def _drop(self, size: int) -> bool:
        """Consume this many bytes. Returns True, for `_advance` to pass on."""
        del self._buffer[:size]
        self._offset += size
        return True

    def _copy(self, start: int, end: int) -> bytes:
        return bytes(memoryview(self._buffer)[start:end])


class JsonSplitter(Splitter):
    """JSON lines, and pretty-printed or run-together objects, among lines of other text."""

    _searched = 0  # no line break comes before this
    _scanned = 0  # how far the braces of an open record have been counted
    _depth = 0

    def _drop(self, size: int) -> bool:
        self._searched = self._scanned = self._depth = 0
        return super()._drop(size)

    def _advance(self, at_end: bool) -> bool:
        if self._scanned:
            return self._count_braces()
        buffer = self._buffer
        if gap := _match_end(_BETWEEN, buffer, 0):
            return self._drop(gap)
        line_end = buffer.find(b"\n", self._searched)
        if line_end < 0:
            self._searched = line_end = len(buffer)
            if not at_end or buffer[0] != ord("{"):
                return False
        if buffer[0] != ord("{"):
            self._sink.skip("not JSON in UTF-8")
            return self._drop(line_end)
        if self._sink.json_record(self._copy(0, line_end), self._offset):
            return self._drop(line_end)
        return self._count_braces()

    def _count_braces(self) -> bool:
        """Look for the end of a record that is not one whole line. False if more bytes are needed."""
        buffer, position = self._buffer, self._scanned
        while (position := _match_end(_NEXT_BRACE, buffer, position)) < len(buffer):
            token = buffer[position]
            if token == ord("{"):
                self._depth += 1
            elif token == ord("}"):
                self._depth -= 1
                if not self._depth:
                    if not self._sink.json_record(self._copy(0, position + 1), self._offset):
                        self._sink.skip("malformed JSON")
                    return self._drop(position + 1)
            elif token == ord('"'):
                if (line_end := buffer.find(b"\n", position)) < 0:
                    break
                return self._cut_short(line_end)
            elif position + 1 == len(buffer):
                break
            elif _OTLP_START.match(buffer, position) or not self._expects_value(position):
                return self._cut_short(position)
            position += 1
        self._scanned = position
        return False

    def _expects_value(self, position: int) -> bool:
        return self._buffer[max(position - 16, 0) : position].rstrip().endswith((b",", b"[", b":"))

    def _cut_short(self, position: int) -> bool:
        self._sink.skip("a record is cut short")
        # The indented lines that follow are the rest of the same record.
        return self._drop(_match_end(_REST_OF_RECORD, self._buffer, position))


def _match_end(pattern: re.Pattern[bytes], buffer: bytearray, position: int) -> int:
    match = pattern.match(buffer, position)
    return match.end() if match else position


class ProtoSplitter(Splitter):
    """Requests laid end to end, bare or each after the four-byte length that the Collector writes."""

    def _advance(self, at_end: bool) -> bool:
        buffer = self._buffer
        if buffer[0] == 0x0A:  # a request is nothing but repeats of this field: a tag, a varint length, a body
            start = size = 0
            for index, byte in enumerate(buffer[1:6]):
                size |= (byte & 0x7F) << (7 * index)
                if byte < 0x80:
                    break
            else:
                return False
            end = index + 2 + size
        else:
            start, end = 4, 4 + int.from_bytes(buffer[:4])
        if len(buffer) < end:
            return False
        self._sink.proto_record(self._copy(start, end))
        return self._drop(end)


def splitter_for(head: bytes, sink: RecordSink) -> Splitter:
    # 0x12 tags the spans or log records in every protobuf request, and cannot appear in JSON.
    is_protobuf = b"\n" in (head[:1], head[4:5]) and b"\x12" in head
    return ProtoSplitter(sink) if is_protobuf else JsonSplitter(sink)
