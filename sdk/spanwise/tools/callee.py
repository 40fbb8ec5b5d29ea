"""What the loop asks of anything that a model can call: a function, a toolset's tool, a sub-agent, an external tool."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Generic

from msgspec import Struct

from spanwise.items import ToolDef, WaitsFor, parse_object, wire_name
from spanwise.tools.context import RunContext
from spanwise.tools.quoted_json import unquote_json
from spanwise.tools.typed import Enabled, Needs

if TYPE_CHECKING:
    from spanwise.stores import Store


class Paused:
    """The outcome of a call that has begun, and now has calls of its own waiting."""


class HandedOff(Struct, frozen=True):
    """The outcome of a call that gives the conversation to the agent with this name."""

    agent: str


class Callee(ABC, Generic[Needs]):
    definition: ToolDef
    # As in gen_ai.tool.type.
    kind = "function"
    retries = 0
    timeout: float | None = None
    # Whether a cancel stops it. A sync function goes on in its thread.
    is_async = True
    # Whether it may be invoked again after a crash.
    idempotent = False
    # A flag or a rule. Anything but False means that someone may have to approve a call.
    needs_approval: Any = False
    enabled: Enabled = True
    # Whether it runs even in a replay, as a sub-agent, a handoff and the structured answer do.
    is_part_of_the_loop = False
    # Whether a client of the service declared it. It must never take the place of a toolset's tool.
    is_from_client = False
    # The type of deps that it asks for, if that is known.
    deps_type: Any = None
    # The agent behind it, if it is a sub-agent.
    agent: Any = None
    # The store in which it keeps files or tasks that are private to a conversation, if any.
    private_store: "Store | None" = None

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def may_pause(self) -> bool:
        """Whether a call can wait, itself or in a sub-agent."""
        return bool(self.needs_approval) or self.agent is not None

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"

    def parse(self, arguments: str) -> Any:
        """The model's JSON as values that no other call shares. Raises ValueError, worded for the model."""
        if arguments.strip() in ("", "null"):
            return {}
        parsed = parse_object(unquote_json(arguments, self.definition.parameters))
        if parsed is None:
            raise ValueError("Invalid JSON: the arguments must be one JSON object.")
        return parsed

    def to_json_value(self, parsed: Any) -> Any:
        """What `parse` gave, as plain data."""
        return parsed

    def as_validated(self, arguments: str) -> str:
        """The model's JSON, with the values that validation converts and the defaults that it adds."""
        given = parse_object(arguments) or {}
        # Laid over what was given, since a type may leave a field out of its JSON.
        validated = json.dumps(given | self.to_json_value(self.parse(arguments)), ensure_ascii=False)
        return arguments if validated == json.dumps(given, ensure_ascii=False) else validated

    async def waits_for(self, parsed: Any, context: RunContext[Any]) -> WaitsFor | None:
        """What this call must wait for, if anything. It may change `parsed`."""
        return "approval" if self.needs_approval else None

    @abstractmethod
    async def invoke(self, parsed: Any, context: RunContext[Any]) -> Any:
        """Make one try. The outcome is a `ModelOutput` to finish the run, `Paused`, `HandedOff`, or else a result."""


def index_tools(tools: Sequence[Callee]) -> dict[str, Callee]:
    """Each tool under its own name and under the name that providers see."""
    index: dict[str, Callee] = {}
    for tool in tools:
        name = tool.definition.name
        if other := index.get(for_models := wire_name(name)):
            raise ValueError(
                f"The tools {other.name!r} and {name!r} have the same name for a model. "
                "Rename one, or give its toolset a prefix."
            )
        index[name] = index[for_models] = tool
    return index
