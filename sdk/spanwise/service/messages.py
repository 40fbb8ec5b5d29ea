"""Users' messages in a history. If a client has named a message, its items' ids begin with that name and a #."""

from collections.abc import Sequence
from itertools import takewhile
from typing import TypeGuard, cast

from spanwise.items import InputFile, InputItem, InputText, Item


def named(items: Sequence[InputItem], name: str) -> list[InputItem]:
    return [item.replace(item_id=f"{name}#{item.item_id}") for item in items]


def is_named(item: Item) -> bool:
    return "#" in item.item_id


def message_id(item: Item) -> str:
    return item.item_id.rpartition("#")[0] or item.item_id


def is_from_a_user(item: Item) -> TypeGuard[InputItem]:
    is_input = isinstance(item, InputFile) or (isinstance(item, InputText) and not item.sends_back)
    return is_input and not item.parent_call_id


def message_starts(items: Sequence[Item]) -> list[int]:
    """The position of each user's message."""
    starts: list[int] = []
    for position, item in enumerate(items):
        if is_from_a_user(item) and not (starts and message_id(item) == message_id(items[starts[-1]])):
            starts.append(position)
    return starts


def message_at(items: Sequence[Item], start: int) -> list[InputItem]:
    following = (items[position] for position in range(start, len(items)))
    name = message_id(items[start])
    return cast(list[InputItem], list(takewhile(lambda item: message_id(item) == name, following)))


def last_turn_start(items: Sequence[Item]) -> int:
    """The position of the last message of a user. 0 if there is none."""
    return (message_starts(items) or [0])[-1]


def position_after(items: Sequence[Item], item_id: str | None) -> int | None:
    return next((at + 1 for at in reversed(range(len(items))) if items[at].item_id == item_id), None)


def own_rows(rows: Sequence[Item]) -> list[Item]:
    """Without the rows of sub-agents."""
    return [row for row in rows if not row.parent_call_id]
