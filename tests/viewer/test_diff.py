import json
import random
import uuid

import pytest

from tests.viewer.driving import run
from tests.viewer.recording import Recording, conversation, greeting, said, set_attributes, trip


def test_ids_timings_and_scheduling_do_not_count(save):
    assert "Same behaviour in 10 steps" in run("diff", save(trip()), save(trip(at=999, ids="x", swap=True))).stdout


def test_what_replay_changes_does_not_count(save):
    recorded, replayed = trip(), trip()
    recorded.span("backoff", recorded.spans[0], 60, 60, {"spanwise.type": "custom"})
    recorded.span("query", recorded.named("execute_tool search")[0], 310, 320, {"spanwise.type": "custom"})
    set_attributes(replayed.named("execute_tool weather")[0], {"error.type": "ToolError"})
    run("diff", save(recorded), save(replayed.lines().replace("it broke", "as recorded")), status=0)


def test_a_tool_answered_from_a_recording_need_not_run_its_agents(save):
    replayed = trip()
    del replayed.spans[replayed.spans.index(replayed.named("invoke_agent scout")[0]) : -2]
    assert "1 tool answered alike without running" in run("diff", save(trip()), save(replayed)).stdout
    run("diff", save(trip()), save(replayed.lines().replace("Hotel ", "Motel ")), status=1)


@pytest.mark.parametrize(
    ("change", "divergence", "lines"),
    [
        (
            {"answer": "Stay home."},
            "call 3: answer changed",
            ["- output_text: Go in May.", "+ output_text: Stay home."],
        ),
        ({"city": "Porto"}, "call 2: answer changed", ["~   tool weather", '+   "city": "Porto"']),
        ({"instructions": "Be kind."}, "large in planner, call 1: instructions changed", ["+ Be kind."]),
    ],
)
def test_a_change_is_found_at_its_first_step(change, divergence, lines, save):
    output = run("diff", save(trip()), save(trip(**change)), status=1).stdout
    assert divergence in next(line for line in output.splitlines() if line.startswith("First divergence"))
    assert all(line in output for line in lines)


def fan_out(generator, results):
    """One agent called several times at once, each scheduled at random."""
    recording = Recording()
    top = recording.agent("top", 0, 900, "Go.")
    calls = [(f"id{generator.random()}", "ask", {"input": topic}) for topic in results]
    top.chat(0, 10, calls=calls)
    for call, result in zip(calls, results.values(), strict=True):
        start = generator.randrange(10, 400)
        tool = top.tool(call, start, start + 100, result)
        recording.agent("helper", start, start + 99, call[2]["input"], tool).chat(start, start + 99, result)
    top.chat(800, 900, "Done.")
    return recording


def test_any_schedule_is_equal_and_any_swap_of_answers_is_not(save):
    generator, results = random.Random(3), {"a": "1", "b": "2", "c": "3"}
    base = save(fan_out(generator, results))
    for _ in range(10):
        run("diff", base, save(fan_out(generator, results)), status=0)
        output = run("diff", base, save(fan_out(generator, results | {"a": "2", "b": "1"})), status=1).stdout
        assert "First divergence: model mini in helper, call 1: answer changed" in output


def test_added_and_removed_steps_and_the_change_in_figures(save):
    generator = random.Random(3)
    fewer, more = save(fan_out(generator, {"a": "1"})), save(fan_out(generator, {"a": "1", "b": "2"}))
    output = run("diff", fewer, more, status=1).stdout
    assert "+   tool ask\n+     agent helper\n+       model mini" in output
    assert "tokens 330 → 440 (+33%) · cost $0.0033 → $0.0044 (+33%)" in output
    document = json.loads(run("diff", more, fewer, "--json", status=1).stdout)
    assert [each["kind"] for each in document["differences"] if each["state"] == "removed"] == [
        "tool",
        "agent",
        "model",
    ]


def test_a_renamed_agent_is_still_aligned(save):
    output = run("diff", save(greeting()), save(greeting(name="host")), status=1).stdout
    assert "agent greeter: name changed\n1 changed" in output


def test_another_kind_of_failure_differs(save):
    assert (
        "- error · auth" in run("diff", save(greeting(error="auth")), save(greeting(error="server")), status=1).stdout
    )


def test_a_change_deep_in_a_long_line_is_shown(save):
    before, after = (save(greeting(question="word " * 500 + end)) for end in ("left", "right"))
    assert "word right" in run("diff", before, after, status=1).stdout


def test_without_content_it_says_that_only_steps_were_compared(save):
    output = run("diff", save(trip(capture=False)), save(trip(answer="Other."))).stdout
    assert "names and outcomes only for 8 steps without content" in output
    assert "Same behaviour" not in output


def ordering(question, order, receipt):
    recording, call = Recording(), ("a", "cancel", {"order": order})
    agent = recording.agent("clerk", 0, 30, question)
    agent.chat(0, 10, calls=[call])
    agent.tool(call, 10, 20, f"Receipt {receipt}.")
    agent.chat(20, 30, "Done.")
    return recording


def test_ids_that_a_run_made_do_not_count_but_those_it_was_given_do(save):
    first, second, receipt, other_receipt = (str(uuid.UUID(int=number)) for number in range(4))
    question = f"Cancel {first}, not {second}."
    base = save(ordering(question, first, receipt))
    assert "2 ids that only one run has" in run("diff", base, save(ordering(question, first, other_receipt))).stdout
    run("diff", base, save(ordering(question, second, receipt)), status=1)
    run("diff", save(greeting(question=first)), save(greeting(question=second)), status=1)


def test_in_an_unknown_dialect_what_looks_like_content_is_compared(save):
    def unknown(answer):
        recording = Recording()
        attributes = {"acme.prompt": "Hi?", "acme.completion": answer, "acme.response_id": recording.trace_id}
        recording.span("ask", None, 0, 9, attributes)
        return save(recording)

    assert "+ acme.completion: No." in run("diff", unknown("Yes."), unknown("No."), status=1).stdout
    same = json.loads(run("diff", unknown("Yes."), unknown("Yes."), "--json").stdout)
    assert not same["compared_content"] and "dialect that is not known" in same["not_compared"][0]


def test_content_that_only_some_steps_have_is_still_compared(save):
    before, after = trip(capture=False), trip(capture=False)
    for recording, city in ((before, "Lisbon"), (after, "Porto")):
        set_attributes(recording.named("execute_tool weather")[0], {"gen_ai.tool.call.arguments": city})
    assert "arguments changed" in run("diff", save(before), save(after), status=1).stdout


def test_choosing_traces_in_one_file(save):
    first = greeting()
    path = save(first.lines() + greeting(at=9, question="Bye.").lines())
    assert "prompt changed" in run("diff", f"{path}@{first.trace_id[:8]}", f"{path}@last", status=1).stdout
    assert f"choose one with {path}@ID" in run("diff", path, path, status=2).stderr


def test_an_answer_that_middleware_changed_differs(save):
    edited = greeting()
    set_attributes(edited.spans[0], {"gen_ai.output.messages": said("assistant", "Redacted.")})
    output = run("diff", save(greeting()), save(edited), status=1).stdout
    assert "agent greeter: answer changed" in output and "+ Redacted." in output


def test_an_id_that_the_user_gave_in_an_earlier_turn_counts(save):
    before, after = (save(conversation([f"My order is {uuid.UUID(int=n)}.", "Cancel it."])[1]) for n in (1, 2))
    run("diff", before, after, status=1)


def test_runs_are_not_called_the_same_unless_all_was_compared(save):
    def same(before, after):
        return json.loads(run("diff", save(before), save(after), "--json").stdout)["same"]

    yes, no = Recording(), Recording()
    yes.span("ask", None, 0, 9, {"acme.reply": "Yes."})
    no.span("ask", None, 0, 9, {"acme.reply": "No."})
    assert "Same behaviour" not in run("diff", save(yes), save(no)).stdout
    assert same(yes, no) is None
    assert same(trip(capture=False), trip(answer="Other.")) is None
    assert same(trip(), trip()) is True
