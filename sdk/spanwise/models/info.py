"""Context windows and prices."""

from dataclasses import dataclass

from spanwise.usage import Usage

MILLION = 1_000_000


@dataclass(frozen=True)
class Prices:
    """US dollars for a million tokens, as in `Prices(input=3, output=15)`. Cache prices default to the input price."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None

    def cost(self, usage: Usage) -> float:
        """What this usage costs, in US dollars."""
        read, written = usage.cache_read_tokens or 0, usage.cache_write_tokens or 0
        return (
            ((usage.input_tokens or 0) - read - written) * self.input
            + read * (self.input if self.cache_read is None else self.cache_read)
            + written * (self.input if self.cache_write is None else self.cache_write)
            + (usage.output_tokens or 0) * self.output
        ) / MILLION


@dataclass(frozen=True)
class ModelInfo:
    """A model's limits in tokens, and its prices, as in `ModelInfo(context_window=32_000)`. None means unknown."""

    context_window: int | None = None
    max_output_tokens: int | None = None
    prices: Prices | None = None
