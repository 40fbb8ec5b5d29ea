import json
import random

import pytest
from rich.cells import cell_len

from tests.viewer.driving import findings, run, stats, tree
from tests.viewer.recording import Recording, greeting, request, set_attributes, trip


def test_tokens_are_counted_once_and_credited_to_the_agent_that_spent_them(save):
    path = save(trip())
    found = stats(path)
    assert (found["input_tokens"], found["output_tokens"], found["cost"]) == (600, 60, 0.0066)
    assert (found["agents"], found["model_calls"], found["tool_calls"], found["error_spans"]) == (2, 5, 3, 2)
    assert {name: each["input_tokens"] for name, each in found["by_agent"].items()} == {"planner": 400, "scout": 200}
    assert next(s for s in tree(path)["spans"] if s["label"] == "ask_scout")["subtree"]["input_tokens"] == 200


def test_a_cost_that_leaves_calls_out_says_so(save):
    recording = trip()
    set_attributes(recording.named("chat mini")[0], {"spanwise.cost": None})
    path = save(recording)
    assert "at least $0.0055" in run("tree", path).stdout
    assert "$0.0055 · 1 call without a price" in run("stats", path).stdout


def test_percentiles(save):
    path = save("".join(greeting(end=ms).lines() for ms in range(1, 41)))
    agent = stats(path)["by_agent"]["greeter"]
    assert (agent["calls"], agent["p50_ms"], agent["p95_ms"]) == (40, 20, 38)
    assert "greeter 40 20ms 38ms 820ms 400 40 $0.0044" in " ".join(run("stats", path).stdout.split())


def test_the_printed_tree(save):
    lines = run("tree", save(trip()), "--no-messages").stdout.splitlines()
    assert lines[1] == "planner · recovered · 1.00s · 660 tokens · $0.0066"
    assert lines[4:13] == [
        "━━━━━━━━━━━━━━━━━━━━   1.00s     660  $0.0066  agent planner",
        "━                       50ms                   ├ model large #1 ✗ rate_limit: it broke",
        " ━━━                   140ms     110  $0.0011  ├ model mini #1 ↪ fallback",
        '    ━━━━━━━━━━━━       600ms     220  $0.0022  ├ tool ask_scout ∥ {"input": "Find hotels."}',
        "    ━━━━━━━━━━━━       570ms     220  $0.0022  │ └ agent scout",
        "    ━━                  80ms      55  $0.0006  │   ├ model mini #1",
        '      ━━━━━━━━         400ms                   │   ├ tool search {"q": "hotels"}',
        "              ━━        90ms     165  $0.0016  │   └ model mini #2",
        "    ━━                  90ms                   ├ tool weather ∥ ✗ TimeoutError: it broke",
    ]


def test_the_critical_path_leaves_out_the_faster_parallel_branch(save):
    steps = [span for span in tree(save(trip()))["spans"] if span["kind"] != "message"]
    assert [span["label"] for span in steps if not span["critical"]] == ["weather"]


def test_orphans_share_a_placeholder_and_the_trace_keeps_its_agents_name(save):
    recording = greeting()
    del recording.spans[0]
    recording.named("chat mini")[0]["attributes"].append(
        {"key": "gen_ai.agent.name", "value": {"stringValue": "greeter"}}
    )
    path = save(recording)
    trace = tree(path)
    assert [(span["kind"], span["depth"]) for span in trace["spans"]][:3] == [
        ("missing", 0),
        ("message", 1),
        ("model", 1),
    ]
    assert (trace["name"], stats(path)["spans"], stats(path)["unfinished_spans"]) == ("greeter", 3, 0)


@pytest.mark.parametrize("finished_first", [True, False])
def test_a_finished_span_replaces_its_unfinished_record(finished_first, save):
    recording = greeting()
    unfinished = {key: value for key, value in recording.spans[0].items() if key != "endTimeUnixNano"}
    paths = [save(recording), save(json.dumps(request([unfinished])))]
    found = stats(*(paths if finished_first else paths[::-1]))
    assert (found["spans"], found["unfinished_spans"]) == (4, 0)


def test_any_shape_shows_each_span_once_and_conserves_tokens(save):
    """Parents are random, so there are cycles, self-parents and orphans; so are times, so clocks are skewed."""
    generator = random.Random(11)
    for _ in range(40):
        recording = Recording()
        for _ in range(generator.randrange(1, 25)):
            kind = generator.choice(["agent", "model", "tool", "custom"])
            attributes = {"spanwise.type": kind, "gen_ai.usage.input_tokens": 3 if kind == "model" else None}
            end = generator.choice([None, *range(0, 90, 9)])
            recording.span(kind, None, generator.randrange(99), end, attributes, end and generator.choice([None, "E"]))
        ids = [span["spanId"] for span in recording.spans]
        for span in recording.spans:
            span["parentSpanId"] = generator.choice([*ids, "", "f" * 16])
        path = save(recording)
        spans = tree(path)["spans"]
        assert sorted(span["span_id"] for span in spans if span["kind"] != "missing") == ids
        assert all(span["duration_ms"] >= 0 for span in spans)
        total = 3 * len(recording.named("model"))
        assert sum(span["own"].get("input_tokens", 0) for span in spans) == total
        assert sum(span["subtree"].get("input_tokens", 0) for span in spans if not span["depth"]) == total
        run("diff", path, path, status=0)
        assert "# Trace of" in run("export", path, "--format", "markdown").stdout


def test_a_very_deep_tree(save):
    recording, parent = Recording(), None
    for depth in range(3000):
        parent = recording.span(f"level {depth}", parent, depth, 9000 - depth, {"spanwise.type": "agent"})
    path = save(recording)
    lines = run("tree", path).stdout.splitlines()
    assert "2999…" in lines[-1]
    assert max(map(len, lines)) < 130
    assert "Same behaviour in 3,000 steps" in run("diff", path, path).stdout


def test_a_tools_row_shows_its_arguments_without_escapes(save):
    recording = Recording()
    recording.agent("top", 0, 10, "Go.").tool(("a", "weather", {"city": "Évora"}), 0, 10)
    assert 'tool weather {"city": "Évora"}' in run("tree", save(recording)).stdout


def test_a_tools_own_time_is_apart_from_its_sub_agents(save):
    tools = stats(save(trip()))["by_tool"]
    assert {name: (each["total_ms"], each["own_ms"]) for name, each in tools.items()} == {
        "search": (400, 400),
        "weather": (90, 90),
        "ask_scout": (600, 30),
    }
    assert list(tools) == ["search", "weather", "ask_scout"]


def test_columns_line_up_after_wide_characters(save):
    recording = Recording()
    agent = recording.agent("top", 0, 10, "Go.")
    for name in ("天気を調べる", "weather"):
        agent.tool((name, name, {}), 0, 10)
    header, *rows = run("stats", save(recording)).stdout.splitlines()[-3:]
    assert [cell_len(row) for row in rows] == [cell_len(header)] * 2


def test_a_total_that_leaves_a_call_out_says_so(save):
    recording = trip()
    unreported = dict.fromkeys(("gen_ai.usage.input_tokens", "gen_ai.usage.output_tokens", "spanwise.cost"))
    set_attributes(recording.named("chat mini")[0], unreported)
    path = save(recording)
    assert "at least 550 tokens" in run("tree", path).stdout
    assert findings(path)["incomplete"].endswith("reported no usage (1 span)")
    assert not stats(path)["complete"] and stats(save(trip()))["complete"]


@pytest.mark.parametrize("side", ["input", "output"])
def test_a_call_that_reported_only_one_side_makes_the_total_incomplete(side, save):
    recording = trip()
    set_attributes(recording.named("chat mini")[0], {f"gen_ai.usage.{side}_tokens": None})
    assert not stats(save(recording))["complete"]


def test_a_skipped_record_makes_the_totals_incomplete(save):
    found = stats(save(trip().lines().replace('"name": "chat mini"', '"name": 5', 1)))
    assert (found["model_calls"], found["complete"]) == (4, False)
    assert "skipped 1 record" in found["notes"][0]


def test_a_cost_that_leaves_calls_out_is_marked_wherever_it_appears(save):
    whole, partial = trip().score("good", 1), trip().score("good", 1)
    set_attributes(partial.named("chat mini")[0], {"spanwise.cost": None})
    before, after = save(whole), save(partial)
    assert " 660  $0.0055+ " in run("list", after).stdout and "+" not in run("list", before).stdout
    assert "no price" in findings(after)["incomplete"]
    assert not stats(after)["complete"]
    assert run("diff", before, after).stdout.endswith("cost $0.0066 → $0.0055+\n")
    assert json.loads(run("compare", before, after, "--json").stdout)["after"]["cost"] is None


@pytest.mark.parametrize(("errors", "status"), [((None, "Timeout"), "error"), (("Timeout", None), "recovered")])
def test_without_an_agent_or_a_root_the_last_span_decides_the_outcome(errors, status, save):
    recording, remote_caller = Recording(), {"spanId": "f" * 16}
    for start, error in enumerate(errors):
        recording.span("chat", remote_caller, start, start + 1, {"gen_ai.operation.name": "chat"}, error)
    path = save(recording)
    assert (tree(path)["status"], "root_cause" in findings(path)) == (status, status == "error")


@pytest.mark.parametrize("code", [2, "2", "STATUS_CODE_ERROR", "Error", "StatusCode.ERROR"])
def test_any_spelling_of_an_error_status_is_a_failure(code, save):
    recording = greeting()
    recording.spans[0]["status"] = {"code": code}
    assert tree(save(recording))["status"] == "error"
