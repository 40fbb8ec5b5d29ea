"""OTLP protobuf."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from google.protobuf.message import DecodeError
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import LogsData
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from agent_trace.spans import Attributes, Event, Link, LogData, SpanData


def decode(request: bytes) -> list[SpanData]:
    """The spans of an `ExportTraceServiceRequest`, whose bytes are also those of a `TracesData`."""
    try:
        message = TracesData.FromString(request)
    except DecodeError as error:
        raise ValueError("not valid OTLP protobuf") from error
    spans = []
    for group in message.resource_spans:
        resource = _attributes(group.resource.attributes)
        spans += [
            SpanData(
                trace_id=span.trace_id.hex(),
                span_id=span.span_id.hex(),
                parent_id=span.parent_span_id.hex(),
                name=span.name,
                start=span.start_time_unix_nano,
                end=span.end_time_unix_nano,
                kind=span.kind,
                status=span.status.code,
                status_message=span.status.message,
                attributes=_attributes(span.attributes),
                events=[Event(each.name, each.time_unix_nano, _attributes(each.attributes)) for each in span.events],
                links=[Link(to.trace_id.hex(), to.span_id.hex(), _attributes(to.attributes)) for to in span.links],
                resource=resource,
                scope_name=scoped.scope.name,
                scope_version=scoped.scope.version,
                trace_state=span.trace_state,
                flags=span.flags,
                dropped_attributes=span.dropped_attributes_count,
                dropped_events=span.dropped_events_count,
            )
            for scoped in group.scope_spans
            for span in scoped.spans
        ]
    return spans


def decode_logs(request: bytes) -> list[LogData]:
    """The records of an `ExportLogsServiceRequest`, whose bytes are also those of a `LogsData`."""
    try:
        message = LogsData.FromString(request)
    except DecodeError as error:
        raise ValueError("not valid OTLP protobuf") from error
    return [
        LogData(
            trace_id=log.trace_id.hex(),
            span_id=log.span_id.hex(),
            event=Event(
                log.event_name,
                log.time_unix_nano or log.observed_time_unix_nano,
                _attributes(log.attributes),
                _value(log.body),
                log.severity_text,
            ),
            severity_number=log.severity_number,
            resource=_attributes(group.resource.attributes),
            scope_name=scoped.scope.name,
            scope_version=scoped.scope.version,
        )
        for group in message.resource_logs
        for scoped in group.scope_logs
        for log in scoped.log_records
    ]


def decode_either(request: bytes) -> tuple[list[SpanData], list[LogData]]:
    """A file does not say which it holds. Log records that are read as spans fail, or have no trace id."""
    with suppress(ValueError):
        spans = decode(request)
        if any(span.trace_id for span in spans):
            return spans, []
    return [], decode_logs(request)


def _attributes(pairs: Iterable[KeyValue]) -> Attributes:
    return {pair.key: _value(pair.value) for pair in pairs}


def _value(value: AnyValue) -> Any:
    match value.WhichOneof("value"):
        case None:
            return None
        case "array_value":
            return [_value(each) for each in value.array_value.values]
        case "kvlist_value":
            return _attributes(value.kvlist_value.values)
        case field:
            return getattr(value, field)
