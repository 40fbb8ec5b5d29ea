"""Loading, following, cancelling and deleting a conversation, on the replica that runs it and on another."""

import asyncio
import logging
import socket
import sys
from contextlib import asynccontextmanager

import httpx
import pytest
from fastapi import FastAPI, Response
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from spanwise import Agent, Conversation, DiskStore, MemoryStore, ModelFailure
from spanwise.service import create_app
from spanwise.service import responses as service_responses
from spanwise.testing import Reply, ScriptedModel, call
from spanwise.usage import Usage
from tests.service.people import Work, current_user, desk, new_id, obedient, speaker, supervisor
from tests.service.responses import frames, opened, problem, reassemble
from tests.support.server import eventually, free_port
from tests.support.stores import OwnStore

ADA, BOB = {"x-user": "ada"}, {"x-user": "bob"}


@pytest.fixture(params=["same replica", "other replica", "a store of the user's"])
def replicas(request, serve):
    """Gives a client of the app that runs, one of the app that looks on, and their store."""

    async def start(agent, **options):
        stores = [OwnStore()] * 2 if "user" in request.param else [DiskStore("store"), DiskStore("store")]
        clients = [await serve(create_app(agent, owner=current_user, store=store, **options)) for store in stores]
        for client in clients:
            client.headers.update(ADA)
        return clients[0], clients[request.param != "same replica"], stores[0]

    return start


async def begin_work(client, work, **headers):
    response = await opened(client, "POST", "/v1/chat/stream", json={"message": "work"}, headers=headers)
    await work.begun.wait()
    return response, f"/v1/conversations/{response.headers['x-conversation-id']}"


async def test_a_reloaded_page_follows_the_answer_to_its_end(replicas):
    work = Work()
    steps = [Reply("Wait.", [call("work")], reasoning="Hm."), Reply("All done.", usage=Usage(5, 2))]
    broken = ScriptedModel([Reply("A false start", error=ModelFailure("auth"))])
    holder, other, store = await replicas(
        Agent([broken, ScriptedModel(steps)], tools=[work.tool]), on_disconnect="continue"
    )
    first, path = await begin_work(holder, work)
    await first.aclose()
    state = (await other.get(path)).json()
    assert state["running"] and state["messages"][1]["tool_calls"][0]["ok"] is None
    followers = [await opened(other, "GET", f"{path}/stream") for _ in range(2)]
    await followers.pop().aclose()
    work.may_end.set()
    await followers[0].aread()
    found = frames(followers[0])
    assert [name for name, _ in found if name != "token"] == ["discard", "tool_call", "tool_result", "done"]
    done = found[-1][1]
    assert reassemble(found) == done["answer"] == "All done." and "start" not in followers[0].text
    assert (done["iterations"], done["usage"]["output_tokens"], done["tool_calls"][0]["result"]) == (2, 2, "worked")
    state = (await other.get(path)).json()
    assert [(one["role"], one["text"], one["reasoning"]) for one in state["messages"]] == [
        ("user", "work", ""),
        ("assistant", "Wait.", "Hm."),
        ("assistant", "All done.", ""),
    ]
    assert not state["running"] and (await other.get(f"{path}/stream")).status_code == 204
    assert len(await store.list_keys()) == 1


async def test_a_cancel_stops_the_run_and_only_that_one(replicas):
    work = Work()
    holder, other, store = await replicas(Agent(ScriptedModel(obedient), tools=[work.tool]))
    first, path = await begin_work(holder, work)
    follower = await opened(other, "GET", f"{path}/stream")
    assert (await other.post(f"{path}/cancel")).status_code == 204
    for response in (first, follower):
        await response.aread()
        assert frames(response)[-1][1]["code"] == "cancelled"
    state = (await other.get(path)).json()
    assert not state["running"] and state["messages"][1]["tool_calls"][0]["ok"] is False
    assert len(await store.list_keys()) == 1 and (await other.post(f"{path}/cancel")).status_code == 204

    # As a replica leaves it that dies while it cancels.
    await store.write(f"{(await store.list_keys())[0]}.cancel", "stale")
    asyncio.get_running_loop().call_later(0.5, work.may_end.set)
    again = await holder.post("/v1/chat", json={"message": "work", "conversation_id": state["conversation_id"]})
    assert again.json()["answer"] == "worked" and len(await store.list_keys()) == 1


async def test_deleting_stops_the_run_and_leaves_nothing(replicas):
    work = Work()
    holder, other, store = await replicas(Agent(ScriptedModel(obedient), tools=[work.tool]))
    first, path = await begin_work(holder, work)
    for method, suffix in [("GET", ""), ("DELETE", ""), ("GET", "/stream"), ("POST", "/cancel")]:
        problem(await other.request(method, path + suffix, headers=BOB), 404, "conversation_not_found")
    assert (await other.get(path)).json()["running"]
    assert (await other.delete(path)).status_code == 204
    await first.aread()
    assert frames(first)[-1][1]["code"] == "cancelled" and await store.list_keys() == []
    problem(await other.get(path), 404, "conversation_not_found")


async def test_readers_do_not_take_each_other_for_a_run(serve):
    class DistantStore(OwnStore):
        @asynccontextmanager
        async def lock(self, key, timeout=30):
            async with super().lock(key, timeout):
                await asyncio.sleep(0.01)
                yield

    client = await serve(create_app(Agent(ScriptedModel(obedient)), store=DistantStore()))
    conversation_id = (await client.post("/v1/chat", json={"message": "Hi"})).json()["conversation_id"]
    loads = await asyncio.gather(*(client.get(f"/v1/conversations/{conversation_id}") for _ in range(40)))
    assert [load.json()["running"] for load in loads] == [False] * 40


async def test_a_follower_learns_that_the_run_failed(replicas):
    work = Work()
    holder, other, _ = await replicas(Agent(ScriptedModel([call("work"), ModelFailure("auth")]), tools=[work.tool]))
    first, path = await begin_work(holder, work)
    follower = await opened(other, "GET", f"{path}/stream")
    work.may_end.set()
    await asyncio.gather(first.aread(), follower.aread())
    error = frames(follower)[-1][1]
    assert error["code"] == ("model_error" if other is holder else "interrupted") and error["tool_calls"][0]["ok"]


@pytest.mark.parametrize("run_id", [None, "job"])
async def test_a_run_of_the_applications_own_can_be_followed(serve, run_id):
    work, conversations = Work(), Conversation(MemoryStore())
    agent = Agent(ScriptedModel(obedient), tools=[work.tool], middleware=[conversations])
    client = await serve(create_app(agent, owner=current_user))
    await conversations.claim("inbox", "ada")
    job = asyncio.create_task(agent.run("work", conversation_id="inbox", run_id=run_id))
    await work.begun.wait()
    follower = await opened(client, "GET", "/v1/conversations/inbox/stream", headers=ADA)
    work.may_end.set()
    await asyncio.gather(job, follower.aread())
    assert frames(follower)[-1][1]["answer"] == "worked"


async def test_a_run_that_goes_on_alone_keeps_its_deps_and_its_place(serve):
    work, closed = Work(), []

    async def session():
        try:
            yield "open"
        finally:
            closed.append(work.may_end.is_set())

    agent = Agent(ScriptedModel(obedient), tools=[work.tool])
    client = await serve(create_app(agent, session, on_disconnect="continue", max_runs=1))
    first, path = await begin_work(client, work)
    await first.aclose()
    follower = await opened(client, "GET", f"{path}/stream")
    problem(await client.get(f"{path}/stream"), 503, "overloaded")
    thread = {"id": new_id(), "messages": [{"id": "1", "role": "user", "parts": [{"type": "text", "text": "Hi"}]}]}
    refused = await client.post("/v1/vercel", json=thread)
    assert problem(refused, 503, "overloaded") and refused.headers["retry-after"]
    work.may_end.set()
    await follower.aread()
    await eventually(lambda: len(closed) == 4)
    assert closed == [False, False, True, True]


async def test_a_client_that_reads_nothing_holds_up_no_run_and_is_dropped(serve, monkeypatch, caplog):
    monkeypatch.setattr(service_responses, "_SEND_SECONDS", 1)
    caplog.set_level(logging.INFO, "spanwise.service")
    work, answer = Work(), ("x" * 10_000 + " ") * 1500
    client = await serve(
        create_app(Agent(ScriptedModel([call("work"), answer]), tools=[work.tool]), store=MemoryStore())
    )
    first, path = await begin_work(client, work)
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.connect((client.base_url.host, client.base_url.port))
        stalled.sendall(f"GET {path}/stream HTTP/1.1\r\nhost: localhost\r\n\r\n".encode())
        await asyncio.to_thread(stalled.recv, 1)
        work.may_end.set()
        await first.aread()
        assert frames(first)[-1][1]["answer"] == answer
        await eventually(lambda: '"path": "/v1/conversations/{id}/stream"' in caplog.text)


async def test_a_supervisor_lists_and_decides_calls(serve):
    paid, conversations = [], Conversation(MemoryStore())
    agent = desk(paid, conversations)
    client = await serve(create_app(agent, current_user, owner=current_user, approver=supervisor, show_tools=False))
    say = speaker(client)
    await agent.run('refund {"amount": 1}', conversation_id="the-applications-own")
    await say("bob", "locate")
    paused = (await say("ada", 'refund {"amount": "70"}')).json()
    assert paused["pending"][0]["input"] is None
    problem(await client.get("/v1/approvals", headers=ADA), 403, "not_an_approver")
    (waiting,) = (await client.get("/v1/approvals", headers={"x-user": "boss"})).json()["approvals"]
    own = {"conversation_id": paused["conversation_id"]}
    assert waiting == {"id": "call", "name": "refund", "input": {"amount": 70}, "owner": "ada"} | own
    path = f"/v1/conversations/{paused['conversation_id']}"
    problem(await client.get(path, headers={"x-user": "boss"}), 404, "conversation_not_found")
    assert (await client.get(path, headers=ADA)).json()["pending"] == paused["pending"]
    await say("boss", approvals={"call": True}, **own)
    assert paid == [(70, "ada", "ada")]
    assert (await client.get("/v1/approvals", headers={"x-user": "boss"})).json() == {"approvals": []}


async def test_a_decision_goes_on_with_the_applications_own_durable_run(serve):
    paid, conversations = [], Conversation(MemoryStore())
    agent = desk(paid, conversations)
    say = speaker(await serve(create_app(agent, owner=current_user, approver=supervisor)))
    await conversations.claim("billing", "ada")
    job = {"input": 'refund {"amount": 1}', "conversation_id": "billing", "run_id": "invoice-7"}
    await agent.run(**job)
    await say("boss", approvals={"call": True}, conversation_id="billing", key="decision")
    assert (await agent.run(**job)).output == "refunded" and len(paid) == 1


async def test_a_new_route_is_guarded_and_traced_without_being_listed(serve, spans):
    app = create_app(Agent(ScriptedModel()), token="open-sesame", max_body_bytes=100)

    @app.post("/v1/notes/{name}")
    async def note(name: str, body: dict):
        return name

    client = await serve(app)
    problem(await client.post("/v1/notes/diary", json={}), 401, "unauthorized")
    client.headers["authorization"] = "Bearer open-sesame"
    problem(await client.post("/v1/notes/diary", json={"text": "x" * 100}), 413, "body_too_large")
    assert (await client.post("/v1/notes/diary", json={})).json() == "diary"
    await client.get("/healthz")
    await eventually(lambda: len(spans.all()) == 3)
    assert {span.name for span in spans.all()} == {"POST /v1/notes/{name}"}


async def test_every_route_asks_the_dependency_that_turns_strangers_away(serve):
    client = await serve(create_app(Agent(ScriptedModel()), deps=current_user))
    paths = (await client.get("/openapi.json")).json()["paths"]
    del paths["/healthz"]
    for path, methods in paths.items():
        for method in methods:
            refused = problem(await client.request(method, path.format(id=new_id())), 400, "invalid_request")
            assert "x-user" in [error["field"] for error in refused["errors"]]


async def test_a_dependency_sets_its_cookie_once_and_hears_of_a_failure(serve):
    rolled_back = []

    def session(response: Response):
        response.set_cookie("session", "1")
        try:
            yield "ada"
        except Exception:
            rolled_back.append(True)
            raise

    client = await serve(create_app(Agent(ScriptedModel(["A.", "B.", ModelFailure("auth")])), owner=session))
    responses = [await client.post(path, json={"message": "Hi"}) for path in ("/v1/chat", "/v1/chat/stream")]
    for response in (*responses, await client.get("/v1/vercel/1")):
        assert len(response.headers.get_list("set-cookie")) == 1
    problem(await client.post("/v1/chat", json={"message": "Hi"}), 502, "model_error")
    assert rolled_back == [True]


async def test_the_commands_options_reach_the_app(launch):
    port = free_port()
    options = ["--port", port, "--hide-tools", "--on-disconnect", "continue", "--max-body-bytes", 100]
    launch([sys.executable, "-m", "spanwise", "serve", *options], port)
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}") as client:
        (made,) = (await client.post("/v1/chat", json={"message": "calc: 6 * 7"})).json()["tool_calls"]
        assert (made["name"], made["input"], made["result"]) == ("calculator", None, None)
        problem(await client.post("/v1/chat", json={"message": "x" * 100}), 413, "body_too_large")


async def test_no_id_or_key_reaches_a_span_or_a_log(serve, spans, caplog):
    """Not even those of the site that mounts the service, or of its server."""
    caplog.set_level(logging.DEBUG, "spanwise")
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    store, site = MemoryStore(), FastAPI(telemetry={"tracer_provider": provider})
    site.mount("/agent", create_app(Agent(ScriptedModel(obedient)), store=store))
    caplog.set_level(logging.INFO, "uvicorn.access")
    client, thread, key = await serve(site, access_log=True), new_id(), new_id()
    message = {"id": "1", "role": "user", "parts": [{"type": "text", "text": "Hi"}]}
    began = await client.post("/agent/v1/vercel", json={"id": thread, "messages": [message]})
    keyed = await client.post("/agent/v1/chat", json={"message": "Hi"}, headers={"idempotency-key": key})
    secrets = [thread, began.headers["x-conversation-id"], keyed.json()["conversation_id"]]
    for secret in secrets:
        assert (await client.get(f"/agent/v1/conversations/{secret}")).json()["messages"]
        for path in (f"vercel/{secret}", f"vercel/{secret}/stream", f"conversations/{secret}/typo"):
            await client.get(f"/agent/v1/{path}")
        await client.post(f"/agent/v1/conversations/{secret}/cancel")
    logged = "\n".join(record.getMessage() for record in caplog.records if not record.name.startswith("http"))
    written = spans.text() + logged + str([(name, await store.read(name)) for name in await store.list_keys()])
    assert "GET /agent/v1/conversations/{id} HTTP" in logged and '"url.path": "/agent/v1/vercel/{id}"' in written
    assert not [secret for secret in (key, *secrets) if secret[-20:] in written]
    for shown in {span.attributes["gen_ai.conversation.id"] for span in spans.named("invoke_agent")}:
        problem(await client.get(f"/agent/v1/conversations/{shown}"), 404, "conversation_not_found")


async def test_a_mounted_app_serves_its_site_and_no_other(serve):
    site, body = FastAPI(), {"message": "Hi"}
    site.mount("/agent", app := create_app(Agent(ScriptedModel(obedient))))
    mounted, alone = await serve(site), await serve(app)
    own_page = {"origin": "https://shop.example", "host": "shop.example"}
    assert (await mounted.post("/agent/v1/chat", json=body, headers=own_page)).status_code == 200
    refused = await mounted.post("/agent/v1/chat", json=body, headers=own_page | {"origin": "https://other.example"})
    assert "allowed_origins" in problem(refused, 403, "origin_not_allowed")["detail"]
    problem(await alone.post("/v1/chat", json=body, headers=own_page), 403, "origin_not_allowed")
    behind_a_proxy = {"origin": "https://shop.example", "sec-fetch-site": "same-origin"}
    assert (await alone.post("/v1/chat", json=body, headers=behind_a_proxy)).status_code == 200


@pytest.mark.parametrize(
    "options",
    [
        {"on_disconnect": "contiune"},
        {"show_tools": ["refund"]},
        {"show_tools": asyncio.sleep},
        {"client_tools": "no"},
        {"token": " \n"},
        {"allowed_origins": "https://a.example"},
        *({"allowed_origins": [one]} for one in ("*", "a.example", "https://*.a.example", "https://a.example/chat")),
        {"client_tools": True, "show_tools": False},
    ],
)
def test_an_option_that_cannot_work_is_refused(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        create_app(Agent(ScriptedModel()), **options)
