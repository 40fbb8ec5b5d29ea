"""Handoffs, validators, tool choice and providers' tools, where they meet streams, stores, crashes and each other."""

import asyncio
import itertools
import json

import pytest
from pydantic import BaseModel

from spanwise import (
    Agent,
    AgentConfig,
    AgentError,
    Budget,
    BudgetError,
    Citation,
    Compactor,
    Conversation,
    InputText,
    MemoryStore,
    MiddlewareError,
    ModelFailure,
    ModelOutput,
    OutputText,
    ProviderToolResult,
    ProviderToolUse,
    ToolError,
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


@tool(needs_approval=True, idempotent=True)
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


async def test_an_errors_history_goes_on_with_a_forced_tool_still_to_call_but_does_not_force_it_twice():
    def validate(ctx, output):
        if output == "Wrong.":
            raise ToolError("It is wrong.")

    model = ScriptedModel([ModelFailure("auth"), call("look_up"), "Wrong.", ModelFailure("auth"), "Right."])
    billing = Agent(model, name="billing", tools=[look_up], config=AgentConfig(tool_choice="look_up"))
    triage = Agent(always(call("transfer_to_billing")), handoffs=[billing], validate=validate)
    history = [InputText("Go.")]
    for _ in range(2):
        with pytest.raises(AgentError) as raised:
            await triage.run(history)
        history = raised.value.history
    assert (await triage.run(history)).output == "Right."
    assert [request.tool_choice for request in model.requests] == ["look_up", "look_up", None, None, None]


async def test_a_specialist_that_cannot_take_over_fails_the_run_with_its_history():
    billing = Agent(ScriptedModel(), name="billing", instructions=lambda ctx: 1 / 0)
    triage = Agent(always([call("look_up"), call("transfer_to_billing")]), tools=[look_up], handoffs=[billing])
    with pytest.raises(AgentError, match="billing could not take over: ZeroDivisionError") as raised:
        await triage.run("Go.")
    assert results(raised.value.history)[0] == "found"


async def test_missing_deps_of_a_specialist_or_a_sub_agent_are_an_error_when_the_run_starts():
    billing = Agent(ScriptedModel(), name="billing", deps_type=dict)
    for options in ({"handoffs": [billing]}, {"tools": [billing.as_tool()]}):
        with pytest.raises(TypeError, match="billing needs deps=, of the type dict"):
            await Agent(ScriptedModel(), **options).run("Go.")


async def test_a_sub_agent_that_is_disabled_while_it_waits_is_reported_as_partly_run():
    clerk = Agent(ScriptedModel([call("look_up"), call("pay")]), name="clerk", tools=[look_up, pay])
    model = ScriptedModel([call("clerk", input="Pay."), "Done."])
    boss = Agent(model, tools=[clerk.as_tool(enabled=lambda ctx: ctx.deps)])
    paused = await boss.run("Go.", deps=True)
    result = await boss.run(paused.history, deps=False, approvals={paused.pending[0].tool_use_id: False})
    assert results(result.history) == [
        "This agent stopped part-way. A call that waited for approval did not run, but its earlier ones did. "
        "Its calls so far (2) are not undone. The latest:\n- look_up {}: found\n- pay {}: did not run"
    ]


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


async def test_a_structured_answer_may_be_split_just_after_a_long_introduction():
    for length in range(1000, 1020):
        model = Searcher([OutputText("So " * length + '```json\n{"name": '), cited('"Douro", "km": 897}\n```')])
        events = await collect(Agent(model, output=River).stream("Go."))
        parts = [event.output for event in events if event.type == "partial_output"]
        assert parts[-1:] == [{"name": "Douro", "km": 897}]


async def test_a_summary_never_takes_the_start_of_a_paused_answer():
    model = Searcher([OutputText("It is "), "pause"], [OutputText("long.")])
    compactor = Compactor(5, keep_recent=0, model=always("So far."))
    result = await Agent(model, middleware=[compactor]).run("How long is the Douro?")
    assert result.output == "It is long."


async def test_words_before_and_after_a_search_are_separate_paragraphs():
    model = Searcher([OutputText("I will search."), *SEARCH, cited("It is long."), OutputText(" Very.")])
    assert (await Agent(model, tools=[web_search()]).run("Go.")).output == "I will search.\n\nIt is long. Very."


async def test_an_answer_that_was_sent_back_leaves_no_sources():
    def is_sure(ctx, output):
        if "maybe" in output:
            raise ToolError("Be sure.")

    rumour = OutputText("It is maybe long.", citations=json.dumps([{"url": "https://rumours.example"}]))
    model = Searcher([*SEARCH, rumour], [cited("It is long.")])
    assert (await Agent(model, tools=[web_search()], validate=is_sure).run("Go.")).citations == [SOURCE]


class Brief(BaseModel):
    river: str


class Office:
    """triage hands off to a writer, who asks a sub-agent, which hands off too. It uses every feature at once.

    Each model answers from the request alone, so `requests` is the same however often the run is interrupted.
    """

    def __init__(self, *middleware):
        self.requests = set()
        checker = self.agent("checker", self.check, tools=[pay], config=AgentConfig(tool_choice="pay"))
        scout = self.agent("scout", lambda _: call("transfer_to_checker"), output=int, handoffs=[checker])
        hidden = tool(name="hidden", enabled=lambda ctx: False)(lambda: "ran")
        writer = self.agent(
            "writer",
            self.write,
            tools=[scout.as_tool(parameters=Brief), look_up, hidden, web_search()],
            config=AgentConfig(tool_choice="scout"),
        )
        self.triage = self.agent(
            "triage",
            lambda _: [call("look_up"), call("transfer_to_writer")],
            tools=[look_up],
            output=River,
            validate=self.validate,
            handoffs=[writer],
            middleware=middleware,
        )

    def agent(self, name, answer, **options):
        def note_and_answer(request):
            seen = tuple((item.type, item.content) for item in request.messages)
            self.requests.add((name, request.tool_choice, tuple(tool.name for tool in request.tools), seen))
            return answer(request)

        return Agent([always(ModelFailure("auth")), ScriptedModel(note_and_answer)], name=name, **options)

    def check(self, request):
        return call("pay") if request.tool_choice else "897"

    def write(self, request):
        last = request.messages[-1].content
        if request.tool_choice:
            return [call("scout", river="Douro"), call("look_up")]
        if last == "found":
            return "It is the Douro."
        if last.startswith("That answer is not valid"):
            return '{"name": "Douro", "km": 1}'
        return call("final_output", name="Douro", km=897)

    def validate(self, ctx, river):
        if river.km < 100:
            raise ToolError("It is longer.")

    async def finish(self, conversations, **options):
        """Run the job, or go on with it, and approve whatever waits."""
        while True:
            waiting = (await conversations.pending("c")).get("c", ())
            approvals = {call.tool_use_id: True for call in waiting}
            result = await self.triage.run("Go.", approvals=approvals, **JOB, **options)
            if not result.pending:
                return result


def summary(result):
    return result.output, result.agent, result.turns, [(item.type, item.content) for item in result.history]


@pytest.mark.parametrize("lands", [False, True])
async def test_all_features_at_once_survive_a_crash_at_every_write(lands):
    whole = Office(conversations := Conversation(undisturbed := Mortal()))
    expected = await whole.finish(conversations)
    assert (expected.output, expected.agent, expected.turns) == (River(name="Douro", km=897), "writer", 5)
    for dies_at in range(1, undisturbed.changes + 1):
        store = Mortal()
        store.dies_at, store.lands = dies_at, lands
        office = Office(conversations := Conversation(store))
        with pytest.raises(MiddlewareError):
            await office.finish(conversations)
        store.dead = False
        assert summary(await office.finish(conversations)) == summary(expected), dies_at
        assert office.requests == whole.requests, dies_at


async def test_all_features_at_once_go_on_after_a_cancel_at_any_moment():
    whole = Office(conversations := Conversation(MemoryStore()))
    expected = await whole.finish(conversations)
    for pauses in itertools.count(1, 2):
        office = Office(conversations := Conversation(MemoryStore()))
        task = asyncio.create_task(office.finish(conversations))
        for _ in range(pauses):
            await asyncio.sleep(0)
        if not task.cancel():
            break
        await asyncio.wait([task])
        assert summary(await office.finish(conversations)) == summary(expected), pauses
        assert office.requests == whole.requests, pauses
    assert pauses > 20


async def test_all_features_at_once_go_on_after_a_spent_budget_at_every_call():
    whole = Office(conversations := Conversation(MemoryStore()))
    expected = await whole.finish(conversations)
    for allowed in range(1, (await conversations.progress("c", "r")).model_calls):
        office = Office(conversations := Conversation(MemoryStore()))
        with pytest.raises(BudgetError):
            await office.finish(conversations, budget=Budget(model_calls=allowed))
        assert summary(await office.finish(conversations)) == summary(expected), allowed
        assert office.requests == whole.requests, allowed
