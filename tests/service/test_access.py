"""One user's data never reaches another, and only the right people decide."""

import asyncio
import json
import logging
import re
import stat
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from fastapi import Header

from spanwise import (
    Agent,
    Conversation,
    DiskStore,
    MemoryStore,
    ModelFailure,
    ToolError,
    Transcript,
    file_tools,
    task_tools,
    tool,
)
from spanwise.service import create_app
from spanwise.testing import ScriptedModel, call
from tests.release.agents import counter
from tests.service.people import current_user, desk, obedient, speaker, supervisor
from tests.service.responses import frames, problem
from tests.support.middleware import hook
from tests.support.server import free_port

ROUTES = ["/v1/chat", "/v1/chat/stream"]


async def test_nothing_on_a_span_or_in_a_log_opens_a_conversation(serve, spans, caplog):
    caplog.set_level(logging.DEBUG, "spanwise")
    conversations = Conversation(store := MemoryStore())
    agent = counter([conversations, Transcript(store)])
    say = speaker(await serve(create_app(agent)))
    secret = (await say("ada", "Hi")).json()["conversation_id"]
    assert (await say("ada", "Hi", conversation_id=secret)).json()["answer"] == "3"
    assert (await agent.run("From a job.", conversation_id=secret)).output == "5"
    (shown,) = {span.attributes["gen_ai.conversation.id"] for span in spans.named("invoke_agent")}
    problem(await say("eve", "Hi", conversation_id=shown), 404, "conversation_not_found")
    await store.append(conversations.key(secret), "damage\n")
    problem(await say("ada", "Hi", conversation_id=secret), 500, "internal_error")
    written = spans.text() + caplog.text + await store.read("transcript.jsonl") + str(await store.list_keys())
    assert shown in caplog.text and secret[-32:] not in written


async def test_an_id_from_the_first_release_stays_off_new_spans(serve, spans):
    conversations = Conversation(MemoryStore())
    await conversations.claim(old_id := "0123456789abcdef" * 2, "")
    say = speaker(await serve(create_app(counter([conversations]))))
    assert (await say("ada", "Hi", conversation_id=old_id)).status_code == 200 and old_id not in spans.text()


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("owner", "scope", "same_user", "other_user"),
    [
        (current_user, None, True, False),
        (None, None, False, False),
        (current_user, "shared", True, True),
        (None, lambda ctx: ctx.deps, True, False),
    ],
)
async def test_files_and_tasks_are_private(serve, owner, scope, same_user, other_user, nested):
    store = MemoryStore()
    tools = [file_tools(store, scope=scope), task_tools(store, scope=scope)]
    agent = worker = Agent(ScriptedModel(obedient), name="worker", tools=tools)
    if nested:

        def delegate(request):
            last = request.messages[-1]
            return call("worker", input=last.content) if last.type == "input_text" else last.content

        agent = Agent(ScriptedModel(delegate), tools=[worker.as_tool()])
    say = speaker(await serve(create_app(agent, current_user, owner=owner, store=store)))
    first = await say("ada", 'write_file {"path": "diary", "content": "dear diary"}')
    own = {"conversation_id": first.json()["conversation_id"]}
    await say("ada", 'create_task {"title": "diary"}', **own)
    for message in ('read_file {"path": "diary"}', "list_files", "list_tasks"):
        answers = [await say("ada", message, **own), await say("ada", message), await say("bob", message)]
        found = [bool(re.search('dear diary|"diary"', answer.json()["answer"])) for answer in answers]
        assert found == [True, same_user, other_user]


@pytest.mark.parametrize("owner", [None, current_user])
@pytest.mark.parametrize("same_store", [False, True])
async def test_an_anonymous_conversations_files_and_tasks_are_deleted_with_it(serve, owner, same_store):
    workspace = MemoryStore()
    worker = Agent(ScriptedModel(obedient), name="worker", tools=[file_tools(workspace), task_tools(workspace)])
    agent = Agent(ScriptedModel(obedient), tools=[worker.as_tool()])
    client = await serve(create_app(agent, owner=owner, store=workspace if same_store else MemoryStore()))
    say = speaker(client)

    async def begin(user):
        write = json.dumps({"input": 'write_file {"path": "notes/diary", "content": "dear diary"}'})
        conversation_id = (await say(user, f"worker {write}")).json()["conversation_id"]
        create = json.dumps({"input": 'create_task {"title": "diary"}'})
        await say(user, f"worker {create}", conversation_id=conversation_id)
        return conversation_id

    await begin("bob")
    bobs = await workspace.list_keys("private/")
    adas_id = await begin("ada")
    both = await workspace.list_keys("private/")
    assert (len(bobs), len(both)) == (2, 4)
    assert (await client.delete(f"/v1/conversations/{adas_id}", headers={"x-user": "ada"})).status_code == 204
    # An owner's files are theirs in every conversation, so they stay.
    assert await workspace.list_keys("private/") == (both if owner else bobs)


async def test_a_delete_that_fails_part_way_can_be_repeated():
    class Flaky(MemoryStore):
        is_down = True

        async def delete(self, key):
            if self.is_down:
                raise ConnectionError
            await super().delete(key)

    conversations, workspace = Conversation(MemoryStore()), Flaky()
    tools = [file_tools(workspace), task_tools(conversations.store)]
    agent = Agent(ScriptedModel(obedient), tools=tools, middleware=[conversations])
    await conversations.claim("c", "")
    for message in ('write_file {"path": "diary", "content": "dear diary"}', 'create_task {"title": "diary"}'):
        await agent.run(message, conversation_id="c")
    with pytest.raises(ConnectionError):
        await conversations.delete("c", tool_stores=[workspace])
    assert await conversations.owner("c") == ""
    workspace.is_down = False
    await conversations.delete("c", tool_stores=[workspace])
    assert await workspace.list_keys() == await conversations.store.list_keys() == []


async def test_a_scope_that_names_nobody_reaches_no_files():
    with pytest.raises(ValueError, match="shared"):
        file_tools(MemoryStore(), scope="private")
    agent = Agent(ScriptedModel(obedient), tools=file_tools(MemoryStore(), scope=lambda ctx: None))
    assert (await agent.run("list_files")).output == "The tool failed with TypeError."


def test_an_agent_that_can_ask_for_approval_needs_an_approver():
    boss = Agent(ScriptedModel(), tools=[desk([]).as_tool()])
    for agent in (desk([]), boss):
        with pytest.raises(ValueError, match="say who decides"):
            create_app(agent)
    with pytest.raises(ValueError, match='"caller"'):
        create_app(boss, approver="client")
    for owner in (current_user, None):
        with pytest.raises(ValueError, match="owner_deps"):
            create_app(boss, lambda: None, owner=owner, approver=supervisor)


async def test_with_no_owner_an_approvers_deps_still_never_run_the_tool(serve):
    paid = []
    say = speaker(await serve(create_app(desk(paid), current_user, approver=supervisor, owner_deps=lambda _: "guest")))
    own = {"conversation_id": (await say("ada", 'refund {"amount": 1}')).json()["conversation_id"]}
    problem(await say("boss", None, "/v1/chat/stream", approvals={"other": True}, **own), 409, "not_pending")
    await say("boss", approvals={"call": True}, **own)
    assert paid == [(1, "guest", "")]


async def test_a_conversation_that_vanishes_after_the_first_check_is_404_and_not_empty(serve):
    conversations = Conversation(MemoryStore())

    async def evict(ctx):
        if await conversations.load(ctx.conversation_id):
            await conversations.delete(ctx.conversation_id)

    say = speaker(await serve(create_app(counter([hook("before_agent", evict), conversations]))))
    conversation_id = (await say("ada", "Hi")).json()["conversation_id"]
    problem(await say("ada", "Hi", conversation_id=conversation_id), 404, "conversation_not_found")


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize("options", [{"deps": current_user}, {"deps": lambda: "approver's", "owner_deps": str}])
async def test_only_an_approver_decides_and_the_run_stays_the_owners(serve, spans, path, options):
    paid = []
    say = speaker(await serve(create_app(desk(paid), owner=current_user, approver=supervisor, **options)))
    paused = (await say("ada", 'refund {"amount": 9999}')).json()
    own = {"conversation_id": paused["conversation_id"], "path": path}
    problem(await say("ada", approvals={"call": True}, **own), 403, "not_an_approver")
    problem(await say("ada", "Hi", **own), 409, "approval_pending")
    problem(await say("ada", results={"call": "refunded"}, **own), 409, "not_pending")
    problem(await say("boss", "Hi", approvals={"call": True}, **own), 404, "conversation_not_found")
    own["path"] = "/v1/chat"
    invalid = await say("boss", approvals={"call": {"approved": True, "arguments": {"amount": "x"}}}, **own)
    assert "amount" in problem(invalid, 422, "invalid_arguments")["detail"] and not paid
    decided = await say("boss", approvals={"call": {"approved": True, "arguments": {"amount": 50}}}, **own)
    assert decided.json()["tool_calls"][0]["input"] == {"amount": 50} and paid == [(50, "ada", "ada")]
    assert spans.named("execute_tool")[0].attributes["spanwise.approval.by"] == "boss"
    assert (await say("ada", "Hi", **own)).json()["answer"] == "Hi"


async def test_an_approver_dependency_that_gives_false_makes_no_approver(serve):
    paid = []
    say = speaker(await serve(create_app(desk(paid), approver=lambda: False)))
    assert (await say("ada", 'refund {"amount": 1}')).status_code == 500 and not paid


async def test_the_client_supplies_an_external_result(serve):
    say = speaker(await serve(create_app(desk([]), approver=supervisor)))
    paused = (await say("ada", "locate")).json()
    assert paused["pending"] == [{"id": "call", "name": "locate", "input": {}, "waits_for": "result"}]
    done = await say("ada", conversation_id=paused["conversation_id"], results={"call": "Porto"})
    assert done.json()["answer"] == "Porto"


async def test_a_refused_decision_leaves_the_call_waiting(serve):
    def only_leads(ctx, call):
        if ctx.deps != "lead":
            raise ToolError("Ask a lead.")

    paid = []
    say = speaker(await serve(create_app(desk(paid, hook("before_tool", only_leads)), current_user, approver="caller")))
    paused = (await say("ada", 'refund {"amount": 1}')).json()
    decision = {"conversation_id": paused["conversation_id"], "approvals": {"call": True}}
    assert problem(await say("ada", **decision), 422, "refused")["detail"] == "Ask a lead."
    assert (await say("lead", **decision)).json()["answer"] == "refunded"


async def test_an_error_after_an_approved_call_says_that_it_ran_and_the_run_goes_on(serve):
    paid, steps = [], [call("refund", amount=1), ModelFailure("auth"), "All done."]
    say = speaker(await serve(create_app(desk(paid, model=steps), approver="caller")))
    own = {"conversation_id": (await say("ada", "Refund.")).json()["conversation_id"]}
    failed = problem(await say("ada", approvals={"call": True}, **own), 502, "model_error")
    assert [(made["name"], made["result"]) for made in failed["tool_calls"]] == [("refund", "refunded")]
    assert (await say("ada", **own)).json()["answer"] == "All done." and len(paid) == 1
    problem(await say("ada", **own), 409, "nothing_to_do")


async def test_a_tools_own_words_and_name_reach_the_client_as_written(serve):
    def build():
        raise ToolError("The tool failed with exit code 3")

    deep = call("nope").replace(content='{"a":' * 300 + "1" + "}" * 300)
    half = call("nope").replace(content='{"a": "\\ud83d"}')
    model = ScriptedModel([[call("final_output"), deep, half], "Done."])
    say = speaker(await serve(create_app(Agent(model, tools=[tool(name="final_output")(build)]))))
    found = frames(await say("ada", "Go.", "/v1/chat/stream"))
    first, second, _ = found[-1][1]["tool_calls"]
    assert (first["name"], first["result"]) == ("final_output", "The tool failed with exit code 3")
    assert [name for name, _ in found].count("tool_result") == 3 and second["input"] == deep.content


async def test_a_chat_that_outgrows_the_window_gets_its_own_error(serve):
    say = speaker(await serve(create_app(Agent(ScriptedModel([ModelFailure("context_overflow")])))))
    assert "Compactor" in problem(await say("ada", "Hi"), 422, "context_overflow")["detail"]


async def test_a_conversation_that_a_store_forgets_is_whole_or_gone(serve):
    say = speaker(await serve(create_app(counter(), owner=current_user, store=MemoryStore(max_bytes=2500))))
    known, gone = {}, 0
    for number in range(60):
        user = f"user {number * number % 11}"
        conversation_id, sent = known.get(user, (None, -1))
        response = await say(user, "Hi", conversation_id=conversation_id)
        if response.status_code == 404:
            gone += bool(known.pop(user))
        else:
            assert response.json()["answer"] == str(sent + 2)
            known[user] = (response.json()["conversation_id"], sent + 2)
    assert 0 < gone < 30


async def test_the_default_store_is_private_and_shared_by_workers(serve):
    first, second = [speaker(await serve(create_app(counter()))) for _ in range(2)]
    ids = [response.json()["conversation_id"] for response in await asyncio.gather(*(first("a", "Hi") for _ in "abc"))]
    assert [(await second("a", "Hi", conversation_id=one)).json()["answer"] for one in ids] == ["3"] * 3
    assert stat.S_IMODE(Path(".spanwise").stat().st_mode) == 0o700 and Path(".spanwise/.gitignore").exists()


async def test_two_agents_served_from_one_folder_keep_their_conversations_apart(serve):
    """Each has its own users, and the staff's user 7 is not the shop's."""
    agents = [Agent(ScriptedModel(["Hello."]), name=name) for name in ("staff", "shop", "../staff")]
    staff, *others = [await serve(create_app(agent, owner=current_user)) for agent in agents]
    seven, message = {"x-user": "7"}, {"id": "1", "role": "user", "parts": [{"type": "text", "text": "Hi"}]}
    started = await staff.post("/v1/vercel", json={"id": "1", "messages": [message]}, headers=seven)
    for path in ("/v1/conversations/1", f"/v1/conversations/{started.headers['x-conversation-id']}"):
        assert [(await client.get(path, headers=seven)).status_code for client in (staff, *others)] == [200, 404, 404]


async def test_unnamed_agents_with_different_users_keep_their_conversations_apart(serve):
    def customer(x_user: str = Header()):
        return x_user

    owners = (current_user, current_user, customer)
    clients = [await serve(create_app(Agent(ScriptedModel(["Hello."])), owner=owner)) for owner in owners]
    path = f"/v1/conversations/{(await speaker(clients[0])('7', 'Hi')).json()['conversation_id']}"
    assert [(await client.get(path, headers={"x-user": "7"})).status_code for client in clients] == [200, 200, 404]


async def test_apps_that_cannot_be_told_apart_by_name_are_refused(serve):
    staff, shop = [create_app(counter(), owner=lambda user=user: user) for user in ("staff", "customer")]
    await serve(staff)
    with pytest.raises(ValueError, match="its own name"):
        await shop.router.lifespan_context(shop).__aenter__()


@pytest.mark.parametrize("command", ["uvicorn {}:app", "spanwise serve {}"])
async def test_unnamed_agents_of_two_files_stay_apart_and_outlive_a_restart(command, launch):
    code = """
from spanwise import Agent
from spanwise.service import create_app
from spanwise.testing import ScriptedModel

agent = Agent(ScriptedModel(["Hello."]))
app = create_app(agent)
"""
    path, statuses = None, []
    for module in ("staff", "shop", "staff"):
        Path(f"{module}.py").write_text(code)
        port = free_port()
        server = launch([sys.executable, "-m", *command.format(module).split(), "--port", port], port)
        async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=30) as client:
            path = path or f"/v1/conversations/{(await speaker(client)('7', 'Hi')).json()['conversation_id']}"
            statuses.append((await client.get(path)).status_code)
        server.kill()
    assert statuses == [200, 404, 200]


async def test_a_store_that_cannot_be_written_is_refused_at_start_up():
    Path("file").touch()
    for store in ("file/store", f"redis://:hunter2@127.0.0.1:{free_port()}"):
        command = [sys.executable, "-m", "spanwise", "serve", "--port", str(free_port()), "--store", store]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert done.returncode == 1 and "The store cannot be written" in done.stderr
        assert "Traceback" not in done.stderr and "hunter2" not in done.stderr
    app = create_app(counter(), store=DiskStore("file/store"))
    with pytest.raises(ConnectionError):
        await app.router.lifespan_context(app).__aenter__()
    Path(".spanwise").touch()
    with pytest.raises(ValueError, match="cannot be kept"):
        create_app(counter())
