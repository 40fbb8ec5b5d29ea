"""A structured answer while it is being written."""

import re
from typing import Any

from spanwise.events import PartialOutput

# The text is read again only once it has grown by this share, so that all the readings together take linear time.
_GROWTH = 1 / 64
# What `OutputTool.parse_answer` accepts before the JSON: a code fence, which words may introduce.
_OPENING = re.compile(r"([^{\[`]*```\w*)?\s*(?=[{\[])")


class PartialReader:
    def __init__(self, *, is_wrapped: bool) -> None:
        self._is_wrapped = is_wrapped
        self._pieces: list[str] = []
        self._length = self._length_read = 0
        self._last: Any = {}
        self._json_start: int | None = None

    @property
    def has_found_json(self) -> bool:
        """Whether the JSON has begun, even in a piece that has not been read yet."""
        if self._json_start is None and (opening := _OPENING.match("".join(self._pieces))):
            self._json_start = opening.end()
        return self._json_start is not None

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
        if not self.has_found_json:
            return None
        try:
            value = from_json(text[self._json_start :], allow_partial="trailing-strings")
        except ValueError:
            return None
        if self._is_wrapped and isinstance(value, dict) and value.keys() == {"value"}:
            value = value["value"]
        if value == self._last:
            return None
        self._last = value
        return PartialOutput(value)
