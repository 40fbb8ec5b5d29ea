"""Finds the first difference between a request and its recording. Ids do not count."""

import difflib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from typing import Any

from spanwise.items import FileItem, Item, ToolDef, parse_object, to_row, wire_name
from spanwise.testing.fixture import Row
from spanwise.tracing.content import Redact, file_digest, redact_text, redact_values

# A recording has a file's hash and not its bytes. This stands in for it, with the hash after the comma.
RECORDED_FILE = "data:application/x-spanwise-recorded,"
_MAX_DIFF_LINES = 24


def _pretty(value: Any) -> str:
    return json.dumps(value, indent=1, sort_keys=True, ensure_ascii=False)


def _diff(what: str, recorded: str, sent: str) -> str:
    """A diff of the stretch around the first difference."""
    pairs = enumerate(zip_longest(recorded, sent))
    shared = next((position for position, (old, new) in pairs if old != new), len(recorded))
    # Begin at a line's start 200 to 300 characters earlier, if there is one.
    start = max(recorded.rfind("\n", 0, max(shared - 200, 0)) + 1, shared - 300, 0)
    before, after = [text[start : shared + 2000].split("\n") for text in (recorded, sent)]
    lines = difflib.unified_diff(before, after, "recorded", "now", lineterm="", n=1)
    return "\n".join(
        [f"{what}:", *(line[:500] for line in islice(lines, _MAX_DIFF_LINES) if not line.startswith("@@"))]
    )


def _only_adds_words(recorded: Any, sent: Any) -> bool:
    """Whether two tool definitions differ only in that the one sent says more in its descriptions."""
    before: list[str] = []
    after: list[str] = []

    def without_descriptions(value: Any, texts: list[str]) -> Any:
        if not isinstance(value, dict):
            return value
        described = isinstance(value.get("description"), str)
        texts += [value["description"]] if described else []
        kept = {key: part for key, part in value.items() if not (described and key == "description")}
        return {key: without_descriptions(part, texts) for key, part in kept.items()}

    if recorded is None or without_descriptions(recorded[1], before) != without_descriptions(sent[1], after):
        return False
    old, new = (set(re.findall(r"\w+", " ".join(texts))) for texts in ([recorded[0], *before], [sent[0], *after]))
    return old <= new


@dataclass(frozen=True)
class Comparer:
    redact: Redact | None
    # Another SDK words its schemas and errors in its own way, and may not record reasoning.
    from_other_sdk: bool
    # When those were recorded, a model got less of a tool's docstring, and less about a sub-agent's failure.
    is_version_1: bool

    def _describe(self, row: Row) -> str:
        content = row.get("content") or ""
        if row["type"] == "tool_use":
            arguments = parse_object(content or "{}")
            return f"tool_use {wire_name(row['name'])}\n{content if arguments is None else _pretty(arguments)}"
        if self.from_other_sdk:
            parsed = parse_object(content)
            return f"{row['type']}\n{content.strip() if parsed is None else _pretty(parsed)}"
        label = " ".join(filter(None, (row["type"], row.get("kind"), row.get("is_error") and "(error)")))
        return f"{label}\n{content}"

    def _as_recorded(self, item: Item, redact: Redact | None) -> str:
        if not isinstance(item, FileItem):
            content = redact_text(item.content, redact)
        elif item.content.startswith(RECORDED_FILE):
            content = item.content.removeprefix(RECORDED_FILE)
        else:
            content = file_digest(item)[0]
        return self._describe(to_row(item) | {"content": content})

    def messages(self, recorded: Sequence[Row], sent: Sequence[Item], matched: set[tuple[int, Item]]) -> str | None:
        """`matched` remembers equal pairs, so that each turn compares only what is new."""
        if self.from_other_sdk:
            recorded = [row for row in recorded if row["type"] != "output_reasoning"]
            sent = [item for item in sent if item.type != "output_reasoning"]
        for number, (row, item) in enumerate(zip_longest(recorded, sent), 1):
            if (id(row), item) in matched:
                continue
            expected = self._describe(row) if row else "(no message)"
            actual = self._as_recorded(item, self.redact) if item else "(no message)"
            if self.is_version_1 and getattr(item, "crashed", None) and actual.startswith(expected):
                continue
            # An item that was replayed from the recording is redacted already, so it may match as it is.
            if actual != expected and not (item and self._as_recorded(item, None) == expected):
                return _diff(f"message {number} differs", expected, actual)
            matched.add((id(row), item))
        return None

    def instructions(self, recorded: str | None, sent: str | None) -> str | None:
        expected, actual = recorded or "", redact_text(sent or "", self.redact)
        if expected == actual or (self.from_other_sdk and (recorded is None or expected.strip() == actual.strip())):
            return None
        return _diff("the instructions differ", expected, actual)

    def tools(self, recorded: Sequence[Row] | None, sent: Sequence[ToolDef], *, names_only: bool) -> str | None:
        if self.from_other_sdk and recorded is None:
            return None
        expected: dict[str, Any] = {
            row["name"]: [row.get("description") or "", row.get("parameters")] for row in recorded or ()
        }
        if sorted(map(wire_name, expected)) != sorted(wire_name(tool.name) for tool in sent):
            return _diff("the tools differ", "\n".join(sorted(expected)), "\n".join(sorted(tool.name for tool in sent)))
        if self.from_other_sdk or names_only:
            return None
        for tool in sent:
            actual = [redact_text(tool.description, self.redact), redact_values(tool.parameters, self.redact)]
            if self.is_version_1 and _only_adds_words(expected.get(tool.name), actual):
                continue
            if expected.get(tool.name) not in (actual, [tool.description, tool.parameters]):
                return _diff(
                    f"the definition of {tool.name} differs", _pretty(expected.get(tool.name)), _pretty(actual)
                )
        return None
