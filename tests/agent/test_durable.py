"""Runs with a run_id: they go on after a crash, and repeat nothing that was finished."""

import asyncio
import json
import random
import signal
from collections import Counter

import pytest

from spanwise import (
    Agent,
    AgentConfig,
    ApprovalError,
    Budget,
    BudgetError,
    Conversation,
    DiskStore,
    MaxTurnsError,
    MemoryStore,
    MiddlewareError,
    ModelError,
    ModelFailure,
    RunContext,
    RunIdError,
    Usage,
    tool,
)
from spanwise.testing import Reply, ScriptedModel, call
from tests.support.checks import ROOT, assert_sendable, forever, results, run_python
from tests.support.server import eventually

JOB = {"conversation_id": "c", "run_id": "r"}
UNKNOWN = "The call was interrupted before it gave a result. Its outcome is unknown."


class Mortal(MemoryStore):
    """Its process dies at the nth change, just before that change lands or just after. Nothing works from then on."""

    def __init__(self):
        super().__init__()
        self.changes, self.dies_at, self.lands, self.dead = 0, None, False, False

    async def _change(self, change):
        self.changes += 1
        dies = self.changes == self.dies_at
        outcome = None if self.dead or (dies and not self.lands) else await change()
        self.dead |= dies
        if self.dead:
            raise ConnectionError("The process is dead.")
        return outcome

    async def extend(self, *arguments):
        return await self._change(lambda: MemoryStore.extend(self, *arguments))

    async def write(self, *arguments):
        await self._change(lambda: MemoryStore.write(self, *arguments))

    async def delete(self, *arguments):
        await self._change(lambda: MemoryStore.delete(self, *arguments))


class Payroll:
    """boss > two managers > a clerk each, who looks something up and makes a small and a large payment."""

    MODEL_CALLS = 10

    def __init__(self, store, seed, alive=lambda: True):
        self.conversations, self.steps, self.keys = Conversation(store), [], {}
        chance = random.Random(seed)

        async def step(name):
            for _ in range(chance.randrange(12)):
                await asyncio.sleep(0)
            if alive():
                self.steps.append(name)

        @tool(needs_approval=lambda amount: amount > 100)
        async def pay(to: str, amount: int):
            await step(f"paid {to} {amount}")
            return f"paid {to} {amount}"

        @tool(idempotent=True)
        async def look_up(ctx: RunContext[None], name: str):
            assert self.keys.setdefault(name, ctx.idempotency_key) == ctx.idempotency_key
            await step(f"found {name}")
            return f"found {name}"

        def agent(name, tools, make_calls, **options):
            def answer(request):
                assert_sendable(request.messages)
                task, first = request.messages[0].content, len(request.messages) == 1
                # The reasoning names the step, so that a test can find it in the store.
                self.steps += [label := f"{name} {task} {'asks' if first else 'answers'}"] if alive() else []
                text = "" if first else " | ".join(results(request.messages))
                return Reply(text, make_calls(task) if first else (), label if alive() else "", Usage(10, 1))

            return Agent(ScriptedModel(answer), name=name, tools=tools, **options)

        def clerks_calls(name):
            return [call("look_up", name=name), call("pay", to=name, amount=5), call("pay", to=name, amount=500)]

        clerk = agent("clerk", [pay, look_up], clerks_calls)
        manager = agent("manager", [clerk.as_tool()], lambda name: [call("clerk", input=name)])
        delegate = [call("manager", input=name) for name in ("ann", "bob")]
        self.agent = agent("boss", [manager.as_tool()], lambda _: delegate, middleware=[self.conversations])

    async def drive(self):
        """As a worker would: call the run again, and approve one waiting call at a time."""
        result = await self.agent.run("all", **JOB)
        while result.finish_reason == "approval":
            (first, *_), listed = result.pending, await self.conversations.pending()
            assert listed == {"c": result.pending}
            result = await self.agent.run("all", approvals={first.tool_use_id: True}, **JOB)
        return result


def assert_right(result, steps, stored_at_death, steps_at_death):
    """A payment whose result was lost with the process is reported as unknown. Nothing else may differ."""
    expected = [step for name in ("ann", "bob") for step in (f"found {name}", f"paid {name} 5", f"paid {name} 500")]
    for step, reported in zip(expected, result.output.split(" | "), strict=True):
        was_lost = step.startswith("paid") and f'"{step}"' not in stored_at_death
        assert (reported == step and step in steps) or (reported == UNKNOWN and was_lost)
    assert all(count == 1 for step, count in Counter(steps).items() if step.startswith("paid"))
    finished = {step for step in steps[:steps_at_death] if f'"{step}"' in stored_at_death}
    assert not finished & set(steps[steps_at_death:])
    assert (result.usage, result.turns) == (Usage(10 * Payroll.MODEL_CALLS, Payroll.MODEL_CALLS), 2)


@pytest.mark.parametrize("lands", [False, True])
@pytest.mark.parametrize("seed", range(3))
async def test_a_nested_parallel_run_with_approvals_survives_a_crash_at_every_write(seed, lands):
    whole = Payroll(store := Mortal(), seed)
    assert_right(await whole.drive(), whole.steps, "", 0)
    assert store.changes > 20 and len(set(whole.keys.values())) == 2
    for dies_at in range(1, store.changes + 1):
        store = Mortal()
        store.dies_at, store.lands = dies_at, lands
        job = Payroll(store, seed, lambda store=store: not store.dead)
        with pytest.raises((MiddlewareError, ConnectionError)):
            await job.drive()
        stored, steps_at_death = await store.read("conversations/c.jsonl") or "", len(job.steps)
        store.dead = False
        result = await job.drive()
        assert_right(result, job.steps, stored, steps_at_death)
        assert await job.conversations.load("c") == result.history and await job.conversations.pending() == {}


async def test_a_real_kill_in_the_middle_of_a_payment(tmp_path):
    code = """
        import asyncio, json, os, signal
        from spanwise import DiskStore
        from tests.agent.test_durable import Payroll

        class Steps(list):
            def append(self, step):
                super().append(step)
                if step == "paid bob 500":
                    print(json.dumps([self, job.keys]), flush=True)
                    os.kill(os.getpid(), signal.SIGKILL)

        job = Payroll(DiskStore("."), 0)
        job.steps = Steps()
        asyncio.run(job.drive())
    """
    killed = run_python(code, tmp_path, check=False, PYTHONPATH=str(ROOT))
    assert killed.returncode == -signal.SIGKILL
    job = Payroll(DiskStore(tmp_path), 0)
    job.steps, job.keys = json.loads(killed.stdout)
    stored, steps_at_death = (tmp_path / "conversations/c.jsonl").read_text(), len(job.steps)
    result = await job.drive()
    assert_right(result, job.steps, stored, steps_at_death)
    assert result.output.endswith(f"paid bob 5 | {UNKNOWN}")


async def test_a_fan_out_goes_on_with_only_the_unfinished_sub_agents_and_traces_nothing_twice(spans):
    asked, stalled = [], set(map(str, range(20, 30)))

    def research(request):
        asked.append(topic := request.messages[0].content)
        return Reply(f"about {topic}", delay=600 if topic in stalled else 0)

    def lead(request):
        topics = [call("researcher", input=str(number)) for number in range(30)]
        return topics if len(request.messages) == 1 else ",".join(results(request.messages))

    conversations = Conversation(MemoryStore())
    researcher = Agent(ScriptedModel(research), name="researcher")
    agent = Agent(ScriptedModel(lead), name="lead", tools=[researcher.as_tool()], middleware=[conversations])
    first = asyncio.create_task(agent.run("Go.", **JOB))
    await eventually(lambda: len(spans.named("execute_tool")) == 20 and len(asked) == 30)
    first.cancel()
    await asyncio.wait([first])
    interrupted = spans.named("invoke_agent lead")[0].context
    asked.clear(), stalled.clear(), spans.clear()
    result = await agent.run("Go.", **JOB)
    assert result.output == ",".join(f"about {number}" for number in range(30))
    assert sorted(asked) == [str(number) for number in range(20, 30)]
    assert (len(spans.named("execute_tool")), len(spans.named("chat")), spans.named("message input")) == (10, 11, [])
    (link,) = spans.named("invoke_agent lead")[0].links
    assert (link.context.trace_id, link.context.span_id) == (interrupted.trace_id, interrupted.span_id)


@pytest.mark.parametrize(("output", "answer", "value"), [(None, "Hi.", "Hi."), (set[int], "```json\n[1]```", {1})])
async def test_a_finished_run_gives_its_stored_result_with_no_model_call(output, answer, value, spans):
    model = ScriptedModel([call("echo"), Reply(answer, usage=Usage(7, 2)), answer])
    agent = Agent(model, tools=[tool(name="echo")(lambda: 1)], output=output, middleware=[Conversation(MemoryStore())])
    first = await agent.run("Go.", **JOB)
    await agent.run("More.", conversation_id="c", run_id="later")
    spans.clear()
    assert await agent.run("Go.", **JOB) == await agent.run(**JOB) == first
    assert first.output == value and [span.attributes["spanwise.stored_result"] for span in spans.all()] == [True] * 2
    with pytest.raises(RunIdError, match="another input"):
        await agent.run("Stop.", **JOB)


async def test_the_budget_and_the_turn_limit_count_across_attempts():
    model = ScriptedModel(lambda request: Reply(calls=[call("echo")], usage=Usage(10, 0)))
    options = {"tools": [tool(name="echo")(lambda: 1)], "config": AgentConfig(max_turns=5)}
    agent = Agent(model, middleware=[Conversation(MemoryStore())], **options)
    for budget, spent in ((Budget(tokens=20), 20), (Budget(tokens=20), 20), (Budget(model_calls=3), 30)):
        with pytest.raises(BudgetError) as raised:
            await agent.run("Go.", budget=budget, **JOB)
        assert raised.value.usage.input_tokens == spent
    with pytest.raises(MaxTurnsError) as raised:
        await agent.run("Go.", **JOB)
    assert raised.value.usage.input_tokens == 50 and len(raised.value.history) == 11


async def test_a_run_that_got_no_answer_adds_its_input_once():
    conversations = Conversation(MemoryStore())
    agent = Agent(ScriptedModel([ModelFailure("auth"), Reply(delay=600), "Hi."]), middleware=[conversations])
    with pytest.raises(ModelError):
        await agent.run("Go.", **JOB)
    async with agent.stream("Go.", **JOB):
        while not await conversations.load("c"):
            await asyncio.sleep(0)
        await eventually(lambda: len(agent.models[0].requests) == 2)
    result = await agent.run("Go.", **JOB)
    assert ([item.content for item in result.history], result.turns) == (["Go.", "Hi."], 1)


async def stopped_in_a_tool(needs_approval=False):
    started = []

    @tool(needs_approval=lambda: needs_approval, idempotent=True)
    async def refund():
        started.append(True)
        await forever()

    model = ScriptedModel(lambda request: call("refund") if len(request.messages) == 1 else "Done.")
    agent = Agent(model, tools=[refund], middleware=[Conversation(MemoryStore())])
    async with agent.stream("Go.", **JOB):
        await eventually(lambda: started)
    return agent, started


async def test_a_call_that_was_running_takes_no_decision():
    agent, started = await stopped_in_a_tool()
    for options in (JOB, {"conversation_id": "c"}):
        with pytest.raises(ApprovalError):
            await agent.run(approvals={"call": True}, **options)
    assert len(started) == 1


async def test_another_run_closes_an_unfinished_ones_calls_and_it_cannot_then_go_on():
    agent, started = await stopped_in_a_tool()
    assert results((await agent.run("Well?", conversation_id="c")).history) == [UNKNOWN] and len(started) == 1
    with pytest.raises(RunIdError, match="gone on without it"):
        await agent.run("Go.", **JOB)


async def test_a_decision_with_no_run_id_reaches_the_run_that_asked():
    job = Payroll(MemoryStore(), 0)
    paused = await job.agent.run("all", **JOB)
    assert await job.agent.run("all", **JOB) == paused
    await job.agent.run(conversation_id="c", approvals={one.tool_use_id: True for one in paused.pending})
    assert_right(await job.agent.run("all", **JOB), job.steps, "", 0)
    assert len(job.steps) == len(set(job.steps))


async def test_idempotency_keys_differ_between_calls_runs_and_conversations():
    keys = []

    def note(ctx: RunContext[None]):
        keys.append(ctx.idempotency_key)

    calls = [call("note")] * 2
    model = ScriptedModel(lambda request: calls if request.messages[-1].type == "input_text" else "Done.")
    agent = Agent(model, tools=[note], middleware=[Conversation(MemoryStore())])
    for conversation_id, run_id in ("ar", "as", "br"):
        await agent.run("Go.", conversation_id=conversation_id, run_id=run_id)
    assert len(set(keys)) == 6


async def test_a_run_id_with_nowhere_to_keep_the_run_is_an_error():
    for middleware, conversation_id in (([], "c"), ([Conversation(MemoryStore())], None)):
        with pytest.raises(ValueError, match="run_id needs"):
            await Agent(ScriptedModel(), middleware=middleware).run("Go.", conversation_id=conversation_id, run_id="r")


async def test_the_log_grows_by_the_same_amount_for_each_turn_and_each_call():
    async def size(turns, calls):
        model = ScriptedModel([*[[call("echo", text="x" * 100)] * calls] * turns, "Done."])

        async def echo(text: str):
            return text

        agent = Agent(model, tools=[echo], middleware=[Conversation(store := MemoryStore())])
        await agent.run("Go.", max_turns=turns + 1, **JOB)
        return len(await store.read("conversations/c.jsonl")) / (turns * calls)

    assert await size(300, 1) < 1.05 * await size(30, 1) and await size(1, 300) < 1.05 * await size(1, 30)
