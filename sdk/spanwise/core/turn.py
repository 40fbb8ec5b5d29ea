"""What the calls of one turn share: their slots, their one handoff, and the moment when all have ended."""

import asyncio

from spanwise.core.invocation import CallFailure
from spanwise.core.run import Run


class Turn:
    def __init__(self, run: Run, same_run: bool) -> None:
        self.same_run = same_run
        self.inherited = frozenset(run.record.progress[None].inherited)
        config = run.spec.config
        limit = 1 if config.parallel_tool_calls is False else config.max_parallel_tools
        self.slots = None if limit is None else asyncio.Semaphore(limit)
        self.handed_to = run.history.last_handoff()
        # Set by the calls themselves, which wakes the run one pass of the event loop sooner than `asyncio.wait`.
        self.is_over: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._unsettled = len(run.history.open_calls)

    def call_ended(self, *, raised: bool) -> None:
        """The turn is over when its last call has ended, or its first has raised."""
        self._unsettled -= 1
        if (raised or not self._unsettled) and not self.is_over.done():
            self.is_over.set_result(None)

    def hand_off(self, agent: str) -> str | CallFailure:
        """The first handoff of a turn stands."""
        self.handed_to = self.handed_to or agent
        if self.handed_to != agent:
            return CallFailure("refused", f"The conversation has been transferred to {self.handed_to} already.")
        return f"Transferred to {agent}."
