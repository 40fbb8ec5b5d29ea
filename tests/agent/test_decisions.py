"""Approve, Deny and Supply, and calls that must keep waiting."""

import json

import pytest

from spanwise import (
    Agent,
    ApprovalError,
    Approve,
    Conversation,
    Deny,
    File,
    InputText,
    MemoryStore,
    MiddlewareError,
    ModelError,
    ModelFailure,
    ModelOutput,
    RunContext,
    Supply,
    ToolError,
    add_stream_item,
    dump_history,
    external_tool,
    load_history,
    tool,
)
from spanwise.testing import ScriptedModel, call
from tests.support.checks import assert_sendable, collect, results
from tests.support.middleware import hook


class Desk:
    """An agent that refunds, whose model makes `calls` and then repeats the results. It is stored, or it is not."""

    def __init__(self, stored, *calls, middleware=(), tools=(), **options):
        self.paid, self.failures, self.history = [], [], []
        self.conversations = Conversation(MemoryStore()) if stored else None

        @tool(needs_approval=lambda ctx, amount: amount > (ctx.deps or 100))
        async def refund(amount: int):
            self.paid.append(amount)
            return f"refunded {amount}"

        def answer(request):
            assert_sendable(request.messages)
            if self.failures:
                return self.failures.pop()
            return list(calls) if len(request.messages) == 1 else " | ".join(results(request.messages))

        middleware = [self.conversations, *middleware] if stored else middleware
        self.agent = Agent(ScriptedModel(answer), tools=[refund, *tools], middleware=middleware, **options)

    async def run(self, message=None, **options):
        new = [InputText(message)] if message else []
        if self.conversations:
            return await self.agent.run(new, conversation_id="c", **options)
        result = await self.agent.run([*self.history, *new], **options)
        self.history = load_history(dump_history(result.history))
        return result


@pytest.fixture(params=[True, False], ids=["conversation", "history"])
def stored(request):
    return request.param


async def test_edited_arguments_are_validated_guarded_and_told_to_the_model(stored, spans, capture):
    guarded = []
    guard = hook("before_tool", lambda ctx, call: guarded.append(call.content))
    desk = Desk(stored, call("refund", amount=900), middleware=[guard])
    await desk.run("Refund.")
    with pytest.raises(ApprovalError, match="amount: Input should be a valid integer"):
        await desk.run(approvals={"call": Approve({"amount": "a lot"})})
    result = await desk.run(approvals={"call": Approve({"amount": 300}, by="ada")})
    assert (desk.paid, guarded) == ([300], ['{"amount":300}'])
    assert result.output == 'An approver changed this call\'s arguments to: {"amount":300} | refunded 300'
    assert (result.history[1].content, result.history[1].decided_by) == ('{"amount":900}', "ada")
    attributes = spans.named("execute_tool")[-1].attributes
    recorded = [attributes[f"spanwise.approval.{name}"] for name in ("decision", "by", "edited", "arguments")]
    assert recorded == ["approve", "ada", True, '{"amount":300}']


async def test_a_denial_gives_the_model_its_reason_and_no_span_its_content(stored, spans):
    desk = Desk(stored, call("refund", amount=900))
    await desk.run("Refund.")
    result = await desk.run(approvals={"call": Deny("Over the s3cr3t limit.", by="ada")})
    assert result.output.endswith("It did not run. The reason: Over the s3cr3t limit.") and not desk.paid
    assert spans.named("execute_tool")[0].attributes["spanwise.approval.decision"] == "deny"
    assert "s3cr3t" not in spans.text()


@pytest.mark.parametrize(
    ("supplied", "seen"),
    [({"city": "Porto"}, '{"city":"Porto"}'), (ToolError("No signal."), "No signal."), (None, "null")],
)
async def test_an_external_tool_waits_for_its_result(stored, supplied, seen):
    locate = external_tool("locate", "Where the user is.", {"properties": {"precise": {"type": "boolean"}}})
    desk = Desk(stored, call("locate", precise=True), call("refund", amount=900), tools=[locate])
    paused = await desk.run("Go.")
    assert [(one.name, one.waits_for) for one in paused.pending] == [("locate", "result"), ("refund", "approval")]
    with pytest.raises(ApprovalError, match="waits for its result"):
        await desk.run(approvals={"call": True})
    result = await desk.run(approvals={"call": Supply(supplied), "call_2": Supply("Done by hand.")})
    assert result.output == f"{seen} | Done by hand." and not desk.paid
    assert result.history[3].is_error == isinstance(supplied, ToolError)


async def test_an_external_call_is_validated_and_guarded_before_the_caller_sees_it():
    def guard(ctx, call):
        if "rm" in call.content:
            raise ToolError("Not that.")

    shell = external_tool("shell", "Run words.", list[str])
    calls = [call("shell", value=5), call("shell", value=["rm"]), call("shell", value=["ls"])]
    desk = Desk(False, *calls, tools=[shell], middleware=[hook("before_tool", guard)])
    paused = await desk.run("Go.")
    invalid, refused = results(paused.history)
    assert (invalid[:17], refused, len(paused.pending)) == ("Invalid arguments", "Not that.", 1)
    picture = File.from_bytes(b"png", "image/png")
    result = await desk.run(approvals={"call_3": Supply(["Here.", picture])})
    assert result.history[-2].content == picture.content


async def test_a_call_keeps_waiting_whatever_the_rule_now_says(stored):
    desk = Desk(stored, call("refund", amount=500), call("refund", amount=900))
    await desk.run("Refund.")
    paused = await desk.run(approvals={"call": True}, deps=10_000)
    assert ([one.tool_use_id for one in paused.pending], desk.paid) == (["call_2"], [500])
    assert (await desk.run(approvals={"call_2": True})).output == "refunded 500 | refunded 900"


async def test_a_call_keeps_waiting_when_a_new_message_fails(stored):
    desk = Desk(stored, call("refund", amount=900))
    await desk.run("Refund.")
    desk.failures.append(ModelFailure("auth"))
    with pytest.raises(ModelError) as raised:
        await desk.run("Any news?")
    assert [item.type for item in raised.value.history] == ["input_text", "tool_use", "input_text"]
    result = await desk.run(approvals={"call": True})
    assert result.output == "refunded 900" and len(result.history) == 4


@pytest.mark.parametrize(
    ("error", "raised"), [(ToolError("Ask a lead."), ApprovalError), (KeyError(), MiddlewareError)]
)
async def test_a_call_keeps_waiting_when_a_guard_refuses_its_decision(stored, error, raised):
    def only_leads(ctx, call):
        if ctx.approvals["call"] is True:
            raise error

    desk = Desk(stored, call("refund", amount=900), middleware=[hook("before_tool", only_leads, critical=True)])
    await desk.run("Refund.")
    with pytest.raises(raised) as caught:
        await desk.run(approvals={"call": True})
    assert caught.value.__cause__ is error and caught.value.history[-1].waits_for == "approval" and not desk.paid
    assert (await desk.run(approvals={"call": Approve(by="lead")})).output == "refunded 900"


async def test_an_error_says_what_ran_and_the_run_can_go_on():
    desk = Desk(True, call("refund", amount=900))
    await desk.run("Refund.")
    desk.failures.append(ModelFailure("auth"))
    with pytest.raises(ModelError) as raised:
        await desk.run(approvals={"call": True})
    assert results(raised.value.new_items) == ["refunded 900"]
    assert ((await desk.run()).output, desk.paid) == ("refunded 900", [900])


@pytest.mark.parametrize(("output", "value"), [(None, "42"), (None, {"rows": [1]}), (tuple[int, int], (1, 2))])
async def test_an_output_from_a_turn_that_pauses_is_the_output_once_it_is_settled(stored, output, value):
    finish = tool(name="finish")(lambda: ModelOutput(value))
    desk = Desk(stored, call("finish"), call("refund", amount=900), tools=[finish], output=output)
    assert (await desk.run("Go.")).finish_reason == "approval"
    result = await desk.run(approvals={"call_2": True})
    assert (result.output, result.finish_reason, result.turns, desk.paid) == (value, "tool_output", 0, [900])


async def test_a_structured_answer_from_a_turn_that_pauses_stands(stored):
    desk = Desk(stored, call("final_output", value=7), call("refund", amount=900), output=int)
    await desk.run("Go.")
    result = await desk.run(approvals={"call_2": False})
    assert (result.output, result.finish_reason) == (7, "stop")


async def test_a_stored_trace_id_that_is_not_hex_does_not_stop_the_run(spans):
    desk = Desk(False, call("refund", amount=900))
    await desk.run("Refund.")
    desk.history[1] = desk.history[1].replace(paused_trace_id="not hex")
    assert (await desk.run(approvals={"call": True})).output == "refunded 900"


async def test_rows_stored_by_on_item_or_with_only_the_first_releases_columns_resume():
    heard = []
    desk = Desk(False, call("refund", amount=900), middleware=[hook("on_item", lambda ctx, item: heard.append(item))])
    await desk.run("Refund.")
    columns = ("type", "content", "tool_use_id", "name")
    narrow = [{name: row.get(name) for name in columns} for row in json.loads(dump_history(desk.history))]
    for rows in (list(heard), narrow):
        assert (await desk.agent.run(rows, approvals={"call": True})).output == "refunded 900"


@pytest.mark.parametrize("message", [[], [InputText("Never mind.")]])
async def test_a_resumed_stream_rebuilds_the_history(message):
    desk = Desk(False, *(call("refund", amount=amount) for amount in (500, 5, 600, 6)))
    stream = desk.agent.stream("Refund.")
    requested = [event.tool_use_id for event in await collect(stream) if event.type == "approval_requested"]
    assert requested == ["call", "call_3"]
    rebuilt = [*stream.result.history, *message]
    stream = desk.agent.stream(rebuilt, approvals={"call_3": True} | ({} if message else {"call": False}))
    for event in await collect(stream):
        add_stream_item(rebuilt, event)
    assert rebuilt == stream.result.history


async def test_pending_lists_every_conversation_without_reading_the_others():
    read = []

    class Watched(MemoryStore):
        async def read(self, key):
            read.append(key)
            return await super().read(key)

    @tool(needs_approval=True)
    async def pay(ctx: RunContext[None]):
        return "paid"

    def answer(request):
        return {"pay": call("pay"), "delegate": call("clerk", input="pay")}.get(request.messages[-1].content, "Fine.")

    conversations = Conversation(store := Watched())
    clerk = Agent(ScriptedModel(answer), name="clerk", tools=[pay])
    agent = Agent(ScriptedModel(answer), tools=[pay, clerk.as_tool()], middleware=[conversations])
    assert await conversations.pending() == {}
    for name, message in {"a": "pay", "User B": "delegate", "c": "hi", "d": "pay", "e": "pay", "f": "pay"}.items():
        await agent.run(message, conversation_id=name)
    await agent.run(conversation_id="d", approvals={"call": True})
    await agent.run("Never mind.", conversation_id="e")
    await conversations.delete("f")
    read.clear()
    pending = await conversations.pending()
    assert {name: [one.name for one in calls] for name, calls in pending.items()} == {"a": ["pay"], "User B": ["pay"]}
    assert len([key for key in read if key.endswith(".jsonl")]) == 2
    assert await conversations.pending("a") == {"a": pending["a"]} and await conversations.pending("c") == {}
    for name in ("a", "User B", "c", "d", "e"):
        await conversations.delete(name)
    assert await store.list_keys() == ["conversations/waiting/.complete"]


@pytest.mark.parametrize("decide", [lambda: Approve("{}"), lambda: Deny(5), lambda: Approve(by=7), lambda: "yes"])
async def test_a_decision_of_the_wrong_type_is_an_error(decide):
    with pytest.raises(TypeError):
        await Agent(ScriptedModel()).run("Go.", approvals={"call": decide()})
