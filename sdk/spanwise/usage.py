"""Tokens and cost."""

from dataclasses import dataclass
from typing import TypeVar

_Number = TypeVar("_Number", int, float)


def _sum(left: _Number | None, right: _Number | None) -> _Number | None:
    """None only if both are unknown."""
    if left is None:
        return right
    return left if right is None else left + right


@dataclass(frozen=True, slots=True)
class Usage:
    """What providers reported. None means unknown.

    Cache tokens are part of `input_tokens`, and reasoning tokens part of `output_tokens`. `cost` is in US dollars.
    `complete` is false when some call reported nothing, as a broken stream does, so the figures are a lower bound.
    A total has no `cost` if any call that reported tokens has no price.
    """

    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
    cost: float | None = None
    complete: bool = True

    @property
    def total_tokens(self) -> int | None:
        """Input and output together."""
        return _sum(self.input_tokens, self.output_tokens)

    def __add__(self, other: "Usage") -> "Usage":
        # A total that leaves out tokens with no price would pass for the whole cost.
        unpriced = _is_unpriced(self) or _is_unpriced(other)
        return Usage(
            _sum(self.input_tokens, other.input_tokens),
            _sum(self.output_tokens, other.output_tokens),
            _sum(self.cache_read_tokens, other.cache_read_tokens),
            _sum(self.cache_write_tokens, other.cache_write_tokens),
            _sum(self.reasoning_tokens, other.reasoning_tokens),
            None if unpriced else _sum(self.cost, other.cost),
            self.complete and other.complete,
        )


def _is_unpriced(usage: Usage) -> bool:
    return usage.cost is None and usage.input_tokens is not None


NOTHING_USED = Usage()
UNREPORTED = Usage(complete=False)
