"""Handoffs, validators, tool choice and providers' tools, where they meet streams, stores, crashes and each other."""

import json

import pytest
from pydantic import BaseModel

from spanwise import (
    Agent,
    AgentConfig,
    Citation,
    Conversation,
    InputText,
    MiddlewareError,
    ModelOutput,
    OutputText,
    ProviderToolResult,
    ProviderToolUse,
    add_stream_item,
    items_to_stream,
    tool,
    web_search,
)
from spanwise.models import ModelResponse
from spanwise.testing import ScriptedModel, call
from spanwise.testing.scripted import stream_items
from tests.agent.test_durable import JOB, Mortal
from tests.support.checks import collect, results


@tool(idempotent=True)
async def look_up():
    return "found"


@tool(needs_approval=True)
async def pay():
    return "paid"


def always(answer):
    return ScriptedModel(lambda request: answer)


async def after_each_crash(make_agent):
    """The result of a durable run that is called again, for each write at which its process can die."""
    await make_agent(Conversation(whole := Mortal())).run("Go.", **JOB)
    for dies_at in range(1, whole.changes + 1):
        for lands in (False, True):
            store = Mortal()
            store.dies_at, store.lands = dies_at, lands
            with pytest.raises(MiddlewareError):
                await make_agent(Conversation(store)).run("Go.", **JOB)
            store.dead = False
            yield await make_agent(Conversation(store)).run("Go.", **JOB)


async def test_a_specialists_forced_tool_is_still_forced_after_a_crash():
    def make_agent(conversations):
        model = ScriptedModel(lambda request: call("look_up") if request.tool_choice else "Done.")
        billing = Agent(model, name="billing", tools=[look_up], config=AgentConfig(tool_choice="look_up"))
        return Agent(always(call("transfer_to_billing")), handoffs=[billing], middleware=[conversations])

    async for result in after_each_crash(make_agent):
        assert results(result.history) == ["Transferred to billing.", "found"]


async def test_an_answer_beside_a_handoff_is_its_own_agents_after_a_crash_too():
    def make_agent(conversations):
        billing = Agent(ScriptedModel(), name="billing", output=list[str])
        model = always([call("final_output", value=7), call("transfer_to_billing")])
        return Agent(model, name="triage", output=int, handoffs=[billing], middleware=[conversations])

    async for result in after_each_crash(make_agent):
        assert (result.agent, result.output) == ("triage", 7)


async def test_a_structured_answer_is_not_lost_in_a_crash():
    def make_agent(conversations):
        model = always(call("final_output", value=7))
        return Agent(model, output=int, middleware=[conversations])

    async for result in after_each_crash(make_agent):
        assert (result.output, result.turns) == (7, 1)


@pytest.mark.parametrize("choice", ["transfer_to_billing", "required"])
async def test_a_runs_tool_choice_need_not_fit_the_specialist(choice):
    billing = Agent(always("Done."), name="billing")
    triage = Agent(always(call("transfer_to_billing")), handoffs=[billing])
    assert (await triage.run("Go.", config=AgentConfig(tool_choice=choice))).output == "Done."


async def test_a_runs_tool_choice_may_name_the_specialists_tool_but_not_one_that_nobody_has():
    billing = Agent(model := ScriptedModel(["Hello.", call("look_up"), "Done."]), name="billing", tools=[look_up])
    triage = Agent(always(call("transfer_to_billing")), handoffs=[billing])
    history = [*(await triage.run("Go.")).history, InputText("Look it up.")]
    await triage.run(history, config=AgentConfig(tool_choice="look_up"))
    assert [request.tool_choice for request in model.requests] == [None, "look_up", None]
    with pytest.raises(ValueError, match="can be: transfer_to_billing, look_up, required, none"):
        await triage.run(history, config=AgentConfig(tool_choice="lookup"))


async def rebuilt_from_events(agent, history, **options):
    history = list(history)
    async for event in agent.stream(list(history), **options):
        add_stream_item(history, event)
    return history


@pytest.mark.parametrize("pauses", [False, True])
async def test_a_history_that_is_rebuilt_from_events_keeps_its_handoff(pauses):
    model = ScriptedModel([[call("transfer_to_billing"), *[call("pay")] * pauses]])
    triage = Agent(model, tools=[pay], handoffs=[Agent(always("Done."), name="billing")])
    history = await rebuilt_from_events(triage, [InputText("Go.")])
    if pauses:
        history = await rebuilt_from_events(triage, history, approvals={"call_2": True})
    assert (await triage.run([*history, InputText("Thanks.")])).agent == "billing"
    again = []
    for event in items_to_stream(history):
        add_stream_item(again, event)
    assert (await triage.run([InputText("Go."), *again, InputText("Thanks.")])).agent == "billing"


async def test_a_history_that_is_rebuilt_from_events_keeps_the_output_beside_a_waiting_call():
    finish = tool(name="finish")(lambda: ModelOutput(7))
    agent = Agent(ScriptedModel([[call("finish"), call("pay")]]), tools=[finish, pay])
    history = await rebuilt_from_events(agent, [InputText("Go.")])
    assert (await agent.run(history, approvals={"call_2": True})).output == 7


class Searcher:
    """A model whose provider searches. Each response is a list of items, which may end with its finish reason."""

    provider = name = "searcher"
    runs_provider_tools = True

    def __init__(self, *responses):
        self.responses = list(responses)

    async def stream(self, request):
        items = list(self.responses.pop(0))
        finish_reason = items.pop() if isinstance(items[-1], str) else "stop"
        for event in stream_items(items):
            yield event
        yield ModelResponse(items, finish_reason)


SEARCH = [ProviderToolUse("s1", "web_search", '{"query": "Douro"}'), ProviderToolResult("s1", "897 km")]
SOURCE = Citation("https://example.com/douro", "Rivers")


def cited(text):
    return OutputText(text, citations=json.dumps([{"url": SOURCE.url, "title": SOURCE.title}]))


async def test_a_history_that_is_rebuilt_from_events_keeps_its_citations():
    agent = Agent(Searcher([*SEARCH, cited("It is long."), OutputText(" Very.")]), tools=[web_search()])
    history = await rebuilt_from_events(agent, [InputText("Go.")])
    again = []
    for event in items_to_stream(history):
        add_stream_item(again, event)
    assert history[-2].citations == again[-2].citations == cited("").citations and history[-1].citations is None


class River(BaseModel):
    name: str
    km: int


@pytest.mark.parametrize("pauses", [False, True])
async def test_words_before_a_search_are_not_part_of_a_structured_answer(pauses):
    before, after = [OutputText("I will search."), *SEARCH], [OutputText('{"name": "Douro", '), cited('"km": 897}')]
    model = Searcher([*before, "pause"], after) if pauses else Searcher(before + after)
    stream = Agent(model, tools=[web_search()], output=River).stream("Go.")
    parts = [event.output for event in await collect(stream) if event.type == "partial_output"]
    assert stream.result.output == River(name="Douro", km=897) and stream.result.citations == [SOURCE]
    assert {"name": "Douro"} in parts and parts[-1] == {"name": "Douro", "km": 897}
