"""One answer's updates, for any number of readers."""

import asyncio
from collections.abc import AsyncIterator, Iterable

from spanwise.service.updates import Failed, Finished, Opened, Update, without_discarded

# Bounds what is encoded, and waits to be sent, for one reader.
_LARGEST_BATCH = 1000


class Feed:
    """The writer never waits, and each reader keeps only its position. So a slow reader costs no time and no memory."""

    def __init__(self) -> None:
        self.updates: list[Update] = []
        self._grown = asyncio.Event()

    @property
    def opened(self) -> bool:
        """Whether the run holds its conversation and has passed the gate. Only `Queued` can come before that."""
        return any(isinstance(update, Opened) for update in self.updates[:2])

    def add(self, updates: Iterable[Update]) -> None:
        self.updates += updates
        self._grown.set()

    async def first(self) -> Update:
        await self._wait_past(0)
        return self.updates[0]

    async def read(self, *, skip_discarded: bool = False) -> AsyncIterator[list[Update]]:
        """Everything from the start to the end, in batches. A late reader can skip what has been taken back so far."""
        position, batch = 0, []
        if skip_discarded:
            position, past = len(self.updates), without_discarded(self.updates)
            for start in range(0, len(past), _LARGEST_BATCH):
                batch = past[start : start + _LARGEST_BATCH]
                yield batch
        while not (batch and isinstance(batch[-1], Finished | Failed)):
            await self._wait_past(position)
            batch = self.updates[position : position + _LARGEST_BATCH]
            position += len(batch)
            yield batch

    async def _wait_past(self, position: int) -> None:
        while len(self.updates) <= position:
            self._grown.clear()
            await self._grown.wait()
