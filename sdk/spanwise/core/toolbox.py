"""The tools of one run: which there are, and which of them the model was last shown."""

from collections.abc import Sequence
from contextlib import AsyncExitStack

import msgspec

from spanwise.core.spec import Spec
from spanwise.errors import AgentError
from spanwise.items import ToolDef
from spanwise.tools.callee import Callee, index_tools
from spanwise.tools.toolset import ToolsetTool, held_open


class Toolbox:
    def __init__(self, spec: Spec, listed: Sequence[Callee] = ()) -> None:
        tools = [*spec.tools, *listed]
        self.definitions = [tool.definition for tool in tools]
        self.by_name = index_tools([*tools, spec.output_tool] if spec.output_tool else tools)
        # An error for the model names only these. None until this process has made a request.
        self.shown: Sequence[ToolDef] | None = None
        self._encoded: list[bytes] | None = None

    @classmethod
    async def open(cls, spec: Spec, toolsets: AsyncExitStack) -> "Toolbox":
        """With the tools that the spec's toolsets list now. They stay open until `toolsets` is closed."""
        listed: list[Callee] = []
        for toolset in spec.toolsets:
            try:
                await toolsets.enter_async_context(held_open(toolset))
                listed += [ToolsetTool(toolset, definition) for definition in await toolset.list_tools()]
            except ImportError:
                raise
            except Exception as error:
                raise AgentError(f"Could not list the tools of {toolset!r}. Check its server. {error!r}") from error
        return cls(spec, listed)

    def copies(self) -> list[ToolDef]:
        """Definitions for hooks to edit, which share nothing with the agent's own."""
        if self._encoded is None:
            self._encoded = [msgspec.json.encode(definition.parameters) for definition in self.definitions]
        return [
            ToolDef(definition.name, definition.description, msgspec.json.decode(parameters))
            for definition, parameters in zip(self.definitions, self._encoded, strict=True)
        ]

    def without_copies(self, edited: Sequence[ToolDef]) -> list[ToolDef]:
        """The agent's own definition in place of each unchanged copy, since encoded requests are cached by them."""
        own = {definition.name: definition for definition in self.definitions}
        return [own[tool.name] if own.get(tool.name) == tool else tool for tool in edited]
