"""Which tools an end user may look into, and how their calls and results are shown."""

import inspect
import json
import logging
from collections.abc import Callable, Sequence
from typing import Any

from spanwise.agent import Agent, pending_calls
from spanwise.items import File, Item, ProviderToolResult, ProviderToolUse, ResultItem, ToolResultFile, ToolUse
from spanwise.service.problems import log
from spanwise.service.schemas import Call, PendingCall
from spanwise.service.updates import Called, Returned

ShowTools = bool | Callable[[str], object]


class Display:
    def __init__(self, agent: Agent[Any], show_tools: ShowTools) -> None:
        if not (isinstance(show_tools, bool) or callable(show_tools)) or inspect.iscoroutinefunction(show_tools):
            raise TypeError("show_tools must be True, False or a plain function of a tool's name.")
        self._show_tools = show_tools
        first = agent.reachable_specs()[0]
        team = [first, *first.team.values()]
        self.first_agent = first.name
        self._tools = {(spec.name, tool.name): tool for spec in team for tool in spec.tools}
        self.answer_tools = {spec.output_tool.name for spec in team if spec.output_tool}
        self._checks = {spec.name: bool(spec.validators or spec.output_tool) for spec in team}
        # The first agent's middleware stays in force after a handoff.
        self._guards = {
            spec.name: any(
                getattr(middleware, "critical", False)
                for middleware in (*first.hooks["after_model"], *spec.hooks["after_model"])
            )
            for spec in team
        }

    def guards_responses(self, agent: str) -> bool:
        """Whether a critical hook may edit or block what this agent's model writes."""
        return self._guards[agent] if agent in self._guards else any(self._guards.values())

    def checks_answers(self, agent: str) -> bool:
        """Whether this agent's answer can be rejected. For an agent that no longer exists, whether any can."""
        return self._checks[agent] if agent in self._checks else any(self._checks.values())

    def shows(self, tool_name: str) -> bool:
        if isinstance(self._show_tools, bool):
            return self._show_tools
        try:
            verdict = self._show_tools(tool_name)
        except Exception as error:
            log(logging.ERROR, "show_tools_failed", error)
            return False
        return bool(verdict) and not inspect.isawaitable(verdict)

    def agent_after(self, items: Sequence[Item]) -> str:
        """The name of the agent that has the conversation after these items."""
        own_calls = (item for item in reversed(items) if isinstance(item, ToolUse) and not item.parent_call_id)
        return next((call.handed_to for call in own_calls if call.handed_to), self.first_agent)

    def called(self, call: ToolUse | ProviderToolUse, agent: str) -> Called:
        shown_input = self._input(call, agent) if self.shows(call.name) else None
        return Called(call.tool_use_id, call.name, shown_input, isinstance(call, ProviderToolUse))

    def returned(self, call: Called, results: Sequence[ResultItem | ProviderToolResult]) -> Returned:
        ok = not any(getattr(result, "is_error", False) for result in results)
        if not self.shows(call.name):
            return Returned(call, ok)
        files = [File(result.kind, result.content) for result in results if isinstance(result, ToolResultFile)]
        return Returned(call, ok, "\n".join(map(_result_text, results)), files)

    def pending(self, rows: Sequence[Item], *, for_approver: bool = False) -> list[PendingCall]:
        """The calls that wait. An approver sees all arguments, since nobody can decide a call without them."""
        open_calls = {row.tool_use_id: row for row in rows if isinstance(row, ToolUse) and row.call_status != "done"}
        if not open_calls:
            return []

        def is_shown(call: ToolUse) -> bool:
            # What a hidden sub-agent passes to its tools comes from its own hidden arguments.
            parent = open_calls.get(call.parent_call_id or "")
            return self.shows(call.name) and (parent is None or is_shown(parent))

        # Find the agent as it was before the paused turn, since a handoff in that turn has not taken effect yet.
        first_open = next(at for at, row in enumerate(rows) if isinstance(row, ToolUse) and row.call_status != "done")
        while first_open and isinstance(rows[first_open - 1], ToolUse):
            first_open -= 1
        agent = self.agent_after(rows[:first_open])
        return [
            PendingCall(
                id=call.tool_use_id,
                name=call.name,
                input=self._input(call, agent) if for_approver or is_shown(call) else None,
                waits_for=call.waits_for or "approval",
            )
            for call in pending_calls(rows)
        ]

    def _input(self, call: ToolUse | ProviderToolUse, agent: str) -> Any:
        # The calls of toolsets and sub-agents are shown as the model wrote them.
        tool = None if call.parent_call_id else self._tools.get((agent, call.name))
        text = getattr(call, "edited_arguments", None) or call.content
        try:
            arguments = tool.to_json_value(tool.parse(text)) if tool else json.loads(text.strip() or "{}")
            # Raises for what a response cannot carry: a lone surrogate, or very deep nesting. The five lists stand for
            # the levels that a response puts around a call.
            Call(id="", name="", input=[[[[[arguments]]]]]).model_dump_json()
        except Exception:
            return text
        return arguments


def _result_text(result: ResultItem | ProviderToolResult) -> str:
    if isinstance(result, ToolResultFile):
        return f"({result.kind} file)"
    return "The tool failed." if getattr(result, "crashed", False) else result.content
