"""One agent's history. Every write goes through `History._splice`, which reports it once."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, MutableSequence, Sequence
from typing import Any, Literal, NamedTuple, cast, overload

from msgspec import Struct

from spanwise.core import calls
from spanwise.core.repair import last_response, repair_earlier_turns
from spanwise.item_ids import random_id
from spanwise.items import ContextSummary, Item, OutputText, ToolUse, result_position, to_row, visible_from

Author = Literal["caller", "model", "tool", "hook", "loop"]


class Change(NamedTuple):
    """The items `removed`, which began at position `at`, were replaced by the items `added`."""

    at: int
    removed: Sequence[Item]
    added: Sequence[Item]
    author: Author

    @property
    def joined(self) -> Sequence[Item]:
        """Those of `added` that were not in the history before, even in another version."""
        removed_ids = {item.item_id for item in self.removed}
        return [item for item in self.added if item.item_id not in removed_ids]


class History(MutableSequence[Item]):
    """The loop writes through the named methods. Hooks get it as `ctx.history`, and edit it like a list."""

    def __init__(self) -> None:
        self._items: list[Item] = []
        self._item_ids: set[str] = set()
        self.subscribers: list[Callable[[Change], None]] = []
        # By tool_use_id: the calls that have no result yet.
        self.open_calls: dict[str, ToolUse] = {}
        # Whether any item has ever been set aside, or tells of a handoff. They spare most runs a search.
        self.has_set_aside = self.has_handoff = False
        # Whether a hook has edited it since it was last repaired.
        self._edited = False
        # Both are worked out when they are needed, and forgotten when a change could outdate them.
        self._visible_from: int | None = 0
        self._turn: _OpenTurn | None = None

    def _splice(self, at: int, count: int, items: Iterable[Item], author: Author) -> None:
        """Replace `count` items, from position `at`, with `items`."""
        removed = self._items[at : at + count]
        for item in removed:
            self._item_ids.discard(item.item_id)
        added = list(map(self._index, items))
        self._items[at : at + count] = added
        if count and not _is_same_call(removed, added) and any(isinstance(item, ToolUse) for item in removed):
            # Calls were removed or rearranged, so find the open ones again.
            still_open = (item for item in self._items if isinstance(item, ToolUse) and item.call_status != "done")
            self.open_calls = {call.tool_use_id: call for call in still_open}
        if self._visible_from and at <= self._visible_from:
            self._visible_from = None
        if self.subscribers:
            change = Change(at, removed, added, author)
            for subscriber in self.subscribers:
                subscriber(change)

    def _index(self, item: Item) -> Item:
        """Keep track of an item that is being added. One that is here already gets a new item_id."""
        if item.item_id in self._item_ids:
            item = item.replace(item_id=random_id())
        self._item_ids.add(item.item_id)
        if isinstance(item, ToolUse):
            if item.call_status == "done":
                self.open_calls.pop(item.tool_use_id, None)
            else:
                self.open_calls[item.tool_use_id] = item
            if item.handed_to or item.written_by:
                self.has_handoff = True
        elif isinstance(item, OutputText):
            self.has_handoff |= item.written_by is not None
        elif isinstance(item, ContextSummary):
            self._visible_from = None
        if item.set_aside:
            self.has_set_aside = True
        return item

    # What the loop writes.

    def add(self, items: Iterable[Item], author: Author) -> None:
        """Append the items."""
        self._turn = None
        self._splice(len(self._items), 0, items, author)

    def move(self, call_id: str, move: calls.Move, **recorded: str | None) -> None:
        """Change an open call's status. A call that a hook has removed has none to change."""
        call, position = self.open_calls.get(call_id), self._open_turn().positions.get(call_id)
        if call is None or position is None:
            return
        moved = calls.moved(call, move, **recorded)
        if moved.call_status != call.call_status or not _same(call, moved):
            self._splice(position, 1, [moved], "loop")

    def close(self, call_id: str, results: Sequence[Item], author: Author, **recorded: str | None) -> None:
        """Mark a call as done, and put its results among its turn's, in call order."""
        turn = self._open_turn()
        if call_id not in self.open_calls or call_id not in turn.positions:
            return
        self.move(call_id, "close", **recorded)
        call_position = turn.positions[call_id]
        earlier_results = bisect_right(turn.answered, call_position)
        turn.answered[earlier_results:earlier_results] = [call_position] * len(results)
        self._splice(turn.results_start + earlier_results, 0, results, author)

    def renew_last(self, items: Sequence[Item]) -> None:
        """Replace the last items with newer versions of themselves."""
        self._splice(len(self._items) - len(items), len(items), items, "caller")

    def mark(self, item_ids: Collection[str], **marks: str | bool | None) -> None:
        """Record on these items that a model, or the target of a handoff, has refused them."""
        for position, item in enumerate(self._items):
            if item.item_id in item_ids and not _same(item, marked := item.replace(**marks)):
                self._splice(position, 1, [marked], "loop")

    def rewrite(self, items: Sequence[Item], author: Author) -> None:
        """Become these items. Only the stretch that differs is reported."""
        old = self._items
        shorter = min(len(old), len(items))
        # How many items stay as they are, at the start and at the end.
        head = tail = 0
        while head < shorter and _same(old[head], items[head]):
            head += 1
        while head + tail < shorter and _same(old[-1 - tail], items[-1 - tail]):
            tail += 1
        if head + tail < max(len(old), len(items)):
            self._turn = None
            self._splice(head, len(old) - head - tail, items[head : len(items) - tail], author)

    def repair_edits(self) -> None:
        """Make it sendable again after hooks' edits, which may leave a call without its result, or the reverse."""
        if self._edited:
            self._edited = False
            self.rewrite(repair_earlier_turns(self._items), "loop")

    def _open_turn(self) -> "_OpenTurn":
        self._turn = self._turn or _OpenTurn.find(self._items)
        return self._turn

    # What the loop reads.

    def visible(self) -> list[Item]:
        """What the model sees: everything from the last summary on."""
        return self._items[self._first_visible() :]

    def summary(self) -> Item | None:
        """The last summary, if there is one."""
        first = self._items[self._first_visible()] if self._items else None
        return first if isinstance(first, ContextSummary) else None

    def _first_visible(self) -> int:
        if self._visible_from is None:
            self._visible_from = visible_from(self._items)
        return self._visible_from

    def last_response(self) -> list[Item]:
        positions = last_response(self._items)
        return self._items[positions.start : positions.stop]

    def last_handoff(self) -> str | None:
        """The agent to which the latest response handed the conversation, if it did."""
        items = self.last_response() if self.has_handoff else ()
        return next((call.handed_to for call in items if isinstance(call, ToolUse) and call.handed_to), None)

    def latest_call(self, call_id: str) -> ToolUse | None:
        """The call with this id, open or not, in the latest response that made calls."""
        position = self._open_turn().positions.get(call_id)
        return None if position is None else cast(ToolUse, self._items[position])

    def later_results(self, change: Change) -> int:
        """For a change that `close` is reporting: how many of the turn's results come after those that it added."""
        turn = self._open_turn()
        return turn.results_start + len(turn.answered) - change.at - len(change.added)

    # What hooks do with it.

    def _edit(self, at: int, count: int, items: Iterable[Item]) -> None:
        checked = list(map(self._checked, items))
        self._turn, self._edited = None, True
        self._splice(at, count, checked, "hook")

    def _checked(self, item: Item) -> Item:
        """A hook may hold an old copy of an open call, or build a new one. Either way its recorded status stands."""
        if not isinstance(item, Item):
            raise TypeError(f"The history holds items, such as InputText, and not {type(item).__name__}.")
        if isinstance(item, ToolUse):
            current = self.open_calls.get(item.tool_use_id, item)
            if current is not item and current.call_status is not None and current.name == item.name:
                return item.replace(**{name: getattr(current, name) for name in ("item_id", *calls.RECORDED_FIELDS)})
        return item

    def insert(self, index: int, value: Item) -> None:
        # As for a list, the index may be negative or out of range.
        position, _, _ = slice(index, None).indices(len(self._items))
        self._edit(position, 0, [value])

    def _position(self, index: int) -> int:
        """A list index, which may be negative, as a position. Raises IndexError."""
        return range(len(self._items))[index]

    def __setitem__(self, index: int | slice, value: Any) -> None:
        if not isinstance(index, slice):
            self._edit(self._position(index), 1, [value])
            return
        edited = list(self._items)
        edited[index] = map(self._checked, value)
        self._edited = True
        self.rewrite(edited, "hook")

    def __delitem__(self, index: int | slice) -> None:
        if not isinstance(index, slice):
            self._edit(self._position(index), 1, [])
            return
        edited = list(self._items)
        del edited[index]
        self[:] = edited

    def clear(self) -> None:
        del self[:]

    def reverse(self) -> None:
        self[:] = self._items[::-1]

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> list[Item]: ...
    def __getitem__(self, index: int | slice) -> Item | list[Item]:
        return self._items[index]

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Item]:
        return iter(self._items)

    def __reversed__(self) -> Iterator[Item]:
        return reversed(self._items)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | History) and self._items == list(other)

    def __add__(self, other: Iterable[Item]) -> list[Item]:
        return [*self._items, *other]

    def __radd__(self, other: Iterable[Item]) -> list[Item]:
        return [*other, *self._items]

    def copy(self) -> list[Item]:
        return list(self._items)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is a plain list, which nobody subscribes to."""
        return list, (self._items,)

    def __repr__(self) -> str:
        return repr(self._items)


class _OpenTurn(Struct):
    """Where the latest calls and their results are, so that closing one does not search the others."""

    positions: dict[str, int]
    results_start: int
    # For each result so far, in order, the position of its call.
    answered: list[int]

    @classmethod
    def find(cls, items: Sequence[Item]) -> "_OpenTurn":
        results_end = result_position(items, 0)
        response = last_response(items, results_end)
        positions = {call.tool_use_id: at for at in response if isinstance(call := items[at], ToolUse)}
        results = items[response.stop : results_end]
        answered = [positions.get(getattr(result, "tool_use_id", ""), 0) for result in results]
        return cls(positions, response.stop, answered)


def _is_same_call(removed: Sequence[Item], added: Sequence[Item]) -> bool:
    """Whether a change only swaps one call for another version of it, as every change of status does."""
    if len(removed) != 1 or len(added) != 1:
        return False
    old, new = removed[0], added[0]
    return isinstance(old, ToolUse) and isinstance(new, ToolUse) and old.tool_use_id == new.tool_use_id


def _same(old: Item, new: Item) -> bool:
    """Unlike `==`, this compares every field, item_id and status included."""
    if old is new:
        return True
    if old.item_id != new.item_id:
        return False
    if len(vars(old)) == len(vars(new)):
        return vars(old) == vars(new)
    # The `vars` of a loaded item lack the fields that have their defaults.
    return to_row(old) == to_row(new)
