"""Regenerating an answer, and editing a message. Neither removes the record of a tool that has run."""

from collections.abc import Sequence

from spanwise.items import InputItem, Item, ResultItem, ToolUse
from spanwise.service.asks import Posted
from spanwise.service.messages import is_named, message_at, message_id, message_starts, named, own_rows
from spanwise.service.problems import Refusal


def _refusal(detail: str) -> Refusal:
    return Refusal(409, "cannot_rewind", detail)


def place_message(rows: list[Item], message: Sequence[InputItem], posted: Posted) -> tuple[list[Item], bool]:
    """The history with this message in it, and whether it is new there. `rows` is the stored history."""
    starts = message_starts(rows)
    start = next((at for at in starts if message_id(rows[at]) == posted.last_id), None)
    if start is None:
        _require_latest([rows[at] for at in starts], posted)
        return [*rows, *named(message, posted.last_id)], True
    stored_message = message_at(rows, start)
    is_same_message = stored_message == list(message)
    is_same_last_message = is_same_message and start == starts[-1]
    if not (is_same_last_message or posted.replaces):
        # It may be a late copy of an old request, or an id that was used twice.
        raise _refusal("The conversation has a message with this id already. Send a new message, with a new id.")
    later = own_rows(rows[start:])
    calls = [call for call in later if isinstance(call, ToolUse) and not (call.is_answer or call.handed_to)]
    if not calls:
        earlier = [row for at, row in enumerate(rows) if at < start or row.parent_call_id]
        # An unchanged message keeps its stored items. New items would be taken back if the run failed.
        return [*earlier, *(stored_message if is_same_message else named(message, posted.last_id))], True
    if not is_same_last_message or any(call.run_output is not None for call in calls):
        raise _refusal("Tools have been called since that message. Send a new one instead.")
    if any(call.call_status != "done" for call in calls):
        return rows, False
    # Keep everything up to the last call's results, and ask the model again from there.
    end = max(at for at, row in enumerate(rows) if row is calls[-1])
    while end < len(rows) and not isinstance(rows[end], ResultItem):
        end += 1
    while end < len(rows) and isinstance(rows[end], ResultItem):
        end += 1
    return rows[:end], False


def _require_latest(questions: Sequence[Item], posted: Posted) -> None:
    """Refuse a new message from a client that has cut the latest turn off its history, as it does for an edit.

    A client may also post its last message alone, or try again with one that failed and so was never stored.
    """
    if not questions or message_id(questions[-1]) in posted.ids:
        return
    has_earlier_ones = any(message_id(question) in posted.ids for question in questions)
    if posted.replaces or (has_earlier_ones and is_named(questions[-1])):
        raise _refusal("The conversation has later messages than the request does. Load it again.")
