"""The same behaviour on every route, through real litellm and our own transport."""

import asyncio
import base64
import json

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
    ToolResultText,
    ToolUse,
    add_stream_item,
    dump_history,
    load_history,
    tool,
)
from spanwise.models import Prices
from tests.models.routes import KEY, ROUTES, make_model
from tests.support.checks import assert_sendable, collect, results
from tests.support.server import Status, eventually, free_port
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
    assert usage.reasoning_tokens == (None if route == "anthropic" else 30)
    assert usage.cost == pytest.approx((20 * 1 + 80 * 0.5 + 50 * 2) / 1e6)
    (request,) = server.requests
    assert all(text in request.text for text in ("Be brief.", "Hi!", "77"))
    assert KEY in str(request.headers) and request.headers["x-tenant"] == "acme"
    assert ("cache_control" in request.text) == (route in ("anthropic", "openrouter"))


async def test_cost_comes_from_the_table_or_is_unknown(route, server):
    server.script("Hi.")
    per_million = {
        "openai": 20 * 0.4 + 80 * 0.1 + 50 * 1.6,
        "litellm": 20 * 0.4 + 80 * 0.1 + 50 * 1.6,
        "openai_responses": 20 * 1.25 + 80 * 0.125 + 50 * 10,
        "anthropic": 20 * 1 + 80 * 0.1 + 50 * 5,
        "gemini": 20 * 0.3 + 80 * 0.03 + 50 * 2.5,
        "vertex": 20 * 0.3 + 80 * 0.03 + 50 * 2.5,
    }
    cost = (await Agent(make_model(route, server)).run("Hi")).usage.cost
    assert cost == (pytest.approx(per_million[route] / 1e6) if route in per_million else None)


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
    for other in ROUTES:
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


async def test_structured_output_with_tools_and_a_repair(route, server):
    server.script(
        Answer(calls=[("call_a1", "math_add", '{"left": 1, "right": 2}')]),
        Answer(calls=[("call_a2", "final_output", '{"name": "Faro", "people": "many"}')]),
        Answer(calls=[("call_a3", "final_output", '{"name": "Faro", "people": 3}')]),
    )
    result = await Agent(make_model(route, server), tools=[add], output=City).run("Count.")
    assert result.output == City(name="Faro", people=3)
    assert len(server.requests) == 3
    assert "math_add" in server.requests[0].text and "final_output" in server.requests[0].text
    assert "valid integer" in server.requests[2].text


async def test_structured_output_without_tools(route, server):
    def answer(request):
        native = "json_schema" in request.text
        assert native == (route not in ("anthropic", "gemini", "vertex", "openrouter"))
        return '{"value": [1, 2]}' if native else Answer(calls=[("call_a1", "final_output", '{"value": [1, 2]}')])

    server.script(answer)
    assert (await Agent(make_model(route, server), output=list[int]).run("List.")).output == [1, 2]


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
        assert route == "vertex" or KEY not in str(raised.value)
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
    stream = Agent(make_model(route, server), tools=[echo], retry_strategy=ONCE).stream("Hi")
    streamed = "".join(event.delta for event in await collect(stream) if event.type == "delta_output_text")
    assert stream.result.output == "Look: 😀 ? done." and streamed == "A ? b" + stream.result.output
    assert results(stream.result.history) == ["abcdefg😀hijklmnopqrstuv"]


async def test_very_deep_arguments_do_not_end_the_run(route, server):
    server.script(Answer(calls=[("call_a1", "unknown", '{"a":' * 300 + "1" + "}" * 300)]), "Sorry.")
    assert (await Agent(make_model(route, server), tools=[add], retry_strategy=ONCE).run("Hi")).output == "Sorry."
    assert server.requests[1].text.count("{") < 100
