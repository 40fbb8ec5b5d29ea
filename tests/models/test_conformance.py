"""The same behaviour on every route, through real litellm and our own transport."""

import asyncio
import base64
import itertools
import json
from urllib.parse import parse_qs, urlsplit

import pytest
from pydantic import BaseModel

from spanwise import (
    Agent,
    AgentConfig,
    File,
    InputFile,
    InputText,
    ModelError,
    OutputText,
    RetryStrategy,
    ToolDef,
    ToolResultText,
    ToolUse,
    add_stream_item,
    dump_history,
    load_history,
    tool,
)
from spanwise.events import DeltaToolArguments, ToolUseStart
from spanwise.models import ModelRequest, Prices, sse
from tests.models.routes import FORMAT_ROUTES, KEY, ROUTES, make_model, wire_format
from tests.support import wire
from tests.support.checks import assert_sendable, collect, results
from tests.support.server import Raw, Status, eventually, free_port
from tests.support.wire import Answer

pytestmark = pytest.mark.parametrize("route", ROUTES)

ONCE = RetryStrategy(same_model_retries=0, backoff=0)
SIGNATURE = base64.b64encode(b"signed by the issuer \xfb\xff").decode()
PNG, PDF = b"\x89PNG\r\n\x1a\n-image-", b"%PDF-1.4 -document-"
LONG = "one two three four five six seven"


@tool(name="math.add")
async def add(left: int, right: int) -> int:
    """Add two numbers."""
    return left + right


class City(BaseModel):
    name: str
    people: int


def encoded(data):
    return base64.b64encode(data).decode()


async def test_text_streams_with_usage(route, server):
    server.script("Hello there, world.")
    model = make_model(route, server, headers={"x-tenant": "acme"}, prices=Prices(1, 2, cache_read=0.5))
    stream = Agent(model, instructions="Be brief.", config=AgentConfig(max_tokens=77)).stream("Hi!")
    events = await collect(stream)
    assert [event.delta for event in events if event.type == "delta_output_text"] == ["Hello ", "there, ", "world."]
    usage = stream.result.usage
    assert (usage.input_tokens, usage.cache_read_tokens, usage.output_tokens, usage.complete) == (100, 80, 50, True)
    assert usage.reasoning_tokens == (None if wire_format(route) == "anthropic" else 30)
    assert usage.cost == pytest.approx((20 * 1 + 80 * 0.5 + 50 * 2) / 1e6)
    (request,) = server.requests
    assert all(text in request.text for text in ("Be brief.", "Hi!", "77"))
    assert KEY in str(request.headers) and request.headers["x-tenant"] == "acme"
    assert ("cache_control" in request.text) == ("claude" in model.name)


async def test_cost_comes_from_the_table_or_is_unknown(route, server):
    server.script("Hi.")
    per_million = {
        "gpt-4.1-mini": 20 * 0.4 + 80 * 0.1 + 50 * 1.6,
        "gpt-5-codex": 20 * 1.25 + 80 * 0.125 + 50 * 10,
        "claude-haiku-4-5": 20 * 1 + 80 * 0.1 + 50 * 5,
        "gemini-2.5-flash": 20 * 0.3 + 80 * 0.03 + 50 * 2.5,
    }
    model = make_model(route, server)
    cost = (await Agent(model).run("Hi")).usage.cost
    assert cost == (pytest.approx(per_million[model.name] / 1e6) if model.name in per_million else None)


async def test_missing_usage_is_unknown_not_invented(route, server):
    server.script(Answer("Hello there.", reasoning="Some thought.", usage=None))
    usage = (await Agent(make_model(route, server)).run("Hi")).usage
    assert (usage.input_tokens, usage.output_tokens, usage.cost, usage.complete) == (None, None, None, False)


async def test_parallel_tool_calls(route, server):
    calls = [("call_a1", "math_add", '{"left": 1, "right": 2}'), ("call_b2", "math_add", '{"left": 30, "right": 4}')]
    server.script(Answer("Adding.", calls=calls), "Done.")
    result = await Agent(make_model(route, server), tools=[add]).run("Add.")
    assert results(result.history) == ["3", "34"]
    assert [item.name for item in result.history if item.type == "tool_use"] == ["math.add", "math.add"]
    first, second = server.requests
    assert "Add two numbers." in first.text and "math.add" not in first.text + second.text
    assert '"34"' in second.text and "Adding." in second.text


@pytest.mark.parametrize("with_call", [True, False])
async def test_signatures_return_only_to_their_issuer(route, server, backup, with_call):
    calls = [("call_a1", "math_add", '{"left": 1, "right": 2}')] if with_call else []
    server.script(Answer("So.", "Let me think.", SIGNATURE, calls), "Three.", "Yes.")
    agent = Agent(make_model(route, server), tools=[add])
    stream = agent.stream("Add.")
    rebuilt = []
    events = await collect(stream)
    for event in events:
        add_stream_item(rebuilt, event)
    assert [event.delta for event in events if event.type == "delta_output_reasoning"][:3] == ["Let ", "me ", "think."]
    assert rebuilt == stream.result.new_items

    history = [*load_history(dump_history(stream.result.history)), InputText("Sure?")]
    await agent.run(history)
    assert server.requests[-1].text.replace("\\/", "/").count(SIGNATURE) == 1
    for other in {*FORMAT_ROUTES.values(), route}:
        backup.script("Yes.")
        await Agent(make_model(other, backup), tools=[add]).run(history)
        sent = backup.requests[-1].text
        assert SIGNATURE[:20] not in sent and "Let me think" not in sent and "So." in sent, other


async def test_a_history_from_anywhere_is_accepted(route, server):
    odd_id = "functions.lookup:0/" + "x" * 80
    history = [
        InputText("Look it up."),
        ToolUse(odd_id, "srv.do/it", '{"broken": '),
        ToolResultText(odd_id, "Invalid JSON.", is_error=True),
        ToolUse(odd_id, "srv.do/it", ""),
        ToolResultText(odd_id, ""),
        OutputText(""),
        InputText("Go on."),
    ]
    server.script("Fine.")
    assert (await Agent(make_model(route, server), tools=[add]).run(history)).output == "Fine."
    (request,) = server.requests
    assert not any(text in request.text for text in ("functions.lookup", "srv.do", "broken"))
    assert "Error: Invalid JSON." in request.text


async def test_files_as_input_and_as_results(route, server):
    async def scan():
        return ["A chart:", File.from_bytes(PNG + b"2", "image/png"), File.from_bytes(PDF + b"2", "application/pdf")]

    server.files["/table.csv"] = "\ufeffcity,people\r\nÁgueda,47729".encode()
    server.script(Answer(calls=[("call_a1", "scan", "{}")]), "Seen.")
    files = [
        InputFile.from_bytes(PNG, "image/png"),
        InputFile.from_bytes(PDF, "application/pdf"),
        InputFile("text/csv", f"{server.url}/table.csv"),
    ]
    await Agent(make_model(route, server, allow_private_urls=True), tools=[scan]).run([*files, InputText("Read.")])
    first, second = (json.dumps(request.body, ensure_ascii=False) for request in server.requests)
    assert encoded(PNG) in first and encoded(PDF) in first and "\\ncity,people\\r\\nÁgueda,47729" in first
    assert encoded(PNG + b"2") in second and encoded(PDF + b"2") in second and "A chart:" in second


async def test_a_file_that_the_route_cannot_take_fails_before_any_request(route, server):
    with pytest.raises(ModelError, match="application/zip") as raised:
        await Agent(make_model(route, server)).run([InputFile.from_bytes(b"PK", "application/zip")])
    assert raised.value.kind == "unsupported_file" and not server.requests


def is_held_to_a_schema(request):
    return "json_schema" in request.text or "responseJsonSchema" in request.text


def structured(text):
    return lambda request: text if is_held_to_a_schema(request) else Answer(calls=[("call_b2", "final_output", text)])


async def test_structured_output_with_tools_and_a_repair(route, server):
    server.script(
        Answer(calls=[("call_a1", "math_add", '{"left": 1, "right": 2}')]),
        structured('{"name": "Faro", "people": "many"}'),
        structured('{"name": "Faro", "people": 3}'),
    )
    result = await Agent(make_model(route, server), tools=[add], output=City).run("Count.")
    assert result.output == City(name="Faro", people=3)
    first, _, last = server.requests
    assert is_held_to_a_schema(first) == (route in ("openai", "openai_responses", "azure", "anthropic"))
    assert "math_add" in first.text and "people" in first.text and "valid integer" in last.text


async def test_structured_output_without_tools(route, server):
    server.script(structured('{"value": [1, 2]}'))
    assert (await Agent(make_model(route, server), output=list[int]).run("List.")).output == [1, 2]
    by_tool = ("openrouter", "vertex_claude", "litellm_anthropic", "litellm_gemini")
    assert is_held_to_a_schema(server.requests[0]) == (route not in by_tool)


async def test_the_token_limit_shows(route, server):
    server.script(Answer("Once upon a", finish="length"))
    result = await Agent(make_model(route, server)).run("Tell.")
    assert (result.finish_reason, result.output_text) == ("length", "Once upon a")


@pytest.mark.parametrize("how", ["cancel", "break"])
async def test_stopping_closes_the_socket(route, server, how):
    server.script(Answer(LONG, fault="stall"))
    began = asyncio.Event()

    async def consume():
        async for _ in Agent(make_model(route, server)).stream("Go."):
            began.set()
            if how == "break":
                break

    task = asyncio.create_task(consume())
    await began.wait()
    task.cancel()
    await eventually(lambda: server.requests[0].closed_early)
    assert len(server.requests) == 1


REFUSALS = [
    (Status(400), "client"),
    (Status(400, "The value of rate limit is out of range."), "client"),
    (Status(400, "overflow"), "context_overflow"),
    (Status(400, "Your credit balance is too low."), "quota_exceeded"),
    (Status(400, "image_url is only supported by certain models."), "unsupported_file"),
    (Status(400, "Input length 2100 exceeds the maximum allowed input length of 2048"), "context_overflow"),
    (Status(400, "The file type you uploaded is not supported."), "unsupported_file"),
    (Status(401, f"Incorrect API key provided: {KEY}"), "auth"),
    (Status(402), "quota_exceeded"),
    (Status(403), "auth"),
    (Status(403, "This model requires moderation. Your input was flagged."), "content_filter"),
    (Status(404, "No endpoints found that support image input"), "unsupported_file"),
    (Status(400, "Invalid schema for function 'file_search'"), "client"),
    (Status(404), "model_unavailable"),
    (Status(408), "timeout"),
    (Status(413), "context_overflow"),
    (Status(429, headers={"Retry-After": "7"}), "rate_limit"),
    (Status(429, "You exceeded your current quota.", "insufficient_quota"), "quota_exceeded"),
    (Status(500), "server"),
    (Status(502), "server"),
    (Status(503), "model_unavailable"),
    (Status(504), "timeout"),
    (Status(529), "model_unavailable"),
]


async def test_each_refusal_is_one_request_with_its_real_cause(route, server):
    agent = Agent(make_model(route, server), retry_strategy=ONCE)
    found = []
    for number, (status, _) in enumerate(REFUSALS, 1):
        server.script(status)
        with pytest.raises(ModelError) as raised:
            await agent.run("Hi")
        (attempt,) = raised.value.attempts
        found.append((attempt.status, attempt.kind, attempt.retry_after, len(server.requests) - number))
        assert KEY not in str(raised.value)
    assert found == [(status.code, kind, 7 if status.headers else None, 0) for status, kind in REFUSALS]


@pytest.mark.parametrize(
    ("step", "kinds", "partial"),
    [
        ("refused", {"network"}, False),
        ("drop", {"network"}, False),
        ("hang", {"timeout"}, False),
        (Answer(fault="empty"), {"server", "network"}, False),
        (Answer(LONG, fault="reset"), {"network"}, True),
        (Answer(LONG, fault="cut"), {"network"}, True),
        (Answer(LONG, fault="stall"), {"timeout"}, True),
        (Answer(LONG, fault="malformed"), {"server", "network"}, True),
        (Answer(LONG, fault="error"), {"model_unavailable"}, True),
        (Answer(LONG, finish="content_filter"), {"content_filter"}, True),
    ],
    ids=["refused", "dropped", "silent", "empty", "reset", "cut", "stall", "malformed", "error event", "filtered"],
)
async def test_a_broken_attempt_is_replaced_by_the_fallback(route, server, backup, spans, step, kinds, partial):
    server.script(step)
    backup.script("The replacement.")
    primary = make_model(route, server, f"http://127.0.0.1:{free_port()}" if step == "refused" else None)
    limits = {"first_token_timeout": 1.5} if step == "hang" else {"idle_timeout": 0.3} if kinds == {"timeout"} else {}
    strategy = RetryStrategy(same_model_retries=0, **limits)
    stream = Agent([primary, make_model("chat_completions", backup)], retry_strategy=strategy).stream("Hi")
    events, rebuilt = await collect(stream), []
    for event in events:
        add_stream_item(rebuilt, event)

    notices = [event for event in events if event.type in ("attempt_discarded", "model_switched")]
    assert [event.type for event in notices] == ["attempt_discarded"] * partial + ["model_switched"]
    assert notices[-1].kind in kinds
    assert rebuilt == stream.result.new_items == [OutputText("The replacement.")]
    assert (len(server.requests), len(backup.requests)) == (step != "refused", 1)
    assert [span.attributes.get("error.type") for span in spans.named("chat")] == [notices[-1].kind, None]
    assert_sendable(stream.result.history)


async def test_half_a_character_does_not_end_the_run(route, server):
    # The stand-in sends a chunk for each word, and for each half of the arguments.
    arguments = '{"text": "abcdefg\ud83d\ude00hijklmnopqrstuv"}'

    async def echo(text: str):
        return text

    first = Answer("A \udc00 b", "Hm \ud83d so.", SIGNATURE, [("call_a1", "echo", arguments)])
    server.script(first, Answer(["Look: \ud83d", "\ude00", " \ud83d", " done."]))
    stream = Agent(make_model(route, server), instructions="Read \udce9.txt", tools=[echo], retry_strategy=ONCE).stream(
        "Hi"
    )
    streamed = "".join(event.delta for event in await collect(stream) if event.type == "delta_output_text")
    assert stream.result.output == "Look: 😀 ? done." and streamed == "A ? b" + stream.result.output
    assert results(stream.result.history) == ["abcdefg😀hijklmnopqrstuv"]


async def test_very_deep_arguments_do_not_end_the_run(route, server):
    server.script(Answer(calls=[("call_a1", "unknown", '{"a":' * 300 + "1" + "}" * 300)]), "Sorry.")
    assert (await Agent(make_model(route, server), tools=[add], retry_strategy=ONCE).run("Hi")).output == "Sorry."
    assert server.requests[1].text.count("{") < 100


async def test_arguments_stream_after_their_call_begins(route, server):
    calls = [("call_a1", "math_add", '{"left": 1, "right": 2}'), ("call_b2", "math_add", '{"left": 30, "right": 4}')]
    server.script(Answer("So.", "Hm.", calls=calls))
    request = ModelRequest(None, [InputText("Add.")], [ToolDef("math_add", "Add.", {"type": "object"})])
    *events, response = await collect(make_model(route, server).stream(request))
    streamed = {}
    for event in events:
        if isinstance(event, ToolUseStart):
            streamed[event.tool_use_id] = ""
        elif isinstance(event, DeltaToolArguments):
            streamed[event.tool_use_id] += event.delta
    assert streamed == {item.tool_use_id: item.content for item in response.items if item.type == "tool_use"}
    assert [json.loads(text)["left"] for text in streamed.values()] == [1, 30]
    assert [event.delta for event in events if getattr(event, "starts_item", False)] == ["Hm.", "So."]


async def test_a_whole_answer_where_a_stream_was_asked_for(route, server):
    answers = [Answer("Adding.", calls=[("call_a1", "math_add", '{"left": 1, "right": 2}')]), Answer("Three.")]
    for answer, content_type in zip(answers, ("application/json", "text/plain"), strict=True):
        body = json.dumps(wire.whole(wire_format(route), answer, {"model": "m"}), indent=2).encode()
        server.script(Raw([body[:40], body[40:]], content_type=content_type))
    result = await Agent(make_model(route, server), tools=[add], retry_strategy=ONCE).run("Add.")
    assert (result.output, results(result.history), result.usage.input_tokens) == ("Three.", ["3"], 200)


@pytest.mark.parametrize(
    ("reason", "kind"), [("sensitive", "content_filter"), ("MODEL_ARMOR", "content_filter"), ("brand_new", "unknown")]
)
async def test_an_unusual_ending_is_never_a_success(route, server, reason, kind):
    server.script(Answer("Half an", finish=reason))
    if wire_format(route) == "responses" and kind == "unknown":
        # This format has already said that the answer is incomplete.
        assert (await Agent(make_model(route, server)).run("Hi")).finish_reason == "length"
        return
    with pytest.raises(ModelError) as raised:
        await Agent(make_model(route, server)).run("Hi")
    assert (raised.value.kind, raised.value.usage.output_tokens, len(server.requests)) == (kind, 50, 1)


async def test_usage_before_a_break_is_counted(route, server):
    name = wire_format(route)
    events = list(wire.FORMATS[name](Answer(LONG), {"model": "m"}))
    if name == "responses":
        failed = events[-1]["response"] | {"status": "failed", "error": {"code": "server_error", "message": "Broke."}}
        events[3:] = [{"type": "response.failed", "response": failed}]
    else:
        counts = {"chat": "usage", "gemini": "usageMetadata"}.get(name)
        reported = next((event[counts] for event in events if counts and counts in event), None)
        events = [event | ({counts: reported} if counts else {}) for event in events[:3]]
    server.script(Raw(list(map(wire.encode, events))))
    with pytest.raises(ModelError) as raised:
        await Agent(make_model(route, server, prices=Prices(1, 0)), retry_strategy=ONCE).run("Hi")
    usage = raised.value.usage
    assert (usage.input_tokens, usage.cost, usage.complete) == (100, pytest.approx(100 / 1e6), False)


async def test_an_endless_line_is_cut_off(route, server, monkeypatch):
    monkeypatch.setattr(sse, "MAX_EVENT_BYTES", 1_000_000)
    server.script(Raw(itertools.chain([b"data: "], itertools.repeat(b"x" * 100_000, 1000))))
    with pytest.raises(ModelError, match="larger than 1 MB"):
        await Agent(make_model(route, server), retry_strategy=ONCE).run("Hi")
    await eventually(lambda: server.requests[0].closed_early)


async def test_a_repetitive_answer_is_not_a_broken_one(route, server):
    server.script("zero " * 150)
    assert (await Agent(make_model(route, server), retry_strategy=ONCE).run("Hi")).output == "zero " * 150


async def test_a_base_url_may_have_a_query_and_stray_whitespace(route, server):
    server.script("Hi.", "Hi.")
    await Agent(make_model(route, server)).run("Hi")
    base_url = f" {server.url}{ROUTES[route][2]}/?tenant=acme\n"
    await Agent(make_model(route, server, base_url=base_url, headers={"X-Team": "ops\n"})).run("Hi")
    plain, with_query = (urlsplit(request.path) for request in server.requests)
    assert with_query.path == plain.path and server.requests[1].headers["x-team"] == "ops"
    assert parse_qs(with_query.query) == parse_qs(plain.query) | {"tenant": ["acme"]}
