"""Traces for scripts."""

import os
import warnings

from agent_trace.analysis.runs import Run
from agent_trace.analysis.selection import Selection
from agent_trace.sources.files import BytesSource
from agent_trace.sources.loader import DEFAULT_DIRECTORY, Loader


def load(*paths: str | os.PathLike[str], where: str | None = None) -> list[Run]:
    """Read traces of any SDK, and return one read-only `Run` for each, oldest first.

    Args:
        paths: Files or directories of spans and log records, in any format that `agent-trace` opens. The default is
            `.traces`.
        where: A filter, as for `--where`, such as `"status:error since:1h"`.

    Raises:
        ViewerError: If a path does not exist, the paths hold no trace at all, or the filter is not understood.

    A damaged record is skipped with a `UserWarning`, here or when its content is first read.
    """
    selection = Selection(where)
    return _runs(Loader([os.fspath(path) for path in paths] or [DEFAULT_DIRECTORY]), selection)


def loads(data: bytes, *, where: str | None = None) -> list[Run]:
    """`load`, for the bytes that a file would hold, such as the body of an OTLP request."""
    loader = Loader()
    loader.sources.append(BytesSource(data, loader.store))
    return _runs(loader, Selection(where))


def _runs(loader: Loader, selection: Selection) -> list[Run]:
    store = loader.load()
    runs = [Run(trace) for trace in selection.traces(store.select(None))]
    # Scores of other traces go unmentioned, since a script often reads one file with a directory of all scores.
    for warning in store.warnings + store.missing_spans:
        warnings.warn(warning, stacklevel=3)
    store.unreadable.tell = warnings.warn
    return runs
