"""A trace as the fixture that `spanwise.testing.replay` reads. See docs/replay-format.md."""

from typing import Any

from msgspec.structs import asdict

from agent_trace.analysis.conversation import HOW_TO_CAPTURE, NOT_RECORDED, Conversations, Turn
from agent_trace.analysis.findings import location
from agent_trace.analysis.tree import Tree
from agent_trace.dialects import content
from agent_trace.dialects.items import Item
from agent_trace.dialects.sdks import spanwise
from agent_trace.nodes import STEPS, Node
from agent_trace.spans import Kind, ViewerError

MAX_NESTING = 64
_ITEM_FIELDS = {
    "input_file": ("kind", "content"),
    "tool_use": ("tool_use_id", "name", "content"),
    "provider_tool_use": ("tool_use_id", "name", "content"),
    "provider_tool_result": ("tool_use_id", "content"),
    "tool_result_text": ("tool_use_id", "content", "is_error"),
    "tool_result_file": ("tool_use_id", "kind", "content"),
}


def fixture(tree: Tree) -> dict[str, Any]:
    try:
        _check_complete(tree)
        runs = _Recorder(tree).runs(None, depth=0)
    except ViewerError as error:
        raise ViewerError(f"trace {tree.trace.trace_id} cannot be replayed: {error}") from error
    from_spanwise = all(node.span.facts.from_spanwise for node in tree.nodes if node.kind is Kind.AGENT)
    return {
        "format": "spanwise-replay",
        "version": 2,
        "trace_id": tree.trace.trace_id,
        "source": "spanwise" if from_spanwise else "other",
        "runs": runs,
    }


def _check_complete(tree: Tree) -> None:
    for node in reversed(tree.nodes):
        if node.kind in STEPS and (node.unfinished or node.span.facts.cancelled):
            raise ViewerError(f"{location(node)} {'is unfinished' if node.unfinished else 'was cancelled'}")
        if node.kind in (Kind.MODEL, Kind.TOOL, Kind.MESSAGE) and not node.agent:
            raise ViewerError(f"the {node.kind} span {location(node)} is under no agent's span")
    if not any(node.kind is Kind.MODEL for node in tree.nodes):
        raise ViewerError("it has no model calls")


class _Recorder:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._conversations = Conversations(tree)

    def runs(self, under: Node | None, depth: int) -> list[dict[str, Any]]:
        agents = [step for step in self._tree.steps_under.get(under, ()) if step.kind is Kind.AGENT]
        if agents and depth >= MAX_NESTING:
            raise ViewerError(f"its agents nest more than {MAX_NESTING} deep")
        return [self._run(agent, depth) for agent in agents]

    def _run(self, agent: Node, depth: int) -> dict[str, Any]:
        members = self._conversations.members
        for node in (node for kind in (Kind.MESSAGE, Kind.MODEL, Kind.TOOL) for node in members(agent, kind)):
            data = self._conversations.data(node)
            if data.damage:
                raise ViewerError(data.damage)
            if spanwise.was_cut(data, spanwise.MESSAGE_CONTENT) and not node.span.facts.discarded:
                raise ViewerError(f"the message {location(node)} was cut to the size cap")
        tools = members(agent, Kind.TOOL)
        # Other SDKs mark a failed result only on the tool's span.
        failed = [tool for tool in tools if tool.span.failed and not tool.span.facts.from_spanwise]
        failed_ids = {self._conversations.tool_call(tool).tool_use_id for tool in failed}
        return _without_none(
            agent=agent.label,
            calls=[self._call(call, failed_ids) for call in members(agent, Kind.MODEL)],
            tools=[self._tool(tool, depth) for tool in tools],
            runs=self.runs(agent, depth + 1) or None,
        )

    def _call(self, call: Node, failed_ids: set[str]) -> dict[str, Any]:
        data, turn = self._conversations.data(call), self._conversations.turn(call)
        self._check_content(call, turn)
        entry = _without_none(
            provider=call.span.facts.provider,
            model=call.label,
            reason=call.span.facts.reason or None,
            skipped=spanwise.skipped_models(data) or None,
            instructions=turn.new_instructions,
            tools=turn.new_tools,
            kept=turn.kept,
            messages=[_item(item, item.tool_use_id in failed_ids) for item in turn.new_items],
        )
        if call.span.failed:
            failure = content.failure(data)
            error = _without_none(kind=failure.type or "unknown", message=failure.message, status=failure.http_status)
            return entry | {"error": error}
        items, finish_reason = turn.content.response, self._conversations.finish_reason(call)
        # Gemini says `stop` after a tool call too.
        if finish_reason not in ("length", "content_filter", "pause") and not call.span.facts.from_spanwise:
            finish_reason = ""
        if finish_reason not in ("stop", "tool_call", "length", "content_filter", "pause"):
            finish_reason = "tool_call" if any(item.type == "tool_use" for item in items) else "stop"
        usage = _without_none(**asdict(call.reported))
        return entry | {"response": {"items": list(map(_item, items)), "finish_reason": finish_reason, "usage": usage}}

    def _check_content(self, call: Node, turn: Turn) -> None:
        data, recorded = self._conversations.data(call), turn.content
        if not call.span.facts.from_spanwise:
            if content.lost_content(data):
                raise ViewerError(f"the content of {location(call)} was cut by OpenTelemetry's attribute limits")
            if content.is_shortened(data):
                raise ViewerError(f"its SDK recorded only a shortened request for {location(call)}")
            if not recorded.request and not recorded.response:
                raise ViewerError(f"{location(call)} has no messages. {HOW_TO_CAPTURE}")
            if not recorded.request:
                raise ViewerError(f"the request of {location(call)} was not recorded, only its response")
            if not recorded.response and not call.span.failed:
                raise ViewerError(f"the response of {location(call)} was not recorded, only its request")
            return
        if spanwise.request_listing(data) is None:
            raise ViewerError(f"{location(call)} has no messages. {HOW_TO_CAPTURE}")
        lost_answer = not call.span.failed and len(recorded.response) < len(content.call_content(data).response)
        if NOT_RECORDED in turn.new_items or lost_answer:
            raise ViewerError(f"message spans of {location(call)} are missing")
        for attribute in (spanwise.SYSTEM_INSTRUCTIONS, spanwise.TOOL_DEFINITIONS):
            holder = self._conversations.holder(call, attribute)
            if holder is None or spanwise.was_cut(holder, attribute):
                raise ViewerError(
                    f"{attribute} of {location(call)} {'was cut to the size cap' if holder else 'is missing'}"
                )

    def _tool(self, tool: Node, depth: int) -> dict[str, Any]:
        data, call = self._conversations.data(tool), self._conversations.tool_call(tool)
        if tool.span.facts.from_spanwise:
            recorded = any(child.kind is Kind.MESSAGE for child in tool.children)
        else:
            recorded = bool(call.tool_use_id and call.result)
        if not (recorded or tool.span.failed or spanwise.is_paused(data)):
            raise ViewerError(f"the result of {location(tool)} is missing")
        return _without_none(
            tool_use_id=call.tool_use_id,
            name=tool.label,
            result=list(map(_item, call.result)),
            ends_run=spanwise.ends_run(data) or None,
            unknown_tool=spanwise.is_unknown_tool(data) or None,
            runs=self.runs(tool, depth + 1) or None,
        )


def _without_none(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _item(item: Item, failed: bool = False) -> dict[str, Any]:
    values = asdict(item) | {"is_error": item.is_error or failed}
    row = {field: values[field] for field in ("type", *_ITEM_FIELDS.get(item.type, ("content",)))}
    return row | _without_none(citations=item.citations or None)
