"""The queue between a run and the consumer of its stream."""

import asyncio
from collections import deque
from contextlib import suppress

from spanwise.events import Event

CAPACITY = 64


class Channel:
    """Events on their way to a stream's consumer. `put` never waits, so a cancelled run can still report."""

    def __init__(self, *, nested: bool) -> None:
        self.nested = nested
        self.events: deque[Event] = deque()
        self.closed = False
        self._limited = True
        self._loop = asyncio.get_running_loop()
        self._reader: asyncio.Future[None] | None = None
        self._has_room = asyncio.Event()

    def put(self, event: Event) -> None:
        if not self.closed:
            self.events.append(event)
            if self._reader is not None:
                self._wake_reader()

    def stop_limiting(self) -> None:
        self._limited = False
        self._has_room.set()

    def close(self) -> None:
        self.closed = True
        self.stop_limiting()
        self._wake_reader()

    def _wake_reader(self) -> None:
        if (reader := self._reader) is None:
            return
        if not self._is_on_own_loop():
            # A sync tool has its own thread, and a sub-agent that it runs has its own loop.
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._wake_reader)
        elif not reader.done():
            self._reader = None
            reader.set_result(None)

    def _is_on_own_loop(self) -> bool:
        try:
            return asyncio.get_running_loop() is self._loop
        except RuntimeError:
            return False

    @property
    def full(self) -> bool:
        return len(self.events) >= CAPACITY and self._limited

    async def wait_for_room(self) -> None:
        while self.full:
            if self._is_on_own_loop():
                self._has_room.clear()
                await self._has_room.wait()
            else:
                # An asyncio.Event cannot wake another thread's loop.
                await asyncio.sleep(0.005)

    async def wait_for_events(self) -> None:
        self._has_room.set()
        reader = self._reader = self._loop.create_future()
        if not self.events and not self.closed:
            await reader
