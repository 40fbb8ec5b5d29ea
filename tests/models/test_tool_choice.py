"""`tool_choice` and `parallel_tool_calls`, as each provider is told of them."""

import pytest
from pydantic import BaseModel

from spanwise import Agent, AgentConfig, RetryStrategy
from tests.models.official import assert_official
from tests.models.routes import ROUTES, make_model, wire_format
from tests.support.server import Status
from tests.support.wire import Answer

LOOK_UP = Answer(calls=[("a", "look_up", '{"river": "Douro"}')])
BY_NAME = {
    "chat": {"type": "function", "function": {"name": "look_up"}},
    "responses": {"type": "function", "name": "look_up"},
    "anthropic": {"type": "tool", "name": "look_up"},
    "gemini": {"mode": "ANY", "allowed_function_names": ["look_up"]},
}
REQUIRED = {"chat": "required", "responses": "required", "anthropic": {"type": "any"}, "gemini": {"mode": "ANY"}}
NONE = {"chat": "none", "responses": "none", "anthropic": {"type": "none"}, "gemini": {"mode": "NONE"}}


class River(BaseModel):
    name: str


def look_up(river: str) -> str:
    return "897 km"


def choice_in(body):
    return body.get("tool_choice") or body.get("toolConfig", {}).get("functionCallingConfig")


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("choice", "spellings"), [("look_up", BY_NAME), ("required", REQUIRED), ("none", NONE)])
async def test_a_choice_is_sent_in_the_providers_words(route, choice, spellings, server):
    server.script(*[] if choice == "none" else [LOOK_UP], "Long.")
    await Agent(make_model(route, server), tools=[look_up], config=AgentConfig(tool_choice=choice)).run("How long?")
    first, *later = (request.body for request in server.requests)
    assert choice_in(first) == spellings[wire_format(route)]
    assert [choice_in(body) for body in later] == ([] if choice == "none" else [None])
    if route in ("openai", "openai_responses", "anthropic", "gemini"):
        assert_official(wire_format(route), first)


@pytest.mark.parametrize("route", ROUTES)
async def test_one_call_a_turn_is_asked_for_wherever_it_can_be(route, server):
    server.script("Long.")
    config = AgentConfig(parallel_tool_calls=False)
    await Agent(make_model(route, server), tools=[look_up], config=config).run("How long?")
    body = server.requests[0].body
    if wire_format(route) == "gemini":
        assert "parallel" not in server.requests[0].text.lower()
    elif wire_format(route) == "anthropic":
        assert body["tool_choice"] == {"type": "auto", "disable_parallel_tool_use": True}
    else:
        assert body["parallel_tool_calls"] is False


@pytest.mark.parametrize("route", ["anthropic", "litellm_anthropic"])
@pytest.mark.parametrize(("name", "effort"), [("claude-haiku-4-5", "low"), ("claude-opus-5-5", None)])
async def test_a_model_that_cannot_be_forced_is_asked_in_words(route, name, effort, server):
    server.script(LOOK_UP, "Long.")
    config = AgentConfig(tool_choice="look_up", reasoning_effort=effort)
    model = make_model(route, server, name=name if route == "anthropic" else f"anthropic/{name}")
    result = await Agent(model, tools=[look_up], config=config).run("How long?")
    first, second = server.requests
    assert choice_in(first.body) is None and "Begin by calling look_up." in first.text
    assert "Begin by" not in second.text + str(result.history)


async def test_a_refusal_to_be_forced_is_learnt(server):
    server.script(Status(400, "tool_choice is not supported by this model"), LOOK_UP, "Long.")
    agent = Agent(
        make_model("chat_completions", server),
        tools=[look_up],
        config=AgentConfig(tool_choice="required"),
        retry_strategy=RetryStrategy(backoff=0),
    )
    assert (await agent.run("How long?")).output == "Long."
    assert choice_in(server.requests[1].body) is None and "Begin by calling a tool." in server.requests[1].text


@pytest.mark.parametrize(("choice", "offered"), [("required", ["look_up"]), ("none", ["final_output"])])
async def test_the_output_tool_is_not_one_of_the_tools_that_a_choice_is_about(choice, offered, server):
    server.script(*[] if choice == "none" else [LOOK_UP], '{"name": "Douro"}')
    model = make_model("chat_completions", server)
    await Agent(model, tools=[look_up], output=River, config=AgentConfig(tool_choice=choice)).run("Which?")
    body = server.requests[0].body
    assert [tool["function"]["name"] for tool in body["tools"]] == offered and body["tool_choice"] == "required"
