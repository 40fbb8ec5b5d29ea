"""Filling a store from its sources: once for a report, or on and on for the screen."""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from agent_trace.sources.files import FileSource, PipeSource
from agent_trace.sources.store import Store
from agent_trace.spans import ViewerError

DEFAULT_DIRECTORY = ".traces"
POLL_SECONDS = 0.25
HOW_TO_PRODUCE = """\
To produce some:
  spanwise demo                  runs a small team of agents, with no key
  spanwise.configure_tracing()   writes your program's spans under .traces/
  agent-trace --listen           receives OTLP from any SDK (4318 and 4317)
Files may hold OTLP JSON or protobuf, Jaeger JSON, or console exporter text."""


class Source(Protocol):
    name: str

    def poll(self, wait: bool) -> Iterator[float]:
        """Read what is new, yielding the share done now and then. With `wait`, read a pipe to its end."""


class Loader:
    def __init__(self, paths: Sequence[str] = ()) -> None:
        self.store = Store()
        self.sources: list[Source] = [self._source(path) for path in paths]
        self.progress: float | None = 0.0
        self.problem = ""
        self._stop = threading.Event()

    def _source(self, name: str) -> Source:
        if name == "-":
            return PipeSource("standard input", os.dup(0), self.store)
        path = Path(name)
        if not path.exists() and name != DEFAULT_DIRECTORY:
            raise ViewerError(f"{name}: no such file or directory")
        if path.is_fifo() or path.is_char_device():
            return PipeSource(name, os.open(path, os.O_RDONLY), self.store)
        return FileSource(path, self.store)

    @property
    def name(self) -> str:
        return ", ".join(source.name for source in self.sources)

    def load(self, first_only: bool = False) -> Store:
        """Read everything there is now, or only up to the first span. It is an error to find none."""
        for source in self.sources:
            for _ in source.poll(wait=True):
                if first_only and self.store.traces:
                    return self.store
        if not self.store.traces:
            damage = "".join(f": {warning}" for warning in self.store.warnings)
            if self.store.logs:
                raise ViewerError(f"no traces in {self.name}, only log records{damage}. Name the file of spans too.")
            raise ViewerError(f"no traces in {self.name}{damage}.\n{HOW_TO_PRODUCE}")
        return self.store

    def start(self) -> None:
        threading.Thread(target=self._follow, name="loader", daemon=True).start()

    def stop(self) -> None:
        self._stop.set()

    def _follow(self) -> None:
        while True:
            began = time.thread_time()
            for done, source in enumerate(self.sources):
                try:
                    for share in source.poll(wait=False):
                        if self._stop.is_set():
                            return
                        if self.progress is not None:
                            self.progress = (done + share) / len(self.sources)
                except (ViewerError, OSError) as error:
                    self.problem = f"{error} (at {time.strftime('%H:%M:%S')})"
            self.progress = None
            # A directory of thousands of files is costly to look through, so it is looked at less often.
            if self._stop.wait(min(max(POLL_SECONDS, 10 * (time.thread_time() - began)), 4 * POLL_SECONDS)):
                return
