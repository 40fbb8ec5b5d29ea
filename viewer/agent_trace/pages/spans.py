"""How a span is named, marked and summed up, wherever it appears."""

from agent_trace import text
from agent_trace.analysis.conversation import Conversations
from agent_trace.analysis.findings import Finding
from agent_trace.analysis.tree import Tree
from agent_trace.nodes import Node
from agent_trace.pages.blocks import Line
from agent_trace.spans import Kind, Usage

GLYPHS = {
    Kind.AGENT: "◆",
    Kind.MODEL: "●",
    Kind.TOOL: "■",
    Kind.RETRIEVAL: "▤",
    Kind.MESSAGE: "»",
    Kind.LOG: "≡",
    Kind.BACKOFF: "◌",
    Kind.WAIT: "◌",
    Kind.WRAPPER: "□",
    Kind.OTHER: "◇",
    Kind.MISSING: "?",
}
STATUS_MARKS = {"ok": "✓", "recovered": "!", "error": "✗", "cancelled": "⊘", "running": "▶", "unfinished": "…"}
_SEVERITY_MARKS = {"error": "✗", "warning": "!", "info": "·"}
SPEAKERS = {
    "input_text": "user",
    "input_file": "user file",
    "output_text": "assistant",
    "output_reasoning": "reasoning",
    "context_summary": "summary of earlier turns",
    "tool_use": "call",
    "provider_tool_use": "provider's call",
    "provider_tool_result": "provider's result",
    "tool_result_text": "result",
    "tool_result_file": "result file",
}
_NOTABLE_REASONS = {
    "retry": "↻ retry",
    "fallback": "↪ fallback",
    "output_repair": "↻ repair",
    "set_aside": "↻ items set aside",
}
_DECISIONS = {"approve": "approved", "deny": "denied", "supply": "result supplied"}
_EMPHASIS = {Kind.AGENT: "bold", Kind.MESSAGE: "bold"}
# A larger span takes too long to read for the sake of a row.
PREVIEW_LIMIT = 200_000


def marks(node: Node) -> Line:
    """What stands out about a span, each with the name of its style."""
    facts, status = node.span.facts, node.status
    took_over = node.kind is Kind.MODEL and node.agent and node.agent_name != node.agent.label
    candidates = [
        (f"#{node.turn}" if node.turn else "", "muted"),
        (f"as {text.one_line(node.agent_name, 40)}" if took_over else "", "agent"),
        (f"→ {text.one_line(node.handoff, 40)}" if node.handoff else "", "agent bold"),
        ("∥" if node.parallel else "", "muted"),
        (_NOTABLE_REASONS.get(node.reason, ""), "warning"),
        (node.reason if node.reason in ("compaction", "middleware") else "", "muted"),
        ("↷ skipped a model" if facts.skipped_models else "", "warning"),
        (f"↻ {facts.retries + 1} tries" if facts.retries else "", "warning"),
        (_DECISIONS.get(facts.decision, ""), "warning"),
        (text.one_line(facts.failed_check, 40), "warning"),
        (f"in place of {text.one_line(facts.missing_agent, 40)}" if facts.missing_agent else "", "warning"),
        ("stored result" if facts.stored_result else "", "muted"),
        ("inferred" if node.inferred else "", "muted"),
        ("discarded" if facts.discarded else "", "warning"),
        (_status_mark(status), status),
    ]
    return [(mark, style) for mark, style in candidates if mark]


def _status_mark(status: str) -> str:
    if status == "ok":
        return ""
    return STATUS_MARKS[status] if status == "error" else f"{STATUS_MARKS[status]} {status}"


def name(node: Node, colour: str = "", emphasis: str = "") -> Line:
    colour = colour or ("error" if node.span.failed else node.kind)
    label = SPEAKERS.get(node.label, node.label) if node.kind is Kind.MESSAGE else node.label
    style = f"{colour} {_EMPHASIS.get(node.kind, '')} {emphasis}"
    return [(f"{GLYPHS[node.kind]} ", colour), (text.one_line(label), style)]


def spaced_marks(node: Node) -> Line:
    return [(f" {mark}", style) for mark, style in marks(node)]


def preview(conversations: Conversations, node: Node) -> Line:
    if node.span.size >= PREVIEW_LIMIT:
        return []
    return [(f" {conversations.preview(node)}", "error" if node.span.failed else "muted")]


def figures(node: Node) -> dict[str, str]:
    return {
        "time": "" if node.kind in (Kind.MESSAGE, Kind.LOG) else text.duration(node.duration),
        "tokens": text.count(node.total.tokens),
        "cost": text.cost(node.total),
        "own": text.count(node.direct.tokens),
    }


def finding_line(finding: Finding) -> Line:
    title = f"{_SEVERITY_MARKS[finding.severity]} {finding.title:<11}"
    return [(title, f"{finding.severity} bold"), (finding.summary, "muted" if finding.severity == "info" else "")]


def describe_usage(usage: Usage) -> str:
    def side(total: int | None, name: str, **parts: int | None) -> str:
        inside = ", ".join(f"{number:,} {part.replace('_', ' ')}" for part, number in parts.items() if number)
        return "" if total is None else f"{total:,} {name}" + (f" ({inside})" if inside else "")

    return text.dotted(
        side(usage.input_tokens, "in", cached=usage.cache_read_tokens, written_to_cache=usage.cache_write_tokens),
        side(usage.output_tokens, "out", reasoning=usage.reasoning_tokens),
        text.cost(usage),
    )


def describe_trace(tree: Tree) -> str:
    tokens, cost = text.count(tree.usage.tokens), text.cost(tree.usage)
    return text.dotted(
        text.duration(tree.end - tree.start),
        tokens and (f"at least {tokens} tokens" if tree.lacks_tokens else f"{tokens} tokens"),
        cost and (f"at least {cost}" if tree.lacks_cost else cost),
    )
