"""An answer as an HTTP response: whole, or as server-sent events in some protocol."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, cast

from sse_starlette import EventSourceResponse
from sse_starlette.sse import SendTimeoutError
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from spanwise.service.feed import Feed
from spanwise.service.problems import DOCUMENTED, Reported
from spanwise.service.schemas import ChatResponse
from spanwise.service.service import Reading
from spanwise.service.settings import Settings
from spanwise.service.updates import Failed, Finished, Update

# Turns one update into a protocol's server-sent events. It gets a stream's updates in order, and may keep state.
Translate = Callable[[Update], Iterable[str]]
# A client that takes nothing for this long is dropped.
_SEND_SECONDS = 60


def documented_stream(description: str) -> dict[str, Any]:
    """The options of a route that returns a `StreamedAnswer`."""
    stream = {"description": description, "content": {"text/event-stream": {"schema": {"type": "string"}}}}
    return {"response_class": Response, "responses": {200: stream} | DOCUMENTED}


async def whole_answer(reading: Reading, receive: Receive) -> ChatResponse:
    """Raises if the run fails, so that the request's dependencies can roll back."""
    async with reading as feed:
        ending = asyncio.ensure_future(_read_to_the_end(feed))
        # The body has been read, so the next message is the disconnect.
        disconnect = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([ending, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            ending.cancel()
            disconnect.cancel()
    last = feed.updates[-1]
    if isinstance(last, Failed):
        raise Reported(last.problem)
    return cast(Finished, last).response


async def _read_to_the_end(feed: Feed) -> None:
    async for _ in feed.read():
        pass


class StreamedAnswer(Response):
    """Sends no headers before the first update, so that a refused request gets its error's status and not 200."""

    def __init__(
        self,
        settings: Settings,
        conversation_id: str,
        reading: Reading,
        translate: Translate,
        headers: Mapping[str, str] | None = None,
        *,
        is_follower: bool = False,
    ) -> None:
        super().__init__()
        self._is_follower = is_follower
        self._settings, self._reading, self._translate = settings, reading, translate
        # In a header, so that a client which is cut off can still go on with the conversation.
        self._own_headers = {"x-conversation-id": conversation_id, **(headers or {})}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._reading as feed:
            first = await feed.first()
            if isinstance(first, Failed):
                raise Reported(first.problem)
            response = EventSourceResponse(
                self._events(feed),
                headers=self._own_headers,
                ping=self._settings.keep_alive,
                sep="\n",
                shutdown_grace_period=self._settings.timeout,
                send_timeout=_SEND_SECONDS,
            )
            with suppress(SendTimeoutError):
                await response(scope, receive, send)
        if self.background is not None:
            await self.background()

    async def _events(self, feed: Feed) -> AsyncIterator[bytes]:
        async for batch in feed.read(skip_discarded=self._is_follower):
            if events := "".join(event for update in batch for event in self._translate(update)):
                yield events.encode()
