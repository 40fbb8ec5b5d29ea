import json
from itertools import pairwise

import pytest

from tests.viewer.driving import replay, run
from tests.viewer.recording import Recording, greeting, set_attributes, trip


def test_the_fixture_is_built_from_message_spans_not_previews(save):
    recording = trip()
    fixture = replay(save(recording))
    (planner,) = fixture.pop("runs")
    assert fixture == {"format": "spanwise-replay", "version": 2, "trace_id": recording.trace_id, "source": "spanwise"}
    failed, fallback, last = planner["calls"]
    assert failed == {
        "provider": "acme",
        "model": "large",
        "reason": "first_try",
        "instructions": "Be brief.",
        "tools": [{"name": "search", "description": "Finds.", "parameters": {}}],
        "kept": 0,
        "messages": [{"type": "input_text", "content": "Plan a trip."}],
        "error": {"kind": "rate_limit", "message": "it broke", "status": 429},
    }
    assert (fallback["kept"], fallback["messages"], fallback.keys() & {"instructions", "tools"}) == (1, [], set())
    assert fallback["response"]["usage"] == {"input_tokens": 100, "output_tokens": 10, "cost": 0.0011}
    failure = {"type": "tool_result_text", "tool_use_id": "call2", "content": "The tool failed.", "is_error": True}
    assert (last["kept"], last["messages"][1]) == (3, failure)
    assert planner["tools"][1] == {"tool_use_id": "call2", "name": "weather", "result": [failure]}
    assert [run["agent"] for run in planner["tools"][0]["runs"]] == ["scout"]


def test_a_compacted_request_files_and_a_tool_that_ends_the_run(save):
    recording, call = Recording(), ("c1", "draw", {})
    agent = recording.agent("artist", 0, 50, "Draw.")
    file = {"type": "file", "modality": "image", "mime_type": "image/png", "file_id": "sha256:ab", "size": 3}
    agent.message("input_file", agent.span, 0, "user", file)
    agent.chat(0, 10, "Hm.")
    agent.history = []
    agent.message("context_summary", agent.span, 10, "user", {"type": "text", "content": "So far."})
    agent.chat(10, 20, calls=[call])
    set_attributes(agent.tool(call, 20, 30, file), {"spanwise.tool.ends_run": True})
    (artist,) = replay(save(recording))["runs"]
    first, second = artist["calls"]
    assert first["messages"][1] == {"type": "input_file", "kind": "image/png", "content": "sha256:ab"}
    assert (second["kept"], second["messages"]) == (0, [{"type": "context_summary", "content": "So far."}])
    result = {"type": "tool_result_file", "tool_use_id": "c1", "kind": "image/png", "content": "sha256:ab"}
    assert artist["tools"] == [{"tool_use_id": "c1", "name": "draw", "result": [result], "ends_run": True}]


def test_an_agent_that_middleware_started_is_listed_under_its_run(save):
    recording = greeting()
    recording.agent("guard", 0, 5, "Safe?", recording.spans[0]).chat(0, 5, "Yes.")
    (greeter,) = replay(save(recording))["runs"]
    assert [run["agent"] for run in greeter["runs"]] == ["guard"]


def cut(name, attribute):
    return lambda recording: set_attributes(recording.named(name)[0], {"spanwise.truncated": [attribute]})


def lose(name, index=0):
    return lambda recording: recording.spans.remove(recording.named(name)[index])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (cut("message input_text", "spanwise.message.content"), "input_text in planner was cut"),
        (cut("chat large", "gen_ai.system_instructions"), "gen_ai.system_instructions of large in planner was cut"),
        (cut("chat mini", "gen_ai.tool.definitions"), "gen_ai.tool.definitions of mini in planner was cut"),
        (lose("chat large"), "gen_ai.system_instructions of mini in planner is missing"),
        (lose("message input_text"), "message spans of large in planner are missing"),
        (lose("message output_text", -1), "message spans of mini in planner are missing"),
        (lose("invoke_agent planner"), "is under no agent"),
        (lambda r: r.named("execute_tool search")[0].pop("endTimeUnixNano"), "search in scout is unfinished"),
        (lambda r: set_attributes(r.spans[0], {"spanwise.cancelled": True}), "planner was cancelled"),
    ],
)
def test_an_incomplete_trace_is_refused_with_its_cause(damage, cause, save):
    recording = trip()
    damage(recording)
    result = run("export", save(recording), "--format", "replay", status=2)
    assert cause in result.stderr
    assert result.stdout == ""


def test_a_trace_without_content_is_refused_with_the_way_to_capture_it(save):
    assert "capture_content=True" in run("export", save(trip(capture=False)), "--format", "replay", status=2).stderr


def test_another_sdks_messages_cut_by_an_attribute_limit_are_refused(save):
    recording = Recording()
    agent = recording.span("invoke_agent a", None, 0, 9, {"gen_ai.operation.name": "invoke_agent"})
    messages = json.dumps([{"role": "user", "content": "Hello"}])
    attributes = {
        "gen_ai.request.model": "m",
        "gen_ai.input.messages": messages[:-5],
        "gen_ai.output.messages": messages,
    }
    recording.span("chat", agent, 0, 9, attributes)
    assert "attribute limits" in run("export", save(recording), "--format", "replay", status=2).stderr


def test_one_trace_must_be_chosen(save):
    path = save(greeting().lines() + greeting(at=9, name="later").lines())
    assert "found 2 traces; choose one with --trace" in run("export", path, "--format", "replay", status=2).stderr
    assert replay(path, "--trace", "last")["runs"][0]["agent"] == "later"


def continued(turns=4):
    """A run, and then the same with each request listed as a continuation of the one before."""
    recording = Recording()
    agent = recording.agent("top", 0, 1000, "Go.")
    for turn in range(turns):
        agent.chat(10 * turn, 10 * turn + 5, f"Answer {turn}.")
    whole, calls = recording.lines(), recording.named("chat mini")
    for turn, (base, call) in enumerate(pairwise(calls), 1):
        listing = {"base_span": base["spanId"], "base_messages": turn, "messages": str(turn)}
        set_attributes(call, {f"spanwise.request.{key}": value for key, value in listing.items()})
    return whole, recording


def test_a_request_that_continues_another_is_rebuilt_whole(save):
    whole, recording = continued()
    assert replay(save(recording)) == replay(save(whole))


@pytest.mark.parametrize("damage", ["lost base", "own base", "too many"])
def test_a_request_whose_base_is_damaged_is_refused(damage, save):
    _, recording = continued()
    last = recording.named("chat mini")[-1]
    key, value = {
        "lost base": ("base_span", "f" * 16),
        "own base": ("base_span", last["spanId"]),
        "too many": ("base_messages", 10**12),
    }[damage]
    set_attributes(last, {f"spanwise.request.{key}": value})
    assert "are missing" in run("export", save(recording), "--format", "replay", status=2).stderr


def test_arguments_recorded_as_an_object_are_exported_compactly(save):
    _, answered, _ = replay(save(trip(city="Évora")))["runs"][0]["calls"]
    assert answered["response"]["items"][1]["content"] == '{"city":"Évora"}'
