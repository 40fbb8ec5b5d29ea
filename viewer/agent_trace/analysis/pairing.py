"""Pairing the entries of two collections, the most alike first, in linear time."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

Left = TypeVar("Left")
Right = TypeVar("Right")
Value = TypeVar("Value")


def pair_up(
    left: Mapping[Left, Value], right: Mapping[Right, Value], likenesses: Iterable[Callable[[Value], Hashable]]
) -> dict[Left, Right]:
    """Each likeness in turn pairs the entries that are still free, and for whose values it is equal and not None."""
    partners: dict[Left, Right] = {}
    free = dict(right)
    for likeness in likenesses:
        waiting: dict[Hashable, deque[Right]] = defaultdict(deque)
        for entry, value in free.items():
            waiting[likeness(value)].append(entry)
        waiting.pop(None, None)
        for each, value in left.items():
            if each not in partners and (alike := waiting[likeness(value)]):
                partners[each] = alike.popleft()
                del free[partners[each]]
    return partners
