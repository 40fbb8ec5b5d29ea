"""A trace as a Markdown page. Text from the trace appears only as code, so none of it is ever rendered."""

import re
from collections.abc import Iterator

from agent_trace import text
from agent_trace.analysis.conversation import Conversations
from agent_trace.analysis.tree import Tree
from agent_trace.pages.blocks import Block
from agent_trace.pages.transcripts import whole_trace
from agent_trace.reports.plain import tree_lines
from agent_trace.spans import Kind


def markdown_lines(tree: Tree) -> Iterator[str]:
    yield f"# Trace of {_code(tree.name)}\n"
    yield _fenced("\n".join(line.rstrip() for line in tree_lines(tree, {Kind.WRAPPER, Kind.MESSAGE})))
    yield from filter(None, map(_drawn, whole_trace(Conversations(tree))))


def _drawn(block: Block) -> str:
    if block.role == "quote":
        return _fenced(block.text)
    if block.role == "text":
        return block.text and _code(block.text, limit=1000) + "\n"
    ours, *theirs = (piece for piece, _ in block.lead)
    start = f"**{ours.capitalize()}**" if block.role == "label" else f"## {ours.capitalize()}"
    return " ".join([start, *(_code(piece) for piece in theirs if piece.strip())]) + "\n"


def _fence(body: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", body))])


def _code(name: str, limit: int = 200) -> str:
    line = text.one_line(name, limit) or " "
    fence = _fence(line, 1)
    padding = " " if "`" in line else ""
    return fence + padding + line + padding + fence


def _fenced(body: str) -> str:
    fence = _fence(body, 3)
    return f"{fence}text\n{body.rstrip()}\n{fence}\n"
