"""No stored item can fail every later run."""

import asyncio
from contextlib import suppress

import pytest

from spanwise import (
    Agent,
    Compactor,
    ContextOverflowError,
    Conversation,
    File,
    InputFile,
    InputText,
    MemoryStore,
    ModelError,
    ModelFailure,
    RetryStrategy,
    dump_history,
    load_history,
)
from spanwise.testing import Reply, ScriptedModel, call
from tests.support.checks import assert_sendable, results
from tests.support.server import eventually

NO_RETRIES = RetryStrategy(same_model_retries=0)


def fetch(what: str):
    return File.from_bytes(b"PK", "application/zip") if what == "zip" else what * 100


def picky(refuses, kind, seen=None):
    """Fetches each word that follows "fetch", and refuses the requests for which `refuses` is true."""

    def answer(request):
        assert_sendable(request.messages)
        if refuses(request.messages):
            return ModelFailure(kind)
        if seen is not None:
            seen[:] = [item.content for item in request.messages]
        command, *words = request.messages[-1].content.split()
        return [call("fetch", what=word) for word in words] if command == "fetch" else "Fine."

    return ScriptedModel(answer)


def holds(text):
    return lambda messages: any(text in item.content for item in messages)


def longer_than(size):
    return lambda messages: sum(len(item.content) for item in messages) > size


def chat(*models, middleware=()):
    conversations = Conversation(MemoryStore())
    agent = Agent(list(models), tools=[fetch], middleware=[conversations, *middleware], retry_strategy=NO_RETRIES)
    return agent, conversations


async def say(agent, message):
    return (await agent.run(message, conversation_id="c")).output


async def set_aside(conversations):
    return [item for item in await conversations.load("c") if item.set_aside]


@pytest.mark.parametrize("middleware", [[], [Compactor(model=ScriptedModel(lambda request: ModelFailure("server")))]])
@pytest.mark.parametrize("fallbacks", [[], [ScriptedModel(lambda request: ModelFailure("rate_limit"))]])
@pytest.mark.parametrize(
    ("kind", "refuses", "words"),
    [
        ("content_filter", holds("badbad"), "bad"),
        ("client", holds("longlong"), "long"),
        ("context_overflow", longer_than(1800), "aaaa bbbb cccc dddd eeee"),
        ("unsupported_file", holds("data:"), "zip"),
    ],
)
async def test_a_refused_result_is_set_aside_and_stays_in_the_log(kind, refuses, words, fallbacks, middleware, spans):
    seen = []
    agent, conversations = chat(picky(refuses, kind, seen), *fallbacks, middleware=middleware)
    await say(agent, "fetch o")
    assert await say(agent, f"fetch {words}") == "Fine."
    attributes = spans.named("invoke_agent")[-1].attributes
    assert attributes["spanwise.left_out" if fallbacks else "spanwise.set_aside"] <= len(words.split())
    for _ in range(3):
        spans.clear()
        assert await say(agent, "Hi") == "Fine."
    assert "o" * 100 in seen and f"refused a request that held it ({kind})" in str(seen)
    originals = [getattr(value := fetch(word), "content", value) for word in words.split()]
    kept = [item.content for item in await conversations.load("c")]
    assert set(originals) <= set(kept)
    # While another model is merely down, nothing is set aside for good.
    assert bool(await set_aside(conversations)) == (len(spans.named("chat")) == 1) == (not fallbacks)


async def test_only_the_culprit_goes_and_the_fallback_gets_it_once_it_is_back():
    down, seen = [True], []
    vision = picky(lambda messages: down, "server", seen)
    agent, conversations = chat(picky(holds("data:"), "unsupported_file", seen), vision)
    assert await say(agent, "fetch receipt zip") == "Fine." and "receipt" * 100 in seen and "data:" not in str(seen)
    down.clear()
    assert await say(agent, "Hi") == "Fine." and "data:" in str(seen) and not await set_aside(conversations)


async def test_a_dead_primary_does_not_stop_the_rule():
    agent, _ = chat(
        ScriptedModel(lambda request: ModelFailure("model_unavailable", status=404)),
        picky(holds("badbad"), "content_filter"),
    )
    assert [await say(agent, message) for message in ("fetch bad", "Hi")] == ["Fine."] * 2


async def test_results_that_only_just_fitted_give_way_to_later_messages():
    agent, _ = chat(picky(longer_than(1900), "context_overflow"))
    for message in ("fetch aaaa bbbb cccc dddd eeee", *["x" * 100] * 6):
        assert await say(agent, message) == "Fine."


async def test_it_holds_for_a_history_that_the_caller_keeps():
    agent = Agent(picky(holds("badbad"), "content_filter"), tools=[fetch])
    history = load_history(dump_history((await agent.run("fetch bad")).history))
    assert (await agent.run([*history, InputText("Hi")])).output == "Fine." and results(history) == ["bad" * 100]


@pytest.mark.parametrize("message", ["fetch bad", "badbad"])
async def test_what_a_client_left_behind_does_not_fail_the_next_message(message):
    asked = []
    hanging = ScriptedModel(lambda request: ModelFailure("server") if asked else asked.append(1) or Reply(delay=600))
    agent, _ = chat(picky(holds("badbad"), "content_filter"), hanging)
    left = asyncio.create_task(say(agent, message))
    await eventually(lambda: asked)
    left.cancel()
    await asyncio.wait([left])
    assert await say(agent, "Hi") == await say(agent, "Hi") == "Fine."


async def test_a_refused_message_fails_its_own_run_and_costs_nothing_else():
    agent, conversations = chat(picky(holds("rude"), "content_filter"))
    await say(agent, "fetch ok")
    before = await conversations.load("c")
    for _ in range(5):
        with pytest.raises(ModelError) as raised:
            await say(agent, "rude")
    assert raised.value.history == [*before, InputText("rude")] and await conversations.load("c") == before
    assert await say(agent, "Hi") == "Fine." and not await set_aside(conversations)


async def test_an_old_file_that_can_no_longer_be_read_is_set_aside():
    expired = []
    agent, conversations = chat(picky(lambda messages: expired and holds("https:")(messages), "unsupported_file"))
    picture = InputFile("image/png", "https://example.com/a.png")
    await say(agent, [picture, InputText("fetch ok")])
    expired.append(True)
    assert await say(agent, "Hi") == "Fine." and await set_aside(conversations) == [picture]


@pytest.mark.parametrize("turns_since", [0, 1, 5, 20])
async def test_old_text_that_is_refused_from_now_on_stops_failing_runs(turns_since):
    banned, seen = [], []
    agent, _ = chat(picky(lambda messages: banned and holds("word")(messages), "content_filter", seen))
    for message in (*["Old."] * 30, "word", *["Hi"] * turns_since):
        await say(agent, message)
    banned.append(True)
    outcomes = [(await asyncio.gather(say(agent, "Hi"), return_exceptions=True))[0] for _ in range(9)]
    assert outcomes[-3:] == ["Fine."] * 3 and seen.count("Old.") >= 30 - turns_since


@pytest.mark.parametrize("kind", ["auth", "quota_exceeded", "server", "rate_limit", "timeout", "network", "client"])
async def test_an_outage_a_bad_key_or_a_bad_setting_sets_nothing_aside(kind):
    broken = []
    first = picky(lambda messages: broken and len(messages) > 1, kind)
    too_small = picky(holds("okok"), "context_overflow")
    agent, conversations = chat(first, too_small)
    broken.append(True)
    for message in ("fetch ok", "Hi", "Hi", "Hi"):
        with suppress(ModelError):
            await say(agent, message)
    broken.clear()
    assert await say(agent, "Hi") == "Fine." and not await set_aside(conversations)


@pytest.mark.parametrize("kind", ["client", "content_filter"])
async def test_a_refusal_by_chance_sets_nothing_aside(kind):
    agent, conversations = chat(ScriptedModel([call("fetch", what="ok"), ModelFailure(kind), "Fine."]))
    assert await say(agent, "Go.") == "Fine." and not await set_aside(conversations)


async def test_a_chat_that_outgrows_the_window_gets_an_error_that_names_the_compactor():
    agent, conversations = chat(picky(longer_than(100), "context_overflow"))
    await say(agent, "x" * 90)
    for _ in range(3):
        with pytest.raises(ContextOverflowError, match=r"does not fit.*Compactor"):
            await say(agent, "y" * 20)
    assert not await set_aside(conversations)
