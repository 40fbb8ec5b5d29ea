"""What a failure must not cost: a waiting call, a finished one, a stored message or the record itself."""

import asyncio
import copy

import pytest

from spanwise import (
    Agent,
    AgentError,
    ApprovalError,
    Approve,
    Budget,
    BudgetError,
    Compactor,
    Conversation,
    InputText,
    MemoryStore,
    MiddlewareError,
    ModelError,
    ModelFailure,
    ToolUse,
    Usage,
    add_stream_item,
    tool,
)
from spanwise.testing import Reply, ScriptedModel, call
from tests.agent.test_durable import JOB, Mortal
from tests.service.people import Work
from tests.support.checks import collect, forever, results
from tests.support.middleware import hook
from tests.support.server import eventually

PLAIN = {"conversation_id": "c"}
DOWN = ModelFailure("auth")


def refunder(paid, hangs=(), **options):
    @tool(needs_approval=lambda ctx: ctx.deps != "boss", **options)
    async def refund(amount: int):
        paid.append(amount)
        if hangs:
            await forever()
        return f"refunded {amount}"

    return refund


def stored(steps, tools=(), middleware=(), store=None):
    conversations = Conversation(store or MemoryStore())
    return Agent(ScriptedModel(steps), tools=tools, middleware=[conversations, *middleware]), conversations


def approve(*calls):
    return {"approvals": {one.tool_use_id: True for one in calls}}


@pytest.mark.parametrize("job", [PLAIN, JOB])
async def test_the_parent_hears_what_a_failed_sub_agent_had_done(job):
    billing = Agent(ScriptedModel([call("refund", amount=5), DOWN]), name="billing", tools=[refunder([])])
    agent, _ = stored([call("billing", input="Go."), "Done."], [billing.as_tool()])
    result = await agent.run(**approve(*(await agent.run("Go.", **job)).pending), **job)
    assert results(result.history)[0].endswith('are not undone. The latest:\n- refund {"amount":5}: refunded 5')


@pytest.mark.parametrize("job", [PLAIN, JOB])
@pytest.mark.parametrize("message", [None, "Well?"])
@pytest.mark.parametrize("is_deep", [False, True])
async def test_the_parent_hears_what_a_cancelled_sub_agent_had_done(job, message, is_deep):
    work = Work()
    model = ScriptedModel([call("refund", amount=5), call("work")])
    billing = Agent(model, name="billing", tools=[refunder([]), work.tool])
    if is_deep:
        billing = Agent(ScriptedModel([call("billing", input="Go.")]), name="billing", tools=[billing.as_tool()])
    agent, _ = stored([call("billing", input="Go."), "Done."], [billing.as_tool()])
    running = asyncio.create_task(agent.run("Go.", deps="boss", **job))
    await work.begun.wait()
    running.cancel()
    await asyncio.wait([running])
    result = await (agent.run(message, **PLAIN) if message else agent.run(**PLAIN))
    (told,) = results(agent.models[0].requests[-1].messages)
    # Only a durable run leaves the agent in between with its call open.
    refund = "- refund: finished" if is_deep and job == JOB else '- refund {"amount":5}: refunded 5'
    assert f"{refund}\n- work" in told and results(result.history) == [told]


@pytest.mark.parametrize("redacts", [False, True])
async def test_a_new_message_tells_what_a_paused_sub_agent_had_done_and_gets_past_no_hook(redacts):
    model = ScriptedModel([[call("refund", amount=5), call("refund", amount=6)]])
    billing = Agent(model, name="billing", tools=[refunder([])])
    middleware = [hook("after_tool", lambda ctx, call, result: result.items.clear())] if redacts else []
    agent, _ = stored([call("billing", input="Go."), "Done."], [billing.as_tool()], middleware)
    await agent.run(**approve((await agent.run("Go.", **PLAIN)).pending[0]), **PLAIN)
    result = await agent.run("Never mind.", **PLAIN)
    (told,) = results(agent.models[0].requests[-1].messages)
    quoted = ['- refund {"amount":5}: refunded 5', '- refund {"amount":6}: did not run']
    assert told.splitlines()[1:] == (["- refund: finished", "- refund: did not run"] if redacts else quoted)
    assert results(result.history) == [told]


@pytest.mark.parametrize("job", [PLAIN, JOB])
async def test_calls_keep_waiting_in_a_sub_agent_that_fails(job):
    paid, instructions = [], ["Go.", None, "Go."]
    model = ScriptedModel([[call("refund", amount=5), call("refund", amount=6)], "Paid."])
    billing = Agent(model, name="billing", tools=[refunder(paid)], instructions=lambda ctx: instructions.pop().strip())
    agent, conversations = stored([call("billing", input="Go."), "Done."], [billing.as_tool()])
    pending = (await agent.run("Go.", **job)).pending
    with pytest.raises(AgentError, match="keep waiting"):
        await agent.run(**approve(pending[0]), **job)
    assert await conversations.pending() == {"c": pending}
    assert (await agent.run(**approve(*pending), **job)).output == "Done." and paid == [5, 6]


async def test_deciding_in_one_sub_agent_leaves_another_alone():
    entered = []
    model = ScriptedModel(lambda request: call("refund", amount=5) if len(request.messages) == 1 else "Paid.")
    billing = Agent(model, name="billing", tools=[refunder([])])
    watch = hook("before_tool", lambda ctx, call: entered.append(call.tool_use_id))
    agent, _ = stored([[call("billing", input="Go.")] * 2], [billing.as_tool()], [watch])
    first, second = (await agent.run("Go.", **JOB)).pending
    entered.clear()
    assert (await agent.run(**approve(first), **JOB)).pending == [second] and entered == ["call"]


@pytest.mark.parametrize("position", [0, 1])
async def test_each_store_gets_every_change_once_although_a_commit_fails(position):
    mirror, failures = [], [None, OSError(), None]

    def keep(ctx, commit):
        if failures and (failure := failures.pop()):
            raise failure
        for _, change in commit.changes:
            assert change.at <= len(mirror)
            mirror[change.at : change.at + len(change.removed)] = change.added

    conversations = Conversation(MemoryStore())
    middleware = [conversations]
    middleware.insert(position, hook("on_commit", keep))
    with pytest.raises(MiddlewareError) as raised:
        await Agent(ScriptedModel([call("nope")]), middleware=middleware).run("Go.", **PLAIN)
    assert await conversations.load("c") == mirror == raised.value.history and len(mirror) == 3


async def test_half_a_character_in_a_name_an_id_or_an_approver_is_stored():
    calls = [ToolUse("id\ud800", "no\ud800", "{}"), call("refund", amount=5)]
    agent, conversations = stored([calls, "Done."], [refunder([])])
    await agent.run("Go.", **PLAIN)
    result = await agent.run(approvals={"call": Approve(by="\ud800")}, **PLAIN)
    assert await conversations.load("c") == result.history


async def test_no_tool_absorbs_a_failed_write_in_a_sub_agent(spans):
    store = Mortal()
    store.dies_at = 5
    helper = Agent(ScriptedModel(["Helped."]), name="helper")
    heard = []
    agent, _ = stored(
        [call("helper", input="Go.")], [helper.as_tool()], [hook("after_tool", lambda *_: heard.append(1))], store
    )
    with pytest.raises(MiddlewareError, match="dead") as raised:
        await agent.run("Go.", **PLAIN)
    assert not heard and "failed with" not in str(raised.value.history)


@pytest.mark.parametrize("job", [PLAIN, JOB])
async def test_a_failed_attempt_does_not_take_back_a_message_that_it_did_not_bring(job):
    agent, _ = stored([Reply(delay=600), DOWN, lambda request: request.messages[-1].content])
    async with agent.stream("Pay invoice 7.", **job):
        await eventually(lambda: agent.models[0].requests)
    with pytest.raises(ModelError):
        await agent.run(**job)
    assert (await agent.run(**job)).output == "Pay invoice 7."


async def stopped_after_approval(decision=True, middleware=(), **options):
    paid, hangs = [], [True]
    agent, _ = stored([call("refund", amount=900), "Done."], [refunder(paid, hangs, **options)], middleware)
    await agent.run("Go.", **JOB)
    async with agent.stream(approvals={"call": decision}, **JOB):
        await eventually(lambda: paid)
    hangs.clear()
    return agent, paid


async def test_a_hook_that_rebuilds_calls_cannot_make_one_wait_again():
    def rebuild(ctx):
        ctx.history = [
            ToolUse(item.tool_use_id, item.name, item.content) if item.type == "tool_use" else item
            for item in ctx.history
        ]

    agent, paid = await stopped_after_approval(middleware=[hook("before_agent", rebuild)])
    with pytest.raises(ApprovalError):
        await agent.run(approvals={"call": True}, **PLAIN)
    assert paid == [900]


async def test_an_idempotent_tool_runs_again_with_the_approvers_arguments():
    agent, paid = await stopped_after_approval(Approve({"amount": 50}), idempotent=True)
    assert (await agent.run(**JOB)).output == "Done." and paid == [50, 50]


async def test_an_approved_call_that_never_began_waits_again():
    paid, stopping = [], []

    async def slow_store(ctx, commit):
        if any(
            item.call_status == "running"
            for _, change in commit.changes
            for item in change.added[:1]
            if item.type == "tool_use"
        ):
            stopping.pop().cancel()
            await asyncio.sleep(0.01)

    agent, conversations = stored([call("refund", amount=5)], [refunder(paid)], [hook("on_commit", slow_store)])
    paused = await agent.run("Go.", **PLAIN)
    stopping.append(run := asyncio.create_task(agent.run(approvals={"call": True}, **PLAIN)))
    await asyncio.wait([run])
    assert run.cancelled() and not paid and await conversations.pending() == {"c": paused.pending}


async def test_an_approval_that_version_1_had_used_is_not_pending():
    lines = [
        '{"version":1,"items":[{"type":"input_text","content":"Go."}]}',
        '{"version":1,"items":[{"type":"tool_use","tool_use_id":"a","name":"refund","content":"{\\"amount\\":5}"}]}',
        '{"version":1,"used_approvals":["a"]}\n',
    ]
    agent, conversations = stored([], [refunder([])])
    await conversations.store.write("conversations/c.jsonl", "\n".join(lines))
    with pytest.raises(ApprovalError):
        await agent.run(approvals={"a": True}, **PLAIN)


async def test_a_decision_reaches_its_durable_run_after_a_refused_one_and_another_runs_failure():
    steps = [
        Reply(calls=[call("refund", amount=5)], usage=Usage(10, 0)),
        DOWN,
        DOWN,
        Reply("Done.", usage=Usage(10, 0)),
    ]
    agent, _ = stored(steps, [refunder([])])
    await agent.run("Go.", **JOB)
    with pytest.raises(ApprovalError):
        await agent.run(approvals={"call": Approve({"amount": "x"})}, **PLAIN)
    with pytest.raises(ModelError):
        await agent.run("Well?", run_id="other", **PLAIN)
    with pytest.raises(ModelError):
        await agent.run(approvals={"call": True}, **PLAIN)
    await agent.run(**PLAIN)
    assert (await agent.run("Go.", **JOB)).usage.input_tokens == 20


async def test_a_durable_run_that_was_overtaken_is_not_taken_up_again():
    agent, _ = stored([call("refund", amount=5), call("refund", amount=6), "Done."], [refunder([])])
    await agent.run("Go.", **JOB)
    paused = await agent.run("Make it 6.", **PLAIN)
    assert (await agent.run(**approve(*paused.pending), **PLAIN)).turns == 1


@pytest.mark.parametrize("status", ["proposed", "running", None])
@pytest.mark.parametrize("dies_at", [None, 1, 2, 3])
async def test_a_supplied_call_never_runs_on_any_attempt(status, dies_at):
    ran, store = [], Mortal()
    store.dies_at, store.lands = dies_at, True
    note = tool(name="note", idempotent=True)(lambda: ran.append(True))
    agent, _ = stored([DOWN, "Done."] if dies_at is None else lambda request: "Done.", [note], store=store)

    def supplied():
        return [InputText("Hi"), ToolUse("x", "note", "{}", call_status=status), InputText("Go.")]

    with pytest.raises(AgentError):
        await agent.run(supplied(), **JOB)
    store.dead = False
    assert len((await agent.run(supplied(), **JOB)).history) == 5 and not ran


@pytest.mark.parametrize("again", [PLAIN, JOB])
async def test_a_durable_errors_history_can_be_run_again(again):
    helper = Agent(ScriptedModel(["Helped."]), name="helper")
    agent, _ = stored([call("helper", input="Go."), "Done."], [helper.as_tool()])
    with pytest.raises(BudgetError) as raised:
        await agent.run("Go.", budget=Budget(model_calls=1), **JOB)
    result = await agent.run(raised.value.history, **again)
    assert len(result.history) == 4 and (results(result.history) == ["Helped."]) == (again is JOB)


async def test_a_budget_that_cannot_be_kept_stops_every_attempt():
    ran = []
    agent, _ = stored([call("note")], [tool(name="note")(lambda: ran.append(True))])
    for _ in range(3):
        with pytest.raises(BudgetError, match="no usage"):
            await agent.run("Go.", budget=Budget(tokens=1000), **JOB)
    assert not ran


async def test_a_history_rebuilt_from_a_stream_knows_which_calls_wait():
    agent = Agent(ScriptedModel([[call("refund", amount=5), call("refund", amount=6)]]), tools=[refunder([])])
    history = [InputText("Go.")]
    for event in await collect(agent.stream(history)):
        add_stream_item(history, event)
    paused = await agent.run(history, approvals={"call": True}, deps="boss")
    assert results(paused.history) == ["refunded 5"] and len(paused.pending) == 1


async def test_a_summary_never_comes_between_a_waiting_call_and_its_result():
    compactor = Compactor(1, keep_recent=1, model=ScriptedModel(lambda request: "So far."))
    steps = [call("refund", amount=5), DOWN, lambda request: results(request.messages)[0]]
    agent, _ = stored(steps, [refunder([])])
    await agent.run(
        [InputText("Hi"), *(await Agent(ScriptedModel(["Hello."])).run("Hi")).new_items, InputText("Go.")], **PLAIN
    )
    with pytest.raises(ModelError):
        await agent.with_middleware(compactor, after=agent.middleware[0]).run("Well?", **PLAIN)
    assert (await agent.run(approvals={"call": True}, **PLAIN)).output == "refunded 5"


async def test_a_consumer_can_use_the_model_whose_only_slot_its_stream_holds():
    model = ScriptedModel(lambda request: "word " * 500)
    model.max_concurrency = 1
    agent = Agent(model)
    async for _ in agent.stream("Go."):
        assert (await agent.run("Aside.")).finish_reason == "stop"
        break


@pytest.mark.parametrize(
    ("name", "function"),
    [("before_tool", lambda ctx, call: False), ("before_model", lambda ctx, messages, tools: messages[1:])],
)
async def test_a_hook_whose_return_value_would_be_ignored_ends_the_run(name, function):
    ran = []
    agent = Agent(
        ScriptedModel([call("note")]),
        tools=[tool(name="note")(lambda: ran.append(1))],
        middleware=[hook(name, function)],
    )
    with pytest.raises(MiddlewareError, match="nothing reads"):
        await agent.run("Go.")
    assert not ran


async def test_hooks_can_treat_the_history_as_a_list():
    def use(ctx, *_):
        history = ctx.history
        assert copy.deepcopy(history) == history + [] == [] + history == history.copy()  # noqa: RUF005
        history[-1] = history[-1].replace(content="Edited.")
        history.append(history.pop())

    result = await Agent(ScriptedModel(["Done."]), middleware=[hook("before_model", use, True)]).run("Go.")
    assert result.history[0].content == "Edited."
