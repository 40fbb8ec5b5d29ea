"""Reads a replay fixture. docs/replay-format.md has the format."""

import json
import os
from collections.abc import Container
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from spanwise.items import ToolDef
from spanwise.models.protocol import FinishReason
from spanwise.usage import Usage

VERSION = 2
Row = dict[str, Any]


class RecordedResponse(Struct):
    items: list[Row]
    finish_reason: FinishReason = "stop"
    usage: Usage = Usage()


class RecordedError(Struct):
    kind: str
    message: str | None = None
    status: int | None = None


class RecordedCall(Struct):
    messages: list[Row] = []
    kept: int = 0
    reason: str | None = None
    skipped: list[str] = []
    instructions: str | None = None
    tools: list[Row] | None = None
    response: RecordedResponse | None = None
    error: RecordedError | None = None

    @property
    def is_a_turn(self) -> bool:
        """Whether the loop made this call, and not middleware."""
        return self.reason not in ("compaction", "middleware")


class RecordedTool(Struct):
    tool_use_id: str
    name: str
    result: list[Row] = []
    ends_run: bool = False
    unknown_tool: bool = False
    runs: list["RecordedRun"] = []


class RecordedRun(Struct):
    agent: str
    calls: list[RecordedCall] = []
    tools: list[RecordedTool] = []
    # Runs that a hook started.
    runs: list["RecordedRun"] = []

    def tool_for(self, call_id: str) -> RecordedTool | None:
        return next((tool for tool in self.tools if tool.tool_use_id == call_id), None)

    def shown_next(self, start: int, shown: list[Row] | None) -> list[Row] | None:
        """The tools of the next turn from this call on, given those of the call before. None if none are recorded."""
        for call in self.calls[start:]:
            shown = shown if call.tools is None else call.tools
            if call.is_a_turn:
                break
        return shown

    def definitions(self, start: int, handoffs: Container[str]) -> list[ToolDef]:
        """The tools that the calls from this one on were shown, until one of them uses a tool in `handoffs`."""
        if not self.calls:
            # Only requests hold definitions, so the names of the tools that it ran are all that is known.
            return [ToolDef(name, "", {}) for name in dict.fromkeys(tool.name for tool in self.tools)]
        rows: dict[str, Row] = {}
        for call in self.calls[start:]:
            rows |= {row["name"]: row for row in call.tools or ()}
            if call.response and any(row.get("name") in handoffs for row in call.response.items):
                break
        return [ToolDef(name, row.get("description") or "", row.get("parameters") or {}) for name, row in rows.items()]


class Fixture(Struct):
    runs: list[RecordedRun]
    version: int
    source: Literal["spanwise", "other"] = "spanwise"


def read_fixture(path: str | os.PathLike[str]) -> Fixture:
    try:
        document = json.loads(Path(path).read_bytes())
        if not isinstance(document, dict) or document.get("format") != "spanwise-replay":
            raise ValueError("Make one with `agent-trace export PATH --format replay`.")
        if document.get("version") not in range(1, VERSION + 1):
            raise ValueError(
                f"It has version {document.get('version')}, and this spanwise reads 1 to {VERSION}. Upgrade."
            )
        return msgspec.convert(document, Fixture)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a replay fixture that can be read. {error}") from None
