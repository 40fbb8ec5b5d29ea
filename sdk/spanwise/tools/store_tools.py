"""Ready-made tools over a Store: files, and a task list."""

import hashlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, Literal
from uuid import UUID

from spanwise.conversation_ids import private_name
from spanwise.errors import ToolError
from spanwise.stores import LockingStore, Store, check_key
from spanwise.threads import resolved
from spanwise.tools.context import RunContext
from spanwise.tools.tool import Tool, tool

Status = Literal["pending", "in_progress", "done"]
Scope = Literal["shared"] | Callable[[RunContext[Any]], Any] | None


def _folder_finder(scope: Scope) -> Callable[[RunContext[Any]], Awaitable[str]]:
    """Returns a function that gives a call's folder: "private/DIGEST/", or "" for what is shared."""
    if not (scope in (None, "shared") or callable(scope)):
        raise ValueError(f'scope must be "shared" or a function of the RunContext, not {scope!r}.')

    async def folder(ctx: RunContext[Any]) -> str:
        if not callable(scope):
            return _private_folder(ctx.private_to) if scope is None and ctx.private_to else ""
        name = await resolved(scope(ctx))
        if not isinstance(name, str | int | UUID) or isinstance(name, bool) or name == "":
            raise TypeError(f"scope must give a string, a number or a UUID, and it gave {name!r:.50}.")
        return _private_folder(hashlib.sha256(f"scope {name}".encode()).hexdigest())

    return folder


def _private_folder(name: str) -> str:
    return f"private/{name}/"


def _kept_in(store: Store, scope: Scope, tools: list[Tool]) -> list[Tool]:
    """Note the store on these tools, so that the service finds their keys when it deletes a conversation."""
    for one in tools:
        one.private_store = store if scope is None else None
    return tools


async def delete_private_keys(store: Store, conversation_id: str) -> None:
    """Remove the files and tasks of an anonymous caller's conversation. A store with no `delete` keeps them."""
    if delete := getattr(store, "delete", None):
        for key in await store.list_keys(_private_folder(private_name("", conversation_id))):
            await delete(key)


def file_tools(store: Store, prefix: str = "files/", *, scope: Scope = None) -> list[Tool]:
    """The tools read_file, write_file and list_files, over the keys of `store` that start with `prefix`.

    Args:
        scope: Whose files a call reaches. By default they are private to the conversation's owner, or to an anonymous
            caller's conversation; runs with no owner share them, but are refused in a process that is serving.
            "shared" gives everyone the same files. A function of the `RunContext` names the files' owner itself, as
            in `lambda ctx: ctx.deps.team_id`.
    """
    folder = _folder_finder(scope)
    check_key(f"{prefix}name")

    async def key(ctx: RunContext[Any], path: str) -> str:
        start = await folder(ctx) + prefix
        try:
            return check_key(start + check_key(path.removeprefix("./")))
        except ValueError as error:
            raise ToolError(str(error)) from None

    async def read_file(ctx: RunContext[Any], path: str) -> str:
        """Read a text file."""
        content = await store.read(await key(ctx, path))
        if content is None:
            raise ToolError(f"There is no file {path!r}. list_files shows what there is.")
        return content

    async def write_file(ctx: RunContext[Any], path: str, content: str) -> str:
        """Create or replace a text file."""
        await store.write(await key(ctx, path), content)
        return f"Wrote {len(content)} characters to {path}."

    async def list_files(ctx: RunContext[Any], starts_with: str = "") -> list[str]:
        """List the paths of files."""
        start = await folder(ctx) + prefix
        return [found.removeprefix(start) for found in await store.list_keys(start + starts_with)]

    repeatable = tool(idempotent=True)
    return _kept_in(store, scope, [repeatable(read_file), repeatable(write_file), repeatable(list_files)])


def task_tools(store: LockingStore, key: str = "tasks.json", *, scope: Scope = None) -> list[Tool]:
    """The tools create_task, list_tasks, get_task and update_task, over a list that `store` keeps under `key`.

    Args:
        scope: Whose list a call reaches, as for `file_tools`.
    """
    if not isinstance(store, LockingStore):
        raise TypeError("task_tools needs a store that has lock(key), such as DiskStore or RedisStore.")
    folder = _folder_finder(scope)
    check_key(key)

    async def load(ctx: RunContext[Any]) -> list[dict[str, Any]]:
        tasks: list[dict[str, Any]] = json.loads(await store.read(await folder(ctx) + key) or "[]")
        return tasks

    @asynccontextmanager
    async def editing(ctx: RunContext[Any]) -> AsyncIterator[list[dict[str, Any]]]:
        own_key = await folder(ctx) + key
        async with store.lock(own_key):
            tasks = await load(ctx)
            yield tasks
            await store.write(own_key, json.dumps(tasks))

    def find(tasks: list[dict[str, Any]], id: int) -> dict[str, Any]:
        if not 1 <= id <= len(tasks):
            raise ToolError(f"There is no task {id}. list_tasks shows what there is.")
        return tasks[id - 1]

    async def create_task(ctx: RunContext[Any], title: str, description: str = "") -> dict[str, Any]:
        """Add a task to the list."""
        async with editing(ctx) as tasks:
            tasks.append({"id": len(tasks) + 1, "title": title, "description": description, "status": "pending"})
        return tasks[-1]

    async def list_tasks(ctx: RunContext[Any], status: Status | None = None) -> list[dict[str, Any]]:
        """List all tasks, or those with one status."""
        return [task for task in await load(ctx) if status in (None, task["status"])]

    async def get_task(ctx: RunContext[Any], id: int) -> dict[str, Any]:
        """Get one task."""
        return find(await load(ctx), id)

    async def update_task(
        ctx: RunContext[Any],
        id: int,
        status: Status | None = None,
        title: str | None = None,
        description: str | None = None,
    ) -> dict[str, Any]:
        """Change a task. What is left out stays as it is."""
        changes = {"status": status, "title": title, "description": description}
        async with editing(ctx) as tasks:
            find(tasks, id).update({name: value for name, value in changes.items() if value is not None})
        return find(tasks, id)

    repeatable = tool(idempotent=True)
    tools: list[Tool] = [tool(create_task), repeatable(list_tasks), repeatable(get_task), repeatable(update_task)]
    return _kept_in(store, scope, tools)
