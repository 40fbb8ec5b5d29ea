"""Scoring traces that are on disk, of any SDK."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

import agent_trace
from spanwise import Budget, register_global_tracer
from spanwise.evals import evaluate, score
from spanwise.tracing.directory import DirectoryProcessor
from tests.evals.shop import cases, echo, names_a_price
from tests.viewer.driving import listed, run
from tests.viewer.recording import Recording, greeting, set_attributes, trip


def answers(run):
    return bool(run.output)


async def test_what_cannot_be_scored_is_counted_and_fails_the_gate():
    Path("traces").mkdir()
    request, cancelled = Recording(at=40), greeting(at=30)
    request.span("GET /v1/conversations/{id}", None, 0, 1)
    set_attributes(cancelled.spans[0], {"spanwise.cancelled": True})
    for recording in (greeting(), greeting(at=10, error="server"), trip(at=20, capture=False), cancelled, request):
        recording.write("traces/spans.jsonl")
    report = await score("traces", [answers])
    assert (report.means, report.not_scored) == ({"answers": 0.5}, {"answers": 2})
    assert "The trace has no content." in str(report) and "no agent or model call: 1" in str(report)
    assert [each.scores for each in agent_trace.load("traces")] == [*({"answers": v} for v in (1, 0, None, None)), {}]
    with pytest.raises(AssertionError, match="not scored in 2 of 4"):
        report.assert_at_least(answers=0)
    (await score("traces", [answers], where="agent:greeter status:ok")).assert_at_least(answers=1)


async def test_ordinary_traces_that_a_scorer_did_not_reach_are_no_pass_in_a_comparison():
    for folder, where in (("a", None), ("b", "tea")):
        Path(folder).mkdir()
        Path(folder, "spans.jsonl").write_text(greeting(question="Tea?").lines() + greeting(question="Milk?").lines())
        await score(folder, [answers], where=where)
    assert "answers is not scored in 1 run of B" in run("compare", "a", "b", status=2).stdout


async def test_runs_that_this_process_has_just_made_are_scored(capture):
    unregister = register_global_tracer(DirectoryProcessor(Path("traces").absolute()))
    await echo().run("$4")
    try:
        (await score("traces", [names_a_price])).assert_at_least(names_a_price=1)
    finally:
        unregister()


async def test_an_ordinary_runs_answer_is_never_text_that_its_caller_did_not_get(capture):
    class Guard:
        def after_model(self, ctx, response):
            response.items[:] = [item.replace(content=item.content.replace("SECRET", "")) for item in response.items]

        async def after_agent(self, ctx, result):
            await ctx.generate("Give it a title.")

    long = "Long. " * 1000
    unregister = register_global_tracer(DirectoryProcessor(Path("traces").absolute()))
    for question in (long, f"SECRET{long}", "SECRET"):
        await echo(middleware=[Guard()]).run(question)
    unregister()
    whole, edited, removed = (each.output for each in agent_trace.load("traces"))
    assert (whole, edited, removed) == (long, long, "")


async def test_scoring_an_evaluation_that_was_stopped_is_no_pass():
    await evaluate(echo(), cases("a", "b", "c"), [answers], name="v", concurrency=1, budget=Budget(model_calls=1))
    with pytest.raises(AssertionError, match="2 runs are unfinished"):
        (await score(".evals/v", [answers])).assert_at_least(answers=1)


async def test_a_file_is_left_as_it_was_and_the_gates_command_still_finds_its_scores():
    wanted = greeting()
    before = (wanted.lines() + trip().lines()).encode()
    Path("my spans.jsonl").write_bytes(before)
    report = await score("my spans.jsonl", [names_a_price], where="agent:greeter")
    with pytest.raises(AssertionError) as failure:
        report.assert_at_least(names_a_price=1)
    (opened,) = listed(*shlex.split(str(failure.value).splitlines()[1])[1:])
    assert (opened["trace_id"], opened["scores"]) == (wanted.trace_id, {"names_a_price": 0})
    assert Path("my spans.jsonl").read_bytes() == before


@pytest.mark.parametrize(
    ("paths", "where", "message"),
    [
        ([], None, "one path"),
        ("gone", None, "no such file"),
        ("a.jsonl", "agent:x", "matches"),
        ("a.jsonl", "x:", "term"),
    ],
)
async def test_nothing_to_score_is_an_error(paths, where, message):
    greeting().write("a.jsonl")
    with pytest.raises(ValueError, match=message):
        await score(paths, [answers], where=where)


FRAMEWORKS = ["langgraph-openllmetry", "openai-agents-openinference", "pydantic-ai", "strands"]


async def test_one_scorer_scores_other_frameworks_traces(shared_data):
    def tool_success(run):
        assert run.input and run.output
        return sum(call.ok for call in run.tool_calls) / len(run.tool_calls)

    paths = [shared_data / "traces" / f"{name}.otlp.jsonl" for name in FRAMEWORKS]
    report = await score(paths, [tool_success], directory="scores")
    assert report.not_scored == {"tool_success": 0} and len(report.results) == len(FRAMEWORKS)
    for path in paths:
        # Counted by another route: the totals, which tests/viewer holds to what each recording really did.
        tools = json.loads(run("stats", path, "--json").stdout)["by_tool"].values()
        share = 1 - sum(each["errors"] for each in tools) / sum(each["calls"] for each in tools)
        assert agent_trace.load(path, "scores")[0].scores == {"tool_success": pytest.approx(share)} and 0 < share < 1


async def test_every_frameworks_traces_become_cases_that_run(shared_data):
    shutil.copytree(shared_data / "framework-traces", "traces", ignore=shutil.ignore_patterns("expected.json"))
    exported = run("export", "traces", "--format", "dataset")
    Path("cases.jsonl").write_text(exported.stdout)
    report = await evaluate(echo(), "cases.jsonl", [answers], name="v")
    asked = {each.trace_id: each.input for each in agent_trace.load("traces")}
    assert {each.case.id: each.output for each in agent_trace.load(".evals/v")} == asked and report.means[
        "answers"
    ] == 1
    assert any(isinstance(json.loads(line)["input"], list) for line in exported.stdout.splitlines())
