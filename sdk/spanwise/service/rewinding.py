"""Regenerating an answer, and editing a message. Neither removes the record of a tool that has run."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from spanwise.agent import Context, RunResult
from spanwise.items import InputItem, Item, ResultItem, ToolUse
from spanwise.middleware import Conversation
from spanwise.service.asks import Posted
from spanwise.service.messages import is_named, message_at, message_id, message_starts, named, own_rows
from spanwise.service.problems import Refusal
from spanwise.threads import uninterrupted


def _refusal(detail: str) -> Refusal:
    return Refusal(409, "cannot_rewind", detail)


@dataclass(eq=False)
class Rewind:
    """Middleware for one request, ahead of `Conversation`. If the run fails, the turns that it replaced come back."""

    conversations: Conversation
    posted: Posted
    # The stored history, if the request has removed any of it.
    _replaced: list[Item] | None = None

    def place(self, rows: list[Item], message: Sequence[InputItem]) -> tuple[list[Item], bool]:
        """The history with this message in it, and whether it is new there. `rows` is the stored history."""
        history, is_new = _place_message(rows, message, self.posted)
        if {row.item_id for row in rows} - {row.item_id for row in history}:
            self._replaced = rows
        return history, is_new

    async def after_agent(self, ctx: Context, result: RunResult[Any]) -> None:
        if self._replaced is None or ctx.error is None or ctx.progress.ending:
            return
        # Once the run has made a call or settled one, its record must stay.
        if _statuses(ctx.history) <= _statuses(self._replaced):
            await uninterrupted(self.conversations.undo(ctx))


def _tool_calls(rows: Iterable[Item]) -> list[ToolUse]:
    """Without answers and handoffs, which change nothing outside the conversation."""
    return [call for call in rows if isinstance(call, ToolUse) and not (call.is_answer or call.handed_to)]


def _statuses(rows: Iterable[Item]) -> set[tuple[str, str | None]]:
    return {(call.tool_use_id, call.call_status) for call in _tool_calls(rows)}


def _place_message(rows: list[Item], message: Sequence[InputItem], posted: Posted) -> tuple[list[Item], bool]:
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
    calls = _tool_calls(own_rows(rows[start:]))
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
