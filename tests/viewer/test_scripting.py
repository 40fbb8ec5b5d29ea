"""`agent_trace.load`, and the `list` and `show` commands."""

import dataclasses
import gc
import gzip
import json
import os

import pytest

import agent_trace
from tests.viewer.driving import listed, run, shown
from tests.viewer.recording import Recording, conversation, greeting, said, set_attributes, trip


def test_a_run(save):
    recording = trip()
    set_attributes(recording.spans[0], {"tenant": "acme"})
    (found,) = agent_trace.load(save(recording))
    assert (found.trace_id, found.agent, found.status) == (recording.trace_id, "planner", "recovered")
    assert (found.input, found.output, found.duration, found.scores) == ("Plan a trip.", "Go in May.", 1.0, {})
    assert (found.usage.input_tokens, found.usage.cost) == (600, pytest.approx(0.0066))
    assert [(call.name, call.arguments, call.result, call.ok) for call in found.tool_calls] == [
        ("ask_scout", {"input": "Find hotels."}, "Hotel Água.", True),
        ("weather", {"city": "Lisbon"}, "The tool failed.", False),
        ("search", {"q": "hotels"}, "Água, 120 euros", True),
    ]
    assert [item.content for item in found.messages[:2]] == ["Be brief.", "Plan a trip."]
    assert (found.attributes["tenant"], found.attributes["service.name"]) == ("acme", "shop")
    assert found.findings[0].kind == "failure"


def test_a_run_is_read_only(save):
    (found,) = agent_trace.load(save(trip()))
    with pytest.raises(dataclasses.FrozenInstanceError):
        found.status = "ok"
    found.messages.clear()
    assert found.messages


def test_what_was_not_recorded_or_not_given_is_none(save):
    silent, failed = agent_trace.load(save(trip(capture=False)), save(greeting(at=9, error="auth")))
    assert (silent.input, silent.output, silent.messages, silent.tool_calls[0].arguments) == (None, None, [], None)
    assert (failed.output, failed.error) == (None, "auth: it broke")


def test_input_and_output_are_whole_where_the_agents_span_has_only_previews(save):
    recording, long = Recording(), "word " * 2000
    agent = recording.agent("clerk", 0, 9, long + "?")
    agent.chat(0, 9, long + ".")
    cut = ["gen_ai.input.messages", "gen_ai.output.messages"]
    set_attributes(agent.span, {cut[1]: said("assistant", "word"), "spanwise.truncated": cut})
    path = save(recording)
    assert (shown(path)["input"], shown(path)["output"]) == (long + "?", long + ".")
    (row,) = listed(path)
    assert row.keys() == {*shown(path), "shortened"}
    assert (len(row["output"]), row["shortened"]) == (201, ["input", "output", "messages", "attributes"])


def test_the_answer_is_the_agents_when_middleware_changed_it_and_none_when_it_paused(save):
    recording = greeting()
    set_attributes(recording.spans[0], {"gen_ai.output.messages": said("assistant", "Redacted.")})
    assert shown(save(recording))["output"] == "Redacted."
    set_attributes(recording.spans[0], {"gen_ai.response.finish_reasons": ["approval"]})
    assert shown(save(recording))["output"] is None


def test_load_filters_warns_and_refuses(save, tmp_path):
    path = save(trip().lines() + "junk\n" + greeting(at=9).lines())
    with pytest.warns(UserWarning, match="skipped 1 record"):
        assert [each.agent for each in agent_trace.load(path, where="-tool:search")] == ["greeter"]
    with pytest.raises(agent_trace.ViewerError, match="not a status"):
        agent_trace.load(path, where="status:failed")
    with pytest.raises(agent_trace.ViewerError, match="no such file"):
        agent_trace.load(tmp_path / "missing")


def test_loading_again_and_again_leaves_no_files_open(save):
    def open_after(loads):
        for _ in range(loads):
            assert agent_trace.load(path)[0].output == "Hi."
        gc.collect()
        return len(os.listdir("/dev/fd"))

    path = save(greeting())
    assert open_after(20) >= open_after(20)


def test_the_list_has_one_row_for_each_trace_with_a_failed_ones_error(save):
    first = trip()
    header, *rows = run("list", save(first), save(greeting(at=9, error="auth"))).stdout.splitlines()
    assert header.split() == ["trace", "started", "status", "name", "time", "tokens", "cost", "input"]
    assert rows[0].startswith(first.trace_id[:12]) and rows[0].endswith("660   $0.0066  Plan a trip.")
    assert rows[1].endswith("Hello there. · ✗ auth: it broke")


def test_one_span(save):
    recording = trip()
    path, call = save(recording), recording.named("chat mini")[-1]["spanId"]
    assert call in run("tree", path, "--ids").stdout
    found = shown(path, "--span", call.upper())
    assert (found["instructions"], found["response"][0]["content"]) == ("Be brief.", "Go in May.")
    assert (len(found["request"]), found["attributes"]["gen_ai.request.model"]) == (5, "mini")
    failed = shown(path, "--span", recording.named("execute_tool weather")[0]["spanId"])
    assert (failed["arguments"], failed["error"]["stack"]) == ({"city": "Lisbon"}, "in app.py")
    assert "no span id starts" in run("show", path, "--span", "ffff", status=2).stderr
    assert "choose one with --trace" in run("show", path, save(greeting()), status=2).stderr


def test_a_value_that_json_lacks_still_gives_valid_json(save):
    recording = greeting()
    set_attributes(recording.spans[0], {"ratio": float("nan")})
    output = run("show", save(recording), "--json").stdout
    assert json.loads(output, parse_constant=pytest.fail)["attributes"]["ratio"] == "NaN"


def test_a_conversation(save):
    runs = conversation(["First?", "Second?"]) + conversation(["Other?"], "chat-2", at=500)
    path = save("".join(each.lines() for each in runs))
    output = run("show", path, "--where", "conversation:chat-1", "--conversation").stdout
    quoted = [line[2:] for line in output.splitlines() if line.startswith("▎")]
    assert quoted == ["Be brief.", "First?", "Answer 1.", "Second?", "Answer 2."]
    assert [each["input"] for each in shown(path, "--trace", "last", "--conversation")] == ["First?", "Second?"]
    run("show", path, "--conversation", status=2)


def test_loads_reads_bytes_as_load_reads_a_file(save):
    path = save(trip().score("good", 1).lines() + greeting(at=5).lines())
    for data in (path.read_bytes(), gzip.compress(path.read_bytes())):
        (held,), (read,) = agent_trace.loads(data, where="score:good"), agent_trace.load(path, where="score:good")
        assert (held.messages, held.tool_calls, held.scores) == (read.messages, read.tool_calls, {"good": 1})
    with pytest.raises(agent_trace.ViewerError, match="no traces"):
        agent_trace.loads(b"")
