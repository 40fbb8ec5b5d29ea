"""A stored conversation: a log of changes, one JSON line for each commit. docs/stored-formats.md has the format."""

from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct

from spanwise.agent import Change, Progress
from spanwise.items import Item, to_items, to_row
from spanwise.middleware import conversation_log_v1

VERSION = 2
Row = dict[str, Any]


class Splice(Struct, omit_defaults=True):
    """Replaces `drop` rows at position `at` with `items`, or else changes the fields in `set` of the row there."""

    at: int
    # The call whose sub-agent's rows these are.
    under: str | None = None
    drop: int = 0
    items: list[Row] = []
    set: Row | None = None


class Line(Struct, omit_defaults=True):
    version: int
    changes: list[Splice] = []
    owner: str | None = None
    refusals: int | None = None
    # For a durable run: its id, a digest of its input, and the progress of its agents. The outermost is under "".
    run: str | None = None
    input: str | None = None
    progress: dict[str, msgspec.Raw] = {}


_decode_line = msgspec.json.Decoder(Line).decode


@dataclass
class StoredRun:
    input: str | None = None
    encoded_progress: dict[str, msgspec.Raw] = field(default_factory=dict)

    def progress(self) -> dict[str | None, Progress]:
        return {key or None: msgspec.json.decode(raw, type=Progress) for key, raw in self.encoded_progress.items()}


@dataclass
class Log:
    """What a log says. `text` is the log without a torn last line, and ends with a line end."""

    key: str
    text: str = ""
    owner: str | None = None
    refusals: int = 0
    # In the order in which they last wrote.
    runs: dict[str, StoredRun] = field(default_factory=dict)
    began_as_version_1: bool = False
    # The ids of all the calls that have ever waited, even those that have since left the history.
    waited: set[str] = field(default_factory=set)
    _rows: dict[str | None, list[Row]] = field(default_factory=lambda: {None: []})

    @classmethod
    def parse(cls, key: str, text: str) -> "Log":
        lines = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n").split("\n")
        log = cls(key, f"{text}\n" if lines[-1] else text)
        version_1 = conversation_log_v1.Reader(key)
        for number, source in enumerate(lines, 1):
            if not source.strip():
                continue
            try:
                line = _decode_line(source)
                if line.version > VERSION:
                    raise ValueError("A later spanwise wrote it. Upgrade to open it.")
                if line.version == VERSION:
                    log._take_rows(version_1)
                    log._apply(line)
                else:
                    version_1.apply(source)
            except ValueError as error:
                is_bad_json = isinstance(error, msgspec.DecodeError) and not isinstance(error, msgspec.ValidationError)
                if not (is_bad_json and number == len(lines)):
                    raise ValueError(f"Line {number} of {key} cannot be read: {error}") from None
                # A crash cut the last line short. Its commit never returned, so no tool ran after it.
                log.text = text[: -len(source)]
        log._take_rows(version_1)
        return log

    def _take_rows(self, version_1: conversation_log_v1.Reader) -> None:
        for row in version_1.take_rows():
            self.began_as_version_1 = True
            self._rows.setdefault(row.pop("parent_call_id", None), []).append(row)

    def _apply(self, line: Line) -> None:
        for splice in line.changes:
            rows = self._rows.setdefault(splice.under, [])
            if not 0 <= splice.at <= len(rows) - (1 if splice.set else splice.drop):
                raise ValueError("It changes items that are not there, so an earlier line is missing.")
            if splice.set:
                rows[splice.at].update(splice.set)
                if splice.set.get("call_status") == "waiting":
                    self.waited.add(rows[splice.at]["tool_use_id"])
            else:
                rows[splice.at : splice.at + splice.drop] = splice.items
        self.owner = self.owner if line.owner is None else line.owner
        self.refusals = self.refusals if line.refusals is None else line.refusals
        if line.run is not None:
            run = self.runs.pop(line.run, StoredRun())
            self.runs[line.run] = run
            run.input = line.input or run.input
            run.encoded_progress |= line.progress

    def read_on(self, source: bytes) -> Line:
        """Apply one more whole line, of version 2."""
        self._apply(line := _decode_line(source))
        return line

    def last_item(self) -> str | None:
        """The item_id of the outermost agent's latest item."""
        return self._rows[None][-1].get("item_id") if self._rows[None] else None

    def items(self) -> list[Item]:
        """The outermost agent's items, and then the rows of sub-agents that have not finished."""
        rows = list(self._rows[None])
        for under, nested in self._rows.items():
            if under is not None:
                rows += [row | {"parent_call_id": under} for row in nested]
        try:
            return to_items(rows)
        except ValueError as error:
            raise ValueError(f"{self.key} cannot be read: {error}") from None


def to_splice(under: str | None, change: Change) -> Splice:
    if len(change.removed) == len(change.added) == 1 and not change.joined:
        # A new version of one item, such as a call whose status has changed. Its content need not be written again.
        old, new = to_row(change.removed[0]), to_row(change.added[0])
        if changed := {name: new.get(name) for name in old | new if old.get(name) != new.get(name)}:
            return Splice(change.at, under, set=changed)
    return Splice(change.at, under, len(change.removed), [to_row(item) for item in change.added])
