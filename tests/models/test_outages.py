"""A model object remembers an outage across runs, and limits its requests in flight."""

import asyncio
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from spanwise import Agent, ModelError, ModelFailure, RetryStrategy
from spanwise.models import health, retry
from spanwise.testing import Reply, ScriptedModel, call
from tests.models.routes import make_model
from tests.support.server import Status, eventually
from tests.support.wire import Answer


@pytest.fixture
def pass_time(monkeypatch):
    """Moves the clock that cooldowns read, and no other."""

    class Clock:
        ahead = 0

        def monotonic(self):
            return time.monotonic() + self.ahead

    monkeypatch.setattr(health, "time", clock := Clock())
    return lambda seconds: setattr(clock, "ahead", clock.ahead + seconds)


async def ping():
    return "pong"


def four_turns(request):
    turn = len(request.body["messages"])
    return "Done." if turn > 6 else Answer(calls=[(f"call_{turn}", "ping", "{}")])


@pytest.mark.parametrize(
    ("outage", "lasts"), [(Status(500), 30), ("drop", 30), (Status(429, headers={"retry-after": "300"}), 300)]
)
async def test_a_primary_that_is_down_gets_a_handful_of_requests_and_is_used_again(
    server, backup, spans, pass_time, outage, lasts
):
    server.default, backup.default = outage, four_turns
    agent = Agent([make_model("chat_completions", one) for one in (server, backup)], tools=[ping])

    async def wave():
        server.requests.clear(), backup.requests.clear()
        assert {result.output for result in await asyncio.gather(*(agent.run("Go.") for _ in range(200)))} == {"Done."}
        return len(server.requests)

    assert await wave() <= 205
    assert await wave() == 0
    (skipped,) = spans.named("chat")[-1].attributes["spanwise.attempt.skipped"]
    assert skipped.split() in (["chat_completions:local", kind] for kind in ("server", "network", "rate_limit"))
    pass_time(lasts + 1)
    assert await wave() == 1
    server.default = four_turns
    pass_time(lasts + 1)
    await wave()
    assert await wave() == 800 and not backup.requests


def model(name, *steps):
    return ScriptedModel(steps, name=name)


async def test_retry_after_is_obeyed_from_the_first_failure_even_if_the_fallback_fails(pass_time):
    first = model("first", ModelFailure("rate_limit", "Ada's request", retry_after=100), "Back.")
    agent = Agent([first, model("second", "One.", "Two.", ModelFailure("auth"))])
    assert [(await agent.run("Go.")).output for _ in range(2)] == ["One.", "Two."]
    pass_time(50)
    with pytest.raises(ModelError, match=r"first: rate_limit: It is skipped") as raised:
        await agent.run("Go.")
    assert "Ada" not in str(raised.value)
    pass_time(51)
    assert (await agent.run("Go.")).output == "Back."


async def test_a_skipped_model_is_tried_when_the_others_fail_and_the_last_is_never_skipped():
    down = [ModelFailure("server")] * 3
    strategy = RetryStrategy(backoff=0)
    agent = Agent(
        [model("first", *down, "Back."), model("second", "One.", ModelFailure("auth"))], retry_strategy=strategy
    )
    assert [(await agent.run("Go.")).output for _ in range(2)] == ["One.", "Back."]
    alone = Agent(model("only", *down, "Back."), retry_strategy=strategy)
    with pytest.raises(ModelError):
        await alone.run("Go.")
    assert (await alone.run("Go.")).output == "Back."


@pytest.mark.parametrize(("kind", "cooldown"), [("client", 30), ("content_filter", 30), ("auth", 30), ("timeout", 0)])
async def test_what_is_not_an_outage_skips_nothing(kind, cooldown):
    first = model("first", *[ModelFailure(kind)] * 5)
    agent = Agent([first, ScriptedModel(lambda request: "Fine.")], retry_strategy=RetryStrategy(cooldown=cooldown))
    for _ in range(5):
        await agent.run("Go.")
    first.assert_finished()


async def test_a_silent_primary_is_left_by_default_but_the_last_model_and_a_thinker_get_longer(
    server, backup, monkeypatch
):
    monkeypatch.setattr(retry, "FIRST_TOKEN_SECONDS", 0.05)
    server.default, slow = "hang", ScriptedModel(lambda request: Reply("Slow.", delay=0.2))
    assert (await Agent([make_model("chat_completions", server), slow]).run("Go.")).output == "Slow."
    slow.reasons_in_silence = lambda request: True
    assert (await Agent([slow, ScriptedModel()]).run("Go.")).output == "Slow."


class Crowded(ScriptedModel):
    """Refuses, as a provider does, when more than `max_concurrency` requests are in flight."""

    max_concurrency = 5

    def __init__(self, answer):
        super().__init__(answer)
        self.in_flight, self.most = [], 0

    async def stream(self, request):
        self.in_flight.append(request)
        self.most = max(self.most, len(self.in_flight))
        try:
            async for event in super().stream(request):
                yield event
        finally:
            self.in_flight.pop()


async def test_sub_agents_share_a_models_slots_and_their_wait_is_a_span_and_no_timeout(spans):
    def answer(request):
        if request.instructions:
            return Reply("Found.", delay=0.1)
        return [call("scout", input="Look.")] * 60 if len(request.messages) == 1 else "Done."

    crowded, strategy = Crowded(answer), RetryStrategy(first_token_timeout=0.8, same_model_retries=0)
    scout = Agent(crowded, name="scout", instructions="Look.", retry_strategy=strategy)
    result = await Agent(crowded, tools=[scout.as_tool()]).run("Go.")
    assert [item.content for item in result.history].count("Found.") == 60 and crowded.most == 5
    assert len(spans.named("wait for slot")) == 55


async def test_slots_hold_across_threads_and_no_cancel_loses_one():
    crowded, chance = Crowded(lambda request: Reply("Hi.", delay=0.002)), random.Random(1)
    agent = Agent(crowded)
    with ThreadPoolExecutor(8) as threads:
        in_threads = [asyncio.wrap_future(threads.submit(agent.run_sync, "Go.")) for _ in range(80)]
        tasks = [asyncio.create_task(agent.run("Go.")) for _ in range(200)]
        for task in chance.sample(tasks, 120):
            await asyncio.sleep(chance.random() / 2000)
            task.cancel()
        await asyncio.wait([*tasks, *in_threads])
    assert crowded.most == 5
    crowded._answer_all = lambda request: Reply(delay=600)
    tasks = [asyncio.create_task(agent.run("Go.")) for _ in range(6)]
    await eventually(lambda: len(crowded.in_flight) == 5)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


async def test_the_factories_max_concurrency_is_kept(server):
    server.default = "hang"
    agent = Agent(make_model("chat_completions", server, max_concurrency=2))
    tasks = [asyncio.create_task(agent.run("Go.")) for _ in range(5)]
    await eventually(lambda: len(server.requests) == 2)
    tasks.pop(0).cancel()
    await eventually(lambda: len(server.requests) == 3)
    assert sum(not request.closed_early for request in server.requests) <= 3
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
