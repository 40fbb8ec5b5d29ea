"""The `eval` and `score` commands."""

import asyncio
import subprocess
import sys
import traceback
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from spanwise.agent import Budget
from spanwise.commands.chat import printable
from spanwise.commands.loading import load, load_agent
from spanwise.errors import AgentError

if TYPE_CHECKING:
    from spanwise.evals import Report


class _Trouble(click.ClickException):
    exit_code = 2  # 1 is for a version that is worse than its baseline.


def _shared_options(command: Callable[..., None]) -> Callable[..., None]:
    for decorate in (
        click.option("--budget", metavar="DOLLARS", type=click.FloatRange(0), help="Stop when this much is spent."),
        click.option("--concurrency", default=8, show_default=True, type=click.IntRange(1), help="Runs at once."),
        click.option(
            "--scorer", "scorers", multiple=True, required=True, metavar="MODULE:FUNCTION", help="Give one or more."
        ),
    ):
        command = decorate(command)
    return command


@click.command("eval")
@click.argument("agent", metavar="MODULE:AGENT")
@click.argument("cases", type=click.Path(exists=True, dir_okay=False))
@_shared_options
@click.option("--name", required=True, help="Of this version. Its traces go to DIRECTORY/NAME.")
@click.option("--baseline", metavar="NAME", help="Compare with this earlier evaluation.")
@click.option("--repeats", default=1, show_default=True, type=click.IntRange(1), help="Runs of each case.")
@click.option("--deps", metavar="MODULE:FUNCTION", help="Returns the runs' deps.")
@click.option("--directory", default=".evals", show_default=True, type=click.Path(file_okay=False, path_type=Path))
@click.option("--resume", is_flag=True, help="Keep the finished runs under this name, and do the rest.")
def eval_command(
    agent: str,
    cases: str,
    scorers: Sequence[str],
    budget: float | None,
    baseline: str | None,
    deps: str | None,
    **options: Any,
) -> None:
    """Run an agent on the cases in a JSON lines file, and score each run.

    Exits 1 if it is clearly worse than the baseline. Otherwise exits 2 on any trouble, missing scores included.
    """
    from spanwise.evals import evaluate
    from spanwise.evals.naming import has_runs

    folder = options["directory"].expanduser() / options["name"]
    earlier = None if baseline is None else folder.parent / baseline
    if earlier and not has_runs(earlier):
        raise _Trouble(f"There is no evaluation in {earlier} to compare with.")
    if earlier and folder.exists() and earlier.samefile(folder):
        raise _Trouble("The baseline must have another name than this version.")

    def start() -> Coroutine[Any, Any, "Report"]:
        loaded, functions = load_agent(agent), _load_scorers(scorers)
        made = load(deps, Callable, default_name="deps")() if deps else None
        return evaluate(loaded, cases, functions, deps=made, budget=_to_budget(budget), **options)

    how_to_go_on = "The finished runs are kept. To go on from them, add --resume."
    report = _run(start, how_to_go_on)
    if report.stopped:
        click.echo(how_to_go_on)
    status = _status(report)
    if earlier and report.results:
        click.echo()
        status = subprocess.call([sys.executable, "-m", "agent_trace", "compare", earlier, folder]) or status
    sys.exit(status)


@click.command("score")
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@_shared_options
@click.option("--where", metavar="FILTER", multiple=True, help="Only the traces that pass, as in agent-trace.")
@click.option("--directory", type=click.Path(file_okay=False), help="For the scores.  [default: beside the traces]")
def score_command(
    paths: Sequence[str], scorers: Sequence[str], budget: float | None, where: Sequence[str], **options: Any
) -> None:
    """Score traces on disk, of any SDK, without running anything again.

    Exits 2 on any trouble, missing scores included.
    """
    from spanwise.evals import score

    def start() -> Coroutine[Any, Any, "Report"]:
        return score(paths, _load_scorers(scorers), where=" ".join(where), budget=_to_budget(budget), **options)

    sys.exit(_status(_run(start, "The scores so far are kept.")))


def _load_scorers(targets: Sequence[str]) -> list[Callable[..., Any]]:
    return [load(target, Callable, default_name="scorer") for target in targets]


def _to_budget(dollars: float | None) -> Budget | None:
    return None if dollars is None else Budget(cost=dollars)


def _run(start: Callable[[], Coroutine[Any, Any, "Report"]], if_interrupted: str) -> "Report":
    """Prints the report. No failure exits with 1, which would be taken for a verdict."""
    try:
        report = asyncio.run(start())
    except KeyboardInterrupt:
        click.echo(f"Interrupted. {if_interrupted}", err=True)
        sys.exit(130)
    except (AgentError, click.ClickException, OSError, TypeError, ValueError) as error:
        raise _Trouble(printable(str(error))) from None
    except Exception:
        raise _Trouble(printable(traceback.format_exc())) from None
    click.echo(report)
    return report


def _status(report: "Report") -> int:
    return 2 if report.unfinished or any(report.not_scored.values()) else 0
