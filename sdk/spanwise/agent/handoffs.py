"""The tool through which one agent hands the conversation to another."""

from typing import Any

from spanwise.items import ToolDef
from spanwise.tools import RunContext
from spanwise.tools.callee import Callee, HandedOff


class HandoffTool(Callee):
    idempotent = True
    is_part_of_the_loop = True

    def __init__(self, target: str, description: str | None) -> None:
        self._target = target
        summary = f"Hand the conversation to {target}, who then answers the user. {description or ''}".strip()
        self.definition = ToolDef(f"transfer_to_{target}", summary, {"type": "object", "properties": {}})

    async def invoke(self, parsed: Any, context: RunContext[Any]) -> HandedOff:
        return HandedOff(self._target)
