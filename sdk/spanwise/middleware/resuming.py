"""Fits a run's input and run_id to a stored conversation: what is new, and which stored run it goes on with."""

import hashlib
from collections.abc import Sequence

import msgspec

from spanwise.agent import Progress
from spanwise.errors import RunIdError
from spanwise.items import InputItem, Item, ResultItem, ToolUse, trailing_inputs
from spanwise.middleware.conversation_log import Log


def new_part(stored: Sequence[Item], given: Sequence[Item]) -> Sequence[Item]:
    """What an input adds. One that repeats the stored history, as an error's does, adds only what follows that."""
    stored_own, given_own = ([item for item in items if not item.parent_call_id] for items in (stored, given))
    stored_ids = {item.item_id for item in stored_own}
    # A known user's message does not make it a repeat, since a program may send one message object twice.
    if any(item.item_id in stored_ids and not isinstance(item, InputItem) for item in given_own):
        last_known = max(position for position, item in enumerate(given_own) if item.item_id in stored_ids)
        rest = given_own[last_known + 1 :]
    elif stored_own and given_own[: len(stored_own)] == stored_own:
        rest = given_own[len(stored_own) :]
    else:
        return given
    # An error's history has made-up results for the calls that were in progress. Drop them, so the calls can go on.
    stored_calls = (item for item in stored_own if isinstance(item, ToolUse))
    in_progress = {call.tool_use_id for call in stored_calls if call.call_status in ("proposed", "running")}
    rest = [item for item in rest if not (isinstance(item, ResultItem) and item.tool_use_id in in_progress)]
    # Add the rows of any paused sub-agent that the store does not have.
    stored_agents = {item.parent_call_id for item in stored}
    return rest + [row for row in given if row.parent_call_id not in stored_agents]


def input_digest(given: Sequence[Item]) -> str:
    return hashlib.sha256(msgspec.json.encode([item.content for item in trailing_inputs(given)])).hexdigest()


def current_run(log: Log) -> str | None:
    """The durable run that the conversation ends with, if that has yet to give its answer."""
    for run_id, run in reversed(log.runs.items()):
        progress = run.progress()[None]
        if progress.began_after is not None:
            is_open = progress.ending is None or progress.ending.reason == "approval"
            return run_id if is_open and progress.last_item == log.last_item() else None
    return None


def earlier_attempt(log: Log, run_id: str, message: Sequence[Item]) -> dict[str | None, Progress] | None:
    """The stored progress of this run, if it has any. `message` is the new message that it has been given."""
    run = log.runs.get(run_id)
    if run is None:
        return None
    if message and input_digest(message) != run.input:
        raise RunIdError(f"The run {run_id!r} was started with another input. Use a new run_id.")
    progress = run.progress()
    own = progress[None]
    has_answered = own.ending is not None and own.ending.reason != "approval"
    if own.began_after is not None and not has_answered and own.last_item != log.last_item():
        raise RunIdError(f"The run {run_id!r} did not finish, and the conversation has gone on without it.")
    return progress
