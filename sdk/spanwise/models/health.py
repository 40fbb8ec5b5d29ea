"""What a model object remembers across runs: an outage, and the requests that it has in flight."""

import asyncio
import threading
import time
import weakref
from collections import deque
from contextlib import suppress

from spanwise.errors import ModelFailure
from spanwise.models.protocol import Model

FAILURES_IN_A_ROW = 3
_LONGEST_RETRY_AFTER = 3600


class Health:
    """Shared by all runs on one model, on any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._failure: ModelFailure | None = None
        self._in_a_row = 0
        self._cooldown_ends_at = self._retry_at = 0.0

    def outage(self, cooldown: float, own_failures: int, *, about_to_send: bool) -> ModelFailure | None:
        """The failure for which a call should skip the model now, if any.

        The call's `own_failures` do not count, since its retry settings decide about those.
        Once the cooldown is over, the first call that is about to send is the probe, and the others go on skipping.
        """
        if self._failure is None:
            return None
        with self._lock:
            now = time.monotonic()
            if now < self._retry_at and not own_failures:
                return self._failure
            if self._in_a_row - own_failures < FAILURES_IN_A_ROW:
                return None
            if now < self._cooldown_ends_at:
                return self._failure
            if about_to_send:
                self._cooldown_ends_at = now + cooldown
            return None

    def is_told_to_wait(self) -> bool:
        return time.monotonic() < self._retry_at

    def failed(self, failure: ModelFailure, cooldown: float) -> None:
        # Without its message, which may quote one user's request and would reach another's error.
        remembered = ModelFailure(failure.kind, "It is skipped after recent failures.", status=failure.status)
        remembered.model = failure.model
        with self._lock:
            now = time.monotonic()
            self._failure = remembered
            self._in_a_row += 1
            self._cooldown_ends_at = now + cooldown
            if failure.retry_after:
                self._retry_at = self._cooldown_ends_at = now + min(failure.retry_after, _LONGEST_RETRY_AFTER)

    def answered(self) -> None:
        if self._failure is not None:
            with self._lock:
                self._in_a_row = 0
                # An answer to an earlier request does not lift a Retry-After.
                if not self.is_told_to_wait():
                    self._failure = None


class Slots:
    """A fair semaphore for tasks on any event loop."""

    def __init__(self, count: int) -> None:
        self._free = count
        self._waiters: deque[asyncio.Future[None]] = deque()
        self._lock = threading.Lock()

    def take_if_free(self) -> bool:
        with self._lock:
            is_free = self._free > 0
            if is_free:
                self._free -= 1
            return is_free

    async def take(self) -> None:
        waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        with self._lock:
            if self._free:
                self._free -= 1
                return
            self._waiters.append(waiter)
        try:
            await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled():
                self.give_back()
            raise

    def give_back(self) -> None:
        with self._lock:
            while self._waiters:
                waiter = self._waiters.popleft()
                # A closed loop refuses the call.
                with suppress(RuntimeError):
                    if not waiter.cancelled():
                        waiter.get_loop().call_soon_threadsafe(self._hand_over, waiter)
                        return
            self._free += 1

    def _hand_over(self, waiter: asyncio.Future[None]) -> None:
        if waiter.cancelled():
            self.give_back()
        else:
            waiter.set_result(None)


class ModelState:
    def __init__(self, max_concurrency: int | None = None) -> None:
        self.health = Health()
        self.slots = Slots(max_concurrency) if max_concurrency else None


# By id(), since a user's model need be neither hashable nor open to new attributes.
_states: dict[int, ModelState] = {}
_kept_alive: list[Model] = []


def state_of(model: Model) -> ModelState:
    if (state := _states.get(id(model))) is None:
        state = _states.setdefault(id(model), ModelState(getattr(model, "max_concurrency", None)))
        try:
            weakref.finalize(model, _states.pop, id(model), None)
        except TypeError:
            # It allows no weak reference, so keep it alive, or another object could get its id().
            _kept_alive.append(model)
    return state
