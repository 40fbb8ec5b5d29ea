"""A structured answer while it is being written."""

import re
from typing import Any

from spanwise.events import PartialOutput

# The text is read again only once it has grown by this share, so that all the readings together take linear time.
_GROWTH = 1 / 64
_OPENING = re.compile(r"\s*(```\w*\s*)?(?=[{\[])")


class PartialReader:
    def __init__(self, *, is_wrapped: bool) -> None:
        self._is_wrapped = is_wrapped
        self._pieces: list[str] = []
        self._length = self._length_read = 0
        self._last: Any = {}
        self.has_found_json = False

    def add(self, piece: str) -> PartialOutput | None:
        self._pieces.append(piece)
        self._length += len(piece)
        return self.read() if self._length - self._length_read > self._length_read * _GROWTH else None

    def read(self) -> PartialOutput | None:
        """The answer so far, unless it says nothing new or is not JSON."""
        from pydantic_core import from_json

        if self._length == self._length_read:
            return None
        text = "".join(self._pieces)
        self._pieces, self._length_read = [text], self._length
        opening = _OPENING.match(text)
        if opening is None:
            return None
        self.has_found_json = True
        try:
            value = from_json(text[opening.end() :], allow_partial="trailing-strings")
        except ValueError:
            return None
        if self._is_wrapped and isinstance(value, dict) and value.keys() == {"value"}:
            value = value["value"]
        if value == self._last:
            return None
        self._last = value
        return PartialOutput(value)
