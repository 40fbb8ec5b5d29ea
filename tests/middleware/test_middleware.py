import asyncio
import json
from pathlib import Path

import pytest

from spanwise import (
    Agent,
    ApprovalError,
    Budget,
    BudgetError,
    Compactor,
    Conversation,
    ConversationBusyError,
    DiskStore,
    InputText,
    MemoryStore,
    Middleware,
    MiddlewareError,
    ModelError,
    ModelFailure,
    OutputReasoning,
    OutputText,
    ToolError,
    ToolResultText,
    ToolUse,
    Transcript,
    Usage,
    add_stream_item,
    tool,
)
from spanwise.core.hooks import HOOK_NAMES
from spanwise.testing import Reply, ScriptedModel, call
from tests.support.checks import assert_sendable, collect, forever, results, run_python
from tests.support.middleware import hook


async def echo(text: str):
    return text


async def test_hooks_run_in_order():
    seen = []
    middleware = [hook(name, lambda ctx, *_, name=name: seen.append(name)) for name in HOOK_NAMES]
    models = [ScriptedModel([ModelFailure("auth")]), ScriptedModel([call("echo", text="hi"), "Done."])]
    await Agent(models, tools=[echo], middleware=middleware).run("Go.")
    assert " ".join(seen) == (
        "before_agent on_commit on_item before_model on_model_error after_model on_commit on_item "
        "before_tool on_commit after_tool on_commit on_item before_model after_model on_commit on_item "
        "on_commit after_agent"
    )


async def test_what_hooks_can_change():
    class Editor(Middleware):
        def before_agent(self, ctx):
            ctx.history.insert(0, InputText(f"I am {ctx.deps}."))

        async def before_model(self, ctx, messages, tools):
            if ctx.turn == 1:
                messages.append(InputText("Only now."))
                tools.clear()

        def after_tool(self, ctx, call, result):
            result.items[:] = [ToolResultText(call.tool_use_id, result.text.upper())]

    model = ScriptedModel([call("echo", text="hi"), "Done."])
    await Agent(model, tools=[echo], middleware=[Editor()]).run("Go.", deps="Ada")
    first, second = model.requests
    assert [item.content for item in first.messages] == ["I am Ada.", "Go.", "Only now."] and not first.tools
    assert [item.content for item in second.messages] == ["I am Ada.", "Go.", '{"text":"hi"}', "HI"] and second.tools


@pytest.mark.parametrize("name", sorted(set(HOOK_NAMES) - {"on_model_error", "on_commit"}))
async def test_an_error_in_a_hook_ends_the_run_only_if_critical(name, spans, caplog):
    def build(critical):
        model = ScriptedModel([call("echo", text="ran"), "Done."])
        return Agent(model, tools=[echo], middleware=[hook(name, lambda *_: 1 / 0, critical)])

    result = await build(False).run("Go.")
    assert results(result.history) == ["This call was refused." if name == "before_tool" else "ran"]
    assert "ZeroDivisionError" in caplog.text and not spans.named(f"middleware Hook.{name}")[0].status.is_ok
    with pytest.raises(MiddlewareError, match=name) as raised:
        await build(True).run("Go.")
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
    assert_sendable(raised.value.history)


async def test_a_guardrail_can_tell_the_model_why():
    def refuse(ctx, call):
        raise ToolError("Not on Sundays.")

    agent = Agent(
        ScriptedModel([call("echo", text="x"), "Sorry."]), tools=[echo], middleware=[hook("before_tool", refuse, True)]
    )
    assert results((await agent.run("Go.")).history) == ["Not on Sundays."]


async def test_after_agent_runs_on_failure_and_on_cancel():
    endings = []
    middleware = [hook("after_agent", lambda ctx, result: endings.append((result.finish_reason, type(ctx.error))))]
    with pytest.raises(ModelError):
        await Agent(ScriptedModel([ModelFailure("client")]), middleware=middleware).run("Go.")
    async with Agent(ScriptedModel([call("forever")]), tools=[forever], middleware=middleware).stream("Go.") as stream:
        await anext(stream)
    assert endings == [("error", ModelError), ("cancelled", asyncio.CancelledError)]


async def test_a_hook_cannot_retry_for_ever_or_escape_the_budget():
    agent = Agent(
        ScriptedModel(lambda request: ModelFailure("client")), middleware=[hook("on_model_error", lambda *_: True)]
    )
    with pytest.raises(ModelError) as raised:
        await agent.run("Go.")
    assert len(raised.value.attempts) == 4

    async def ask_aside(ctx):
        await ctx.generate("Hm?")

    agent = Agent(ScriptedModel(["Aside."]), middleware=[hook("before_agent", ask_aside)])
    with pytest.raises(BudgetError):
        await agent.run("Go.", budget=Budget(model_calls=1))


async def test_the_transcript_is_a_jsonl_log():
    store = MemoryStore()
    model = ScriptedModel([call("echo", text="a\nb"), Reply("Done.", usage=Usage(5, 2))])
    await Agent(model, tools=[echo], middleware=[Transcript(store, "log.jsonl")]).run("Go.")
    lines = [json.loads(line) for line in (await store.read("log.jsonl")).splitlines()]
    assert [line["event"] for line in lines] == [
        "run_start",
        "item",
        "model",
        "item",
        "item",
        "model",
        "item",
        "run_end",
    ]
    assert lines[4]["item"]["content"] == "a\nb" and lines[-1]["usage"]["input_tokens"] == 5
    assert len({line["run"] for line in lines}) == 1


def counting_agent(conversations):
    return Agent(
        ScriptedModel(lambda request: Reply(str(len(request.messages)), delay=0.01)), middleware=[conversations]
    )


async def test_conversations_are_kept_apart_and_sub_agents_do_not_inherit_them(tmp_path):
    conversations = Conversation(DiskStore(tmp_path))
    agent = counting_agent(conversations)
    names = ["a", "A", "../a", "a", None, None]
    assert [(await agent.run("Hi", conversation_id=name)).output for name in names] == ["1", "1", "1", "3", "1", "1"]
    parent = Agent(
        ScriptedModel([call("agent", input="Hi"), "Done."]), tools=[agent.as_tool()], middleware=[conversations]
    )
    result = await parent.run("Go.", conversation_id="a")
    assert (
        results(result.history) == ["1"]
        and await conversations.load("a") == result.history
        and len(result.new_items) == 3
    )


async def test_two_runs_on_one_conversation_take_turns_or_one_is_refused():
    store = MemoryStore()
    agent = counting_agent(Conversation(store))
    done = await asyncio.gather(*(agent.run("Hi", conversation_id="c") for _ in range(4)))
    assert sorted(result.output for result in done) == ["1", "3", "5", "7"]
    hasty = counting_agent(Conversation(store, wait=0))
    first, second = await asyncio.gather(
        *(hasty.run("Hi", conversation_id="c") for _ in range(2)), return_exceptions=True
    )
    assert first.output == "9" and isinstance(second, ConversationBusyError)
    assert (await agent.run("Hi", conversation_id="c")).output == "11"


async def test_a_crash_keeps_finished_work_and_a_torn_line_does_not_block_loading(tmp_path):
    code = """
        import asyncio, os
        from spanwise import *
        from spanwise.testing import *
        async def quick():
            return "kept"
        async def crash():
            while "kept" not in await DiskStore(".").read("conversations/c.jsonl"):
                await asyncio.sleep(0.01)
            os._exit(9)
        model = ScriptedModel([[call("crash"), call("quick")]])
        agent = Agent(model, tools=[crash, quick], middleware=[Conversation(DiskStore("."))])
        agent.run_sync("Go.", conversation_id="c")
    """
    assert run_python(code, tmp_path, check=False).returncode == 9
    with (tmp_path / "conversations/c.jsonl").open("ab") as log:
        log.write('{"version":1,"at":4,"items":[{"content":"é'.encode()[:-1])
    conversations = Conversation(DiskStore(tmp_path))
    result = await counting_agent(conversations).run("Well?", conversation_id="c")
    assert "interrupted" in results(result.history)[0] and results(result.history)[1] == "kept"
    assert await conversations.load("c") == result.history
    assert_sendable(result.history)


async def test_damage_in_the_middle_is_named_and_nothing_is_overwritten():
    store = MemoryStore()
    await store.write("conversations/c.jsonl", damaged := 'nonsense\n{"version":1}\n')
    with pytest.raises(MiddlewareError, match=r"Line 1 of conversations/c\.jsonl"):
        await counting_agent(Conversation(store)).run("Hi", conversation_id="c")
    assert await store.read("conversations/c.jsonl") == damaged


async def test_a_failed_save_fails_the_run_before_a_tool_runs():
    ran = []

    class Filling(MemoryStore):
        async def append(self, key, content):
            if "tool_use" in content:
                raise OSError("No space left")
            await super().append(key, content)

        write = append

    async def act():
        ran.append(True)

    conversations = Conversation(Filling(), wait=0)
    with pytest.raises(MiddlewareError, match="No space left"):
        await Agent(ScriptedModel([call("act")]), tools=[act], middleware=[conversations]).run(
            "Go.", conversation_id="c"
        )
    assert not ran and (await counting_agent(conversations).run("Hi", conversation_id="c")).output == "2"


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text,
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
        str.strip,
    ],
)
async def test_a_version_1_conversation_opens(edit):
    store = MemoryStore()
    await store.write("conversations/c.jsonl", edit((Path(__file__).parent / "conversation-v1.jsonl").read_text()))
    conversations = Conversation(store)
    await counting_agent(conversations).run("More.", conversation_id="c")
    contents = [item.content for item in await conversations.load("c")]
    assert contents == ["Go.", "So far.", "{}", "{}", "first", "second", "Done.", "More.", "7"]


def long_history():
    history = []
    for turn in range(3):
        ids = [f"{turn}a", f"{turn}b"]
        history += [InputText("question " * 50), OutputReasoning("Hm."), *(ToolUse(name, "echo", "{}") for name in ids)]
        history += [*(ToolResultText(name, "result " * 50) for name in ids), OutputText("Answer.")]
    return [*history, InputText("Last.")]


@pytest.mark.parametrize("keep", range(22))
async def test_compaction_at_any_point_keeps_calls_with_their_results(keep, spans):
    model = ScriptedModel([Reply("The summary.", usage=Usage(7, 0)), Reply("Done.", usage=Usage(3, 0))])
    history = long_history()
    stream = Agent(model, middleware=[Compactor(threshold_tokens=100, keep_recent=keep)]).stream(history)
    rebuilt = list(history)
    for event in await collect(stream):
        add_stream_item(rebuilt, event)
    summary, *recent = model.requests[1].messages
    assert (
        summary.content == "The summary."
        and recent == history[-len(recent) :]
        and max(keep, 1) <= len(recent) <= keep + 5
    )
    assert_sendable(recent)
    assert [item for item in stream.result.history if item != summary] == [*history, OutputText("Done.")]
    assert rebuilt == stream.result.history and stream.result.input_tokens == 10
    assert spans.named("chat")[0].attributes["spanwise.attempt.reason"] == "compaction"


async def test_the_default_threshold_is_a_share_of_the_context_window():
    for window, requests in ((100_000, 1), (800, 2), (None, 1)):
        model = ScriptedModel(["One.", "Two."], context_window=window)
        await Agent(model, middleware=[Compactor()]).run(long_history())
        assert len(model.requests) == requests


async def test_an_overflow_is_compacted_in_pieces_that_fit_and_stored():
    def answer(request):
        if sum(len(item.content) for item in request.messages) > 1000:
            return ModelFailure("context_overflow")
        return "Summary." if request.instructions else "Done."

    conversations = Conversation(MemoryStore())
    agent = Agent(ScriptedModel(answer), middleware=[conversations, Compactor()])
    result = await agent.run(long_history(), conversation_id="c")
    assert result.output == "Done." and len(result.history) == len(long_history()) + 2
    assert await conversations.load("c") == result.history


@pytest.mark.parametrize("failure", [ModelFailure("client"), "", Reply("Half a", finish_reason="length")])
async def test_a_failed_summary_loses_nothing(failure):
    model = ScriptedModel([failure, call("echo", text="x"), "Done."])
    await Agent(model, tools=[echo], middleware=[Compactor(threshold_tokens=100)]).run(long_history())
    assert model.requests[1].messages == long_history()


async def test_deleting_waits_for_the_run_that_is_writing():
    conversations = Conversation(store := MemoryStore())
    run = asyncio.create_task(counting_agent(conversations).run("Hi", conversation_id="c"))
    while not await store.list_keys():
        await asyncio.sleep(0)
    await conversations.delete("c")
    assert (await run).output == "1" and await conversations.load("c") is None


@pytest.mark.parametrize("order", [1, -1])
async def test_redacting_middleware_covers_the_summary_request_too(order):
    def redact(ctx, messages, tools):
        messages[:] = [
            item.replace(content="[hidden]") if item.type == "tool_result_text" else item for item in messages
        ]
        tools.remove(next(tool for tool in tools if tool.name == "echo"))

    model = ScriptedModel(["Summary.", "Done."])
    await Agent(
        model, tools=[echo], middleware=[hook("before_model", redact, True), Compactor(100, keep_recent=1)][::order]
    ).run(long_history())
    assert "[hidden]" in str(model.requests[0]) and "result result" not in str(model.requests)
    assert [item.content for item in model.requests[1].messages] == ["Summary.", "Last."]


async def test_large_recent_items_do_not_cause_a_summary_every_turn(spans):
    model = ScriptedModel([*[call("echo", text="x" * 2000)] * 20, "Done."])
    compactor = Compactor(2000, model=ScriptedModel(lambda request: "So far.", name="small"))
    await Agent(model, tools=[echo], middleware=[compactor]).run("Go.")
    assert 3 <= len(spans.named("chat small")) <= 7


async def test_running_an_errors_history_does_not_double_a_stored_conversation():
    model = ScriptedModel([call("echo", text="x"), "Done."])
    agent = Agent(model, tools=[echo], middleware=[Conversation(MemoryStore())])
    with pytest.raises(BudgetError) as raised:
        await agent.run("Go.", conversation_id="c", budget=Budget(model_calls=1))
    assert len((await agent.run(raised.value.history, conversation_id="c")).history) == 4


async def test_an_old_approval_cannot_meet_a_new_call_even_after_a_hook_has_trimmed_the_history():
    def forget(ctx):
        if not ctx.approvals:
            del ctx.history[:-1]

    pay = tool(name="pay", needs_approval=True)(echo)
    model = ScriptedModel([call("pay", text="x"), "Paid."] * 2)
    agent = Agent(model, tools=[pay], middleware=[Conversation(MemoryStore()), hook("before_agent", forget)])
    for message in ("Pay.", "Pay again."):
        (waiting,) = (await agent.run(message, conversation_id="c")).pending
        if waiting.tool_use_id != "call":
            with pytest.raises(ApprovalError):
                await agent.run(conversation_id="c", approvals={"call": True})
        assert (await agent.run(conversation_id="c", approvals={waiting.tool_use_id: True})).output == "Paid."
    assert waiting.tool_use_id == "call_2"
