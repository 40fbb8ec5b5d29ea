"""Models that refuse what their wire format allows. Each server here refuses in its provider's own words."""

import asyncio
import hashlib
import json

import pytest

from spanwise import Agent, AgentConfig, InputText, ModelError, OutputText, RetryStrategy, ToolResultText, ToolUse
from tests.models.routes import make_model
from tests.support.server import Status
from tests.support.wire import Answer

QUICK = RetryStrategy(backoff=0)
HISTORY = [
    InputText("Add."),
    ToolUse("call_from_elsewhere", "add", "{}"),
    ToolResultText("call_from_elsewhere", "0"),
    InputText("And?"),
]


async def add(left: int = 0, right: int = 0):
    """Add two numbers."""
    return left + right


def deepseek(request):
    if request.body.get("tool_choice") == "required":
        return Status(400, "deepseek-reasoner does not support this tool_choice")
    if any("tool_calls" in message and "reasoning_content" not in message for message in request.body["messages"]):
        return Status(400, "Missing `reasoning_content` field in the assistant message at message index 1.")
    return "1"


def mistral(request):
    messages = request.body["messages"]
    if any(len(message.get("tool_call_id", "123456789")) != 9 for message in messages):
        return Status(400, "Tool call id was call_from_elsewhere but must be a-z, A-Z, 0-9, with a length of 9.")
    if "tool user" in " ".join(message["role"] for message in messages):
        return Status(400, "Unexpected role 'user' after role 'tool'")
    return "1"


def new_claude(request):
    if "temperature" in request.body:
        return Status(400, "`temperature` is deprecated for this model.")
    if request.body.get("tool_choice") in ("required", {"type": "any"}):
        return Status(400, 'tool_choice: type "tool" and "any" are not supported for this model')
    return "1"


def new_gpt(request):
    if "max_tokens" in request.body:
        words = (
            "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
        )
        return Status(400, words)
    if "temperature" in request.body:
        return Status(400, "Unsupported value: 'temperature' does not support 0.2 with this model.")
    return "1"


def agent_on(model):
    config = AgentConfig(temperature=0.2, max_tokens=500)
    return Agent(model, tools=[add], output=int, config=config, retry_strategy=QUICK)


@pytest.mark.parametrize(
    ("route", "name", "provider"),
    [
        ("chat_completions", "deepseek-reasoner", deepseek),
        ("litellm", "deepseek/deepseek-reasoner", deepseek),
        ("chat_completions", "devstral-small", mistral),
        ("litellm", "mistral/some-model", mistral),
        ("anthropic", "claude-fable-5-1", new_claude),
        ("anthropic", "claude-newer-than-the-table-9", new_claude),
        ("vertex_claude", "claude-opus-9", new_claude),
        ("openrouter", "anthropic/claude-opus-9.1", new_claude),
        ("litellm_anthropic", "anthropic/claude-opus-9", new_claude),
    ],
)
async def test_what_a_models_name_tells_is_right_the_first_time(route, name, provider, server):
    server.default = provider
    assert (await agent_on(make_model(route, server, name=name)).run(HISTORY)).output == 1
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("route", "provider", "refusals"),
    [
        ("chat_completions", deepseek, 2),
        ("chat_completions", mistral, 1),
        ("anthropic", new_claude, 2),
        ("azure", new_gpt, 2),
    ],
)
async def test_the_rest_is_learnt_from_a_refusal_once(route, provider, refusals, server, spans):
    server.default = provider
    agent = agent_on(make_model(route, server, name="production"))
    for _ in range(2):
        assert (await agent.run(HISTORY)).output == 1
    assert len(server.requests) == len(spans.named("chat")) == refusals + 2


async def test_refusals_that_are_learnt_from_are_no_outage(server, backup):
    server.default, backup.default = new_claude, "From the fallback."
    models = [make_model("chat_completions", one) for one in (server, backup)]
    agent = Agent(models, config=AgentConfig(temperature=0), retry_strategy=QUICK)
    await asyncio.gather(*(agent.run("Hi") for _ in range(10)))
    assert len(server.requests) > 13 and not backup.requests


async def test_text_between_calls_goes_before_them_for_a_server_that_refuses_it_there(server):
    def deepseek_responses(request):
        stranded = "function_call message" in " ".join(item["type"] for item in request.body["input"])
        return Status(400, "No tool output found for tool call a.") if stranded else "Fine."

    server.default = deepseek_responses
    calls = [ToolUse("a", "add", "{}"), OutputText("And."), ToolUse("b", "add", "{}")]
    history = [InputText("Add."), *calls, ToolResultText("a", "0"), ToolResultText("b", "0")]
    for name in ("deepseek-v4-flash", "production"):
        await Agent(make_model("responses", server, name=name), tools=[add], retry_strategy=QUICK).run(history)
    assert len(server.requests) == 3


async def test_a_refusal_that_cannot_be_met_is_not_retried_for_ever(server):
    server.default = Status(400, "`temperature` is deprecated for this model.")
    with pytest.raises(ModelError) as raised:
        await agent_on(make_model("chat_completions", server, temperature=1)).run("Hi")
    assert [attempt.kind for attempt in raised.value.attempts] == ["server", "client"]


def binding_claude(request):
    """Signs its thinking with all that came before, and checks what comes back."""

    def signature(messages):
        def plain(value):
            if isinstance(value, dict):
                return (
                    value["text"]
                    if value.get("type") == "text"
                    else {name: plain(value[name]) for name in value if name != "cache_control"}
                )
            return (
                (plain(value[0]) if len(value) == 1 else list(map(plain, value))) if isinstance(value, list) else value
            )

        before = plain([request.body.get("system"), request.body.get("tools"), messages])
        return hashlib.sha256(json.dumps(before, sort_keys=True).encode()).hexdigest()

    messages, binding = request.body["messages"], request.body.get("thinking", {}).get("block_binding")
    if binding and "thinking-binding-controls-2026-08-01" not in request.headers.get("anthropic-beta", ""):
        return Status(400, "thinking.adaptive.block_binding: Extra inputs are not permitted")
    for position, message in enumerate(messages):
        sent = json.dumps(message)
        if (
            '"signature"' in sent
            and signature(messages[:position]) not in sent
            and binding != {"prefix_mismatch_behavior": "drop_block"}
        ):
            return Status(
                400, "Invalid `signature` in `thinking` block. The block is bound to a different conversation."
            )
    return Answer("So.", "Hm.", signature(messages))


@pytest.mark.parametrize(
    ("route", "name"),
    [
        ("anthropic", "claude-fable-5-1"),
        ("vertex_claude", "claude-opus-9"),
        ("openrouter", "anthropic/claude-fable-5.1"),
        ("litellm_anthropic", "anthropic/claude-fable-5-1"),
    ],
)
async def test_bound_thinking_survives_changes_to_what_came_before(route, name, server):
    server.default = binding_claude
    model, history = make_model(route, server, name=name), []

    async def say(**settings):
        history[:] = (await Agent(model, **settings).run([*history, InputText("More.")])).history
        return server.requests[-1].text.count('"signature"')

    assert [await say(instructions="One.") for _ in range(3)] == [0, 1, 2]
    await say(instructions="Two.")
    assert await say(instructions="Two.") >= 1
    await say(instructions="Two.", tools=[add])
    del history[:3]
    await say(instructions="Two.", tools=[add])
    assert len(server.requests) == 7


async def test_older_claudes_are_not_sent_the_binding_control(server):
    server.default = "Hi."
    for name in ("claude-haiku-4-5", "claude-opus-4-6", "claude-sonnet-5", "claude-opus-4-20250514"):
        await Agent(make_model("anthropic", server, name=name), config=AgentConfig(reasoning_effort="low")).run("Hi")
    assert "binding" not in str(server.requests)
