"""Responses that hosted providers really gave, with values that were read from their bytes."""

import hashlib
import json
import os
from pathlib import Path

import pytest

from spanwise import (
    Agent,
    InputText,
    ModelFailure,
    ToolResultText,
    dump_history,
    load_history,
    provider_tool,
    web_search,
)
from spanwise.events import DeltaOutputReasoning, DeltaOutputText
from spanwise.models import ModelRequest, litellm_model, model_info
from tests.models.official import assert_official
from tests.models.routes import FORMAT_ROUTES, KEY, make_model
from tests.support.checks import collect
from tests.support.server import Raw

FOLDER = Path(os.environ.get("SPANWISE_TEST_DATA", "")) / "streams"
EXPECTED = FOLDER / "expected.json"
CASES = json.loads(EXPECTED.read_text())["cases"] if EXPECTED.exists() else {}
ANSWERS = [name for name in CASES if "error_kind" not in CASES[name]]

pytestmark = pytest.mark.skipif(not CASES, reason="set SPANWISE_TEST_DATA to a folder that holds streams/")


def replaying(name, server):
    case, body = CASES[name], (FOLDER / name).read_bytes()
    content_type = "application/json" if name.endswith(".json") else "text/event-stream"
    server.script(Raw([body[at : at + 997] for at in range(0, len(body), 997)], case["status"], content_type))
    if case["route"] == "litellm:groq":
        return litellm_model(f"groq/{case['model']}", base_url=server.url, api_key=KEY)
    return make_model(case["route"].removesuffix("_model"), server, name=case["model"])


def sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


def like(text, expected):
    return {"length": len(text), "sha256": sha256(text)} if isinstance(expected, dict) else text


def strings(value):
    if isinstance(value, dict | list):
        return [text for inner in (value.values() if isinstance(value, dict) else value) for text in strings(inner)]
    return [value] if isinstance(value, str) else []


@pytest.mark.parametrize("name", ANSWERS)
async def test_a_recording_gives_its_expected_values(name, server):
    case = CASES[name]
    *events, response = await collect(replaying(name, server).stream(ModelRequest(None, [InputText("Hi")])))
    reasoning = "".join(item.content for item in response.items if item.type == "output_reasoning")
    assert like(response.text, case["text"]) == case["text"]
    assert like(reasoning, case["reasoning"]) == case["reasoning"]
    assert response.finish_reason == case["finish_reason"].removesuffix("_turn")
    assert {count: getattr(response.usage, count) or 0 for count in case["usage"]} == case["usage"]
    calls = [item for item in response.items if item.type == "tool_use"]
    for call, expected in zip(calls, case["tool_calls"], strict=True):
        assert (call.name, json.loads(call.content)) == (expected["name"], expected["arguments"])
        assert expected["id"] in (None, call.tool_use_id)

    streamed = []
    for event in events:
        if isinstance(event, DeltaOutputText | DeltaOutputReasoning) and event.delta:
            streamed += [[event.type.removeprefix("delta_"), ""]] * event.starts_item
            streamed[-1][1] += event.delta
    assert streamed == [[item.type, item.content] for item in response.items if "output" in item.type and item.content]


@pytest.mark.parametrize("name", [name for name in CASES if name not in ANSWERS])
async def test_a_recorded_error_is_named_by_its_cause(name, server):
    with pytest.raises(ModelFailure) as raised:
        await collect(replaying(name, server).stream(ModelRequest(None, [InputText("Hi")])))
    assert raised.value.kind == CASES[name]["error_kind"]
    if name == "openrouter/error_429.json":
        assert "temporarily rate-limited upstream" in raised.value.message
    if name == "openrouter/error_in_stream.sse":
        assert raised.value.usage.input_tokens == 43


@pytest.mark.parametrize("name", [name for name in ANSWERS if CASES[name]["finish_reason"] != "content_filter"])
async def test_the_next_request_carries_what_its_issuer_needs_and_nobody_else_gets_it(name, server, backup):
    case, model = CASES[name], replaying(name, server)
    *_, response = await collect(model.stream(ModelRequest(None, [InputText("Hi")])))
    replies = [ToolResultText(item.tool_use_id, "Fine.") for item in response.items if item.type == "tool_use"]
    follows = [] if response.finish_reason == "pause" else replies or [InputText("Sure?")]
    history = load_history(dump_history([InputText("Hi"), *response.items, *follows]))

    server.default = backup.default = "Yes."
    await collect(model.stream(ModelRequest(None, history)))
    body = server.requests[-1].body
    sent = list(map(sha256, strings(body)))
    assert [sent.count(signature) for signature in case["signatures"]] == [1] * len(case["signatures"])
    assert all(text in json.dumps(body) for text in case.get("must_send_back", ()))
    if not name.startswith(("openrouter", "groq")):
        assert_official(case["wire_format"], body)

    for wire_format, route in FORMAT_ROUTES.items():
        await collect(make_model(route, backup).stream(ModelRequest(None, history)))
        body = backup.requests[-1].body
        assert not set(map(sha256, strings(body))) & set(case["signatures"])
        assert_official(wire_format, body)
        assert (body.get("messages") or body.get("contents") or body["input"])[-1].get("role") not in (
            "assistant",
            "model",
        )


async def test_a_paused_turn_goes_on_with_its_blocks_whole_and_in_order(server):
    model = replaying("anthropic/pause_turn.sse", server)
    server.script("Done.")
    assert (await Agent(model).run("Search.")).output.endswith("Done.")
    lines = (FOLDER / "anthropic/pause_turn.sse").read_text().splitlines()
    events = [json.loads(line[5:]) for line in lines if line.startswith("data:")]
    recorded = [event["content_block"] for event in events if event["type"] == "content_block_start"]
    last = server.requests[1].body["messages"][-1]
    assert last["role"] == "assistant"
    for sent, begun in zip(last["content"], recorded, strict=True):
        assert sent == begun or (sent["type"] == begun["type"] and not sent["type"].endswith("result"))


async def test_a_recorded_search_gives_its_queries_sources_and_cost(server):
    replaying("openai_responses/citations.sse", server)
    result = await Agent(make_model("openai", server, name="gpt-5.2"), tools=[web_search()]).run("Highest?")
    searches = [item for item in result.history if item.type == "provider_tool_use"]
    assert [(search.name, "Alberta" in search.content) for search in searches] == [("web_search", True)] * 2
    (source,) = result.citations
    assert source.url == "https://www.britannica.com/place/Mount-Columbia?utm_source=openai"
    assert source.title == "Mount Columbia | mountain, Alberta, Canada | Britannica"
    assert source.text == f"([britannica.com]({source.url}))"
    assert result.usage.cost == pytest.approx(model_info("openai:gpt-5.2").prices.cost(result.usage) + 2 * 0.01)


@pytest.mark.parametrize(
    ("name", "definition"),
    [
        ("anthropic/server_code_execution.sse", {"type": "code_execution_20250825", "name": "code_execution"}),
        ("gemini/server_code_execution.sse", {"codeExecution": {}}),
    ],
)
async def test_recorded_code_is_run_by_the_provider_and_never_here(name, definition, server):
    tool = provider_tool(name.partition("/")[0], definition)
    result = await Agent(replaying(name, server), tools=[tool]).run("Work it out.")
    calls = [item.tool_use_id for item in result.history if item.type == "provider_tool_use"]
    assert calls and calls == [item.tool_use_id for item in result.history if item.type == "provider_tool_result"]
    (request,) = server.requests
    assert request.body["tools"] == [definition]
    assert_official(CASES[name]["wire_format"], request.body)
