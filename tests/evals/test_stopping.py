"""Interruptions, budgets, going on, and keeping versions apart."""

import asyncio
import random
import signal
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import MagicMock

import pytest

import agent_trace
from spanwise import Agent, AgentConfig, Budget, Compactor, ModelError, ModelFailure, models
from spanwise.evals import evaluate, judge
from spanwise.testing import ScriptedModel, call
from tests.evals.shop import cases, echo, model_of, names_a_price
from tests.support.checks import run_python
from tests.support.server import Status
from tests.tracing.support import running, script
from tests.viewer.driving import run

VERDICT = '{"reason": "Fine.", "passed": true}'


def stored(folder=".evals/v"):
    return sorted(each.case.id for each in agent_trace.load(folder))


async def test_an_interrupted_evaluation_goes_on_from_its_finished_cases():
    hanging, released = asyncio.Event(), asyncio.Event()

    async def wait():
        hanging.set()
        await released.wait()
        return "$"

    agent = Agent(model_of(lambda text: call("wait") if text == "slow" else text), tools=[wait])
    judging = model_of(lambda text: VERDICT)
    arguments = (agent, cases("$1", "free", "slow", "$4"), [names_a_price, judge("Good?", judging)])
    random.seed(0)
    task = asyncio.create_task(evaluate(*arguments, name="v", concurrency=1))
    await hanging.wait()
    with pytest.raises(ValueError, match="Another evaluation"):
        await evaluate(*arguments, name="v", resume=True)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (stored(), stored(".evals/v/other")) == (["$1", "free"], ["slow"])
    assert "was stopped with 2 runs to go" in run("compare", ".evals/v", ".evals/v", status=2).stdout

    released.set()
    random.seed(0)
    report = await evaluate(*arguments, name="v", resume=True)
    assert sorted(agent.models[0].asked) == ["$", "$1", "$4", "free", "slow", "slow"] and len(judging.asked) == 4
    assert report.means == {"names_a_price": 0.75, "good": 1} and stored() == ["$1", "$4", "free", "slow"]
    assert report.scorer_usage.tokens == report.usage.tokens == 440
    run("compare", ".evals/v", ".evals/v")


def test_a_killed_process_keeps_its_finished_runs_for_the_next(tmp_path):
    code = """
        from spanwise.evals import evaluate
        WORDS = {"a", "b", "c"}
        def note(word: str):
            return word in WORDS or word in {"x", "y", "z"}
        def noted(run):
            print(run.input, flush=True)
            time.sleep(600 * (run.input == os.environ.get("HANG")))
            return 1
        agent = Agent(ScriptedModel(lambda request: print("asked") or "Hi."), tools=[note, agent.as_tool()])
        cases = [{"input": word} for word in sorted(WORDS)]
        asyncio.run(evaluate(agent, cases, [noted], name="v", concurrency=1, resume=True)).assert_at_least(noted=1)
    """
    with running(code, tmp_path, HANG="b", PYTHONHASHSEED="1") as process:
        assert [process.stdout.readline().strip() for _ in range(4)] == ["asked", "a", "asked", "b"]
        process.kill()
        assert process.wait() == -signal.SIGKILL
    assert run_python(script(code), tmp_path, PYTHONHASHSEED="2").stdout.split() == ["b", "asked", "c"]


async def test_one_budget_covers_runs_sub_agents_and_judges():
    inner, judging = model_of(lambda text: "$"), model_of(lambda text: VERDICT)
    outer = model_of(lambda text: text if text == "$" else call("inner", input=text))
    agent = Agent(outer, tools=[Agent(inner, name="inner").as_tool()])
    arguments = (agent, cases(*"abcde"), [names_a_price, judge("Good?", judging)])
    report = await evaluate(*arguments, name="v", concurrency=1, budget=Budget(model_calls=10))
    assert len(outer.asked + inner.asked + judging.asked) == 10
    assert (report.stopped, report.unfinished) == ("The budget is spent: model_calls is 10 of 10.", 3)
    assert report.means == {"names_a_price": 1, "good": 1} and stored() == ["a", "b"]
    with pytest.raises(AssertionError, match="3 runs are unfinished"):
        report.assert_at_least(good=0)
    (await evaluate(*arguments, name="v", resume=True, budget=Budget(model_calls=12))).assert_at_least(good=1)


async def test_only_calls_in_flight_overshoot_a_cost_budget():
    agent = Agent(model_of(lambda text: text, delay=0.01))
    report = await evaluate(agent, cases(*map(str, range(99))), [names_a_price], name="v", budget=Budget(cost=0.0195))
    assert 20 <= len(report.results) == len(agent.models[0].asked) < 20 + 8


async def test_a_judge_that_the_budget_stopped_scores_when_the_evaluation_goes_on():
    agent = echo()
    arguments = (agent, cases("a"), [judge("Good?", model_of(lambda text: VERDICT))])
    report = await evaluate(*arguments, name="v", budget=Budget(model_calls=1))
    assert report.not_scored == {"good": 1} and report.stopped
    assert (await evaluate(*arguments, name="v", resume=True)).means == {"good": 1} and agent.models[0].asked == ["a"]


async def test_a_cost_budget_needs_prices():
    model = ScriptedModel([])
    report = await evaluate(Agent(model), cases("a"), [names_a_price], name="v", budget=Budget(cost=1))
    assert "no known price" in report.stopped and not model.requests


@pytest.mark.parametrize("whose", ["the agent's", "the judge's"])
async def test_a_refused_key_stops_it_and_is_no_result(whose, server):
    server.script(VERDICT, Status(401))
    server.default = VERDICT
    model = models.chat_completions_model("m", base_url=server.url)
    agent, judging = (Agent(model), model_of(lambda text: VERDICT)) if whose == "the agent's" else (echo(), model)
    arguments = (agent, cases(*"abcd"), [judge("Good?", judging)])
    with pytest.raises(ModelError, match="API key"):
        await evaluate(*arguments, name="v", concurrency=1)
    assert len(server.requests) == 2
    (await evaluate(*arguments, name="v", resume=True)).assert_at_least(good=1)


async def test_missing_deps_are_an_error_and_not_a_score():
    with pytest.raises(TypeError, match="needs deps"):
        await evaluate(echo(deps_type=dict), cases("a", "b"), [names_a_price], name="v")
    (await evaluate(echo(deps_type=dict), cases("$"), [names_a_price], name="v", deps={}, resume=True)).assert_at_least(
        names_a_price=1
    )


@dataclass
class Deps:
    tone: str
    database: object


SOURCE = """
import re
PROMPTS = {"greeting": "Hello."}
WORD = re.compile("[a-z]+")
calls = []
def helper(): return 4
def price(product: str):
    calls.append(WORD.match(product))
    return helper()
def instructions(ctx): return PROMPTS["greeting"]
class Guard:
    def __init__(self, limit): self._limit, self._seen = limit, []
    def before_tool(self, ctx, call): self._seen.append(self._check(self._limit))
    def _check(self, limit): return limit + 1
"""


def version(old="", new="", *, sub="Count.", name="m", config=None, ratio=0.5, limit=5, tone="warm", **options):
    exec(SOURCE.replace(old, new), module := {"__name__": "app"})
    model = ScriptedModel(lambda request: "$" if len(request.messages) > 1 else call("price", product="a"), name=name)
    agent = Agent(
        model,
        instructions=module["instructions"],
        tools=[module["price"], echo(name="sub", instructions=sub).as_tool()],
        middleware=[module["Guard"](limit), Compactor(ratio=ratio)],
        config=config,
    )
    given = {"agent": agent, "cases": cases("a"), "scorers": [names_a_price], "deps": Deps(tone, MagicMock())}
    return given | {"name": "v", "resume": True} | options


CHANGES = [
    ("instructions", lambda: version("Hello.", "Go away.")),
    ("instructions", lambda: version(sub="Guess.")),
    ("tools", lambda: version("[a-z]", "[a-f]")),
    ("tools", lambda: version("return 4", "return 5")),
    ("tools", lambda: version("product: str", "product: str | None")),
    ("models", lambda: version(name="other")),
    ("models", lambda: version(config=AgentConfig(temperature=1))),
    ("middleware", lambda: version(ratio=0.6)),
    ("middleware", lambda: version("limit + 1", "limit - 1")),
    ("middleware", lambda: version(limit=6)),
    ("deps", lambda: version(tone="cold")),
    ("cases", lambda: version(cases=[{"id": "a", "input": "a", "expected": 1}])),
    ("repeats", lambda: version(repeats=2)),
]


async def test_another_version_is_never_resumed_under_the_same_name():
    first = await evaluate(**(same := version()))
    for part, changed in CHANGES:
        with pytest.raises(ValueError, match=f"have changed: .*{part}"):
            await evaluate(**changed())
    for unchanged in (same, version(), version("calls = []", "\n\n# A comment.\ncalls = []")):
        assert (await evaluate(**unchanged)).results == first.results


async def test_another_address_on_one_server_is_another_version_but_another_key_is_not(server):
    def resumed(path, key):
        model = models.chat_completions_model("m", base_url=server.url + path, api_key=key)
        return evaluate(Agent(model), cases("a"), [names_a_price], name="v", resume=True)

    server.default = "$4"
    assert (await resumed("", "old")).results == (await resumed("", "new")).results
    with pytest.raises(ValueError, match="have changed: models"):
        await resumed("/canary", "old")


async def test_a_changed_scorer_scores_the_kept_runs_again():
    def above(least):
        def long(run):
            return len(run.output) > least

        return long

    agent = echo()
    assert (await evaluate(agent, cases("abc"), [above(1)], name="v")).means == {"long": 1}
    assert (await evaluate(agent, cases("abc"), [above(5)], name="v", resume=True)).means == {"long": 0}
    assert agent.models[0].asked == ["abc"]
    await evaluate(agent, cases("abc"), [above(1)], name="w")
    assert "the scorer long changed" in run("compare", ".evals/v", ".evals/w", status=2).stdout


async def test_a_failed_run_is_kept_so_that_going_on_does_not_flatter():
    agent = Agent(ScriptedModel([ModelFailure("content_filter")]))
    for _ in range(2):
        report = await evaluate(agent, cases("$"), [names_a_price], name="v", resume=True)
        assert report.means == {"names_a_price": 0}


async def test_a_name_that_is_used_again_starts_afresh_and_loses_nothing():
    await evaluate(echo(), cases("old"), [names_a_price], name="v")
    report = await evaluate(echo(), cases("new"), [names_a_price], name="v")
    (earlier,) = Path(".evals/.earlier").glob("v-*")
    assert (stored(), stored(earlier)) == (["new"], ["old"]) and str(earlier) in str(report)


async def test_a_folder_of_other_things_is_left_alone():
    Path("docs").mkdir()
    Path("docs/a.md").touch()
    with pytest.raises(ValueError, match="something other than an evaluation"):
        await evaluate(echo(), cases("a"), [names_a_price], name="docs", directory=".")
    assert [path.name for path in Path("docs").iterdir()] == ["a.md"]
