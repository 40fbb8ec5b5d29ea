"""A store in a folder, which the processes of one machine can share."""

import errno
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from pathlib import Path
from typing import ParamSpec, TypeVar

from spanwise.stores.base import BlockingStore, Release
from spanwise.stores.outages import READ_PATIENCE, WRITE_PATIENCE, unavailable, wait_out
from spanwise.stores.protocol import RESERVED_FOLDER

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# Too many files are open, or a delete has just removed an empty folder. These come before any data is written.
_WORTH_RETRYING = (errno.EMFILE, errno.ENFILE, errno.ENOENT)
# These may come in the middle of an append, so it cannot be repeated.
_DISK_FAILURES = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EROFS, errno.ESTALE)


def _recover_from(error: Exception) -> bool:
    code = error.errno if isinstance(error, OSError) else None
    if code in _DISK_FAILURES:
        raise unavailable(error) from error
    return code in _WORTH_RETRYING


def _retried(patience: float) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    def decorate(operation: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @wraps(operation)
        def retried(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
            return wait_out(patience, lambda: operation(*arguments, **options), _recover_from)

        return retried

    return decorate


class DiskStore(BlockingStore):
    """A file for each key under the folder `path`, private to the user. Each change is on the disk when it returns."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if "://" in os.fspath(path):
            raise ValueError("DiskStore takes a folder. For a URL, use PostgresStore or RedisStore.")
        super().__init__()
        self._root = Path(path).expanduser().resolve()

    def _path(self, key: str) -> Path:
        path = (self._root / key).resolve()
        if not path.is_relative_to(self._root):
            raise ValueError(f"{key!r} leads outside the store's folder.")
        return path

    def _own_folder(self) -> Path:
        folder = self._path(RESERVED_FOLDER)
        _make_folder(folder)
        return folder

    @contextmanager
    def _file_lock(self, purpose: str, key: str, *, blocking: bool = True) -> Iterator[None]:
        from filelock import FileLock

        path = self._own_folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.{purpose}"
        with FileLock(path, thread_local=False, poll_interval=0.002, blocking=blocking):
            try:
                yield
            finally:
                # Safe while it is held: filelock starts again when the file that it has locked is gone.
                with suppress(OSError):
                    path.unlink()

    @_retried(READ_PATIENCE)
    def _read(self, key: str, offset: int) -> bytes | None:
        try:
            with open(self._path(key), "rb") as file:
                file.seek(offset)
                return file.read()
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            return None

    @_retried(WRITE_PATIENCE)
    def _write(self, key: str, data: bytes) -> None:
        path = self._path(key)
        descriptor, temporary = tempfile.mkstemp(dir=self._own_folder())
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(descriptor)
            _make_folder(path.parent)
            os.replace(temporary, path)
            _sync_folder(path.parent)
        finally:
            Path(temporary).unlink(missing_ok=True)

    @_retried(WRITE_PATIENCE)
    def _append(self, key: str, data: bytes, size: int | None) -> bool:
        path = self._path(key)
        with ExitStack() as open_files:
            with self._file_lock("append", key):
                size_now = path.stat().st_size if path.exists() else 0
                if size not in (None, size_now):
                    return False
                _make_folder(path.parent)
                file = open_files.enter_context(open(path, "ab", opener=_open_private))
                if not size_now:
                    # Before the data, since this opens the folder, and a retry must not append twice.
                    _sync_folder(path.parent)
                file.write(data)
                file.flush()
            # Outside the lock, so that the writers of one busy file share their wait for the disk.
            os.fsync(file.fileno())
        return True

    @_retried(WRITE_PATIENCE)
    def _delete(self, key: str) -> None:
        path = self._path(key)
        if path.is_file():
            with self._file_lock("append", key):
                path.unlink(missing_ok=True)
            _sync_folder(self._remove_empty(path.parent))

    def _remove_empty(self, folder: Path) -> Path:
        """A folder's name is part of a key, so it goes with the last key in it. Returns the first folder that stays."""
        with suppress(OSError):
            while folder != self._root:
                folder.rmdir()
                folder = folder.parent
        return folder

    @_retried(READ_PATIENCE)
    def _keys(self, prefix: str) -> list[str]:
        start = (self._root / prefix.rpartition("/")[0]).resolve()
        if not start.is_relative_to(self._root):
            return []
        # Compared as text first, since making and resolving a Path for every file is slow.
        beginning = str(start / prefix.rpartition("/")[2])
        paths = (
            os.path.join(folder, name) for folder, _, names in os.walk(start, onerror=_skip_folder) for name in names
        )
        found = (Path(path) for path in paths if path.startswith(beginning))
        inside = (path for path in found if path.resolve().is_relative_to(self._root))
        keys = (path.relative_to(self._root).as_posix() for path in inside)
        return [key for key in keys if not key.startswith(f"{RESERVED_FOLDER}/")]

    @_retried(READ_PATIENCE)
    def _try_lease(self, key: str) -> Release | None:
        lease = ExitStack()
        try:
            lease.enter_context(self._file_lock("lease", key, blocking=False))
        except TimeoutError:
            return None
        return lease.close


def _skip_folder(error: OSError) -> None:
    """`os.walk` would skip a folder on any error, and so give part of the keys when too many files are open."""
    if not isinstance(error, FileNotFoundError | NotADirectoryError | PermissionError):
        raise error


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        # Not `exist_ok`, which raises if one process makes the folder and another removes it at once.
        with suppress(FileExistsError):
            folder.mkdir(mode=0o700)
        _sync_folder(folder.parent)


def _sync_folder(folder: Path) -> None:
    """A new name survives a power cut only when its folder is synced too. Windows cannot open a folder."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
