"""Estimated costs, against litellm's own sums."""

import pytest

from spanwise.models.litellm.loader import litellm
from tests.viewer.driving import run, stats
from tests.viewer.recording import Recording, set_attributes


def call(recording, provider, model, given=1000, read=0, written=0, cost=None):
    usage = {"input_tokens": given, "output_tokens": 100, "cache_read.input_tokens": read, "cost": cost}
    usage["cache_creation.input_tokens"] = written
    attributes = {"gen_ai.provider.name": provider, "gen_ai.request.model": model}
    recording.span("chat", None, 0, 9, attributes | {f"gen_ai.usage.{key}": value for key, value in usage.items()})
    return recording


@pytest.mark.parametrize(
    ("provider", "model", "route", "usage"),
    [
        ("openai.chat", "gpt-4o-mini", "openai/gpt-4o-mini", (1000, 400, 0)),
        ("gemini", "openai/gpt-4.1", "openai/gpt-4.1", (1000, 0, 0)),
        ("anthropic", "claude-haiku-4-5", "anthropic/claude-haiku-4-5", (1000, 400, 300)),
        ("gcp.gemini", "gemini-2.5-pro", "gemini/gemini-2.5-pro", (1000, 0, 0)),
        ("gcp.gemini", "gemini-2.5-pro", "gemini/gemini-2.5-pro", (300_000, 400, 0)),
        ("azure.ai.openai", "gpt-4o-mini", "azure/gpt-4o-mini", (1000, 0, 0)),
    ],
)
def test_an_estimate_is_what_litellm_would_charge(provider, model, route, usage, save):
    given, read, written = usage
    charged = litellm().cost_per_token(
        route,
        prompt_tokens=given,
        completion_tokens=100,
        cache_read_input_tokens=read,
        cache_creation_input_tokens=written,
    )
    found = stats(save(call(Recording(), provider, model, *usage)))
    assert (found["cost"], found["estimated_cost"]) == (None, pytest.approx(sum(charged)))


def test_reported_estimated_and_unknown_costs_are_kept_apart(save):
    recording = call(Recording(), "openai", "gpt-4o-mini", cost=0.5)
    assert "~" not in run("tree", save(recording)).stdout
    path = save(call(call(recording, "openai", "gpt-4o-mini"), "acme", "home-made"))
    found = stats(path)
    assert (found["cost"], found["unpriced_calls"], found["estimated_calls"]) == (0.5, 2, 1)
    assert 0 < found["estimated_cost"] < 0.01
    assert "at least ~$0.50" in run("tree", path).stdout
    assert "1 call estimated · 1 call without a price" in run("stats", path).stdout


@pytest.mark.parametrize(
    ("asked", "answered", "priced_as"),
    [
        ("our-deployment", "gpt-4o-mini", "gpt-4o-mini"),
        ("gpt-4o", "gpt-4o-mini", "gpt-4o-mini"),
        ("gpt-4o", "not-in-the-file", "gpt-4o"),
        ("azure/gpt-4o-mini", "gpt-4o-mini", "azure/gpt-4o-mini"),
    ],
)
def test_the_price_is_that_of_the_model_that_answered(asked, answered, priced_as, save):
    recording = call(Recording(), "openai", asked)
    set_attributes(recording.spans[0], {"gen_ai.response.model": answered})
    expected = stats(save(call(Recording(), "openai", priced_as)))["estimated_cost"]
    assert expected and stats(save(recording))["estimated_cost"] == expected
