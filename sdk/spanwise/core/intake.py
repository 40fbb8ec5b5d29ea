"""How a run takes in its input: which rows are its own message, and which were there before it."""

from collections.abc import Collection
from functools import partial

from spanwise.core.run import Run
from spanwise.errors import ApprovalError
from spanwise.items import Item, ToolUse, trailing_inputs


class Intake:
    def __init__(self, run: Run) -> None:
        self._run = run
        # Nothing is stored or announced for a run that fails before it has begun.
        self.has_begun = False
        # The item_ids that were there before this run did anything. None until its input is known.
        self._earlier_ids: set[str] | None = None
        # The item_ids of the new message that the caller gave, if any.
        self._message_ids: Collection[str] = ()

    def check_rows(self) -> None:
        """Check the input, now that hooks have added any stored history to it, and start the record."""
        run, record = self._run, self._run.record
        if record.run_id is not None and record.stored is None:
            raise ValueError("run_id needs somewhere to keep the run: a conversation_id, and Conversation middleware.")
        if not run.history or (len(run.history) == 1 and not run.history[0].content.strip()):
            raise ValueError("The input is empty. Give a message, or a history to go on from.")
        record.begin([partial(run.hooks.call_one, store, "on_commit") for store in run.hooks.table["on_commit"]])
        decided = run.options.approvals
        if decided and (stray := decided.keys() - {call.tool_use_id for call in record.waiting(None)}):
            raise ApprovalError(f"No call with the id {min(stray)!r} waits for a decision. It may be decided already.")

    def begin(self) -> None:
        """Mark where the run begins in the history, unless an earlier attempt has."""
        run, history, progress = self._run, self._run.history, self._run.progress
        # Reserve the call ids that are in use. The outermost run reserves its sub-agents' too, or one of them could
        # take an id of another that has not been resumed yet.
        for recorded in [history] if run.key else run.record.histories.values():
            for call in recorded:
                if isinstance(call, ToolUse):
                    run.nest.taken_ids.setdefault(call.tool_use_id, 1)
        if progress.began_after is None:
            self._begin_anew()
        else:
            # An earlier attempt began this run.
            run.span.link_to(progress.trace_id, progress.span_id)
            run.span.record_input(history.visible(), [])
        progress.ending, progress.trace_id, progress.span_id = None, run.span.trace_id, run.span.span_id
        run.subscribe()
        self.has_begun = True

    def _begin_anew(self) -> None:
        run, history, progress = self._run, self._run.history, self._run.progress
        visible = history.visible()
        last_message = trailing_inputs(visible)
        new_count = len(last_message)
        if run.record.stored and run.key is None:
            # Part of it may not be new: a run that was stopped leaves its message in the store.
            stored_ids = {item.item_id for item in run.record.stored}
            new_count = sum(item.item_id not in stored_ids for item in last_message)
        earlier_count = len(visible) - new_count
        new_message = run.span.record_input(visible[:earlier_count], visible[earlier_count:])
        if new_message:
            # These copies have the ids of their spans.
            history.renew_last(new_message)
        run.hooks.note_items(new_message)
        self._message_ids = tuple(item.item_id for item in new_message)
        # With no new message and no call to settle, the run answers the message that a stopped run left.
        to_answer = new_message if new_message or history.open_calls else last_message
        progress.unanswered = tuple(item.item_id for item in to_answer)
        progress.began_after = history[-1].item_id
        if history.open_calls and run.key is None:
            progress.inherited = run.record.left_in_progress()
        self._earlier_ids = {item.item_id for item in history}

    def take_back_message(self) -> None:
        """Remove a new message that no model has answered. The caller will send it again, or another one."""
        history, progress = self._run.history, self._run.progress
        if progress.unanswered and self._message_ids:
            message_ids = set(self._message_ids)
            history.rewrite([item for item in history if item.item_id not in message_ids], "loop")
            progress.unanswered, progress.began_after = (), None

    def new_items(self, rows: list[Item]) -> list[Item]:
        """Those of the rows that the run added after its input."""
        earlier_ids = self._earlier_ids
        if earlier_ids is None:
            began_after = self._run.progress.began_after
            if began_after is None:
                return []  # The run never began.
            # An earlier attempt began it.
            earlier_ids = {row.item_id for row in through(rows, began_after)}
        return [row for row in rows if row.item_id not in earlier_ids]


def through(rows: list[Item], item_id: str | None) -> list[Item]:
    """The rows up to and including this item. None of them, if a hook has removed it."""
    end = next((position + 1 for position, row in enumerate(rows) if row.item_id == item_id), 0)
    return rows[:end]
