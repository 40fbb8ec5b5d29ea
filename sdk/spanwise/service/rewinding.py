"""Regenerating an answer, and editing a message. Neither removes the record of a tool that has run."""

from collections.abc import Collection, Sequence

from spanwise.items import InputItem, Item, ResultItem, ToolUse
from spanwise.service.messages import message_at, message_id, message_starts, named, own_rows
from spanwise.service.problems import Refusal


def place_message(
    rows: list[Item], message: Sequence[InputItem], name: str, replaces_among: Collection[str] | None
) -> tuple[list[Item], bool]:
    """The history with this message in it, and whether it is new there. `rows` is the stored history."""
    starts = message_starts(rows)
    start = next((at for at in starts if message_id(rows[at]) == name), None)
    if start is None:
        # A message that failed was never stored, and may be sent again as if it were.
        if replaces_among is not None and starts and message_id(rows[starts[-1]]) not in replaces_among:
            raise Refusal(409, "cannot_rewind", "The conversation has no such message. Load it again.")
        return [*rows, *named(message, name)], True
    later = own_rows(rows[start:])
    calls = [call for call in later if isinstance(call, ToolUse) and not (call.is_answer or call.handed_to)]
    if not calls:
        earlier = [row for at, row in enumerate(rows) if at < start or row.parent_call_id]
        return [*earlier, *named(message, name)], True
    is_same_last_message = start == starts[-1] and message_at(rows, start) == list(message)
    if not is_same_last_message or any(call.run_output is not None for call in calls):
        raise Refusal(409, "cannot_rewind", "Tools have been called since that message. Send a new one instead.")
    if any(call.call_status != "done" for call in calls):
        return rows, False
    # Only what the model made of the results is asked for again.
    end = max(at for at, row in enumerate(rows) if row is calls[-1])
    while end < len(rows) and not isinstance(rows[end], ResultItem):
        end += 1
    while end < len(rows) and isinstance(rows[end], ResultItem):
        end += 1
    return rows[:end], False
