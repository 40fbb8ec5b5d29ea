"""Traces as one HTML file that needs no network.

The file holds the pages as JSON, and `viewer.js` draws what is in view, setting text only as text. Its content
security policy allows that one script and that one style sheet, and nothing else.
"""

import base64
import hashlib
from collections.abc import Iterable, Iterator
from importlib.resources import files
from typing import Any

from agent_trace import text
from agent_trace.analysis.conversation import Conversations
from agent_trace.analysis.findings import findings
from agent_trace.analysis.outline import Outline
from agent_trace.analysis.transcript import question
from agent_trace.analysis.tree import Tree
from agent_trace.nodes import Node, ancestors
from agent_trace.pages import palette, spans
from agent_trace.pages.blocks import Block, Line
from agent_trace.pages.detail import overview
from agent_trace.pages.transcripts import whole_trace
from agent_trace.spans import Kind

_BODY = """\
<header><h1 id="title"></h1><select id="traces" aria-label="Trace"></select></header>
<main>
<section id="left">
<div id="tools"><input id="search" type="search" placeholder="Search" aria-label="Search">
<label><input id="messages" type="checkbox"> messages</label></div>
<div id="columns" class="row"><span class="name" id="found"></span><span class="figure">time</span>
<span class="figure">tokens</span><span class="figure">cost</span><span class="lane" id="scale"></span></div>
<div id="tree" role="tree" tabindex="0" aria-label="Spans"><div id="rows"></div></div>
<ul id="findings" aria-label="Findings"></ul>
</section>
<section id="right">
<nav><button id="show-detail">Detail</button><button id="show-conversation">Conversation</button></nav>
<div id="page" tabindex="0"></div>
</section>
</main>
<noscript>This page needs JavaScript. It uses no network.</noscript>"""


def html_lines(trees: Iterable[Tree]) -> Iterator[str]:
    script, style = _asset("viewer.js"), _colours() + _asset("viewer.css")
    policy = f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; base-uri 'none'"
    yield '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">'
    yield f'<meta http-equiv="Content-Security-Policy" content="{policy}; form-action \'none\'">'
    yield '<meta name="viewport" content="width=device-width, initial-scale=1">\n<title>agent-trace</title>'
    yield f"<style>{style}</style>"
    yield _BODY
    names = []
    for tree in trees:
        conversations = Conversations(tree)
        asked = text.one_line(question(conversations) or "", 60)
        status = f"{spans.STATUS_MARKS[tree.status]} {text.one_line(tree.name, 40)}"
        names.append(text.dotted(text.clock(tree.start), status, asked))
        yield _data("trace", _Export(conversations).document())
    yield _data("names", names)
    yield f"<script>{script}</script>\n</html>"


def _asset(name: str) -> str:
    return files("agent_trace.reports").joinpath(name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _colours() -> str:
    def variables(dark: bool) -> str:
        return ":root{" + "".join(f"--{name}:{palette.colour(name, dark)};" for name in palette.COLOURS) + "}"

    names = {name: name for name in palette.COLOURS} | palette.ALIASES
    classes = "".join(f".s-{name}{{color:var(--{colour})}}" for name, colour in names.items())
    return f"{variables(False)}\n@media (prefers-color-scheme:dark){{{variables(True)}}}\n{classes}\n"


def _data(role: str, value: Any) -> str:
    # Without a `<`, nothing in it can close the element or open a comment.
    escaped = text.to_json(value, indent=None).replace("<", "\\u003c")
    return f'<script type="application/json" class="{role}">{escaped}</script>'


def _safe(line: Line) -> tuple[tuple[str, str], ...]:
    return tuple((text.printable(piece), style) for piece, style in line if piece.strip())


class _Export:
    """A page is a list of numbers of blocks, since an agent's page and its spans' pages say much the same."""

    def __init__(self, conversations: Conversations) -> None:
        self._conversations = conversations
        self._tree = conversations.tree
        self._outline = Outline(self._tree, {Kind.WRAPPER})
        self._blocks: dict[tuple[Any, ...], int] = {}

    def document(self) -> dict[str, Any]:
        tree, rows = self._tree, {node: number for number, node in enumerate(self._outline.nodes)}

        def row_of(node: Node) -> int:
            return next(rows[each] for each in (node, *ancestors(node)) if each in rows)

        title = [
            (text.one_line(tree.name), "bold"),
            (f"  {spans.STATUS_MARKS[tree.status]} {tree.status}", tree.status),
            (f"  {spans.describe_trace(tree)}", ""),
            (f"  {text.dotted(text.clock(tree.start), tree.trace.trace_id)}", "muted"),
        ]
        return {
            "title": _safe(title),
            "duration": text.duration(tree.end - tree.start),
            "first": row_of(tree.agents[-1]) if tree.agents else 0,
            "rows": list(map(self._row, self._outline.nodes)),
            "findings": [
                {"line": _safe(spans.finding_line(each)), "row": row_of(each.node)}
                for each in findings(self._conversations)
            ],
            "conversation": self._page(whole_trace(self._conversations)),
            "blocks": list(self._blocks),
        }

    def _row(self, node: Node) -> dict[str, Any]:
        extent = max(self._tree.end - self._tree.start, 1)
        return {
            "depth": self._outline.depth[node.order],
            "name": _safe([*spans.name(node), *spans.spaced_marks(node), *spans.preview(self._conversations, node)]),
            "figures": [figure for name, figure in spans.figures(node).items() if name != "own"],
            "bar": [round(100 * part / extent, 3) for part in (node.start - self._tree.start, node.duration)],
            "style": "error" if node.span.failed else node.kind,
            "page": self._page(overview(self._conversations, node)),
        }

    def _page(self, blocks: Iterable[Block]) -> list[int]:
        keys = (
            (block.role, _safe(block.lead), text.printable(block.text), block.style)
            for block in blocks
            if block.lead or block.text
        )
        return [self._blocks.setdefault(key, len(self._blocks)) for key in keys]
