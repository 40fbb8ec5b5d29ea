"""Validators, tool choice, enabled tools, typed sub-agents, and the events that show a run's progress."""

import asyncio
import json
import random
from dataclasses import dataclass

import pytest
from pydantic import BaseModel

from spanwise import (
    Agent,
    AgentConfig,
    AgentError,
    ApprovalError,
    Conversation,
    MemoryStore,
    ModelError,
    ModelFailure,
    ModelOutput,
    OutputError,
    OutputText,
    RunContext,
    ToolError,
    provider_tool,
    tool,
    web_search,
)
from spanwise.models import ModelResponse
from spanwise.testing import Reply, ScriptedModel, call
from tests.support.checks import collect, results


async def ping():
    return "pong"


def finish(number: int):
    return ModelOutput(number)


async def even(ctx, output):
    if int(output) % ctx.deps:
        raise ToolError(f"{output} is s3cr3tly odd.")


WAYS = {
    "text": (None, str),
    "cut off": (None, lambda number: Reply(str(number), finish_reason="length")),
    "json text": (int, str),
    "answer tool": (int, lambda number: call("final_output", value=number)),
    "a tool's output": (None, lambda number: call("finish", number=number)),
    "a tool's checked output": (int, lambda number: call("finish", number=number)),
}


@pytest.mark.parametrize("way", WAYS)
async def test_a_validator_sees_every_way_that_an_output_arrives(way, spans):
    output, step = WAYS[way]
    model = ScriptedModel([step(3), step(4)])
    stream = Agent(model, tools=[finish], output=output, validate=even).stream("Go.", deps=2)
    problems = [event.problem for event in await collect(stream) if event.type == "answer_sent_back"]
    assert int(stream.result.output) == 4 and problems == ["3 is s3cr3tly odd."]
    assert "3 is s3cr3tly odd." in model.requests[1].messages[-1].content and model.requests[1].tools
    assert spans.named("answer sent back")[0].attributes["spanwise.answer.check"] == "validate"
    assert "s3cr3t" not in spans.text()
    with pytest.raises(OutputError, match="3 invalid answers"):
        await Agent(ScriptedModel([step(3)] * 3), tools=[finish], output=output, validate=even).run("Go.", deps=2)


@pytest.mark.parametrize("validate", [lambda ctx, output: 1 / 0, lambda ctx, output: False])
async def test_a_validator_that_breaks_fails_the_run_with_its_history(validate):
    with pytest.raises(AgentError, match="validate function") as raised:
        await Agent(ScriptedModel(["Hi."]), validate=validate).run("Go.")
    assert raised.value.history[-1] == OutputText("Hi.")


async def test_an_output_is_validated_after_a_pause_and_a_stored_result_is_not_again():
    checked = []
    pay = tool(name="pay", needs_approval=True)(ping)
    model = ScriptedModel([[call("finish", number=3), call("pay")], call("finish", number=4)])

    async def validate(ctx, output):
        checked.append(output)
        await even(ctx, output)

    agent = Agent(model, tools=[finish, pay], validate=validate, middleware=[Conversation(MemoryStore())])
    job = {"conversation_id": "c", "run_id": "r", "deps": 2}
    await agent.run("Go.", **job)
    assert (await agent.run(approvals={"call_2": True}, **job)).output == (await agent.run(**job)).output == 4
    assert checked == [3, 4]


async def test_a_runs_model_and_config_hold_for_that_run_only():
    own, other = ScriptedModel(["Own."]), ScriptedModel(["Other."])
    agent = Agent(own, config=AgentConfig(temperature=0.1))
    assert (await agent.run("Go.", model=other, config=AgentConfig(temperature=0.9))).output == "Other."
    assert (await agent.run("Go.")).output == "Own."
    assert (own.requests[0].temperature, other.requests[0].temperature) == (0.1, 0.9)


@pytest.mark.parametrize("choice", ["pay", "required"])
async def test_a_forced_choice_holds_for_the_first_turn_only_even_across_a_pause(choice):
    model = ScriptedModel([ModelFailure("timeout"), call("pay"), "Done."])
    pay = tool(name="pay", needs_approval=True)(ping)
    agent = Agent(model, tools=[pay], config=AgentConfig(tool_choice=choice))
    await agent.run((await agent.run("Go.")).history, approvals={"call": True})
    assert [request.tool_choice for request in model.requests] == [choice, choice, None]


async def test_with_a_choice_of_none_no_tool_runs():
    model = ScriptedModel([call("ping"), "Done."])
    result = await Agent(model, tools=[ping]).run("Go.", config=AgentConfig(tool_choice="none"))
    assert [request.tool_choice for request in model.requests] == ["none"] * 2 and "pong" not in results(result.history)


async def test_a_wrong_setting_is_an_error_that_names_the_choices():
    with pytest.raises(ValueError, match="can be: ping, required, none"):
        Agent(ScriptedModel(), tools=[ping], config=AgentConfig(tool_choice="pong"))
    with pytest.raises(ValueError, match="can be: none"):
        await Agent(ScriptedModel()).run("Go.", config=AgentConfig(tool_choice="required"))
    with pytest.raises(ValueError, match="openai, azure, anthropic"):
        provider_tool("claude", {"type": "bash"})
    with pytest.raises(TypeError, match=r"validate must be a function that takes \(ctx, output\)"):
        Agent(ScriptedModel(), validate=lambda output: None)
    with pytest.raises(TypeError, match=r"enabled must be a function that takes \(ctx\)"):
        tool(enabled=lambda: True)(ping)


@pytest.mark.parametrize(
    ("config", "most"), [({}, 9), ({"max_parallel_tools": 3}, 3), ({"parallel_tool_calls": False}, 1)]
)
async def test_how_many_calls_run_at_once(config, most):
    running, seen = [], []

    async def work(number: int):
        running.append(number)
        await asyncio.sleep(0.01)
        seen.append(len(running))
        running.remove(number)
        return number

    model = ScriptedModel([[call("work", number=number) for number in range(9)], "Done."])
    result = await Agent(model, tools=[work], config=AgentConfig(**config)).run("Go.")
    assert (max(seen), results(result.history)) == (most, list("012345678"))


@pytest.mark.parametrize("enabled", [False, lambda ctx: ctx.deps == "admin", lambda ctx: 1 / 0])
async def test_a_disabled_tool_is_not_shown_named_asked_about_or_run(enabled):
    ran = []
    wipe = tool(name="wipe", enabled=enabled, needs_approval=lambda: ran.append("asked"))(lambda: ran.append("ran"))
    model = ScriptedModel([[call("wipe"), call("nope")], "Done."])
    result = await Agent(model, tools=[ping, wipe]).run("Go.", deps="guest")
    assert [tool.name for tool in model.requests[0].tools] == ["ping"] and not ran
    assert results(result.history) == [
        f"There is no tool named {name!r}. The tools are: ping." for name in ("wipe", "nope")
    ]


async def test_enabled_is_asked_again_for_each_request_and_after_an_approval():
    async def signed_in(ctx):
        return ctx.deps["signed in"]

    def sign_in(ctx: RunContext[dict]):
        ctx.deps["signed in"] = True

    pay = tool(name="pay", enabled=signed_in, needs_approval=True)(ping)
    model = ScriptedModel([call("sign_in"), call("pay"), "Done."])
    agent = Agent(model, tools=[sign_in, pay])
    paused = await agent.run("Go.", deps={"signed in": False})
    assert [len(request.tools) for request in model.requests] == [1, 2]
    with pytest.raises(ApprovalError, match="pay is disabled"):
        await agent.run(paused.history, deps={"signed in": False}, approvals={"call_2": True})


class Brief(BaseModel):
    topic: str
    depth: int = 1


async def test_a_sub_agent_with_typed_input_can_pause_and_go_on():
    inner = ScriptedModel([call("pay"), "Researched."])
    researcher = Agent(inner, name="researcher", tools=[tool(name="pay", needs_approval=True)(ping)])
    delegate = researcher.as_tool(parameters=Brief, needs_approval=lambda input: input.depth > 2)
    model = ScriptedModel([call("researcher", depth="deep"), call("researcher", topic="rivers", depth=3), "Done."])
    agent = Agent(model, tools=[delegate], middleware=[Conversation(MemoryStore())])
    result = await agent.run("Go.", conversation_id="c")
    for name in ("researcher", "pay"):
        (waiting,) = result.pending
        assert waiting.name == name
        result = await agent.run(conversation_id="c", approvals={waiting.tool_use_id: True})
    assert results(result.history)[0].startswith("Invalid arguments") and results(result.history)[1] == "Researched."
    assert json.loads(inner.requests[0].messages[0].content) == {"topic": "rivers", "depth": 3}
    assert model.requests[0].tools[0].parameters["required"] == ["topic"]


@dataclass
class Shop:
    name: str


async def test_deps_that_plainly_do_not_fit_are_refused_at_run_time_too():
    def stock(product: str, ctx: RunContext[int]): ...
    def greet(ctx: RunContext[object]): ...

    with pytest.raises(TypeError, match="stock wants deps of the type int, but agent has Shop"):
        Agent(ScriptedModel(), deps_type=Shop, tools=[stock])
    with pytest.raises(TypeError, match="needs deps="):
        await Agent(ScriptedModel(), deps_type=Shop, tools=[greet]).run("Go.")
    assert (await Agent(ScriptedModel(["Hi."]), deps_type=Shop | None, tools=[stock]).run("Go.")).output == "Hi."


@pytest.mark.parametrize("is_async", [True, False])
async def test_a_tools_progress_reaches_the_stream_from_any_thread(is_async, spans):
    def index(ctx: RunContext[None]):
        for done in (1, 2):
            ctx.progress(f"s3cr3t {done} of 2")

    async def index_async(ctx: RunContext[None]):
        index(ctx)

    tools = [tool(name="index")(index_async if is_async else index)]
    worker = Agent(ScriptedModel([call("index"), "Done."]), name="worker", tools=tools)
    agent = Agent(ScriptedModel([call("worker", input="Go."), "Done."]), tools=[worker.as_tool()])
    events = [event for event in await collect(agent.stream("Go.", nested=True)) if event.type == "tool_progress"]
    assert [(event.agent, event.name, event.text[-6:]) for event in events] == [
        ("worker", "index", f"{n} of 2") for n in "12"
    ]
    assert len(spans.named("execute_tool index")[0].events) == 2 and "s3cr3t" not in spans.text()


class Report(BaseModel):
    title: str
    points: list[str]


def grows_into(part, whole):
    if isinstance(part, dict):
        return all(grows_into(value, whole[key]) for key, value in part.items())
    if isinstance(part, list):
        return len(part) <= len(whole) and all(map(grows_into, part, whole))
    return whole.startswith(part)


@pytest.mark.parametrize("way", ["text", "fenced", "introduced", "explained", "tool", "wrapped text", "wrapped tool"])
@pytest.mark.parametrize("seed", range(3))
async def test_partial_output_grows_into_the_answer(way, seed):
    chance = random.Random(seed)
    words = ["a", 'say "so"', "é ☀", "back\\ slash", "} ]", "new\n line"]
    points = [" ".join(chance.choices(words, k=5)) for _ in range(20)]
    whole, output = (points, list[str]) if "wrapped" in way else ({"title": "A long title", "points": points}, Report)
    text = json.dumps({"value": whole} if "wrapped" in way else whole)
    with_words = {
        "fenced": f"```json\n{text}\n```",
        "introduced": f"Here it is:\n```json\n{text}\n```\nAnything else?",
        "explained": f"{text} I hope it helps.",
    }
    step = call("final_output").replace(content=text) if "tool" in way else with_words.get(way, text)
    broken = ScriptedModel([Reply('{"title": "Wrong', error=ModelFailure("auth"))])
    events = await collect(Agent([broken, ScriptedModel([step])], output=output).stream("Go."))
    after_the_failover = events[[event.type for event in events].index("attempt_discarded") :]
    parts = [event.output for event in after_the_failover if event.type == "partial_output"]
    assert len(parts) > 20 and parts[-1] == whole and all(grows_into(part, whole) for part in parts)


@pytest.mark.parametrize("introduction", [0, 50_000])
async def test_partial_output_reads_a_long_answer_a_bounded_number_of_times(introduction):
    text = json.dumps({"title": "T", "points": ["some words here"] * 55_000})
    if introduction:
        text = f"{'Well, ' * introduction}here it is:\n```json\n{text}\n```"
    events = await collect(Agent(ScriptedModel([text]), output=Report).stream("Go."))
    sizes = [len(event.output.get("points", ())) for event in events if event.type == "partial_output"]
    assert len(text) > 1_000_000 and sizes[-1] == 55_000 and sum(sizes) < 70 * 55_000


async def test_a_model_that_cannot_run_a_providers_tool_fails_and_the_fallback_answers():
    class Plain:
        provider = name = "plain"

        async def stream(self, request):
            yield ModelResponse([OutputText("An answer with no search.")])

    with pytest.raises(ModelError, match="unsupported_tool: This model has no web_search"):
        await Agent(Plain(), tools=[web_search()]).run("Go.")
    searcher = ScriptedModel(["Searched."])
    assert (await Agent([Plain(), searcher], tools=[web_search()]).run("Go.")).output == "Searched."
    assert [tool.name for tool in searcher.requests[0].provider_tools] == ["web_search"]
