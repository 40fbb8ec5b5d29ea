"""Waits out a store's outage."""

import time
from collections.abc import Callable
from typing import TypeVar

from spanwise.stores.protocol import StoreUnavailableError

_Result = TypeVar("_Result")

# Seconds to wait for the store to come back. Giving up on a write loses work; giving up on the rest does not.
WRITE_PATIENCE = 60
READ_PATIENCE = 3


def wait_out(patience: float, request: Callable[[], _Result], recover_from: Callable[[Exception], bool]) -> _Result:
    """Repeat the request for as long as `recover_from` says that this can help. There is always a second try."""
    deadline, tries = time.monotonic() + patience, 0
    while True:
        tries += 1
        try:
            return request()
        except Exception as error:
            if not recover_from(error):
                raise
            if tries > 1 and time.monotonic() > deadline:
                raise unavailable(error) from error
        time.sleep(min(0.05 * tries, 1))


def unavailable(cause: Exception) -> StoreUnavailableError:
    return StoreUnavailableError(f"The store is unavailable. {type(cause).__name__}: {cause}")
