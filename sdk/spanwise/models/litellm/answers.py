"""Remembers litellm's answers on disk, as Python does bytecode, so that a program's second start need not import it.

A file is named by a hash of its question, and holds no text that the question held. Whatever goes wrong with the
folder only costs the time of asking again.
"""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import platformdirs

from spanwise.models.litellm import loader, questions
from spanwise.models.litellm.questions import Json

_MAX_FILES = 1000
_MAX_IN_MEMORY = 1000
# Stands for a text of the question, by its position.
_QUOTE = "$quote"

_in_memory: dict[str, bytes] = {}


def ask(question: Callable[..., Json], *arguments: Any) -> Json:
    """`question(*arguments)`, from memory or from disk if possible. It blocks."""
    # The application's own litellm may have models and settings that no other program's has.
    name = None if loader.belongs_to_application() or not loader.is_offline() else _name(question, arguments)
    if name is None:
        return question(*arguments)
    texts = list(dict.fromkeys(_texts(msgspec.to_builtins(arguments, order="sorted"))))
    stored = _in_memory.get(name) or _read(name)
    if stored is None:
        answer = question(*arguments)
        try:
            stored = msgspec.json.encode(_masked(answer, texts))
        except (TypeError, ValueError):
            return answer
        if not loader.is_as_imported(texts):
            return answer
        _write(name, stored)
    if len(_in_memory) >= _MAX_IN_MEMORY:
        _in_memory.clear()
    _in_memory[name] = stored
    unmasked: Json = _unmasked(msgspec.json.decode(stored), texts)
    return unmasked


def _name(question: Callable[..., Json], arguments: tuple[Any, ...]) -> str | None:
    # litellm takes defaults, such as thinking budgets, from these.
    ours = ("LITELLM_MODE", "LITELLM_OFFLINE_MODE", *loader.OFFLINE_VARIABLES)
    settings = {name: os.environ[name] for name in os.environ if name.startswith(("LITELLM_", "DEFAULT_"))}
    settings = {name: value for name, value in settings.items() if name not in ours}
    try:
        asked = msgspec.json.encode([question.__name__, arguments, settings], order="sorted")
        return hashlib.sha256(_versions() + asked).hexdigest()[:40]
    except (TypeError, ValueError, OSError, ImportError):
        return None


@cache
def _versions() -> bytes:
    """An answer depends on litellm's version, and on the code that asks and stores."""
    # Imported here, since a program that never asks should not wait for it.
    import importlib.metadata

    sources = (Path(path).read_bytes() for path in (questions.__file__, __file__))
    return b"\0".join([importlib.metadata.version("litellm").encode(), *sources])


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts(inner)


def _masked(value: Any, texts: list[str]) -> Any:
    """Options can hold anything, such as a user's id or a predicted answer."""
    if isinstance(value, dict):
        return {name: _masked(inner, texts) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(inner, texts) for inner in value]
    if isinstance(value, str) and value in texts:
        return {_QUOTE: texts.index(value)}
    if isinstance(value, str) and any(" " in text.strip() and text in value for text in texts):
        raise ValueError("litellm has worked one of the texts into another.")
    return value


def _unmasked(value: Any, texts: list[str]) -> Any:
    if isinstance(value, dict):
        return texts[value[_QUOTE]] if _QUOTE in value else {name: _unmasked(value[name], texts) for name in value}
    return [_unmasked(inner, texts) for inner in value] if isinstance(value, list) else value


def _folder() -> Path:
    return Path(os.environ.get("SPANWISE_CACHE_DIR") or platformdirs.user_cache_dir("spanwise")) / "litellm"


def _checksum(name: str, stored: bytes) -> bytes:
    return hashlib.sha256(name.encode() + stored).hexdigest().encode()


def _read(name: str) -> bytes | None:
    try:
        checksum, _, stored = (_folder() / f"{name}.answer").read_bytes().partition(b"\n")
    except OSError:
        return None
    return stored if checksum == _checksum(name, stored) else None


def _write(name: str, stored: bytes) -> None:
    """Another process that reads a half-written file finds that its checksum is wrong."""
    with suppress(OSError):
        folder = _folder()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / f"{name}.answer").write_bytes(_checksum(name, stored) + b"\n" + stored)
        if len(files := list(folder.glob("*.answer"))) > _MAX_FILES:
            for path in sorted(files, key=os.path.getmtime)[: -_MAX_FILES // 2]:
                path.unlink()
