"""The command line."""

import asyncio
import logging
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, Literal

import click

from spanwise.agent import Agent
from spanwise.commands.chat import cli, printable
from spanwise.commands.evals import eval_command, score_command
from spanwise.commands.loading import full_name, load_agent, open_store, start_tracing
from spanwise.commands.worker import worker
from spanwise.errors import AgentError, import_extra
from spanwise.middleware import Conversation
from spanwise.models import Model, chat_completions_model, resolve_model
from spanwise.stores import DiskStore, PostgresStore, RedisStore, check_usable
from spanwise.tracing import flush_tracing
from spanwise.tracing.configure import DEFAULT_DIRECTORY

_agent_argument = click.argument("agent", required=False, metavar="[MODULE:AGENT]")


@click.group()
@click.version_option(package_name="spanwise")
def main() -> None:
    """Run agents. Variables are read from .env, or from the file that ENV_FILE names; real ones win."""
    from dotenv import load_dotenv

    named = os.environ.get("ENV_FILE")
    if named and not Path(named).is_file():
        raise click.ClickException(f"ENV_FILE names {named}, which is not a file.")
    try:
        load_dotenv(named or ".env", encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise click.ClickException(f"{named or '.env'} is not UTF-8. Save it as UTF-8.") from None


main.add_command(eval_command)
main.add_command(score_command)
main.add_command(worker)


def _demo_model(name: str | None, base_url: str | None) -> Model | None:
    if name is None:
        if base_url:
            raise click.UsageError("--base-url needs --model.")
        return None
    if base_url is None:
        return resolve_model(name)
    # A provider's own key must not go to another server.
    key = os.environ.get("SPANWISE_API_KEY")
    if ":" in name or "/" in name:
        return resolve_model(name, base_url=base_url, api_key=key or "no-key")
    return chat_completions_model(name, base_url=base_url, api_key=key)


@main.command()
@click.option("--model", metavar="PROVIDER:NAME", help="Use a real model in place of the script.")
@click.option("--base-url", metavar="URL", help="Its server. The only key sent there is SPANWISE_API_KEY.")
def demo(model: str | None, base_url: str | None) -> None:
    """Run nested agents, and open their trace."""
    from spanwise.commands.demo import TASK, build_planner

    try:
        planner = build_planner(_demo_model(model, base_url))
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    start_tracing(service_name="spanwise-demo", directory=DEFAULT_DIRECTORY, capture_content=True)
    click.echo(f"The model is {model}." if model else "The model is scripted; the loop, tools and spans are real.")
    click.echo(f"> {TASK}")
    try:
        result = planner.run_sync(TASK)
    except AgentError as error:
        raise click.ClickException(printable(f"{error}\nSee the trace with: agent-trace")) from None
    click.echo(f"{printable(result.output_text)}\n")
    flush_tracing()
    if result.trace_id is None:
        raise click.ClickException("There is no trace, since OTEL_SDK_DISABLED is set.")
    view = [DEFAULT_DIRECTORY, "--trace", result.trace_id]
    interactive = sys.stdin.isatty() and sys.stdout.isatty()
    sys.exit(subprocess.call([sys.executable, "-m", "agent_trace", *([] if interactive else ["tree"]), *view]))


def _load_without_deps(target: str | None, function: str) -> Agent[Any]:
    """`function` is what a program would call in place of the command, to give the agent deps."""
    agent = load_agent(target)
    try:
        # Raises TypeError for an agent that needs deps. A stream that nobody reads runs nothing.
        agent.stream()
    except TypeError as error:
        raise click.ClickException(f"{error} To give deps, call {function} from a program of your own.") from None
    return agent


@main.command()
@_agent_argument
def chat(agent: str | None) -> None:
    """Chat with an agent in the terminal."""
    loaded = _load_without_deps(agent, "spanwise.cli")
    start_tracing()
    try:
        succeeded = asyncio.run(cli(loaded))
    except (ConnectionError, ImportError) as error:
        raise click.ClickException(str(error)) from None
    sys.exit(0 if succeeded or sys.stdin.isatty() else 1)


@main.command()
@_agent_argument
@click.option("--host", default="127.0.0.1", show_default=True, help="Any but loopback needs SPANWISE_TOKEN.")
@click.option("--port", default=8000, show_default=True, type=click.IntRange(0, 65535))
@click.option(
    "--store",
    envvar="SPANWISE_STORE",
    show_envvar=True,
    help="A folder, or a redis:// or postgresql:// URL, for conversations.  [default: .spanwise/AGENT_NAME]",
)
@click.option("--approver", type=click.Choice(["caller"]), help="Let the client that chats decide pending calls.")
@click.option("--allow-origin", multiple=True, metavar="ORIGIN", help="Let pages from this origin call the service.")
@click.option(
    "--on-disconnect",
    type=click.Choice(["cancel", "continue"]),
    default="cancel",
    show_default=True,
    help="What becomes of a run whose client goes away.",
)
@click.option("--hide-tools", is_flag=True, help="Keep tools' arguments and results from clients.")
@click.option("--client-tools", is_flag=True, help="Give the agent the tools that a client declares.")
@click.option("--max-body-bytes", default=1_000_000, show_default=True, help="The largest request, with its files.")
@click.option("--timeout", default=600.0, show_default=True, help="Seconds that one run may take.")
@click.option("--allow-unauthenticated", is_flag=True, help="Serve another address with no token.")
def serve(
    agent: str | None,
    host: str,
    port: int,
    store: str | None,
    approver: Literal["caller"] | None,
    allow_origin: tuple[str, ...],
    on_disconnect: Literal["cancel", "continue"],
    hide_tools: bool,
    client_tools: bool,
    max_body_bytes: int,
    timeout: float,
    allow_unauthenticated: bool,
) -> None:
    """Serve an agent over HTTP."""
    try:
        uvicorn = import_extra("uvicorn", "serve")
        from spanwise.service import create_app
        from spanwise.service.default_store import default_folder
        from spanwise.service.guard import is_loopback

        opened = open_store(store) if store else None
    except (ImportError, ValueError) as error:
        raise click.ClickException(str(error)) from None
    token = os.environ.get("SPANWISE_TOKEN") or None
    if not (is_loopback(host) or token or allow_unauthenticated):
        raise click.ClickException(f"Others could use {host}. Set SPANWISE_TOKEN, or pass --allow-unauthenticated.")
    loaded = _load_without_deps(agent, "spanwise.service.create_app")
    start_tracing()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("spanwise.service").setLevel(logging.INFO)
    try:
        used = opened or next((one.store for one in loaded.middleware if isinstance(one, Conversation)), None)
        if used is None and agent:
            # `create_app` would tell unnamed agents apart by the file that calls it, which is this one for them all.
            opened = DiskStore(default_folder(loaded.name, [full_name(agent)]))
        # The app checks too, but its server would answer with a stack trace. A store that a user wrote is left to
        # the app, since it may work only on the event loop that first used it.
        if isinstance(used, DiskStore | PostgresStore | RedisStore):
            asyncio.run(check_usable(used))
        app = create_app(
            loaded,
            approver=approver,
            store=opened,
            token=token,
            allowed_origins=allow_origin,
            on_disconnect=on_disconnect,
            show_tools=not hide_tools,
            client_tools=client_tools,
            max_body_bytes=max_body_bytes,
            timeout=timeout,
        )
    except (ConnectionError, ValueError) as error:
        raise click.ClickException(str(error)) from None
    uvicorn.run(app, host=host, port=port, access_log=False, timeout_graceful_shutdown=timeout + 5)
