"""The trace directory: finished spans, spans that are still open, and scores. docs/trace-format.md has the format."""

import os
import re
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span

from spanwise.tracing.destination import Cargo, Destination, Unavailable
from spanwise.tracing.export_queue import ExportQueue, is_exported
from spanwise.tracing.otlp_json import encode_line, encode_scores_line

MAX_FILE_BYTES = 16_000_000
MAX_DIRECTORY_BYTES = 512_000_000
UNFINISHED_AFTER_NS = 500_000_000
_SPANS_PER_LINE = 200
_OUR_FILE = re.compile(r"\d{8}T\d{6}-\d+-[0-9a-f]{8}\.(otlp|unfinished|scores)\.jsonl")


def prepare_folder(folder: Path) -> None:
    """Make a folder for traces, private to this user and hidden from git."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Only an empty folder is hidden, since other files would be hidden too. A full disk can leave an empty .gitignore.
    if all(path.name == ".gitignore" and not path.stat().st_size for path in folder.iterdir()):
        (folder / ".gitignore").write_text("*\n")


class TraceFile:
    """A file that only this process appends to. It is opened for each write, so deleting it does no harm."""

    def __init__(self, directory: Path, suffix: str) -> None:
        started = time.strftime("%Y%m%dT%H%M%S", time.gmtime())
        self.path = directory / f"{started}-{os.getpid()}-{os.urandom(4).hex()}.{suffix}.jsonl"
        self.size = 0

    def append(self, line: bytes) -> None:
        """Write one line, whole or not at all, so that it can be written again."""
        try:
            self.size = self.path.stat().st_size
        except FileNotFoundError:
            self.size = 0
            prepare_folder(self.path.parent)
        try:
            with open(self.path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(line)
        except OSError:
            with suppress(OSError):
                os.truncate(self.path, self.size)
            raise
        self.size += len(line)


class DirectoryDestination(Destination):
    max_batch_spans = _SPANS_PER_LINE

    def __init__(self, directory: Path, cargo: Cargo) -> None:
        self.name, self.cargo = str(directory), cargo
        self._directory = directory
        self._file: TraceFile | None = None

    def after_fork(self) -> None:
        self._file = None

    def send(self, spans: Sequence[ReadableSpan]) -> None:
        holds_spans = self.cargo == "spans"
        try:
            if self._file is None or self._file.size > MAX_FILE_BYTES:
                self._file = TraceFile(self._directory, "otlp" if holds_spans else "scores")
                self._delete_oldest()
            self._file.append(encode_line(spans) if holds_spans else encode_scores_line(spans))
        except OSError as error:
            raise Unavailable(error.strerror or str(error)) from None

    def _delete_oldest(self) -> None:
        files = []
        for path in self._directory.glob("*.jsonl"):
            if _OUR_FILE.fullmatch(path.name):
                with suppress(FileNotFoundError):
                    status = path.stat()
                    files.append((status.st_mtime, status.st_size, path))
        total = MAX_FILE_BYTES
        for _, size, path in sorted(files, reverse=True):
            total += size
            if total > MAX_DIRECTORY_BYTES:
                path.unlink(missing_ok=True)


class DirectoryProcessor(ExportQueue):
    """Writes spans to a trace directory, including those that stay open for long."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        super().__init__(DirectoryDestination(directory, "spans"))

    def _reset(self) -> None:
        super()._reset()
        # Weak, so that a span which its owner forgot to end is not kept for ever.
        self._open: dict[int, weakref.ref[Span]] = {}
        self._written: set[int] = set()
        self._file: TraceFile | None = None
        self._min_age = UNFINISHED_AFTER_NS

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        super().on_start(span, parent_context)
        if is_exported(span):
            self._open[span.context.span_id] = weakref.ref(span)

    def on_end(self, span: ReadableSpan) -> None:
        super().on_end(span)
        self._open.pop(span.context.span_id, None)

    def _run_round(self) -> bool:
        # Taken first, so that a span leaves the unfinished file only after it is in the finished one.
        still_open = self._open.copy()
        if not super()._run_round():
            return False
        # These are only previews. The finished spans' writer meets the same faults, and reports them.
        with suppress(Exception):
            self._write_unfinished(still_open)
        return True

    def _write_unfinished(self, still_open: dict[int, weakref.ref[Span]]) -> None:
        started_before = time.time_ns() - self._min_age
        spans: dict[int, Span] = {}
        for span_id, reference in still_open.items():
            if (span := reference()) is None:
                self._open.pop(span_id, None)
            elif (span.start_time or 0) <= started_before:
                spans[span_id] = span
        self._written &= spans.keys()
        # The file is replaced once all its spans have ended, or it has grown too large for those still open.
        size_limit = MAX_FILE_BYTES * (1 + len(spans) // 1000)
        outdated = None
        if self._file and (not self._written or self._file.size > size_limit):
            outdated, self._file, self._written = self._file, None, set()
        new = [span for span_id, span in spans.items() if span_id not in self._written and not span.end_time]
        try:
            for start in range(0, len(new), _SPANS_PER_LINE):
                self._file = self._file or TraceFile(self.directory, "unfinished")
                self._file.append(encode_line(new[start : start + _SPANS_PER_LINE]))
            if self._file:
                os.utime(self._file.path)
                self._written.update(spans)
        except OSError:
            self._written.clear()
        if outdated:
            outdated.path.unlink(missing_ok=True)

    def begin_last_round(self) -> None:
        self._min_age = 0
        super().begin_last_round()
