"""Keeps a program's start short: it imports only the features that it uses, and large libraries go in at full speed."""

import gc
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any


def on_first_use(package: str, names_by_module: Mapping[str, Sequence[str]]) -> Callable[[str], Any]:
    """A `__getattr__` for a package, which imports each of these names from its module when it is first asked for."""
    modules = {name: module for module, names in names_by_module.items() for name in names}

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(modules[name]), name)
        setattr(sys.modules[package], name, value)
        return value

    return find


@contextmanager
def collector_paused() -> Iterator[None]:
    """For a large import. It makes so many objects that each pass of the collector over them stalls every thread."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():
            # Moves them to the oldest generation without a pass.
            gc.freeze()
            gc.unfreeze()
        gc.enable()
