"""Reads the lines of a version 1 conversation, and upgrades its rows."""

import hashlib
from typing import Any

import msgspec

from spanwise.items import to_items

Row = dict[str, Any]


class _Line(msgspec.Struct):
    at: int | None = None
    drop: int = 0
    items: list[Row] = []
    used_approvals: list[str] = []


class Reader:
    def __init__(self, key: str) -> None:
        self._key = key
        # One list, which holds the rows of paused sub-agents too.
        self._rows: list[Row] = []
        self._used_approvals: set[str] = set()

    def apply(self, source: str) -> None:
        line = msgspec.json.decode(source, type=_Line)
        start = len(self._rows) if line.at is None else line.at
        if start + line.drop > len(self._rows):
            raise ValueError("It changes items that are not there, so an earlier line is missing.")
        # Checked now, so that an error can name the line.
        to_items(line.items)
        self._rows[start : start + line.drop] = line.items
        self._used_approvals.update(line.used_approvals)
        if self._used_approvals and not line.used_approvals:
            # Once a call is answered or gone, its id may come back as a new call's.
            self._used_approvals &= self._ids("tool_use") - self._ids("tool_result")

    def _ids(self, type_prefix: str) -> set[str]:
        return {row["tool_use_id"] for row in self._rows if row["type"].startswith(type_prefix)}

    def take_rows(self) -> list[Row]:
        """The rows so far, upgraded in the same way each time that the log is read."""
        if not self._rows:
            return []
        answered = self._ids("tool_result")
        rows, self._rows = self._rows, []
        for position, row in enumerate(rows):
            row["item_id"] = hashlib.sha256(f"{self._key} {position} {row}".encode()).hexdigest()[:24]
            if row["type"] == "tool_use" and row["tool_use_id"] in answered:
                row["call_status"] = "done"
            elif row["type"] == "tool_use" and row["tool_use_id"] in self._used_approvals:
                # It may have run before a crash, so it must never wait for approval again.
                row["call_status"] = "running"
        return rows
