"""A conversation as the store has it, which is all that another replica knows of its runs."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import aclosing
from itertools import takewhile
from typing import Any, Self, cast

from spanwise.agent import Progress, pending_calls
from spanwise.items import Item, OutputReasoning, OutputText, ResultItem, ToolUse
from spanwise.middleware import Conversation
from spanwise.service.display import Display
from spanwise.service.messages import last_turn_start, message_id, message_starts, own_rows, position_after
from spanwise.service.narrator import Endings, Narrator
from spanwise.service.signals import POLL_SECONDS
from spanwise.service.updates import Asked, Called, Opened, Returned, Update


def following(conversations: Conversation, conversation_id: str) -> aclosing[Any]:
    """`Conversation.follow`, closed when the `async with` block ends."""
    return aclosing(cast(Any, conversations.follow(conversation_id, POLL_SECONDS)))


class Stored:
    def __init__(self, rows: list[Item], runs: Mapping[str, Progress]) -> None:
        # `rows` has sub-agents' rows too, and `items` does not.
        self.rows, self.items = rows, own_rows(rows)
        # By run id, in the order in which they last wrote.
        self.runs = runs

    @classmethod
    async def read(cls, conversations: Conversation, conversation_id: str) -> Self:
        async with following(conversations, conversation_id) as changes:
            everything = await anext(changes)
        return cls(everything.items, everything.runs)

    def endings(self) -> Endings:
        answers: dict[str, str] = {}
        unsettled: set[str] = set()
        for run in self.runs.values():
            if run.last_item is None or run.began_after is None:
                continue
            if run.ending and run.ending.reason != "approval":
                answers[run.last_item] = run.ending.text
            elif run.last_item != run.began_after:
                unsettled.add(run.last_item)
        return Endings(answers, unsettled)

    def turn_of(self, item_id: str) -> list[Item] | None:
        """The history up to the end of the turn that has this item. None if the item is gone."""
        after = position_after(self.items, item_id)
        if after is None:
            return None
        next_turn = next((start for start in message_starts(self.items) if start >= after), len(self.items))
        return self.items[:next_turn]

    def run_id_at(self, items: Sequence[Item]) -> str | None:
        """The latest durable run whose last item is the last of these."""
        for run_id, run in reversed(list(self.runs.items())):
            if items and run.began_after is not None and run.last_item == items[-1].item_id:
                return run_id
        return None

    def progress_at(self, items: Sequence[Item]) -> Progress | None:
        """That run's progress."""
        run_id = self.run_id_at(items)
        return None if run_id is None else self.runs[run_id]

    def has_unchecked_answer(self) -> bool:
        """Whether the history ends with an answer that its run has not accepted."""
        run = self.progress_at(self.items)
        return run is not None and run.ending is None and is_answered(self.items)

    def as_updates(self, display: Display, *, running: bool) -> list[Update]:
        """The whole conversation, as its user may see it."""
        updates = Narrator(display).catch_up(self.items, self.endings())
        if running:
            return updates
        # A run that was stopped leaves its calls open, and they would seem to run for ever.
        calls = {row.tool_use_id: row for row in self.rows if isinstance(row, ToolUse)}
        settled = {update.call.id for update in updates if isinstance(update, Returned)}
        for waiting in pending_calls(self.rows):
            # A call that waits was not interrupted, and nor were the sub-agents above it.
            call_id: str | None = waiting.tool_use_id
            while call_id:
                settled.add(call_id)
                call_id = calls[call_id].parent_call_id
        unsettled = calls.keys() - settled
        stopped = (call for call in updates if isinstance(call, Called) and call.id in unsettled)
        return updates + [Returned(call, ok=False, text="The call was interrupted.") for call in stopped]


def open_turn(
    display: Display, before: Sequence[Item], endings: Endings, decided: Collection[str] = ()
) -> tuple[Narrator, Opened]:
    """A narrator for the last turn of `before`, and that turn so far, less the results of the `decided` calls."""
    known = [item for item in before if not (isinstance(item, ResultItem) and item.tool_use_id in decided)]
    start = last_turn_start(known)
    narrator = Narrator(display, known[:start])
    earlier = [update for update in narrator.catch_up(known, endings) if not isinstance(update, Asked)]
    return narrator, Opened(message_id(known[start]) if known else "", earlier)


def is_answered(items: Sequence[Item]) -> bool:
    """Whether the history is empty, or ends with a run's output."""
    if not items or isinstance(items[-1], OutputText | OutputReasoning):
        return True
    last_turn = takewhile(lambda item: isinstance(item, ResultItem | ToolUse), reversed(items))
    return any(isinstance(call, ToolUse) and call.run_output is not None for call in last_turn)
