"""Turns what was typed on the command line into agents, functions and stores, with a plain message for a mistake."""

import importlib
import os
import re
import sys
from pathlib import Path
from typing import Any

import click

from spanwise.agent import Agent
from spanwise.stores import DiskStore, LockingStore, PostgresStore, RedisStore
from spanwise.tracing import configure_tracing


def start_tracing(**settings: Any) -> None:
    try:
        configure_tracing(**settings)
    except ValueError as error:
        raise click.ClickException(str(error)) from None


def load_agent(target: str | None) -> Agent[Any]:
    """The agent at `MODULE:NAME`, or else the starter agent."""
    if target is None:
        from spanwise.commands.starter import starter_agent

        starter, choice = starter_agent()
        click.echo(choice, err=True)
        return starter
    agent: Agent[Any] = load(target, Agent, default_name="agent")
    return agent


def load(target: str, kind: Any, *, default_name: str) -> Any:
    """The object of this kind at `MODULE:NAME`. The module may be given as a path."""
    module_name, _, name = target.partition(":")
    sys.path.insert(0, os.getcwd())
    if module_name.endswith(".py") or os.sep in module_name:
        sys.path.insert(0, str(Path(module_name).parent.absolute()))
        module_name = Path(module_name).stem
    try:
        found = getattr(importlib.import_module(module_name), name or default_name, None)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise click.ClickException(f"There is no module {module_name} under the current folder.") from None
    if not isinstance(found, kind):
        raise click.ClickException(f"{module_name} has no {kind.__name__} called {name or default_name}.")
    return found


def full_name(target: str) -> str:
    """One spelling for the ways to name an agent, such as `shop`, `shop:agent` and `./shop.py`."""
    module, _, name = target.partition(":")
    return f"{os.path.normpath(module).removesuffix('.py').replace(os.sep, '.')}:{name or 'agent'}"


def open_store(place: str) -> LockingStore:
    """The store in a folder or at a URL. Raises ValueError or ImportError, and never quotes a password."""
    url = re.fullmatch(r"([\w+.-]*)://(.*)", place.strip(), re.DOTALL)
    if url is None and "://" not in place:
        return DiskStore(place)
    scheme, rest = (url[1].lower(), url[2]) if url else ("", "")
    if scheme in ("redis", "rediss", "unix"):
        return RedisStore(f"{scheme}://{rest}")
    if scheme in ("postgresql", "postgres"):
        return PostgresStore(f"{scheme}://{rest}")
    raise ValueError(f"There is no store for {scheme or 'such'} URLs. Give a folder, redis://... or postgresql://...")
