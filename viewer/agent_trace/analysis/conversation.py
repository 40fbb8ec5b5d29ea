"""What was said in a trace: whole requests, what each turn added, tool results and transcripts."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import chain, islice, repeat
from operator import attrgetter
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from agent_trace import text
from agent_trace.analysis.tree import Node, Tree
from agent_trace.dialects import content
from agent_trace.dialects.content import Exchange, Listing, ToolCall
from agent_trace.dialects.items import INSTRUCTIONS, Item, canonical
from agent_trace.spans import Kind, SpanData

NOT_RECORDED = Item("not_recorded", "This message's span is not in the trace.")
HOW_TO_CAPTURE = (
    "Content was not captured. Switch it on with configure_tracing(capture_content=True) in spanwise, or set "
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=SPAN_ONLY, and run again."
)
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


class _Messages(Sequence[Item]):
    """Items that are read from their spans only when looked at, since a long run's requests share nearly all."""

    def __init__(self, nodes: list[Node | None], read: Callable[[Node], Item | None]) -> None:
        self.nodes, self._read = nodes, read

    def __len__(self) -> int:
        return len(self.nodes)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        node = self.nodes[index]
        return (node and self._read(node)) or NOT_RECORDED


class Turn(Struct):
    """A model call. The first `kept` items of its request are those of the call before, with that one's response."""

    exchange: Exchange
    before: Exchange | None
    kept: int

    @property
    def new_items(self) -> list[Item]:
        return list(self.exchange.request[self.kept :])

    @property
    def new_instructions(self) -> str | None:
        """None when they are unchanged, and empty when they were withdrawn."""
        now, before = self.exchange.instructions, self.before and self.before.instructions
        return None if now == before else now or ""

    @property
    def new_tools(self) -> list[dict[str, object]] | None:
        now, before = self.exchange.tools, self.before.tools if self.before else None
        return None if now == before else now or []


class Conversations:
    """Reads one tree's content on demand. For spanwise that is the message spans: other spans hold only previews."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.data = lru_cache(maxsize=32)(self._data)
        self.exchange = lru_cache(maxsize=8)(self._exchange)
        self.message = lru_cache(maxsize=None)(self._message)
        self.preview = lru_cache(maxsize=1024)(self._preview)
        self._listing = lru_cache(maxsize=None)(self._read_listing)
        self._answered_calls = lru_cache(maxsize=8)(self._match_tools)

    def _data(self, node: Node) -> SpanData:
        return node.span.read()

    def _message(self, node: Node) -> Item | None:
        return content.message(self.data(node))

    def prepare(self) -> None:
        """Build the lookup tables now, so that no later question has to."""
        _ = self._members, self._indexed

    @cached_property
    def _members(self) -> dict[tuple[Node | None, Kind], list[Node]]:
        members: dict[tuple[Node | None, Kind], list[Node]] = {}
        for node in sorted(self.tree.nodes, key=attrgetter("start")):
            members.setdefault((node.agent, node.kind), []).append(node)
        return members

    @cached_property
    def _indexed(self) -> dict[Node | None, dict[int, Node]]:
        indexed: dict[Node | None, dict[int, Node]] = {}
        for node in self.tree.nodes:
            if (index := node.span.facts.message_index) is not None:
                indexed.setdefault(node.agent, {})[index] = node
        return {agent: dict(sorted(messages.items())) for agent, messages in indexed.items()}

    def members(self, agent: Node | None, kind: Kind) -> list[Node]:
        """An agent's own spans of one kind, in start order."""
        return self._members.get((agent, kind), [])

    def _last_call_index(self, node: Node) -> int:
        calls = self.members(node.agent, Kind.MODEL)
        index = bisect_right(calls, node.start, key=attrgetter("start")) - 1
        while node.kind is Kind.MODEL and calls[index] is not node:
            index -= 1
        return index

    def nearest_call(self, node: Node) -> Node | None:
        """The model call that led to a span; for an agent, its last."""
        if node.kind is Kind.AGENT:
            return next(reversed(self.members(node, Kind.MODEL)), None)
        calls = self.members(node.agent, Kind.MODEL)
        return calls[max(self._last_call_index(node), 0)] if calls else None

    def _child_items(self, node: Node) -> list[Item]:
        children = [child for child in node.children if child.span.facts.message_index is not None]
        children.sort(key=lambda child: child.span.facts.message_index or 0)
        return [item for child in children if (item := self.message(child))]

    def holder(self, call: Node, attribute: str) -> SpanData | None:
        """The span that holds a call's instructions or tool definitions; None if it is not in the trace."""
        data = self.data(call)
        if holder_id := content.holder_id(data, attribute):
            holder = self.tree.by_id.get(holder_id)
            return self.data(holder) if holder else None
        return data

    def _read_listing(self, call: Node) -> Listing | None:
        return content.request_listing(self.data(call))

    def _request(self, call: Node) -> list[Node | None]:
        """A request's message spans, gathered backwards through the requests that it continues. None is a lost one."""
        messages = self._indexed.get(call.agent, {})
        wanted = 2 * len(messages) + 1000  # a damaged range could name billions
        parts: list[Iterable[Node | None]] = []
        seen: set[Node] = set()
        node: Node | None = call
        while wanted and node and node not in seen and (listing := self._listing(node)):
            seen.add(node)
            own = map(messages.get, chain.from_iterable(listing.ranges))
            parts.append(islice(own if node is call else chain(own, repeat(None)), max(wanted - listing.shared, 0)))
            wanted, node = min(wanted, listing.shared), self.tree.by_id.get(listing.base_id)
        return [*repeat(None, wanted), *chain.from_iterable(reversed(parts))]

    def _exchange(self, call: Node) -> Exchange:
        if self._listing(call) is None:
            return content.exchange(self.data(call))
        request = _Messages(self._request(call), self.message)
        instructions = self.holder(call, content.SYSTEM_INSTRUCTIONS)
        tools = self.holder(call, content.TOOL_DEFINITIONS)
        return Exchange(
            content.instructions(instructions) if instructions else None,
            content.tool_definitions(tools) if tools else None,
            request,
            self._child_items(call),
        )

    def turn(self, call: Node) -> Turn:
        index = self._last_call_index(call)
        before = self.exchange(self.members(call.agent, Kind.MODEL)[index - 1]) if index else None
        now = self.exchange(call)
        return Turn(now, before, _shared_items(before, now.request) if before else 0)

    def arguments(self, tool: Node) -> str | None:
        data = self.data(tool)
        call = content.tool_call(data)
        if content.was_cut(data, content.TOOL_ARGUMENTS):
            messages = self.members(tool.agent, Kind.MESSAGE)
            earlier = map(
                messages.__getitem__, reversed(range(bisect_right(messages, tool.start, key=attrgetter("start"))))
            )
            uses = (self.message(node) for node in earlier if node.label == "tool_use")
            return next((use.content for use in uses if use and use.tool_use_id == call.tool_use_id), call.arguments)
        return call.arguments

    def tool_call(self, tool: Node) -> ToolCall:
        """A tool's call in full, with its result as the model saw it."""
        call = content.tool_call(self.data(tool))
        if tool.span.facts.from_spanwise:
            return ToolCall(call.tool_use_id, self.arguments(tool), self._child_items(tool) or call.result)
        index = self._last_call_index(tool)
        if index >= 0 and (answered := self._answered_calls(tool.agent, index).get(tool)):
            use, seen = answered
            call = ToolCall(use.tool_use_id, use.content, seen or call.result)
        failed = tool.span.failed
        result = [replace(item, tool_use_id=call.tool_use_id, is_error=item.is_error or failed) for item in call.result]
        return ToolCall(call.tool_use_id, call.arguments, result)

    def _match_tools(self, agent: Node | None, index: int) -> dict[Node, tuple[Item, list[Item]]]:
        """Pair the tool spans after a model call with the calls that it made, and the results in the next request."""
        calls, tools = self.members(agent, Kind.MODEL), self.members(agent, Kind.TOOL)
        following = calls[index + 1 : index + 2]
        low = bisect_right(tools, calls[index].start - 1, key=attrgetter("start"))
        high = bisect_right(tools, following[0].start - 1, key=attrgetter("start")) if following else len(tools)
        uses = [item for item in self.exchange(calls[index]).response if item.type == "tool_use"]
        results = [item for call in following for item in self.turn(call).new_items if item.is_result]
        matched = {}
        for tool in tools[low:high]:
            call = content.tool_call(self.data(tool))
            named = [use for use in uses if use.name == tool.label]
            candidates = [use for use in uses if use.tool_use_id == call.tool_use_id != ""]
            candidates += [use for use in named if canonical(use.content) == canonical(call.arguments or "")]
            if use := next(iter(candidates or named), None):
                uses.remove(use)
                matched[tool] = use, [item for item in results if item.tool_use_id == use.tool_use_id]
        return matched

    def transcript(self, agent: Node | None) -> Iterator[Item]:
        """Everything said in one agent run, each item once. None stands for the calls outside any agent."""
        calls = self.members(agent, Kind.MODEL)
        if messages := self._indexed.get(agent):
            if calls and (instructions := self.exchange(calls[0]).instructions):
                yield Item(INSTRUCTIONS, instructions)
            yield from filter(None, map(self.message, messages.values()))
            return
        said = False
        for call in calls:
            turn = self.turn(call)
            if turn.new_instructions:
                yield Item(INSTRUCTIONS, turn.new_instructions)
            yield from turn.new_items + turn.exchange.response
            said = said or bool(turn.exchange.request or turn.exchange.response)
        if said:
            for tool in self.members(agent, Kind.TOOL):
                if tool.start >= calls[-1].start:
                    yield from self.tool_call(tool).result
        elif agent:
            own = content.exchange(self.data(agent))
            yield from (*own.request, *own.response)

    def first_input(self, agent: Node | None) -> str:
        """What the user asked in this run, rather than in the history before it."""
        sources = [agent] if agent else []
        for node in sources + self.members(agent, Kind.MODEL)[:1]:
            request = content.exchange(self.data(node)).request
            if asked := next((item.content for item in reversed(request) if item.type == "input_text"), ""):
                return asked
        return content.plain_input_output(self.data(agent or self.tree.tops[0]))[0]

    def trace_input(self) -> str:
        agent = next((node for node in self.tree.nodes if node.kind is Kind.AGENT), None)
        return text.one_line(self.first_input(agent))

    def _preview(self, node: Node) -> str:
        """A few words on a span, for its row in the tree."""
        if node.span.failed:
            failure = content.failure(self.data(node))
            return text.one_line(": ".join(filter(None, (failure.type.rpartition(".")[2], failure.message))))
        if node.kind is Kind.TOOL:
            return text.one_line(text.pretty(content.tool_call(self.data(node)).arguments or "", indent=None))
        if node.kind is Kind.MESSAGE and (item := content.message(self.data(node))):
            said = text.pretty(item.content, indent=None) if item.tool_use_id else item.content
            return text.one_line(f"{item.name or item.kind} {said[:1000]}")
        return ""


def _shared_items(before: Exchange, request: Sequence[Item]) -> int:
    shared = 0
    if isinstance(before.request, _Messages) and isinstance(request, _Messages):
        old, new = before.request.nodes, request.nodes
        shared = len(old) if new[: len(old)] == old else common_prefix(old, new)
    for item in [*before.request[shared:], *before.response][: len(request) - shared]:
        now = request[shared]
        if item != now and (item.tool_use_id, item.meaning) != (now.tool_use_id, now.meaning):
            break
        shared += 1
    return shared


def common_prefix(old: Sequence[object], new: Sequence[object]) -> int:
    differing = (index for index, (left, right) in enumerate(zip(old, new, strict=False)) if left != right)
    return next(differing, min(len(old), len(new)))


def with_headings(items: Iterable[Item], earlier: Iterable[Item] = ()) -> Iterator[tuple[str, str, Item]]:
    """Each item with who speaks, and the tool or file type that it concerns."""
    names = {item.tool_use_id: item.name for item in earlier if item.name}
    for item in items:
        if item.type == "tool_use":
            names[item.tool_use_id] = item.name
        speaker = "error" if item.is_error else SPEAKERS.get(item.type, item.type.replace("_", " "))
        yield speaker, text.dotted(names.get(item.tool_use_id, ""), item.kind), item
