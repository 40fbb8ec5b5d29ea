"""Toolsets: tools that are listed at run time, from something that has to be opened."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, Protocol, runtime_checkable

import msgspec
from msgspec import Struct

from spanwise.items import ToolDef, WaitsFor
from spanwise.threads import resolved
from spanwise.tools.approval import check_toolset
from spanwise.tools.callee import Callee
from spanwise.tools.context import RunContext


@runtime_checkable
class Tools(Protocol):
    """A toolset: any object with these four methods can go in an agent's `tools`.

    It may also have `needs_approval`: a flag, or a function of a tool's name and its arguments, sync or async.
    With `async for_run(ctx)`, each run uses the toolset that this returns, such as one with its user's credentials.
    """

    async def open(self) -> None:
        """Called before the first use. Runs that overlap on one event loop share one opening."""

    async def close(self) -> None:
        """Called when the last of those runs has ended."""

    async def list_tools(self) -> Sequence[ToolDef]:
        """The tools that the model may call. Asked once in each run."""

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> Any:
        """Return whatever a function tool may. The toolset validates its own arguments."""


class ToolsetTool(Callee):
    """One of the tools that a toolset listed."""

    kind = "extension"

    def __init__(self, toolset: Tools, definition: ToolDef) -> None:
        if not isinstance(definition, ToolDef):
            raise TypeError(f"list_tools must return ToolDef values, not {type(definition).__name__}.")
        self._toolset = toolset
        self.definition = definition
        self.needs_approval = getattr(toolset, "needs_approval", False)

    async def invoke(self, parsed: Any, context: RunContext[Any]) -> Any:
        return await self._toolset.call_tool(self.name, parsed)

    async def waits_for(self, parsed: Any, context: RunContext[Any]) -> WaitsFor | None:
        answer = self.needs_approval(self.name, parsed) if callable(self.needs_approval) else self.needs_approval
        return "approval" if await resolved(answer) else None


async def for_run(toolset: Tools, context: RunContext[Any]) -> Tools:
    choose = getattr(toolset, "for_run", None)
    return toolset if choose is None else await resolved(choose(context))


class _Users(Struct):
    """The runs that are using one toolset on one event loop."""

    lock: asyncio.Lock = msgspec.field(default_factory=asyncio.Lock)
    count: int = 0
    is_open: bool = False


_users: dict[tuple[int, asyncio.AbstractEventLoop], _Users] = {}


@asynccontextmanager
async def held_open(toolset: Tools) -> AsyncIterator[None]:
    """Runs on one loop share an open toolset: the first opens it, and the last closes it."""
    key = (id(toolset), asyncio.get_running_loop())
    users = _users.setdefault(key, _Users())
    users.count += 1
    try:
        async with users.lock:
            if not users.is_open:
                await toolset.open()
                users.is_open = True
        # After opening, which may be what sets the rule.
        check_toolset(toolset)
        yield
    finally:
        users.count -= 1
        # Shielded, so that a second cancel cannot leave a subprocess behind.
        await asyncio.shield(_close_if_unused(toolset, users, key))


async def _close_if_unused(toolset: Tools, users: _Users, key: tuple[int, asyncio.AbstractEventLoop]) -> None:
    async with users.lock:
        if users.count == 0 and users.is_open:
            users.is_open = False
            try:
                await toolset.close()
            except Exception:
                logging.getLogger("spanwise.tools").exception("Could not close %r.", toolset)
        if users.count == 0 and _users.get(key) is users:
            del _users[key]
