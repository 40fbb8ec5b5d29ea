import os
import time

import pytest

from tests.viewer.driving import tree
from tests.viewer.recording import EPOCH, Recording, greeting, set_attributes, trip


def found(path):
    return {finding["kind"]: finding for finding in tree(path)["findings"]}


def looping(arguments, sizes=None):
    recording = Recording()
    agent = recording.agent("worker", 0, 100 * len(arguments), "Go.")
    for turn, each in enumerate(arguments):
        call = (f"c{turn}", "search", each)
        agent.chat(100 * turn, 100 * turn + 50, calls=[call], tokens=(sizes[turn] if sizes else 100 + 400 * turn, 5))
        agent.tool(call, 100 * turn + 50, 100 * turn + 100)
    return recording


def test_a_healthy_run_raises_no_alarm(save):
    trace = tree(save(looping([{"page": page} for page in range(12)] + [{"page": 0}])))
    assert trace["status"] == "ok"
    assert {finding["severity"] for finding in trace["findings"]} == {"info"}


def test_a_recovered_run_has_no_root_cause(save):
    assert {kind: finding["summary"] for kind, finding in found(save(trip())).items()} == {
        "failure": "weather in planner failed: TimeoutError: it broke",
        "retries": "50ms lost to 1 failed attempt: large in planner (rate_limit)",
        "slowest": "search in scout took 400ms, 40% of the run",
        "costliest": "mini in planner cost $0.0033, 50% of the run",
    }


def test_the_root_cause_is_the_deepest_failure_that_was_not_survived(save):
    recording = Recording()
    top = recording.agent("top", 0, 100, "Go.", error="ModelError")
    top.tool(("a", "flaky", {}), 0, 10, error="Survived")
    tool = top.tool(("b", "delegate", {}), 20, 100, error="ModelError")
    inner = recording.agent("inner", 20, 99, "Go.", tool, error="ModelError")
    inner.chat(20, 30, error="rate_limit")
    last = inner.chat(30, 98, model="spare", error="auth")
    trace = tree(save(recording))
    assert trace["status"] == "error"
    assert (trace["findings"][0]["kind"], trace["findings"][0]["span_id"]) == ("root_cause", last["spanId"])


def test_an_agent_that_failed_by_itself_is_its_own_root_cause(save):
    recording = Recording()
    agent = recording.agent("top", 0, 100, "Go.", error="MaxTurnsError")
    agent.tool(("a", "flaky", {}), 0, 10, error="Survived")
    agent.chat(10, 90, "More.")
    assert found(save(recording))["root_cause"]["span_id"] == agent.span["spanId"]


def test_time_lost_counts_waits_and_tool_retries_and_parallel_time_once(save):
    recording = Recording()
    agent = recording.agent("top", 0, 1000, "Go.")
    agent.chat(0, 100, error="server")
    recording.span("backoff", agent.span, 100, 300, {"spanwise.type": "custom"})
    agent.chat(300, 400, "Ok.", reason="retry")
    for name in "ab":
        agent.tool((name, name, {}), 400, 900, events=[("spanwise.tool.retry", 450, {})])
    assert found(save(recording))["retries"]["summary"].startswith("350ms lost to 3 failed attempts")


@pytest.mark.parametrize(
    ("started_ago", "touched_ago", "status", "summary"),
    [
        (3, 0, "running", None),
        (90, 0, "running", "waiting on slow in top for 1m30s"),
        (90, 70, "unfinished", "slow in top never finished; the process was last seen 20.0s into it"),
    ],
)
def test_where_a_run_is_stuck(started_ago, touched_ago, status, summary, save):
    now = int(time.time()) + 60 * (not touched_ago)  # in the future, so that a slow test cannot make it stale
    recording = Recording(at=(now - started_ago) * 1000 - EPOCH // 10**6)
    recording.agent("top", 0, None, "Go.").tool(("a", "slow", {}), 0, None)
    path = save(recording)
    os.utime(path, (now - touched_ago,) * 2)
    assert tree(path)["status"] == status
    assert found(path).get("stuck", {}).get("summary") == summary


def test_a_loop_is_seen_whatever_the_order_of_keys(save):
    recording = looping([{"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": 9}, {"a": 1, "b": 2}])
    assert "called 3 times with the same arguments" in found(save(recording))["repeated_call"]["summary"]


def test_runaway_context_points_at_the_turn_that_grew_most(save):
    recording = looping([{"n": n} for n in range(4)], sizes=[1000, 2000, 70_000, 71_000])
    assert found(save(recording))["context_growth"]["span_id"] == recording.named("chat mini")[2]["spanId"]


@pytest.mark.parametrize(("tool_error", "culprit"), [("KeyError", "top"), ("BudgetError", "last in top")])
def test_a_run_that_hit_its_own_limit_does_not_blame_its_last_tool(tool_error, culprit, save):
    recording = Recording()
    recording.agent("top", 0, 100, "Go.", error="BudgetError").tool(("a", "last", {}), 0, 99, error=tool_error)
    assert found(save(recording))["root_cause"]["summary"].startswith(f"{culprit} failed")


def test_a_repeated_failure_is_told_once_and_hides_no_other(save):
    recording = Recording()
    agent = recording.agent("top", 0, 100, "Go.")
    for number in range(7):
        agent.tool((f"c{number}", "flaky", {"n": number}), number, number + 1, error="KeyError")
    agent.tool(("d", "other", {}), 10, 20, error="OSError")
    assert [each["summary"] for each in tree(save(recording))["findings"] if each["kind"] == "failure"] == [
        "flaky in top failed 7 times: KeyError: it broke",
        "other in top failed: OSError: it broke",
    ]


def test_a_wait_can_be_the_slowest_step(save):
    recording = Recording()
    agent = recording.agent("top", 0, 1000, "Go.")
    agent.chat(0, 10, error="rate_limit")
    recording.span("backoff", agent.span, 10, 990, {"spanwise.type": "custom"})
    agent.chat(990, 1000, "Ok.", reason="retry")
    assert found(save(recording))["slowest"]["summary"] == "backoff in top took 980ms, 98% of the run"


def test_an_answer_that_was_cut_off(save):
    recording = greeting()
    set_attributes(recording.named("chat mini")[0], {"gen_ai.response.finish_reasons": ["length"]})
    assert found(save(recording))["cut_off"]["summary"].endswith("in greeter was stopped at the output token limit")


def test_a_pause_points_at_the_agent_that_asked(save):
    recording = trip()
    for name in ("planner", "scout"):
        set_attributes(recording.named(f"invoke_agent {name}")[0], {"gen_ai.response.finish_reasons": ["approval"]})
    paused = [each["summary"] for each in tree(save(recording))["findings"] if each["kind"] == "paused"]
    assert paused == ["scout in planner stopped to wait for a decision or a result"]
