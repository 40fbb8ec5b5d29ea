"""Tells the application of spans that were dropped or are held up, without flooding its log."""

import logging
import threading
import time
from collections import Counter

FIRST_REPORT_AFTER = 30.0
REPORT_EVERY = 600.0
_MAX_CAUSES = 5

logger = logging.getLogger("spanwise.tracing")


class LossReport:
    """The trouble that one destination has had since the last warning about it."""

    def __init__(self, destination: str, cargo: str) -> None:
        self._destination, self._cargo = destination, cargo
        self._lock = threading.RLock()
        self._dropped: Counter[str] = Counter()
        self._trouble_began: float | None = None
        self._quiet_until = 0.0

    def add(self, count: int, cause: str) -> None:
        """Count spans as dropped."""
        with self._lock:
            is_listed = cause in self._dropped or len(self._dropped) < _MAX_CAUSES
            self._dropped[cause if is_listed else "other causes"] += count

    def warn_if_due(self, waiting: int, outage: str | None, *, urgent: bool = False) -> None:
        """Warn of trouble that has lasted a while, or at once if it is `urgent`, but only every few minutes."""
        if not self._dropped and not (outage and waiting):
            self._trouble_began = None
            return
        now = time.monotonic()
        self._trouble_began = self._trouble_began or now
        if now < self._quiet_until or not (urgent or now >= self._trouble_began + FIRST_REPORT_AFTER):
            return
        self.warn_of_dropped()
        self._quiet_until = now + REPORT_EVERY
        if outage and waiting:
            logger.warning("spanwise is holding %d %s for %s: %s", waiting, self._cargo, self._destination, outage)

    def warn_of_dropped(self) -> None:
        """Warn now of the spans that no warning has counted yet."""
        with self._lock:
            dropped, self._dropped, self._quiet_until = self._dropped, Counter(), 0.0
        if dropped:
            count, causes = dropped.total(), "; ".join(dropped)
            logger.warning("spanwise dropped %d %s bound for %s: %s", count, self._cargo, self._destination, causes)
