"""One budget for every run of an evaluation, its scorers' included."""

from contextlib import AbstractContextManager, nullcontext

from msgspec.structs import replace

from spanwise.agent import Budget, Context, Progress
from spanwise.agent.override import Place, overriding
from spanwise.core.budget import Meter
from spanwise.core.spec import Spec
from spanwise.errors import BudgetError


class SharedBudget:
    """Middleware that puts each run under one more meter, as if they were all sub-agents of one run."""

    critical = True

    def __init__(self, budget: Budget | None) -> None:
        if not isinstance(budget, Budget | None):
            raise TypeError("budget must be a Budget, such as Budget(cost=5).")
        self._meter = Meter(budget, Progress())

    @property
    def stopped_because(self) -> str | None:
        """None until the budget is spent. It leaves out the meter's advice on going on, which is for a single run."""
        reason = self._meter.stopped_because
        return reason and reason.partition(" To go on")[0]

    def has_stopped(self, error: Exception) -> bool:
        """Whether the error came from this budget, and not from one that a run was given for itself."""
        return isinstance(error, BudgetError) and self.stopped_because is not None

    def applied(self) -> AbstractContextManager[None]:
        """Every agent that runs inside this `with` block spends from the budget."""
        return nullcontext() if self._meter.budget is None else overriding(self._add_hook)

    def _add_hook(self, spec: Spec, place: Place) -> Spec:
        return replace(spec, hooks={**spec.hooks, "before_agent": [self, *spec.hooks["before_agent"]]})

    def before_agent(self, ctx: Context) -> None:
        meters = ctx._run.nest.meters
        if self._meter not in meters:
            meters.append(self._meter)
