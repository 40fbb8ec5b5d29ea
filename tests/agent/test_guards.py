"""Nothing that is misspelt is ignored, and nothing that one try or one hook changes outlives it."""

import json
import math
import mimetypes
import random
import threading
from typing import Any

import pytest

from spanwise import (
    Agent,
    ContextSummary,
    Conversation,
    Deny,
    InputFile,
    InputText,
    MemoryStore,
    Middleware,
    MiddlewareError,
    OutputReasoning,
    OutputText,
    ProviderToolResult,
    ProviderToolUse,
    ToolError,
    ToolResultText,
    ToolUse,
    Transcript,
    add_stream_item,
    tool,
)
from spanwise.models import ModelResponse
from spanwise.testing import ScriptedModel, call
from spanwise.testing.scripted import stream_items
from tests.support.checks import assert_sendable, collect, forever, results
from tests.support.middleware import hook
from tests.support.server import eventually


async def echo(text: str = ""):
    return text


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("before_tool_call", "before_tool"),
        ("beforeTool", "before_tool"),
        ("befor_tool", "before_tool"),
        ("on_error", "on_model_error"),
        ("critcal", "critical"),
    ],
)
def test_a_misspelt_hook_is_an_error_that_names_the_nearest(name, meant):
    guard = type("Guard", (Middleware,), {name: lambda self, ctx, call: None, "check": lambda self: None})()
    with pytest.raises(TypeError, match=f"Guard.{name} would be ignored. Did you mean {meant}?"):
        Agent(ScriptedModel(), middleware=[guard])


@pytest.mark.parametrize("changes", [{"contnet": "x"}, {"type": "output_text"}, {"content": 5}])
def test_replace_refuses_what_it_cannot_change(changes):
    with pytest.raises(TypeError, match=next(iter(changes))):
        InputText("secret").replace(**changes)


@pytest.mark.parametrize("option", ["config", "retry_strategy", "instructions", "name", "description"])
def test_an_agents_option_of_the_wrong_type_is_an_error(option):
    with pytest.raises((TypeError, ValueError), match=option):
        Agent(ScriptedModel(), **{option: {"max_turns": 1}})


@pytest.mark.parametrize("option", [{"budget": {"cost": 1}}, {"conversation_id": ""}, {"approvals": ["a"]}])
async def test_a_runs_option_of_the_wrong_type_is_an_error(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        await Agent(ScriptedModel()).run("Go.", **option)


async def test_an_error_names_only_the_tools_that_were_shown():
    hide = hook("before_model", lambda ctx, messages, tools: tools.remove(tools[-1]))
    tools = [echo, tool(name="wipe_database")(echo)]
    result = await Agent(ScriptedModel([call("nope"), "Done."]), tools=tools, middleware=[hide]).run("Go.")
    assert results(result.history) == ["There is no tool named 'nope'. The tools are: echo."]


async def test_a_rule_or_a_failed_try_cannot_change_the_arguments():
    seen = []

    @tool(retries=1, needs_approval=lambda names: names.append("rule"))
    def send(names: list[str]):
        seen.append(list(names))
        names.clear()
        raise ConnectionError

    await Agent(ScriptedModel([call("send", names=["ann"]), "Done."]), tools=[send]).run("Go.")
    assert seen == [["ann"], ["ann"]]


async def test_a_hook_changes_a_definition_for_one_request_only():
    def restrict(ctx, messages, tools):
        if ctx.deps:
            tools[0].parameters["properties"]["text"]["enum"] = [ctx.deps]

    model = ScriptedModel(["Done."] * 2)
    agent = Agent(model, tools=[echo], middleware=[hook("before_model", restrict)])
    await agent.run("Go.", deps="ada")
    await agent.run("Go.")
    assert [request.tools[0].parameters["properties"]["text"].get("enum") for request in model.requests] == [
        ["ada"],
        None,
    ]


@pytest.mark.parametrize(
    "suffix",
    [
        "png",
        "JPG",
        "jpeg",
        "gif",
        "webp",
        "pdf",
        "wav",
        "mp3",
        "txt",
        "csv",
        "json",
        "xml",
        "md",
        "YAML",
        "yml",
        "flac",
        "mp4",
    ],
)
def test_every_listed_type_loads_with_no_system_mime_table(suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(mimetypes, "guess_type", mimetypes.MimeTypes().guess_type)
    (path := tmp_path / f"a.{suffix}").write_text("x")
    assert InputFile.from_path(path).kind.partition("/")[0] in ("image", "application", "audio", "text", "video")


async def test_a_hook_that_rewrites_the_history_makes_nothing_new():
    def shout(ctx, *_):
        ctx.history = [item.replace(content=item.content.replace("a", "A")) for item in ctx.history]

    heard, conversations = [], Conversation(MemoryStore())
    listen = hook("on_item", lambda ctx, item: heard.append(item.item_id))
    model = ScriptedModel([call("echo", text="a"), "Done."] * 3)
    middleware = [conversations, hook("before_model", shout), hook("before_tool", shout), listen]
    for _ in range(3):
        result = await Agent(model, tools=[echo], middleware=middleware).run("Say a.", conversation_id="c")
        assert len(result.new_items) == 3
    assert heard == [item.item_id for item in result.history] and await conversations.load("c") == result.history


async def test_on_item_and_the_transcript_hear_of_calls_that_a_cancel_closes():
    started, store = [], MemoryStore()
    middleware = [Transcript(store), hook("before_tool", lambda ctx, call: started.append(True))]
    async with Agent(ScriptedModel([call("forever")]), tools=[forever], middleware=middleware).stream("Go."):
        await eventually(lambda: started)
    assert (await store.read("transcript.jsonl")).count("Its outcome is unknown.") == 1


@pytest.mark.parametrize("seed", range(20))
async def test_whatever_hooks_do_to_the_history_requests_are_sendable_and_the_store_agrees(seed):
    chance = random.Random(seed)

    def meddle(ctx, *_):
        history, at = ctx.history, chance.randrange(len(ctx.history) + 1)
        edits = [
            lambda: history.insert(at, InputText("Note.")),
            lambda: history.append(history[0]),
            lambda: history.__delitem__(slice(max(at, 1), at + 2)),
            lambda: history.extend([ToolUse("shot", "echo", "{}"), ToolResultText("shot", "Example.")]),
            lambda: setattr(ctx, "history", [item.replace(span_id=None) for item in history]),
        ]
        if chance.random() < 0.3:
            chance.choice(edits)()

    def answer(request):
        assert_sendable([item for item in request.messages if item.type != "output_text"])
        return [call("echo")] * 3 if chance.random() < 0.7 else "Done."

    conversations = Conversation(MemoryStore())
    meddlers = [hook(name, meddle, True) for name in ("before_model", "after_model", "before_tool", "after_tool")]
    agent = Agent(ScriptedModel(answer), tools=[echo], middleware=[conversations, *meddlers])
    for _ in range(4):
        result = await agent.run("Go.", conversation_id="c")
        assert result.output == "Done." and await conversations.load("c") == result.history
        assert len({item.item_id for item in result.history}) == len(result.history)


@pytest.mark.parametrize("seed", range(20))
async def test_a_stream_rebuilds_a_response_with_its_parts_in_any_order(seed):
    chance = random.Random(seed)
    kinds = [
        OutputText("Some text."),
        OutputReasoning("A thought.", provider_data="signed"),
        OutputReasoning("", provider_data="redacted"),
        ToolUse("a", "echo", "{}"),
        ProviderToolUse("s", "web_search", "{}"),
        ProviderToolResult("s", "A page."),
    ]
    responses = [[*chance.choices(kinds, k=8), kinds[3], chance.choice(kinds)], [OutputText("Done.")]]

    class Ordered:
        provider = name = "ordered"

        async def stream(self, request):
            items = responses.pop(0)
            for event in stream_items(items):
                yield event
            yield ModelResponse(items)

    rebuilt, stream = [], Agent(Ordered(), tools=[echo]).stream("Go.")
    for event in await collect(stream):
        add_stream_item(rebuilt, event)
    assert rebuilt == stream.result.new_items
    assert [item.item_id for item in rebuilt] == [item.item_id for item in stream.result.new_items]


async def test_only_what_the_model_can_see_is_traced(spans, capture):
    history = [*(InputText(f"old {number}") for number in range(200)), ContextSummary("So far."), InputText("New.")]
    await Agent(ScriptedModel(["Done."])).run(history)
    assert len(spans.named("message")) == 3


@pytest.mark.parametrize(
    ("given", "actual"),
    [
        ('{"names": "[\\"users\\"]", "limit": "1"}', {"names": ["users"], "limit": 1.0, "target": "production"}),
        ('{"names": [], "limit": "inf", "target": "test"}', {"names": [], "limit": math.inf, "target": "test"}),
    ],
)
@pytest.mark.filterwarnings("ignore:Default value")
async def test_hooks_see_the_arguments_that_the_tool_gets(given, actual):
    seen = []

    async def drop(names: list[str], limit: float, target: str = "production", client: Any = threading.Lock()):  # noqa: B008
        seen.append({"names": names, "limit": limit, "target": target, "client": "<lock>"})

    def look(ctx, call, result=None):
        seen.append(json.loads(call.content))

    model = ScriptedModel([[ToolUse("id", "drop", given)], "Done."])
    result = await Agent(model, tools=[drop], middleware=[hook("before_tool", look), hook("after_tool", look)]).run(
        "Go"
    )
    assert seen == [actual | {"client": "<lock>"}] * 3
    assert result.history[1].content == given


@pytest.mark.parametrize("name", ["before_agent", "before_model", "after_model", "before_tool", "after_tool"])
@pytest.mark.parametrize("returned", [False, "Masked.", ([], []), ToolError("No."), Deny()])
async def test_a_guard_that_returns_its_verdict_ends_the_run(name, returned):
    agent = Agent(ScriptedModel([call("echo"), "Done."]), tools=[echo], middleware=[hook(name, lambda *_: returned)])
    with pytest.raises(MiddlewareError, match="nothing reads"):
        await agent.run("Go.")


@pytest.mark.parametrize("name", ["before_agent", "before_model", "after_model", "after_tool"])
async def test_a_refusal_ends_the_run_even_if_the_middleware_is_not_critical(name):
    def refuse(*_):
        raise ToolError("Banned.")

    agent = Agent(ScriptedModel([call("echo"), "Done."]), tools=[echo], middleware=[hook(name, refuse)])
    with pytest.raises(MiddlewareError, match="Banned"):
        await agent.run("Go.")


def test_middleware_that_would_never_run_is_an_error():
    class Wraps(Middleware):
        def wrap_tool_call(self, request, handler):
            raise ToolError("No.")

    async def yields(ctx, call):
        yield

    with pytest.raises(TypeError, match="is not middleware"):
        Agent(ScriptedModel(), middleware=[Wraps()])
    with pytest.raises(TypeError, match="has a yield"):
        Agent(ScriptedModel(), middleware=[hook("before_tool", yields)])


async def test_middleware_that_is_assigned_later_is_in_force():
    def refuse(ctx, call):
        raise ToolError("No.")

    agent = Agent(ScriptedModel([call("echo"), "Done."]), tools=[echo])
    agent.middleware += (hook("before_tool", refuse),)
    assert results((await agent.run("Go.")).history) == ["No."]
