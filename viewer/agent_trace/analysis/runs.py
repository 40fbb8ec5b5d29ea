"""A trace as scripts and scorers see it, whichever SDK wrote it."""

from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property, lru_cache
from typing import Any

from msgspec import Struct

from agent_trace import text
from agent_trace.analysis.conversation import Conversations
from agent_trace.analysis.findings import findings, root_cause
from agent_trace.analysis.transcript import NOTICES, answer, outermost_transcript, question
from agent_trace.analysis.tree import Tree
from agent_trace.dialects import cases, content, scores
from agent_trace.dialects.cases import Case
from agent_trace.dialects.content import Document
from agent_trace.dialects.items import Item
from agent_trace.dialects.scores import Evaluation
from agent_trace.nodes import Node, ancestors
from agent_trace.spans import SECOND, Kind, Trace, Usage


class ToolCall(Struct, frozen=True):
    """A call of one of the application's tools. Those that a provider ran are only among the messages.

    `arguments` is a dict, or the model's own text if that is not JSON. It and `result` are None when they were not
    recorded. `agent` made the call, and `duration` is in seconds.
    """

    name: str
    arguments: Any
    result: str | None
    ok: bool
    agent: str | None
    duration: float
    span_id: str


class Finding(Struct, frozen=True):
    """Something that made a run wrong, slow or expensive. `severity` is `error`, `warning` or `info`."""

    kind: str
    severity: str
    summary: str
    span_id: str


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """One trace, as `agent_trace.load` gives it. It is read-only, and reads its content only when asked for it."""

    _trace: Trace

    def __repr__(self) -> str:
        return f"<Run {self.trace_id} of {self.agent}: {self.status}>"

    @property
    def _conversations(self) -> Conversations:
        return _read(self._trace)

    @property
    def _tree(self) -> Tree:
        return self._conversations.tree

    @property
    def trace_id(self) -> str:
        """32 hex digits."""
        return self._trace.trace_id

    @property
    def conversation_id(self) -> str | None:
        """The conversation that this run is a turn of, if the trace names one."""
        return self._trace.conversation or None

    @cached_property
    def agent(self) -> str | None:
        """The name of the outermost agent; None if the trace has no agent."""
        return self._tree.agents[0].label if self._tree.agents else None

    @cached_property
    def answered_by(self) -> str | None:
        """The agent that was active at the end, which differs from `agent` after a handoff."""
        return self._conversations.last_active(self._tree.agents[-1]) if self._tree.agents else None

    @cached_property
    def status(self) -> str:
        """`ok`, `recovered` (from a failure inside it), `error`, `cancelled`, `running` or `unfinished`."""
        return self._tree.status

    @property
    def error(self) -> str | None:
        """The root cause of a run that failed."""
        return root_cause(self._conversations) if self.status == "error" else None

    @property
    def started(self) -> datetime:
        """In UTC."""
        return datetime.fromtimestamp(self._trace.start / SECOND, UTC)

    @cached_property
    def duration(self) -> float:
        """In seconds."""
        return (self._tree.end - self._tree.start) / SECOND

    @cached_property
    def usage(self) -> Usage:
        """Tokens and cost, with sub-agents'. An `incomplete` finding says when they leave something out."""
        return self._tree.usage

    @property
    def input(self) -> str | None:
        """What the user asked in this run; None if that was not recorded."""
        return question(self._conversations, whole=True)

    @property
    def output(self) -> str | None:
        """The answer, as text or JSON; None if the run gave none, or it was not recorded."""
        return answer(self._conversations, self._tree.agents[-1] if self._tree.agents else None)

    @property
    def messages(self) -> list[Item]:
        """The outermost agent's conversation: instructions, earlier turns, and then this run. Empty without content."""
        return [entry.item for entry in outermost_transcript(self._conversations) if entry.item.type not in NOTICES]

    @property
    def tool_calls(self) -> list[ToolCall]:
        """Every tool call, sub-agents' too, in start order."""
        tools = sorted((node for node in self._tree.nodes if node.kind is Kind.TOOL), key=lambda node: node.start)
        return [tool_call(self._conversations, tool) for tool in tools]

    @property
    def documents(self) -> list[Document]:
        """What the run's retrievals found."""
        retrievals = (node for node in self._tree.nodes if node.kind is Kind.RETRIEVAL)
        return [found for node in retrievals for found in content.documents(self._conversations.data(node))]

    @property
    def attributes(self) -> dict[str, Any]:
        """Those of the outermost agent's span, over those of the spans above it and of its resource."""
        top = (self._tree.agents or self._tree.tops)[0]
        merged = dict(self._conversations.data(top).resource)
        for node in reversed([top, *ancestors(top)]):
            merged |= node.span.read().attributes
        return merged

    @property
    def findings(self) -> list[Finding]:
        """The gravest first."""
        found = findings(self._conversations)
        return [Finding(each.kind, each.severity, each.summary, each.node.span.span_id) for each in found]

    @property
    def scores(self) -> dict[str, float | str | None]:
        """The latest score of each name: its number, or else its label, or None if its scorer failed."""
        return {name: each.score for name, each in scores.latest(self.evaluations).items()}

    @property
    def evaluations(self) -> list[Evaluation]:
        """Every score that was recorded, oldest first, with its explanation."""
        return scores.evaluations(self._trace)

    @cached_property
    def case(self) -> Case | None:
        """The case that a spanwise evaluation ran here; None for any other trace."""
        return cases.case_of(self._trace)


# Runs are mostly read one after another, and holding the tree of each would take more memory than the index.
@lru_cache(maxsize=16)
def _read(trace: Trace) -> Conversations:
    return Conversations(Tree(trace))


def tool_call(conversations: Conversations, tool: Node) -> ToolCall:
    call = conversations.tool_call(tool)
    return ToolCall(
        name=tool.label,
        arguments=text.parsed(call.arguments),
        result="\n".join(item.content for item in call.result) if call.result else None,
        ok=tool.status == "ok" and not any(item.is_error for item in call.result),
        agent=tool.agent_name or None,
        duration=tool.duration / SECOND,
        span_id=tool.span.span_id,
    )
