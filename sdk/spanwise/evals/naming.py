"""An evaluation's folder, which holds the results of one version at a time."""

import json
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from spanwise.tracing.directory import prepare_folder

DEFAULT_DIRECTORY = ".evals"
# The viewer does not read a file whose name starts with a dot.
_VERSION_FILE = ".version.json"
_EARLIER_FOLDER = ".earlier"


def check_name(name: object) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w.+=-]{0,99}", name)):
        raise ValueError(f"name becomes a folder, so it must be letters, digits, '_', '.' and '-', not {name!r:.120}.")


def has_runs(folder: Path) -> bool:
    return any(folder.glob("*.otlp.jsonl"))


@contextmanager
def claimed(folder: Path, version: dict[str, str], *, resume: bool) -> Iterator[Path | None]:
    """Lock the folder, and make it ready for this version. Yields where earlier results were moved, or None.

    `version` has a digest of each part, such as the instructions or the cases.
    """
    prepare_folder(folder.parent)
    lock = FileLock(folder.parent / f".{folder.name}.lock", thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise ValueError(f"Another evaluation is writing to {folder}. Wait for it, or choose another name.") from None
    try:
        yield _make_ready(folder, version, resume)
    finally:
        lock.release()


def _make_ready(folder: Path, version: dict[str, str], resume: bool) -> Path | None:
    version_file, moved_to = folder / _VERSION_FILE, None
    if not version_file.exists():
        if folder.exists() and any(path.name != ".gitignore" for path in folder.iterdir()):
            raise ValueError(f"{folder} holds something other than an evaluation. Choose another name.")
    elif has_runs(folder) and resume:
        stored = json.loads(version_file.read_text())
        if changed := [part for part in version if version[part] != stored.get(part)]:
            raise ValueError(
                f"{folder} cannot be resumed, since these have changed: {', '.join(changed)}. "
                "Choose another name, or start again without resuming."
            )
        return None
    elif has_runs(folder):
        # Kept, since they were paid for, and may be somebody's baseline.
        stamp = f"{time.strftime('%Y%m%dT%H%M%S')}-{uuid.uuid4().hex[:4]}"
        moved_to = folder.parent / _EARLIER_FOLDER / f"{folder.name}-{stamp}"
        prepare_folder(moved_to.parent)
        folder.rename(moved_to)
    prepare_folder(folder)
    version_file.write_text(json.dumps(version))
    return moved_to
