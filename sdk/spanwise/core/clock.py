"""An attempt's time limits."""

import asyncio
import time
from math import inf
from types import TracebackType
from typing import Self

from spanwise.errors import ModelFailure


class AttemptClock:
    """Raises a "timeout" failure out of its `with` block when a limit, in seconds, is passed.

    Resetting a timer for each chunk would be slow. So a chunk only sets `last_activity`, and one timer wakes up when
    the nearest limit could have passed, to check.
    """

    def __init__(self, whole: float, first_token: float | None, idle: float | None) -> None:
        self._whole, self._first_token, self._idle = whole, first_token, idle
        self._epoch = time.time_ns() - time.monotonic_ns()
        self.last_activity: int | None = None
        self._stopped_at: int | None = None
        self._passed_limit: str | None = None

    def now(self) -> int:
        """Unix time in nanoseconds, as spans need. It is monotonic, so setting the system clock causes no timeout."""
        return self._epoch + time.monotonic_ns()

    def stop(self) -> None:
        """The clock stands still while a stream's consumer is behind."""
        self._stopped_at = self.now()

    def resume(self) -> None:
        now = self.now()
        if self._stopped_at is not None:
            self._started += now - self._stopped_at
        self.last_activity, self._stopped_at = now, None

    def __enter__(self) -> Self:
        task = asyncio.current_task()
        assert task is not None
        self._task, self._earlier_cancels = task, task.cancelling()
        self._started = self.now()
        self._check_after(min(self._whole, self._first_token or inf, self._idle or inf))
        return self

    def __exit__(self, kind: object, error: BaseException | None, stack: TracebackType | None) -> None:
        self._timer.cancel()
        if self._passed_limit is None:
            return
        is_cancelled_by_others = self._task.uncancel() > self._earlier_cancels
        if isinstance(error, asyncio.CancelledError) and not is_cancelled_by_others:
            raise ModelFailure("timeout", self._passed_limit) from None

    def _check_after(self, seconds: float) -> None:
        self._timer = self._task.get_loop().call_later(max(seconds, 0.01), self._check)

    def _check(self) -> None:
        now = self._stopped_at or self.now()
        elapsed = (now - self._started) / 1e9
        # For each limit: the seconds left, the message for when there are none, and the limit itself.
        limits = [(self._whole - elapsed, "The attempt took more than api_timeout ({:g} s).", self._whole)]
        if self._first_token and self.last_activity is None:
            limits.append((self._first_token - elapsed, "No first token within {:g} s.", self._first_token))
        if self._idle:
            quiet = (now - (self.last_activity or now)) / 1e9
            limits.append((self._idle - quiet, "The stream stalled for {:g} s.", self._idle))
        remaining, message, limit = min(limits)
        if remaining > 0:
            self._check_after(remaining)
        else:
            self._passed_limit = message.format(limit)
            self._task.cancel()
