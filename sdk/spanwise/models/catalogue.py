"""What is known of a model: its limits, prices and abilities, from litellm's table or from OpenRouter's list."""

import logging
import re
import threading
import time
from collections.abc import Mapping
from typing import Any

from spanwise.models.endpoint import Endpoint
from spanwise.models.info import MILLION, ModelInfo, Prices
from spanwise.usage import Usage

_PRICE_COLUMNS = (
    "input_cost_per_token",
    "output_cost_per_token",
    "cache_read_input_token_cost",
    "cache_creation_input_token_cost",
)
_LONG_PROMPT = re.compile(r"input_cost_per_token(_above_(\d+)k_tokens)")
_LIST_SECONDS = 3600
_UNREACHABLE_SECONDS = 60


class Listing:
    """One row of litellm's table, which is empty for a model that it does not know."""

    def __init__(self, row: Mapping[str, Any], service_tier: object = None) -> None:
        self.row = row
        self.is_listed = bool(row.get("listed"))
        self._tier = f"_{service_tier}" if service_tier else ""
        prices = self._prices("")
        # litellm gives 0 for a model that it knows only by family.
        self.prices = prices if prices and (prices.input or prices.output) else None
        # The prices above each prompt length that has its own, longest first.
        matches = filter(None, map(_LONG_PROMPT.fullmatch, row))
        self._long_prices = [(int(match[2]) * 1000, self._prices(match[1])) for match in matches]
        self._long_prices.sort(key=lambda step: -step[0])
        self.info = (
            ModelInfo(row.get("max_input_tokens"), row.get("max_output_tokens"), self.prices) if "key" in row else None
        )

    def _prices(self, length: str) -> Prices | None:
        def price(column: str) -> Any:
            columns = (column + length + self._tier, column + length, column + self._tier, column)
            return next((self.row[name] for name in columns if self.row.get(name) is not None), None)

        return _per_million(*map(price, _PRICE_COLUMNS))

    def cost(self, usage: Usage, audio_tokens: int = 0) -> float | None:
        """A prompt past a certain length raises the price of the whole call."""
        if self.prices is None:
            return None
        long = next((prices for above, prices in self._long_prices if (usage.input_tokens or 0) > above), None)
        prices, audio_price = long or self.prices, self.row.get("input_cost_per_audio_token")
        audio_surcharge = audio_tokens * (audio_price - prices.input / MILLION) if audio_price else 0
        return prices.cost(usage) + max(audio_surcharge, 0)

    def search_cost(self, searches: int, unlisted_price: float) -> float:
        """Before Gemini 3, Google bills one search for a request, however many it makes."""
        price = (self.row.get("search_context_cost_per_query") or {}).get("search_context_size_medium", unlisted_price)
        by_request = "gemini" in self.row.get("key", "") and self.row.get("web_search_billing_unit") != "per_query"
        return float(price) * (min(searches, 1) if by_request else searches)

    def reasons_unasked(self) -> bool:
        if "claude" in self.row["key"]:
            return bool(self.row.get("thinking_always_on") or self.row.get("thinking_on_by_default"))
        return bool(self.row.get("supports_reasoning")) and self.row.get("default_reasoning_effort") != "none"


def _per_million(*per_token: Any) -> Prices | None:
    values: list[Any] = [None if price is None else float(price) * MILLION for price in per_token]
    # OpenRouter gives -1 where the price depends on the model that it routes to.
    return None if None in values[:2] or min(values[:2]) < 0 else Prices(*values)


class Catalogue:
    """Knows no model. Both methods may block."""

    def listing(self, model: str) -> Listing:
        return Listing({})

    def info(self, model: str) -> ModelInfo | None:
        return self.listing(model).info


_lists: dict[str, tuple[float, dict[str, ModelInfo]]] = {}
_list_lock = threading.Lock()


class OpenRouterList(Catalogue):
    """Requests never wait for it, since OpenRouter reports their cost itself."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    def info(self, model: str) -> ModelInfo | None:
        address = self._endpoint.address()
        assert address is not None
        url = address.join("models")
        with _list_lock:
            expires, models = _lists.get(url, (0.0, {}))
            if time.monotonic() >= expires:
                fetched = _fetch_list(url)
                models = fetched or models
                _lists[url] = (time.monotonic() + (_LIST_SECONDS if fetched else _UNREACHABLE_SECONDS), models)
        return models.get(model) or models.get(model.partition(":")[0])


def _fetch_list(url: str) -> dict[str, ModelInfo]:
    import httpx

    price_names = ("prompt", "completion", "input_cache_read", "input_cache_write")
    try:
        return {
            entry["id"]: ModelInfo(
                entry.get("context_length"),
                (entry.get("top_provider") or {}).get("max_completion_tokens"),
                _per_million(*map((entry.get("pricing") or {}).get, price_names)),
            )
            for entry in httpx.get(url, timeout=10).raise_for_status().json()["data"]
        }
    except (httpx.HTTPError, ValueError, LookupError, TypeError, AttributeError) as error:
        logging.getLogger("spanwise.models").warning("OpenRouter's model list is unavailable: %s", type(error).__name__)
        return {}
