"""What was said in a trace: whole requests, what each turn added, and tool calls with their results."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import chain, islice, repeat
from operator import attrgetter
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from agent_trace import text
from agent_trace.analysis.pairing import pair_up
from agent_trace.analysis.tree import Tree
from agent_trace.dialects import content
from agent_trace.dialects.content import CallContent, ToolCall
from agent_trace.dialects.items import Item, canonical
from agent_trace.dialects.sdks import spanwise
from agent_trace.dialects.sdks.spanwise import Listing
from agent_trace.nodes import Node
from agent_trace.spans import Kind, SpanData

NOT_RECORDED = Item("not_recorded", "This message's span is not in the trace.")
HOW_TO_CAPTURE = (
    "No content was recorded. Switch it on with configure_tracing(capture_content=True) in spanwise, or set "
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=SPAN_ONLY. If your SDK sends it as log records, open those too."
)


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

    content: CallContent
    before: CallContent | None
    kept: int

    @property
    def new_items(self) -> list[Item]:
        return list(self.content.request[self.kept :])

    @property
    def new_instructions(self) -> str | None:
        """None when they are unchanged, and empty when they were withdrawn."""
        now, before = self.content.instructions, self.before and self.before.instructions
        return None if now == before else now or ""

    @property
    def new_tools(self) -> list[dict[str, object]] | None:
        now, before = self.content.tools, self.before.tools if self.before else None
        return None if now == before else now or []


class Conversations:
    """Reads one tree's content on demand. For spanwise that is the message spans: other spans hold only previews."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.data = lru_cache(maxsize=32)(self._data)
        self.call_content = lru_cache(maxsize=8)(self._call_content)
        self.message = lru_cache(maxsize=None)(self._message)
        self.preview = lru_cache(maxsize=1024)(self._preview)
        self._listing = lru_cache(maxsize=None)(self._read_listing)
        self._answered_calls = lru_cache(maxsize=8)(self._match_tools)

    def _data(self, node: Node) -> SpanData:
        return self.tree.trace.read(node.span)

    def _message(self, node: Node) -> Item | None:
        return spanwise.message(self.data(node))

    def prepare(self) -> None:
        """Build the lookup tables now, so that no later question has to."""
        _ = self._members, self._indexed

    @cached_property
    def _members(self) -> dict[tuple[Node | None, Kind], list[Node]]:
        members: dict[tuple[Node | None, Kind], list[Node]] = {}
        for node in sorted(self.tree.nodes, key=attrgetter("start")):
            members.setdefault((_owner(node), node.kind), []).append(node)
        return members

    @cached_property
    def _indexed(self) -> dict[Node | None, dict[int, Node]]:
        indexed: dict[Node | None, dict[int, Node]] = {}
        for node in self.tree.nodes:
            if (index := node.span.facts.message_index) is not None:
                indexed.setdefault(node.agent, {})[index] = node
        return {agent: dict(sorted(messages.items())) for agent, messages in indexed.items()}

    def members(self, agent: Node | None, kind: Kind) -> list[Node]:
        """An agent's own spans of one kind, in start order. Given a tool, the calls that it made itself."""
        return self._members.get((agent, kind), [])

    def message_spans(self, agent: Node | None) -> Collection[Node]:
        """A spanwise agent's history in order, if content was captured."""
        return self._indexed.get(agent, {}).values()

    def last_active(self, agent: Node) -> str:
        """The name of the agent that had the run when it ended."""
        while successor := self.successor(agent):
            agent = successor
        calls = self.members(agent, Kind.MODEL)
        return spanwise.answered_by(self.data(agent)) or (calls[-1].agent_name if calls else agent.label)

    def delegates(self, agent: Node | None) -> list[Node]:
        """The sub-agents that another SDK's agent ran with no tool between them, as in a workflow or a transfer."""
        if agent is None or agent.span.facts.from_spanwise:
            return []
        return [each for each in self.members(agent, Kind.AGENT) if each.step and each.step.kind is not Kind.TOOL]

    def successor(self, agent: Node | None) -> Node | None:
        """The last of those, if the agent called no model after it."""
        delegates, calls = self.delegates(agent), self.members(agent, Kind.MODEL)
        return delegates[-1] if delegates and not (calls and calls[-1].start > delegates[-1].start) else None

    def _last_call_index(self, node: Node) -> int:
        """Among its agent's model calls: the node's own index, or that of the last call before it. -1 if none."""
        calls = self.members(_owner(node), Kind.MODEL)
        index = bisect_right(calls, node.start, key=attrgetter("start")) - 1
        while node.kind is Kind.MODEL and calls[index] is not node:
            index -= 1
        return index

    def nearest_call(self, node: Node) -> Node | None:
        """The model call that led to a span; for an agent, its last."""
        if node.kind is Kind.AGENT:
            return next(reversed(self.members(node, Kind.MODEL)), None)
        calls = self.members(_owner(node), Kind.MODEL)
        return calls[max(self._last_call_index(node), 0)] if calls else None

    def _child_items(self, node: Node) -> list[Item]:
        children = [child for child in node.children if child.span.facts.message_index is not None]
        children.sort(key=lambda child: child.span.facts.message_index or 0)
        return [item for child in children if (item := self.message(child))]

    def holder(self, call: Node, attribute: str) -> SpanData | None:
        """The span that holds a call's instructions or tool definitions; None if it is not in the trace."""
        data = self.data(call)
        if holder_id := spanwise.holder_id(data, attribute):
            holder = self.tree.by_id.get(holder_id)
            return self.data(holder) if holder else None
        return data

    def _read_listing(self, call: Node) -> Listing | None:
        return spanwise.request_listing(self.data(call))

    def _request(self, call: Node) -> list[Node | None]:
        """A request's message spans, gathered backwards through the requests that it continues. None is a lost one."""
        messages = self._indexed.get(call.agent, {})
        wanted = 2 * len(messages) + 1000  # a damaged range could name billions
        parts: list[Iterable[Node | None]] = []
        seen: set[Node] = set()
        node: Node | None = call
        while wanted and node and node not in seen and (listing := self._listing(node)):
            seen.add(node)
            own: Iterable[Node | None] = map(messages.get, chain.from_iterable(listing.ranges))
            if node is not call:  # padded, in case it lists fewer messages than the later request says it has
                own = chain(own, repeat(None))
            parts.append(islice(own, max(wanted - listing.shared, 0)))
            wanted, node = min(wanted, listing.shared), self.tree.by_id.get(listing.base_id)
        return [*repeat(None, wanted), *chain.from_iterable(reversed(parts))]

    def _call_content(self, call: Node) -> CallContent:
        if self._listing(call) is None:
            own = content.call_content(self.data(call))
            if own.request and not own.instructions and call.step and call.step.kind is Kind.AGENT:
                own.instructions = content.instructions(self.data(call.step))  # some SDKs record them only there
            if not call.twin:
                return own
            other = content.call_content(self.data(call.twin))
            return CallContent(
                own.instructions or other.instructions,
                own.tools or other.tools,
                own.request or other.request,
                own.response or other.response,
            )
        request = _Messages(self._request(call), self.message)
        instructions = self.holder(call, spanwise.SYSTEM_INSTRUCTIONS)
        tools = self.holder(call, spanwise.TOOL_DEFINITIONS)
        return CallContent(
            content.instructions(instructions) if instructions else None,
            content.tool_definitions(tools) if tools else None,
            request,
            self._child_items(call),
        )

    def finish_reason(self, call: Node) -> str:
        return content.finish_reason(self.data(call)) or content.finish_reason(self.data(call.twin or call))

    def turn(self, call: Node) -> Turn:
        index = self._last_call_index(call)
        before = self.call_content(self.members(_owner(call), Kind.MODEL)[index - 1]) if index else None
        now = self.call_content(call)
        return Turn(now, before, _shared_items(before, now.request) if before else 0)

    def arguments(self, tool: Node) -> str | None:
        """From the tool's own span if they are there, which is quicker than finding the call that it answers."""
        recorded = self._recorded_arguments(tool)
        return self.tool_call(tool).arguments if recorded is None else recorded

    def _recorded_arguments(self, tool: Node) -> str | None:
        data = self.data(tool)
        call = content.tool_call(data)
        if spanwise.was_cut(data, spanwise.TOOL_ARGUMENTS):
            messages = self.members(tool.agent, Kind.MESSAGE)
            count_before = bisect_right(messages, tool.start, key=attrgetter("start"))
            earlier = (messages[index] for index in reversed(range(count_before)))
            uses = (self.message(node) for node in earlier if node.label == "tool_use")
            return next((use.content for use in uses if use and use.tool_use_id == call.tool_use_id), call.arguments)
        return call.arguments

    def tool_call(self, tool: Node) -> ToolCall:
        """A tool's call in full, with its result as the model saw it."""
        call = content.tool_call(self.data(tool))
        if tool.span.facts.from_spanwise:
            return ToolCall(call.tool_use_id, self._recorded_arguments(tool), self._child_items(tool) or call.result)
        index, failed = self._last_call_index(tool), tool.span.failed
        if index >= 0 and (answered := self._answered_calls(_owner(tool), index).get(tool)):
            use, seen = answered
            failed = failed or any(item.is_error for item in call.result)
            # Without content capture, some SDKs still list the calls and results, but empty.
            result = [item for item in seen if item.content or call.result] or call.result
            call = ToolCall(use.tool_use_id, use.content or call.arguments, result)
        result = [replace(item, tool_use_id=call.tool_use_id, is_error=item.is_error or failed) for item in call.result]
        return ToolCall(call.tool_use_id, call.arguments, result)

    def tools_after(self, agent: Node | None, index: int) -> list[Node]:
        """The tools that started between an agent's model call of this index and its next."""
        calls, tools = self.members(agent, Kind.MODEL), self.members(agent, Kind.TOOL)
        first = bisect_left(tools, calls[index].start, key=attrgetter("start"))
        if index + 1 == len(calls):
            return tools[first:]
        return tools[first : bisect_left(tools, calls[index + 1].start, key=attrgetter("start"))]

    def _match_tools(self, agent: Node | None, index: int) -> dict[Node, tuple[Item, list[Item]]]:
        """Pair the tool spans after a model call with the calls that it made, and the results in the next request."""
        calls = self.members(agent, Kind.MODEL)
        following = calls[index + 1 : index + 2]
        uses = [item for item in self.call_content(calls[index]).response if item.type == "tool_use"]
        results: dict[str, list[Item]] = defaultdict(list)
        for item in (item for call in following for item in self.turn(call).new_items):
            if item.is_result and item.tool_use_id:
                results[item.tool_use_id].append(item)
        recorded = {tool: content.tool_call(self.data(tool)) for tool in self.tools_after(agent, index)}
        ran = {
            tool: Item("tool_use", call.arguments or "", call.tool_use_id, tool.label)
            for tool, call in recorded.items()
        }
        paired = pair_up(ran, dict(enumerate(uses)), _SAME_CALL)
        return {tool: (uses[place], results[uses[place].tool_use_id]) for tool, place in paired.items()}

    def why_sent_back(self, node: Node) -> str:
        check = spanwise.failed_check(node.span.facts)
        return ": ".join(filter(None, (check, spanwise.answer_problem(self.data(node)))))

    def provider_calls(self, call: Node) -> list[str]:
        """What a spanwise model had its provider's own tools do, such as a search."""
        uses = (self.message(child) for child in call.children if child.label == "provider_tool_use")
        return [f"{use.name} {text.pretty(use.content, indent=None)}" if use else "a tool" for use in uses]

    def _preview(self, node: Node) -> str:
        """A few words on a span, for its row in the tree."""
        if node.span.failed:
            return content.failure(self.data(node)).headline
        if node.kind is Kind.TOOL:
            return text.one_line(text.pretty(self._previewed_arguments(node) or "", indent=None))
        if node.kind is Kind.MODEL and (calls := self.provider_calls(node)):
            return text.one_line(f"provider ran {', '.join(calls)}")
        if node.kind is Kind.RETRIEVAL and (documents := content.documents(self.data(node))):
            return text.plural(len(documents), "document")
        if node.span.facts.failed_check:
            return text.one_line(spanwise.answer_problem(self.data(node)) or self.why_sent_back(node))
        if node.kind is Kind.WAIT:
            return text.one_line(node.span.facts.model)
        if node.kind is Kind.MESSAGE and (item := spanwise.message(self.data(node))):
            said = text.pretty(item.content, indent=None) if item.tool_use_id else item.content
            return text.one_line(f"{item.name or item.kind} {said[:1000]}")
        return ""

    def _previewed_arguments(self, tool: Node) -> str | None:
        return content.tool_call(self.data(tool)).arguments if tool.span.facts.from_spanwise else self.arguments(tool)


def _owner(node: Node) -> Node | None:
    """The agent in whose conversation a span is. The calls that a tool makes itself are the tool's."""
    in_tool = node.step and node.step.kind is Kind.TOOL and node.kind in (Kind.MODEL, Kind.TOOL)
    return node.step if in_tool else node.agent


def _simplified(name: str) -> str:
    """A span may have a tool's title where the model's call has its identifier."""
    return re.sub(r"\W+", "_", name.lower())


# Keys by which a tool's span is known to answer a model's call, the surest first.
_SAME_CALL: tuple[Callable[[Item], Hashable], ...] = (
    lambda use: use.tool_use_id or None,
    lambda use: (_simplified(use.name), canonical(use.content)),
    lambda use: _simplified(use.name),
)


def _shared_items(before: CallContent, request: Sequence[Item]) -> int:
    """How many items at the start of a request repeat the call before, with its response."""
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
