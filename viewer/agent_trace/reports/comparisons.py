"""A comparison of two sets of runs, as text and as JSON."""

import re
import shlex
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

from msgspec.structs import asdict

from agent_trace import text
from agent_trace.analysis.comparison import CONFIDENCE, Comparison, Flip, ScoreChange
from agent_trace.analysis.runs import Run
from agent_trace.pages.blocks import width_of
from agent_trace.spans import SECOND

_LISTED_FLIPS = 5
# The id of a case that nobody named: a digest, or the id of the trace that it was exported from.
_GENERATED_ID = re.compile(r"[0-9a-f]{12}|[0-9a-f]{32}")


def lines(compared: Comparison) -> Iterator[str]:
    sets = {"A": compared.before, "B": compared.after}
    yield from _table([mark, runs.path, text.plural(len(runs.samples), "run")] for mark, runs in sets.items())
    yield ""
    joint = "joint " if len(compared.changes) > 1 else ""
    header = ["score", "A", "B", "change", f"{joint}{CONFIDENCE:.0%} interval", "cases", ""]
    rows = [header, *map(_score_row, compared.changes), [""], ["each run", "A", "B", "change"], *_run_rows(compared)]
    yield from _table(rows, numbers=range(1, 6))
    for change in compared.changes:
        yield from _flip_lines(compared, change)
    yield ""
    yield from (f"Note: {text.one_line(note, 400)}" for note in compared.notes)
    yield from (f"Missing: {text.one_line(gap, 400)}" for gap in compared.gaps)
    yield _verdict(compared)


def _table(rows: Iterable[Sequence[str]], numbers: Container[int] = ()) -> Iterator[str]:
    """The columns whose positions are in `numbers` are aligned to the right."""
    listed = list(rows)
    widths = [max(map(_width, column)) for column in zip_longest(*listed, fillvalue="")]
    for row in listed:
        padding = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=False)]
        yield "  ".join(padding[at] + cell if at in numbers else cell + padding[at] for at, cell in enumerate(row))


def _width(cell: str) -> int:
    return width_of([(cell, "")])


def _score_row(change: ScoreChange) -> list[str]:
    interval = " to ".join(f"{end:+.3f}" for end in change.interval) if change.interval else "too few cases"
    figures = [f"{change.before:.3f}", f"{change.after:.3f}", f"{change.after - change.before:+z.3f}"]
    return [text.one_line(change.name, 64), *figures, interval, f"{change.cases:,}", change.verdict]


def _run_rows(compared: Comparison) -> Iterator[list[str]]:
    before, after = compared.per_run
    if before.failed or after.failed:
        yield ["failed", f"{before.failed:.1%}", f"{after.failed:.1%}"]
    mark = "~" if before.cost_is_estimate or after.cost_is_estimate else ""
    figures: list[tuple[str, float | None, float | None, Callable[[float], str]]] = [
        ("time", before.duration, after.duration, text.duration),
        ("tokens", before.tokens, after.tokens, lambda tokens: text.count(round(tokens))),
        ("cost", before.cost, after.cost, lambda cost: mark + text.dollars(cost)),
    ]
    for name, old, new, show in figures:
        if old is not None or new is not None:
            change = f"{new / old - 1:+z.0%}" if old and new is not None else ""
            yield [name, *("" if each is None else show(each) for each in (old, new)), change]


def _flip_lines(compared: Comparison, change: ScoreChange) -> Iterator[str]:
    fell = [flip for flip in change.flips if flip.after < flip.before]
    rose = [flip for flip in reversed(change.flips) if flip.after > flip.before]
    for verb, flips in (("fell", fell), ("rose", rose)):
        if not flips:
            continue
        yield ""
        yield f"{text.one_line(change.name, 64)} {verb} in {text.plural(len(flips), 'case')}"
        yield from _table(
            ["", _label(flip), f"{flip.before:.3g} → {flip.after:.3g}", _diff(compared, flip, 8)]
            for flip in flips[:_LISTED_FLIPS]
        )
        if len(flips) > _LISTED_FLIPS:
            yield f"  and {len(flips) - _LISTED_FLIPS:,} more, which --json lists"


def _label(flip: Flip) -> str:
    asked = Run(flip.before_trace).input if _GENERATED_ID.fullmatch(flip.case) else None
    return text.one_line(asked or flip.case, 24)


def _diff(compared: Comparison, flip: Flip, digits: int = 32) -> str:
    before = f"{compared.before.path}@{flip.before_trace.trace_id[:digits]}"
    after = f"{compared.after.path}@{flip.after_trace.trace_id[:digits]}"
    return shlex.join(["agent-trace", "diff", before, after])


def _verdict(compared: Comparison) -> str:
    if compared.worse:
        return f"B is worse than A in {text.one_line(', '.join(compared.worse), 400)}."
    if compared.gaps:
        return "B cannot pass while anything is missing."
    if better := [change.name for change in compared.changes if change.verdict == "better"]:
        return f"B is better than A in {text.one_line(', '.join(better), 400)}, and not clearly worse in anything."
    return "No difference is beyond noise. The intervals show what these cases cannot rule out."


def document(compared: Comparison) -> dict[str, Any]:
    before, after = (
        {"path": runs.path, "runs": len(runs.samples), **asdict(means), "duration": means.duration / SECOND}
        for runs, means in zip((compared.before, compared.after), compared.per_run, strict=True)
    )
    return {
        "worse": compared.worse,
        "missing": compared.gaps,
        "notes": compared.notes,
        "cases": len(compared.pairs),
        "before": before,
        "after": after,
        "scores": {change.name: _score_document(compared, change) for change in compared.changes},
    }


def _score_document(compared: Comparison, change: ScoreChange) -> dict[str, Any]:
    return {
        "cases": change.cases,
        "before": change.before,
        "after": change.after,
        "difference": change.after - change.before,
        "interval": change.interval,
        "verdict": change.verdict,
        "flipped": [_flip_document(compared, flip) for flip in change.flips],
    }


def _flip_document(compared: Comparison, flip: Flip) -> dict[str, Any]:
    trace_ids = {"before_trace": flip.before_trace.trace_id, "after_trace": flip.after_trace.trace_id}
    return asdict(flip) | trace_ids | {"diff": _diff(compared, flip)}
