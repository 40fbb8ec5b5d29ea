"""Scores traces that are on disk already, whichever SDK wrote them."""

import os
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

import agent_trace
from agent_trace import Run, ViewerError
from spanwise.agent import Budget
from spanwise.evals.cases import Case, new_case
from spanwise.evals.grading import Grader, ScoreFolders
from spanwise.evals.naming import DEFAULT_DIRECTORY
from spanwise.evals.report import Report, Result
from spanwise.evals.scorers import Scorers
from spanwise.threads import run_in_thread
from spanwise.tracing import flush_tracing
from spanwise.tracing.directory import prepare_folder

_Path = str | os.PathLike[str]
# For the scores of traces that were read from a file, and so have no directory of their own.
_FOR_FILES = Path(DEFAULT_DIRECTORY, ".scores")


async def score(
    paths: _Path | Iterable[_Path],
    scorers: Scorers,
    *,
    where: str | None = None,
    concurrency: int = 8,
    budget: Budget | None = None,
    directory: _Path | None = None,
) -> Report:
    """Score traces of any SDK, without running anything again: `await score(".traces", [names_a_price])`.

    Args:
        paths: Files or directories, as `agent_trace.load` takes them.
        scorers: As for `evaluate`. The case of a trace that no evaluation ran has its `input`, and no `expected`.
        where: A filter of the viewer's, such as `"agent:shop since:1d"`. It is a ValueError if no run passes it.
        concurrency: How many runs are scored at once.
        budget: For all the scorers together.
        directory: Where the scores go. By default a run's go to the directory that it was read from, or to
            `.evals/.scores` if it was read from a file.
    """
    sources = [Path(path).expanduser() for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    if not sources:
        raise ValueError("Give at least one path.")
    grader = Grader(scorers, concurrency, budget)
    # This process may itself have just made some of the runs.
    await run_in_thread(flush_tracing)
    try:
        traces = agent_trace.load(*sources, where=where)
    except ViewerError as error:
        raise ValueError(str(error)) from None
    runs = [run for run in traces if _is_a_run(run)]
    if not runs:
        problem = f"matches {where!r}" if where else "is there"
        raise ValueError(f"No trace of an agent or a model {problem}.")
    targets = _directories_of(runs, sources) if directory is None else [Path(directory).expanduser()] * len(runs)
    folders = {target: _open_folders(target) for target in dict.fromkeys(targets)}

    async def grade(run: Run, target: Path) -> Result:
        return await grader.grade(run, _case_of(run), folders[target])

    jobs = [partial(grade, run, target) for run, target in zip(runs, targets, strict=True)]
    results = await grader.run_jobs(jobs, "scoring")
    if not where:
        # Otherwise a gate would pass on the finished part of an evaluation that was stopped.
        results += [None] * _count_unfinished(runs)
    others = len(traces) - len(runs)
    notes = [f"Left out, since they have no agent or model call: {others:,} traces"] if others else []
    read_and_written = [str(path) for path in dict.fromkeys([*sources, *folders])]
    return grader.report(results, read_and_written, notes, where)


def _is_a_run(run: Run) -> bool:
    """False for the trace of other work, such as a request that only read a conversation."""
    return bool(run.agent or run.usage.tokens or run.input or run.status == "error")


def _count_unfinished(runs: list[Run]) -> int:
    """How many more runs the evaluations among these would have, if they were complete."""
    found = Counter((case.evaluation, case.version, case.runs) for run in runs if (case := run.case))
    return sum(max(planned - count, 0) for (_, _, planned), count in found.items())


def _directories_of(runs: list[Run], sources: list[Path]) -> list[Path]:
    """For each run, the directory that it was read from."""
    folders = [source for source in sources if source.is_dir()]
    if len(sources) == len(folders) == 1:
        return folders * len(runs)
    found: dict[str, Path] = {}
    for folder in folders:
        # A directory that holds only scores has no trace to load.
        with suppress(ViewerError):
            found |= {run.trace_id: folder for run in agent_trace.load(folder)}
    return [found.get(run.trace_id, _FOR_FILES) for run in runs]


def _open_folders(directory: Path) -> ScoreFolders:
    """Fails now, before a judge is paid for scores that cannot be kept."""
    if directory == _FOR_FILES:
        prepare_folder(directory.parent)
    prepare_folder(directory)
    if not os.access(directory, os.W_OK):
        raise ValueError(f"Scores cannot be written to {directory}. Give another directory for them.")
    return ScoreFolders(directory.absolute())


def _case_of(run: Run) -> Case:
    if case := run.case:
        return new_case(case.id, run.input, case.expected, case.metadata)
    return new_case(run.trace_id, run.input, None, None)
