"""Runs an agent on cases, and scores the traces."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import agent_trace
from agent_trace import Run
from spanwise.agent import Agent, Budget
from spanwise.core.config import require_count
from spanwise.errors import AgentError
from spanwise.evals import naming
from spanwise.evals.cases import Cases, CheckedCase, read_cases
from spanwise.evals.grading import SCORERS_FOLDER, Grader, ScoreFolders, is_account_problem
from spanwise.evals.report import Report, Result
from spanwise.evals.scorers import Scorers
from spanwise.evals.versions import agent_parts, digest
from spanwise.tracing.recording import Folder, Recording, case_span

# For traces that are no result: runs that were stopped, and traces that a tool began.
_OTHER_FOLDER = "other"


async def evaluate(
    agent: Agent[Any, Any],
    cases: Cases,
    scorers: Scorers,
    *,
    name: str,
    repeats: int = 1,
    concurrency: int = 8,
    deps: Any = None,
    budget: Budget | None = None,
    directory: str | os.PathLike[str] = naming.DEFAULT_DIRECTORY,
    resume: bool = False,
) -> Report:
    """Run the agent on each case, and score each run.

        report = await evaluate(agent, "cases.jsonl", [names_a_price], name="v2")

    The traces, with their content, go to `directory/name` and nowhere else. A run that fails scores 0. A missing or
    refused key, a spent quota, and any error that is no `AgentError` end the evaluation, and are raised.

    Args:
        cases: A file of JSON lines, or dicts. Each has `input`, and optionally `id`, `expected` and `metadata`.
        scorers: Functions, sync or async, of the `agent_trace.Run` and optionally the case. Each returns a flag, a
            number or a `Score`.
        name: Of this version. Earlier results under it are moved to `directory/.earlier/`, unless you `resume`.
        repeats: How often each case runs.
        concurrency: How many run at once.
        deps: For every run.
        budget: For all the runs and scorers together. When it is spent, the report has what was finished.
        resume: Keep the finished runs under this name, and do the rest. It is a ValueError if the agent, the deps,
            the cases or the repeats have changed.
    """
    if not isinstance(agent, Agent):
        raise TypeError(f"evaluate takes an Agent, not {type(agent).__name__}.")
    if not isinstance(resume, bool):
        raise TypeError("resume must be True or False.")
    naming.check_name(name)
    require_count("repeats", repeats)
    checked = read_cases(cases)
    grader = Grader(scorers, concurrency, budget)
    dataset = sorted((one.case["id"], one.digest, repr(one.metadata)) for one in checked)
    parts = agent_parts(agent) | {"deps": deps, "cases": repr(dataset), "repeats": repeats}
    version = {part: digest(value) for part, value in parts.items()}
    folder = Path(directory).expanduser() / name
    with naming.claimed(folder, version, resume=resume) as moved_to:
        evaluation = _Evaluation(agent, deps, grader, folder.absolute(), digest(version), len(checked) * repeats)
        # Every case runs once before any runs again, so that a stopped evaluation covers as many as it can.
        rounds = range(1, repeats + 1)
        jobs = [partial(evaluation.run_and_grade, case, repeat) for repeat in rounds for case in checked]
        async with agent:
            results = await grader.run_jobs(jobs, name)
    notes = [f"The earlier results under this name are now in {moved_to}"] if moved_to else []
    return grader.report(results, [str(folder)], notes)


class _Evaluation:
    """The runs of one version, in their folder."""

    def __init__(
        self, agent: Agent[Any, Any], deps: Any, grader: Grader, folder: Path, version: str, runs: int
    ) -> None:
        self._agent, self._deps, self._grader = agent, deps, grader
        self._folders, self._other = ScoreFolders(folder), Folder(folder / _OTHER_FOLDER)
        self._case_span = partial(case_span, evaluation=folder.name, version=version, runs=runs, scorers=grader.names)
        self._finished = {(run.case.id, run.case.repeat): run for run in _stored(folder) if run.case}
        grader.scorer_usage = sum((run.usage for run in _stored(folder / SCORERS_FOLDER)), grader.scorer_usage)

    async def run_and_grade(self, case: CheckedCase, repeat: int) -> Result | None:
        """None if the budget stopped it. A run that was finished before is not made again."""
        run = self._finished.get((case.case["id"], repeat)) or await self._run_and_store(case, repeat)
        if run is None:
            return None
        return await self._grader.grade(run, case.case, self._folders, keep_scores=True)

    async def _run_and_store(self, case: CheckedCase, repeat: int) -> Run | None:
        """None if the budget stopped it."""
        recording = Recording()
        try:
            with recording.capturing():
                trace_id = await self._run(case, repeat)
            if trace_id is None:
                return None
            # One line, so that a crash leaves all of a run or none of it.
            spans = recording.take_spans(trace_id)
            self._folders.runs.write(spans=spans, scores=recording.take_scores())
        finally:
            self._other.write(spans=recording.take_spans())
        return agent_trace.loads(spans)[0]

    async def _run(self, case: CheckedCase, repeat: int) -> str | None:
        """The trace's id, whether the run succeeded or failed. None if the budget stopped it."""
        span = self._case_span(
            case_id=case.case["id"], digest=case.digest, repeat=repeat, expected=case.expected, metadata=case.metadata
        )
        try:
            with span:
                await self._agent.run(case.items, deps=self._deps)
        except AgentError as error:
            if self._grader.budget.has_stopped(error):
                return None
            if is_account_problem(error):
                raise
        return span.trace_id


def _stored(folder: Path) -> list[Run]:
    try:
        return agent_trace.load(folder)
    except agent_trace.ViewerError:  # The folder has no traces yet.
        return []
