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

from spanwise.models.litellm import loader, questions
from spanwise.models.litellm.questions import Json

_MAX_FILES = 1000
_MAX_IN_MEMORY = 1000
# platformdirs raises RuntimeError for a user who has no home folder.
_FOLDER_ERRORS = (OSError, RuntimeError)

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
    """A hash of all that the answer depends on. None if the answer cannot be remembered."""
    # litellm takes defaults, such as thinking budgets, from these variables.
    variables = {name for name in os.environ if name.startswith(("LITELLM_", "DEFAULT_"))}
    set_by_our_import = {"LITELLM_MODE", "LITELLM_OFFLINE_MODE", *loader.OFFLINE_VARIABLES}
    settings = {name: os.environ.get(name) for name in variables - set_by_our_import}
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
    """Every string in a JSON value, its objects' keys included."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for inner in value.items() if isinstance(value, dict) else value:
            yield from _texts(inner)


def _masked(value: Any, texts: list[str]) -> Any:
    """The answer with each of the question's `texts` replaced by its position, since options can hold anything.

    A key may be such a text too, so an object becomes a list of pairs.
    """
    if isinstance(value, dict):
        return {"pairs": _masked(list(value.items()), texts)}
    if isinstance(value, list | tuple):
        return [_masked(inner, texts) for inner in value]
    if isinstance(value, str) and value in texts:
        return {"text": texts.index(value)}
    if isinstance(value, str) and any(" " in text.strip() and text in value for text in texts):
        raise ValueError("A phrase of the question is part of a longer text in the answer, so it cannot be masked.")
    return value


def _unmasked(value: Any, texts: list[str]) -> Any:
    if isinstance(value, dict):
        return dict(_unmasked(value["pairs"], texts)) if "pairs" in value else texts[value["text"]]
    if isinstance(value, list):
        return [_unmasked(inner, texts) for inner in value]
    return value


def _folder() -> Path:
    import platformdirs

    return Path(os.environ.get("SPANWISE_CACHE_DIR") or platformdirs.user_cache_dir("spanwise")) / "litellm"


def _checksum(name: str, stored: bytes) -> bytes:
    return hashlib.sha256(name.encode() + stored).hexdigest().encode()


def _read(name: str) -> bytes | None:
    try:
        checksum, _, stored = (_folder() / f"{name}.answer").read_bytes().partition(b"\n")
    except _FOLDER_ERRORS:
        return None
    return stored if checksum == _checksum(name, stored) else None


def _write(name: str, stored: bytes) -> None:
    """Another process that reads a half-written file finds that its checksum is wrong."""
    with suppress(*_FOLDER_ERRORS):
        folder = _folder()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / f"{name}.answer").write_bytes(_checksum(name, stored) + b"\n" + stored)
        files = list(folder.glob("*.answer"))
        if len(files) > _MAX_FILES:
            newest_first = sorted(files, key=os.path.getmtime, reverse=True)
            for path in newest_first[_MAX_FILES // 2 :]:
                path.unlink()
