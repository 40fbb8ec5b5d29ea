"""agent-trace: a viewer for agent traces, whichever SDK produced them. `load` gives them to a script."""

from agent_trace.analysis.runs import Finding, Run, ToolCall
from agent_trace.api import load, loads
from agent_trace.dialects.cases import Case
from agent_trace.dialects.content import Document
from agent_trace.dialects.items import Item
from agent_trace.dialects.scores import Evaluation
from agent_trace.spans import Usage, ViewerError

__all__ = [
    "Case",
    "Document",
    "Evaluation",
    "Finding",
    "Item",
    "Run",
    "ToolCall",
    "Usage",
    "ViewerError",
    "load",
    "loads",
]
