"""Function tools, toolsets and MCP."""

from typing import TYPE_CHECKING

from spanwise.importing import on_first_use
from spanwise.tools.context import RunContext
from spanwise.tools.external import external_tool
from spanwise.tools.provider import provider_tool, web_search
from spanwise.tools.results import ModelOutput, ToolResult
from spanwise.tools.tool import Tool, tool
from spanwise.tools.toolset import Tools

if TYPE_CHECKING:
    from spanwise.tools.mcp import McpTools
    from spanwise.tools.store_tools import file_tools, task_tools
else:
    __getattr__ = on_first_use(
        __name__, {"spanwise.tools.mcp": ["McpTools"], "spanwise.tools.store_tools": ["file_tools", "task_tools"]}
    )

__all__ = [
    "McpTools",
    "ModelOutput",
    "RunContext",
    "Tool",
    "ToolResult",
    "Tools",
    "external_tool",
    "file_tools",
    "provider_tool",
    "task_tools",
    "tool",
    "web_search",
]
