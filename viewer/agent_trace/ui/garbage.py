"""Keeping the garbage collector out of key presses. Left to itself, it runs in the middle of drawing a frame."""

import gc

_NEW_OBJECTS_PER_COLLECTION = 20_000
_ROWS_WORTH_FREEZING = 2000


def disable_automatic_collection() -> None:
    """From now on, only the functions below collect."""
    gc.disable()
    gc.freeze()


def enable_automatic_collection() -> None:
    gc.unfreeze()
    gc.enable()


def collect_if_due() -> None:
    if gc.get_count()[0] > _NEW_OBJECTS_PER_COLLECTION:
        gc.collect()


def freeze_if_large(rows: int, replaces_others: bool = False) -> None:
    """Call after building many long-lived spans or traces, so that later collections do not walk them.

    With `replaces_others`, what was frozen before may now be garbage, and is collected first.
    """
    if rows > _ROWS_WORTH_FREEZING:
        if replaces_others:
            gc.unfreeze()
        gc.collect()
        gc.freeze()
