"""Traces as cases, which an evaluation can run again."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

from msgspec import to_builtins

from agent_trace import text
from agent_trace.analysis.conversation import HOW_TO_CAPTURE, Conversations
from agent_trace.analysis.transcript import answer, question, transcript
from agent_trace.analysis.tree import Tree
from agent_trace.dialects import cases, scores
from agent_trace.dialects.items import Item
from agent_trace.dialects.sdks import spanwise
from agent_trace.nodes import Node
from agent_trace.spans import Kind, Trace, ViewerError

# Not instructions, which the agent brings itself, nor reasoning, which a provider takes back only with its signature.
_REPLAYABLE = ("input_text", "output_text", "context_summary", "tool_use", "tool_result_text")
_NO_INPUT = "no input was recorded"


class _Unusable(Exception):
    """A case made from this trace would not ask what its user asked."""


class Dataset:
    def __init__(self, traces: Sequence[Trace]) -> None:
        self._traces = traces
        self._left_out: Counter[str] = Counter()

    @property
    def warnings(self) -> list[str]:
        return [f"left out {text.plural(count, 'trace')}: {cause}" for cause, count in self._left_out.items()]

    def cases(self) -> Iterator[dict[str, Any]]:
        """One for each trace, or for each case of an evaluation. It is an error if no trace gives one."""
        ids: set[str] = set()
        for trace in self._traces:
            try:
                case = _case(Conversations(Tree(trace)))
            except _Unusable as cause:
                self._left_out[str(cause)] += 1
                continue
            if case["id"] not in ids:
                ids.add(case["id"])
                yield case
        if not ids:
            advice = f" {HOW_TO_CAPTURE}" if _NO_INPUT in self._left_out else ""
            raise ViewerError(f"there are no cases; {'; '.join(self.warnings)}.{advice}")


def _case(conversations: Conversations) -> dict[str, Any]:
    tree, given = conversations.tree, _input(conversations)
    if case := cases.case_of(tree.trace):
        fields = {"id": case.id, "input": given, "expected": case.expected, "metadata": case.metadata}
        return {name: value for name, value in fields.items() if value is not None}
    latest = scores.latest(scores.evaluations(tree.trace))
    metadata = {
        "output": answer(conversations, tree.agents[-1] if tree.agents else None),
        "scores": {name: each.score for name, each in latest.items()},
        "explanations": {name: each.explanation for name, each in latest.items() if each.explanation},
    }
    return {
        "id": tree.trace.trace_id,
        "input": given,
        "metadata": {key: each for key, each in metadata.items() if each},
    }


def _input(conversations: Conversations) -> str | list[dict[str, Any]]:
    """The conversation up to the user's last message. A run that went on after a pause starts from there again."""
    agent = next(iter(conversations.tree.agents), None)
    is_spanwise = bool(conversations.message_spans(agent))
    items = _given_to_spanwise(conversations, agent) if is_spanwise else _given_to_others(conversations, agent)
    while items and not items[-1].type.startswith("input"):
        items.pop()
    if any(item.type.endswith("_file") for item in items):
        raise _Unusable("a trace does not hold the bytes of a file")
    items = [item for item in items if item.type in _REPLAYABLE]
    if not items or not items[-1].content.strip():
        raise _Unusable(_NO_INPUT)
    if len(items) == 1:
        return items[0].content
    rows = [_row(item) for item in items]
    calls = conversations.members(agent, Kind.MODEL)
    if is_spanwise and agent and calls:
        _mark_handoff(rows, agent.label, calls[0].agent_name)
    return rows


def _mark_handoff(rows: list[dict[str, Any]], first_agent: str, active_agent: str) -> None:
    """If an earlier turn was handed to the agent that began this run, the case must begin with that agent too."""
    name = f"transfer_to_{active_agent}"
    if handoffs := [row for row in rows if row.get("name") == name]:
        handoffs[-1]["handed_to"] = active_agent
    elif active_agent != first_agent and rows[0]["type"] == "context_summary":
        # The trace lacks what was summarised, so the handoff is written anew. No model sees what precedes a summary.
        rows[:0] = [
            {"type": "tool_use", "tool_use_id": "handoff", "name": name, "content": "{}", "handed_to": active_agent},
            {"type": "tool_result_text", "tool_use_id": "handoff", "content": "Handed off."},
        ]


def _row(item: Item) -> dict[str, Any]:
    row: dict[str, Any] = to_builtins(item)
    # Gemini's calls have no ids.
    return {"tool_use_id": "call"} | row if item.type.startswith("tool") else row


def _given_to_spanwise(conversations: Conversations, agent: Node | None) -> list[Item]:
    items = []
    for node in conversations.message_spans(agent):
        data = conversations.data(node)
        if spanwise.was_given(data):
            item = spanwise.message(data)
            if item is None or spanwise.was_cut(data, spanwise.MESSAGE_CONTENT):
                raise _Unusable("a message was cut, or is missing")
            items.append(item)
    return items


def _given_to_others(conversations: Conversations, agent: Node | None) -> list[Item]:
    entries = list(takewhile(lambda entry: entry.call is None, transcript(conversations, agent)))
    items = [entry.item for entry in entries]
    # A framework may wrap its user's words in a prompt of its own, which the agent's span leaves out.
    if sum(item.type == "input_text" for item in items) <= 1 and (asked := question(conversations, whole=True)):
        return [*(item for item in items if item.type == "input_file"), Item("input_text", asked)]
    return items
