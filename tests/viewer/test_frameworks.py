"""Real traces of eleven frameworks. `expected.json` has what the mock server billed for each."""

import contextlib
import json
import random
import shutil

import pytest

import agent_trace
from tests.viewer.driving import listed, replay, run, stats, tree, viewing
from tests.viewer.recording import wrap

NAMES = """
    crewai-openinference google-adk google-adk-1 google-adk-multiturn langchain-langsmith langchain-langsmith-a2
    langfuse-langchain langfuse-langchain-b litellm-otel litellm-otel-request-span llamaindex-openinference mastra
    ms-agent-framework openai-v2 vercel-ai-5 vercel-ai-7 vercel-ai-7-fatal vercel-ai-7-legacy
""".split()  # noqa: SIM905
# What these traces do not hold.
NO_CACHE_COUNT = ("openai-v2", "vercel-ai-5")
NO_REASONING_COUNT = (*NO_CACHE_COUNT, "vercel-ai-7", "vercel-ai-7-fatal")


@pytest.fixture
def folder(shared_data, tmp_path):
    """Puts a recording's spans and log records in a directory of their own."""

    def folder(name):
        (tmp_path / name).mkdir()
        for suffix in (".otlp.jsonl", ".logs.otlp.jsonl"):
            for path in (shared_data / "framework-traces").glob(name + suffix):
                shutil.copy(path, tmp_path / name)
        return tmp_path / name

    return folder


@pytest.fixture
def truths(shared_data):
    found = json.loads((shared_data / "framework-traces" / "expected.json").read_text())
    assert sorted(found) == sorted(f"{name}.otlp.jsonl" for name in NAMES)
    return {name.removesuffix(".otlp.jsonl"): truth for name, truth in found.items()}


@pytest.mark.parametrize("name", NAMES)
def test_true_totals(name, folder, truths):
    truth, found = truths[name], stats(folder(name))
    counts = ("traces", "spans", "agents", "model_calls", "tool_calls", "error_spans", "input_tokens", "output_tokens")
    assert {key: found[key] for key in counts} == {key: truth[key] for key in counts}
    own = {name: {"input": a["input_tokens"], "output": a["output_tokens"]} for name, a in found["by_agent"].items()}
    assert own == truth["own_tokens_by_agent"]
    assert found["cache_read_tokens"] == (None if name in NO_CACHE_COUNT else truth["billed_cache_read_tokens"])
    assert found["reasoning_tokens"] == (None if name in NO_REASONING_COUNT else truth["billed_reasoning_tokens"])
    assert (found["complete"], found["skipped_records"]) == (True, 0)
    assert bool(found["notes"]) == (name in ("google-adk", "google-adk-multiturn"))


def test_the_estimate_agrees_with_what_litellm_charged(folder, truths):
    charged = truths["litellm-otel-request-span"]["cost"]
    reported, estimated = stats(folder("litellm-otel-request-span")), stats(folder("ms-agent-framework"))
    assert (reported["cost"], reported["estimated_cost"]) == (charged, None)
    assert (estimated["cost"], estimated["estimated_cost"]) == (None, charged)


@pytest.mark.parametrize("name", NAMES)
def test_prompt_answer_and_tool_calls(name, folder, truths):
    first, *_ = agent_trace.load(folder(name))
    assert (first.agent, first.input) == ("coordinator", truths[name]["prompt"])
    assert first.output == truths[name]["final_answer"]
    said = [item.type for item in first.messages]
    calls_and_results = ["tool_use"] * 2 + ["tool_result_text"] * 2
    assert said == ["instructions", "input_text", *calls_and_results, *["output_text"] * bool(first.output)]
    tools = {call.name: call for call in first.tool_calls}
    assert tools["search_flights"].arguments == {"city": "Lisbon"}
    assert "TP123 120 EUR" in tools["search_flights"].result
    assert [call.name for call in tools.values() if not call.ok] == ["search_hotels"]
    assert (tools["get_weather"].agent, tools["search_hotels"].agent) == ("coordinator", "researcher")


@pytest.mark.parametrize("name", NAMES)
def test_every_export_works_and_otlp_loses_nothing(name, folder, save):
    path = folder(name)
    exported = save(run("export", path, "--format", "otlp").stdout)
    assert stats(exported) == stats(path, exported) == stats(path)
    assert run("list", exported, "--json").stdout == run("list", path, exported, "--json").stdout
    assert "TP123 120 EUR" in run("export", exported, "--format", "html").stdout
    assert "Same behaviour" in run("diff", f"{path}@last", f"{exported}@last").stdout


@pytest.mark.parametrize("name", sorted(set(NAMES) - {"mastra", "google-adk-multiturn"}))
def test_a_replay_fixture_has_both_agents(name, folder):
    (coordinator,) = replay(folder(name))["runs"]
    (researcher,) = [run for tool in coordinator["tools"] for run in tool.get("runs", ())]
    assert [call["kept"] for call in researcher["calls"]] == [0, 2, 4]
    assert [call["response"]["finish_reason"] for call in researcher["calls"]] == ["tool_call", "tool_call", "stop"]


def test_a_request_that_was_shortened_is_not_replayed(folder):
    assert "only a shortened request" in run("export", folder("mastra"), "--format", "replay", status=2).stderr


def test_diff_sees_content_and_not_ids(folder):
    assert "Same behaviour" in run("diff", folder("langchain-langsmith"), folder("langchain-langsmith-a2")).stdout
    output = run("diff", folder("langfuse-langchain"), folder("langfuse-langchain-b"), status=1).stdout
    assert "Porto" in output and "umbrella" in output


def test_without_its_log_records_a_trace_says_where_content_may_be(shared_data):
    path = shared_data / "framework-traces" / "openai-v2.otlp.jsonl"
    assert "sends it as log records" in run("show", path).stdout
    assert "not everything could be compared" in run("diff", path, path).stdout


def test_the_root_cause_of_a_fatal_run(folder):
    cause = tree(folder("vercel-ai-7-fatal"))["findings"][0]
    assert cause["kind"] == "root_cause" and cause["summary"].startswith("gpt-4o-mini in coordinator failed")


def test_a_call_that_stayed_open_for_its_tools_is_timed_without_them(folder):
    found = stats(folder("vercel-ai-7-legacy"))
    assert found["by_model"]["gpt-4o-mini"]["p95_ms"] < found["by_tool"]["ask_researcher"]["total_ms"]


def test_retrieved_documents(folder):
    path = folder("llamaindex-openinference")
    (found,) = agent_trace.load(path)
    assert [(each.content, round(each.score, 3)) for each in found.documents] == [
        ("TP123 120 EUR", 0.998),
        ("FR456 to Faro 60 EUR", 0.992),
    ]
    assert "document 2 score 0.9924" in run("show", path).stdout


def test_a_conversation_is_one_transcript_with_nothing_repeated(folder):
    output = run("show", folder("google-adk-multiturn"), "--trace", "last", "--conversation").stdout
    assert "Run 3 of 3" in output
    for said in ("You coordinate", "Plan a weekend", "And what should I pack?", "Repeat the flight number."):
        assert output.count(said) == 1


@pytest.mark.parametrize("name", ["crewai-openinference", "google-adk", "mastra"])
async def test_the_answer_shows_on_a_small_screen(name, folder, truths):
    async with viewing(folder(name), size=(80, 24)) as viewer:
        await viewer.shows("ANSWER", truths[name]["final_answer"])


JUNK = [
    None,
    5,
    -1.5,
    "",
    "x",
    [],
    {},
    [1],
    [[]],
    [None],
    {"a": []},
    True,
    "[{",
    "{'a': (1,)}",
    {"role": 1, "type": []},
]


def spoil(value, generator):
    """Replace one value somewhere inside, going into strings that hold JSON."""
    if isinstance(value, str) and value[:1] in "{[" and generator.random() < 0.9:
        with contextlib.suppress(ValueError):
            return json.dumps(spoil(json.loads(value), generator))
    if not (value and isinstance(value, dict | list)) or generator.random() < 0.1:
        return generator.choice(JUNK)
    key = generator.choice(list(value) if isinstance(value, dict) else range(len(value)))
    spoiled = value.copy()
    spoiled[key] = spoil(value[key], generator)
    return spoiled


@pytest.mark.parametrize("name", NAMES)
def test_content_of_any_shape_never_crashes(name, folder, save):
    clean, generator = folder(name), random.Random(name)
    lines = run("export", clean, "--format", "otlp").stdout.splitlines()

    def spoil_some(fields):
        if fields.keys() == {"stringValue"} and generator.random() < 0.4:
            spoiled = spoil(fields["stringValue"], generator) if fields["stringValue"][:1] in "{[" else None
            return fields if spoiled is None else wrap(spoiled if isinstance(spoiled, str) else json.dumps(spoiled))
        if "intValue" in fields and generator.random() < 0.1:
            return wrap(generator.choice([-5, "x", [1], {"a": 1}]))
        return fields

    for _ in range(3):
        path = save("\n".join(json.dumps(json.loads(line, object_hook=spoil_some)) for line in lines))
        assert len(listed(path)) == stats(path)["traces"]
        assert "</html>" in run("export", path, "--format", "html").stdout
        run("diff", f"{path}@last", f"{path}@last", status=0)
