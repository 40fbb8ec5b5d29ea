"""A durable run as its conversation's log has it. Reading it takes no lock, deps or model key, and runs no hook."""

from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from spanwise.agent import Agent, Progress, RunResult, pending_calls
from spanwise.core.answers import stored_answer
from spanwise.errors import OutputError
from spanwise.items import Item, ToolUse
from spanwise.middleware import Conversation


@dataclass(frozen=True)
class Snapshot:
    # The whole conversation, which may have gone on since.
    items: list[Item]
    # None if the run has stored nothing.
    progress: Progress | None

    @classmethod
    async def read(cls, conversation: Conversation, conversation_id: str, run_id: str) -> "Snapshot":
        updates: Any = conversation.follow(conversation_id)
        async with aclosing(updates):
            first = await anext(updates)
        return cls(first.items, first.runs.get(run_id))

    @property
    def is_latest(self) -> bool:
        """Whether the conversation ends with this run."""
        last = next((item.item_id for item in reversed(self.items) if not item.parent_call_id), None)
        return self.progress is not None and self.progress.began_after is not None and self.progress.last_item == last

    @property
    def is_paused(self) -> bool:
        """Whether it has nothing to do but wait."""
        if self.is_latest and self.progress is not None and has_paused(self.progress):
            return True
        # After a refused decision the run waits too, but has no ending that says so.
        open_calls = self.open_calls()
        above_open_calls = {call.parent_call_id for call in open_calls}
        return bool(open_calls) and all(call.waits_for or call.tool_use_id in above_open_calls for call in open_calls)

    def open_calls(self) -> list[ToolUse]:
        calls = (item for item in self.items if isinstance(item, ToolUse)) if self.is_latest else ()
        return [call for call in calls if call.call_status != "done"]

    def pending(self) -> list[ToolUse]:
        return pending_calls(self.items) if self.is_latest else []

    def history(self) -> list[Item]:
        """The conversation up to this run's last item."""
        if self.is_latest or self.progress is None:
            return self.items
        return self.items[: self._count_through(self.progress.last_item)] or self.items

    def new_items(self) -> list[Item]:
        began_after = self.progress.began_after if self.progress else None
        return [] if began_after is None else self.history()[self._count_through(began_after) :]

    def _count_through(self, item_id: str | None) -> int:
        return next((count for count, item in enumerate(self.items, 1) if item.item_id == item_id), 0)

    def result(self, agent: Agent[Any]) -> RunResult[Any] | None:
        """What `agent.run` would return for this run_id. None if the run has not answered."""
        progress = self.progress
        if progress is None or progress.ending is None or has_paused(progress):
            return None
        try:
            answered_by = agent.reachable_specs()[0].member(progress.agent)
            output = stored_answer(answered_by, progress.ending).output
        except OutputError as problem:
            error = OutputError(f"Read this run with the same version of the agent as its worker had. {problem}")
            error.history, error.new_items = self.history(), self.new_items()
            error.usage, error.trace_id = progress.usage, progress.trace_id
            raise error from None
        return RunResult(
            output=output,
            output_text=progress.ending.text,
            finish_reason=progress.ending.reason,
            agent=progress.agent or agent.name,
            turns=progress.turn,
            usage=progress.usage,
            trace_id=progress.trace_id,
            pending=[],
            history=self.history(),
            new_items=self.new_items(),
        )


def has_paused(progress: Progress) -> bool:
    return progress.ending is not None and progress.ending.reason == "approval"


def has_answered(progress: Progress | None) -> bool:
    return progress is not None and progress.ending is not None and not has_paused(progress)
