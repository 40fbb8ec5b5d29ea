"""Names a failure by its real cause: the provider's status and words, whichever route carried them."""

import json
import math
import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Any

from spanwise.errors import FailureKind, ModelFailure
from spanwise.items import parse_object

_BY_STATUS: dict[int, FailureKind] = {
    401: "auth",
    402: "quota_exceeded",
    403: "auth",
    404: "model_unavailable",
    408: "timeout",
    413: "context_overflow",
    429: "rate_limit",
    503: "model_unavailable",
    504: "timeout",
    529: "model_unavailable",
}
# Not the bare word "quota": Gemini uses it for per-minute limits too.
_QUOTA = r"insufficient[ _](quota|credits|balance)|credit balance|billing_(hard|not_active)|PerDay|API usage limits"
_FILTERED = r"content[ _](filter|policy|management policy)|requires moderation|was flagged"
_FILE = r"(image|image_url|file|mime|media|media_type|audio|pdf|document|multimodal)s?\b"
_FILE_REFUSED = (
    rf"(unsupported|invalid|not support\w*|endpoints found that support)\W+(\w+\W+){{0,2}}{_FILE}"
    rf"|{_FILE}\W+(\w+\W+){{0,5}}(not|only) supported|unsupported_file|either text or image_url"
)
# Where the words overrule the status.
_EXCEPTIONS: dict[int | None, tuple[FailureKind, str]] = {
    403: ("content_filter", _FILTERED),
    404: ("unsupported_file", _FILE_REFUSED),
    429: ("quota_exceeded", _QUOTA),
}
# For a 400, or an error inside a 200, only the words tell. The first match wins.
_BY_WORDS: tuple[tuple[FailureKind, str], ...] = (
    (
        "context_overflow",
        r"context[ _](length|window|size)|prompt is too long|input is too long|too many (input )?tokens"
        r"|exceeds the maximum number of tokens|maximum (allowed )?(prompt|input|model) length"
        r"|`?inputs`? tokens \+ `?max_new_tokens|exceeded model token limit",
    ),
    ("quota_exceeded", _QUOTA),
    ("auth", r"API key not valid|API_KEY_INVALID|invalid[ _]api[ _]key|authentication_error"),
    ("content_filter", _FILTERED),
    (
        "unsupported_tool",
        r"(web.?search|search grounding|hosted tool|built-in tools|with function calling|context circulation)"
        r".{0,60}(not supported|unsupported|not enabled|cannot be combined)|does not support tool types",
    ),
    ("unsupported_file", _FILE_REFUSED),
    ("model_unavailable", r"model_not_found|not a valid model|unknown model|overloaded"),
)


def classify(status: int | None, body: str, headers: Mapping[str, str] | None = None) -> ModelFailure:
    """`status` is None for an error inside a stream that gives no code."""
    body = body[:20_000]
    kind = _BY_STATUS.get(status or 0)
    if status in _EXCEPTIONS and re.search(_EXCEPTIONS[status][1], body):
        kind = _EXCEPTIONS[status][0]
    elif kind is None:
        # Some local servers answer 500 to a bad request.
        kind = next((kind for kind, words in _BY_WORDS if re.search(words, body, re.IGNORECASE)), None)
    if kind is None and status is None and re.search(r"rate[ _]limit", body, re.IGNORECASE):
        kind = "rate_limit"
    kind = kind or ("client" if status and status < 500 else "server")
    return ModelFailure(kind, _message(body), status=status, retry_after=_retry_after(headers or {}, body))


def classify_event(error: Any) -> ModelFailure:
    """An error object that arrived inside a 200."""
    code = str(error.get("code")) if isinstance(error, dict) else ""
    return classify(int(code) if re.fullmatch(r"[45]\d\d", code) else None, json.dumps({"error": error}))


def _message(body: str) -> str:
    # Google wraps an error in a list.
    error = (parse_object(body.strip().removeprefix("[").removesuffix("]")) or {}).get("error")
    message = error.get("message") if isinstance(error, dict) else error
    if not isinstance(message, str):
        return " ".join(body.split())
    # OpenRouter says only "Provider returned error", and quotes the provider elsewhere.
    metadata = error.get("metadata") if isinstance(error, dict) else None
    if isinstance(metadata, dict) and (cause := metadata.get("raw")):
        message += f": {_message(cause if isinstance(cause, str) else json.dumps(cause))}"
    return " ".join(message.split())


def _retry_after(headers: Mapping[str, str], body: str) -> float | None:
    value = next((value for name, value in headers.items() if name.lower() == "retry-after"), None)
    if value is None:
        gemini_delay = re.search(r"retryDelay\W+(\d+(\.\d+)?)s", body)
        return float(gemini_delay[1]) if gemini_delay else None
    try:
        seconds = parsedate_to_datetime(value).timestamp() - time.time() if "," in value else float(value)
    except ValueError:
        return None
    return max(seconds, 0) if math.isfinite(seconds) else None


def cut_stream(received_any: bool) -> ModelFailure:
    if received_any:
        return ModelFailure("network", "The stream ended before the answer was finished.")
    return ModelFailure("server", "The response held no stream events.")
