"""A store in a folder, which the processes of one machine can share."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from spanwise.stores.base import BlockingStore, Release
from spanwise.stores.protocol import RESERVED_FOLDER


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

    def _read(self, key: str, offset: int) -> bytes | None:
        try:
            with open(self._path(key), "rb") as file:
                file.seek(offset)
                return file.read()
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            return None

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

    def _append(self, key: str, data: bytes, size: int | None) -> bool:
        path = self._path(key)
        _make_folder(path.parent)
        with ExitStack() as open_files:
            with self._file_lock("append", key):
                size_now = path.stat().st_size if path.exists() else 0
                if size not in (None, size_now):
                    return False
                file = open_files.enter_context(open(path, "ab", opener=_open_private))
                file.write(data)
                file.flush()
            # Outside the lock, so that the writers of one busy file share their wait for the disk.
            os.fsync(file.fileno())
        if not size_now:
            _sync_folder(path.parent)
        return True

    def _delete(self, key: str) -> None:
        path = self._path(key)
        if path.is_file():
            with self._file_lock("append", key):
                path.unlink(missing_ok=True)
            _sync_folder(path.parent)

    def _keys(self, prefix: str) -> list[str]:
        start = (self._root / prefix.rpartition("/")[0]).resolve()
        if not start.is_relative_to(self._root):
            return []
        # Compared as text first, since making and resolving a Path for every file is slow.
        beginning = str(start / prefix.rpartition("/")[2])
        paths = (os.path.join(folder, name) for folder, _, names in os.walk(start) for name in names)
        found = (Path(path) for path in paths if path.startswith(beginning))
        inside = (path for path in found if path.resolve().is_relative_to(self._root))
        keys = (path.relative_to(self._root).as_posix() for path in inside)
        return [key for key in keys if not key.startswith(f"{RESERVED_FOLDER}/")]

    def _try_lease(self, key: str) -> Release | None:
        lease = ExitStack()
        try:
            lease.enter_context(self._file_lock("lease", key, blocking=False))
        except TimeoutError:
            return None
        return lease.close


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)
        _sync_folder(folder.parent)


def _sync_folder(folder: Path) -> None:
    """A new name survives a power cut only when its folder is synced too. Windows cannot open a folder."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
