"""What an evaluation found, and the gate on it."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Literal

from agent_trace import Usage
from spanwise.evals.scorers import Score

Status = Literal["ok", "failed", "paused", "incomplete"]
_LISTED_CAUSES = 3
# Means of means, such as thirds, are not exact.
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Result:
    """One run. Each scorer's name is in `scores`, or else in `not_scored` with the cause.

    A run that `failed` has its root cause in `error`. One that is `paused` waits for a decision or a result.
    Only `score` meets one that is `incomplete`: it was cancelled, or is still running.
    """

    case_id: str
    trace_id: str
    status: Status
    error: str | None
    scores: dict[str, Score]
    not_scored: dict[str, str]


@dataclass(frozen=True, repr=False)
class Report:
    """What `evaluate` and `score` return. Print it for a summary.

    Attributes:
        scorers: The scores' names.
        results: One for each finished run, in the order of the cases.
        unfinished: How many runs are missing from `results`, because it was stopped.
        stopped: Why it was stopped, or None.
        usage: The tokens and cost of the runs in `results`.
        scorer_usage: Those of judges, and of any other agent that a scorer ran.
        paths: Where the traces and scores are, for `agent-trace` and `agent_trace.load`.
        where: The filter that chose the traces, if any.
        notes: Anything else that the summary tells.
    """

    scorers: list[str]
    results: list[Result]
    unfinished: int
    stopped: str | None
    usage: Usage
    scorer_usage: Usage
    paths: list[str]
    where: str | None = None
    notes: list[str] = field(default_factory=list)

    @cached_property
    def means(self) -> dict[str, float | None]:
        """Each score's mean, in which every case counts once. Runs that were not scored are left out; None if all."""
        return {name: self._mean(name) for name in self.scorers}

    @cached_property
    def not_scored(self) -> dict[str, int]:
        """For each score, how many finished runs lack it."""
        return {name: sum(name in result.not_scored for result in self.results) for name in self.scorers}

    def _mean(self, name: str) -> float | None:
        by_case: dict[str, list[float]] = {}
        for result in self.results:
            if name in result.scores:
                by_case.setdefault(result.case_id, []).append(result.scores[name].value)
        return fmean(map(fmean, by_case.values())) if by_case else None

    def assert_at_least(self, /, **minimums: float) -> None:
        """Gate a test on the means: `report.assert_at_least(names_a_price=0.9)`.

        Raises AssertionError if one is lower, if any run lacks one of these scores, or if runs are unfinished. Its
        message has the command that opens the runs at fault. A name that is no score's is a ValueError.
        """
        __tracebackhide__ = True
        if not minimums or minimums.keys() - self.scorers:
            given = ", ".join(minimums) or "none"
            raise ValueError(f"Give a minimum for any of: {', '.join(self.scorers)}. You gave: {given}.")
        problems = [f"{self.unfinished:,} runs are unfinished."] if self.unfinished else []
        for name, minimum in minimums.items():
            mean, missing = self.means[name], self.not_scored[name]
            faults = [f"is not scored in {missing:,} of {len(self.results):,} runs"] if missing else []
            # Written with `not`, so that a minimum of NaN fails.
            if mean is not None and not mean >= minimum - _ROUNDING:
                faults.insert(0, f"is {mean:.4g}, below {minimum:g}")
            if faults:
                command = self._command(f"-score:{name}>={minimum}")
                problems.append(f"{name} {', and '.join(faults)}. See:\n  {command}")
        if problems:
            raise AssertionError("\n".join([*problems, "", str(self)]))

    def _command(self, term: str | None = None) -> str:
        """The command that opens these runs, or those of them that pass one more filter term."""
        where = " ".join(filter(None, (self.where, term)))
        return shlex.join(["agent-trace", *self.paths, *(["--where", where] if where else [])])

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        statuses = Counter(result.status for result in self.results)
        counts = {"failed": statuses["failed"], "paused": statuses["paused"], "unfinished": self.unfinished}
        cases = len({result.case_id for result in self.results})
        size = f"{_counted(len(self.results), 'run')} of {_counted(cases, 'case')}"
        yield ", ".join([size, *(f"{count:,} {word}" for word, count in counts.items() if count)])
        width = max(map(len, self.scorers))
        for name, mean in self.means.items():
            missing = f"  {self.not_scored[name]:,} not scored" if self.not_scored[name] else ""
            shown = "    -" if mean is None else f"{mean:.3f}"
            yield f"  {name:{width}}  {shown}{missing}"
        for who, usage in (("Runs", self.usage), ("Scorers", self.scorer_usage)):
            if usage.tokens is not None:
                yield f"{who} used {_tokens_and_cost(usage)}"
        yield from _causes("Failed", (result.error or "" for result in self.results if result.status == "failed"))
        for name in self.scorers:
            causes = (result.not_scored[name] for result in self.results if name in result.not_scored)
            yield from _causes(f"Not scored by {name}", causes)
        if self.stopped:
            yield f"Stopped. {self.stopped}"
        yield from self.notes
        yield f"Open the runs with: {self._command()}"


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def _tokens_and_cost(usage: Usage) -> str:
    if usage.spent is None:
        return f"{usage.tokens:,} tokens"
    about = "" if usage.estimated_cost is None else "~"
    return f"{usage.tokens:,} tokens, {about}${usage.spent:.4f}"


def _causes(heading: str, causes: Iterable[str]) -> Iterator[str]:
    for cause, count in Counter(causes).most_common(_LISTED_CAUSES):
        line = " ".join(cause.split())[:200]
        # An error can quote a model, whose text must not drive the terminal.
        shown = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)
        yield f"{heading}, {_counted(count, 'run')}: {shown}"
