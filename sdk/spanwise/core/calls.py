"""A call's status: which changes there are, and what a run does with a call that it finds open. All of it is pure."""

from typing import Literal

from msgspec import Struct

from spanwise.core.decisions import Approve, Decision
from spanwise.items import CallStatus, ToolResultText, ToolUse, with_fields

Move = Literal["propose", "wait", "start", "close"]

_MOVES: dict[tuple[CallStatus | None, Move], CallStatus] = {
    # A call has no status if version 0.1 stored it, or if a caller built it.
    (None, "wait"): "waiting",
    (None, "start"): "running",
    (None, "close"): "done",
    ("proposed", "wait"): "waiting",
    ("proposed", "start"): "running",
    ("proposed", "close"): "done",
    ("waiting", "start"): "running",
    ("waiting", "close"): "done",
    ("running", "start"): "running",
    ("running", "close"): "done",
    # Taken back: the run ended after "running" was recorded, but before the tool began.
    ("running", "propose"): "proposed",
    ("running", "wait"): "waiting",
}
# The fields of a ToolUse that only a move changes.
RECORDED_FIELDS = (
    "call_status",
    "waits_for",
    "paused_trace_id",
    "decided_by",
    "edited_arguments",
    "handed_to",
    "run_output",
)
_PROPOSED: dict[str, str | None] = dict.fromkeys(RECORDED_FIELDS) | {"call_status": "proposed"}

NOT_RUN = "The call was interrupted before it began. It did not run."
OUTCOME_UNKNOWN = "The call was interrupted before it gave a result. Its outcome is unknown."
WITHHELD = "The call ran, but was interrupted before its result was checked, so the result is withheld."
_NOT_APPROVED = "This call did not run: the conversation went on without approving it."
_NOT_SUPPLIED = "The conversation went on without a result for this call."
_PARTLY_RUN = "This agent stopped part-way. A call that waited for approval did not run, but its earlier ones did."


def moved(call: ToolUse, move: Move, **recorded: str | None) -> ToolUse:
    """The call after this move. A move that the table lacks is a KeyError, and a fault in the loop."""
    status = _MOVES[call.call_status, move]
    paused_trace_id = None if status == "done" else call.paused_trace_id
    return with_fields(call, {"call_status": status, "waits_for": None, "paused_trace_id": paused_trace_id, **recorded})


def proposed(call: ToolUse) -> ToolUse:
    """A call as it joins the history. Its recorded fields are cleared, so that a model or hook cannot forge them."""
    return with_fields(call, _PROPOSED)


class Situation(Struct, frozen=True):
    """What is known about an open call, besides its status."""

    decision: Decision | None = None
    # Whether this is the run that proposed the call, or that run again under its run_id.
    same_run: bool = True
    # Whether its tool may be invoked again: an idempotent one, or a sub-agent, which goes on from its rows.
    repeatable: bool = False
    # Whether calls wait in the sub-agent under it, and whether any of them has a decision.
    waiting_below: bool = False
    decided_below: bool = False
    # Whether that sub-agent has nothing to do but wait.
    idle_below: bool = False


JUST_PROPOSED = Situation()
Step = Literal["ask the rule", "run", "keep waiting", "close as decided", "close as interrupted"]


def next_step(status: CallStatus, known: Situation) -> Step:
    """What to do with an open call. A decision for one that does not wait has been refused before this."""
    if status == "waiting":
        if known.decision is None:
            return "keep waiting"
        return "run" if isinstance(known.decision, Approve) else "close as decided"
    if status == "proposed":
        return "ask the rule" if known.same_run else "close as interrupted"
    if known.decided_below or (known.same_run and known.repeatable and not known.idle_below):
        return "run"
    return "keep waiting" if known.waiting_below else "close as interrupted"


def closing_note(call: ToolUse, *, waiting_below: bool = False) -> str:
    """What the model is told of a call that is closed without its own result."""
    if waiting_below:
        return _PARTLY_RUN
    if call.call_status == "waiting":
        return _NOT_SUPPLIED if call.waits_for == "result" else _NOT_APPROVED
    return NOT_RUN if call.call_status == "proposed" else OUTCOME_UNKNOWN


def error_result(call: ToolUse, text: str | None = None, work: str = "") -> ToolResultText:
    """By default, with the closing note. `work` lists a sub-agent's calls, which `crashed` keeps from end users."""
    text = closing_note(call) if text is None else text
    return ToolResultText(call.tool_use_id, text + work, is_error=True, crashed=True if work else None)
