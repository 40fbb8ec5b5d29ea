"""Makes any list of items sendable: every call has a unique id, and its results come straight after its turn."""

from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from msgspec import Struct

from spanwise.core import calls
from spanwise.items import Item, OutputItem, ResultItem, ToolUse

_Identified = TypeVar("_Identified", ToolUse, ResultItem)


def claim_id(wanted: str, taken: dict[str, int]) -> str:
    """`wanted`, or a variation of it if that is taken. Providers repeat ids across turns, or send none.

    `taken` maps each id in use to the last suffix that was tried on it.
    """
    base = candidate = wanted or "call"
    while candidate in taken:
        taken[base] += 1
        candidate = f"{base}_{taken[base]}"
    taken[candidate] = 1
    return candidate


class _Call(Struct, eq=False):
    item: ToolUse
    turn: int
    results: list[Item] = []


def repair(
    items: Sequence[Item], leave_open: Collection[str] = (), note: Callable[[ToolUse], Item] = calls.error_result
) -> list[Item]:
    """Results with no call are dropped. A call with no result gets `note`, unless its item_id is in `leave_open`."""
    repaired: list[Item] = []
    turn: list[_Call] = []
    # The None at the end closes the last turn.
    for entry in (*_paired(items), None):
        if isinstance(entry, _Call):
            turn.append(entry)
            stays_open = not entry.results and entry.item.item_id in leave_open
            if not entry.results and not stays_open:
                entry.results.append(note(entry.item))
            has_right_status = stays_open or entry.item.call_status == "done"
            repaired.append(entry.item if has_right_status else calls.moved(entry.item, "close"))
            continue
        if turn and not isinstance(entry, OutputItem):
            repaired += [result for call in turn for result in call.results]
            turn = []
        if entry is not None and not isinstance(entry, ResultItem):
            repaired.append(entry)
    return repaired


def _paired(items: Sequence[Item]) -> list[Item | _Call]:
    """The items, with each call given a unique id and its results. Results stay too, since they end a turn."""
    entries: list[Item | _Call] = []
    # For each id as it was given, the calls that have it in the latest turn that used it.
    by_given_id: dict[str, list[_Call]] = {}
    taken: dict[str, int] = {}
    turn = 0
    for item in items:
        if isinstance(item, ToolUse):
            call = _Call(_with_id(item, claim_id(item.tool_use_id, taken)), turn)
            with_same_id = by_given_id.setdefault(item.tool_use_id, [])
            if with_same_id and with_same_id[0].turn != turn:
                with_same_id.clear()
            with_same_id.append(call)
            entries.append(call)
            continue
        if not isinstance(item, OutputItem):
            turn += 1
        if isinstance(item, ResultItem) and (candidates := by_given_id.get(item.tool_use_id)):
            call = next((other for other in candidates if not other.results), candidates[-1])
            call.results.append(_with_id(item, call.item.tool_use_id))
        entries.append(item)
    return entries


def _with_id(item: _Identified, tool_use_id: str) -> _Identified:
    return item if item.tool_use_id == tool_use_id else item.replace(tool_use_id=tool_use_id)


def last_response(items: Sequence[Item], before: int | None = None) -> range:
    """The positions of the model's latest response, which is the last unbroken run of output items."""
    stop = len(items) if before is None else before
    while stop and not isinstance(items[stop - 1], OutputItem):
        stop -= 1
    start = stop
    while start and isinstance(items[start - 1], OutputItem):
        start -= 1
    return range(start, stop)


def repair_earlier_turns(items: Sequence[Item]) -> list[Item]:
    """Only the calls of the latest response can still be settled, so only they stay open."""
    latest = (items[position] for position in last_response(items))
    return repair(items, {call.item_id for call in latest if isinstance(call, ToolUse) and call.call_status != "done"})
