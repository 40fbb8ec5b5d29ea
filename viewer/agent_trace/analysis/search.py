"""Full-text search in spans and their log records."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from agent_trace import text
from agent_trace.spans import Log, Span, Trace

_NEVER_ESCAPED = re.compile(r"[\w .,:;!?()@#$%*-]+", re.ASCII)


@lru_cache(maxsize=64)
def _literal(needles: tuple[str, ...]) -> list[bytes]:
    """The needles that JSON never escapes, so that raw bytes can be searched for them.

    Quotes around one ask for a whole key or value.
    """
    return [each.encode() for each in needles if _NEVER_ESCAPED.fullmatch(each.removeprefix('"').removesuffix('"'))]


def may_contain(span: Span | Log, *needles: str) -> bool:
    """A quick look at the bytes, which rules out most spans without decoding them."""
    wanted = _literal(needles)
    if not (span.origin and wanted):
        return True
    raw = span.origin.raw(span).lower()
    return all(needle in raw for needle in wanted) or b'"bytesvalue"' in raw  # base64 could hide anything


def contains(trace: Trace, span: Span, needle: str) -> bool:
    """Whether a span's name, id, status, attribute values or events hold `needle`, which is in lower case."""
    if '"' not in needle and needle not in span.span_id and not may_contain(span, needle):
        logs = trace.logs.get(span.span_id, ()) if trace.logs else ()
        if not logs or not any(may_contain(log, needle) for log in logs):
            return False
    data = trace.read(span)
    events = ([event.attributes, event.body or ""] for event in data.events)
    values = [data.name, data.span_id, data.status_message, data.attributes, *events]
    return any(needle in each.lower() for each in _strings(values))


def _strings(pending: list[Any]) -> Iterator[str]:
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            yield value
            if "\\" in value and (inner := text.parsed(value)) is not value:
                pending.append(inner)
        elif isinstance(value, bytes):
            pending.append(value.decode(errors="replace"))
        elif isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
        else:
            yield json.dumps(value, default=repr)
