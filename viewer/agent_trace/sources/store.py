"""The index of every trace loaded so far."""

from collections.abc import Iterable, Iterator

from agent_trace.dialects import scores
from agent_trace.sources.storage import Spool, Unreadable
from agent_trace.spans import Logs, Trace, ViewerError
from agent_trace.text import plural


class Store:
    def __init__(self) -> None:
        self.traces: dict[str, Trace] = {}
        self.logs: dict[str, Logs] = {}  # by trace id, since they may arrive before the spans
        self.has_scores = False
        self.stray_logs = 0  # GenAI events that name no trace
        self.spool = Spool()
        self.version = 0
        self.skipped = 0
        self.first_skip = ""
        self.notice = ""
        self.refused: list[str] = []  # why a file of a directory was not read to its end
        self.half_written: set[str] = set()
        self.unreadable = Unreadable()

    def skip(self, reason: str, source: str) -> None:
        self.skipped += 1
        self.first_skip = self.first_skip or f"{reason}, in {source}"

    @property
    def skipped_records(self) -> int:
        return self.skipped + len(self.half_written)

    @property
    def unread(self) -> list[str]:
        """The warnings which mean that spans may be missing."""
        warnings = [self.notice] if self.notice else []
        if self.refused:
            warnings.append(f"gave up on {plural(len(self.refused), 'file')} ({self.refused[0]})")
        if skipped := self.skipped_records:
            cause = self.first_skip or f"the last is incomplete, in {min(self.half_written.copy(), default='')}"
            warnings.append(f"skipped {plural(skipped, 'record')} ({cause})")
        return warnings

    @property
    def warnings(self) -> list[str]:
        warnings = self.unread
        if self.stray_logs:
            warnings.append(f"left out {plural(self.stray_logs, 'GenAI log record')} with no trace id")
        if problems := list(self.unreadable.problems.values()):
            warnings.append(f"could not read the content of {plural(len(problems), 'record')}: {problems[0]}")
        return warnings

    def _unjoined_events(self) -> Iterator[str]:
        """The name of each GenAI log record that is shown nowhere. A score needs only its trace."""
        for trace_id, by_span in self.logs.items():
            trace = self.traces.get(trace_id)
            for span_id, logs in by_span.items():
                if not (trace and span_id in trace.spans):
                    names = (log.event_name for log in logs if log.event_name.startswith("gen_ai."))
                    yield from (name for name in names if not (trace and name == scores.EVENT))

    @property
    def missing_spans(self) -> list[str]:
        """The warning, if log records tell of calls that have no span."""
        count = sum(name != scores.EVENT for name in self._unjoined_events())
        return [f"left out {plural(count, 'GenAI log record')} whose span is missing"] if count else []

    @property
    def final_warnings(self) -> list[str]:
        """For when all has been read. Until then, it is usual for a log record to be waiting for its span."""
        warnings = self.warnings + self.missing_spans
        if count := sum(name == scores.EVENT for name in self._unjoined_events()):
            warnings.append(f"left out {plural(count, 'score')} whose trace is missing")
        return warnings

    def runs_with(self, trace: Trace) -> list[Trace]:
        """The traces of its conversation, oldest first."""
        others = list(self.traces.values()) if trace.conversation else []
        return _oldest_first(each for each in others if each.conversation == trace.conversation) or [trace]

    def select(self, wanted: str | None) -> list[Trace]:
        """Traces, oldest first: all of them, the `last`, or the one whose id starts with `wanted`."""
        traces = _oldest_first(self.traces.values())
        if wanted is None:
            return traces
        prefix = wanted.lower().removeprefix("0x")
        if prefix == "last":
            return traces[-1:]
        found = [trace for trace in traces if trace.trace_id.startswith(prefix)]
        if len(found) != 1:
            problem = f"{len(found)} trace ids start" if found else "no trace id starts"
            raise ViewerError(f"{problem} with {wanted!r}. The newest: {newest_ids(found or traces)}")
        return found


def _oldest_first(traces: Iterable[Trace]) -> list[Trace]:
    return sorted(traces, key=lambda trace: (trace.start, trace.trace_id))


def newest_ids(traces: list[Trace]) -> str:
    return ", ".join(trace.trace_id for trace in traces[:-4:-1])
