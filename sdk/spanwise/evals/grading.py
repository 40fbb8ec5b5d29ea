"""What `evaluate` and `score` share: working through runs a few at a time, and scoring each."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import agent_trace
from agent_trace import Run, Usage
from spanwise.agent import Budget
from spanwise.core.config import require_count
from spanwise.errors import ModelError
from spanwise.evals.cases import Case
from spanwise.evals.progress import progress_bar
from spanwise.evals.report import Report, Result, Status
from spanwise.evals.scorers import Score, Scorer, Scorers, read_scorers
from spanwise.evals.spending import SharedBudget
from spanwise.tracing.recording import Folder, Recording, scorer_span

logger = logging.getLogger("spanwise.evals")

SCORERS_FOLDER = "scorers"

# Makes and scores one run. Returns None if the budget stopped it.
Job = Callable[[], Coroutine[Any, Any, Result | None]]


class _NotScored(NamedTuple):
    error_type: str
    cause: str


class ScoreFolders:
    """`runs` takes the scores of some runs, and `scorers` the traces of the agents that their scorers ran."""

    def __init__(self, path: Path) -> None:
        self.runs, self.scorers = Folder(path), Folder(path / SCORERS_FOLDER)


class Grader:
    """Applies scorers to runs under one budget, and adds up what both used."""

    def __init__(self, scorers: Scorers, concurrency: int, budget: Budget | None) -> None:
        require_count("concurrency", concurrency)
        self.scorers, self._concurrency = read_scorers(scorers), concurrency
        self.names = [scorer.name for scorer in self.scorers]
        self.budget = SharedBudget(budget)
        self.usage = self.scorer_usage = Usage()

    async def run_jobs(self, jobs: Sequence[Job], label: str) -> list[Result | None]:
        """The jobs' results, in order. An error in one cancels the others, and is raised."""
        results: list[Result | None] = [None] * len(jobs)
        # The workers share this iterator, so each job is taken once.
        waiting = enumerate(jobs)

        async def work() -> None:
            for position, job in waiting:
                if self.budget.stopped_because:
                    return
                # In a task of its own, so that no context variable passes from one run to the next.
                if result := await asyncio.create_task(job()):
                    results[position] = result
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
        """Each None in `results` is a run that is unfinished."""
        finished = [result for result in results if result]
        unfinished = len(results) - len(finished)
        stopped = self.budget.stopped_because
        if stopped:
            logger.warning("Stopped with %d of %d runs to go. %s", unfinished, len(results), stopped)
        return Report(self.names, finished, unfinished, stopped, self.usage, self.scorer_usage, paths, where, notes)

    async def grade(self, run: Run, case: Case, folders: ScoreFolders, *, keep_scores: bool = False) -> Result:
        """With `keep_scores`, a scorer is not applied again if this version of it has already scored the run."""
        self.usage += run.usage
        status, obstacle = _status_and_obstacle(run)
        result = Result(case["id"], run.trace_id, status, run.error if status == "failed" else None, {}, {})
        latest = {each.name: each for each in run.evaluations} if keep_scores else {}
        for scorer in self.scorers:
            stored = latest.get(scorer.name)
            outcome: Score | _NotScored
            if stored and stored.scorer_version == scorer.version and stored.value is not None:
                outcome = Score(stored.value, stored.explanation)
            else:
                recording = Recording()
                if status == "failed":
                    outcome = Score(0, "The run failed.")
                else:
                    outcome = obstacle or await self._apply(scorer, run, case, recording, folders)
                _record(outcome, scorer, run, recording)
                folders.runs.write(scores=recording.take_scores())
            if isinstance(outcome, Score):
                result.scores[scorer.name] = outcome
            else:
                result.not_scored[scorer.name] = outcome.cause
        return result

    async def _apply(
        self, scorer: Scorer, run: Run, case: Case, recording: Recording, folders: ScoreFolders
    ) -> Score | _NotScored:
        try:
            with recording.capturing(), scorer_span(scorer.name, run.trace_id):
                return await scorer(run, case)
        except Exception as error:
            if is_account_problem(error):
                raise
            error_type = type(error).__name__
            if self.budget.has_stopped(error):
                return _NotScored(error_type, str(self.budget.stopped_because))
            hint = "The run paused, so it has no output. " if _is_paused(run) else ""
            return _NotScored(error_type, f"{hint}{error_type}: {error}")
        finally:
            # A single span is the scorer's own, and means that it ran no agent.
            if recording.span_count > 1:
                spans = recording.take_spans()
                folders.scorers.write(spans=spans)
                self.scorer_usage = sum((each.usage for each in agent_trace.loads(spans)), self.scorer_usage)


def is_account_problem(error: Exception) -> bool:
    """A missing or refused key, or a spent quota. It says nothing of the case, and every other run would meet it."""
    return isinstance(error, ModelError) and all(each.kind in ("auth", "quota_exceeded") for each in error.by_model)


def _record(outcome: Score | _NotScored, scorer: Scorer, run: Run, recording: Recording) -> None:
    if isinstance(outcome, Score):
        recording.add_score(run.trace_id, scorer.name, outcome.value, outcome.explanation, None, scorer.version)
    else:
        recording.add_score(run.trace_id, scorer.name, None, outcome.cause, outcome.error_type, scorer.version)


def _status_and_obstacle(run: Run) -> tuple[Status, _NotScored | None]:
    """The obstacle is why no scorer can be applied to the run, if so."""
    if run.status in ("error", "unfinished"):
        return "failed", None
    if run.status == "cancelled":
        return "incomplete", _NotScored("cancelled", "The run was cancelled.")
    if run.status == "running":
        return "incomplete", _NotScored("running", "The run has not finished.")
    if run.output:
        return "ok", None
    status: Status = "paused" if _is_paused(run) else "ok"
    if run.input or any(item.content for item in run.messages):
        return status, None
    return status, _NotScored("no_content", "The trace has no content.")


def _is_paused(run: Run) -> bool:
    return any(finding.kind == "paused" for finding in run.findings)
