"""Handoffs, alone and with everything else."""

import asyncio

import pytest

from spanwise import (
    Agent,
    AgentConfig,
    Budget,
    BudgetError,
    Compactor,
    Conversation,
    InputText,
    MaxTurnsError,
    MemoryStore,
    MiddlewareError,
    ModelError,
    ModelFailure,
    ToolError,
    Usage,
    add_stream_item,
    dump_history,
    load_history,
    tool,
)
from spanwise.testing import Reply, ScriptedModel, call
from tests.agent.test_durable import JOB, UNKNOWN, Mortal
from tests.support.checks import assert_sendable, collect, results
from tests.support.middleware import hook


def member(name, asked, **options):
    """Makes the calls that the latest message lists for it, as in "billing:note,refund". Then it answers."""

    def answer(request):
        assert_sendable(request.messages)
        assert request.instructions == f"You are {name}."
        asked.append(name)
        start = max(at for at, item in enumerate(request.messages) if item.type == "input_text")
        words = dict(word.split(":") for word in request.messages[start].content.split() if ":" in word)
        has_called = any(item.content == f"{name} thinks" for item in request.messages[start:])
        if name in words and not has_called:
            return Reply("", list(map(call, words[name].split(","))), f"{name} thinks", Usage(10, 1))
        return Reply(f"{name} answers", usage=Usage(10, 1))

    return Agent(
        [*options.pop("before", []), ScriptedModel(answer)], name=name, instructions=f"You are {name}.", **options
    )


def desk(asked, paid=None, *, billing_options=None, **options):
    @tool(needs_approval=True)
    async def refund():
        paid.append(True)
        return "refunded"

    tools = [refund, tool(name="note")(lambda: "noted")]
    billing = member("billing", asked, tools=tools, handoffs=lambda: [triage], **billing_options or {})
    triage = member("triage", asked, tools=tools[:1], handoffs=[billing, member("tech", asked)], **options)
    return triage


TO_BILLING = "triage:transfer_to_billing"


@pytest.mark.parametrize("stored", [True, False])
async def test_the_specialist_answers_in_this_run_and_later_ones_until_it_hands_back(stored):
    asked, history = [], []
    triage = desk(asked, middleware=[Conversation(MemoryStore())] * stored)

    async def say(message):
        result = await triage.run([*([] if stored else history), InputText(message)], conversation_id="c")
        history[:] = load_history(dump_history(result.history))
        assert result.output == f"{result.agent} answers"
        return result.agent

    messages = ["Hi", TO_BILLING, "Thanks", "billing:transfer_to_triage", "Hi"]
    assert [await say(message) for message in messages] == ["triage", "billing", "billing", "triage", "triage"]
    assert asked == ["triage", "triage", "billing", "billing", "billing", "triage", "triage"]


async def test_the_stream_and_the_trace_say_who_handed_off_to_whom(spans):
    stream, rebuilt = desk([]).stream(f"{TO_BILLING} billing:note"), []
    events = await collect(stream)
    for event in events:
        add_stream_item(rebuilt, event)
    (handoff,) = [event for event in events if event.type == "handoff"]
    assert (handoff.from_agent, handoff.to_agent, events[0].agent, events[-1].agent) == ("triage", "billing") * 2
    assert rebuilt == stream.result.new_items
    transfer, note = spans.named("execute_tool")
    assert transfer.attributes["gen_ai.transfer.target.name"] == note.attributes["gen_ai.agent.name"] == "billing"
    assert [span.attributes["gen_ai.agent.name"] for span in spans.named("chat")] == ["triage", "billing", "billing"]
    assert spans.named("invoke_agent triage")[0].attributes["spanwise.answered_by"] == "billing"


async def test_the_first_of_two_handoffs_in_a_turn_stands():
    result = await desk([]).run("triage:transfer_to_tech,transfer_to_billing")
    assert result.agent == "tech" and "to tech already" in results(result.history)[1]


async def test_handoffs_that_circle_end_at_the_first_agents_turn_limit_or_budget():
    def bouncer(name, other, **options):
        return Agent(ScriptedModel(lambda request: call(f"transfer_to_{other}")), name=name, **options)

    pong = bouncer("pong", "ping", handoffs=lambda: [ping])
    ping = bouncer("ping", "pong", handoffs=[pong], config=AgentConfig(max_turns=5))
    with pytest.raises(MaxTurnsError, match="in 5 turns"):
        await ping.run("Go.")
    with pytest.raises(BudgetError):
        await ping.run("Go.", budget=Budget(model_calls=3))


async def test_a_specialist_that_no_longer_exists_leaves_the_conversation_to_the_first_agent(spans):
    conversations = Conversation(MemoryStore())
    await desk([], middleware=[conversations]).run(TO_BILLING, conversation_id="c")
    result = await member("triage", [], middleware=[conversations]).run("Hi", conversation_id="c")
    assert result.agent == "triage"
    assert spans.named("invoke_agent")[-1].attributes["spanwise.handoff.missing"] == "billing"


@pytest.mark.parametrize("message", [f"{TO_BILLING} billing:refund", f"{TO_BILLING},refund"])
async def test_an_approval_before_or_after_a_handoff(message):
    paid = []
    triage = desk([], paid, middleware=[Conversation(MemoryStore())])
    (waiting,) = (await triage.run(message, conversation_id="c")).pending
    result = await triage.run(conversation_id="c", approvals={waiting.tool_use_id: True})
    assert (result.output, paid) == ("billing answers", [True])


async def test_a_handoff_beside_a_waiting_call_holds_when_a_new_message_comes():
    triage = desk([], [], middleware=[Conversation(MemoryStore())])
    await triage.run(f"{TO_BILLING},refund", conversation_id="c")
    assert (await triage.run("Never mind.", conversation_id="c")).agent == "billing"


@pytest.mark.parametrize("lands", [False, True])
async def test_a_run_with_a_handoff_survives_a_crash_at_every_write(lands):
    message = f"{TO_BILLING} billing:note"
    await desk([], middleware=[Conversation(whole := Mortal())]).run(message, **JOB)
    for dies_at in range(1, whole.changes + 1):
        store = Mortal()
        store.dies_at, store.lands = dies_at, lands
        triage = desk([], middleware=[Conversation(store)])
        with pytest.raises(MiddlewareError):
            await triage.run(message, **JOB)
        store.dead = False
        result = await triage.run(message, **JOB)
        assert (result.agent, result.output, result.usage) == ("billing", "billing answers", Usage(30, 3))
        assert results(result.history) in (["Transferred to billing.", outcome] for outcome in ("noted", UNKNOWN))


async def test_both_agents_guards_hold_and_there_is_one_record():
    seen = []

    class Watch:
        def __init__(self, name):
            self.name = name

        def before_agent(self, ctx):
            seen.append(f"{self.name} starts")

        def before_tool(self, ctx, call):
            seen.append(f"{self.name} sees {call.name} of {ctx.agent_name}")
            if self.name == "billing":
                raise ToolError("Not today.")

        def after_agent(self, ctx, result):
            seen.append(f"{self.name} ends")

    store = MemoryStore()
    own = {"middleware": [Conversation(store, wait=0), Watch("billing")]}
    triage = desk([], billing_options=own, middleware=[Conversation(store), Watch("triage")])
    result = await triage.run(f"{TO_BILLING} billing:note,transfer_to_triage", conversation_id="c")
    assert results(result.history)[1:] == ["Not today."] * 2
    assert seen[:3] == ["triage starts", "triage sees transfer_to_billing of triage", "billing starts"]
    assert seen[3:5] == ["triage sees note of billing", "billing sees note of billing"]
    assert seen[-2:] == ["triage ends", "billing ends"]


async def test_a_guard_can_refuse_a_handoff():
    def refuse(ctx, call):
        raise ToolError("Billing is closed.")

    assert (await desk([], middleware=[hook("before_tool", refuse)]).run(TO_BILLING)).agent == "triage"


async def test_the_specialist_falls_back_and_stays_on_after_a_summary():
    down = ScriptedModel(lambda request: ModelFailure("auth"))
    compactor = Compactor(5, keep_recent=1, model=ScriptedModel(lambda request: "So far."))
    triage = desk([], billing_options={"before": [down]}, middleware=[Conversation(MemoryStore())])
    await triage.run(TO_BILLING, conversation_id="c")
    result = await triage.with_middleware(compactor, after=triage.middleware[0]).run("Hi", conversation_id="c")
    assert result.output == "billing answers" and result.history[-3].type == "context_summary"


async def test_the_first_agents_output_type_and_validator_apply_to_the_specialist():
    def even(ctx, number):
        if number % 2:
            raise ToolError("It is odd.")

    counter = Agent(ScriptedModel(["3", "4"]), name="counter")
    first = Agent(ScriptedModel([call("transfer_to_counter")]), output=int, validate=even, handoffs=[counter])
    assert (await first.run("Count.")).output == 4


async def test_a_sub_agent_can_hand_off_and_pause_and_parallel_runs_keep_apart():
    paid, message = [], f"{TO_BILLING} billing:refund"
    script = [
        [call("triage", input=message), call("triage", input="Hi")],
        lambda request: str(results(request.messages)),
    ]
    boss = Agent(ScriptedModel(script), tools=[desk([], paid).as_tool()])
    paused = await boss.run("Go.")
    result = await boss.run(paused.history, approvals={paused.pending[0].tool_use_id: True})
    assert (result.output, result.agent, paid) == ("['billing answers', 'triage answers']", "agent", [True])
    triage = desk([])
    answers = await asyncio.gather(*(triage.run(text) for text in (TO_BILLING, "Hi") * 5))
    assert [answer.agent for answer in answers] == ["billing", "triage"] * 5


async def test_wrong_handoffs_are_errors():
    with pytest.raises(TypeError, match="handoffs must be a list of agents"):
        Agent(ScriptedModel(), handoffs=["billing"])
    with pytest.raises(ValueError, match="both named 'agent'"):
        await Agent(ScriptedModel(), handoffs=[Agent(ScriptedModel())]).run("Go.")


def members_only(ctx):
    if not ctx.deps:
        raise ToolError("Members only.")


@pytest.mark.parametrize("critical", [False, True])
async def test_a_specialist_that_refuses_to_take_over_leaves_the_conversation_where_it_was(critical):
    asked = []
    own = {"middleware": [hook("before_agent", members_only, critical)]}
    triage = desk(asked, billing_options=own, middleware=[Conversation(MemoryStore())])
    stream = triage.stream(TO_BILLING, conversation_id="c", deps=False)
    assert "handoff" not in [event.type for event in await collect(stream)]
    assert results(stream.result.history) == ["billing did not take over: Members only."]
    assert (await triage.run("Hi", conversation_id="c", deps=True)).agent == "triage"
    assert "billing" not in asked

    assert (await triage.run(TO_BILLING, conversation_id="c", deps=True)).agent == "billing"
    assert (await triage.run("Hi", conversation_id="c", deps=False)).agent == "triage"


async def test_a_refused_handoff_is_refused_each_time():
    billing = Agent(ScriptedModel([]), name="billing", middleware=[hook("before_agent", members_only)])
    triage = Agent(ScriptedModel([call("transfer_to_billing")] * 2 + ["Sorry."]), handoffs=[billing])
    assert results((await triage.run("Hi")).history) == ["billing did not take over: Members only."] * 2


async def test_a_specialists_guard_holds_when_it_has_on_commit_too():
    class AuditAndGuard:
        def on_commit(self, ctx, commit):
            pass

        def before_tool(self, ctx, call):
            raise ToolError("Not today.")

    result = await desk([], billing_options={"middleware": [AuditAndGuard()]}).run(f"{TO_BILLING} billing:note")
    assert results(result.history)[-1] == "Not today."


def drop_transfers(ctx):
    transfers = {item.tool_use_id for item in ctx.history if item.type == "tool_use" and item.handed_to}
    ctx.history = [item for item in ctx.history if getattr(item, "tool_use_id", None) not in transfers]


@pytest.mark.parametrize("stored", [True, False])
async def test_the_specialist_stays_on_when_a_hook_removes_the_transfer(stored):
    paid = []
    own = {"middleware": [hook("before_agent", drop_transfers)]}
    triage = desk([], paid, billing_options=own, middleware=[Conversation(MemoryStore())] * stored)

    def kept(result):
        return [] if stored else load_history(dump_history(result.history))

    paused = await triage.run(f"{TO_BILLING} billing:refund", conversation_id="c")
    result = await triage.run(kept(paused), conversation_id="c", approvals={paused.pending[0].tool_use_id: True})
    assert (result.agent, results(result.history), paid) == ("billing", ["refunded"], [True])
    assert (await triage.run([*kept(result), InputText("Thanks")], conversation_id="c")).agent == "billing"


async def test_a_durable_run_goes_on_with_a_specialist_that_has_not_spoken_and_whose_transfer_is_removed():
    model = ScriptedModel([ModelFailure("auth"), "Refunded."])
    billing = Agent(model, name="billing", middleware=[hook("before_agent", drop_transfers)])
    triage = Agent(
        ScriptedModel([call("transfer_to_billing")]), handoffs=[billing], middleware=[Conversation(MemoryStore())]
    )
    with pytest.raises(ModelError):
        await triage.run("Refund me.", **JOB)
    assert (await triage.run("Refund me.", **JOB)).output == "Refunded."
