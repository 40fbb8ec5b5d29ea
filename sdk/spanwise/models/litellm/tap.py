"""Watches the bytes that litellm reads from a provider.

litellm invents usage and a "stop" where the provider gave neither, and buffers a line without limit. Its switches
against that are global, and would change the application's own calls. So our decoder reads the wire too.
"""

import gc
import re
from collections.abc import AsyncIterator, Iterable
from types import FunctionType, ModuleType
from typing import Any

from spanwise.errors import ModelFailure
from spanwise.items import OutputText, ToolUse
from spanwise.models import sse
from spanwise.models.codecs import FORMATS
from spanwise.models.codecs.decoder import Decoder, Json

_PATHS = {
    "chat": r"/chat/completions$",
    "responses": r"/responses$",
    "anthropic": r"/messages$|/anthropic/.*RawPredict$",
    "gemini": r"GenerateContent$",
}
_SEARCH_DEPTH = 8


class Tap:
    def __init__(self, source: object, origin: Json) -> None:
        self.response = _find_response(source)
        self.parser = sse.EventParser()
        # None where the wire has a format that we cannot read, such as Bedrock's.
        self.decoder: Decoder | None = None
        self.failure: ModelFailure | None = None
        self.overflowed = False
        # What litellm has read since it last gave a chunk.
        self.bytes_since_chunk = 0
        if self.response is None:
            return
        path = self.response.request.url.path
        if wire_format := next((name for name, pattern in _PATHS.items() if re.search(pattern, path)), None):
            self.decoder = FORMATS[wire_format].decoder_class(origin)
        self._read = self.response.aiter_bytes
        self.response.aiter_bytes = self._watched

    def shows_whole(self, from_litellm: Decoder) -> bool:
        """Whether the provider has finished its answer, and litellm has passed on all its text and calls."""
        wire = self.decoder
        if wire is None or self.failure or not (wire.ended or wire.reason):
            return False
        # litellm passes on nothing of a response that is not a stream.
        return self.parser.is_plain_json or _text_and_calls(wire) == _text_and_calls(from_litellm)

    async def _watched(self, *arguments: Any, **keywords: Any) -> AsyncIterator[bytes]:
        async for data in self._read(*arguments, **keywords):
            self.bytes_since_chunk += len(data)
            if self.bytes_since_chunk > sse.MAX_EVENT_BYTES:
                self.overflowed = True
                raise sse.event_too_large()
            if self.decoder:
                self._decode(self.parser.feed(data))
            yield data
        if self.decoder:
            self._decode(self.parser.finish())
            if self.failure and self.decoder.received_any and not self.decoder.reason:
                # Some versions of litellm would try for ever to parse what is left.
                raise self.failure

    def _decode(self, events: Iterable[bytes]) -> None:
        assert self.decoder is not None
        for event in events:
            try:
                self.decoder.feed([event])
            except ModelFailure as failure:
                # It may be only a dialect that litellm knows and we do not, so reading goes on.
                self.failure = self.failure or failure
        self.decoder.take()


def _text_and_calls(decoder: Decoder) -> tuple[str, list[str]]:
    decoder.close_part()
    pieces = (piece for part in decoder.parts if part.item_class is OutputText for piece in part.pieces)
    return "".join(pieces), [part.name for part in decoder.parts if part.item_class is ToolUse]


def _find_response(source: object) -> Any:
    """Each provider's stream holds its HTTP response in another way, often as a local of a generator."""
    level = [source]
    for _ in range(_SEARCH_DEPTH):
        for found in level:
            if type(found).__name__ == "Response" and hasattr(found, "aiter_bytes"):
                return found
        level = [inner for inner in gc.get_referents(*level) if _may_hold_it(inner)]
    return None


def _may_hold_it(value: object) -> bool:
    """Not the shared things, such as clients and loggers, that lead to other requests' responses."""
    if isinstance(value, dict):
        return "__builtins__" not in value
    if isinstance(value, type | ModuleType | FunctionType):
        return False
    return bool(re.search(r"Stream|Iterator|generator|Response$", type(value).__name__))
