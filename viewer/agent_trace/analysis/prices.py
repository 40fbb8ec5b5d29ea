"""Estimating what a call cost, from the price file that litellm ships. litellm itself takes seconds to import."""

import importlib.util
import json
import math
import re
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from agent_trace.dialects.dialect import to_amount
from agent_trace.spans import Facts, Usage

_FILE = "model_prices_and_context_window_backup.json"
_CHUNK, _LONGEST_ENTRY = 2**19, 2**16
# litellm's name for each provider that the conventions name otherwise. For the rest it is what precedes a dot.
_PROVIDERS = {
    "gcp.gemini": "gemini",
    "gcp.gen_ai": "gemini",
    "google": "gemini",
    "google_genai": "gemini",
    "gcp.vertex_ai": "vertex_ai",
    "google.vertex": "vertex_ai",
    "vertex": "vertex_ai",
    "aws.bedrock": "bedrock",
    "mistral_ai": "mistral",
    "x_ai": "xai",
}
_RATES = (
    "input_cost_per_token",
    "output_cost_per_token",
    "cache_read_input_token_cost",
    "cache_creation_input_token_cost",
)
_LONG_PROMPT = re.compile(r"input_cost_per_token(_above_(\d+)k_tokens)")


class _Tier(NamedTuple):
    """US dollars for a token, in a call whose input has more than `above` of them."""

    above: float
    input: float
    output: float
    cache_read: float
    cache_write: float


def with_estimate(usage: Usage, facts: Facts) -> Usage:
    """Unchanged if the model's price or its input is not known."""
    given, output = usage.input_tokens, usage.output_tokens
    if given is None:
        return usage
    read, written = usage.cache_read_tokens, usage.cache_write_tokens
    for above, input_rate, output_rate, read_rate, write_rate in _tiers(
        facts.provider, facts.model, facts.answering_model
    ):
        if given > above:
            cost = (output or 0) * output_rate
            if read or written:
                cost += (read or 0) * read_rate + (written or 0) * write_rate
                cost += max(given - (read or 0) - (written or 0), 0) * input_rate
            else:
                cost += given * input_rate
            return Usage(given, output, read, written, usage.reasoning_tokens, None, cost)
    return usage


@lru_cache(maxsize=1024)
def _tiers(provider: str, asked: str, answering: str) -> list[_Tier]:
    """The model's prices, with the tier for the longest prompts first."""
    # The name that was asked for comes first only if it adds a route or a region, which have prices of their own.
    models = (asked, answering) if asked.endswith(answering) else (answering, asked)
    names = (name for model in models for name in _names(provider.lower(), model))
    entry = next(filter(None, map(_entry, names)), {})
    found = [_tier(-math.inf, entry)]
    for match in filter(None, map(_LONG_PROMPT.fullmatch, entry)):
        rates = {rate: entry.get(rate + match[1], entry.get(rate)) for rate in _RATES}
        found.append(_tier(int(match[2]) * 1000, rates))
    found += [_tier(tier["range"][0] or -math.inf, tier) for tier in entry.get("tiered_pricing", ()) if "range" in tier]
    return sorted(filter(None, found), reverse=True)


def _tier(above: float, entry: dict[str, Any]) -> _Tier | None:
    given, output, read, written = (to_amount(entry.get(rate)) for rate in _RATES)
    if not given:  # litellm gives 0 where it has no price
        return None
    return _Tier(above, given, output or 0, given if read is None else read, given if written is None else written)


def _names(provider: str, model: str) -> Iterator[str]:
    steps = provider.split(".")
    short = _PROVIDERS.get(".".join(steps[:2])) or _PROVIDERS.get(steps[0], steps[0])
    if model:
        yield from (f"{short}/{model}", model, model.partition("/")[2])


def _entry(name: str) -> dict[str, Any] | None:
    """The file is searched and not decoded: it has thousands of models, and a trace uses a few."""
    path, key = _price_file(), json.dumps(name).encode() + b":"
    if not (path and name):
        return None
    with path.open("rb") as file:
        for offset in range(0, path.stat().st_size, _CHUNK):
            file.seek(offset)
            data = file.read(_CHUNK + _LONGEST_ENTRY)
            if 0 <= (start := data.find(key)) < _CHUNK:
                entry, _ = json.JSONDecoder().raw_decode(data[start + len(key) :].decode(errors="replace").lstrip())
                return entry if isinstance(entry, dict) else None
    return None


@cache
def _price_file() -> Path | None:
    spec = importlib.util.find_spec("litellm")
    path = Path(spec.origin).with_name(_FILE) if spec and spec.origin else None
    return path if path and path.is_file() else None
