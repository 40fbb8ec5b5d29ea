"""HTTP clients belong to the event loop that they were made on."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Generic, Protocol, TypeVar


class _Closable(Protocol):
    def close(self) -> Awaitable[object]: ...


_Client = TypeVar("_Client", bound=_Closable)


class PerLoop(Generic[_Client]):
    """One HTTP client for each event loop, closed when that loop shuts down."""

    def __init__(self, create: Callable[[], _Client]) -> None:
        self._create = create
        self._clients: dict[asyncio.AbstractEventLoop, tuple[_Client, AsyncGenerator[None, None]]] = {}

    async def get(self) -> _Client:
        loop = asyncio.get_running_loop()
        if loop not in self._clients:
            closer = self._close_with(loop)
            self._clients[loop] = (self._create(), closer)
            await anext(closer)
        return self._clients[loop][0]

    async def _close_with(self, loop: asyncio.AbstractEventLoop) -> AsyncGenerator[None, None]:
        """A loop closes its open async generators as it shuts down, which is the only notice that it gives."""
        try:
            yield
        finally:
            await self._clients.pop(loop)[0].close()
