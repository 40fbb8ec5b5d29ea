"""The tools of the agent on duty: which there are, and which of them the model was last shown."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from typing import Any

import msgspec

from spanwise.core.spec import Spec
from spanwise.errors import AgentError
from spanwise.items import ToolDef, wire_name
from spanwise.threads import resolved
from spanwise.tools import RunContext
from spanwise.tools.callee import Callee, index_tools
from spanwise.tools.toolset import ToolsetTool, for_run, held_open

logger = logging.getLogger("spanwise.tools")


class Toolbox:
    def __init__(self, spec: Spec, listed: Sequence[Callee] = ()) -> None:
        self._spec = spec
        self._tools = [*spec.tools, *listed]
        self.definitions = [tool.definition for tool in self._tools]
        self.by_name = index_tools([*self._tools, spec.output_tool] if spec.output_tool else self._tools)
        self.may_disable = any(tool.enabled is not True for tool in self._tools)
        # The tools in the latest request. None until this run has made one.
        self.shown: Sequence[ToolDef] | None = None
        # Each tool's parameters as JSON, since decoding that is the fastest deep copy.
        self._encoded: dict[str, bytes] = {}

    @classmethod
    async def open(cls, spec: Spec, context: RunContext[Any], toolsets: AsyncExitStack) -> "Toolbox":
        """With the tools that the spec's toolsets list now. They stay open until `toolsets` is closed."""
        listed: list[Callee] = []
        taken = _own_names(spec)
        for given in spec.toolsets:
            try:
                toolset = await for_run(given, context)
                await toolsets.enter_async_context(held_open(toolset))
                tools = [ToolsetTool(toolset, definition) for definition in await toolset.list_tools()]
            except ImportError:
                raise
            except Exception as error:
                raise AgentError(f"Could not list the tools of {given!r}. Check its server. {error!r}") from error
            # A server can add a name at any time, which must neither fail every run nor replace another tool.
            for tool in tools:
                if (name := wire_name(tool.name)) in taken:
                    logger.warning("%r is left out of %r: another tool has its name. Use a prefix.", tool.name, given)
                else:
                    taken.add(name)
                    listed.append(tool)
        return cls(spec, listed)

    async def enabled(self, make_context: Callable[[], RunContext[Any]]) -> list[ToolDef]:
        return [tool.definition for tool in self._tools if await is_enabled(self._spec, tool, make_context)]

    def copies(self, definitions: Sequence[ToolDef]) -> list[ToolDef]:
        """Definitions for hooks to edit, which share nothing with the agent's own."""
        for tool in definitions:
            if tool.name not in self._encoded:
                self._encoded[tool.name] = msgspec.json.encode(tool.parameters)
        return [
            ToolDef(tool.name, tool.description, msgspec.json.decode(self._encoded[tool.name])) for tool in definitions
        ]

    def without_copies(self, edited: Sequence[ToolDef]) -> list[ToolDef]:
        """The agent's own definition in place of each unchanged copy, since encoded requests are cached by them."""
        own = {definition.name: definition for definition in self.definitions}
        return [own[tool.name] if own.get(tool.name) == tool else tool for tool in edited]


def _own_names(spec: Spec) -> set[str]:
    """The names, as a model sees them, that no toolset can have."""
    names = [tool.name for tool in spec.tools if not tool.is_from_client]
    names += [tool.name for tool in spec.provider_tools]
    if spec.output_tool:
        names.append(spec.output_tool.name)
    return set(map(wire_name, names))


def check_tool_choice(spec: Spec, first: Spec, opened: Toolbox | None = None) -> None:
    """Raise ValueError if the tool_choice of `spec`, a member of the team of `first`, is known not to fit its tools.

    A run's `config` goes to the whole team, so its choice need only fit one of them.
    """
    choice = spec.config.tool_choice
    if choice is None:
        return
    names: list[str] = []
    run_by_provider: list[str] = []
    for member in (first, *first.team.values()):
        if member.config is spec.config:
            run_by_provider += [tool.name for tool in member.provider_tools]
        if member is spec and opened:
            names += [definition.name for definition in opened.definitions]
        elif member.config is spec.config:
            if member.toolsets:
                return  # Its tools are not known until it goes on duty.
            names += [tool.name for tool in member.tools]
    choices = [*dict.fromkeys(names), "required", "none"] if names else ["none"]
    if choice in choices:
        return
    if run_by_provider and choice in ("required", *run_by_provider):
        name = run_by_provider[0] if choice == "required" else choice
        raise ValueError(
            f"tool_choice is {choice!r}, but a tool that the provider runs, such as {name}, cannot be forced. "
            "Ask for it in the instructions."
        )
    raise ValueError(f"tool_choice is {choice!r}. With these tools it can be: {', '.join(choices)}.")


async def is_enabled(spec: Spec, tool: Callee, make_context: Callable[[], RunContext[Any]]) -> bool:
    enabled = spec.substitute_enabled(tool)
    if not callable(enabled):
        return bool(enabled)
    try:
        return bool(await resolved(enabled(make_context())))
    except Exception:
        logger.exception("The enabled function of %s raised, so the tool is disabled.", tool.name)
        return False
