"""Runs, the tree, the totals, a diff and the spans themselves as JSON."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import accumulate, groupby
from operator import itemgetter
from typing import Any

from msgspec import to_builtins
from msgspec.structs import asdict

from agent_trace.analysis.conversation import Conversations
from agent_trace.analysis.diff import Diff, Pair
from agent_trace.analysis.findings import findings
from agent_trace.analysis.runs import Run, tool_call
from agent_trace.analysis.totals import Group, Totals
from agent_trace.analysis.transcript import NOTICES, answer, question, transcript
from agent_trace.analysis.tree import Tree
from agent_trace.dialects import content
from agent_trace.formats import otlp_json
from agent_trace.nodes import Node
from agent_trace.pages.tables import notes
from agent_trace.spans import SECOND, Kind, Trace, Usage, read_logs
from agent_trace.text import one_line, plural, to_json

_RUN_FIELDS = [
    name for name, member in vars(Run).items() if isinstance(member, property | cached_property) and name[0] != "_"
]
_LISTED_CHARACTERS = 200
_LISTED_ENTRIES = 20


def array_lines(documents: Iterable[Any]) -> Iterator[str]:
    """A JSON array with one element a line, so that it never has to be held whole."""
    opening = "["
    for document in documents:
        yield opening + to_json(document, indent=None)
        opening = ","
    yield "]" if opening == "," else "[]"


def otlp_lines(trace: Trace) -> Iterator[str]:
    """Requests of about a megabyte, well under what collectors accept."""
    spans = list(trace.spans.values())
    for batch in _in_megabyte_batches(spans, [span.size for span in spans]):
        yield otlp_json.encode(data for span in batch if not (data := span.read()).damage).decode()
    # A span's records stay together, since equal ones in different requests would be read as one.
    logs = [list(records) for records in list((trace.logs or {}).values()) if records]
    for records in _in_megabyte_batches(logs, [sum(log.size for log in each) for each in logs]):
        yield otlp_json.encode_logs(data for each in records for data in read_logs(each)).decode()


def _in_megabyte_batches(entries: list[Any], sizes: list[int]) -> Iterator[list[Any]]:
    numbers = (total >> 20 for total in accumulate(sizes))
    for _, batch in groupby(zip(entries, numbers, strict=True), key=itemgetter(1)):
        yield [entry for entry, _ in batch]


def run_document(run: Run) -> dict[str, Any]:
    fields = {name: getattr(run, name) for name in _RUN_FIELDS}
    document: dict[str, Any] = to_builtins(fields | {"usage": _usage(run.usage)})
    return document


def listed_run_document(run: Run) -> dict[str, Any]:
    """With long texts and lists cut, and the names of the fields in which any were."""
    whole = run_document(run)
    short = {name: _shortened(value) for name, value in whole.items()}
    return short | {"shortened": [name for name in whole if short[name] != whole[name]]}


def _shortened(value: Any) -> Any:
    match value:
        case str() if len(value) > _LISTED_CHARACTERS:
            return value[:_LISTED_CHARACTERS] + "…"
        case list():
            return list(map(_shortened, value[:_LISTED_ENTRIES]))
        case dict():
            return {key: _shortened(each) for key, each in value.items()}
    return value


def span_document(conversations: Conversations, node: Node) -> dict[str, Any]:
    data = conversations.data(node)
    document = {
        "trace_id": conversations.tree.trace.trace_id,
        "span_id": node.span.span_id,
        "parent_id": node.parent and node.parent.span.span_id,
        "name": node.span.facts.name,
        "kind": node.kind,
        "label": node.label,
        "agent": node.agent_name or None,
        "status": node.status,
        "error": content.failure(data) if node.span.failed else None,
        "duration": node.duration / SECOND,
        "usage": _usage(node.total),
        **_span_content(conversations, node),
        "attributes": data.attributes,
        "events": data.events,
        "links": data.links,
        "resource": data.resource,
    }
    built: dict[str, Any] = to_builtins(document)
    return built


def _span_content(conversations: Conversations, node: Node) -> dict[str, Any]:
    match node.kind:
        case Kind.AGENT:
            said = [entry.item for entry in transcript(conversations, node) if entry.item.type not in NOTICES]
            return {"messages": said, "output": answer(conversations, node)}
        case Kind.MODEL:
            recorded = conversations.call_content(node)
            return asdict(recorded) | {"request": list(recorded.request)}
        case Kind.TOOL:
            call = tool_call(conversations, node)
            return {"arguments": call.arguments, "result": call.result}
        case Kind.RETRIEVAL:
            return {"documents": content.documents(conversations.data(node))}
        case Kind.MESSAGE:
            return {"message": conversations.message(node)}
    return {}


def _milliseconds(nanoseconds: int | None) -> float | None:
    return None if nanoseconds is None else nanoseconds / 1e6


def _usage(usage: Usage) -> dict[str, Any]:
    # Rounded, so that the order of adding up leaves no trace.
    return {name: round(value, 12) if isinstance(value, float) else value for name, value in asdict(usage).items()}


def _summary(tree: Tree) -> dict[str, Any]:
    return {
        "trace_id": tree.trace.trace_id,
        "name": tree.name,
        "status": tree.status,
        "start_unix_nano": tree.start,
        "duration_ms": _milliseconds(tree.end - tree.start),
        **_usage(tree.usage),
    }


def tree_document(tree: Tree) -> dict[str, Any]:
    """Spans are a flat list, parents first, since JSON readers refuse deep nesting."""
    conversations = Conversations(tree)
    depths: dict[Node | None, int] = {None: -1}
    for node in tree.nodes:
        depths[node] = depths[node.parent] + 1
    return _summary(tree) | {
        "input": one_line(question(conversations) or "") or None,
        "findings": [
            {"kind": each.kind, "severity": each.severity, "summary": each.summary, "span_id": each.node.span.span_id}
            for each in findings(conversations)
        ],
        "spans": [
            {
                "span_id": node.span.span_id,
                "parent_id": node.parent.span.span_id if node.parent else None,
                "depth": depths[node],
                "name": node.span.facts.name,
                "kind": node.kind,
                "label": node.label,
                "agent": node.agent_name or None,
                "status": node.status,
                "error": conversations.preview(node) if node.span.failed else None,
                "reason": node.reason or None,
                "turn": node.turn or None,
                "handoff": node.handoff or None,
                "parallel": node.parallel,
                "critical": node in tree.critical_path,
                "start_unix_nano": node.start,
                "duration_ms": _milliseconds(node.duration),
                "own": _reported(node.own),
                "subtree": _reported(node.total),
            }
            for node in tree.nodes
        ],
    }


def _reported(usage: Usage) -> dict[str, Any]:
    return {name: value for name, value in _usage(usage).items() if value is not None}


def stats_document(totals: Totals, skipped_records: int, unread: list[str]) -> dict[str, Any]:
    """`unread` says what the sources hold that is not among the traces."""
    unpriced = totals.calls_left_out_of_cost
    missing = [*unread, f"the cost leaves out {plural(unpriced, 'call')} with no price"] if unpriced else unread
    return {
        "traces": totals.traces,
        "spans": totals.spans,
        "unfinished_spans": totals.unfinished_spans,
        "error_spans": totals.error_spans,
        "agents": len(totals.groups[Kind.AGENT]),
        "model_calls": totals.calls(Kind.MODEL),
        "tool_calls": totals.calls(Kind.TOOL),
        **_usage(totals.usage),
        "unpriced_calls": totals.unpriced_calls,
        "estimated_calls": totals.estimated_calls,
        "complete": not missing and not any(gap.leaves_out for gap in totals.gaps),
        "notes": notes(totals) + missing,
        "skipped_records": skipped_records,
        **{f"by_{kind}": {name: _group(kind, group) for name, group in totals.ranked(kind)} for kind in totals.groups},
    }


def _group(kind: Kind, group: Group) -> dict[str, Any]:
    return {
        "calls": len(group.durations),
        "errors": group.errors,
        "p50_ms": _milliseconds(group.percentile(0.5)),
        "p95_ms": _milliseconds(group.percentile(0.95)),
        "total_ms": _milliseconds(sum(group.durations)),
        **({"own_ms": _milliseconds(group.own_time)} if kind is Kind.TOOL else _usage(group.usage)),
    }


def diff_document(diff: Diff) -> dict[str, Any]:
    is_known = diff.differences or diff.compares_content
    return {
        "same": not diff.differences if is_known else None,
        "compared_content": diff.compares_content,
        "not_compared": diff.not_compared(),
        "before": _summary(diff.before),
        "after": _summary(diff.after),
        "first_divergence": diff.first_divergence and _difference(diff.first_divergence),
        "differences": [_difference(pair) for pair in diff.differences],
    }


def _difference(pair: Pair) -> dict[str, Any]:
    node = pair.step.node
    return {
        "state": pair.state,
        "kind": node.kind,
        "label": node.label,
        "agent": node.agent_name or None,
        "before_span_id": pair.before and pair.before.node.span.span_id,
        "after_span_id": pair.after and pair.after.node.span.span_id,
        "changes": {name: {"before": old, "after": new} for name, (old, new) in pair.changes.items()},
    }
