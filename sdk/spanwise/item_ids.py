"""Ids for items."""

import os
from itertools import count


def random_id() -> str:
    """For a call, whose id is its idempotency key. It differs even between clones of one process snapshot."""
    return os.urandom(12).hex()


def new_item_id() -> str:
    """Counts on from a random number, since asking the system for one each time would be a cost in every turn."""
    return f"{next(_counter):024x}"


def _start_counting() -> None:
    global _counter
    _counter = count(int(random_id(), 16))


_counter = count(int(random_id(), 16))
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_counting)
