"""Conversations on every store, when the store loses data or a second writer comes."""

import asyncio
import socket
import subprocess
import sys
import threading

import aiohttp
import pytest

from spanwise import (
    Agent,
    Conversation,
    ConversationBusyError,
    DiskStore,
    MemoryStore,
    MiddlewareError,
    PostgresStore,
    RedisStore,
    tool,
)
from spanwise.testing import ScriptedModel, call
from tests.support.checks import results
from tests.support.server import eventually, free_port
from tests.support.stores import OwnStore, redis_server

KEY = "conversations/c.jsonl"
CLASSES = {"redis": RedisStore, "postgres": PostgresStore}
NETWORKED = [pytest.param(kind, marks=pytest.mark.integration) for kind in CLASSES]


class Encrypted(DiskStore):
    """A user's subclass, which stores other bytes than it is given."""

    async def read(self, key):
        text = await super().read(key)
        return text and bytes.fromhex(text).decode()

    async def write(self, key, content):
        await super().write(key, content.encode().hex())

    async def append(self, key, content):
        await super().append(key, content.encode().hex())


@pytest.fixture(params=["memory", "disk", "own", "subclass", *NETWORKED])
def store(request, tmp_path):
    if request.param in CLASSES:
        return CLASSES[request.param](request.getfixturevalue(f"{request.param}_url"))
    makers = {"memory": MemoryStore, "own": OwnStore}
    return makers.get(request.param, lambda: {"disk": DiskStore, "subclass": Encrypted}[request.param](tmp_path))()


def worker(store, during_the_tool):
    async def work():
        await during_the_tool()
        return "hours of wörk"

    def answer(request):
        return call("work") if request.messages[-1].content == "Work." else "Fine."

    conversations = Conversation(store)
    return Agent(ScriptedModel(answer), tools=[work], middleware=[conversations]), conversations


@pytest.mark.parametrize("kept", [None, 0, 0.3, 0.95])
async def test_a_log_that_is_rolled_back_or_deleted_in_a_run_is_whole_again(store, kept):
    async def lose():
        text = await store.read(KEY)
        await (store.delete(KEY) if kept is None else store.write(KEY, text[: int(len(text) * kept)]))

    agent, conversations = worker(store, lose)
    await conversations.claim("c", "ada")
    await agent.run("Hi", conversation_id="c")
    result = await agent.run("Work.", conversation_id="c")
    assert await conversations.load("c") == result.history and len(result.history) == 6
    assert await conversations.owner("c") == "ada"


async def test_a_second_writer_stops_the_run_and_the_log_stays_readable(store):
    async def intrude():
        line = '{"version":2,"changes":[{"at":2,"items":[{"type":"input_text","content":"Mine."}]}]}\n'
        await store.append(KEY, line)

    agent, conversations = worker(store, intrude)
    with pytest.raises(ConversationBusyError, match="has written") as raised:
        await agent.run("Work.", conversation_id="c")
    assert results(raised.value.history) == ["hours of wörk"] and (await conversations.load("c"))[-1].content == "Mine."
    assert (await agent.run("Hi", conversation_id="c")).output == "Fine."


async def test_an_approval_and_a_durable_run(store):
    conversations = Conversation(store)
    pay = tool(name="pay", needs_approval=True)(lambda: "paid")
    agent = Agent(ScriptedModel([call("pay"), "Paid."]), tools=[pay], middleware=[conversations])
    paused = await agent.run("Pay.", conversation_id="c", run_id="r")
    assert await conversations.pending() == {"c": paused.pending}
    result = await agent.run(conversation_id="c", run_id="r", approvals={"call": True})
    assert await agent.run("Pay.", conversation_id="c", run_id="r") == result and await conversations.pending() == {}


@pytest.mark.integration
@pytest.mark.parametrize("fault", ["stall", "restart", "rollback", "empty restart"])
async def test_redis_faults_during_a_tool_lose_no_result(fault, tmp_path):
    with redis_server(tmp_path) as server:

        async def disturb():
            if fault == "restart":
                server.client.save()
            # Longer than the lease, and than a request may take.
            stop, seconds, start = (
                (server.freeze, 11, server.thaw) if fault == "stall" else (server.kill, 1, server.start)
            )
            stop()
            threading.Timer(seconds, start).start()

        agent, conversations = worker(RedisStore(server.url), disturb)
        await agent.run("Hi", conversation_id="c")
        if fault == "rollback":
            server.client.save()
        await agent.run("Hi", conversation_id="c")
        result = await agent.run("Work.", conversation_id="c")
        assert await conversations.load("c") == result.history and len(result.history) == 8
        assert (await agent.run("Hi", conversation_id="c")).output == "Fine."
        await conversations.delete("c")
        assert server.client.keys("*value*") == []


# By Redis's code for the refusal: the commands that bring it about, and the one that ends it.
REFUSALS = {
    "OOM": (["CONFIG SET maxmemory 1"], "CONFIG SET maxmemory 0"),
    "NOREPLICAS": (["CONFIG SET min-replicas-to-write 1"], "CONFIG SET min-replicas-to-write 0"),
    "MASTERDOWN": (["CONFIG SET replica-serve-stale-data no", "REPLICAOF 127.0.0.1 {own_port}"], "REPLICAOF NO ONE"),
    "BUSY": (["CONFIG SET lua-time-limit 1"], "SCRIPT KILL"),
}


@pytest.mark.integration
@pytest.mark.parametrize("code", REFUSALS)
async def test_a_redis_that_refuses_for_a_while_loses_no_result(code, tmp_path):
    causes, cure = REFUSALS[code]
    with redis_server(tmp_path) as server, socket.create_connection(("127.0.0.1", server.port)) as other_client:

        async def refuse():
            for command in causes:
                server.client.execute_command(*command.format(own_port=server.port).split())
            if code == "BUSY":
                other_client.sendall(b'EVAL "while true do end" 0\r\n')
            refusing.set()

        refusing = asyncio.Event()
        agent, conversations = worker(RedisStore(server.url), refuse)
        run = asyncio.create_task(agent.run("Work.", conversation_id="c"))
        await refusing.wait()
        # A write waits longer than a request for a lock does, so the run outlasts this one.
        with pytest.raises(MiddlewareError, match=r"StoreUnavailableError.*(maxmemory|replicas|MASTER|BUSY)"):
            await agent.run("Hi", conversation_id="other")
        server.client.execute_command(*cure.split())
        assert (await run).output == "Fine." and results(await conversations.load("c")) == ["hours of wörk"]


@pytest.mark.integration
async def test_an_append_that_redis_refuses_is_not_taken_for_done(tmp_path):
    with redis_server(tmp_path) as server:
        server.client.lpush("spanwise:value:log", "another program's")
        append = asyncio.create_task(RedisStore(server.url).append("log", "text"))
        await eventually(lambda: "errorstat_WRONGTYPE" in server.client.info("errorstats"))
        server.client.delete("spanwise:value:log")
        await append
        assert await RedisStore(server.url).read("log") == "text"


@pytest.mark.integration
async def test_a_wrong_redis_password_is_named_and_never_shown(redis_url):
    agent, _ = worker(RedisStore(redis_url.replace("//", "//ada:hunter3@")), None)
    with pytest.raises(MiddlewareError, match="invalid username-password") as raised:
        await agent.run("Hi", conversation_id="c")
    assert "hunter3" not in str(raised.value)


@pytest.mark.integration
@pytest.mark.parametrize("code", ["disk_full", "lock_not_available", "read_only_sql_transaction", "internal_error"])
async def test_a_postgres_that_refuses_for_a_while_loses_no_result(code, postgres, postgres_url):
    # A sequence counts the tries, since a statement that fails does not roll it back.
    refuse_five_times = f"""
        CREATE SEQUENCE tries;
        CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF nextval('tries') <= 5 THEN RAISE {code}; END IF;
            RETURN NEW;
        END $$;
        CREATE TRIGGER refuse BEFORE INSERT ON spanwise_parts FOR EACH ROW EXECUTE FUNCTION refuse()
    """

    async def refuse():
        postgres.query(refuse_five_times, postgres_url)

    agent, conversations = worker(PostgresStore(postgres_url), refuse)
    await agent.run("Work.", conversation_id="c")
    assert results(await conversations.load("c")) == ["hours of wörk"]


@pytest.mark.integration
@pytest.mark.parametrize("fault", ["restart", "rollback", "empty restart"])
async def test_postgres_faults_during_a_tool_lose_no_result(fault, postgres, postgres_url):
    async def disturb():
        if fault != "restart":
            postgres.query("DROP TABLE spanwise_parts, spanwise, spanwise_locks", postgres_url)
        if fault == "rollback":
            await PostgresStore(postgres_url).write(KEY, earlier)
        postgres.kill()
        restart.start()

    # Down for longer than the lease.
    restart = threading.Timer(1, postgres.start)
    agent, conversations = worker(PostgresStore(postgres_url, lease=0.5), disturb)
    await agent.run("Hi", conversation_id="c")
    earlier = await conversations.store.read(KEY)
    await agent.run("Hi", conversation_id="c")
    result = await agent.run("Work.", conversation_id="c")
    restart.join()
    assert await conversations.load("c") == result.history and len(result.history) == 8
    assert (await agent.run("Hi", conversation_id="c")).output == "Fine."
    await conversations.delete("c")
    assert postgres.query("SELECT 1 FROM spanwise UNION ALL SELECT 1 FROM spanwise_parts", postgres_url) == []


@pytest.mark.parametrize("kind", NETWORKED)
async def test_a_thousand_chats_at_once_all_succeed(kind, request, launch, tmp_path):
    """Postgres allows 100 connections."""
    url = request.getfixturevalue(f"{kind}_url")
    (tmp_path / "crowd.py").write_text("""
import asyncio
from spanwise import Agent
from spanwise.testing import ScriptedModel, call

everyone = asyncio.Barrier(1000)

async def work():
    await everyone.wait()
    return "worked"

agent = Agent(ScriptedModel(lambda request: call("work") if len(request.messages) == 1 else "Done."), tools=[work])
""")
    port = free_port()
    serve = f"ulimit -n 4096; exec {sys.executable} -m spanwise serve crowd:agent --port {port} --store {url}"
    launch(["bash", "-c", serve], port, cwd=tmp_path, stderr=subprocess.DEVNULL)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as client:

        async def chat():
            async with client.post(f"http://127.0.0.1:{port}/v1/chat", json={"message": "Go."}) as response:
                assert response.status == 200
                return (await response.json())["conversation_id"]

        ids = await asyncio.gather(*(chat() for _ in range(1000)))
    conversations = Conversation(CLASSES[kind](url))
    assert [results(await conversations.load(one)) for one in ids] == [["worked"]] * 1000


async def test_a_follower_gets_each_item_once_even_across_a_rollback(store):
    async def roll_back():
        await catch_up()
        await store.write(KEY, (await store.read(KEY))[:50])
        await catch_up()

    async def catch_up():
        update = await anext(updates)
        seen.extend(update.items), runs.update(update.runs)

    agent, conversations = worker(store, roll_back)
    updates, seen, runs = conversations.follow("c", interval=0), [], {}
    await catch_up()
    await agent.run("Hi", conversation_id="c")
    result = await agent.run("Work.", conversation_id="c", run_id="r")
    await catch_up()
    assert seen == result.history and runs == {"r": await conversations.progress("c", "r")}
    assert runs["r"].ending.text == "Fine." and (await anext(updates)).items == []


async def test_deleting_a_conversation_removes_the_keys_beside_it_and_no_others(store):
    conversations = Conversation(store)
    for key in (KEY, f"{KEY}.owner", f"{KEY}.run.r", "conversations/c2.jsonl", "conversations/c2.jsonl.run.r"):
        await store.write(key, "")
    await conversations.delete("c")
    assert await store.list_keys() == ["conversations/c2.jsonl", "conversations/c2.jsonl.run.r"]
