"""Tools from an MCP server, over streamable HTTP or stdio."""

import asyncio
import copy
import logging
import os
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from spanwise.errors import ToolError, import_extra
from spanwise.items import ToolDef, wire_name
from spanwise.threads import resolved, run_in_thread
from spanwise.tools.approval import check_toolset_rule
from spanwise.tools.context import RunContext
from spanwise.tools.mcp_connection import CannotConnect, Connection, Request
from spanwise.tools.mcp_content import read_result
from spanwise.tools.mcp_options import choose_server, name_filter
from spanwise.tools.options import check_takes, check_timeout, require

logger = logging.getLogger("spanwise.tools")

HeadersFunction = Callable[[RunContext[Any]], Mapping[str, str] | Awaitable[Mapping[str, str]]]

_MAX_PAGES = 1000
# How many sessions one request may try, when the server forgets each of them.
_MAX_SESSIONS = 3
_INVALID_PARAMS = -32602
_PARSE_ERROR = -32700
# HTTP statuses with which a server turns a request away before it acts on it.
_REFUSALS = (401, 403, 404, 413, 429)


class McpTools:
    """The tools of an MCP server, for an agent's `tools`. Needs the `mcp` extra.

        McpTools("https://example.com/mcp", headers={"Authorization": f"Bearer {token}"})
        McpTools(command=["python", "server.py"], include=["search"])

    Args:
        url: A streamable HTTP server. Give this or `command`.
        headers: Sent with each request to `url`. A function of the `RunContext`, sync or async, gives each run its
            own, and only runs with equal headers share a session.
        command: A stdio server to start: the program, and then its arguments.
        env: Variables for `command`, beside basic ones such as PATH and HOME.
        cwd: The directory in which `command` starts.
        prefix: Goes before each tool's name.
        include: The server's names of the tools to keep, or a function of the name.
        timeout: Seconds for one call.
        needs_approval: A flag, or a function of the prefixed name and the arguments.
    """

    needs_approval: bool | Callable[[str, dict[str, Any]], Any] = False

    def __init__(
        self,
        url: str | None = None,
        *,
        command: Sequence[str | os.PathLike[str]] | None = None,
        headers: Mapping[str, str] | HeadersFunction | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        prefix: str = "",
        include: Collection[str] | Callable[[str], bool | Awaitable[bool]] | None = None,
        timeout: float = 60,
        needs_approval: bool | Callable[[str, dict[str, Any]], Any] = False,
    ) -> None:
        self._url = url
        self._choose_headers = headers if callable(headers) else None
        if callable(headers):
            check_takes("McpTools", "headers", headers, "ctx")
        self._server, self._transport = choose_server(url, {} if callable(headers) else headers, command, env, cwd)
        # With a function as `headers`: a copy of this toolset for each set of headers that a run is using.
        self._by_headers: WeakValueDictionary[frozenset[tuple[str, str]], McpTools] = WeakValueDictionary()
        require(isinstance(prefix, str), "McpTools", "prefix", "a string", prefix)
        check_timeout("McpTools", timeout)
        check_toolset_rule("McpTools", needs_approval)
        # The default must not hide a subclass's own rule.
        if needs_approval is not False:
            self.needs_approval = needs_approval
        self._prefix, self._timeout = prefix, timeout
        self._include, self._required = name_filter(include)
        # Each loop's connections. The last is in use; the others wait for their last answers.
        self._connections: dict[asyncio.AbstractEventLoop, list[Connection]] = {}
        self._mcp: Any = None

    def __repr__(self) -> str:
        return f"<McpTools {self._server}>"

    async def for_run(self, ctx: RunContext[Any]) -> "McpTools":
        """These tools with this run's headers. An agent calls this and the methods below itself."""
        if self._choose_headers is None:
            return self
        headers = await resolved(self._choose_headers(ctx))
        require(isinstance(headers, Mapping), "McpTools", "what headers returns", "a dict of strings", headers)
        own = copy.copy(self)
        _, own._transport = choose_server(self._url, dict(headers), None, None, None)
        own._choose_headers, own._connections = None, {}
        return self._by_headers.setdefault(frozenset(headers.items()), own)

    async def open(self) -> None:
        """Connect, unless the headers depend on a run."""
        if self._choose_headers is not None:
            return
        try:
            await (await self._connection()).ready()
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        """End this event loop's session, and stop a stdio server."""
        connections = self._connections.pop(asyncio.get_running_loop(), [])
        for connection in connections:
            connection.close()
        if connections:
            await asyncio.wait([connection.task for connection in connections])

    async def list_tools(self) -> list[ToolDef]:
        """The server's tools that `include` keeps, with `prefix` before their names.

        If `headers` is a function, only the toolset that `for_run` returns has any.
        """
        if self._choose_headers is not None:
            return []
        listed = await self._list_with_retry()
        if missing := self._required - {entry.name for entry in listed}:
            raise LookupError(f"It has no tool named {min(missing)!r}, which is in include=.")
        tools: dict[str, ToolDef] = {}
        for entry in listed:
            if await resolved(self._include(entry.name)):
                tool = ToolDef(self._prefix + entry.name, entry.description, entry.input_schema)
                first = tools.setdefault(wire_name(tool.name), tool)
                if first is not tool:
                    logger.warning("%r is left out of %r: a model cannot tell it from %r.", tool.name, self, first.name)
        return list(tools.values())

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> Any:
        """Call a tool by its prefixed name. Returns text, or a list of text and files, or raises `ToolError`."""
        await self._load_mcp()
        request = Request()
        try:
            await self._send(request, lambda client: client.call_tool(name.removeprefix(self._prefix), arguments))
        except TimeoutError:
            raise ToolError(f"The tool timed out after {self._timeout:g} s. Its outcome is unknown.") from None
        except (CannotConnect, self._mcp.MCPError) as error:
            message = self._explain(error, request.error_status)
            if message is None:
                raise
            if getattr(error, "code", None) != _INVALID_PARAMS:
                logger.warning("The call of %s on %r failed. %s", name, self, request.describe(error))
            raise ToolError(message) from None
        return read_result(request.raw_result)

    def _explain(self, error: Any, status: int | None) -> str | None:
        """What the model should know of a failed call: above all, whether it may have run."""
        if isinstance(error, CannotConnect):
            return "The tool's server could not be reached. The call did not run."
        if isinstance(error, self._mcp.ConnectionClosedError):
            return "The connection to the tool's server was lost. The outcome is unknown."
        if error.code == _INVALID_PARAMS:
            # The server's words tell the model what to change.
            return str(error.message)
        if status in _REFUSALS:
            return f"The tool's server answered HTTP {status}. The call did not run."
        if status:
            return f"The tool's server answered HTTP {status}. The outcome is unknown."
        if error.code == _PARSE_ERROR:
            return "The answer of the tool's server could not be read. The outcome is unknown."
        return None

    async def _load_mcp(self) -> None:
        self._mcp = self._mcp or await run_in_thread(partial(import_extra, "mcp", "mcp"))

    async def _connection(self) -> Connection:
        await self._load_mcp()
        connections = self._connections.setdefault(asyncio.get_running_loop(), [])
        if not connections or connections[-1].is_retired:
            connections[:] = [connection for connection in connections if not connection.task.done()]
            connections.append(Connection(self._transport, repr(self), self._timeout))
        return connections[-1]

    async def _send(self, request: Request, through: Callable[[Any], Awaitable[Any]]) -> Any:
        """A request is sent again only if the server did not know its session, since then it never ran."""
        sessions_left = _MAX_SESSIONS
        while True:
            sessions_left -= 1
            connection = await self._connection()
            request.error_status = None
            try:
                return await connection.send(request, through)
            except self._mcp.SessionNotFoundError:
                connection.retire()
                if not sessions_left:
                    raise
            except self._mcp.MCPError as error:
                # Many servers answer 400, and not 404, to a session that they have forgotten.
                is_stale = request.error_status == 400 and error.code != _INVALID_PARAMS
                if is_stale or isinstance(error, self._mcp.ConnectionClosedError):
                    connection.retire()
                raise

    async def _list_with_retry(self) -> list[Any]:
        """Listing is safe to repeat, so whatever went wrong since the last run, a new connection gets a try."""
        connection = await self._connection()
        await connection.ready()
        request = Request()
        try:
            try:
                listed: list[Any] = await self._send(request, _list_all)
            except (self._mcp.MCPError, TimeoutError):
                connection.retire()
                listed = await self._send(request, _list_all)
        except (self._mcp.MCPError, TimeoutError) as error:
            raise ConnectionError(request.describe(error)) from error
        return listed


async def _list_all(client: Any) -> list[Any]:
    """By the specification only a missing cursor ends the list, and "" is a cursor like any other.

    Some servers do mean "" as the end. Asked for that page, they refuse it or start again.
    """
    import mcp

    tools: dict[str, Any] = {}
    cursor = None
    for _ in range(_MAX_PAGES):
        try:
            page = await client.list_tools(cursor=cursor)
        except mcp.MCPError as error:
            if cursor == "" and error.code == _INVALID_PARAMS:
                return list(tools.values())
            raise
        known = len(tools)
        for tool in page.tools:
            tools.setdefault(tool.name, tool)
        has_started_again = cursor == "" and len(tools) == known and (page.tools or page.next_cursor == "")
        if page.next_cursor is None or has_started_again:
            return list(tools.values())
        cursor = page.next_cursor
    raise ConnectionError(f"The MCP server's tool list has more than {_MAX_PAGES} pages.")
