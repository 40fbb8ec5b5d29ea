"""Spans and scores as OTLP requests. OTel's own encoder gives the same message, in over twice the time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest, ExportLogsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from opentelemetry.proto.common.v1.common_pb2 import AnyValue
from opentelemetry.proto.trace.v1 import trace_pb2
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import SpanContext

from spanwise.items import encodable
from spanwise.tracing.destination import Cargo
from spanwise.tracing.export_queue import attributes_of
from spanwise.tracing.otlp_json import group_by_source
from spanwise.tracing.provider import SCOPE


def encode_request(spans: Sequence[ReadableSpan]) -> bytes:
    request = ExportTraceServiceRequest()
    for group in group_by_source(spans):
        resource, scope = group[0].resource, group[0].instrumentation_scope
        resource_spans = request.resource_spans.add(schema_url=resource.schema_url)
        _add_attributes(resource_spans.resource.attributes, resource.attributes)
        scope_spans = resource_spans.scope_spans.add(schema_url=scope.schema_url if scope else None)
        if scope:
            scope_spans.scope.name, scope_spans.scope.version = scope.name, scope.version or ""
            _add_attributes(scope_spans.scope.attributes, scope.attributes)
        for span in group:
            _fill_span(scope_spans.spans.add(), span)
    return request.SerializeToString()


def _encode_scores(scores: Sequence[ReadableSpan]) -> bytes:
    request = ExportLogsServiceRequest()
    for group in group_by_source(scores):
        resource_logs = request.resource_logs.add()
        _add_attributes(resource_logs.resource.attributes, group[0].resource.attributes)
        scope_logs = resource_logs.scope_logs.add(scope={"name": SCOPE})
        for score in group:
            record = scope_logs.log_records.add(event_name=score.name, trace_id=score.context.trace_id.to_bytes(16))
            record.time_unix_nano = record.observed_time_unix_nano = score.start_time or 0
            if score.context.span_id:
                record.span_id = score.context.span_id.to_bytes(8)
            _add_attributes(record.attributes, score.attributes)
    return request.SerializeToString()


class OtlpService(NamedTuple):
    grpc_method: str
    encode: Callable[[Sequence[ReadableSpan]], bytes]
    answer: Any


SERVICES: dict[Cargo, OtlpService] = {
    "spans": OtlpService(
        "/opentelemetry.proto.collector.trace.v1.TraceService/Export", encode_request, ExportTraceServiceResponse
    ),
    "scores": OtlpService(
        "/opentelemetry.proto.collector.logs.v1.LogsService/Export", _encode_scores, ExportLogsServiceResponse
    ),
}


def _fill_span(message: trace_pb2.Span, span: ReadableSpan) -> None:
    _fill_context(message, span.context)
    if span.parent:
        message.parent_span_id = span.parent.span_id.to_bytes(8)
    message.flags = _flags(span.parent)
    message.name = encodable(span.name)
    message.kind = trace_pb2.Span.SpanKind.ValueType(span.kind.value + 1)
    message.start_time_unix_nano, message.end_time_unix_nano = span.start_time or 0, span.end_time or 0
    message.status.code = trace_pb2.Status.StatusCode.ValueType(span.status.status_code.value)
    message.status.message = encodable(span.status.description or "")
    message.dropped_attributes_count = span.dropped_attributes
    message.dropped_events_count, message.dropped_links_count = span.dropped_events, span.dropped_links
    _add_attributes(message.attributes, attributes_of(span))
    for event in span.events:
        added_event = message.events.add(name=encodable(event.name), time_unix_nano=event.timestamp)
        added_event.dropped_attributes_count = event.dropped_attributes
        _add_attributes(added_event.attributes, event.attributes)
    for link in span.links:
        added_link = message.links.add(flags=_flags(link.context), dropped_attributes_count=link.dropped_attributes)
        _fill_context(added_link, link.context)
        _add_attributes(added_link.attributes, link.attributes)


def _fill_context(message: trace_pb2.Span | trace_pb2.Span.Link, context: SpanContext) -> None:
    message.trace_id, message.span_id = context.trace_id.to_bytes(16), context.span_id.to_bytes(8)
    if context.trace_state:
        message.trace_state = context.trace_state.to_header()


def _flags(context: SpanContext | None) -> int:
    is_remote = trace_pb2.SPAN_FLAGS_CONTEXT_IS_REMOTE_MASK if context and context.is_remote else 0
    return trace_pb2.SPAN_FLAGS_CONTEXT_HAS_IS_REMOTE_MASK | is_remote


def _add_attributes(key_values: Any, attributes: Mapping[str, Any] | None) -> None:
    for key, value in (attributes or {}).items():
        _fill_value(key_values.add(key=key).value, value)


def _fill_value(message: AnyValue, value: Any) -> None:
    if isinstance(value, str):
        message.string_value = encodable(value)
    elif isinstance(value, bool):
        message.bool_value = value
    elif isinstance(value, int):
        _fill_integer(message, value)
    elif isinstance(value, float):
        message.double_value = value
    elif isinstance(value, bytes):
        message.bytes_value = value
    elif isinstance(value, Mapping):
        message.kvlist_value.SetInParent()
        _add_attributes(message.kvlist_value.values, value)
    elif value is None:
        message.SetInParent()
    else:
        message.array_value.SetInParent()
        for element in value:
            _fill_value(message.array_value.values.add(), element)


def _fill_integer(message: AnyValue, value: int) -> None:
    if -(2**63) <= value < 2**63:
        message.int_value = value
    else:
        message.string_value = str(value)
