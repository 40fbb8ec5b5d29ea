"""What was said: in one agent run, in a whole trace, and in all the runs of a conversation."""

from collections.abc import Iterable, Iterator, Sequence

from agent_trace import text
from agent_trace.analysis.conversation import HOW_TO_CAPTURE, Conversations
from agent_trace.analysis.findings import root_cause
from agent_trace.analysis.transcript import HANDOFF, NOTICES, SENT_BACK, Entry, outermost_transcript, transcript
from agent_trace.analysis.tree import Tree
from agent_trace.dialects import content, scores
from agent_trace.dialects.items import INSTRUCTIONS, Item
from agent_trace.dialects.sdks import spanwise
from agent_trace.nodes import Node
from agent_trace.pages.blocks import Block, quote, section
from agent_trace.pages.spans import SPEAKERS, STATUS_MARKS, describe_trace, describe_usage
from agent_trace.spans import Kind, Trace

_COLOURS = {
    **dict.fromkeys(("input_text", "input_file"), "ok"),
    **dict.fromkeys(("tool_use", "tool_result_text", "tool_result_file"), "tool"),
    **dict.fromkeys(("context_summary", SENT_BACK), "warning"),
    "output_text": "model",
    HANDOFF: "agent",
}


def items(said: Iterable[Item], earlier: Iterable[Item] = ()) -> Iterator[Block]:
    return entries((Entry(item, 0) for item in said), earlier)


def entries(said: Iterable[Entry], earlier: Iterable[Item] = (), if_empty: str = HOW_TO_CAPTURE) -> Iterator[Block]:
    """Each item, under a label that names who speaks, its tool or file type, and the turn that it starts."""
    tools = {item.tool_use_id: item.name for item in earlier if item.tool_use_id and item.name}
    last_call, has_content = None, False
    for entry in said:
        item, call = entry.item, entry.call
        has_content = has_content or item.type not in NOTICES
        if item.tool_use_id and item.name:
            tools[item.tool_use_id] = item.name
        speaker = "error" if item.is_error else SPEAKERS.get(item.type, item.type.replace("_", " "))
        subject = text.one_line(text.dotted(item.name or tools.get(item.tool_use_id, ""), item.kind))
        colour = "error" if item.is_error else _COLOURS.get(item.type, "muted")
        turn = _turn(call) if call and call is not last_call else ""
        last_call = call or last_call
        lead = [(speaker, f"{colour} bold"), (subject and f" {subject}", colour), (turn and f"  {turn}", "muted")]
        yield Block(lead=lead, role="label")
        body = text.pretty(item.content) if item.tool_use_id else item.content
        yield quote(body, colour, "muted italic" if item.type == "output_reasoning" else "")
        if item.citations:
            yield quote("\n".join(f"source: {page}" for page in spanwise.cited_pages(item)), colour, "muted")
    if not has_content:
        yield Block(if_empty, "muted")


def agent_run(conversations: Conversations, agent: Node) -> Iterator[Block]:
    return entries(transcript(conversations, agent), if_empty=_why_empty(conversations, agent))


def _why_empty(conversations: Conversations, agent: Node | None) -> str:
    only_delegates = conversations.delegates(agent) and not conversations.members(agent, Kind.MODEL)
    return "This agent called no model. Its sub-agents have the conversation." if only_delegates else HOW_TO_CAPTURE


def _turn(call: Node) -> str:
    took_over = call.agent and call.agent_name != call.agent.label
    return text.dotted(f"turn {call.turn}", text.one_line(call.agent_name, 60) if took_over else "")


def score_list(trace: Trace) -> Iterator[Block]:
    if recorded := scores.evaluations(trace):
        yield from section("Scores")
    latest = scores.latest(recorded)
    for each in recorded:
        note = text.dotted(each.error or "", "" if latest[each.name] is each else "replaced by a later one")
        shown = [("score", "accent bold"), (f" {text.one_line(str(each))}", "accent"), (f"  {note}", "muted")]
        yield Block(lead=shown, role="label")
        if each.explanation:
            yield quote(each.explanation, "accent")


def documents(conversations: Conversations, retrieval: Node) -> Iterator[Block]:
    for number, each in enumerate(content.documents(conversations.data(retrieval)), 1):
        score = "" if each.score is None else f" score {each.score:.4g}"
        lead = [(f"document {number}", "tool bold"), (score, "tool"), (f"  {text.one_line(each.id)}", "muted")]
        yield Block(lead=lead, role="label")
        if each.content:
            yield quote(each.content, "tool")
        if each.metadata:
            yield quote(each.metadata, "tool", "muted")


def _title(words: str, subject: str, style: str) -> Iterator[Block]:
    yield Block()
    yield Block(lead=[(words, "bold"), (f" {text.one_line(subject)}", f"{style} bold")], role="title")


def whole_trace(conversations: Conversations) -> Iterator[Block]:
    """The conversation of every agent, what was retrieved, and every error."""
    tree = conversations.tree
    yield from score_list(tree.trace)
    if conversations.members(None, Kind.MODEL):
        yield from _title("Model calls outside any agent", "", "")
        yield from entries(transcript(conversations, None))
    for node in tree.nodes:
        if node.kind is Kind.AGENT:
            yield from _title("Agent", node.label, "agent")
            caller = f"called by {text.one_line(node.parent.agent_name)}" if node.agent and node.parent else ""
            figures = text.dotted(node.status, text.duration(node.duration), describe_usage(node.total), caller)
            yield Block(figures, "muted")
            yield from agent_run(conversations, node)
        elif conversations.members(node, Kind.MODEL):
            yield from _title("Model calls inside the tool", node.label, "tool")
            yield from entries(transcript(conversations, node))
    for node in tree.nodes:
        if node.kind is Kind.RETRIEVAL and (found := list(documents(conversations, node))):
            yield from _title("Retrieved by", node.label, "tool")
            yield from found
    for node in tree.nodes:
        if node.span.failed:
            failure = content.failure(conversations.data(node))
            yield from _title(f"Error in {node.kind}", node.label, "error")
            yield quote("\n".join(filter(None, (failure.type, failure.message, failure.stack))), "error")


def conversation(traces: Sequence[Trace], start: int = 0) -> Iterator[Block]:
    """Its runs from the one at `start`, oldest first, as one transcript. Repeated history is left out."""
    instructions = None
    for number, trace in enumerate(traces[start:], start + 1):
        conversations = Conversations(tree := Tree(trace))
        status = (f"  {STATUS_MARKS[tree.status]} {tree.status}", tree.status)
        figures = (f"  {text.dotted(text.clock(tree.start), describe_trace(tree), trace.trace_id[:8])}", "muted")
        if number > start + 1:
            yield Block()
        yield Block(lead=[(f"Run {number} of {len(traces)}", "bold"), status, figures], role="title")
        said: list[Entry] = []
        for entry in outermost_transcript(conversations):
            if entry.item.type == INSTRUCTIONS:
                is_repeated = entry.item.content == instructions
                instructions = entry.item.content
                # A transcript that starts in the middle opens on that run's question.
                opens_later_run = start > 0 and number == start + 1 and not said
                if is_repeated or opens_later_run:
                    continue
            if number == 1 or not entry.earlier:
                said.append(entry)
        yield from entries(said, if_empty=_why_empty(conversations, next(iter(tree.agents), None)))
        if tree.status == "error":
            yield quote(root_cause(conversations), "error", "error")
        yield from score_list(trace)
