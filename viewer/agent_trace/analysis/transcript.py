"""An agent run as one conversation: what was asked, everything that was said, and the answer."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import dropwhile, pairwise, takewhile

from msgspec import Struct

from agent_trace.analysis.conversation import Conversations
from agent_trace.dialects import content
from agent_trace.dialects.items import INSTRUCTIONS, Item
from agent_trace.dialects.sdks import spanwise
from agent_trace.nodes import Node
from agent_trace.spans import Kind

# The types of the notices that a transcript shows among the messages, although nobody said them.
HANDOFF, SENT_BACK = NOTICES = "handoff", "answer_sent_back"


class Entry(Struct):
    """`call` is the model call that said it. It is `earlier` if it was said before this run."""

    item: Item
    time: int
    call: Node | None = None
    earlier: bool = False


def transcript(conversations: Conversations, agent: Node | None) -> Iterator[Entry]:
    """Everything said in one agent run, each item once. None stands for the calls outside any agent."""
    recorded = conversations.message_spans(agent)
    said = _from_message_spans(conversations, agent) if recorded else _from_requests(conversations, agent)
    notices = deque(sorted(_notices(conversations, agent), key=lambda notice: notice.time))
    for entry in said:
        while notices and (notices[0].time < entry.time or (entry.call and notices[0].time <= entry.call.start)):
            yield notices.popleft()
        yield entry
    yield from notices


def outermost_transcript(conversations: Conversations) -> Iterator[Entry]:
    """That of each outermost agent in turn, without the history that one was handed by another."""
    agents: Sequence[Node | None] = conversations.tree.agents or [None]
    said: set[tuple[str, str, str]] = set()
    for agent in agents:
        entries = list(transcript(conversations, agent))
        yield from (entry for entry in entries if not (entry.earlier and entry.item.meaning in said))
        said.update(entry.item.meaning for entry in entries)


def _notices(conversations: Conversations, agent: Node | None) -> Iterator[Entry]:
    for tool in conversations.members(agent, Kind.TOOL):
        if tool.handoff:
            yield Entry(Item(HANDOFF, f"{tool.agent_name} handed off to {tool.handoff}"), tool.end)
    for node in conversations.members(agent, Kind.OTHER):
        if node.span.facts.failed_check:
            yield Entry(Item(SENT_BACK, conversations.why_sent_back(node)), node.start - 1)
    # Message spans do not hold the instructions of an agent that takes over.
    if conversations.message_spans(agent):
        for before, call in pairwise(conversations.members(agent, Kind.MODEL)):
            if call.agent_name != before.agent_name and (instructions := conversations.call_content(call).instructions):
                yield Entry(Item(INSTRUCTIONS, instructions, name=call.agent_name), call.start)


def _from_message_spans(conversations: Conversations, agent: Node | None) -> Iterator[Entry]:
    calls = conversations.members(agent, Kind.MODEL)
    if calls and (instructions := conversations.call_content(calls[0]).instructions):
        yield Entry(Item(INSTRUCTIONS, instructions), 0)
    for node in conversations.message_spans(agent):
        if item := conversations.message(node):
            call = node.parent if node.parent and node.parent.kind is Kind.MODEL else None
            yield Entry(item, node.start, call, node.span.facts.from_history)


def _from_requests(conversations: Conversations, agent: Node | None) -> Iterator[Entry]:
    calls = conversations.members(agent, Kind.MODEL)
    said = False
    for index, call in enumerate(calls):
        turn = conversations.turn(call)
        new = turn.new_items
        if said and not any(item.is_result for item in new):
            yield from _tool_results(conversations, agent, index - 1)
        if turn.new_instructions:
            yield Entry(Item(INSTRUCTIONS, turn.new_instructions), call.start)
        history = 0 if index else _count_earlier(new)
        yield from (Entry(item, call.start, earlier=number < history) for number, item in enumerate(new))
        yield from (Entry(item, call.end, call) for item in turn.content.response)
        said = said or bool(turn.content.request or turn.content.response)
    if said:
        yield from _tool_results(conversations, agent, len(calls) - 1)
    elif agent:
        own = content.call_content(conversations.data(agent))
        yield from (Entry(item, agent.start) for item in own.request)
        yield from (Entry(item, agent.end) for item in own.response)


def _count_earlier(request: list[Item]) -> int:
    """A run's own input is what follows the last thing that the model said."""
    own = takewhile(lambda item: item.type.startswith("input") or item.is_result, reversed(request))
    return len(request) - sum(1 for _ in own)


def _tool_results(conversations: Conversations, agent: Node | None, call_index: int) -> Iterator[Entry]:
    """From the tools' own spans, for when no request holds them."""
    for tool in conversations.tools_after(agent, call_index):
        call = conversations.tool_call(tool)
        yield from (Entry(item, tool.end) for item in call.result)
        if tool.span.failed and not call.result:
            failure = Item("tool_result_text", conversations.preview(tool), call.tool_use_id, is_error=True)
            yield Entry(failure, tool.end)


def question(conversations: Conversations, whole: bool = False) -> str | None:
    """What the user asked in this trace, rather than in the history before it.

    With `whole`, it has every part of the question, in full. Otherwise it is the last part, and may be a preview.
    """
    parts = _question_parts(conversations, whole)
    return "\n\n".join(parts if whole else parts[-1:]) or None


def _question_parts(conversations: Conversations, whole: bool) -> list[str]:
    tree = conversations.tree
    agent = tree.agents[0] if tree.agents else None
    data = conversations.data(agent or tree.tops[0])
    needs_more = whole and spanwise.was_cut(data, spanwise.INPUT_MESSAGES)
    if agent and not needs_more and (asked := _last_input(content.call_content(data).request)):
        return asked
    # The message spans are tried before any request, to which middleware may have added messages of its own.
    if asked := _last_given(conversations, agent):
        return asked
    calls = conversations.members(agent, Kind.MODEL)
    if calls and (asked := _last_input(conversations.call_content(calls[0]).request)):
        return asked
    if given := content.plain_input_output(data)[0]:
        return [given]
    while not calls and (delegates := conversations.delegates(agent)):
        agent = delegates[0]
        calls = conversations.members(agent, Kind.MODEL)
    return _last_input(conversations.call_content(calls[0]).request) if calls else []


def _last_given(conversations: Conversations, agent: Node | None) -> list[str]:
    """The caller's last text, after those that came with it."""
    found: list[Node] = []
    for node in reversed(list(conversations.message_spans(agent))):
        is_given = node.label.startswith("input") and spanwise.was_given(conversations.data(node))
        if found and (not is_given or node.span.facts.from_history != found[0].span.facts.from_history):
            break
        if is_given and node.label == "input_text":
            found.append(node)
    return [item.content for node in reversed(found) if (item := conversations.message(node))]


def _last_input(request: Sequence[Item]) -> list[str]:
    """The user's last text, after those that came with it."""
    backwards = dropwhile(lambda item: item.type != "input_text", reversed(request))
    together = takewhile(lambda item: item.type.startswith("input"), backwards)
    return [item.content for item in together if item.type == "input_text" and item.content][::-1]


def answer(conversations: Conversations, agent: Node | None) -> str | None:
    """None if the run gave none, or it was not recorded."""
    said = _own_answer(conversations, agent)
    while said is None and agent and agent.status == "ok" and (agent := conversations.successor(agent)):
        said = _own_answer(conversations, agent)
    return said


def _own_answer(conversations: Conversations, agent: Node | None) -> str | None:
    gave_none = agent.status != "ok" if agent else conversations.tree.status == "error"
    if gave_none:
        return None
    if agent and agent.span.facts.from_spanwise:
        return _spanwise_answer(conversations, agent)
    data = conversations.data(agent or conversations.tree.tops[0])
    if said := content.given_answer(data):
        return said
    calls = conversations.members(agent, Kind.MODEL)
    if calls and (said := _text(conversations.call_content(calls[-1]).response)):
        return said
    # Where the output holds messages and none is an answer, it is the state of a run that stopped early.
    response = content.call_content(data).response
    return (_text(response) if response else content.plain_input_output(data)[1]) or None


def _spanwise_answer(conversations: Conversations, agent: Node) -> str | None:
    """What the caller got. That need not be what the last model call said, since middleware and tools have a say."""
    data = conversations.data(agent)
    if content.finish_reason(data) == "approval" or spanwise.OUTPUT_MESSAGES not in data.attributes:
        return None
    preview = _text(content.call_content(data).response)
    if not spanwise.was_cut(data, spanwise.OUTPUT_MESSAGES):
        return preview
    # Version 0.1.0 kept only a preview here, so look for the message that begins like it. A structured answer is
    # written anew from the model's JSON, and may begin differently.
    start = "" if spanwise.is_structured(data) else preview.removesuffix("…")
    in_full = (said for said in _possible_answers(conversations, agent) if said and said.startswith(start))
    return next(in_full, preview or None)


def _possible_answers(conversations: Conversations, agent: Node) -> Iterator[str]:
    """The result of a tool that ended the run, and then what each model call said, the latest first."""
    for tool in conversations.members(agent, Kind.TOOL):
        if tool.status == "ok" and spanwise.ends_run(conversations.data(tool)):
            yield "".join(item.content for item in conversations.tool_call(tool).result)
    for call in reversed(conversations.members(agent, Kind.MODEL)):
        yield _text(conversations.call_content(call).response)


def _text(response: list[Item]) -> str:
    """What follows the last tool call or result."""
    last = takewhile(lambda item: item.type != "tool_use" and not item.is_result, reversed(response))
    return "".join(reversed([item.content for item in last if item.type == "output_text"]))
