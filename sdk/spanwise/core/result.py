"""What a run returns."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

from spanwise.core.state import RunFinishReason
from spanwise.items import Item, ToolUse
from spanwise.usage import Usage

Output = TypeVar("Output")


@dataclass(frozen=True)
class RunResult(Generic[Output]):
    """What `run` returns.

    Attributes:
        output: The text, the structured output, or a tool's `ModelOutput` value. None while calls wait.
        output_text: The same, as a string.
        finish_reason: "stop", "length" (cut at the token limit), "tool_output" or "approval" (calls wait).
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
    turns: int
    usage: Usage
    trace_id: str | None
    pending: list[ToolUse]
    history: list[Item] = field(repr=False)
    new_items: list[Item] = field(repr=False)

    @property
    def input_tokens(self) -> int | None:
        return self.usage.input_tokens

    @property
    def output_tokens(self) -> int | None:
        return self.usage.output_tokens
