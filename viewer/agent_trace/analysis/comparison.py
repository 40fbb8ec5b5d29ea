"""Two sets of scored runs, paired by case."""

from collections import Counter
from collections.abc import Callable, Container, Hashable, Sequence
from statistics import fmean

from msgspec import Struct

from agent_trace import text
from agent_trace.analysis.intervals import difference_interval
from agent_trace.analysis.runs import Run
from agent_trace.analysis.summaries import brief_tree
from agent_trace.dialects import cases, scores
from agent_trace.spans import Trace, ViewerError

CONFIDENCE = 0.95


class Sample:
    """One run, as far as a comparison needs it."""

    def __init__(self, trace: Trace) -> None:
        tree = brief_tree(trace)
        self.trace, self.case = trace, cases.case_of(trace)
        self.failed = tree.status in ("error", "unfinished")
        self.duration, self.usage = tree.end - tree.start, tree.usage
        # A figure that leaves calls out would pass for a saving.
        self.tokens = None if tree.lacks_tokens else tree.usage.tokens
        self.cost = None if tree.lacks_cost else tree.usage.spent
        self.scores = scores.latest(scores.evaluations(trace))

    def value(self, name: str, floor: float) -> float | None:
        """None if it was not scored. A run that failed has the `floor`, whatever was recorded for it."""
        if self.failed:
            return floor
        return self.scores[name].value if name in self.scores else None


class RunSet:
    """One side of a comparison. `names` are all its numeric scores, and `scorers` those that a scorer gave."""

    def __init__(self, path: str, traces: Sequence[Trace]) -> None:
        self.path, self.samples = path, [Sample(trace) for trace in traces]
        case_runs = [sample.case for sample in self.samples if sample.case]
        if len({(case.evaluation, case.version) for case in case_runs}) > 1:
            raise ViewerError(f"{path} holds the runs of several evaluations. Give each a path of its own.")
        self.is_evaluation = len(case_runs) == len(self.samples)
        self.unfinished_runs = max(case_runs[0].runs - len(case_runs), 0) if case_runs else 0
        recorded = [each for sample in self.samples for each in sample.scores.values()]
        # One with neither a number nor a label was meant to be a number: its scorer failed, or gave NaN.
        numeric = [each.name for each in recorded if each.value is not None or each.label is None]
        planned = [name for case in case_runs for name in case.scorers]
        self.names = list(dict.fromkeys([*planned, *numeric]))
        self.scorer_versions = {(each.name, each.scorer_version) for each in recorded if each.scorer_version}
        self.scorers = {*planned, *(name for name, _ in self.scorer_versions)}

    def count_unscored(self, name: str, expected_in: Container[Sample]) -> int:
        """The runs in which scoring went wrong, and those of `expected_in` that were never scored."""
        return sum(
            (name in each.scores or each in expected_in) and each.value(name, 0) is None for each in self.samples
        )

    def by_case(self, by_id: bool) -> dict[Hashable, list[Sample]]:
        grouped: dict[Hashable, list[Sample]] = {}
        for sample in self.samples:
            key = (sample.case.id, sample.case.digest) if by_id and sample.case else _asked(Run(sample.trace))
            grouped.setdefault(key or sample, []).append(sample)
        return grouped


def _asked(run: Run) -> Hashable:
    """The run's input and the user's earlier messages, since "yes" alone is no case. None if it was not recorded."""
    if (last := run.input) is None:
        return None
    said = [item.content for item in run.messages if item.type in ("input_text", "input_file")]
    # The input may be several of these, with a blank line after each but the last.
    start = next((index for index, each in enumerate(said) if f"{last}\n\n".startswith(f"{each}\n\n")), 0)
    return (*said[:start], last)


class Flip(Struct):
    """A case whose mean score changed, with the two runs that differ most in that direction."""

    case: str
    before: float
    after: float
    before_trace: Trace
    after_trace: Trace


class ScoreChange(Struct):
    """Over the `cases` that have the score in both sets. `flips` has the greatest fall first."""

    name: str
    cases: int
    before: float
    after: float
    interval: tuple[float, float] | None
    flips: list[Flip]

    @property
    def verdict(self) -> str:
        low, high = self.interval or (0, 0)
        return "worse" if high < 0 else "better" if low > 0 else "within noise"


class PerRun(Struct):
    """Means over the paired cases. What some run does not report is None."""

    failed: float
    duration: float
    tokens: float | None
    cost: float | None
    cost_is_estimate: bool


class Comparison:
    """`gaps` are the reasons why the second set cannot pass, and `notes` what else a reader should know."""

    def __init__(self, before: RunSet, after: RunSet) -> None:
        self.before, self.after = before, after
        by_id = before.is_evaluation and after.is_evaluation
        first, second = before.by_case(by_id), after.by_case(by_id)
        self.pairs = [(first[key], second[key]) for key in first if key in second]
        if not self.pairs:
            same = "id, input and expected value" if by_id else "recorded input"
            raise ViewerError(f"{before.path} and {after.path} share no case: no two runs have the same {same}")
        shared = [name for name in before.names if name in after.names]
        if not shared:
            has = (f"{each.path} has {', '.join(each.names) or 'none'}" for each in (before, after))
            raise ViewerError(f"the sets share no score: {'; '.join(has)}. `spanwise score` adds some.")
        # The scores share the chance of a false alarm, so that adding one does not raise it.
        confidence = 1 - (1 - CONFIDENCE) / len(shared)
        changes = {name: self._change(name, confidence) for name in shared}
        self.changes = [change for change in changes.values() if change]
        self.worse = [change.name for change in self.changes if change.verdict == "worse"]
        self.gaps = [f"no case has {name} in both sets" for name in shared if not changes[name]]
        self.notes: list[str] = []
        self._check_runs(shared)
        self._check_scores(shared)
        self._check_cases(len(first), len(second), by_id)
        self.per_run = [_per_run(side) for side in zip(*self.pairs, strict=True)]

    def _change(self, name: str, confidence: float) -> ScoreChange | None:
        # What a failed run counts as: 0, or the lowest score if some are negative.
        floor = min(0, *(sample.value(name, 0) or 0 for sample in (*self.before.samples, *self.after.samples)))
        values, flips = [], []
        for runs in self.pairs:
            old, new = (_values(samples, name, floor) for samples in runs)
            if not (old and new):
                continue
            values.append((list(old.values()), list(new.values())))
            # Rounded, since equal means of different values can differ in their last bits.
            if change := round(fmean(new.values()) - fmean(old.values()), 12):
                flips.append(_flip(old, new, fell=change < 0))
        if not values:
            return None
        before, after = (fmean(map(fmean, side)) for side in zip(*values, strict=True))
        flips.sort(key=lambda flip: flip.after - flip.before)
        return ScoreChange(name, len(values), before, after, difference_interval(values, confidence), flips)

    def _check_runs(self, shared: list[str]) -> None:
        paired = {sample for old, new in self.pairs for sample in (*old, *new)}
        scorers = self.before.scorers | self.after.scorers
        for mark, runs in (("A", self.before), ("B", self.after)):
            if runs.unfinished_runs:
                self.gaps.append(f"{mark} was stopped with {text.plural(runs.unfinished_runs, 'run')} to go")
            for name in shared:
                # A scorer should have scored every run that is compared, but users rate only some.
                if unscored := runs.count_unscored(name, expected_in=paired if name in scorers else ()):
                    self.gaps.append(f"{name} is not scored in {text.plural(unscored, 'run')} of {mark}")

    def _check_scores(self, shared: list[str]) -> None:
        """A version must not pass because a scorer was dropped, renamed or made more lenient."""
        for name in self.before.names:
            if name not in shared and name in self.before.scorers:
                self.gaps.append(f"only A has {name}. Add it to B with `spanwise score`.")
            elif name not in shared:
                self.notes.append(f"only A has {name}")
        self.notes += [f"only B has {name}" for name in self.after.names if name not in shared]
        versions = Counter(name for name, _ in self.before.scorer_versions | self.after.scorer_versions)
        for name in shared:
            if versions[name] > 1:
                self.gaps.append(f"the scorer {name} changed between runs. Score both sets with `spanwise score`.")

    def _check_cases(self, cases_before: int, cases_after: int, are_evaluations: bool) -> None:
        """Nor must it pass because cases were dropped. Other traces than an evaluation's differ as a rule."""
        if lost := cases_before - len(self.pairs):
            remarks = self.gaps if are_evaluations else self.notes
            remarks.append(f"B lacks {text.plural(lost, 'case')} of A, or has changed {'it' if lost == 1 else 'them'}")
        if new := cases_after - len(self.pairs):
            self.notes.append(f"left out {text.plural(new, 'case')} that only B has")


def _values(samples: list[Sample], name: str, floor: float) -> dict[Sample, float]:
    return {sample: value for sample in samples if (value := sample.value(name, floor)) is not None}


def _flip(old: dict[Sample, float], new: dict[Sample, float], *, fell: bool) -> Flip:
    before = (max if fell else min)(old, key=old.__getitem__)
    after = (min if fell else max)(new, key=new.__getitem__)
    label = before.case.id if before.case else text.one_line(Run(before.trace).input or "")
    return Flip(label, fmean(old.values()), fmean(new.values()), before.trace, after.trace)


def _per_run(groups: Sequence[list[Sample]]) -> PerRun:
    def mean(figure: Callable[[Sample], float | None]) -> float | None:
        # A run that failed with no figure did so before any model answered, and counts as 0.
        unknown = [sample for runs in groups for sample in runs if figure(sample) is None]
        cost_nothing = all(sample.failed and not sample.usage.tokens for sample in unknown)
        if len(unknown) == sum(map(len, groups)) or not cost_nothing:
            return None
        return fmean(fmean(figure(sample) or 0 for sample in runs) for runs in groups)

    return PerRun(
        failed=mean(lambda sample: sample.failed) or 0,
        duration=mean(lambda sample: sample.duration) or 0,
        tokens=mean(lambda sample: sample.tokens),
        cost=mean(lambda sample: sample.cost),
        cost_is_estimate=any(sample.usage.estimated_cost is not None for runs in groups for sample in runs),
    )
