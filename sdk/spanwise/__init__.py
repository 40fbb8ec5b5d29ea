"""An agent SDK in which the trace is the product."""

from typing import TYPE_CHECKING

from spanwise.agent import (
    Agent,
    AgentConfig,
    Approve,
    Budget,
    Commit,
    Context,
    Deny,
    Middleware,
    Progress,
    RunResult,
    RunStream,
    Supply,
)
from spanwise.errors import (
    AgentError,
    ApprovalError,
    BudgetError,
    ContextOverflowError,
    ConversationBusyError,
    MaxTurnsError,
    MiddlewareError,
    ModelError,
    ModelFailure,
    NestingError,
    OutputError,
    RunIdError,
    ToolError,
)
from spanwise.events import Event, add_stream_item, items_to_stream
from spanwise.importing import on_first_use
from spanwise.items import (
    Citation,
    ContextSummary,
    File,
    InputFile,
    InputText,
    Item,
    OutputReasoning,
    OutputText,
    ProviderToolResult,
    ProviderToolUse,
    ToolDef,
    ToolResultFile,
    ToolResultText,
    ToolUse,
    dump_history,
    load_history,
)
from spanwise.models import Model, RetryStrategy
from spanwise.tools import (
    ModelOutput,
    RunContext,
    Tool,
    ToolResult,
    Tools,
    external_tool,
    provider_tool,
    tool,
    web_search,
)
from spanwise.usage import Usage

if TYPE_CHECKING:
    from spanwise.commands.chat import cli
    from spanwise.middleware import Compactor, Conversation, Transcript
    from spanwise.stores import DiskStore, MemoryStore, PostgresStore, RedisStore, Store
    from spanwise.tools import McpTools, file_tools, task_tools
    from spanwise.tracing import (
        TraceEvent,
        configure_tracing,
        flush_tracing,
        new_trace,
        record_score,
        register_global_tracer,
        with_trace,
    )
else:
    __getattr__ = on_first_use(
        __name__,
        {
            "spanwise.commands.chat": ["cli"],
            "spanwise.middleware": ["Compactor", "Conversation", "Transcript"],
            "spanwise.stores": ["DiskStore", "MemoryStore", "PostgresStore", "RedisStore", "Store"],
            "spanwise.tools": ["McpTools", "file_tools", "task_tools"],
            "spanwise.tracing": [
                "TraceEvent",
                "configure_tracing",
                "flush_tracing",
                "new_trace",
                "record_score",
                "register_global_tracer",
                "with_trace",
            ],
        },
    )

__all__ = [
    "Agent",
    "AgentConfig",
    "AgentError",
    "ApprovalError",
    "Approve",
    "Budget",
    "BudgetError",
    "Citation",
    "Commit",
    "Compactor",
    "Context",
    "ContextOverflowError",
    "ContextSummary",
    "Conversation",
    "ConversationBusyError",
    "Deny",
    "DiskStore",
    "Event",
    "File",
    "InputFile",
    "InputText",
    "Item",
    "MaxTurnsError",
    "McpTools",
    "MemoryStore",
    "Middleware",
    "MiddlewareError",
    "Model",
    "ModelError",
    "ModelFailure",
    "ModelOutput",
    "NestingError",
    "OutputError",
    "OutputReasoning",
    "OutputText",
    "PostgresStore",
    "Progress",
    "ProviderToolResult",
    "ProviderToolUse",
    "RedisStore",
    "RetryStrategy",
    "RunContext",
    "RunIdError",
    "RunResult",
    "RunStream",
    "Store",
    "Supply",
    "Tool",
    "ToolDef",
    "ToolError",
    "ToolResult",
    "ToolResultFile",
    "ToolResultText",
    "ToolUse",
    "Tools",
    "TraceEvent",
    "Transcript",
    "Usage",
    "add_stream_item",
    "cli",
    "configure_tracing",
    "dump_history",
    "external_tool",
    "file_tools",
    "flush_tracing",
    "items_to_stream",
    "load_history",
    "new_trace",
    "provider_tool",
    "record_score",
    "register_global_tracer",
    "task_tools",
    "tool",
    "web_search",
    "with_trace",
]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
