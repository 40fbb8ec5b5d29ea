"""Scores traces that are on disk already, whichever SDK wrote them."""

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

import agent_trace
from agent_trace import Run, ViewerError
from spanwise.agent import Budget
from spanwise.evals.cases import Case, new_case
from spanwise.evals.grading import Grader, Shelf
from spanwise.evals.naming import DEFAULT_DIRECTORY
from spanwise.evals.report import Report, Result
from spanwise.evals.scorers import Scorers
from spanwise.threads import run_in_thread
from spanwise.tracing import flush_tracing
from spanwise.tracing.directory import prepare_folder

_Path = str | os.PathLike[str]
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
        raise ValueError(f"No trace of an agent or a model {f'matches {where!r}' if where else 'is there'}.")
    homes = _homes(sources, runs) if directory is None else [Path(directory).expanduser()] * len(runs)
    shelves = {home: _open_shelf(home) for home in dict.fromkeys(homes)}

    async def grade(run: Run, home: Path) -> Result:
        return await grader.grade(run, _case_of(run), shelves[home])

    results = await grader.work_through([partial(grade, *pair) for pair in zip(runs, homes, strict=True)], "scoring")
    others = len(traces) - len(runs)
    notes = [f"Left out, since they have no agent or model call: {others:,} traces"] if others else []
    return grader.report(results, list(map(str, dict.fromkeys([*sources, *shelves]))), notes, where)


def _is_a_run(run: Run) -> bool:
    """False for the trace of other work, such as a request that only read a conversation."""
    return bool(run.agent or run.usage.tokens or run.input or run.status == "error")


def _homes(sources: list[Path], runs: list[Run]) -> list[Path]:
    """For each run, the directory that it is in."""
    folders = [source for source in sources if source.is_dir()]
    if len(sources) == len(folders) == 1:
        return folders * len(runs)
    found: dict[str, Path] = {}
    for folder in folders:
        # One may hold only log records.
        with suppress(ViewerError):
            found |= {run.trace_id: folder for run in agent_trace.load(folder)}
    return [found.get(run.trace_id, _FOR_FILES) for run in runs]


def _open_shelf(home: Path) -> Shelf:
    """Fails now, before a judge is paid for scores that cannot be kept."""
    if home == _FOR_FILES:
        prepare_folder(home.parent)
    prepare_folder(home)
    if not os.access(home, os.W_OK):
        raise ValueError(f"Scores cannot be written to {home}. Give another directory for them.")
    return Shelf(home.absolute())


def _case_of(run: Run) -> Case:
    if case := run.case:
        return new_case(case.id, run.input, case.expected, case.metadata)
    return new_case(run.trace_id, run.input, None, None)
