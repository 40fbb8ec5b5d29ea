"""A factory's keywords: misspelt ones are errors, and the provider's own reach it beside what the agent sends."""

import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsBase
from google.genai.types import GenerationConfig
from openai.types.chat.completion_create_params import CompletionCreateParamsBase
from openai.types.responses.response_create_params import ResponseCreateParamsBase

from spanwise import Agent, AgentConfig, InputText, ModelError, models
from spanwise.models import ModelRequest
from tests.models.routes import KEY, ROUTES, make_model

FACTORIES = [getattr(models, name) for name in models.__all__ if name.endswith("_model")]
every_factory = pytest.mark.parametrize("factory", FACTORIES, ids=lambda factory: factory.__name__)
every_route = pytest.mark.parametrize("route", ROUTES)


def build(factory, **options):
    return factory("openai/some-model", base_url="http://127.0.0.1:1", **options)


async def add(left: int, right: int):
    """Add two numbers."""
    return left + right


@every_factory
def test_a_misspelt_option_names_the_nearest(factory):
    for wrong, right in {
        "apikey": "api_key",
        "API_KEY": "api_key",
        "api_kye": "api_key",
        "baseURL": "base_url",
        "url": "base_url",
        "header": "headers",
        "default_headers": "headers",
        "price": "prices",
        "context_windows": "context_window",
        "prompt_cache": "prompt_caching",
        "allow_private_url": "allow_private_urls",
        "max_concurency": "max_concurrency",
    }.items():
        with pytest.raises(TypeError, match=rf"{wrong}.*Did you mean {right}\?") as raised:
            build(factory, **{wrong: KEY})
        assert KEY not in str(raised.value)


def test_a_factorys_own_options_are_checked_too():
    with pytest.raises(TypeError, match="Did you mean location"):
        models.vertex_model("gemini-2.5-flash", locaton="europe-west1")
    with pytest.raises(TypeError, match="Did you mean provider"):
        build(models.chat_completions_model, providr="vllm")


@every_factory
@pytest.mark.parametrize("name", ["token", "openai_api_key", "auth_token", "app_secret", "Authorization"])
def test_no_option_puts_a_credential_in_a_body(factory, name):
    for options in ({name: KEY}, {"extra_body": {name: KEY}}):
        with pytest.raises(TypeError, match="Use api_key or headers"):
            build(factory, **options)


def test_litellm_still_signs_in_by_its_own_options():
    assert models.litellm_model("bedrock/some-model", aws_secret_access_key=KEY).provider == "aws.bedrock"
    assert models.litellm_model("azure/some-model", azure_ad_token=KEY).provider == "azure.ai.openai"


@every_factory
def test_what_the_agent_sends_cannot_be_replaced(factory):
    for name in ("messages", "input", "contents", "system", "instructions", "systemInstruction", "functions", "stream"):
        for options in ({name: []}, {"extra_body": {name: []}}):
            with pytest.raises(TypeError, match=f"{name} cannot be a model option"):
                build(factory, **options)
    for options in ({"extra_body": {"tools": []}}, {"extra_body": {"model": "other"}}, {"tools": [add]}, {"n": 2}):
        with pytest.raises(TypeError):
            build(factory, **options)


def test_every_option_of_the_official_clients_and_of_local_servers_is_taken():
    names = {*GenerationConfig.model_fields, "cache_prompt", "min_p", "repeat_penalty", "chat_template_kwargs"}
    for official in (MessageCreateParamsBase, CompletionCreateParamsBase, ResponseCreateParamsBase):
        names |= official.__annotations__.keys()
    refused = set()
    for name in names:
        try:
            build(models.chat_completions_model, **{name: "text"})
        except TypeError:
            refused.add(name)
    agents_own = {"model", "messages", "input", "prompt", "system", "instructions", "functions", "function_call"}
    assert refused == agents_own | {"n", "candidate_count", "tools", "include"}


async def test_a_servers_own_options_are_sent(server):
    server.script("Hi.")
    options = {"min_p": 0.1, "prompt_cache_key": "k", "stream_options": {"continuous_usage_stats": True}}
    await Agent(make_model("chat_completions", server, **options, extra_body={"price": 1})).run("Hi")
    body = server.requests[0].body
    assert (body["min_p"], body["prompt_cache_key"], body["price"]) == (0.1, "k", 1)
    assert body["stream_options"] == {"include_usage": True, "continuous_usage_stats": True}


@pytest.mark.parametrize(
    ("route", "options", "fields"),
    [
        ("chat_completions", {"reasoning": False}, {"reasoning": False}),
        ("openai", {"metadata": {"team": "ops"}}, {"metadata": {"team": "ops"}}),
        ("openai_responses", {"verbosity": "low"}, {"text": {"verbosity": "low"}}),
        ("anthropic", {"metadata": {"user_id": "u1"}, "top_k": 3}, {"metadata": {"user_id": "u1"}, "top_k": 3}),
        ("gemini", {"safety_settings": [], "top_p": 1}, {"safetySettings": [], "generationConfig": {"topP": 1}}),
        ("gemini", {"unheard_of": 1}, {"generationConfig": {"unheardOf": 1}}),
    ],
)
async def test_a_providers_own_options_reach_their_place(route, options, fields, server):
    server.script("Hi.")
    await Agent(make_model(route, server, **options)).run("Hi")
    assert {name: server.requests[0].body.get(name) for name in fields} == fields


@every_route
async def test_tools_given_as_an_option_join_the_agents(route, server):
    server.script("Hi.")
    extra = {"type": "function", "function": {"name": "from_option", "parameters": {"type": "object"}}}
    await Agent(make_model(route, server, tools=[extra]), tools=[add]).run("Hi")
    assert all(text in server.requests[0].text for text in ("from_option", "Add two numbers."))


async def test_a_response_format_option_does_not_replace_the_output_type(server):
    model = make_model("chat_completions", server, response_format={"type": "json_object"})
    with pytest.raises(ModelError, match="would replace the agent's output="):
        await Agent(model, output=int).run("Hi")
    assert not server.requests


@every_route
async def test_the_span_shows_the_settings_that_were_sent(route, server, spans):
    server.script("Hi.")
    model = make_model(route, server, temperature=0.9, max_tokens=33)
    await Agent(model, config=AgentConfig(temperature=0.1, max_tokens=77)).run("Hi")
    attributes, sent = spans.named("chat")[0].attributes, server.requests[0].text
    # This model takes no temperature.
    dropped = route == "openai_responses"
    assert attributes.get("gen_ai.request.temperature") == (None if dropped else 0.9)
    assert attributes["gen_ai.request.max_tokens"] == 33
    assert ("0.9" in sent) != dropped and "33" in sent and "77" not in sent


@every_factory
def test_max_concurrency_is_checked_and_kept(factory):
    assert (build(factory).max_concurrency, build(factory, max_concurrency=5).max_concurrency) == (None, 5)
    for wrong in (0, 1.5, "5", True):
        with pytest.raises(ValueError, match="max_concurrency"):
            build(factory, max_concurrency=wrong)


@pytest.mark.parametrize(
    ("name", "effort", "silent"),
    [
        ("openai:gpt-4.1-mini", None, False),
        ("openai:o3-mini", None, True),
        ("openai:gpt-5.4", "high", True),
        ("openai:gpt-5.4", "none", False),
        ("anthropic:claude-haiku-4-5", None, False),
        ("anthropic:claude-fable-5", None, True),
        ("gemini:gemini-2.5-pro", None, True),
        ("openrouter:openai/gpt-5", None, True),
        ("tributary:some-model", None, False),
    ],
)
async def test_a_model_says_whether_it_reasons_in_silence(name, effort, silent, server):
    model = models.resolve_model(name, base_url=server.url, api_key=KEY)
    await model.prepare()
    assert model.reasons_in_silence(ModelRequest(None, [InputText("Hi")], reasoning_effort=effort)) is silent


@pytest.mark.parametrize(
    ("options", "silent"),
    [
        ({"thinking": {"type": "enabled"}}, True),
        ({"extra_body": {"thinking": {"type": "enabled"}}}, True),
        ({"reasoning": {"effort": "high"}}, True),
        ({"thinking": {"type": "disabled"}}, False),
        ({"thinking": None}, False),
        ({"reasoning": {"effort": "none"}}, False),
        ({"reasoning": {"enabled": False}}, False),
        ({"thinkingConfig": {"thinkingBudget": 0}}, False),
    ],
)
async def test_an_option_that_turns_reasoning_off_earns_no_longer_wait(options, silent, server):
    model = make_model("chat_completions", server, **options)
    await model.prepare()
    assert model.reasons_in_silence(ModelRequest(None, [InputText("Hi")])) is silent
