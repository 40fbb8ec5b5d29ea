"""Ids for items."""

import os
from itertools import count


def random_id() -> str:
    """For a call, whose item_id is its idempotency key. A counter would repeat in clones of one process snapshot."""
    return os.urandom(12).hex()


def new_item_id() -> str:
    """For any other item. It counts up from a random start, which is faster than `random_id`."""
    return f"{next(_counter):024x}"


def _start_counting() -> None:
    global _counter
    _counter = count(int(random_id(), 16))


_counter = count(int(random_id(), 16))
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_counting)
