"""Spans and log records as OpenTelemetry Python's console exporters print them."""

from datetime import UTC, datetime, timedelta
from typing import Any

from agent_trace.formats.otlp_json import KINDS, STATUSES, enum_number, hex_id
from agent_trace.spans import Event, Link, LogData, SpanData

_EPOCH = datetime.fromtimestamp(0, UTC)


def decode(span: dict[str, Any]) -> SpanData:
    status = span.get("status") or {}
    trace_id, span_id = _ids(span)
    return SpanData(
        trace_id=trace_id,
        span_id=span_id,
        parent_id=hex_id(span.get("parent_id") or "", 16),
        name=span["name"],
        start=_time(span["start_time"]),
        end=_time(span.get("end_time")),
        kind=enum_number(span.get("kind"), KINDS),
        status=enum_number(status.get("status_code"), STATUSES),
        status_message=status.get("description") or "",
        attributes=span.get("attributes") or {},
        events=[Event(e["name"], _time(e.get("timestamp")), e.get("attributes") or {}) for e in span.get("events", ())],
        links=[Link(*_ids(link), link.get("attributes") or {}) for link in span.get("links", ())],
        resource=(span.get("resource") or {}).get("attributes") or {},
    )


def decode_log(log: dict[str, Any]) -> LogData:
    attributes = log.get("attributes") or {}
    name, time = log.get("event_name") or "", _time(log.get("timestamp") or log["observed_timestamp"])
    return LogData(
        trace_id=hex_id(log.get("trace_id") or "", 32),
        span_id=hex_id(log.get("span_id") or "", 16),
        event=Event(name, time, attributes, log["body"], log.get("severity_text") or ""),
        resource=(log.get("resource") or {}).get("attributes") or {},
    )


def _ids(owner: dict[str, Any]) -> tuple[str, str]:
    return hex_id(owner["context"]["trace_id"], 32), hex_id(owner["context"]["span_id"], 16)


def _time(text: str | None) -> int:
    if not text:
        return 0
    moment = datetime.fromisoformat(text)
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1) * 1000
