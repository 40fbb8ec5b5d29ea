"""Needs the mcp extra. This file is both the client and, with an argument, its server."""

import sys

from spanwise import Agent, McpTools


def stock(product: str) -> int:
    """Count the units of a product in stock."""
    return {"tea": 12, "coffee": 0}.get(product, 0)


if sys.argv[1:] == ["serve"]:
    from mcp.server import MCPServer

    server = MCPServer("warehouse", log_level="WARNING")
    server.add_tool(stock)
    server.run()
else:
    warehouse = McpTools(command=[sys.executable, __file__, "serve"])
    print(Agent("openai:gpt-5.4-mini", tools=[warehouse]).run_sync("Do we have tea?").output)
