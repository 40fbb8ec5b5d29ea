"""Telling which encoding a record is in."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec import Raw, Struct
from msgspec.json import Decoder

from agent_trace.formats import console, jaeger_json, otlp_json
from agent_trace.formats.otlp_json import ResourceLogs, ResourceSpans
from agent_trace.spans import LogData, SpanData

# What decoding raises when a record is not shaped as its format says.
DAMAGE = (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError)
# Group 1 is a lone surrogate. Whole pairs and escaped backslashes match too, so that they are stepped over.
_SURROGATE = re.compile(rb"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)", re.IGNORECASE)


class _Envelope(Struct, rename="camel", gc=False):
    resource_spans: list[ResourceSpans] | None = None
    resource_logs: list[ResourceLogs] | None = None
    resource_metrics: Raw = Raw()  # a Collector may write all three to one file
    result: "_Envelope | None" = None  # Jaeger's v3 API
    trace: "_Envelope | None" = None  # Tempo's v2 API
    batches: list[ResourceSpans] | None = None  # Tempo's first


class Group(NamedTuple):
    """The still undecoded spans, or log records, that share a resource and a scope."""

    resource: bytes
    scope: bytes
    entries: list[Any]
    are_logs: bool = False


_decode_envelope = Decoder(_Envelope).decode


def otlp_groups(record: bytes) -> list[Group] | None:
    """None if the JSON is not OTLP."""
    envelope = _decode_envelope(record)
    envelope = envelope.result or envelope.trace or envelope
    spans = envelope.batches if envelope.resource_spans is None else envelope.resource_spans
    if spans is None and envelope.resource_logs is None and not len(envelope.resource_metrics):
        return None
    return [
        # The scope has an older name too. `max` picks whichever is there, since an object sorts after `null`.
        Group(bytes(group.resource), max(bytes(each.scope), bytes(each.instrumentation_library)), each.spans or [])
        for group in spans or ()
        for each in group.scope_spans or group.instrumentation_library_spans or ()
    ] + [
        Group(bytes(group.resource), bytes(each.scope), each.log_records or [], are_logs=True)
        for group in envelope.resource_logs or ()
        for each in group.scope_logs or ()
    ]


def decode_otlp(record: bytes) -> tuple[list[SpanData], list[LogData]]:
    """All that one OTLP JSON document holds."""
    groups = otlp_groups(mended(record))
    if groups is None and record.strip() != b"{}":
        raise ValueError("the request has no resourceSpans or resourceLogs")
    spans, logs = [], []
    for resource, scope, entries, are_logs in groups or ():
        if are_logs:
            logs += [otlp_json.decode_log(bytes(raw), resource, scope) for raw in entries]
        else:
            spans += [otlp_json.decode_span(bytes(raw), resource, scope) for raw in entries]
    return spans, logs


def to_otlp(record: bytes) -> bytes:
    """Any other JSON that holds spans or log records, as OTLP JSON."""
    document = json.loads(record)
    if "context" in document:
        return otlp_json.encode([console.decode(document)])
    if "body" in document and "observed_timestamp" in document:
        return otlp_json.encode_logs([console.decode_log(document)])
    if document.keys() & {"resource_spans", "resource_logs", "resource_metrics"}:
        return json.dumps(json.loads(record, object_hook=_camel_case)).encode()
    if "data" in document or "processes" in document:
        traces = document.get("data", [document]) or ()
        return otlp_json.encode(span for trace in traces for span in jaeger_json.decode(trace))
    raise ValueError("JSON that is not OTLP, Jaeger or console exporter output")


def _camel_case(fields: dict[str, Any]) -> dict[str, Any]:
    return {re.sub("_(.)", lambda match: match[1].upper(), key): value for key, value in fields.items()}


def mended(record: bytes) -> bytes:
    """Without what real exporters write and msgspec refuses: a bare NaN, or half an emoji where a string was cut."""
    if b"NaN" in record or b"Infinity" in record:
        with suppress(ValueError):
            record = json.dumps(json.loads(record, parse_constant=str)).encode()
    return _SURROGATE.sub(lambda match: rb"\ufffd" if match[1] else match[0], record)


def describe(damage: Exception) -> str:
    if isinstance(damage, RecursionError):
        return "nested too deeply"
    if isinstance(damage, UnicodeError):
        return "not UTF-8"
    return f"no field {damage}" if isinstance(damage, KeyError) else str(damage)
