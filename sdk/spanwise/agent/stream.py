"""A run as a stream of events. The loop has its own task, so no span is ever current across a yield."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, Generic, Self

from spanwise.core.channel import Channel
from spanwise.core.lifecycle import execute
from spanwise.core.result import Output, RunResult
from spanwise.core.run import Run
from spanwise.events import Event
from spanwise.items import Item

# The event loop holds tasks only weakly.
_running: set[asyncio.Task[Any]] = set()


class _Producer:
    """The run's task, and the consumer's end of its channel."""

    def __init__(self, run: Run, nested: bool) -> None:
        self.channel = channel = Channel(nested=nested)
        run.events.attach(channel)
        self.task = asyncio.create_task(execute(run))
        self._stopping = False
        _running.add(self.task)

        def finished(task: asyncio.Task[Any]) -> None:
            _running.discard(task)
            channel.close()
            if not task.cancelled():
                task.exception()  # Or asyncio would log it, if the consumer has left.

        self.task.add_done_callback(finished)

    def cancel(self) -> None:
        """Safe from any thread, since the garbage collector calls it. Only once, so clean-up is not interrupted."""
        if self._stopping or self.task.done():
            return
        self._stopping = True
        try:
            on_own_loop = asyncio.get_running_loop() is self.task.get_loop()
        except RuntimeError:
            on_own_loop = False
        with suppress(RuntimeError):
            if on_own_loop:
                self._cancel_now()
            else:
                self.task.get_loop().call_soon_threadsafe(self._cancel_now)

    def _cancel_now(self) -> None:
        self.task.cancel()
        # Nobody reads any more, so clean-up must never wait for room.
        self.channel.stop_limiting()

    async def stop(self) -> None:
        self.cancel()
        if not self.task.done():
            await asyncio.wait([self.task])

    async def next(self) -> Event:
        channel = self.channel
        while not channel.events:
            if channel.closed:
                if not (self._stopping and self.task.cancelled()):
                    self.task.result()
                raise StopAsyncIteration
            try:
                await channel.wait_for_events()
            except asyncio.CancelledError:
                await self.stop()
                raise
        return channel.events.popleft()


class _Reader:
    """Stops the run when it is freed. That is the only way to learn that an `async for` has been left early."""

    def __init__(self, stream: "RunStream[Any]", producer: _Producer) -> None:
        # Keeps the stream alive, since freeing it stops the run.
        self._stream = stream
        self._producer = producer

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Any:
        return self._producer.next()

    def __del__(self) -> None:
        self._producer.cancel()


class RunStream(Generic[Output]):
    """What `agent.stream` returns. Iterate it, inside `async with` or bare. Leaving early stops the run."""

    def __init__(self, run: Run, nested: bool) -> None:
        self._run, self._nested = run, nested
        self._producer: _Producer | None = None
        self._cancel_asked = False

    def _started(self) -> _Producer:
        self._producer = self._producer or _Producer(self._run, self._nested)
        if self._cancel_asked:
            self._producer.cancel()
        return self._producer

    def __aiter__(self) -> AsyncIterator[Event]:
        return _Reader(self, self._started())

    async def __anext__(self) -> Event:
        return await self._started().next()

    async def __aenter__(self) -> Self:
        self._started()
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    def cancel(self) -> None:
        """Stop the run. Iteration then ends, with no result."""
        self._cancel_asked = True
        if self._producer:
            self._producer.cancel()

    async def aclose(self) -> None:
        """Stop the run if it is still going, and wait until it has cleaned up."""
        if self._producer:
            await self._producer.stop()

    def __del__(self) -> None:
        self.cancel()

    @property
    def cancelled(self) -> bool:
        """Whether the run was stopped before its end."""
        return self._producer is not None and self._producer.task.cancelled()

    @property
    def result(self) -> RunResult[Output]:
        """What `run` would have returned or raised. It is a RuntimeError until the stream has been read to its end."""
        if self._producer is None or not self._producer.task.done() or self._producer.task.cancelled():
            raise RuntimeError("The run has no result: read the stream to its end. `history` has what it did so far.")
        return self._producer.task.result()

    @property
    def history(self) -> list[Item]:
        """The history so far, always sendable."""
        return self._run.record.rows(None)
