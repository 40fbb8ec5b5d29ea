"""Load time, memory and key latency of agent-trace, beside otel-tui if that is on PATH. Linux only.

python benchmarks/viewer/run.py [load] [million] [reports] [keys]
"""

import os
import pty
import select
import shutil
import statistics
import subprocess
import sys
import tempfile
import termios
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import workloads

ROUNDS = 5
KEY_ROUNDS = REPORT_ROUNDS = 3
VIEWER = [sys.executable, "-m", "agent_trace"]
OTEL_TUI = "otel-tui --host 127.0.0.1 --http 24518 --grpc 24517 --disable-internal-metrics --from-json-file"
TREE_KEYS = "jjjjjkk\x04\x04\x15Gkkgj  hl231ccmmwwzz-+ffF\r\r"
MESSAGE_KEYS = "j231kjjk"
READING_KEYS = "jjj\x04\x04\x04\x15Gg"


class Terminal:
    """A program on a 200x60 pseudo-terminal."""

    def __init__(self, process: subprocess.Popen[bytes], descriptor: int) -> None:
        self.started = time.perf_counter()
        self._process, self._descriptor = process, descriptor
        self._output = bytearray()

    def read(self, timeout: float) -> bool:
        if select.select([self._descriptor], [], [], timeout)[0]:
            self._output += os.read(self._descriptor, 2**20)
            return True
        if self._process.poll() is not None:
            raise ChildProcessError(f"exit status {self._process.returncode}")
        return False

    def wait_for(self, text: str) -> float:
        while text.encode() not in self._output:
            self.read(1)
            if time.perf_counter() - self.started > 300:
                raise TimeoutError(f"{text!r} never appeared")
        return time.perf_counter() - self.started

    def _cpu_ticks(self) -> int:
        return sum(map(int, Path(f"/proc/{self._process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]))

    def wait_until_idle(self, quiet: float = 1.0) -> float:
        """When the program last used more than a fifth of a core."""
        busy_at = time.perf_counter()
        while (now := time.perf_counter()) - busy_at < quiet:
            ticks = self._cpu_ticks()
            while time.perf_counter() - now < 0.1:
                self.read(0.02)
            if self._cpu_ticks() - ticks > 2:
                busy_at = time.perf_counter()
        return busy_at - self.started

    def peak_megabytes(self) -> float:
        return int(Path(f"/proc/{self._process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024

    def press(self, key: str) -> float:
        """Milliseconds from a key to the frame that answers it."""
        self.wait_until_idle(0.15)
        pressed = time.perf_counter()
        os.write(self._descriptor, key.encode())
        if not self.read(5):
            raise TimeoutError(f"{key!r} changed nothing")
        return (time.perf_counter() - pressed) * 1000


@contextmanager
def launch(command: list[str]) -> Iterator[Terminal]:
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (60, 200))
    environment = {**os.environ, "TERM": "xterm-256color"}
    with subprocess.Popen(command, env=environment, preexec_fn=lambda: os.login_tty(theirs)) as process:
        try:
            yield Terminal(process, ours)
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def load(folder: Path, spans: int, rounds: int, with_peer: bool) -> None:
    path = workloads.many_traces(folder / f"{spans:,} spans.jsonl", spans)
    programs = {"agent-trace": (VIEWER, "planner")}
    if with_peer and shutil.which("otel-tui"):
        programs["otel-tui"] = (OTEL_TUI.split(), workloads.SERVICE)
    results: dict[str, list[tuple[float, float, float]]] = {name: [] for name in programs}
    for _ in range(rounds):
        for name, (command, first_row) in programs.items():
            with launch([*command, str(path)]) as terminal:
                try:
                    first, loaded = terminal.wait_for(first_row), terminal.wait_until_idle()
                    results[name].append((first, loaded, terminal.peak_megabytes()))
                    if command is VIEWER:  # it kept every trace
                        terminal.wait_for(f" {-(-spans // workloads.SPANS_PER_TRACE):,} traces")
                except ChildProcessError as crash:
                    print(f"{name} crashed, so this round is left out: {crash}")
    for name, rows in filter(lambda entry: entry[1], results.items()):
        first, loaded, peak = map(statistics.median, zip(*rows, strict=True))
        print(f"{path.stem} ({path.stat().st_size / 1e6:.0f} MB), {name}: ", end="")
        print(f"first rows {first:.2f} s, loaded {loaded:.2f} s, peak {peak:.0f} MB ({len(rows)} rounds)")


def reports(folder: Path, spans: int) -> None:
    """CPU time, since these never wait. Showing one trace costs only the reading of them all."""
    path = str(workloads.many_traces(folder / f"{spans:,} spans.jsonl", spans))
    one = str(workloads.one_trace(folder / "5,000 spans.jsonl", 5000))
    filters = ("tool:missing", "status:error", "cost>1", "missing", "attr:tenant=acme")
    commands = [["show", path, "--trace", "last"], ["stats", path], *(["list", path, "--where", f] for f in filters)]
    results: dict[str, list[tuple[float, float]]] = {}
    for _ in range(REPORT_ROUNDS):
        for command in [*commands, ["export", one, "--format", "html"]]:
            with subprocess.Popen([*VIEWER, *command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
                _, status, used = os.wait4(process.pid, 0)
            if status:
                raise ChildProcessError(f"{command} failed")
            name = " ".join(command).replace(f"{folder}/", "")
            results.setdefault(name, []).append((used.ru_utime + used.ru_stime, used.ru_maxrss / 1024))
    for name, rows in results.items():
        seconds, peak = map(statistics.median, zip(*rows, strict=True))
        print(f"{name}: {seconds:.2f} s of CPU, peak {peak:.0f} MB")


def keys(path: Path, sequence: str) -> None:
    openings, times = [], []
    for _ in range(KEY_ROUNDS):
        with launch([*VIEWER, str(path)]) as terminal:
            openings.append(terminal.wait_for("gpt-4.1-mini"))
            terminal.wait_until_idle()
            times += [(terminal.press(key), key) for key in sequence]
    opened = statistics.median(openings)
    slowest = ", ".join(f"{key!r} {took:.0f} ms" for took, key in sorted(times, reverse=True)[:4])
    median, over = statistics.median(took for took, _ in times), sum(took >= 50 for took, _ in times)
    print(f"{path.stem}: open {opened:.2f} s; {len(times)} keys, median {median:.0f} ms, {over} over 50 ms ({slowest})")


def main(parts: list[str]) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # With compiled bytecode, as an installed package has.
        os.environ.update(PYTHONPYCACHEPREFIX=name, PYTHONDONTWRITEBYTECODE="")
        with launch([*VIEWER, str(workloads.many_traces(folder / "warm-up.jsonl", 1))]) as terminal:
            terminal.wait_for("researcher")
        if "load" in parts:
            load(folder, 100_000, ROUNDS, with_peer=True)
        if "million" in parts:
            load(folder, 1_000_000, 1, with_peer=False)
        if "reports" in parts:
            reports(folder, 1_000_000)
        if "keys" in parts:
            keys(workloads.one_trace(folder / "one trace of 50,000 spans.jsonl", 50_000), TREE_KEYS)
            keys(workloads.large_message(folder / "a 5 MB message.jsonl", 5_000_000), f"{MESSAGE_KEYS}\r{READING_KEYS}")


if __name__ == "__main__":
    main(sys.argv[1:] or ["load", "million", "reports", "keys"])
