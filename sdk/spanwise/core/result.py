"""What a run returns."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

import msgspec

from spanwise.core.state import RunFinishReason
from spanwise.items import Citation, InputText, Item, OutputItem, OutputText, ToolUse
from spanwise.usage import Usage

Output = TypeVar("Output", covariant=True)


@dataclass(frozen=True)
class RunResult(Generic[Output]):
    """What `run` returns.

    Attributes:
        output: The text, the structured output, or a tool's `ModelOutput` value. None while calls wait.
        output_text: The same, as a string.
        finish_reason: "stop", "length" (cut at the token limit), "tool_output" or "approval" (calls wait).
        agent: The name of the agent that answered, which after a handoff is not the one that was run.
        turns: How many turns the run took.
        usage: Its tokens and cost, sub-agents included.
        trace_id: None when tracing is off.
        pending: The calls that wait for a decision or a result, in sub-agents too.
        history: The whole conversation, which can be stored and run again.
        new_items: What this run added after its input.
    """

    output: Output
    output_text: str
    finish_reason: RunFinishReason
    agent: str
    turns: int
    usage: Usage
    trace_id: str | None
    pending: list[ToolUse]
    history: list[Item] = field(repr=False)
    new_items: list[Item] = field(repr=False)

    @property
    def citations(self) -> list[Citation]:
        """The sources that the provider gave for this run's text, as after `web_search()`, each once.

        Those of an answer that was sent back are left out.
        """
        found: list[Citation] = []
        response_start = 0
        for item in self.new_items:
            if item.parent_call_id:
                continue
            if isinstance(item, OutputText) and item.citations:
                found += msgspec.json.decode(item.citations, type=list[Citation])
            elif isinstance(item, InputText) and item.sends_back:
                del found[response_start:]
            elif not isinstance(item, OutputItem):
                response_start = len(found)
        return list(dict.fromkeys(found))

    @property
    def input_tokens(self) -> int | None:
        """Short for `usage.input_tokens`."""
        return self.usage.input_tokens

    @property
    def output_tokens(self) -> int | None:
        """Short for `usage.output_tokens`."""
        return self.usage.output_tokens
