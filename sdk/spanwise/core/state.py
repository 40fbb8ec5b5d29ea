"""A run's counters. With the history they are all that a run is, so another process can go on from them."""

from dataclasses import dataclass
from typing import Literal

from spanwise.usage import NOTHING_USED, Usage

# Only an after_agent hook sees "error" and "cancelled": the caller gets the exception.
RunFinishReason = Literal["stop", "length", "tool_output", "approval", "error", "cancelled"]


@dataclass(frozen=True, slots=True)
class Ending:
    reason: RunFinishReason
    text: str = ""
    # The JSON that the output is read from. None when the output is the text itself.
    output_json: str | None = None


@dataclass(slots=True)
class Progress:
    """How far a run has come. It is plain data, for a store to keep: see `Middleware.on_commit`."""

    # The name of the agent on duty.
    agent: str | None = None
    turn: int = 0
    # What comes next: a new turn, this turn's model call, or acting on its response.
    step: Literal["turn", "model", "response"] = "turn"
    # Why the next model call is made, for its span.
    reason: str = "first_try"
    # Of the latest response: how it ended, whether it made calls, and how many items it has.
    response_finish: str = "stop"
    made_calls: bool = False
    response_items: int = 0
    usage: Usage = NOTHING_USED
    model_calls: int = 0
    # Whether a response came with no token counts, or with no cost, so that a budget of that kind cannot be kept.
    tokens_missing: bool = False
    cost_missing: bool = False
    invalid_answers: int = 0
    # Once the model has answered a structured request in text, it is asked again without the tools.
    tools_withdrawn: bool = False
    # The item_ids of this run's input, until a model has answered it.
    unanswered: tuple[str, ...] = ()
    # The item_id with which the history ended when the run began. None until it has.
    began_after: str | None = None
    # The item_id with which it ended at the latest commit.
    last_item: str | None = None
    # The item_ids of the calls that another run left in progress. No attempt at this run may take them for its own.
    inherited: tuple[str, ...] = ()
    # How many runs of this conversation in a row a model has refused.
    refusals: int = 0
    # The agent span of the latest attempt at this run.
    trace_id: str | None = None
    span_id: str | None = None
    ending: Ending | None = None
