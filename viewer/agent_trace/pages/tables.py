"""The totals, and a trace's row in a list."""

from collections.abc import Iterator

from agent_trace import text
from agent_trace.analysis.summaries import Summary
from agent_trace.analysis.totals import Group, Totals
from agent_trace.pages.blocks import Line
from agent_trace.pages.spans import describe_usage
from agent_trace.spans import Kind

_TIMES = ["calls", "errors", "p50", "p95", "time"]


def headline(totals: Totals) -> list[str]:
    counts = text.dotted(
        text.plural(totals.traces, "trace"),
        text.plural(totals.spans, "span"),
        f"{totals.error_spans:,} failed" if totals.error_spans else "",
        f"{totals.unfinished_spans:,} unfinished" if totals.unfinished_spans else "",
        text.plural(len(totals.groups[Kind.AGENT]), "agent"),
        text.plural(totals.calls(Kind.MODEL), "model call"),
        text.plural(totals.calls(Kind.TOOL), "tool call"),
    )
    unpriced = totals.calls_left_out_of_cost
    usage = text.dotted(
        describe_usage(totals.usage) or "no usage reported",
        f"{text.plural(totals.estimated_calls, 'call')} estimated" if totals.estimated_calls else "",
        f"{text.plural(unpriced, 'call')} without a price" if unpriced else "",
    )
    return [counts, usage]


def notes(totals: Totals) -> list[str]:
    """Reasons to doubt the totals."""
    return [f"{gap.text} ({text.plural(spans, 'span')})" for gap, spans in totals.gaps.items()]


def tables(totals: Totals) -> Iterator[tuple[Kind, list[str], list[tuple[str, list[str]]]]]:
    """For each kind that occurs, the column names and a row of cells for each name."""
    for kind, groups in totals.groups.items():
        if groups:
            header = [*_TIMES, "own"] if kind is Kind.TOOL else [*_TIMES, "input", "output", "cost"]
            yield kind, header, [(name, _cells(kind, group)) for name, group in totals.ranked(kind)]


def _cells(kind: Kind, group: Group) -> list[str]:
    times = (group.percentile(0.5), group.percentile(0.95), sum(group.durations))
    cells = [
        f"{len(group.durations):,}",
        f"{group.errors:,}" if group.errors else "",
        *("" if each is None else text.duration(each) for each in times),
    ]
    if kind is Kind.TOOL:
        return [*cells, text.duration(group.own_time)]
    usage = group.usage
    return [*cells, text.count(usage.input_tokens), text.count(usage.output_tokens), text.cost(usage)]


def figures(summary: Summary) -> dict[str, str]:
    return {
        "duration": text.duration(summary.duration),
        "tokens": text.at_least(text.count(summary.usage.tokens), summary.lacks_tokens),
        "cost": text.at_least(text.cost(summary.usage), summary.lacks_cost),
    }


def score_text(summary: Summary) -> str:
    return text.one_line(" ".join(map(str, summary.scores)))


def input_or_error(summary: Summary, room: int) -> Line:
    """A failed trace shows its error, after the start of its input if there is room for both."""
    if not summary.error:
        return [(summary.input or "", "")]
    asked = text.one_line(summary.input or "", room // 3) if room >= 60 else ""
    return [(asked and f"{asked}  ", ""), (f"✗ {summary.error}", "error")]
