"""The three pages about a span: what it did, the request that the model saw, and its attributes."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import chain
from operator import attrgetter

from agent_trace import text
from agent_trace.analysis.conversation import HOW_TO_CAPTURE, Conversations
from agent_trace.analysis.findings import location
from agent_trace.analysis.transcript import answer
from agent_trace.analysis.tree import own_time
from agent_trace.dialects import content
from agent_trace.dialects.items import INSTRUCTIONS, Item
from agent_trace.dialects.sdks import spanwise
from agent_trace.nodes import Node
from agent_trace.pages.blocks import Block, quote, section
from agent_trace.pages.spans import GLYPHS, describe_usage, spaced_marks
from agent_trace.pages.transcripts import agent_run, documents, items, score_list
from agent_trace.spans import Attributes, Event, Kind

_KEY_WIDTH = 34
# How much of the answer heads an agent's page. The conversation below it ends with the whole answer.
_ANSWER_LENGTH = 600


def _heading(conversations: Conversations, node: Node) -> Iterator[Block]:
    offset = node.start - conversations.tree.start
    timing = text.duration(node.duration) + (f" from +{text.duration(offset)}" if offset else "")
    if node.kind in (Kind.TOOL, Kind.MODEL) and (own := own_time(node)) != node.duration:
        timing += f", {text.duration(own)} its own"
    name = (f"{GLYPHS[node.kind]} {text.one_line(node.label)}", f"{node.kind} bold")
    yield Block(lead=[name, *spaced_marks(node), (f"  {node.kind} · {timing}", "muted")])
    total, direct = describe_usage(node.total), describe_usage(node.direct)
    usages = [total] if direct == total else [f"in all   {total}", direct and f"its own  {direct}"]
    yield from (Block(usage, "muted") for usage in usages if usage)


def overview(conversations: Conversations, node: Node) -> Iterator[Block]:
    yield from _heading(conversations, node)
    data = conversations.data(node)
    if data.damage:
        yield Block(data.damage, "error")
        return
    if node.span.failed:
        failure = content.failure(data)
        yield from section("Error", f"HTTP {failure.http_status}" if failure.http_status else "")
        yield quote(": ".join(filter(None, (failure.type, failure.message))) or "No cause recorded.", "error", "error")
    match node.kind:
        case Kind.AGENT:
            yield from _run(conversations, node)
        case Kind.MODEL:
            yield from _turn(conversations, node)
        case Kind.TOOL:
            yield from _tool(conversations, node)
        case Kind.MESSAGE:
            yield from section(
                "Message", "cut to the size cap" if spanwise.was_cut(data, spanwise.MESSAGE_CONTENT) else ""
            )
            yield from items(filter(None, [conversations.message(node)]))
        case Kind.MISSING:
            yield Block()
            yield Block("This span is still running, was not sampled, or was sent somewhere else.", "muted")
        case Kind.RETRIEVAL if found := list(documents(conversations, node)):
            if query := content.plain_input_output(data)[0]:
                yield from section("Query")
                yield quote(text.pretty(query), "muted")
            yield from section("Documents")
            yield from found
        case Kind.WAIT:
            yield Block()
            yield Block(f"All the slots of {node.span.facts.model or 'the model'} were taken (max_concurrency).")
        case _ if node.span.facts.failed_check:
            yield from section("Why", spanwise.failed_check(node.span.facts))
            problem = spanwise.answer_problem(data)
            yield quote(problem, "warning") if problem else Block(HOW_TO_CAPTURE, "muted")
        case _:
            bodies = content.plain_input_output(data)
            for title, body in zip(("Input", "Output"), bodies, strict=True):
                if body:
                    yield from section(title)
                    yield quote(text.pretty(body), "muted")
            if not any(bodies):
                yield from _table("Attributes", data.attributes)
    yield from _logs(node, data.events)
    if node is conversations.tree.tops[0] and not conversations.tree.agents:
        yield from score_list(conversations.tree.trace)
    if node.span.failed and failure.stack:
        yield from section("Stack")
        yield quote(failure.stack, "error", "muted")


def _offset(node: Node, event: Event) -> str:
    return f"+{text.duration(max(event.time - node.start, 0))}"


def _logs(node: Node, events: list[Event]) -> Iterator[Block]:
    """The application's own log records. Those that have a name are events, and hold messages or scores."""
    if logs := [event for event in events if event.body is not None and not event.name]:
        yield from section("Logs")
    for log in logs:
        yield Block(text.as_text(log.body), lead=[(f"{_offset(node, log)} {text.one_line(log.severity)} ", "muted")])


def _run(conversations: Conversations, agent: Node) -> Iterator[Block]:
    data, facts = conversations.data(agent), agent.span.facts
    if said := answer(conversations, agent):
        by = conversations.last_active(agent)
        yield from section("Answer", "" if by == agent.label else f"by {text.one_line(by)}")
        yield quote(said if len(said) <= _ANSWER_LENGTH else said[:_ANSWER_LENGTH] + "…", "model")
    set_aside, left_out = spanwise.set_aside_items(data), spanwise.left_out_items(data)
    notes = [
        "The trace has no span for this agent. Its name is from the call that gave it work." if agent.inferred else "",
        "This run had finished already, so nothing ran and its stored result came back." if facts.stored_result else "",
        facts.missing_agent and f"The conversation was with {facts.missing_agent}, which no longer exists.",
        f"{text.plural(set_aside, 'item')} that a model refused had to be set aside." if set_aside else "",
        f"{text.plural(left_out, 'item')} that a model refused had to be left out of one request." if left_out else "",
        *(f"Goes on from span {to.span_id} of trace {to.trace_id}." for to in data.links if facts.from_spanwise),
    ]
    if any(notes):
        yield Block()
        yield from (Block(note, "warning") for note in notes if note)
    if agent in conversations.tree.agents[-1:]:
        yield from score_list(conversations.tree.trace)
    if not facts.stored_result:
        yield from section("Conversation")
        yield from agent_run(conversations, agent)


def _before_the_call(conversations: Conversations, call: Node) -> Iterator[Block]:
    waits = conversations.members(call.agent, Kind.WAIT)
    if index := bisect_right(waits, call.start, key=attrgetter("start")):
        wait = waits[index - 1]
        calls = conversations.members(call.agent, Kind.MODEL)
        following = bisect_left(calls, wait.end, key=attrgetter("start"))
        if calls[following : following + 1] == [call]:
            yield Block(f"waited {text.duration(wait.duration)} for a slot first", "warning")
    for skipped in spanwise.skipped_models(conversations.data(call)):
        model, _, cause = skipped.rpartition(" ")
        yield Block(f"skipped {model} after recent failures ({cause})", "warning")


def _turn(conversations: Conversations, call: Node) -> Iterator[Block]:
    yield from _before_the_call(conversations, call)
    turn = conversations.turn(call)
    new = [Item(INSTRUCTIONS, turn.new_instructions)] if turn.new_instructions else []
    new += turn.new_items
    yield from section("New in this turn", f"after {text.plural(turn.kept, 'earlier item')}" if turn.kept else "")
    if new or not turn.kept:
        yield from items(new, turn.before.response if turn.before else ())
    elif content.is_shortened(conversations.data(call)):
        yield Block("Tool calls and results, which this SDK leaves out of a recorded request.", "muted")
    else:
        yield Block("Nothing: the same request again.", "muted")
    if turn.content.response:
        yield from section("Response", conversations.finish_reason(call))
        yield from items(turn.content.response)


def _tool(conversations: Conversations, tool: Node) -> Iterator[Block]:
    call, data = conversations.tool_call(tool), conversations.data(tool)
    if tool.handoff:
        yield from section("Handoff", text.one_line(f"from {tool.agent_name} to {tool.handoff}"))
    yield from section("Arguments")
    yield Block(HOW_TO_CAPTURE, "muted") if call.arguments is None else quote(text.pretty(call.arguments), "tool")
    if tool.span.facts.decision:
        yield from section("Decision", text.one_line(spanwise.decision(data).removeprefix("was ")))
        if edited := spanwise.edited_arguments(data):
            yield quote(text.pretty(edited), "tool")
    if reports := spanwise.progress(data):
        yield from section("Progress")
    for report in reports:
        when = [(f"{_offset(tool, report):>7}  ", "muted")]
        yield Block(spanwise.progress_text(report), lead=when, hang=[(" " * 9, "")])
    if call.result:
        yield from section("Result")
        for item in call.result:
            yield quote(text.dotted(item.kind, text.pretty(item.content)), "error" if item.is_error else "tool")


def request(conversations: Conversations, node: Node) -> Iterator[Block]:
    call = conversations.nearest_call(node)
    if call is None:
        yield Block("No model call belongs to this span.", "muted")
        return
    recorded = conversations.call_content(call)
    yield Block(lead=[(f"{GLYPHS[Kind.MODEL]} {location(call)}", "model bold")])
    if call is node:
        which = "the whole request"
    elif call.agent is node:
        which = "its last request"
    else:
        which = "the request before"
    is_shortened = content.is_shortened(conversations.data(call))
    how = "without its tool calls and results" if is_shortened else "as the model saw it"
    yield Block(f"{which}, {how}", "muted")
    if recorded.instructions:
        yield from section("Instructions")
        yield quote(recorded.instructions, "muted")
    if recorded.tools:
        yield from section("Tools", str(len(recorded.tools)))
        for tool in recorded.tools:
            yield Block(lead=[(text.one_line(tool["name"]), "tool bold")])
            if tool["description"]:
                yield quote(tool["description"], "tool")
            yield quote(text.as_text(tool["parameters"]), "tool", "muted")
    yield from section("Messages", str(len(recorded.request) or ""))
    yield from items(recorded.request)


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
        yield from section("Event", f"{text.one_line(event.name or event.severity)} at {_offset(node, event)}")
        yield from _pairs(event.attributes if event.body is None else {"body": event.body, **event.attributes})
    for link in data.links:
        yield from _table("Link", {"trace": link.trace_id, "span": link.span_id, **link.attributes})
    yield from _table("Resource", data.resource)


def _table(title: str, pairs: Attributes) -> Iterable[Block]:
    return chain(section(title), _pairs(dict(sorted(pairs.items())))) if pairs else ()


def _pairs(pairs: Attributes) -> Iterator[Block]:
    width = min(max(map(len, pairs), default=0), _KEY_WIDTH)
    for key, value in pairs.items():
        shown = text.as_text(value)
        if len(shown) > 40 or len(key) > width:
            yield Block(key, "accent")
            yield quote(text.pretty(shown), "faint")
        else:
            yield Block(shown, lead=[(f"{text.one_line(key):{width}}  ", "accent")], hang=[(" " * (width + 2), "")])


PAGES = {"Detail": overview, "Request": request, "Attributes": attributes}
