"""Indexing one stream of bytes. Only a few fields of a span stay in memory; the rest is read back when needed."""

import re
import sys
import zlib
from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate
from typing import Any

from msgspec import DecodeError, ValidationError

from agent_trace.dialects import scores
from agent_trace.dialects.lookup import interpret
from agent_trace.dialects.sdks.spanwise import TOOL_RETRY_EVENT
from agent_trace.formats import otlp_json, records
from agent_trace.formats.framing import Splitter, splitter_for
from agent_trace.formats.otlp_json import decode_head, decode_log_head, hex_id, is_error
from agent_trace.sources.storage import Place, Storage, Stream
from agent_trace.sources.store import Store
from agent_trace.spans import SIZE_BITS, Log, Span, Trace, ViewerError

CHUNK = 2**20
MAX_EXPANSION = 500
_GZIP = 16 + zlib.MAX_WBITS
_LATEST_TIME = 2**64
_NO_ID_OR_TIME = "a span has no id, or an impossible time"
_GAP = re.compile(rb"[\s,]+").match
# For ids that many spans repeat, which then share one string.
_shared_id = lru_cache(maxsize=4096)(hex_id)


class Reader:
    """Feed it a stream in any encoding. With `file`, spans are read back from there instead of being copied."""

    def __init__(self, name: str, store: Store, file: Storage | None = None) -> None:
        self.name = name
        self.stream = Stream(name, store.unreadable)
        self.store = store
        self._file = file
        self._splitter: Splitter | None = None
        self._gzip: Any = None
        self._bytes_in = self._bytes_out = 0
        self._places: dict[tuple[Storage, bytes, bytes], Place] = {}
        self._traces: list[Trace] = []  # those with spans from here, perhaps more than once
        self._logged: set[str] = set()  # the ids of those with log records from here

    def release(self) -> None:
        """Take all that was read out of the store, and give up the disk that holds it."""
        store, places = self.store, set(self._places.values())
        for trace in set(self._traces):
            if kept := {key: span for key, span in trace.spans.items() if span.origin not in places}:
                trace.spans = kept
                trace.version += 1
            elif store.traces.get(trace.trace_id) is trace:
                del store.traces[trace.trace_id]
        for trace_id in self._logged & store.logs.keys():
            logs = store.logs[trace_id]
            for span_id in list(logs):
                logs[span_id] = [log for log in logs[span_id] if log.origin not in places]
            if trace_id in store.traces:
                store.traces[trace_id].version += 1
            elif not any(logs.values()):
                del store.logs[trace_id]
        for place in places:
            place.release()
        store.half_written.discard(self.name)
        store.version += 1

    def feed(self, data: bytes) -> None:
        """Take more bytes. Empty data means that there are no more for now."""
        if not self._bytes_in and data.startswith(b"\x1f\x8b"):
            self._gzip, self._file = zlib.decompressobj(_GZIP), None
        self._bytes_in += len(data)
        try:
            if self._gzip and data:
                self._inflate(data)
            else:
                self._split(data)
        except (ViewerError, zlib.error) as error:
            raise ViewerError(f"{self.name}: {error}") from error
        ends_early = (self._splitter and self._splitter.has_partial_record) or (self._gzip and not self._gzip.eof)
        if ends_early and not data:
            self.store.half_written.add(self.name)
        else:
            self.store.half_written.discard(self.name)
        self.store.version += 1

    def _inflate(self, data: bytes) -> None:
        while True:
            if self._gzip.eof:
                self._gzip = zlib.decompressobj(_GZIP)
            inflated = self._gzip.decompress(data, CHUNK)
            data = self._gzip.unused_data or self._gzip.unconsumed_tail
            self._bytes_out += len(inflated)
            if self._bytes_out > max(64 * CHUNK, (self._bytes_in - len(data)) * MAX_EXPANSION):
                raise ViewerError(f"gzip data expands more than {MAX_EXPANSION} times; unpack it first if you trust it")
            if inflated:
                self._split(inflated)
            if not data and (self._gzip.eof or not inflated):
                return

    def _split(self, data: bytes) -> None:
        if not self._splitter and data:
            self._splitter = splitter_for(data, self)
        if self._splitter:
            self._splitter.feed(data)

    def skip(self, reason: str) -> None:
        self.store.skip(reason, self.name)

    def proto_record(self, record: bytes) -> None:
        from agent_trace.formats import otlp_proto  # protobuf is slow to import, and rarely needed

        try:
            spans, logs = otlp_proto.decode_either(record)
            self._index(otlp_json.encode_logs(logs) if logs else otlp_json.encode(spans))
        except records.DAMAGE as damage:
            self.skip(records.describe(damage))

    def json_record(self, record: bytes, offset: int) -> bool:
        try:
            if not self._index(record, offset):
                self._index(records.to_otlp(record))
        except records.DAMAGE as damage:
            if isinstance(damage, DecodeError) and not isinstance(damage, ValidationError):
                return False
            self.skip(records.describe(damage))
        return True

    def _index(self, record: bytes, offset: int | None = None) -> bool:
        """False if the record is not OTLP. Without an `offset` in the file, its bytes are copied to the spool."""
        try:
            groups = records.otlp_groups(record)
        except DecodeError:
            mended = records.mended(record)
            if mended == record:
                raise
            return self._index(mended)
        if groups is None:
            return False
        file = self._file
        if file is None or offset is None:
            file, offset = self.store.spool.append(record)
        position = 0
        for resource, scope, entries, are_logs in groups:
            key = (file, resource, scope)
            place = self._places.get(key) or self._places.setdefault(key, Place(self.stream, *key))
            offsets, position = _offsets(record, entries, position)
            add = self._add_logs if are_logs else self._add_spans
            add(zip(entries, [offset + each for each in offsets], strict=True), place)
        return True

    def _add_spans(self, entries: Iterable[tuple[Any, int]], place: Place) -> None:
        """The loop that loading spends its time in. Neighbours mostly share a trace, so it is looked up once."""
        written_id, trace = "", None
        for raw, offset in entries:
            try:
                head = decode_head(raw)
                span_id, start, end = head.span_id, int(head.start_time_unix_nano), int(head.end_time_unix_nano or 0)
                # `hex_id` is called only for an id that is not plain hex already, to save time.
                if len(span_id) != 16 or span_id.strip("0123456789abcdef") or span_id == "0000000000000000":
                    span_id = hex_id(span_id, 16)
                if not (span_id and 0 <= start < _LATEST_TIME and 0 <= end < _LATEST_TIME):
                    raise ValueError(_NO_ID_OR_TIME)
                retries = sum(event.name == TOOL_RETRY_EVENT for event in head.events) if head.events else 0
                facts, usage, conversation = interpret(head.name, head.attributes or [], retries)
                failed = facts.failed or (head.status is not None and is_error(head.status.code))
                parent_id = _shared_id(head.parent_span_id or "", 16)
                span = Span(span_id, parent_id, start, end, failed, facts, usage, place, offset << SIZE_BITS | len(raw))
                if trace is None or head.trace_id != written_id:
                    trace, written_id = self._trace_of(hex_id(head.trace_id, 32), span), head.trace_id
            except records.DAMAGE as damage:
                self.skip(records.describe(damage))
                continue
            if (earlier := trace.spans.setdefault(span_id, span)) is not span:
                self._replace(trace, earlier, span)
            if start < trace.start:
                trace.start = start
            if conversation:
                trace.add_conversation(sys.intern(str(conversation)), start)
            trace.version += 1

    def _trace_of(self, trace_id: str, span: Span) -> Trace:
        if not trace_id:
            raise ValueError(_NO_ID_OR_TIME)
        if (trace := self.store.traces.get(trace_id)) is None:
            trace = self.store.traces[trace_id] = Trace(trace_id, span, self.store.logs.get(trace_id))
        if self._traces[-1:] != [trace]:
            self._traces.append(trace)
        return trace

    def _replace(self, trace: Trace, earlier: Span, later: Span) -> None:
        """The later copy of a span counts, unless only the earlier one is finished."""
        if later.end or not earlier.end:
            trace.spans[later.span_id] = later
        if later.end and earlier.end and isinstance(earlier.origin, Place):
            self.stream.overrides.add(earlier.origin.stream)

    def _add_logs(self, entries: Iterable[tuple[Any, int]], place: Place) -> None:
        store, batch = self.store, object()
        for raw, offset in entries:
            try:
                head = decode_log_head(raw)
                trace_id, span_id = _shared_id(head.trace_id or "", 32), _shared_id(head.span_id or "", 16)
                name = sys.intern(head.name)
            except records.DAMAGE as damage:
                self.skip(records.describe(damage))
                continue
            if not trace_id:
                store.stray_logs += name.startswith("gen_ai.")
                continue
            logs = store.logs.setdefault(trace_id, {})
            logs.setdefault(span_id, []).append(Log(name, batch, place, offset, len(raw)))
            self._logged.add(trace_id)
            store.has_scores |= name == scores.EVENT
            if trace := store.traces.get(trace_id):
                trace.logs = logs
                trace.version += 1


def _offsets(record: bytes, entries: list[Any], position: int) -> tuple[list[int], int]:
    """Where in `record` the entries of one array lie, looking from `position`; and where the last one ends."""
    if not entries:
        return [], position
    first = record.find(entries[0], position)
    if first < 0:  # log records are indexed after spans, but may be written before them
        first = record.find(entries[0])
    *offsets, after = accumulate([len(raw) + 1 for raw in entries], initial=first)
    if record.startswith(entries[-1], offsets[-1]):  # so nothing but a comma stands between them
        return offsets, after - 1
    # Pretty-printed, so the gaps between them must be measured.
    position = first
    for number, raw in enumerate(entries):
        offsets[number] = gap.end() if (gap := _GAP(record, position)) else position
        position = offsets[number] + len(raw)
    return offsets, position
