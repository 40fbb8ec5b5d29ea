"""What spans may say about content: the capture switch, redaction, caps, and items as GenAI messages."""

import hashlib
import os
from collections.abc import Callable
from functools import cache
from itertools import islice
from typing import Any

import msgspec
from msgspec import Struct

from spanwise.items import (
    FileItem,
    InputFile,
    Item,
    OutputItem,
    OutputReasoning,
    ProviderToolResult,
    ProviderToolUse,
    ResultItem,
    ToolResultFile,
    ToolResultText,
    ToolUse,
    encodable,
    inline_bytes,
    parse_object,
    to_json,
)
from spanwise.tracing.provider import Diversion, logger

FULL_BYTES = 1_000_000
PREVIEW_BYTES = 4_000
_CAPTURE_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
# Cutting stops here, so that type tags, ids and hashes stay whole.
_SHORTEST_STRING = 80

Redact = Callable[[str], str]


class Settings(Struct):
    capture: bool | None = None
    redact: Redact | None = None


settings = Settings()


def capturing(diversion: Diversion | None) -> bool:
    if diversion:
        return True
    if settings.capture is not None:
        return settings.capture
    return _variable_asks(os.environ.get(_CAPTURE_VARIABLE, ""))


@cache
def _variable_asks(value: str) -> bool:
    mode = value.strip().upper()
    if mode not in ("", "FALSE", "NO_CONTENT", "EVENT_ONLY", "SPAN_ONLY", "SPAN_AND_EVENT"):
        logger.warning("%s=%s captures nothing. Use SPAN_ONLY.", _CAPTURE_VARIABLE, value)
    return mode in ("SPAN_ONLY", "SPAN_AND_EVENT")


def redact_text(text: str, redact: Redact | None) -> str:
    """JSON is shown to `redact` value by value, where escapes cannot hide a match, and then whole."""
    if redact is None:
        return text
    if text.startswith(("{", "[")):
        try:
            parsed = msgspec.json.decode(text)
        except msgspec.DecodeError:
            pass
        else:
            cleaned = redact_values(parsed, redact)
            text = text if cleaned == parsed else to_json(cleaned)
    return encodable(redact(text))


def redact_values(value: Any, redact: Redact | None) -> Any:
    if redact is None:
        return value
    if isinstance(value, dict):
        return {key: redact_values(element, redact) for key, element in value.items()}
    if isinstance(value, list):
        return [redact_values(element, redact) for element in value]
    return encodable(redact(value)) if isinstance(value, str) else value


def guarded(build: Callable[[Redact | None], Any]) -> Any:
    """Build some content, or None if that raises, as the user's `redact` may."""
    try:
        return build(settings.redact)
    except Exception as error:
        _report_dropped(type(error).__name__)
        return None


def redacted(text: str) -> str | None:
    """What a span may hold of this text, or None if the user's `redact` raises."""
    cleaned: str | None = guarded(lambda redact: redact_text(encodable(text), redact))
    return cleaned


def redacted_json(text: str) -> Any:
    """The value in this JSON text, with each of its strings redacted. None if the user's `redact` raises."""
    return guarded(lambda redact: redact_values(msgspec.json.decode(text), redact))


@cache
def _report_dropped(error_type: str) -> None:
    logger.warning("Redacting or encoding raised %s, so that content is left out of the trace.", error_type)


def file_digest(item: FileItem) -> tuple[str, int | None]:
    data = inline_bytes(item.content)
    digest = hashlib.sha256(item.content.encode() if data is None else data).hexdigest()
    return f"sha256:{digest}", None if data is None else len(data)


def item_size(item: Item) -> int:
    """Characters for text. For a file, the bytes in its data URL, worked out without decoding it."""
    if not isinstance(item, FileItem):
        return len(item.content)
    base64_text = item.content.partition(",")[2].rstrip("=")
    return len(base64_text) * 3 // 4


def _file_part(item: FileItem) -> dict[str, Any]:
    digest, size = file_digest(item)
    family = item.kind.partition("/")[0]
    modality = family if family in ("image", "audio", "video") else "document"
    part = {"type": "file", "modality": modality, "mime_type": item.kind, "file_id": digest}
    return part if size is None else part | {"size": size}


def _part(item: Item, redact: Redact | None) -> dict[str, Any]:
    if isinstance(item, InputFile):
        return _file_part(item)
    if isinstance(item, ToolResultFile):
        return {"type": "tool_call_response", "id": item.tool_use_id, "response": _file_part(item)}
    text = redact_text(item.content, redact)
    if isinstance(item, ToolUse):
        arguments = parse_object(text)
        arguments_or_text = text if arguments is None else arguments
        return {"type": "tool_call", "id": item.tool_use_id, "name": item.name, "arguments": arguments_or_text}
    if isinstance(item, ProviderToolUse):
        details = {"type": item.name, "arguments": parse_object(text) or text}
        return {"type": "server_tool_call", "id": item.tool_use_id, "name": item.name, "server_tool_call": details}
    if isinstance(item, ProviderToolResult):
        details = {"type": "text", "content": text}
        return {"type": "server_tool_call_response", "id": item.tool_use_id, "server_tool_call_response": details}
    if isinstance(item, ToolResultText):
        return {"type": "tool_call_response", "id": item.tool_use_id, "response": text, "is_error": item.is_error}
    return {"type": "reasoning" if isinstance(item, OutputReasoning) else "text", "content": text}


def to_message(item: Item) -> dict[str, Any] | None:
    part = guarded(lambda redact: _part(item, redact))
    return None if part is None else {"role": _role(item), "parts": [part]}


def _role(item: Item) -> str:
    if isinstance(item, OutputItem):
        return "assistant"
    return "tool" if isinstance(item, ResultItem) else "user"


def fit(value: Any, cap: int) -> tuple[str, bool]:
    """`value` as valid JSON of at most `cap` bytes, and whether it had to be cut."""
    encoded = msgspec.json.encode(value)
    # The longest that any string, list or object may be. It starts just under the cap, and falls until the whole fits.
    limit = max(cap - 300, cap // 2)
    was_cut = False
    while len(encoded) > cap:
        if not limit:
            return "[]", True
        encoded, was_cut = msgspec.json.encode(_shrink(value, limit)), True
        limit = min(limit * cap // len(encoded), limit * 19 // 20)
    return encoded.decode(), was_cut


def _shrink(value: Any, limit: int, depth: int = 50) -> Any:
    if not depth:
        return "…"
    if isinstance(value, str):
        length = max(limit, _SHORTEST_STRING)
        return value if len(value) <= length else f"{value[:length]}…"
    if isinstance(value, dict):
        return {key: _shrink(element, limit, depth - 1) for key, element in islice(value.items(), max(limit, 8))}
    if isinstance(value, list):
        return [_shrink(element, limit, depth - 1) for element in value[:limit]]
    return value
