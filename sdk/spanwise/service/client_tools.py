"""Tools that a client declares, and runs itself."""

import re
from collections.abc import Sequence
from typing import Any

from spanwise.agent import Agent
from spanwise.items import ToolDef, encodable, to_json, wire_name
from spanwise.service.display import Display
from spanwise.service.problems import invalid
from spanwise.tools import external_tool
from spanwise.tools.callee import Callee

_MOST_TOOLS = 128


def with_client_tools(agent: Agent[Any], declared: Sequence[ToolDef], display: Display) -> Agent[Any]:
    """A copy of the agent that has these tools too, as do the agents that it hands off to."""
    if len(declared) > _MOST_TOOLS:
        raise invalid(f"A request may declare at most {_MOST_TOOLS} tools.")
    specs = agent.reachable_specs()
    taken = {wire_name(tool.name) for spec in specs for tool in spec.tools} | display.answer_tools
    taken |= {tool.name for spec in specs for tool in spec.provider_tools}
    tools = []
    for tool in declared:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", tool.name):
            raise invalid("A tool's name has up to 64 letters, digits, _ and -, and starts with a letter or _.")
        if tool.name in taken:
            raise invalid(f"There is a tool named {tool.name} already. Give yours another name.")
        if not display.shows(tool.name):
            raise invalid(f"show_tools hides {tool.name}, so the client would not get its arguments.")
        taken.add(tool.name)
        try:
            if not isinstance(tool.parameters, dict):
                raise ValueError
            # Raises for what no request to a model could carry.
            to_json(tool.parameters)
            tools.append(external_tool(tool.name, encodable(tool.description), tool.parameters))
        except (ValueError, RecursionError):
            raise invalid(f'The parameters of {tool.name} must be a JSON schema with the type "object".') from None
        tools[-1].is_from_client = True
    return _with_tools(agent, tools)


def _with_tools(agent: Agent[Any], tools: Sequence[Callee]) -> Agent[Any]:
    extended = agent.with_middleware()  # With no arguments, this is a plain copy.
    extended.tools = [*agent.tools, *tools]

    def extended_targets() -> list[Agent[Any]]:
        targets = agent.handoffs() if callable(agent.handoffs) else agent.handoffs
        return [_with_tools(target, tools) for target in targets]

    if agent.handoffs:
        # A function, since handoffs may form a cycle.
        extended.handoffs = extended_targets
    return extended
