"""Runs that wait on a real Temporal server."""

import asyncio
from pathlib import Path

import pytest
from temporalio.client import WorkflowExecutionStatus, WorkflowHandle, WorkflowHistory
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Replayer

from spanwise import (
    Agent,
    AgentConfig,
    AgentError,
    ApprovalError,
    Approve,
    Conversation,
    Deny,
    File,
    ModelOutput,
    RunIdError,
    Supply,
    ToolError,
    external_tool,
    tool,
)
from spanwise.temporal import RunCancelledError, workflow
from spanwise.testing import ScriptedModel, call
from tests.support.checks import collect, results
from tests.support.server import eventually

integration = pytest.mark.integration


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    @tool(needs_approval=True)
    def pay(euros: int, note: str = "") -> str:
        paid.append(euros)
        return f"paid {euros}"

    return pay


@integration
async def test_every_kind_of_decision_does_what_it_does_without_temporal(site, pay):
    ask = external_tool("ask", "Ask the browser.", {"type": "object"})
    picture = File.from_bytes(b"private", "image/png")
    decisions = [True, False, Approve({"euros": 5, "note": "private"}, by="private ada"), Deny("private why\ud800")]
    supplied = [{"private": [1.5, None]}, ["private", picture], [picture], ToolError("private"), ModelOutput("42")]
    decisions += map(Supply, supplied)
    calls = [call("pay", euros=1)] * 4 + [call("ask")] * len(supplied)
    agent = site.agent(lambda request: calls, tools=[pay, ask])
    async with site.worker(agent):
        run = await site.start(agent, "private prompt")
        approvals = {one.tool_use_id: decision for one, decision in zip(await site.paused(run), decisions, strict=True)}
        assert "private" not in str(await site.beside_the_log())
        await run.decide(approvals)
        result = await run.result()
    assert b"private" not in await site.history(run) and await site.beside_the_log() == {}
    await agent.run("private prompt", conversation_id="local")
    local = await agent.run(conversation_id="local", approvals=approvals)
    assert (result.history, result.output) == (local.history, "42") and result.history[3].decided_by == "private ada"


@integration
async def test_a_refused_decision_reaches_the_decider_and_the_run_keeps_waiting(site, pay, paid):
    class Limit:
        def before_tool(self, ctx, call):
            if "999" in call.content:
                raise ToolError("private limit")

    def deps(context):
        if outage:
            raise outage.pop()

    outage = []
    agent = site.agent([[call("pay", euros=1), call("pay", euros=2)], "Paid."], [Limit()], tools=[pay])
    async with site.worker(agent, deps=deps):
        run = await site.start(agent)
        first, second = [one.tool_use_id for one in await site.paused(run)]
        for approvals, said in [
            ({first: True, "wrong": True}, "'wrong' waits"),
            ({first: Approve({"euros": "private"})}, "Invalid arguments"),
            ({first: Approve({"euros": object()})}, "JSON"),
            ({first: Approve({"euros": 999}), second: True}, "private limit"),
        ]:
            with pytest.raises(ApprovalError, match=said):
                await run.decide(approvals)
        outage.append(ConnectionError("private outage"))
        with pytest.raises(AgentError, match="private outage"):
            await run.decide({first: True})
        assert [one.tool_use_id for one in await site.paused(run)] == [first] and paid == [2]
        assert "private" not in str(await site.beside_the_log())
        await run.decide({first: True})
        assert (await run.result()).output == "Paid." and paid == [2, 1]
        with pytest.raises(ApprovalError):
            await run.decide({first: True})
    assert b"private" not in await site.history(run)


@integration
async def test_of_two_deciders_one_wins_and_hears_so_before_the_tool_ends(site):
    may_finish, ran = asyncio.Event(), []

    @tool(needs_approval=True)
    async def pay(who: str):
        ran.append(who)
        await may_finish.wait()

    async def decide(who):
        await run.decide({"call": Approve({"who": who})})
        may_finish.set()
        return who

    agent = site.agent([call("pay", who="model"), "Paid."], tools=[pay])
    async with site.worker(agent):
        await site.paused(run := await site.start(agent))
        outcomes = await asyncio.gather(decide("ada"), decide("bob"), return_exceptions=True)
        await run.result()
    assert [one for one in outcomes if not isinstance(one, ApprovalError)] == ran and len(ran) == 1


@integration
async def test_many_deciders_at_once_and_a_history_that_stays_short(site, pay, paid, monkeypatch):
    monkeypatch.setattr(workflow, "_MOST_EVENTS", 20)
    agent = site.agent([[call("pay", euros=euros) for euros in range(14)], "Paid."], tools=[pay])
    async with site.worker(agent):
        run = await site.start(agent)
        result = asyncio.create_task(run.result())
        last, *others = await site.paused(run)
        await asyncio.gather(*(run.decide({one.tool_use_id: True}) for one in others))
        await site.paused(run)
        # Thirteen decisions make over a hundred events, so this ends only if the workflow starts afresh.
        async with asyncio.timeout(60):
            while len((await site.client.get_workflow_handle(run.workflow_id).fetch_history()).events) > 30:
                await asyncio.sleep(0.1)
        await run.decide({last.tool_use_id: True})
        assert (await result).output == "Paid." and sorted(paid) == list(range(14))


@integration
@pytest.mark.parametrize("failing_write", [1, 2])
async def test_a_retried_activity_carries_a_decision_out_once(site, pay, paid, failing_write):
    """The store fails as the first call starts, so that it waits again, or else as its result is stored."""

    class Flaky(type(site.conversation.store)):
        countdown = 0

        async def extend(self, *arguments):
            self.countdown -= 1
            if self.countdown == 0:
                raise OSError("The disk is away.")
            return await super().extend(*arguments)

    site.conversation = Conversation(store := Flaky(site.conversation.store._root))
    steps = [[call("pay", euros=1), call("pay", euros=2)], "Paid."]
    agent = site.agent(steps, tools=[pay], config=AgentConfig(max_parallel_tools=1))
    async with site.worker(agent):
        waiting = await site.paused(run := await site.start(agent))
        store.countdown = failing_write
        await run.decide({one.tool_use_id: True for one in waiting})
        assert results((await run.result()).history) == ["paid 1", "paid 2"] and paid == [1, 2] and store.countdown < 0


@integration
async def test_a_decision_that_is_withdrawn_is_not_carried_out(site, pay, paid):
    agent = site.agent([call("pay", euros=1), "No."], tools=[pay])
    async with site.worker(agent):
        await site.paused(run := await site.start(agent))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(run.decide({"call": Approve(by="private")}), 0.3)
    assert "private" not in str(await site.beside_the_log())
    async with site.worker(agent):
        await run.decide({"call": False})
        assert (await run.result()).output == "No." and paid == []


@integration
@pytest.mark.parametrize("outside", ["decision", "decision, then a failure", "message", "delete"])
async def test_the_workflow_ends_when_the_run_moves_on_outside_temporal(site, pay, paid, outside):
    agent = site.agent([call("pay", euros=1), "Done."], tools=[pay])
    async with site.worker(agent):
        await site.paused(run := await site.start(agent))
        if outside == "decision":
            await agent.run(conversation_id=site.id, approvals={"call": True})
        elif outside == "decision, then a failure":
            with pytest.raises(AgentError):
                await agent.run(conversation_id=site.id, approvals={"call": True}, max_turns=1)
        elif outside == "message":
            await agent.run("Never mind.", conversation_id=site.id)
        else:
            await site.conversation.delete(site.id)
        # Nobody waits in `result`, so the worker has to notice by itself.
        handle = site.client.get_workflow_handle(run.workflow_id)
        await asyncio.gather(handle.result(), return_exceptions=True)
    if outside.startswith("decision"):
        assert (await run.result()).output == "Done." and paid == [1] and await site.beside_the_log() == {}
    else:
        with pytest.raises(RunIdError, match=r"gone on without it|deleted"):
            await run.result()
        assert paid == [] and (outside == "message" or await site.conversation.store.list_keys() == [])


@integration
async def test_a_waiting_client_learns_of_an_outside_answer_without_the_workers_next_look(site, pay, monkeypatch):
    monkeypatch.setattr(workflow, "_WATCH_RETRY", workflow.RetryPolicy(workflow.timedelta(hours=1)))
    agent = site.agent([call("pay", euros=1), "Done."], tools=[pay])
    async with site.worker(agent):
        await site.paused(run := await site.start(agent))
        await agent.run(conversation_id=site.id, approvals={"call": True})
        assert (await run.result()).output == "Done."


@integration
async def test_a_cancelled_run_leaves_no_call_to_approve_and_can_be_started_again(site, pay, paid, spans):
    helper = Agent(ScriptedModel([call("pay", euros=1)]), name="helper", tools=[pay])
    agent = site.agent([call("helper", input="Pay."), "Not paid."], tools=[helper.as_tool()])
    async with site.worker(agent):
        (waiting,) = await site.paused(run := await site.start(agent, run_id="r"))
        await run.cancel()
        with pytest.raises(RunCancelledError):
            await run.result()
        description = await site.client.get_workflow_handle(run.workflow_id).describe()
        assert description.status == WorkflowExecutionStatus.CANCELED and len(spans.named("invoke_agent agent")) == 1
        assert await site.conversation.pending() == {} and len(await site.beside_the_log()) == 1
        with pytest.raises(ApprovalError):
            await agent.run(conversation_id=site.id, approvals={waiting.tool_use_id: True})
        result = await (await site.start(agent, run_id="r")).result()
    assert (result.output, result.turns, paid) == ("Not paid.", 2, []) and "did not run" in results(result.history)[0]


@integration
async def test_events_are_those_of_this_run_live_and_afterwards(site, pay):
    helper = Agent(ScriptedModel([call("pay", euros=1), "Helped."]), name="helper", tools=[pay])
    agent = site.agent(["Earlier.", call("helper", input="Pay."), "Paid.", "Later."], tools=[helper.as_tool()])
    await agent.run("Hi.", conversation_id=site.id)
    live = []
    async with site.worker(agent):
        run = await site.start(agent)
        async for event in run.events(nested=True):
            live.append(event)
            if event.type == "approval_requested":
                await run.decide({event.tool_use_id: True})
    await agent.run("Bye.", conversation_id=site.id)
    own, text = ["tool_use_start", "tool_use", "tool_result_text"], "delta_output_text"
    assert [event.type for event in live if event.parent_call_id] == [*own[:2], "approval_requested", own[2], text]
    assert [event.type for event in live if not event.parent_call_id] == [*own, text] and live[-1].delta == "Paid."
    assert await collect(run.events()) == [event for event in live if not event.parent_call_id]


@integration
async def test_a_client_that_follows_a_run_waits_out_outages(site, pay, monkeypatch):
    class Flaky(type(site.conversation.store)):
        failures = 0

        async def read_from(self, *arguments):
            if self.failures:
                self.failures -= 1
                raise OSError("The disk is away.")
            return await super().read_from(*arguments)

    def down_at_first(name):
        async def request(*arguments, **options):
            if outage:
                raise outage.pop()
            return await real(*arguments, **options)

        real, outage = getattr(WorkflowHandle, name), [RPCError("tcp connect error", RPCStatusCode.UNAVAILABLE, b"")]
        monkeypatch.setattr(WorkflowHandle, name, request)

    async def decide_after_the_outage(call_id):
        await eventually(lambda: not store.failures)
        await run.decide({call_id: True})

    agent = site.agent([call("pay", euros=1), "Paid."], tools=[pay])
    in_client = Agent(ScriptedModel([]), middleware=[Conversation(store := Flaky(site.conversation.store._root))])
    down_at_first("result"), down_at_first("execute_update")
    async with site.worker(agent):
        run, live = await site.start(in_client), []
        async for event in run.events():
            if event.type == "approval_requested":
                store.failures = 3
                deciding = asyncio.create_task(decide_after_the_outage(event.tool_use_id))
            else:
                live.append(event)
        await deciding
    assert live == await collect(run.events()) and live[-1].delta == "Paid."
    # A store that has never answered may be the wrong one.
    store.failures = 100
    with pytest.raises(OSError, match="away"):
        await collect(run.events())


@integration
async def test_a_new_run_takes_the_place_of_one_that_waits(site, pay, paid):
    agent = site.agent([call("pay", euros=1), "Dropped."], tools=[pay])
    async with site.worker(agent):
        await site.paused(await site.start(agent))
        assert (await (await site.start(agent, "Never mind.")).result()).output == "Dropped." and paid == []


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).with_name("histories").glob("*.json")), ids=lambda path: path.stem
)
async def test_the_workflow_still_replays_the_histories_of_open_runs(path):
    history = WorkflowHistory.from_json(path.stem, path.read_text())
    await Replayer(workflows=[workflow.RunWorkflow]).replay_workflow(history)
