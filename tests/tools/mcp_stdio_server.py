"""A real MCP server: stdio, or HTTP on the port given. It lists its tools two to a page."""

import asyncio
import os
import sys
import time

import uvicorn
from mcp import MCPError, types
from mcp.server import Server
from mcp.server.stdio import stdio_server
from opentelemetry import trace

NAMES = ["echo", "picture", "structured", "fail", "hang", "die", "whoami"]


async def list_tools(ctx, params):
    start = int(params.cursor) if params and params.cursor else 0
    tools = [
        types.Tool(name=name, description=name, input_schema={"type": "object"}) for name in NAMES[start : start + 2]
    ]
    return types.ListToolsResult(tools=tools, next_cursor=str(start + 2) if start + 2 < len(NAMES) else None)


async def call_tool(ctx, params):
    def text(value, **more):
        return types.CallToolResult(content=[types.TextContent(type="text", text=value)], **more)

    arguments = params.arguments or {}
    if params.name == "echo" and not isinstance(arguments["text"], str):
        raise MCPError(-32602, f"Not text: {arguments['text']}")
    if params.name == "echo":
        return text(arguments["text"] * arguments.get("times", 1))
    if params.name == "picture":
        return types.CallToolResult(content=[types.ImageContent(type="image", data="cG5n", mime_type="image/png")])
    if params.name == "structured":
        return types.CallToolResult(content=[], structured_content={"rows": 2})
    if params.name == "hang" and arguments.get("blocking"):
        time.sleep(600)
    if params.name == "hang":
        await asyncio.Event().wait()
    if params.name == "die":
        os._exit(1)
    if params.name == "whoami":
        team = ctx.request.headers.get("x-team") if ctx.request else os.environ.get("TEAM")
        return text(f"{os.getpid()} {trace.get_current_span().get_span_context().trace_id:032x} {team}")
    return text("No such row.", is_error=True)


async def serve_stdio():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


server = Server("tests", on_list_tools=list_tools, on_call_tool=call_tool)
if len(sys.argv) > 1:
    uvicorn.run(server.streamable_http_app(), host="127.0.0.1", port=int(sys.argv[1]), log_level="error")
else:
    asyncio.run(serve_stdio())
