"""What is particular to each wire format: the order of parts, reasoning in tags, schemas, and the official types."""

import json
import random
from itertools import pairwise
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from spanwise import (
    Agent,
    AgentConfig,
    ContextSummary,
    File,
    InputFile,
    InputText,
    ModelError,
    OutputReasoning,
    OutputText,
    RetryStrategy,
    ToolResultText,
    ToolUse,
)
from spanwise.items import ProviderToolResult, ProviderToolUse
from spanwise.models import ModelRequest
from tests.models.official import assert_official
from tests.models.routes import FORMAT_ROUTES, make_model, wire_format
from tests.support import wire
from tests.support.checks import collect
from tests.support.server import Raw
from tests.support.wire import Answer

ONCE = RetryStrategy(same_model_retries=0)
every_format = pytest.mark.parametrize("route", FORMAT_ROUTES.values())


async def add(left: int = 0, right: int = 0):
    """Add two numbers."""
    return left + right


def stream_of(*events):
    return Raw([b"".join(map(wire.encode, events))])


def anthropic_stream(blocks, stop_reason="tool_use"):
    events = [{"type": "message_start", "message": {"usage": {"input_tokens": 1}}}]
    for index, block in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events.append({"type": "content_block_stop", "index": index})
    return stream_of(*events, {"type": "message_delta", "delta": {"stop_reason": stop_reason}})


def kinds(items):
    return [item.type.removeprefix("output_") for item in items]


async def test_claudes_blocks_go_back_whole_and_in_order(server):
    blocks = [
        {"type": "thinking", "thinking": "First.", "signature": "b25l"},
        {"type": "text", "text": "One."},
        {"type": "tool_use", "id": "toolu_1", "name": "add", "input": {"left": 1}},
        {"type": "redacted_thinking", "data": "dHdv"},
        {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "sums"}},
        {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []},
        {"type": "text", "text": "Two."},
        {"type": "text", "text": "Three."},
        {"type": "tool_use", "id": "toolu_2", "name": "add", "input": {}},
    ]
    server.script(anthropic_stream(blocks), "Done.")
    result = await Agent(make_model("anthropic", server), tools=[add]).run("Add.")
    own_tool = ["provider_tool_use", "provider_tool_result"]
    expected = ["reasoning", "text", "tool_use", "reasoning", *own_tool, "text", "text", "tool_use"]
    assert kinds(result.history[1:10]) == expected
    assert server.requests[1].body["messages"][1] == {"role": "assistant", "content": blocks}


async def test_a_paused_call_of_claudes_own_is_left_out_once_the_user_speaks(server):
    search = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
    server.script(anthropic_stream([{"type": "text", "text": "Searching."}, search], "pause_turn"), "A.", "B.")
    model = make_model("anthropic", server)
    *_, paused = await collect(model.stream(ModelRequest(None, [InputText("Hi")])))
    for more in ([], [InputText("Never mind.")]):
        await collect(model.stream(ModelRequest(None, [InputText("Hi"), *paused.items, *more])))
    assert ["srvtoolu_1" in request.text for request in server.requests[1:]] == [True, False]


async def test_responses_items_go_back_whole_and_in_order(server):
    def message(number, phase):
        content = [{"type": "output_text", "text": f"Text {number}.", "annotations": []}]
        fields = {"role": "assistant", "status": "completed", "phase": phase, "content": content}
        return {"type": "message", "id": f"msg_{number}", **fields}

    output = [
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "b25l"},
        message(1, "commentary"),
        {"type": "function_call", "id": "fc_1", "call_id": "call_1", "name": "add", "arguments": "{}"},
        {"type": "reasoning", "id": "rs_2", "summary": [], "encrypted_content": "dHdv"},
        {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search", "query": "q"}},
        message(2, "final_answer"),
    ]
    events = [{"type": "response.output_item.done", "item": item} for item in output]
    server.script(stream_of(*events, {"type": "response.completed", "response": {}}), "Done.")
    result = await Agent(make_model("responses", server), tools=[add]).run("Add.")
    assert kinds(result.history[1:7]) == ["reasoning", "text", "tool_use", "reasoning", "provider_tool_use", "text"]
    assert server.requests[1].body["input"][1:7] == output


async def test_geminis_parts_go_back_whole_and_in_order(server):
    parts = [
        {"text": "One.", "thoughtSignature": "b25l"},
        {"functionCall": {"name": "add", "id": "g1", "args": {"left": 1}}, "thoughtSignature": "dHdv"},
        {"executableCode": {"language": "PYTHON", "code": "print(1)"}},
        {"codeExecutionResult": {"outcome": "OUTCOME_OK", "output": "1"}},
        {"text": "Two."},
        {"functionCall": {"name": "add", "args": {}}},
    ]
    chunks = [{"candidates": [{"content": {"parts": [part]}}]} for part in parts]
    server.script(stream_of(*chunks, {"candidates": [{"finishReason": "STOP"}]}), "Done.")
    result = await Agent(make_model("gemini", server, name="gemini-3-flash-preview"), tools=[add]).run("Add.")
    assert kinds(result.history[1:7]) == [
        "text",
        "tool_use",
        "provider_tool_use",
        "provider_tool_result",
        "text",
        "tool_use",
    ]
    _, said, replies = server.requests[1].body["contents"]
    assert said == {"role": "model", "parts": parts}
    assert [part["functionResponse"].get("id") for part in replies["parts"]] == ["g1", None]


async def test_gemini_3_is_told_that_another_model_made_a_call(server):
    server.default = "Done."
    history = [InputText("Add."), ToolUse("a", "add", "{}"), ToolResultText("a", "0")]
    for name in ("gemini-2.5-flash", "gemini-3-flash-preview"):
        await Agent(make_model("gemini", server, name=name), tools=[add]).run(history)
    signatures = [request.body["contents"][1]["parts"][0].get("thoughtSignature") for request in server.requests]
    assert signatures == [None, "c2tpcF90aG91Z2h0X3NpZ25hdHVyZV92YWxpZGF0b3I="]


async def test_a_prompt_that_gemini_blocks_is_filtered(server):
    server.script(stream_of({"promptFeedback": {"blockReason": "OTHER"}}))
    with pytest.raises(ModelError, match="content_filter"):
        await Agent(make_model("gemini", server)).run("Hi")


def chunk(delta, finish=None):
    return {"choices": [{"delta": delta, "finish_reason": finish}]}


async def test_chat_text_after_a_call_stays_after_it(server):
    call = [
        {"index": 0, "id": "c1", "function": {"arguments": '{"left"'}},
        {"index": 0, "function": {"name": "add", "arguments": ": 4}"}},
    ]
    deltas = [{"content": "One."}, *({"tool_calls": [piece]} for piece in call), {"content": "Two."}]
    server.script(stream_of(*map(chunk, deltas), chunk({}, "tool_calls")), "Done.")
    result = await Agent(make_model("chat_completions", server), tools=[add]).run("Add.")
    assert [item.content for item in result.new_items] == ["One.", '{"left": 4}', "Two.", "4", "Done."]


@pytest.mark.parametrize("route", ["chat_completions", "litellm"])
async def test_an_answer_with_usage_and_an_end_needs_no_finish_reason(route, server):
    usage = {"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 1}}
    server.script(stream_of(chunk({"content": "4"}), usage, "[DONE]"), stream_of(chunk({"content": "4"}), usage))
    agent = Agent(make_model(route, server), retry_strategy=ONCE)
    assert (await agent.run("Hi")).output == "4"
    with pytest.raises(ModelError, match="network"):
        await agent.run("Hi")


@pytest.mark.parametrize("route", ["chat_completions", "responses", "litellm"])
@pytest.mark.parametrize(
    ("text", "reasoning", "answer"),
    [
        ('\n<think>Is 1 < 2? </thin</think>\n\n{"value": 1}', "Is 1 < 2? </thin", '{"value": 1}'),
        ("<think></think>Hi.", "", "Hi."),
        ("Write <think>so</think>.", "", "Write <think>so</think>."),
        (" <thinking>", "", " <thinking>"),
        ("<th", "", "<th"),
        ("<think>Cut off <", "Cut off <", ""),
    ],
)
async def test_leading_think_tags_are_reasoning_however_they_are_split(route, text, reasoning, answer, server):
    model, generator = make_model(route, server), random.Random(1)
    for count in (0, 2, len(text) - 1):
        cuts = [0, *sorted(generator.sample(range(1, len(text)), count)), len(text)]
        server.script(Answer([text[start:end] for start, end in pairwise(cuts)]))
        stream = Agent(model).stream("Hi")
        streamed = "".join(event.delta for event in await collect(stream) if event.type == "delta_output_text")
        thought = "".join(item.content for item in stream.result.history if item.type == "output_reasoning")
        assert (thought, stream.result.output, streamed) == (reasoning, answer, answer)


class Place(BaseModel):
    position: tuple[float, float]
    tags: list


class Tree(BaseModel):
    place: Place
    children: "list[Tree]" = []


async def plant(tree: Tree):
    """Plant a tree."""


def objects(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [value] * isinstance(value, dict) + [found for child in inner for found in objects(child)]


@pytest.mark.parametrize(
    ("route", "name"),
    [("openai", None), ("openai_responses", None), ("litellm", None), ("openrouter", "google/gemini-2.5-flash")],
)
async def test_schemas_are_ones_that_the_provider_takes_and_mean_the_same(route, name, server):
    server.script("Hi.")
    await Agent(make_model(route, server, name=name), tools=[plant]).run("Hi")
    (tool,) = server.requests[0].body["tools"]
    schema = tool.get("function", tool)["parameters"]
    assert all("items" in part for part in objects(schema) if part.get("type") == "array")
    assert ("$ref" in json.dumps(schema)) == (name is None)
    place = {"position": [1.5, 2], "tags": ["a"]}
    validator = jsonschema.Draft202012Validator(schema)
    assert validator.is_valid({"tree": {"place": place, "children": [{"place": place}]}})
    assert not validator.is_valid({"tree": {"place": place | {"position": [1, "north"]}}})


class Review(BaseModel):
    stars: Annotated[int, Field(ge=1, le=5, description="How good.")]
    kind: Literal["book", "film"]
    # A property may be named like a keyword.
    items: list[str] | None = None


@pytest.mark.parametrize(
    ("output", "native"), [(Review, True), (list[Review], True), (Tree, False), (dict[str, int], False)]
)
async def test_claude_is_held_only_to_schemas_that_it_can_enforce(output, native, server):
    with pytest.raises(ModelError):
        await Agent(make_model("anthropic", server), output=output).run("Hi")
    body = server.requests[0].body
    assert ("output_config" in body, "tools" in body) == (native, not native)
    if native:
        parts = objects(body["output_config"]["format"]["schema"])
        assert all(part["additionalProperties"] is False for part in parts if part.get("type") == "object")
        assert not any(part.keys() & {"minimum", "maximum", "$ref"} for part in parts)
        assert 'How good. {"maximum":5,"minimum":1}' in [part.get("description") for part in parts]


@pytest.mark.parametrize(
    ("route", "name"),
    [
        ("openai", "o3-mini"),
        ("openai_responses", None),
        ("anthropic", None),
        ("anthropic", "claude-fable-5-1"),
        ("gemini", "gemini-3-flash-preview"),
    ],
)
@pytest.mark.parametrize("output", [Review, Tree])
async def test_requests_fit_the_official_packages_types(route, name, output, server):
    async def scan():
        return ["A chart:", File.from_bytes(b"png", "image/png"), File.from_bytes(b"pdf", "application/pdf")]

    signed = {} if wire_format(route) == "chat" else {"reasoning": "Hm.", "signature": "c2ln"}
    server.script(Answer("So.", calls=[("call_1", "scan", "{}"), ("call_2", "missing", "{}")], **signed))
    files = [InputFile.from_bytes(b"png", "image/png"), InputFile.from_bytes(b"pdf", "application/pdf")]
    config = AgentConfig(temperature=0.5, max_tokens=5000, reasoning_effort="low")
    agent = Agent(
        make_model(route, server, name=name),
        instructions="Be brief.",
        tools=[scan, plant],
        output=output,
        config=config,
    )
    with pytest.raises(ModelError, match="no more steps"):
        await agent.run([*files, InputText("Read.")])
    assert len(server.requests) >= 2
    for request in server.requests:
        assert_official(wire_format(route), request.body)


def random_history(generator):
    """Any order of items that the loop may send, with the blank and foreign ones that other models leave."""
    history = []
    for turn in range(generator.randint(1, 6)):
        calls = [f"fn.add:{turn}/{number}" for number in range(generator.randint(0, 2))]
        said = [OutputText("So."), OutputText(" "), OutputReasoning("Hm."), ProviderToolUse(f"p{turn}", "search", "{}")]
        said = [*generator.sample(said, generator.randint(0, 4)), *(ToolUse(call, "add", "{}") for call in calls)]
        history += generator.sample(said, len(said)) + [ProviderToolResult(f"p{turn}", "Found.")] * (turn % 2)
        history += [ToolResultText(call, text) for call in calls for text in generator.choice([[""], ["1", "2"]])]
        history += generator.sample(
            [InputText("Go on."), InputText(""), ContextSummary("Earlier.")], generator.randint(0, 2)
        )
    return history


@every_format
async def test_a_request_is_the_same_whether_or_not_its_start_was_encoded_before(route, server):
    server.default = "Hi."
    model, generator = make_model(route, server), random.Random(2)
    for _ in range(10):
        history, cache = random_history(generator), {}
        for length in sorted(generator.choices(range(1, len(history) + 1), k=6)) if history else ():
            for kept in (cache, {}):
                await collect(model.stream(ModelRequest("Be brief.", history[:length], cache=kept)))
            assert server.requests[-2].body == server.requests[-1].body
            assert_official(wire_format(route), server.requests[-1].body)


async def test_any_history_suits_a_server_that_wants_strict_turns(server):
    server.default = "Hi."
    model, generator = make_model("chat_completions", server, name="mistral-small"), random.Random(3)
    follows = {"user": {"assistant"}, "assistant": {"user", "tool"}, "tool": {"tool", "assistant"}}
    for _ in range(60):
        await collect(model.stream(ModelRequest(None, [*random_history(generator), OutputText("Paused.")])))
        messages = server.requests[-1].body["messages"]
        roles = [message["role"] for message in messages]
        assert roles[0] == roles[-1] == "user"
        assert all(second in follows[first] for first, second in pairwise(roles))
        calls = [call["id"] for message in messages for call in message.get("tool_calls", ())]
        assert sorted(calls) == sorted(message["tool_call_id"] for message in messages if message["role"] == "tool")
        assert all(len(call) == 9 and call.isalnum() for call in calls)
        assert all(message.get("tool_calls") or message["content"].strip() for message in messages)
