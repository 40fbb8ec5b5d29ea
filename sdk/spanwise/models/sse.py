"""Cuts a response's body into the data of its server-sent events."""

import re

import msgspec

from spanwise.errors import ModelFailure
from spanwise.models.codecs.decoder import DONE

MAX_EVENT_BYTES = 32_000_000
# From an event's first data line to its end.
_DATA = re.compile(rb"\ndata: ?(.*(?:\n.+)*)")


def event_too_large() -> ModelFailure:
    return ModelFailure("server", f"A stream event is larger than {MAX_EVENT_BYTES // 10**6} MB.")


class EventParser:
    """A server that ignores `stream` sends plain JSON, which counts as one event, whatever its content type says."""

    def __init__(self) -> None:
        self._pending = bytearray()
        self._began = False
        self.is_plain_json = False

    def feed(self, received: bytes) -> list[bytes]:
        if not self._began:
            received = received.removeprefix(b"\xef\xbb\xbf").lstrip()
            self._began = bool(received)
            self.is_plain_json = received.startswith((b"{", b"["))
        if b"\r" in received:
            received = received.replace(b"\r", b"")
        if self._pending or self.is_plain_json:
            ends_an_event = b"\n\n" in self._pending[-1:] + received
            self._pending += received
            if len(self._pending) > MAX_EVENT_BYTES:
                raise event_too_large()
            if self.is_plain_json or not ends_an_event:
                return []
            received = bytes(self._pending)
            self._pending.clear()
        complete, _, rest = received.rpartition(b"\n\n")
        self._pending += rest
        if complete.startswith(b"data: ") and b"\n" not in complete:
            # One event on one line, which is what most reads of a live stream hold.
            return [complete.removeprefix(b"data: ")]
        events: list[bytes] = _DATA.findall(b"\n" + complete)
        has_multiline_event = b"\n" in b"".join(events)
        return list(map(_data_lines, events)) if has_multiline_event else events

    def finish(self) -> list[bytes]:
        """What the end of the body completes. An event that was cut off is left out."""
        if not self.is_plain_json:
            return [event for event in self.feed(b"\n\n") if event.rstrip().endswith((b"}", DONE))]
        body = bytes(self._pending)
        try:
            # Gemini's chunks come as one list when a proxy drops "alt=sse".
            return list(map(bytes, msgspec.json.decode(body, type=list[msgspec.Raw])))
        except (ValueError, RecursionError):
            return [body, DONE]


def _data_lines(event: bytes) -> bytes:
    first, *more = event.split(b"\n")
    return b"\n".join([first, *(line[5:] for line in more if line.startswith(b"data:"))])
