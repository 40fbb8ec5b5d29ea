"""Toolsets: tools that are listed at run time, from something that has to be opened."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from spanwise.items import ToolDef, parse_object
from spanwise.threads import resolved
from spanwise.tools.approval import check_toolset
from spanwise.tools.context import RunContext
from spanwise.tools.quoted_json import unquote_json
from spanwise.tools.tool import Tool


@runtime_checkable
class Tools(Protocol):
    """A toolset: any object with these four methods can go in an agent's `tools`.

    It may also have `needs_approval`: a flag, or a function of a tool's name and its arguments, sync or async.
    """

    async def open(self) -> None:
        """Called before the first use. Runs that overlap on one event loop share one opening."""

    async def close(self) -> None:
        """Called when the last of those runs has ended."""

    async def list_tools(self) -> Sequence[ToolDef]:
        """The tools that the model may call. Asked once in each run."""

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> Any:
        """Return whatever a function tool may. The toolset validates its own arguments."""


class ToolsetTool(Tool):
    """One of the tools that a toolset listed."""

    external = True
    is_async = True
    retries = 0
    timeout = None

    def __init__(self, toolset: Tools, definition: ToolDef) -> None:
        if not isinstance(definition, ToolDef):
            raise TypeError(f"list_tools must return ToolDef values, not {type(definition).__name__}.")
        self._toolset = toolset
        self.definition = definition
        self.needs_approval = getattr(toolset, "needs_approval", False)

    def parse(self, arguments: str) -> dict[str, Any]:
        if arguments.strip() in ("", "null"):
            return {}
        parsed = parse_object(unquote_json(arguments, self.definition.parameters))
        if parsed is None:
            raise ValueError("Invalid JSON: the arguments must be one JSON object.")
        return parsed

    def to_json_value(self, parsed: Any) -> Any:
        return parsed

    async def invoke(self, parsed: Any, context: RunContext[Any]) -> Any:
        return await self._toolset.call_tool(self.name, parsed)

    async def asks_approval(self, parsed: Any, context: RunContext[Any]) -> bool:
        answer = self.needs_approval(self.name, parsed) if callable(self.needs_approval) else self.needs_approval
        return bool(await resolved(answer))


@dataclass
class _Users:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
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
