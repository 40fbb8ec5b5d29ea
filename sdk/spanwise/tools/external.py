"""Tools that the caller runs."""

import copy
from typing import Any

from spanwise.items import ToolDef, WaitsFor
from spanwise.tools.callee import Callee
from spanwise.tools.context import RunContext
from spanwise.tools.options import require


class _ExternalTool(Callee):
    kind = "extension"

    def __init__(self, name: str, description: str, parameters: Any) -> None:
        from spanwise.tools.schema import Schema

        require(isinstance(name, str) and bool(name.strip()), "external_tool", "name", "a string", name)
        require(isinstance(description, str), f"Tool {name}", "description", "a string", description)
        self._schema = None if isinstance(parameters, dict) else Schema(parameters)
        if self._schema is None and parameters.get("type", "object") != "object":
            raise ValueError(f'Tool {name}: a JSON schema for parameters must have the type "object".')
        given = self._schema.json_schema if self._schema else copy.deepcopy(parameters)
        self.definition = ToolDef(name, description, {"type": "object", "properties": {}, **given})

    @property
    def may_pause(self) -> bool:
        return True

    def parse(self, arguments: str) -> Any:
        return self._schema.parse(arguments.strip() or "{}") if self._schema else super().parse(arguments)

    def to_json_value(self, parsed: Any) -> Any:
        return self._schema.to_json_value(parsed) if self._schema else parsed

    async def waits_for(self, parsed: Any, context: RunContext[Any]) -> WaitsFor:
        return "result"

    async def invoke(self, parsed: Any, context: RunContext[Any]) -> Any:
        raise RuntimeError(f"{self.name} is an external tool, which only the caller can run.")


def external_tool(name: str, description: str, parameters: Any) -> Callee:
    """A tool whose result the caller supplies, such as one that runs in the browser.

    A call pauses the run, and is in `result.pending` with `waits_for == "result"`. Go on with
    `approvals={call.tool_use_id: Supply(result)}`.

    Args:
        parameters: A type that pydantic can validate, or a JSON schema as a dict. Only a type is enforced.
    """
    return _ExternalTool(name, description, parameters)
