"""Whether this process serves users. If it does, a run with no owner may be working for any of them."""

import asyncio
from collections.abc import Callable

# Loops and not a count, so that a service whose loop stopped without a shutdown no longer counts.
_loops: list[asyncio.AbstractEventLoop] = []


def start_serving() -> Callable[[], None]:
    """The process serves until the returned function is called, or the current event loop stops."""
    loop = asyncio.get_running_loop()
    _loops.append(loop)
    return lambda: _loops.remove(loop)


def is_serving() -> bool:
    return bool(_loops) and any(loop.is_running() for loop in _loops.copy())
