"""Limits on what a run and its sub-agents spend together."""

import threading
from dataclasses import dataclass
from typing import NoReturn

from spanwise.core.state import Progress
from spanwise.errors import BudgetError
from spanwise.usage import NOTHING_USED, Usage


@dataclass(frozen=True)
class Budget:
    """Limits a run and its sub-agents together: `agent.run(..., budget=Budget(cost=0.50))`.

    It is checked before each model call. `cost` is in US dollars, and `model_calls` counts failed attempts too.
    """

    tokens: int | None = None
    cost: float | None = None
    model_calls: int | None = None

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            if limit is not None and not limit >= 0:
                raise ValueError(f"A budget's {name} must be at least 0.")


class Meter:
    """One run's spending, sub-agents included. They may run on other threads."""

    def __init__(self, budget: Budget | None, progress: Progress) -> None:
        self.budget = budget
        self.progress = progress
        self.stopped_because: str | None = None
        self._lock = threading.Lock()

    def add(self, usage: Usage) -> None:
        with self._lock:
            so_far = self.progress.usage
            self.progress.usage = usage if so_far is NOTHING_USED else so_far + usage

    def start_call(self) -> None:
        with self._lock:
            if self.budget is not None:
                self._require_room(self.budget)
            self.progress.model_calls += 1

    def _require_room(self, budget: Budget) -> None:
        if self.stopped_because:
            raise BudgetError(self.stopped_because)
        usage = self.progress.usage
        spent = {"tokens": usage.total_tokens, "cost": usage.cost, "model_calls": self.progress.model_calls}
        for name, limit in vars(budget).items():
            if limit is not None and (spent[name] or 0) >= limit:
                self.stop(
                    f"The budget is spent: {name} is {spent[name] or 0:,.10g} of {limit:,.10g}. "
                    "To go on, run error.history with a new budget."
                )

    def note_response(self, usage: Usage) -> None:
        """Note what a response did not report. It never raises, so that the response is stored before the run ends."""
        self.progress.tokens_missing |= not usage.complete
        self.progress.cost_missing |= usage.cost is None

    def require_countable(self) -> None:
        """End the run if a response did not report what the budget limits."""
        budget, progress = self.budget, self.progress
        if budget is None:
            return
        lacks_tokens = budget.tokens is not None and progress.tokens_missing
        lacks_cost = budget.cost is not None and progress.cost_missing
        if lacks_tokens or lacks_cost:
            self.stop("The server reported no usage, so the budget cannot be kept. Use Budget(model_calls=...).")

    def stop(self, reason: str) -> NoReturn:
        self.stopped_because = reason
        raise BudgetError(reason)
