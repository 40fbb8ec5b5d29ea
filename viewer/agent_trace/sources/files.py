"""Files, directories and pipes, followed as they grow, rotate and vanish."""

import os
import re
import select
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from agent_trace.sources.reader import CHUNK, Reader
from agent_trace.sources.storage import HeldBytes, OpenFile
from agent_trace.sources.store import Store
from agent_trace.spans import ViewerError

TRACE_FILE = re.compile(r"[^.].*\.(jsonl?|ndjson|pb|binpb)([.-][\d-]+)?(\.gz)?", re.IGNORECASE)
# Larger files stay open and are read in place. Smaller ones are copied, or thousands would use up the descriptors.
_IN_PLACE_BYTES = 8 * 2**20


class _Followed:
    """One file, and how far it has been read. `seen` is its size and modification time when it was last read."""

    def __init__(self, file: IO[bytes], size: int, store: Store) -> None:
        kept_open = OpenFile(os.dup(file.fileno())) if size >= _IN_PLACE_BYTES else None
        self.reader = Reader(file.name, store, kept_open)
        self.earlier: list[Reader] = []  # the readers of what the file held before it was rewritten
        self.path = Path(file.name)
        self.position = 0
        self.seen = (-1, -1)
        self._digest = hash(b"")

    def _tail_digest(self, file: IO[bytes]) -> int:
        size = min(self.position, 4096)
        return hash(os.pread(file.fileno(), size, self.position - size))

    def continues_in(self, file: IO[bytes]) -> bool:
        """False once the file was truncated or rewritten, or its inode reused for another."""
        return self._tail_digest(file) == self._digest

    def read(self, file: IO[bytes]) -> Iterator[int]:
        file.seek(self.position)
        while data := file.read(CHUNK):
            self.position += len(data)
            self._digest = self._tail_digest(file)
            self.reader.feed(data)
            yield len(data)
        self.reader.feed(b"")


class FileSource:
    """A file, or the trace files directly inside a directory, which need not exist yet."""

    def __init__(self, path: Path, store: Store) -> None:
        self.name = str(path)
        self._path = path
        self._store = store
        self._followed: dict[tuple[int, int], _Followed] = {}
        self._refused: set[Path] = set()
        self._gone: list[_Followed] = []

    def _files(self) -> list[tuple[Path, os.stat_result]]:
        paths = [self._path]
        if self._path.is_dir():
            paths = [path for path in self._path.iterdir() if TRACE_FILE.fullmatch(path.name)]
        found = []
        for path in paths:
            try:
                found.append((path, path.stat()))
            except FileNotFoundError:
                continue
        files = [(path, status) for path, status in found if stat.S_ISREG(status.st_mode)]
        return sorted(files, key=lambda each: -each[1].st_mtime_ns)

    def poll(self, wait: bool) -> Iterator[float]:
        files = self._files()
        done, total = 0, sum(status.st_size for _, status in files)
        for path, status in files:
            if path in self._refused:
                continue
            try:
                for size in self._read(path, status):
                    done += size
                    yield min(done / max(total, 1), 1)
            except FileNotFoundError:
                continue
            except (ViewerError, OSError) as error:
                self._refused.add(path)
                if path == self._path:
                    raise
                self._store.refused.append(str(error))
        if self._release_deleted({(status.st_dev, status.st_ino) for _, status in files}):
            yield from self.poll(wait)

    def _release_deleted(self, present: set[tuple[int, int]]) -> bool:
        """A directory's traces go with their files. Those of a file that was named stay, since it may rotate.

        True if other files must be read again, because they hold spans that the deleted ones had too.
        """
        deleted = [key for key, each in self._followed.items() if key not in present and each.path != self._path]
        self._gone += map(self._followed.pop, deleted)
        remaining = len(self._followed)
        while self._gone:
            gone = self._gone.pop()
            for reader in (*gone.earlier, gone.reader):
                reader.release()
                if overridden := reader.stream.overrides:
                    again = [key for key, each in self._followed.items() if each.reader.stream in overridden]
                    self._gone += map(self._followed.pop, again)
        return len(self._followed) < remaining

    def _read(self, path: Path, status: os.stat_result) -> Iterator[int]:
        # Keyed by inode, so that a file renamed by rotation is not read twice.
        identity, seen = (status.st_dev, status.st_ino), (status.st_size, status.st_mtime_ns)
        followed = self._followed.get(identity)
        if followed and followed.seen == seen:
            followed.path = path
            return
        with path.open("rb") as file:
            if not followed or not followed.continues_in(file):
                before = followed
                followed = self._followed[identity] = _Followed(file, status.st_size, self._store)
                if before and before.path == path:
                    followed.earlier = [*before.earlier, before.reader]
                elif before:  # a new file has the inode of a deleted one
                    self._gone.append(before)
            followed.path, followed.reader.stream.last_written = path, status.st_mtime_ns
            yield from followed.read(file)
            followed.seen = seen


class BytesSource:
    """What a script has in memory."""

    name = "the bytes given"

    def __init__(self, data: bytes, store: Store) -> None:
        self._data, self._store = data, store

    def poll(self, wait: bool) -> Iterator[float]:
        reader = Reader(self.name, self._store, HeldBytes(self._data))
        reader.feed(self._data)
        reader.feed(b"")
        yield 1


class PipeSource:
    """Standard input, or any other stream that can be read only once."""

    def __init__(self, name: str, descriptor: int, store: Store) -> None:
        self.name = name
        self._descriptor = descriptor
        self._reader = Reader(name, store)
        self._ended = False

    def poll(self, wait: bool) -> Iterator[float]:
        while not self._ended and (wait or select.select([self._descriptor], [], [], 0.05)[0]):
            data = os.read(self._descriptor, CHUNK)
            self._ended = True  # stays so if the reader refuses the data
            self._reader.stream.last_written = time.time_ns()
            self._reader.feed(data)
            self._ended = not data
            yield 0
        if not self._ended:
            self._reader.feed(b"")
