"""Real MCP servers, made with the official package, that a test can steer. They run on the test's own loop."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager

import uvicorn
from mcp import types
from mcp.server import Server
from starlette.responses import JSONResponse

from tests.support.server import eventually


class Site:
    """An MCP server behind a front door. With `sessions`, it speaks only the protocol versions that have them."""

    def __init__(self, server=None, *, sessions=True, **options):
        self.server = server or Server("tests", on_list_tools=self._list_tools, on_call_tool=self._call_tool)
        self.app = self.server.streamable_http_app(**options)
        self.sessions = sessions
        self.ran, self.session_ids, self.forgotten = [], [], set()
        self.release = asyncio.Event()
        # A function of a request's JSON that gives a response to send in place of the server's, or None.
        self.intercept = lambda message: None
        self.forgotten_status = 404

    async def _list_tools(self, ctx, params):
        return types.ListToolsResult(tools=[types.Tool(name="work", input_schema={"type": "object"})])

    async def _call_tool(self, ctx, params):
        self.ran.append(params.arguments["number"])
        if params.arguments.get("wait"):
            await self.release.wait()
        return types.CallToolResult(content=[types.TextContent(type="text", text=str(params.arguments["number"]))])

    def forget_sessions(self):
        self.forgotten.update(self.session_ids)

    def answer(self, method, result):
        """Send this result, which the official server would refuse to."""
        complete = {} if self.sessions else {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}

        def intercept(message):
            if message.get("method") == method:
                return JSONResponse({"jsonrpc": "2.0", "id": message["id"], "result": complete | result})
            return None

        self.intercept = intercept

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        events = [await receive()]
        while events[-1].get("more_body"):
            events.append(await receive())
        message = json.loads(b"".join(event.get("body", b"") for event in events) or "{}")
        headers = dict(scope["headers"])
        session = headers.get(b"mcp-session-id")
        if session and session not in self.session_ids:
            self.session_ids.append(session)
        response = self.intercept(message | {"verb": scope["method"], "headers": headers})
        if self.sessions and message.get("method") == "server/discover":
            response = response or JSONResponse({}, 400)
        if session in self.forgotten and self.forgotten_status != 404:
            response = JSONResponse({}, self.forgotten_status)
        elif session in self.forgotten:
            # The official server then gives its own answer to a session that it does not know.
            scope["headers"] = list((headers | {b"mcp-session-id": b"unknown"}).items())

        async def replay():
            return events.pop(0) if events else await receive()

        return await (response or self.app)(scope, replay, send)


@asynccontextmanager
async def serving(site):
    """Yields the site's URL."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        server = uvicorn.Server(uvicorn.Config(site, log_level="critical", timeout_graceful_shutdown=1))
        task = asyncio.create_task(server.serve([listener]))
        await eventually(lambda: server.started)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        finally:
            site.release.set()
            server.should_exit = True
            await task
