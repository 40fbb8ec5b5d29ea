"""The `worker` command."""

import asyncio
import logging
import signal
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from datetime import timedelta
from typing import Any

import click

from spanwise.agent import Agent
from spanwise.commands.loading import load, load_agent, start_tracing
from spanwise.errors import import_extra
from spanwise.stores import check_usable
from spanwise.tracing import flush_tracing


@click.command()
@click.argument("agents", nargs=-1, required=True, metavar="MODULE:AGENT...")
@click.option("--temporal", required=True, metavar="ADDRESS", envvar="TEMPORAL_ADDRESS", help="As HOST:PORT.")
@click.option("--task-queue", required=True, metavar="NAME", help="The one that start_run is given.")
@click.option("--deps", metavar="MODULE:FUNCTION", help="Makes a run's deps from its context.")
@click.option("--max-runs", default=100, show_default=True, type=click.IntRange(1), help="Runs in progress at once.")
@click.option("--grace", default=20.0, show_default=True, type=click.FloatRange(0), help="Seconds for tools to finish.")
def worker(
    agents: Sequence[str], temporal: str, task_queue: str, deps: str | None, max_runs: int, grace: float
) -> None:
    """Run agents for a Temporal task queue.

    On SIGTERM or Ctrl-C it hands its runs to other workers. It reads Temporal's own variables, such as
    TEMPORAL_NAMESPACE, TEMPORAL_API_KEY and TEMPORAL_TLS.
    """
    try:
        import_extra("temporalio", "temporal")
    except ImportError as error:
        raise click.ClickException(str(error)) from None
    loaded = [load_agent(target) for target in agents]
    options = {
        "task_queue": task_queue,
        "deps": load(deps, Callable, default_name="deps") if deps else None,
        "max_concurrent_activities": max_runs,
        "graceful_shutdown_timeout": timedelta(seconds=grace),
    }
    start_tracing()
    logging.basicConfig(format="%(message)s")
    asyncio.run(_work(loaded, temporal, options))
    flush_tracing()


async def _work(agents: list[Agent[Any]], address: str, options: dict[str, Any]) -> None:
    from temporalio.client import Client
    from temporalio.envconfig import ClientConfig

    from spanwise.temporal import create_worker
    from spanwise.temporal.tickets import conversation_of

    try:
        for agent in agents:
            await check_usable(conversation_of(agent).store)
        settings = ClientConfig.load_client_connect_config(disable_file=True)
        settings["target_host"] = address
        running = create_worker(await Client.connect(**settings), agents, **options)
    except (ConnectionError, TypeError, ValueError) as error:
        raise click.ClickException(str(error)) from None
    except RuntimeError as error:
        raise click.ClickException(f"Temporal cannot be reached at {address}. {error}") from None
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    try:
        async with AsyncExitStack() as stack:
            for agent in agents:
                await stack.enter_async_context(agent)
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop.set))
            await stack.enter_async_context(running)
            names = ", ".join(agent.name for agent in agents)
            click.echo(f"Running {names} for the task queue {options['task_queue']} at {address}.", err=True)
            await stop.wait()
            click.echo("Handing runs over.", err=True)
    except (ConnectionError, RuntimeError) as error:
        raise click.ClickException(f"The worker has stopped. {error}") from None
