"""Runs on a real Temporal server, with the worker in this process."""

import asyncio
import contextvars
import sys
import threading
import time
from dataclasses import dataclass
from datetime import timedelta

import pytest
from temporalio import activity

from spanwise import (
    Agent,
    AgentConfig,
    AgentError,
    Budget,
    BudgetError,
    Conversation,
    DiskStore,
    InputText,
    McpTools,
    MiddlewareError,
    ModelError,
    ModelFailure,
    OutputError,
    RunContext,
    RunIdError,
    Usage,
    tool,
    with_trace,
)
from spanwise.conversation_ids import new_secret_id
from spanwise.temporal import RunCancelledError, get_run
from spanwise.testing import Reply, ScriptedModel, call
from tests.support.checks import ROOT, assert_sendable, collect, forever, results
from tests.support.server import eventually

pytestmark = pytest.mark.integration


@dataclass
class Verdict:
    words: str


async def test_the_same_agent_runs_unchanged_and_temporal_sees_no_content(site, spans):
    def whose(ctx: RunContext) -> str:
        with ctx.deps["lock"]:
            return f"private result for {ctx.deps['user']}"

    site.id = new_secret_id()
    helper = Agent(
        ScriptedModel([call("whose"), Reply("private notes", usage=Usage(5, 1))]), name="helper", tools=[whose]
    )
    judge = Agent(ScriptedModel([call("final_output", words="private answer")]), name="judge", output=Verdict)
    mcp = McpTools(command=[sys.executable, str(ROOT / "tests/tools/mcp_stdio_server.py")])
    steps = [[call("helper", input="Look."), call("echo", text="3")], call("transfer_to_judge")]
    agent = site.agent(steps, tools=[helper.as_tool(), mcp], handoffs=[judge], deps_type=dict)
    with with_trace("another span, current as the worker starts"):
        worker = await site.worker(agent, deps=lambda user: {"user": user, "lock": threading.Lock()}).__aenter__()
    with with_trace("request") as request:
        run = await site.start(agent, "private prompt", context="private ada", attributes={"plan": "private pro"})
    result = await run.result()
    await worker.shutdown()

    assert (result.output, result.agent, result.usage.input_tokens) == (Verdict("private answer"), "judge", 5)
    assert (
        results(result.history)[:2] == ["private notes", "3"]
        and "private ada" in helper.models[0].requests[1].messages[-1].content
    )
    (top,) = spans.named("invoke_agent agent")
    assert spans.parent(top).name == "request" and result.trace_id == request.trace_id
    assert top.attributes["plan"] == "private pro" and len(spans.named("chat")) == 5
    history = await site.history(run)
    assert b"private" not in history and site.id.encode() not in history and await site.beside_the_log() == {}
    assert result == await agent.run(conversation_id=site.id, run_id=run.run_id, deps={})


async def test_a_client_needs_no_deps_no_key_and_no_worker_for_a_result(site, spans):
    class NeedsDeps:
        critical = True

        def before_agent(self, ctx):
            ctx.deps["user"]

    agent = site.agent([call("final_output", words="one"), call("final_output", words="two")], output=Verdict)
    async with site.worker(agent):
        first = await (await site.start(agent, run_id="First run ✓")).result()
        await (await site.start(agent, "More.")).result()
    middleware = [site.conversation, NeedsDeps()]
    in_client = Agent("openai:gpt-4.1-mini", output=Verdict, deps_type=dict, middleware=middleware)
    span_count = len(spans.all())
    assert await get_run(site.client, in_client, site.id, "First run ✓").result() == first
    assert await (await site.start(in_client, run_id="First run ✓")).result() == first
    assert first.output == Verdict("one") and len(spans.all()) == span_count
    with pytest.raises(RunIdError, match="another input"):
        await site.start(in_client, "Other.", run_id="First run ✓")
    with pytest.raises(RunIdError, match="no run"):
        await get_run(site.client, in_client, site.id, "unknown").result()
    with pytest.raises(RunIdError, match="no workflow"):
        await get_run(site.client, in_client, site.id, "unknown").cancel()


async def test_callers_with_one_run_id_start_one_run(site):
    agent = site.agent(["Once."])
    runs = await asyncio.gather(*(site.start(agent, run_id="r") for _ in range(4)))
    with pytest.raises(RunIdError, match="another input"):
        await site.start(agent, "Other.", run_id="r")
    async with site.worker(agent):
        assert [(await run.result()).output for run in runs] == ["Once."] * 4


async def test_a_model_error_reaches_the_caller_and_the_run_can_be_started_again(site):
    agent = site.agent([ModelFailure("auth", "private refusal", status=401), "Fine."])
    async with site.worker(agent):
        run = await site.start(agent, "private prompt", run_id="r", context="private context")
        for handle in (run, get_run(site.client, agent, site.id, "r")):
            with pytest.raises(ModelError, match="private refusal") as raised:
                await handle.result()
        error = raised.value
        assert (error.kind, error.attempts[0].status, error.by_model[0].model) == ("auth", 401, "scripted:scripted")
        assert error.history == [InputText("private prompt")] and len(agent.models[0].requests) == 1
        assert b"private" not in await site.history(run) and "private context" not in str(await site.beside_the_log())
        assert (await (await site.start(agent, "private prompt", run_id="r")).result()).output == "Fine."
    assert await site.beside_the_log() == {}


async def test_a_spent_budget_keeps_its_history_and_usage(site):
    agent = site.agent([Reply(calls=[call("look")], usage=Usage(7, 3))], tools=[tool(name="look")(lambda: "seen")])
    async with site.worker(agent):
        with pytest.raises(BudgetError, match="tokens is 10 of 10") as raised:
            await collect((await site.start(agent, budget=Budget(tokens=1e1))).events())
    assert results(raised.value.new_items) == ["seen"] and raised.value.usage.total_tokens == 10
    assert raised.value.history == await site.conversation.load(site.id)


@pytest.mark.parametrize("hook", ["before_model", "after_agent", "deps"])
async def test_a_guards_or_the_deps_error_is_not_retried(site, hook):
    asked = []

    def refuse(*arguments):
        asked.append(True)
        raise ConnectionError("private reason")

    guards = [] if hook == "deps" else [type("Guard", (), {"critical": True, hook: refuse})()]
    agent = site.agent(["Hi."], guards)
    async with site.worker(agent, deps=refuse if hook == "deps" else None):
        run = await site.start(agent)
        with pytest.raises(AgentError, match=r"ConnectionError.*private reason") as raised:
            await run.result()
    assert type(raised.value) is (AgentError if hook == "deps" else MiddlewareError)
    assert len(asked) == 1 and b"private" not in await site.history(run)


async def test_a_stores_outage_is_retried_and_repeats_nothing(site, tmp_path):
    class Flaky(DiskStore):
        failures = 0

        async def _run(self, operation, *arguments):
            if self.failures and operation.__name__ != "close":
                self.failures -= 1
                raise RuntimeError("private outage")
            return await super()._run(operation, *arguments)

    def work():
        worked.append(True)

    def go_down(request):
        # The commit of this response fails, and the last commit stores it after all.
        store.failures = 1
        return call("work")

    store, worked = Flaky(tmp_path / "store"), []
    agent = Agent(ScriptedModel([go_down, "Done."]), tools=[work], middleware=[Conversation(store)])
    async with site.worker(agent):
        run = await site.start(site.agent([]))
        assert (await run.result()).output == "Done." and worked == [True] and store.failures == 0
    assert b"private" not in await site.history(run)


async def test_runs_on_one_conversation_take_turns(site):
    site.conversation.wait = 0
    agent = site.agent(lambda request: Reply(str(len(request.messages)), delay=0.2))
    async with site.worker(agent):
        runs = [await site.start(agent) for _ in range(3)]
        assert sorted([(await run.result()).output for run in runs]) == ["1", "3", "5"]


@pytest.mark.parametrize("first_run", ["goes on", "is terminated"])
async def test_a_later_run_does_not_overtake_one_that_is_between_workers(site, first_run, caplog):
    async def work():
        stopping.append(asyncio.create_task(old.shutdown()))
        await activity.wait_for_worker_shutdown()

    stopping = []
    early, late = site.agent([call("work"), "First."], tools=[work]), site.agent(["Second."], name="late")
    async with site.worker(early) as old:
        first = await site.start(early)
        await (await eventually(lambda: stopping))[0]
    # A queue of its own, so that the later run has a worker while the first has none.
    first_queue, site.queue = site.queue, f"{site.queue}-late"
    async with site.worker(late):
        second = await site.start(late)
        await eventually(lambda: "earlier run" in caplog.text or late.models[0].requests)
        assert not late.models[0].requests
        if first_run == "is terminated":
            await site.client.get_workflow_handle(first.workflow_id).terminate()
        else:
            site.queue = first_queue
            async with site.worker(early):
                assert (await first.result()).output == "First."
        assert (await second.result()).output == "Second."


async def test_a_key_that_the_store_refuses_is_no_outage(site):
    agent = site.agent([])
    async with site.worker(agent, deps=site.conversation.store.read):
        with pytest.raises(AgentError, match="not a valid key"):
            await (await site.start(agent, context="users/")).result()


async def test_an_answer_that_does_not_fit_the_clients_type_is_named(site):
    @dataclass
    class NewVerdict:
        score: int

    agent = site.agent([call("final_output", words="one")], output=Verdict)
    async with site.worker(agent):
        run = await site.start(site.agent([], output=NewVerdict))
        with pytest.raises(OutputError, match=r"(?s)same version.*score") as raised:
            await run.result()
    assert raised.value.history == (await get_run(site.client, agent, site.id, run.run_id).result()).history


async def test_a_run_waits_for_a_worker_that_has_its_agent(site, caplog):
    new = site.agent(["Deployed."], name="new")
    async with site.worker(site.agent([], name="old")):
        run = await site.start(new)
        await eventually(lambda: "no agent named 'new'" in caplog.text)
    async with site.worker(new):
        assert (await run.result()).output == "Deployed."


async def test_a_worker_with_another_store_is_named(site, tmp_path):
    elsewhere = Agent(ScriptedModel([]), middleware=[Conversation(DiskStore(tmp_path / "other"))])
    async with site.worker(elsewhere):
        with pytest.raises(AgentError, match="the same store"):
            await (await site.start(site.agent([]))).result()


async def test_a_cancel_reaches_the_tools_and_closes_every_call(site):
    heard = []

    async def slow():
        try:
            heard.append("started")
            await forever()
        finally:
            heard.append("cancelled")

    def blocking(ctx: RunContext):
        heard.append("started")
        while not ctx.cancelled:
            time.sleep(0.01)
        heard.append("cancelled")

    helper = Agent(ScriptedModel([call("slow")]), name="helper", tools=[slow])
    tools = [helper.as_tool(), blocking, tool(name="pay", needs_approval=True)(lambda: "paid")]
    agent = site.agent([[call("helper", input="Go."), call("blocking"), call("pay")], "Next."], tools=tools)
    async with site.worker(agent):
        run = await site.start(agent, context="private")
        await eventually(lambda: len(heard) == 2)
        await run.cancel()
        with pytest.raises(RunCancelledError) as raised:
            await run.result()
        await run.cancel()
    assert heard[2:] == ["cancelled"] * 2 and await site.conversation.pending() == {}
    stored = await site.conversation.load(site.id)
    assert_sendable(stored)
    assert raised.value.history == stored and ["unknown" in text for text in results(stored)] == [True, True, False]
    assert results(stored)[0].endswith("- slow: outcome unknown")
    assert "private" not in str(await site.beside_the_log())
    assert (await agent.run("Hello?", conversation_id=site.id)).output == "Next."
    await site.conversation.delete(site.id)
    assert await site.beside_the_log() == {}


async def test_a_run_that_is_stopped_in_temporal_during_a_model_call_can_be_started_again(site):
    agent = site.agent([Reply("Never.", delay=600), Reply("Never.", delay=600), "At last."])
    async with site.worker(agent):
        for count, stop in enumerate(["cancel", "terminate"], 1):
            run = await site.start(agent, run_id="r")
            await eventually(lambda count=count: len(agent.models[0].requests) == count)
            await getattr(site.client.get_workflow_handle(run.workflow_id), stop)()
            with pytest.raises(RunCancelledError):
                await run.result()
        result = await (await site.start(agent, run_id="r")).result()
    assert [item.content for item in result.history] == ["Go.", "At last."] and await site.beside_the_log() == {}


async def test_a_run_that_is_cancelled_before_any_worker_has_it_never_runs(site):
    agent = site.agent([])
    run = await site.start(agent, "private")
    await run.cancel()
    async with site.worker(agent):
        with pytest.raises(RunCancelledError):
            await run.result()
    assert await site.conversation.load(site.id) is None and "private" not in str(await site.beside_the_log())


@pytest.mark.parametrize("finishes_in_time", [True, False])
async def test_a_stopping_worker_hands_over_between_tools(site, finishes_in_time, spans):
    ran, may_finish = [], asyncio.Event()

    async def step(ctx: RunContext, number: int):
        ran.append((number, ctx.deps))
        await may_finish.wait()
        return f"did {number}"

    steps = [[call("step", number=1), call("step", number=2)], "Helped."]
    helper = Agent(ScriptedModel(steps), name="helper", tools=[step], config=AgentConfig(max_parallel_tools=1))
    agent = site.agent([call("helper", input="Go."), "Done."], tools=[helper.as_tool()])
    grace = timedelta(seconds=20 if finishes_in_time else 0)
    async with site.worker(agent, deps=lambda _: "old", graceful_shutdown_timeout=grace) as old:
        # So long that only a handover can move the run.
        run = await site.start(agent, heartbeat_timeout=600)
        await eventually(lambda: ran)
        stopping = asyncio.create_task(old.shutdown())
        await asyncio.wait([stopping], timeout=0.3 if finishes_in_time else None)
        may_finish.set()
    async with site.worker(agent, deps=lambda _: "new"):
        assert (await run.result()).output == "Done." and ran == [(1, "old"), (2, "new")]
    first, second = results(helper.models[0].requests[1].messages)
    assert (first == "did 1" if finishes_in_time else "outcome is unknown" in first) and second == "did 2"
    # A call that is stopped has a span that says so, and then one for what became of it.
    assert len(spans.named("chat")) == 4 and len(spans.named("invoke_agent agent")) == 2
    worked = [span for span in spans.named("execute_tool step") if span.status.is_ok]
    assert len(worked) == 2
    if finishes_in_time:
        assert all(span.status.is_ok for span in spans.all())


@pytest.mark.parametrize("depth", [0, 2, 15])
async def test_a_handover_is_no_failure_and_starts_no_tool(site, depth, spans, caplog):
    """The worker is asked to stop between an approval and the start of its tool."""

    async def stop_the_worker(ctx, call):
        if call.name == "pay" and ctx.deps == "old":
            stopping.append(asyncio.create_task(old.shutdown()))
            await activity.wait_for_worker_shutdown()

    @tool(needs_approval=True)
    async def pay(ctx: RunContext):
        paid.append(ctx.deps)

    paid, stopping = [], []
    tools, middleware = [pay], [type("Stop", (), {"before_tool": staticmethod(stop_the_worker)})()]
    for level in range(depth):
        steps = [call(tools[0].name, **({"input": "Go."} if level else {})), "Done."]
        tools = [Agent(ScriptedModel(steps), name=f"level{level}", tools=tools, middleware=middleware).as_tool()]
    agent = site.agent([call(tools[0].name, **({"input": "Go."} if depth else {})), "Done."], middleware, tools=tools)
    async with site.worker(agent, deps=lambda _: "old") as old:
        (waiting,) = await site.paused(run := await site.start(agent, heartbeat_timeout=600))
        deciding = asyncio.create_task(run.decide({waiting.tool_use_id: True}))
        await (await eventually(lambda: stopping))[0]
    async with site.worker(agent, deps=lambda _: "new"):
        await deciding
        assert (await run.result()).output == "Done." and paid == ["new"]
    assert all(span.status.is_ok for span in spans.all()) and not caplog.records
    cancelled = [span.attributes.get("spanwise.cancelled") for span in spans.named("invoke_agent agent")]
    assert cancelled == [None, True, None]


@pytest.mark.parametrize("then", ["the tool ends", "cancel", "terminate"])
async def test_a_tool_outlives_an_attempt_that_temporal_gave_up(site, then, monkeypatch):
    """Its heartbeats do not arrive, as when Temporal is down."""
    heard, may_finish, first_attempt = [], asyncio.Event(), []

    async def pay():
        try:
            first_attempt.append(contextvars.copy_context())
            await may_finish.wait()
        except asyncio.CancelledError:
            heard.append("cancelled")
            raise
        return "paid"

    agent = site.agent([call("pay"), "Done."], tools=[pay])
    async with site.worker(agent):
        run = await site.start(agent, heartbeat_timeout=2)
        workflow = site.client.get_workflow_handle(run.workflow_id)
        with monkeypatch.context() as patch:
            patch.setattr(activity, "heartbeat", lambda: None)
            while [one.attempt for one in (await workflow.describe()).raw_description.pending_activities] != [2]:
                await asyncio.sleep(0.05)
        await eventually(lambda: first_attempt[0].run(activity.is_cancelled))
        if then == "the tool ends":
            await asyncio.sleep(0.2)
            may_finish.set()
            assert results((await run.result()).history) == ["paid"] and not heard
        else:
            await getattr(workflow, then)()
            await eventually(lambda: heard)
            with pytest.raises(RunCancelledError):
                await run.result()


async def test_five_hundred_turns_of_100_kb_leave_temporal_a_few_ids(site):
    def answer(request):
        return "Done." if len(request.messages) == 999 else call("read")

    read = tool(name="read")(lambda: "private page " * 7700)
    agent = site.agent(answer, tools=[read])
    async with site.worker(agent):
        run = await site.start(agent, "private prompt", max_turns=500)
        result = await run.result()
    history = await site.history(run)
    assert result.turns == 500 and sum(map(len, results(result.history))) > 499 * 100_000
    assert len(history) < 10_000 and b"private" not in history
