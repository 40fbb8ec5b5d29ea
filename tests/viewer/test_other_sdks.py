"""Real traces of one scenario, from four SDKs in six encodings."""

import json

import pytest

from tests.viewer.driving import replay, run, stats, tree, viewing

FILES = [
    "langgraph-openllmetry.otlp.jsonl",
    "openai-agents-openinference.otlp.jsonl",
    "openai-agents-openinference.protojson.json",
    "pydantic-ai.jaeger-v3.json",
    "pydantic-ai.jaeger.json",
    "pydantic-ai.otlp.jsonl",
    "pydantic-ai.otlp.pb",
    "strands.console.json",
    "strands.otlp.jsonl",
]


@pytest.fixture(params=FILES)
def path(request, shared_data):
    return shared_data / "traces" / request.param


def test_totals_and_tokens_by_agent(path):
    everything = json.loads((path.parent / "expected.json").read_text())
    assert sorted(everything) == FILES
    expected, found = everything[path.name], stats(path)
    for key in (
        "traces",
        "spans",
        "agents",
        "model_calls",
        "tool_calls",
        "error_spans",
        "input_tokens",
        "output_tokens",
    ):
        assert found[key] == expected[key], key
    own = {name: {"input": a["input_tokens"], "output": a["output_tokens"]} for name, a in found["by_agent"].items()}
    assert own == expected["own_tokens_by_agent"]
    assert [agent["calls"] for agent in found["by_agent"].values()] == [1, 1, 1]
    assert found["skipped_records"] == 0


def test_summary_and_findings(path):
    trace = tree(path)
    assert (trace["name"], trace["status"], trace["input"]) == ("coordinator", "recovered", "Plan a weekend in Lisbon.")
    assert [finding["kind"] for finding in trace["findings"]] == ["failure", "slowest", "costliest"]
    assert trace["findings"][0]["summary"].startswith("search in researcher failed")


def test_conversation_reads_in_order_with_nothing_repeated(path):
    page = run("export", path, "--format", "markdown").stdout
    coordinator = page.split("## Agent ")[1]
    assert [line for line in coordinator.splitlines() if line.startswith("**")] == [
        "**Instructions**",
        "**User**",
        "**Call** `ask_researcher` `turn 1`",
        "**Call** `get_weather`",
        "**Result** `ask_researcher`",
        "**Result** `get_weather`",
        "**Assistant** `turn 2`",
    ]
    assert "\nFly TP123 and stay at Hotel Água (€120/night). Sunny, 21 °C ☀️\n" in coordinator


def test_replay_fixture_pairs_each_tool_with_what_the_model_saw(path):
    fixture = replay(path)
    (coordinator,) = fixture["runs"]
    (researcher,) = coordinator["tools"][0]["runs"]
    assert fixture["source"] == "other"
    assert coordinator["calls"][0]["instructions"] == "You are the coordinator. Use your tools."
    assert [call["kept"] for call in researcher["calls"]] == [0, 3, 6, 8]
    assert [call["response"]["finish_reason"] for call in researcher["calls"]] == ["tool_call"] * 3 + ["stop"]
    assert [tool["tool_use_id"][-3:] for tool in researcher["tools"]] == ["0_0", "0_1", "1_0", "2_0"]
    assert [tool["result"][0]["is_error"] for tool in researcher["tools"]] == [False, True, False, False]
    seen = [item for call in researcher["calls"][1:] for item in call["messages"]]
    assert [item for tool in researcher["tools"] for item in tool["result"]] == seen


def test_export_loses_no_behaviour_and_duplicates_count_once(path, save):
    exported = save(run("export", path, "--format", "otlp").stdout)
    assert "Same behaviour in 16 steps" in run("diff", path, exported).stdout
    assert stats(path, exported) == stats(path)


async def test_every_page_of_every_span_shows(shared_data):
    async with viewing(shared_data / "traces" / FILES[0]) as viewer:
        await viewer.shows("◆ checker", "You are the coordinator", without=["execute_task"])
        await viewer.press("w")
        await viewer.shows("□ execute_task tools_condition")
        await viewer.press("j")
        await viewer.shows("INPUT", '"messages"')
