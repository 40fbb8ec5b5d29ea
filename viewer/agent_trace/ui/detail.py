"""The three pages about a span: what it did, the request that the model saw, and its attributes."""

from collections.abc import Iterable, Iterator
from itertools import chain

from agent_trace import text
from agent_trace.analysis.conversation import HOW_TO_CAPTURE, Conversations, with_headings
from agent_trace.analysis.findings import where
from agent_trace.analysis.outline import GLYPHS, marks
from agent_trace.analysis.totals import describe_usage
from agent_trace.analysis.tree import Node
from agent_trace.dialects import content
from agent_trace.dialects.items import INSTRUCTIONS, Item
from agent_trace.spans import Attributes, Kind
from agent_trace.ui.paint import Line
from agent_trace.ui.widgets import Block

_ITEM_STYLES = {"input_text": "ok", "input_file": "ok", "output_text": "model", "context_summary": "warning"}
_ITEM_STYLES |= dict.fromkeys(("tool_use", "tool_result_text", "tool_result_file"), "tool")
_KEY_WIDTH = 34


def _section(title: str, note: str = "") -> Iterator[Block]:
    yield Block()
    yield Block(lead=[(title.upper(), "muted bold"), (f"  {note}", "muted")])


def _quoted(body: str, colour: str, style: str = "") -> Block:
    margin: Line = [("▎ ", colour)]
    return Block(body, style, margin, margin)


def _items(items: Iterable[Item], earlier: Iterable[Item] = ()) -> Iterator[Block]:
    empty = True
    for speaker, subject, item in with_headings(items, earlier):
        empty = False
        colour = "error" if item.is_error else _ITEM_STYLES.get(item.type, "muted")
        yield Block(lead=[(speaker, f"{colour} bold"), (f" {text.one_line(subject)}", colour)])
        body = text.pretty(item.content) if item.tool_use_id else item.content
        yield _quoted(body, colour, "muted italic" if item.type == "output_reasoning" else "")
    if empty:
        yield Block(HOW_TO_CAPTURE, "muted")


def _heading(conversations: Conversations, node: Node) -> Iterator[Block]:
    notes = [(f" {mark}", style) for mark, style in marks(node)]
    offset = node.start - conversations.tree.start
    timing = text.duration(node.duration) + f" from +{text.duration(offset)}" * bool(offset)
    name = (f"{GLYPHS[node.kind]} {text.one_line(node.label)}", f"{node.kind} bold")
    yield Block(lead=[name, *notes, (f"  {node.kind} · {timing}", "muted")])
    if node.direct == node.total:
        usages = [describe_usage(node.total)]
    else:
        usages = [f"in all   {describe_usage(node.total)}", (own := describe_usage(node.direct)) and f"its own  {own}"]
    yield from (Block(usage, "muted") for usage in usages if usage)


def overview(conversations: Conversations, node: Node) -> Iterator[Block]:
    yield from _heading(conversations, node)
    data = conversations.data(node)
    if data.damage:
        yield Block(data.damage, "error")
        return
    if node.span.failed:
        failure = content.failure(data)
        yield from _section("Error", f"HTTP {failure.http_status}" if failure.http_status else "")
        yield _quoted(
            ": ".join(filter(None, (failure.type, failure.message))) or "No cause recorded.", "error", "error"
        )
    match node.kind:
        case Kind.AGENT:
            yield from _section("Conversation")
            yield from _items(conversations.transcript(node))
        case Kind.MODEL:
            yield from _turn(conversations, node)
        case Kind.TOOL:
            yield from _tool(conversations, node)
        case Kind.MESSAGE:
            yield from _section("Message", "cut to the size cap" * content.was_cut(data, content.MESSAGE_CONTENT))
            yield from _items(filter(None, [conversations.message(node)]))
        case Kind.MISSING:
            yield Block()
            yield Block("This span is still running, was not sampled, or was sent somewhere else.", "muted")
        case _:
            bodies = content.plain_input_output(data)
            for title, body in zip(("Input", "Output"), bodies, strict=True):
                if body:
                    yield from _section(title)
                    yield _quoted(text.pretty(body), "muted")
            if not any(bodies):
                yield from _table("Attributes", data.attributes)
    if node.span.failed and failure.stack:
        yield from _section("Stack")
        yield _quoted(failure.stack, "error", "muted")


def _turn(conversations: Conversations, call: Node) -> Iterator[Block]:
    turn = conversations.turn(call)
    new = [Item(INSTRUCTIONS, turn.new_instructions)] if turn.new_instructions else []
    new += turn.new_items
    yield from _section("New in this turn", f"after {text.plural(turn.kept, 'earlier item')}" * bool(turn.kept))
    if new or not turn.kept:
        yield from _items(new, turn.before.response if turn.before else ())
    else:
        yield Block("Nothing: the same request again.", "muted")
    if turn.exchange.response:
        yield from _section("Response", content.finish_reason(conversations.data(call)))
        yield from _items(turn.exchange.response)


def _tool(conversations: Conversations, tool: Node) -> Iterator[Block]:
    call = conversations.tool_call(tool)
    yield from _section("Arguments")
    yield Block(HOW_TO_CAPTURE, "muted") if call.arguments is None else _quoted(text.pretty(call.arguments), "tool")
    if tool.span.facts.decision:
        data = conversations.data(tool)
        yield from _section("Decision", text.one_line(content.decision(data).removeprefix("was ")))
        if edited := content.edited_arguments(data):
            yield _quoted(text.pretty(edited), "tool")
    if call.result:
        yield from _section("Result")
        for item in call.result:
            yield _quoted(text.dotted(item.kind, text.pretty(item.content)), "error" if item.is_error else "tool")


def request(conversations: Conversations, node: Node) -> Iterator[Block]:
    call = conversations.nearest_call(node)
    if call is None:
        yield Block("No model call belongs to this span.", "muted")
        return
    exchange = conversations.exchange(call)
    yield Block(lead=[(f"{GLYPHS[Kind.MODEL]} {where(call)}", "model bold")])
    which = "the whole request" if call is node else "its last request" if call.agent is node else "the request before"
    yield Block(f"{which}, as the model saw it", "muted")
    if exchange.instructions:
        yield from _section("Instructions")
        yield _quoted(exchange.instructions, "muted")
    if exchange.tools:
        yield from _section("Tools", str(len(exchange.tools)))
        for tool in exchange.tools:
            yield Block(lead=[(text.one_line(tool["name"]), "tool bold")])
            if tool["description"]:
                yield _quoted(tool["description"], "tool")
            yield _quoted(text.as_text(tool["parameters"]), "tool", "muted")
    yield from _section("Messages", str(len(exchange.request) or ""))
    yield from _items(exchange.request)


def attributes(conversations: Conversations, node: Node) -> Iterator[Block]:
    data = conversations.data(node)
    identity = {
        "trace": conversations.tree.trace.trace_id,
        "span": data.span_id,
        "parent": data.parent_id,
        "started": text.clock(node.start) + f".{node.start // 1000 % 1_000_000:06}",
        "status": text.dotted(node.status, data.status_message),
        "scope": text.dotted(data.scope_name, data.scope_version),
    }
    yield Block(lead=[(text.one_line(data.name), "bold")])
    yield from _pairs({key: value for key, value in identity.items() if value})
    yield from _table("Attributes", data.attributes)
    for event in data.events:
        yield from _section(
            "Event", f"{text.one_line(str(event.name))} at +{text.duration(max(event.time - node.start, 0))}"
        )
        yield from _pairs(event.attributes)
    for link in data.links:
        yield from _table("Link", {"trace": link.trace_id, "span": link.span_id, **link.attributes})
    yield from _table("Resource", data.resource)


def _table(title: str, pairs: Attributes) -> Iterable[Block]:
    return chain(_section(title), _pairs(dict(sorted(pairs.items())))) if pairs else ()


def _pairs(pairs: Attributes) -> Iterator[Block]:
    width = min(max(map(len, pairs), default=0), _KEY_WIDTH)
    for key, value in pairs.items():
        shown = text.as_text(value)
        if len(shown) > 40 or len(key) > width:
            yield Block(key, "accent")
            yield _quoted(text.pretty(shown), "faint")
        else:
            yield Block(shown, lead=[(f"{text.one_line(key):{width}}  ", "accent")], hang=[(" " * (width + 2), "")])


PAGES = {"Detail": overview, "Request": request, "Attributes": attributes}
