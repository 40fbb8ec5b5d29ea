"""Pages, the list, the tree, the totals and a diff as lines of text."""

from collections.abc import Iterable, Iterator, Set
from itertools import islice

from agent_trace import text
from agent_trace.analysis.conversation import Conversations
from agent_trace.analysis.diff import MARKS, Diff
from agent_trace.analysis.findings import findings
from agent_trace.analysis.outline import Outline
from agent_trace.analysis.summaries import summarise
from agent_trace.analysis.totals import Totals
from agent_trace.analysis.tree import Tree
from agent_trace.dialects import scores
from agent_trace.nodes import Node
from agent_trace.pages import tables
from agent_trace.pages.blocks import Block, fit, plain, width_of
from agent_trace.pages.spans import describe_trace, marks
from agent_trace.spans import Kind

_BAR = 20
_LEVELS = 30
_CHANGED_LINES = 20


def page_lines(blocks: Iterable[Block]) -> Iterator[str]:
    """Whole, and not wrapped."""
    for block in blocks:
        first, *rest = block.text.split("\n")
        yield plain(block.lead) + first
        yield from (plain(block.hang) + line for line in rest)


def _cell(value: str, width: int) -> str:
    return plain(fit([(value, "")], width))


def list_lines(trees: Iterable[Tree]) -> Iterator[str]:
    for number, tree in enumerate(trees):
        if not number:
            yield f"{'trace':12} {'started':19} {'status':10} {'name':20} {'time':>7} {'tokens':>7} {'cost':>9}  input"
        summary = summarise(tree, with_text=True)
        duration, tokens, cost = tables.figures(summary).values()
        start = f"{tree.trace.trace_id[:12]} {text.clock(tree.start)} {summary.status:10} {_cell(summary.name, 20)}"
        error = summary.error and f"✗ {text.one_line(summary.error, 100)}"
        about = text.dotted(text.one_line(summary.input or "", 60), error or "", tables.score_text(summary))
        yield f"{start} {duration:>7} {tokens:>7} {cost:>9}  {about}"


def heading_lines(tree: Tree) -> Iterator[str]:
    conversation = tree.trace.conversation and f"  conversation {text.one_line(tree.trace.conversation)}"
    yield f"trace {tree.trace.trace_id}  {text.clock(tree.start)}{conversation}"
    latest = text.one_line(" ".join(map(str, scores.latest(scores.evaluations(tree.trace)).values())))
    yield text.dotted(text.one_line(tree.name), tree.status, describe_trace(tree), latest)


def tree_lines(tree: Tree, hidden: Set[Kind], with_ids: bool = False) -> Iterator[str]:
    conversations, outline, has_cost = Conversations(tree), Outline(tree, hidden), tree.usage.spent is not None
    yield from heading_lines(tree)
    yield ""
    id_heading = f"{'span':17}" if with_ids else ""
    cost_heading = f"{'cost':>8}" if has_cost else ""
    yield f"{id_heading}{'':{_BAR}} {'time':>7} {'tokens':>7} {cost_heading}"
    for node in outline.nodes:
        gap, bar = outline.bar(node, _BAR)
        cost = f"{text.cost(node.total):>8}" if has_cost else ""
        figures = f"{text.duration(node.duration):>7} {text.count(node.total.tokens):>7} {cost}"
        row = f"{' ' * gap + bar:{_BAR}} {figures}  {outline.guide(node, _LEVELS)}{_row(conversations, node)}"
        span_id = "" if node.inferred else node.span.span_id
        yield f"{span_id:17}{row}" if with_ids else row
    if found := findings(conversations):
        yield ""
        yield "Findings"
        for finding in found:
            yield f"  {finding.title:<10}  {finding.summary}"


def _row(conversations: Conversations, node: Node) -> str:
    kind = "" if node.kind in (Kind.BACKOFF, Kind.WAIT, Kind.MISSING) else f"{node.kind} "
    notes = [mark for mark, _ in marks(node)] + [text.one_line(conversations.preview(node), 60)]
    return " ".join([kind + text.one_line(node.label, 80), *filter(None, notes)])


def stats_lines(totals: Totals) -> Iterator[str]:
    yield from tables.headline(totals)
    yield from (f"Note: {note}" for note in tables.notes(totals))
    for kind, header, rows in tables.tables(totals):
        table = [(kind.value, header), *((text.one_line(name, 48), cells) for name, cells in rows)]
        width = max(width_of([(name, "")]) for name, _ in table)
        yield ""
        for name, cells in table:
            yield _cell(name, width) + "".join(f" {cell:>8}" for cell in cells)


def diff_lines(diff: Diff) -> Iterator[str]:
    for mark, tree in (("-", diff.before), ("+", diff.after)):
        yield f"{mark} {tree.trace.trace_id}  {text.clock(tree.start)}  {text.one_line(tree.name)}"
    yield ""
    yield diff.verdict()
    yield from filter(None, (diff.scope(), diff.figures()))
    if not diff.differences:
        return
    yield ""
    for pair in diff.pairs:
        node, indent = pair.step.node, "  " * min(pair.depth, _LEVELS)
        yield f"{MARKS[pair.state]} {indent}{node.kind} {text.one_line(node.label, 80)}"
        lines = pair.lines() if pair.changes else iter(())
        for state, line in islice(lines, _CHANGED_LINES):
            cut = line if len(line) <= 300 else line[:300] + "…"
            shown = f"{line}:" if state == "field" else f"  {MARKS[state]} {cut}"
            yield f"  {indent}    {shown}"
        if next(lines, None):
            yield f"  {indent}    … (--json has the whole text)"
