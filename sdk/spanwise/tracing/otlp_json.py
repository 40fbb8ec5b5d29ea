"""Spans or scores as a line of OTLP JSON. OTel's own JSON file exporter does not install beside the current SDK."""

import base64
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from opentelemetry.sdk.trace import ReadableSpan

from spanwise.tracing.export_queue import attributes_of
from spanwise.tracing.provider import SCOPE


def group_by_source(spans: Sequence[ReadableSpan]) -> list[list[ReadableSpan]]:
    """The spans that share a resource and a scope, which OTLP writes once for all of them."""
    groups: dict[tuple[int, int], list[ReadableSpan]] = {}
    for span in spans:
        groups.setdefault((id(span.resource), id(span.instrumentation_scope)), []).append(span)
    return list(groups.values())


def encode_line(spans: Sequence[ReadableSpan]) -> bytes:
    return _line({"resourceSpans": [_group(group) for group in group_by_source(spans)]})


def encode_scores_line(scores: Sequence[ReadableSpan]) -> bytes:
    return _line({"resourceLogs": [_score_group(group) for group in group_by_source(scores)]})


def _line(request: dict[str, Any]) -> bytes:
    try:
        return msgspec.json.encode(request) + b"\n"
    except (TypeError, UnicodeEncodeError):
        # Others' spans can hold lone surrogates and subclasses of float or str, which only the slower encoder takes.
        return json.dumps(request, ensure_ascii=False).encode(errors="replace") + b"\n"


def _group(spans: list[ReadableSpan]) -> dict[str, Any]:
    scope = spans[0].instrumentation_scope
    return {
        "resource": {"attributes": _attributes(spans[0].resource.attributes)},
        "scopeSpans": [
            {
                "scope": {"name": scope.name, "version": scope.version or ""} if scope else {},
                "spans": [_span(span) for span in spans],
            }
        ],
    }


def _score_group(scores: list[ReadableSpan]) -> dict[str, Any]:
    return {
        "resource": {"attributes": _attributes(scores[0].resource.attributes)},
        "scopeLogs": [{"scope": {"name": SCOPE}, "logRecords": [_log_record(score) for score in scores]}],
    }


def _log_record(score: ReadableSpan) -> dict[str, Any]:
    encoded = _ids(score.context)
    if not score.context.span_id:
        del encoded["spanId"]
    encoded["timeUnixNano"] = encoded["observedTimeUnixNano"] = str(score.start_time)
    return encoded | {"eventName": score.name, "attributes": _attributes(score.attributes)}


def _ids(context: Any) -> dict[str, Any]:
    return {"traceId": f"{context.trace_id:032x}", "spanId": f"{context.span_id:016x}"}


def _span(span: ReadableSpan) -> dict[str, Any]:
    encoded = _ids(span.context)
    if span.parent:
        encoded["parentSpanId"] = f"{span.parent.span_id:016x}"
    encoded["name"] = span.name
    encoded["kind"] = span.kind.value + 1
    encoded["startTimeUnixNano"] = str(span.start_time)
    if span.end_time is not None:
        encoded["endTimeUnixNano"] = str(span.end_time)
    encoded["attributes"] = _attributes(attributes_of(span))
    if events := span.events:
        encoded["events"] = [
            {"timeUnixNano": str(event.timestamp), "name": event.name, "attributes": _attributes(event.attributes)}
            for event in events
        ]
    if links := span.links:
        encoded["links"] = [_ids(link.context) | {"attributes": _attributes(link.attributes)} for link in links]
    if not span.status.is_unset:
        encoded["status"] = {"code": span.status.status_code.value, "message": span.status.description or ""}
    return encoded


def _attributes(attributes: Mapping[str, Any] | None) -> list[dict[str, Any]]:
    return [{"key": key, "value": _value(value)} for key, value in (attributes or {}).items()]


def _value(value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        return {"stringValue": value}
    if isinstance(value, bool):
        return {"boolValue": value}
    if isinstance(value, int):
        return {"intValue": str(value)}
    if isinstance(value, float):
        return {"doubleValue": value if math.isfinite(value) else json.dumps(value)}
    if isinstance(value, bytes):
        return {"bytesValue": base64.b64encode(value).decode()}
    if isinstance(value, Mapping):
        return {"kvlistValue": {"values": _attributes(value)}}
    return {} if value is None else {"arrayValue": {"values": [_value(element) for element in value]}}
