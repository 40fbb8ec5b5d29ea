"""Keeps a secret in a request's path off the span that an outer web framework has made for that request."""

from opentelemetry import trace

# Under the current HTTP conventions, and under the older ones.
_HOLD_THE_PATH = ("url.path", "url.full", "http.target", "http.url")


def hide_on_current_span(shown_path: str) -> None:
    """Put `shown_path` in place of each attribute of the current span that holds the request's path."""
    span = trace.get_current_span()
    attributes = getattr(span, "attributes", None) or {}
    span.set_attributes({name: shown_path for name in _HOLD_THE_PATH if name in attributes})
