import asyncio
import gc

import pytest
from opentelemetry import trace

from spanwise import (
    Agent,
    AgentConfig,
    InputText,
    ModelError,
    ModelFailure,
    RetryStrategy,
    add_stream_item,
    tool,
    with_trace,
)
from spanwise.events import DeltaOutputText
from spanwise.models import ModelResponse
from spanwise.testing import Reply, ScriptedModel, call
from tests.support.checks import assert_sendable, collect, forever, results
from tests.support.server import eventually


async def quick():
    return "finished"


async def test_events_rebuild_the_history():
    async def slow():
        await asyncio.sleep(0.02)
        return "slow"

    model = ScriptedModel([Reply("On it.", [call("slow"), call("quick")], "Two things."), "All done."])
    stream = Agent(model, tools=[slow, quick]).stream("Go.")
    rebuilt = []
    events = await collect(stream)
    for event in events:
        add_stream_item(rebuilt, event)
    assert rebuilt == stream.result.new_items
    assert results(events) == ["finished", "slow"] and results(rebuilt) == ["slow", "finished"]
    assert [event.type for event in events[4:10]] == ["tool_use_start", "delta_tool_arguments"] * 2 + ["tool_use"] * 2


@pytest.mark.parametrize("how", ["break", "break in with", "raise", "cancel", "drop", "aclose"])
async def test_leaving_early_stops_the_run_and_ends_its_spans(how, spans, caplog):
    agent = Agent(ScriptedModel([[call("forever"), call("quick")]]), tools=[forever, quick])
    kept = []

    async def consume():
        with with_trace("caller"):
            current = trace.get_current_span()
            stream = agent.stream("Go.")
            if how in ("drop", "aclose"):
                while (await anext(stream)).type != "tool_result_text":
                    pass
                return await stream.aclose() if how == "aclose" else None
            kept.append(stream)
            if how == "break in with":
                await stream.__aenter__()
            async for event in stream:
                assert trace.get_current_span() is current
                if event.type == "tool_result_text" and how == "cancel":
                    asyncio.current_task().cancel()
                elif event.type == "tool_result_text" and how == "raise":
                    raise KeyError
                elif event.type == "tool_result_text":
                    break
            return None

    await asyncio.gather(consume(), return_exceptions=True)
    for stream in kept:
        assert results(stream.history)[1] == "finished" and "interrupted" in results(stream.history)[0]
        assert_sendable(stream.history)
    gc.collect()
    await eventually(lambda: spans.named("invoke_agent"))
    cancelled = {span.name for span in spans.all() if span.attributes.get("spanwise.cancelled")}
    assert cancelled - {"caller"} == {"invoke_agent agent", "execute_tool forever"}
    assert spans.named("invoke_agent")[0].status.is_ok and not caplog.records


async def test_a_stopped_history_can_go_on():
    model = ScriptedModel([[call("forever"), call("quick")], "Carrying on."])
    agent = Agent(model, tools=[forever, quick])
    async with agent.stream("Go.") as stream:
        async for event in stream:
            if event.type == "tool_result_text":
                break
    with pytest.raises(RuntimeError, match="no result"):
        _ = stream.result
    assert (await agent.run([*stream.history, InputText("Well?")])).output == "Carrying on."
    assert_sendable(model.requests[-1].messages)


async def test_a_slow_consumer_holds_the_model_back_without_a_timeout():
    class Endless:
        provider = name = "endless"
        produced = 0

        async def stream(self, request):
            for self.produced in range(5000):
                yield DeltaOutputText("x")
            yield ModelResponse([])

    model = Endless()
    async with Agent(model, retry_strategy=RetryStrategy(idle_timeout=0.2), config=AgentConfig(api_timeout=1)).stream(
        "Go."
    ) as stream:
        await anext(stream)
        await asyncio.sleep(1.2)
        assert model.produced < 100
        assert [event.type for event in await collect(stream)] == ["delta_output_text"] * 4999


async def test_a_failure_arrives_after_the_events_before_it():
    seen = []
    with pytest.raises(ModelError):
        async for event in Agent(ScriptedModel([Reply("Half", error=ModelFailure("client"))])).stream("Go."):
            seen.append(event.type)
    assert seen == ["delta_output_text", "attempt_discarded"]


async def test_sub_agents_events_arrive_live_and_only_on_request():
    both = asyncio.Barrier(3)

    async def meet():
        await both.wait()

    def child(name):
        return Agent(ScriptedModel([call("meet"), f"From {name}."]), name=name, tools=[meet]).as_tool()

    model = ScriptedModel([[call("a", input="Go."), call("b", input="Go.")], "Done."])
    waiting = set()
    async for event in Agent(model, tools=[child("a"), child("b")]).stream("Go.", nested=True):
        if event.type == "tool_use" and event.name == "meet":
            waiting.add((event.agent, event.parent_call_id))
            if len(waiting) == 2:
                await both.wait()
    assert waiting == {("a", "call"), ("b", "call_2")}

    quiet = Agent(ScriptedModel(["Hidden."]), name="quiet").as_tool()
    events = await collect(Agent(ScriptedModel([call("quiet", input="Go."), "Done."]), tools=[quiet]).stream("Go."))
    assert {event.agent for event in events} == {"agent"}


@pytest.mark.parametrize("reaction", ["raise", "return"])
async def test_a_tool_cannot_swallow_a_cancel(reaction):
    tries = []

    @tool(retries=2)
    async def stubborn():
        tries.append(True)
        try:
            await forever()
        except asyncio.CancelledError:
            if reaction == "raise":
                raise OSError from None

    model = ScriptedModel([call("stubborn"), "Must not be asked."])
    task = asyncio.create_task(Agent(model, tools=[stubborn]).run("Go."))
    await eventually(lambda: tries)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() and len(tries) == len(model.requests) == 1


async def test_a_stopped_history_says_what_each_call_did():
    class Check:
        async def after_tool(self, ctx, call, result):
            checking.set()
            await forever()

    checking = asyncio.Event()
    tools = [quick, forever, tool(name="pay", needs_approval=True)(quick)]
    model = ScriptedModel([[call("quick"), call("forever"), call("pay")]])
    async with Agent(model, tools=tools, middleware=[Check()]).stream("Go.") as stream:
        await checking.wait()
    assert [text.split()[-1] for text in results(stream.history)] == ["withheld.", "unknown."]
    assert stream.history[3].waits_for == "approval"


async def test_a_run_waits_for_its_tools_clean_up_however_often_it_is_cancelled():
    log = []

    async def tidy():
        log.append("started")
        try:
            await forever()
        finally:
            await asyncio.sleep(0.05)
            log.append("tidied")

    task = asyncio.create_task(Agent(ScriptedModel([call("tidy")]), tools=[tidy]).run("Go."))
    await eventually(lambda: log)
    while task.cancel():
        await asyncio.sleep(0.001)
    assert log == ["started", "tidied"]


async def test_a_stream_that_is_cancelled_before_it_starts_never_runs():
    stream = Agent(ScriptedModel()).stream("Go.")
    stream.cancel()
    assert await collect(stream) == [] and stream.cancelled
