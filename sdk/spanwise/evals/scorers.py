"""Scorers: plain functions of a run, checked once and then called in one way."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from agent_trace import Run
from spanwise.evals.cases import Case
from spanwise.evals.versions import digest
from spanwise.threads import resolved, run_in_thread
from spanwise.tracing.scores import check_name, to_number

Scorers = Iterable[Callable[..., Any]]


@dataclass(frozen=True)
class Score:
    """What a scorer returns when it has a reason to give: `Score(False, "It names no price.")`.

    `value` is a flag or a number from 0 up. Higher is better, and a run that failed gets 0.
    """

    value: float
    explanation: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "value", to_number(self.value))
        if self.value < 0:
            raise ValueError(f"A score must be at least 0, which is what a failed run gets, and not {self.value:g}.")
        if not isinstance(self.explanation, str | None):
            raise TypeError(f"An explanation must be a string, not {type(self.explanation).__name__}.")


class Scorer:
    """A user's function, with its score's name and a digest of its code."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function) or isinstance(function, type):
            raise TypeError(f"A scorer must be a function of the run, and not {function!r:.80}.")
        # A partial that was given no name of its own takes its function's.
        named = function.func if isinstance(function, partial) and not hasattr(function, "__name__") else function
        self.name: str = getattr(named, "__name__", type(named).__name__)
        if self.name == "<lambda>":
            raise TypeError("A score gets its function's name, and a lambda has none. Define it with def.")
        check_name(self.name)
        self.version = digest(function)
        self._function = function
        self._case_parameter = _case_parameter(function, self.name)

    async def __call__(self, run: Run, case: Case) -> Score:
        keywords = {self._case_parameter: case} if self._case_parameter else {}
        call = partial(self._function, run, **keywords)
        if inspect.iscoroutinefunction(self._function):
            returned = await call()
        else:
            # In a thread, since blocking the loop would lengthen the runs beside it. It may still return an awaitable.
            returned = await resolved(await run_in_thread(call))
        return returned if isinstance(returned, Score) else Score(returned)


def _case_parameter(function: Callable[..., Any], name: str) -> str | None:
    """The parameter that takes the case: the one called `case`, or else a second one that has no default."""
    signature = inspect.signature(function)
    others = list(signature.parameters.values())[1:]
    required = [one.name for one in others if one.default is one.empty and one.kind is one.POSITIONAL_OR_KEYWORD]
    chosen = "case" if any(one.name == "case" for one in others) else next(iter(required), None)
    try:
        signature.bind(None, **({chosen: None} if chosen else {}))
    except TypeError:
        raise TypeError(f"The scorer {name} must take (run) or (run, case).") from None
    return chosen


def read_scorers(functions: Scorers) -> list[Scorer]:
    if callable(functions) or isinstance(functions, str):
        raise TypeError("scorers must be a list of functions.")
    scorers = [Scorer(function) for function in functions]
    if not scorers:
        raise ValueError("Give at least one scorer.")
    # The viewer's filter ignores letter case.
    names = [scorer.name.lower() for scorer in scorers]
    if len(set(names)) < len(names):
        raise ValueError(f"Two scorers are both named {max(names, key=names.count)}. Set the __name__ of one.")
    return scorers
