"""Datasets as people save them, and traces as datasets."""

import json
from pathlib import Path

import pytest

from spanwise import Agent, ContextSummary, InputFile, InputText, load_history, register_global_tracer
from spanwise.evals import evaluate
from spanwise.testing import ScriptedModel, call
from spanwise.tracing.directory import DirectoryProcessor
from tests.evals.shop import echo, model_of, names_a_price
from tests.viewer.driving import run

ROWS = [{"id": "a", "input": "Olá\u2028$4", "expected": [1]}, {"input": [{"type": "input_text", "content": "b"}]}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
SAVED = {
    "plain": "\n".join(LINES) + "\n",
    "on Windows": "\ufeff" + "\r\n".join(LINES),
    "two such files joined": "".join(f"\ufeff{line}\r\n" for line in LINES),
    "with blank lines": "\n \n" + "\n\n".join(LINES) + "\n\n",
    "pretty-printed": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "as an array": json.dumps(ROWS, indent=2),
    "with commas": ",\n".join(LINES) + ",",
    "with capitals": "\n".join(json.dumps({key.title(): value for key, value in row.items()}) for row in ROWS),
    "with nulls": "\n".join(json.dumps(dict.fromkeys(("id", "expected", "metadata")) | row) for row in ROWS),
}


@pytest.mark.parametrize("how", SAVED)
async def test_a_file_gives_the_same_cases_however_it_was_saved(how):
    seen = []

    def note(run, case):
        seen.append((run.output, case))
        return 1

    Path("cases.jsonl").write_bytes(SAVED[how].encode())
    for given in (ROWS, "cases.jsonl"):
        await evaluate(echo(), given, [note], name="v", concurrency=1)
    assert seen[:2] == seen[2:] and seen[0] == ("Olá\u2028$4", ROWS[0] | {"metadata": {}})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"input": "b"', "not valid JSON"),
        ("{'input': 'b'}", "not valid JSON"),
        ("input,expected", "not valid JSON"),
        ('{"input": "b", "input": "c"}', "'input' twice"),
        ('{"input": "b", "Input": "c"}', "two spellings"),
        ('"b"', "must be an object"),
        ('{"input": "b", "expected_output": "c"}', "'expected_output'"),
        ('{"expected": "c"}', "needs an input"),
        ('{"input": " "}', "empty"),
        ('{"input": [{"role": "user", "content": "b"}]}', "input_text"),
        ('{"input": [{"type": "output_text", "content": "b"}]}', "ends with the model's own output_text"),
        ('{"input": [{"type": "input_file", "kind": "image/png", "content": "data:;base64,a"}]}', "base64"),
        ('{"input": "a"}', "same input and expected value as line 1"),
        ('{"input": "b", "id": true}', "id must be"),
        ('{"input": "b", "metadata": 3}', "metadata must be"),
        ('{"input": "b", "expected": "\\ud800"}', "surrogate"),
        ('{"input": "b", "expected": ' + "[" * 10**6 + "]" * 10**6 + "}", "while decoding a JSON array"),
    ],
    ids=lambda value: value[:40],
)
async def test_a_bad_line_is_named_before_any_model_is_called(line, message):
    Path("cases.jsonl").write_text(f'{{"input": "a"}}\n\n{line}\n{{"input": "z"}}\n')
    agent = echo()
    with pytest.raises(ValueError, match=f"Line 3 of cases.jsonl .*{message}"):
        await evaluate(agent, "cases.jsonl", [names_a_price], name="v")
    assert not agent.models[0].asked


@pytest.mark.parametrize(
    ("content", "message"),
    [(LINES[0].encode("utf-16"), "not UTF-8"), (b" \n", "no cases"), (json.dumps(ROWS)[:-1].encode(), "Line 1")],
)
async def test_a_file_that_cannot_be_read_whole_is_refused(content, message):
    Path("cases.jsonl").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        await evaluate(echo(), "cases.jsonl", [names_a_price], name="v")


async def test_a_case_with_turns_calls_and_a_file_reaches_the_model_and_keeps_its_id_between_releases():
    rows = [
        {"type": "input_text", "content": "Tea?"},
        {"type": "tool_use", "tool_use_id": "1", "name": "price", "content": "{}"},
        {"type": "tool_result_text", "tool_use_id": "1", "content": "$4"},
        {"type": "output_text", "content": "It is $4."},
        {"type": "input_file", "kind": "image/png", "content": "data:image/png;base64,YQ=="},
        {"type": "input_text", "content": "And this?"},
    ]
    Path("cases.jsonl").write_text(json.dumps({"input": rows, "expected": {"price": 5}}))
    model = ScriptedModel(["$5"])
    report = await evaluate(Agent(model), "cases.jsonl", [names_a_price], name="v")
    assert list(model.requests[0].messages) == load_history(json.dumps(rows))
    assert report.results[0].case_id == "4c156da24ea9"


async def test_an_exported_case_asks_what_its_run_was_asked(capture):
    class Hint:
        def before_model(self, ctx, messages, tools):
            messages.append(InputText("A hint."))
            requests.append((ctx.agent_name, list(messages)))

    requests, long = [], "When? " * 2000
    billing = Agent(model_of(lambda text: "Soon.", reasoning="Hm."), name="billing")
    triage = Agent(model_of(lambda text: call("transfer_to_billing")), handoffs=[billing], middleware=[Hint()])
    unregister = register_global_tracer(DirectoryProcessor(Path("traces").absolute()))
    first = await triage.run("Refund me.")
    await triage.run([*first.history, InputText(long)])
    await triage.run([InputText("Look."), InputFile.from_bytes(b"a", "image/png")])
    unregister()
    exported = run("export", "traces", "--format", "dataset")
    assert "left out 1 trace: a trace does not hold the bytes of a file" in exported.stderr
    assert json.loads(exported.stdout.splitlines()[0]) == {
        "id": first.trace_id,
        "input": "Refund me.",
        "metadata": {"output": "Soon."},
    }
    Path("cases.jsonl").write_text(exported.stdout)
    original = [(name, [item for item in said if item.type != "output_reasoning"]) for name, said in requests[:3]]
    requests.clear()
    await evaluate(triage, "cases.jsonl", [names_a_price], name="v", concurrency=1)
    assert requests == original and requests[2][0] == "billing"


async def test_an_exported_case_keeps_its_agent_when_the_handoff_was_summarised(capture):
    model = ScriptedModel(["Soon."] * 3)
    billing = Agent(model, name="billing")
    triage = Agent(model_of(lambda text: call("transfer_to_billing")), name="triage", handoffs=[billing])
    earlier = [*(await triage.run("Refund me.")).history, ContextSummary("They want a refund.")]
    unregister = register_global_tracer(DirectoryProcessor(Path("traces").absolute()))
    await triage.run([*earlier, InputText("When?")])
    unregister()
    Path("cases.jsonl").write_text(run("export", "traces", "--format", "dataset").stdout)
    await evaluate(triage, "cases.jsonl", [names_a_price], name="v")
    _, original, evaluated = model.requests
    assert list(evaluated.messages) == list(original.messages)


async def test_an_evaluation_gives_its_failing_cases_back():
    given = [{"id": "a", "input": "free", "expected": "$0", "metadata": {"n": 1}}, {"input": "$4"}]
    await evaluate(echo(), given, [names_a_price], name="v", repeats=3)
    exported = run("export", ".evals/v", "--format", "dataset", "--where", "score:names_a_price<1").stdout
    assert list(map(json.loads, exported.splitlines())) == given[:1]
