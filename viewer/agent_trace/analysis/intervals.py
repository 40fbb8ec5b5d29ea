"""How far a difference between two sets of scores can be trusted. docs/evals.md describes the method."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import fmean

# One case's scores in each set: a value for each of its runs.
Pair = tuple[Sequence[float], Sequence[float]]
# Beyond this many, Student's distribution hardly changes.
_MOST_DEGREES = 1000


def difference_interval(pairs: Sequence[Pair], confidence: float) -> tuple[float, float] | None:
    """For the mean over cases of the second score less the first. None with fewer than two cases.

    A case counts once, however often it ran. A plain t interval trusts a few cases that happen to agree, and has no
    width when all do. So two imaginary cases are added, which differ as much as any two runs of one case did, one each
    way. For pass or fail scores that is Bonett and Price's adjustment for paired proportions.
    """
    if len(pairs) < 2:
        return None
    values = [value for first, second in pairs for value in (*first, *second)]
    widest = max(max(max(second) - min(first), max(first) - min(second)) for first, second in pairs)
    swing = widest or max(values) - min(values) or 1.0
    differences = [*(fmean(second) - fmean(first) for first, second in pairs), swing, -swing]
    centre = fmean(differences)
    variance = fmean((each - centre) ** 2 for each in differences)
    margin = _t_bound(confidence, min(len(pairs) - 1, _MOST_DEGREES)) * math.sqrt(variance / len(differences))
    limit = 1.0 if min(values) >= 0 and max(values) <= 1 else math.inf
    return max(centre - margin, -limit), min(centre + margin, limit)


@cache
def _t_bound(confidence: float, degrees: int) -> float:
    """The t that Student's distribution stays within, either way, with this probability."""
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if _probability_within(middle, degrees) < confidence else (low, middle)
    return math.sqrt(degrees) * math.tan(low)


def _probability_within(angle: float, degrees: int) -> float:
    """That |t| is under sqrt(degrees) * tan(angle). For whole degrees of freedom this is a finite series."""
    is_odd = degrees % 2
    total, term = 0.0, math.cos(angle) if is_odd else 1.0
    for power in range(is_odd, degrees - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    series = math.sin(angle) * total
    return (angle + series) * 2 / math.pi if is_odd else series
