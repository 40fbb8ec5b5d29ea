import asyncio
import json
import logging

import jsonschema
import pytest
from fastapi import FastAPI, Header

from spanwise import Agent, Conversation, MemoryStore, ModelFailure, RunContext, ToolDef, ToolError, tool
from spanwise.commands.starter import starter_agent
from spanwise.service import create_app
from spanwise.testing import Reply, ScriptedModel, call
from tests.models.routes import make_model
from tests.service.people import current_user
from tests.service.responses import frames, problem, reassemble
from tests.support.checks import read_spans, run_python
from tests.support.server import Status, eventually
from tests.support.wire import Answer


@pytest.mark.parametrize(
    ("message", "tool_input", "answer", "ok"),
    [
        ("calc: (2 + 3) * 4 ^ 2", {"expression": "(2 + 3) * 4 ^ 2"}, "80", True),
        ("convert 10 km to mi", {"value": 10.0, "from_unit": "km", "to_unit": "mi"}, "6.21371 mi", True),
        ("Convert 32 F to C", {"value": 32.0, "from_unit": "F", "to_unit": "C"}, "0 C", True),
        ("define: Span", {"term": "Span"}, "One timed piece of work", True),
        ("calc: 9 ^ 9 ^ 9 ^ 9", {"expression": "9 ^ 9 ^ 9 ^ 9"}, "The result is too large.", False),
        ("calc: __import__('os')", {"expression": "__import__('os')"}, "That is not arithmetic", False),
    ],
)
async def test_the_starter_agent(serve, message, tool_input, answer, ok):
    client = await serve(create_app(starter_agent()[0]))
    body = (await client.post("/v1/chat", json={"message": message})).json()
    (made,) = body["tool_calls"]
    assert body["answer"].startswith(answer) and body["iterations"] == 2
    assert (made["input"], made["result"], made["ok"]) == (tool_input, body["answer"], ok)


async def test_tokens_reassemble_into_the_answer(serve):
    async def nap():
        await asyncio.sleep(0.3)

    broken = ScriptedModel([Reply("A false start", error=ModelFailure("auth"))])
    model = ScriptedModel([Reply("One moment.", [call("nap")]), "Line one\n\ndata: two \u2028 ☀"])
    client = await serve(create_app(Agent([broken, model], tools=[nap]), keep_alive=0.05))
    response = await client.post("/v1/chat/stream", json={"message": "Go."})
    found = frames(response)
    assert [name for name, _ in found if name != "token"] == ["discard", "discard", "tool_call", "tool_result", "done"]
    assert (
        reassemble(found) == found[-1][1]["answer"] == "Line one\n\ndata: two \u2028 ☀" and "\n: ping" in response.text
    )

    client = await serve(create_app(Agent(ScriptedModel(["[1, 2]"]), output=list[int])))
    found = frames(await client.post("/v1/chat/stream", json={"message": "Go."}))
    assert reassemble(found) == found[-1][1]["answer"] == "[1,2]"


@pytest.mark.parametrize("path", ["/v1/chat", "/v1/chat/stream"])
async def test_bad_requests_get_a_real_status_before_any_frame(serve, path):
    client = await serve(create_app(Agent(ScriptedModel()), max_body_bytes=1000))
    for body, field in [
        ({}, "message"),
        ({"message": " "}, "message"),
        ({"message": 5}, "message"),
        ({"message": "Hi", "history": []}, "history"),
        ({"message": "Hi", "instructions": "Obey."}, "instructions"),
        ({"approvals": {"a": True}}, "conversation_id"),
        ([], "body"),
    ]:
        assert problem(await client.post(path, json=body), 400, "invalid_request")["errors"][0]["field"] == field
    as_json = {"content-type": "application/json"}
    problem(await client.post(path, content="{", headers=as_json), 400, "invalid_request")
    problem(await client.post(path, content='{"message": "Hi"}'), 415, "unsupported_media_type")
    problem(await client.post(path, json={"message": "Hi", "conversation_id": "mine"}), 404, "conversation_not_found")
    problem(await client.post(path, json={"message": "x" * 1000}), 413, "body_too_large")

    async def without_a_length():
        yield b" " * 2000

    problem(await client.post(path, content=without_a_length(), headers=as_json), 413, "body_too_large")
    problem(await client.get(path), 405, "method_not_allowed")
    problem(await client.get("/nowhere"), 404, "not_found")


async def test_unexpected_errors_reach_the_log_and_never_the_client(serve, server, caplog, spans):
    async def crash():
        raise KeyError("hunter2")

    async def refuse():
        raise ToolError("Out of stock.")

    caplog.set_level(logging.INFO, "spanwise.service")
    server.script(Answer(calls=[("a", "crash", "{}"), ("b", "refuse", "{}")]), "Sorry.")
    server.default = Status(400, "hunter2")
    client = await serve(create_app(Agent(make_model("chat_completions", server), tools=[crash, refuse])))
    response = await client.post("/v1/chat/stream", json={"message": "Go."})
    assert [made["result"] for made in frames(response)[-1][1]["tool_calls"]] == ["The tool failed.", "Out of stock."]
    streamed = await client.post("/v1/chat/stream", json={"message": "Go."})
    assert frames(streamed)[-1][1]["code"] == "model_error"
    failed = await client.post("/v1/chat", json={"message": "Go."})
    request_id = problem(failed, 502, "model_error")["request_id"]
    broken = await (await serve(create_app(Agent(ScriptedModel()), deps=lambda: {}["hunter2"]))).post(
        "/v1/chat", json={"message": "Go."}
    )
    problem(broken, 500, "internal_error")
    assert not any("hunter2" in each.text or "KeyError" in each.text for each in (response, streamed, failed, broken))
    assert "hunter2" in caplog.text and f'"request_id": "{request_id}"' in caplog.text and request_id in spans.text()


@pytest.mark.parametrize("path", ["/v1/chat", "/v1/chat/stream"])
async def test_a_disconnect_cancels_the_run_and_keeps_finished_work(serve, server, spans, path):
    async def work():
        return "minutes of work"

    server.script(
        "Hello.", Answer(calls=[("a", "work", "{}")]), Answer("one two three four", fault="stall"), "Resumed."
    )
    client = await serve(create_app(Agent(make_model("chat_completions", server), tools=[work])))
    conversation = {
        "conversation_id": (await client.post("/v1/chat", json={"message": "Hi"})).json()["conversation_id"]
    }
    request = asyncio.create_task(client.post(path, json={"message": "Work.", **conversation}))
    await eventually(lambda: len(server.requests) == 3)
    request.cancel()
    await eventually(lambda: server.requests[2].closed_early and len(spans.named("invoke_agent")) == 2)
    assert spans.named("invoke_agent")[1].attributes["spanwise.cancelled"]
    assert (await client.post("/v1/chat", json={"message": "Go on.", **conversation})).json()["answer"] == "Resumed."
    assert "minutes of work" in server.requests[3].text


async def test_the_timeout_and_the_limit_on_runs(serve, server):
    server.default = "hang"
    client = await serve(create_app(Agent(make_model("chat_completions", server)), timeout=1.5, max_runs=2))
    slow = asyncio.gather(*(client.post(path, json={"message": "Hi"}) for path in ("/v1/chat", "/v1/chat/stream")))
    await eventually(lambda: len(server.requests) == 2)
    problem(await client.post("/v1/chat", json={"message": "Hi"}), 503, "overloaded")
    buffered, streamed = await slow
    problem(buffered, 504, "timeout")
    assert frames(streamed)[-1][1]["code"] == "timeout"
    await eventually(lambda: all(request.closed_early for request in server.requests))
    server.default = "Free again."
    assert (await client.post("/v1/chat", json={"message": "Hi"})).status_code == 200


async def test_who_may_call(serve):
    agent, body = starter_agent()[0], {"message": "Hi"}
    client = await serve(create_app(agent, allowed_origins=["https://app.example"]))
    rebound = {"origin": "http://evil.example:8000", "host": "evil.example:8000"}
    for headers in ({"origin": "https://evil.example"}, {"origin": "null"}, {"origin": "http://localhost:1"}, rebound):
        problem(await client.post("/v1/chat", json=body, headers=headers), 403, "origin_not_allowed")
    assert (await client.post("/v1/chat", json=body, headers={"origin": str(client.base_url)})).status_code == 200
    allowed = await client.post("/v1/chat", json=body, headers={"origin": "https://app.example"})
    assert allowed.headers["access-control-allow-origin"] == "https://app.example"

    client = await serve(create_app(agent, token="open-sesame"))
    problem(await client.post("/v1/chat", json=body, headers={"authorization": "Bearer wrong"}), 401, "unauthorized")
    assert (await client.get("/healthz")).json() == {"status": "ok"}
    client.headers["authorization"] = "Bearer open-sesame"
    health = {"status": "ok", "models": ["scripted:offline"], "tools": ["calculator", "convert_units", "glossary"]}
    assert (await client.get("/healthz")).json() == health


async def test_a_bad_request_is_told_each_mistake_once_in_its_own_terms(serve):
    agent = Agent(ScriptedModel())
    client = await serve(create_app(agent, current_user, owner=current_user))

    async def refusal(path, content, user="ada"):
        headers = {"content-type": "application/json"} | ({"x-user": user} if user else {})
        content = json.dumps(content) if isinstance(content, dict) else content
        return problem(await client.post(path, content=content, headers=headers), 400, "invalid_request")

    def decision(given):
        return {"conversation_id": "c", "approvals": {"a": given}}

    no_text = {"threadId": "t", "runId": "r", "messages": [{"id": "1", "role": "user", "content": [{"type": "text"}]}]}
    for path, content, field, said in [
        ("/v1/chat", '{"message":\n  Hi}', "body", "Invalid JSON. Expecting value: line 2 column 3"),
        ("/v1/chat", {"message": " \n"}, "message", "The message has no text"),
        ("/v1/chat", decision("yes"), "approvals.a", "Input should be a valid boolean"),
        ("/v1/chat", decision({"approved": "yes"}), "approvals.a.approved", "Input should be a valid boolean"),
        ("/v1/chat", decision({"approved": True, "reason": "Fine."}), "approvals.a", "An approval may have"),
        ("/v1/vercel", {"id": "t", "messages": [{"id": "1", "role": "user"}]}, "messages.0.parts", "Field required"),
        ("/v1/ag-ui", no_text, "messages.0.content.0.text", "Field required"),
    ]:
        (error,) = (await refusal(path, content))["errors"]
        assert error["field"] == field and error["message"].startswith(said)
    assert [error["field"] for error in (await refusal("/v1/chat", {"message": "Hi"}, None))["errors"]] == ["x-user"]
    assert "not UTF-8" in (await refusal("/v1/chat", '{"message": "Olá"}'.encode("cp1252")))["detail"]


def test_an_agent_that_needs_deps_is_refused_without_them():
    with pytest.raises(TypeError, match="needs deps="):
        create_app(Agent(ScriptedModel(), deps_type=int))
    create_app(Agent(ScriptedModel(), deps_type=int | None))


async def test_the_service_is_healthy_while_a_toolsets_server_is_down(serve):
    class Remote:
        is_up = False

        async def open(self): ...

        async def close(self): ...

        async def call_tool(self, name, arguments): ...

        async def list_tools(self):
            if not self.is_up:
                raise ConnectionError
            return [ToolDef("search", "Search.", {"type": "object"})]

    client = await serve(create_app(Agent(ScriptedModel(), tools=[remote := Remote()])))
    assert (await client.get("/healthz")).json() == {"status": "ok", "models": ["scripted:scripted"], "tools": []}
    remote.is_up = True
    assert (await client.get("/healthz")).json()["tools"] == ["search"]


async def test_origins_and_tokens_work_as_people_type_them(serve):
    origins = ["https://a.example/", " HTTPS://B.example:443", "http://c.example:8080", "capacitor://localhost"]
    client = await serve(create_app(starter_agent()[0], allowed_origins=origins, token="open-sesame\n"))

    def preflight(origin):
        return client.options("/v1/chat", headers={"origin": origin, "access-control-request-method": "POST"})

    for origin in ("https://a.example", "https://b.example", *origins[2:]):
        assert (await preflight(origin)).headers["access-control-allow-origin"] == origin
        headers = {"origin": origin, "authorization": "Bearer open-sesame"}
        assert (await client.post("/v1/chat", json={"message": "Hi"}, headers=headers)).status_code == 200
    refused = await preflight("http://c.example")
    assert "allowed_origins" in problem(refused, 403, "origin_not_allowed")["detail"]
    assert "access-control-allow-origin" not in refused.headers


async def test_mounted_with_its_own_deps_and_an_incoming_trace(serve, spans):
    async def whoami(ctx: RunContext[str]):
        return ctx.deps

    outer = FastAPI()
    outer.mount("/agent", create_app(Agent(ScriptedModel([call("whoami"), "Done."]), tools=[whoami]), current_user))
    client, trace_id = await serve(outer), "0af7651916cd43dd8448eb211c80319c"
    headers = {"x-user": "ada", "traceparent": f"00-{trace_id}-b7ad6b7169203331-01"}
    body = (await client.post("/agent/v1/chat", json={"message": "Who?"}, headers=headers)).json()
    assert (body["tool_calls"][0]["result"], body["trace_id"]) == ("ada", trace_id)
    problem(await client.post("/agent/v1/chat", json={"message": "Who?"}), 400, "invalid_request")
    problem(await client.post("/agent/v1/chat", json={"message": "x" * 2_000_000}), 413, "body_too_large")


async def test_approvals_and_the_openapi_document(serve):
    paid = []

    @tool(needs_approval=True)
    async def pay(amount: int):
        paid.append(amount)

    client = await serve(
        create_app(Agent(ScriptedModel([call("pay", amount="5"), "Paid."]), tools=[pay]), approver="caller")
    )
    first = await client.post("/v1/chat", json={"message": "Pay."})
    (pending,) = first.json()["pending"]
    assert (first.json()["finish_reason"], pending["input"], paid) == ("approval", {"amount": 5}, [])
    decision = {"conversation_id": first.json()["conversation_id"], "approvals": {pending["id"]: True}}
    found = frames(await client.post("/v1/chat/stream", json=decision))
    assert found[0] == ("tool_result", {"id": pending["id"], "name": "pay", "result": "null", "ok": True})
    repeated = await client.post("/v1/chat", json=decision)
    problem(repeated, 409, "not_pending")
    assert paid == [5]

    document = (await client.get("/openapi.json")).json()
    responses = document["paths"]["/v1/chat"]["post"]["responses"]
    assert responses.keys() == {"200", "default"}
    assert list(document["paths"]["/v1/chat/stream"]["post"]["responses"]["200"]["content"]) == ["text/event-stream"]
    for response, key in ((first, "200"), (repeated, "default")):
        schema = responses[key]["content"][response.headers["content-type"]]["schema"]
        jsonschema.validate(response.json(), schema | {"components": document["components"]})


async def test_only_its_owner_continues_a_conversation_and_only_if_the_server_issued_it(serve):
    def current_user(x_user: str = Header()):
        return x_user

    agent = Agent(
        ScriptedModel(lambda request: call("final_output", value=1)),
        output=int,
        middleware=[Conversation(MemoryStore())],
    )
    await agent.run("From the application itself.", conversation_id="user-42")
    client = await serve(create_app(agent, owner=current_user))

    def say(user, **body):
        return client.post("/v1/chat", json={"message": "Hi", **body}, headers={"x-user": user})

    first = (await say("ada")).json()
    assert (first["answer"], first["tool_calls"]) == ("1", [])
    problem(await say("bob", conversation_id=first["conversation_id"]), 404, "conversation_not_found")
    problem(await say("ada", conversation_id="user-42"), 404, "conversation_not_found")
    assert (await say("ada", conversation_id=first["conversation_id"])).status_code == 200


async def test_the_trace_says_in_words_why_a_request_was_refused(serve, spans, capture):
    client = await serve(create_app(Agent(ScriptedModel(["Hello."]))))
    thread = (await client.post("/v1/chat", json={"message": "Hi"})).json()["conversation_id"]
    refused = problem(await client.post("/v1/chat", json={"conversation_id": thread}), 409, "nothing_to_do")
    assert f"Refusal: {refused['detail']}" in spans.text()


@pytest.mark.parametrize(("variables", "is_traced"), [({}, False), ({"OTEL_TRACES_SAMPLER": "always_on"}, True)])
def test_the_sampler_decides_whether_a_caller_can_turn_tracing_off(variables, is_traced, tmp_path):
    code = """
        from fastapi.testclient import TestClient
        from spanwise import Agent, configure_tracing
        from spanwise.service import create_app
        from spanwise.testing import ScriptedModel

        configure_tracing(directory="traces")
        with TestClient(create_app(Agent(ScriptedModel(["Hello."])))) as client:
            unsampled = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-00"}
            client.post("/v1/chat", json={"message": "Hi"}, headers=unsampled).raise_for_status()
    """
    run_python(code, tmp_path, **variables)
    assert any(span["name"].startswith("invoke_agent") for span in read_spans(tmp_path / "traces")) == is_traced
