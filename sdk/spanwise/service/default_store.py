"""The folder in which an app that is given no store keeps its conversations.

Each app needs its own, since two of them may have different users with the same ids.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from spanwise.items import wire_name
from spanwise.service.ids import digest_of

_PARENT = ".spanwise"
# The name of an agent that was given none.
_UNNAMED = "agent"
# The folder and the `owner` dependency of each app that this process is serving from a default store.
_served: list[tuple[Path, object]] = []


def default_folder(agent_name: str, origin: Sequence[str]) -> Path:
    """By the agent's name, or else by the app's `origin`, which its workers and restarts have in common.

    Its parent is made now, so that one which cannot be written is refused even in a mounted app, which has no start-up.
    """
    parent = Path(_PARENT).absolute()
    try:
        parent.mkdir(mode=0o700, exist_ok=True)
        (parent / ".gitignore").write_text("*\n")
    except OSError as error:
        raise ValueError(f"Conversations cannot be kept in {parent}: {error.strerror}. Give another store.") from None
    if agent_name == _UNNAMED:
        return parent / f"{_UNNAMED}.{digest_of(*origin)[:12]}"
    return parent / wire_name(agent_name)


def origin_of(module_file: str | None, *dependencies: object) -> list[str]:
    """Names an app by the file that makes it, and by the dependencies that say who its users are."""
    names = [_portable(module_file)]
    for dependency in dependencies:
        while isinstance(dependency, partial):
            dependency = dependency.func
        named: Any = dependency if hasattr(dependency, "__qualname__") else type(dependency)
        module = sys.modules.get(named.__module__)
        names += [_portable(getattr(module, "__file__", None)), named.__qualname__]
    return names


def _portable(file: str | None) -> str:
    """A file's name, as it stays when the project is moved or Python is upgraded."""
    if file is None:
        return ""
    path = Path(file).resolve()
    for package_folder in ("site-packages", "dist-packages"):
        if package_folder in path.parts:
            return "/".join(path.parts[path.parts.index(package_folder) + 1 :])
    # On Windows no relative path leads to another drive.
    return os.path.relpath(path) if path.drive == Path.cwd().drive else str(path)


@contextmanager
def serving_from(folder: Path, owner: object) -> Iterator[None]:
    """Refuse what names cannot keep apart, such as two apps whose `owner` dependencies are both lambdas."""
    if any(folder == other_folder and owner != other_owner for other_folder, other_owner in _served):
        raise ValueError(
            f"Two apps with different owner dependencies would share {folder}, and their users each other's "
            "conversations. Give each agent its own name, or each app its own store."
        )
    _served.append((folder, owner))
    try:
        yield
    finally:
        _served.remove((folder, owner))
