"""OTLP JSON: a fast partial decoding for the index, a full one for one span or log record, and encoders."""

import base64
import json
import math
import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import groupby
from typing import Any

from msgspec import Raw, Struct
from msgspec.json import Decoder

from agent_trace.spans import MAX_DEPTH, STATUS_ERROR, Attribute, Attributes, Event, Link, LogData, SpanData

KINDS = {"INTERNAL": 1, "SERVER": 2, "CLIENT": 3, "PRODUCER": 4, "CONSUMER": 5}
STATUSES = {"OK": 1, "ERROR": STATUS_ERROR}
_NOTHING = Raw(b"null")
_EVENT_NAME = "event.name"
_is_plain_id = re.compile("0*+[0-9a-f]+").fullmatch


class ScopeSpans(Struct, rename="camel", gc=False):
    scope: Raw = _NOTHING
    instrumentation_library: Raw = _NOTHING
    spans: list[Raw] | None = None


class ResourceSpans(Struct, rename="camel", gc=False):
    resource: Raw = _NOTHING
    scope_spans: list[ScopeSpans] | None = None
    instrumentation_library_spans: list[ScopeSpans] | None = None


class ScopeLogs(Struct, rename="camel", gc=False):
    scope: Raw = _NOTHING
    log_records: list[Raw] | None = None


class ResourceLogs(Struct, rename="camel", gc=False):
    resource: Raw = _NOTHING
    scope_logs: list[ScopeLogs] | None = None


class _Status(Struct, gc=False):
    code: int | float | str = 0


class _EventName(Struct, gc=False):
    name: str = ""


class Head(Struct, rename="camel", gc=False):
    """The part of a span that the index needs."""

    trace_id: str
    span_id: str
    start_time_unix_nano: int | float | str = 0
    end_time_unix_nano: int | float | str | None = 0
    parent_span_id: str | None = ""
    name: str = ""
    status: _Status | None = None
    attributes: list[Attribute] | None = None
    events: list[_EventName] | None = None


class LogHead(Struct, rename="camel", gc=False):
    """The part of a log record that the index needs."""

    trace_id: str | None = ""
    span_id: str | None = ""
    event_name: str | None = ""
    attributes: list[Attribute] | None = None

    @property
    def name(self) -> str:
        """Before log records had a field for it, the event's name was an attribute."""
        if self.event_name:
            return self.event_name
        named = (each.value for each in self.attributes or () if each.key == _EVENT_NAME)
        raw = bytes(next(named, _NOTHING))
        return str(_value(json.loads(raw), 0) or "")


decode_head = Decoder(Head).decode
decode_log_head = Decoder(LogHead).decode


def hex_id(text: str, digits: int) -> str:
    """An id in lower-case hex, from hex or base64; empty when it is absent or zero."""
    if len(text) == digits and _is_plain_id(text):
        return text
    if text.endswith("="):
        # Protobuf's JSON allows both base64 alphabets.
        number = int.from_bytes(base64.b64decode(text.replace("-", "+").replace("_", "/")))
    else:
        number = int(text or "0", 16)
    if number < 0 or number >= 16**digits:
        raise ValueError(f"{text!r} is not an id of {digits} hex digits")
    return f"{number:0{digits}x}" if number else ""


def enum_number(value: float | str | None, numbers: dict[str, int]) -> int:
    """An enum given as 3, "SPAN_KIND_CLIENT", "SpanKind.CLIENT" or "client"."""
    word = str(value).removesuffix(".0").upper().replace(".", "_").rpartition("_")[2]
    return int(word) if word.isdigit() else numbers.get(word, 0)


@lru_cache(maxsize=64)
def is_error(code: float | str) -> bool:
    return enum_number(code, STATUSES) == STATUS_ERROR


def decode_span(raw: bytes, resource: bytes, scope: bytes) -> SpanData:
    span, library = json.loads(raw), json.loads(scope) or {}
    status = span.get("status") or {}
    return SpanData(
        trace_id=hex_id(span["traceId"], 32),
        span_id=hex_id(span["spanId"], 16),
        parent_id=hex_id(span.get("parentSpanId") or "", 16),
        name=span.get("name", ""),
        start=int(span.get("startTimeUnixNano") or 0),
        end=int(span.get("endTimeUnixNano") or 0),
        kind=enum_number(span.get("kind"), KINDS),
        status=enum_number(status.get("code"), STATUSES),
        status_message=str(status.get("message") or ""),
        attributes=_attributes(span),
        events=[
            Event(str(event.get("name", "")), int(event.get("timeUnixNano") or 0), _attributes(event))
            for event in span.get("events") or ()
        ],
        links=[
            Link(hex_id(link.get("traceId", ""), 32), hex_id(link.get("spanId", ""), 16), _attributes(link))
            for link in span.get("links") or ()
        ],
        resource=decode_resource(resource),
        scope_name=str(library.get("name", "")),
        scope_version=str(library.get("version", "")),
        trace_state=str(span.get("traceState") or ""),
        flags=int(span.get("flags") or 0),
        dropped_attributes=int(span.get("droppedAttributesCount") or 0),
        dropped_events=int(span.get("droppedEventsCount") or 0),
    )


def decode_log(raw: bytes, resource: bytes, scope: bytes) -> LogData:
    log, library = json.loads(raw), json.loads(scope) or {}
    attributes = _attributes(log)
    return LogData(
        trace_id=hex_id(log.get("traceId") or "", 32),
        span_id=hex_id(log.get("spanId") or "", 16),
        event=Event(
            str(log.get("eventName") or attributes.get(_EVENT_NAME) or ""),
            int(log.get("timeUnixNano") or 0) or int(log.get("observedTimeUnixNano") or 0),
            attributes,
            _value(log.get("body"), 0),
            str(log.get("severityText") or ""),
        ),
        severity_number=_severity_number(log.get("severityNumber")),
        resource=decode_resource(resource),
        scope_name=str(library.get("name", "")),
        scope_version=str(library.get("version", "")),
    )


def _severity_number(value: int | str | None) -> int:
    levels = ("TRACE", "DEBUG", "INFO", "WARN", "ERROR", "FATAL")
    names = (level + step for level in levels for step in ("", "2", "3", "4"))
    return enum_number(value, {name: number for number, name in enumerate(names, 1)})


@lru_cache(maxsize=64)
def decode_resource(raw: bytes) -> Attributes:
    return _attributes(json.loads(raw) or {})


def _attributes(owner: dict[str, Any], field: str = "attributes", depth: int = 0) -> Attributes:
    return {str(each.get("key", "")): _value(each.get("value"), depth) for each in owner.get(field) or ()}


def _value(wrapped: dict[str, Any] | None, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise RecursionError
    for tag, value in (wrapped or {}).items():
        if value is None:
            continue
        match tag:
            case "stringValue":
                return str(value)
            case "boolValue":
                return value is True
            case "intValue":
                return int(value)
            case "doubleValue":
                return float(value)
            case "bytesValue":
                return base64.b64decode(value)
            case "arrayValue":
                return [_value(each, depth + 1) for each in value.get("values") or ()]
            case "kvlistValue":
                return _attributes(value, "values", depth + 1)
    return None


def encode(spans: Iterable[SpanData]) -> bytes:
    """One `ExportTraceServiceRequest` as the specification spells it, on one line of ASCII."""
    return _request(spans, _span, "resourceSpans", "scopeSpans", "spans")


def encode_logs(logs: Iterable[LogData]) -> bytes:
    """One `ExportLogsServiceRequest`, likewise."""
    return _request(logs, _log, "resourceLogs", "scopeLogs", "logRecords")


def _request(entries: Iterable[Any], spell: Callable[[Any], Any], resources: str, scopes: str, field: str) -> bytes:
    groups = groupby(entries, lambda entry: (entry.resource, entry.scope_name, entry.scope_version))
    spelled = [
        {
            "resource": {"attributes": _pairs(resource)},
            scopes: [{"scope": _without_empty(name=name, version=version), field: list(map(spell, group))}],
        }
        for (resource, name, version), group in groups
    ]
    return json.dumps({resources: spelled}, separators=(",", ":")).encode()


def _log(log: LogData) -> dict[str, Any]:
    return _without_empty(
        timeUnixNano=str(log.event.time),
        severityNumber=log.severity_number,
        severityText=log.event.severity,
        eventName=log.event.name,
        body=_wrapped(log.event.body),
        attributes=_pairs(log.event.attributes),
        traceId=log.trace_id,
        spanId=log.span_id,
    )


def _span(span: SpanData) -> dict[str, Any]:
    return _without_empty(
        traceId=span.trace_id,
        spanId=span.span_id,
        parentSpanId=span.parent_id,
        traceState=span.trace_state,
        flags=span.flags,
        name=span.name,
        kind=span.kind,
        startTimeUnixNano=str(span.start),
        endTimeUnixNano=span.end and str(span.end),
        attributes=_pairs(span.attributes),
        droppedAttributesCount=span.dropped_attributes,
        events=[
            _without_empty(timeUnixNano=str(e.time), name=e.name, attributes=_pairs(e.attributes)) for e in span.events
        ],
        droppedEventsCount=span.dropped_events,
        links=[
            _without_empty(traceId=to.trace_id, spanId=to.span_id, attributes=_pairs(to.attributes))
            for to in span.links
        ],
        status=_without_empty(code=span.status, message=span.status_message),
    )


def _without_empty(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}


def _pairs(attributes: Attributes) -> list[dict[str, Any]]:
    return [{"key": key, "value": _wrapped(value)} for key, value in attributes.items()]


def _wrapped(value: Any) -> dict[str, Any]:
    match value:
        case str():
            return {"stringValue": value}
        case bool():
            return {"boolValue": value}
        case int():
            return {"intValue": str(value)}
        case float():
            return {"doubleValue": value if math.isfinite(value) else json.dumps(value)}
        case bytes():
            return {"bytesValue": base64.b64encode(value).decode()}
        case list():
            return {"arrayValue": {"values": [_wrapped(each) for each in value]}}
        case dict():
            return {"kvlistValue": {"values": _pairs(value)}}
    return {}
