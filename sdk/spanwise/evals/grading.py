"""What `evaluate` and `score` share: working through runs a few at a time, and scoring each."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any

import agent_trace
from agent_trace import Run, Usage
from spanwise.agent import Budget
from spanwise.core.config import require_count
from spanwise.errors import BudgetError, ModelError
from spanwise.evals.cases import Case
from spanwise.evals.progress import progress_bar
from spanwise.evals.report import Report, Result, Status
from spanwise.evals.scorers import Score, Scorer, Scorers, read_scorers
from spanwise.evals.spending import SharedBudget
from spanwise.tracing.recording import Folder, Recording, scorer_span

logger = logging.getLogger("spanwise.evals")

SCORERS_FOLDER = "scorers"
_UNSCORABLE = {
    "no_content": "The trace has no content.",
    "cancelled": "The run was cancelled.",
    "running": "The run has not finished.",
}

# Gives None if the budget stopped it.
Job = Callable[[], Coroutine[Any, Any, Result | None]]


class Shelf:
    """Where the scores of some runs go, and beside them the traces of whatever their scorers ran."""

    def __init__(self, path: Path) -> None:
        self.runs, self.scorers = Folder(path), Folder(path / SCORERS_FOLDER)


class Grader:
    def __init__(self, scorers: Scorers, concurrency: int, budget: Budget | None) -> None:
        require_count("concurrency", concurrency)
        self.scorers, self._concurrency = read_scorers(scorers), concurrency
        self.names = [scorer.name for scorer in self.scorers]
        self.budget = SharedBudget(budget)
        self.usage = self.scorer_usage = Usage()

    def ends_everything(self, error: Exception) -> bool:
        """Whether the error says nothing of the run that met it, and every other run would meet it too."""
        if isinstance(error, ModelError):
            return all(failure.kind in ("auth", "quota_exceeded") for failure in error.by_model)
        return isinstance(error, BudgetError) and self.budget.stopped_because is not None

    async def work_through(self, jobs: Sequence[Job], label: str) -> list[Result | None]:
        """The jobs' results, in order. An error in one cancels the others, and is raised."""
        results: list[Result | None] = [None] * len(jobs)
        waiting = enumerate(jobs)

        async def work() -> None:
            for position, job in waiting:
                if self.budget.stopped_because:
                    return
                # In a task of its own, so that no context variable passes from one run to the next.
                results[position] = result = await asyncio.create_task(job())
                if result:
                    advance(result)

        with progress_bar(label, len(jobs)) as advance, self.budget.applied():
            workers = [asyncio.create_task(work()) for _ in range(min(self._concurrency, len(jobs)))]
            try:
                await asyncio.wait(workers, return_when=asyncio.FIRST_EXCEPTION)
            finally:
                for worker in workers:
                    worker.cancel()
                endings = await asyncio.gather(*workers, return_exceptions=True)
        for ending in endings:
            if ending is not None and not isinstance(ending, asyncio.CancelledError):
                raise ending
        return results

    def report(
        self, results: Sequence[Result | None], paths: list[str], notes: list[str], where: str | None = None
    ) -> Report:
        finished, stopped = [result for result in results if result], self.budget.stopped_because
        unfinished = len(results) - len(finished)
        if stopped:
            logger.warning("Stopped with %d of %d runs to go. %s", unfinished, len(results), stopped)
        return Report(self.names, finished, unfinished, stopped, self.usage, self.scorer_usage, paths, where, notes)

    async def grade(self, run: Run, case: Case, shelf: Shelf, *, keep_scores: bool = False) -> Result:
        """With `keep_scores`, a score that the run has from the same version of a scorer stands."""
        self.usage += run.usage
        status, unscorable = _look_over(run)
        result = Result(case["id"], run.trace_id, status, run.error if status == "failed" else None, {}, {})
        stored = {(each.name, each.scorer_version): each for each in _latest(run)} if keep_scores else {}
        for scorer in self.scorers:
            kept = stored.get((scorer.name, scorer.version))
            if kept and kept.value is not None:
                result.scores[scorer.name] = Score(kept.value, kept.explanation)
            else:
                await self._apply(scorer, run, case, result, shelf, unscorable)
        return result

    async def _apply(
        self, scorer: Scorer, run: Run, case: Case, result: Result, shelf: Shelf, unscorable: str | None
    ) -> None:
        name, recording, error_type = scorer.name, Recording(), unscorable
        if result.status == "failed":
            result.scores[name] = Score(0, "The run failed.")
        elif unscorable:
            result.not_scored[name] = _UNSCORABLE[unscorable]
        else:
            try:
                with recording.capturing(), scorer_span(name, run.trace_id):
                    result.scores[name] = await scorer(run, case)
            except Exception as error:
                if self.ends_everything(error) and not isinstance(error, BudgetError):
                    raise
                error_type = type(error).__name__
                cause = self.budget.stopped_because if self.ends_everything(error) else f"{error_type}: {error}"
                hint = "The run paused, so it has no output. " if result.status == "paused" else ""
                result.not_scored[name] = f"{hint}{cause}"
            finally:
                self._keep_scorers_work(recording, shelf)
        score = result.scores.get(name)
        value, explanation = (score.value, score.explanation) if score else (None, result.not_scored[name])
        recording.add_score(run.trace_id, name, value, explanation, error_type, scorer.version)
        shelf.runs.write(scores=recording.take_scores())

    def _keep_scorers_work(self, recording: Recording, shelf: Shelf) -> None:
        # One span is only the scorer's own.
        if recording.span_count > 1:
            shelf.scorers.write(spans=(spans := recording.take_spans()))
            self.scorer_usage = sum((run.usage for run in agent_trace.loads(spans)), self.scorer_usage)


def _latest(run: Run) -> list[agent_trace.Evaluation]:
    return list({each.name: each for each in run.evaluations}.values())


def _look_over(run: Run) -> tuple[Status, str | None]:
    """The run's status, and why it cannot be scored, if it cannot."""
    if run.status in ("error", "unfinished"):
        return "failed", None
    if run.status in ("cancelled", "running"):
        return "incomplete", run.status
    if run.output:
        return "ok", None
    is_paused = any(finding.kind == "paused" for finding in run.findings)
    has_content = run.input or any(item.content for item in run.messages)
    return "paused" if is_paused else "ok", None if has_content else "no_content"
