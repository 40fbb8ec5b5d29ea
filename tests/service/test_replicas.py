"""Two replicas, each a process, on a real Redis or PostgreSQL."""

import asyncio
import os
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import httpx
import pytest

from tests.service.clients.shop import shared_store
from tests.service.responses import frames, opened
from tests.support.checks import ROOT
from tests.support.server import free_port

pytestmark = pytest.mark.integration


@pytest.fixture(params=["redis_url", "postgres_url"])
def store_url(request):
    return request.getfixturevalue(request.param)


async def test_each_replica_serves_the_runs_of_the_other(launch, store_url):
    async with AsyncExitStack() as stack:
        clients, processes = [], []
        for port in (free_port(), free_port()):
            command = [sys.executable, "-m", "uvicorn", "--app-dir", ROOT, "--no-access-log", "--port", port]
            command += ["--factory", "tests.service.clients.shop:site"]
            processes.append(launch(command, port, env=os.environ | {"STORE": store_url}))
            url = f"http://127.0.0.1:{port}/supervised/v1"
            clients.append(await stack.enter_async_context(httpx.AsyncClient(base_url=url, timeout=60)))
            clients[-1].headers["x-user"] = "ada"
        holder, other = clients

        async def begin(name):
            """A run that waits until there is a file with this name, and a follower on the other replica."""
            request = {"json": {"message": f"wait {name}"}, "headers": {"idempotency-key": name}}
            first = await opened(holder, "POST", "/chat/stream", **request)
            path = f"/conversations/{first.headers['x-conversation-id']}"
            while len((await other.get(path)).json()["messages"]) < 2:
                await asyncio.sleep(0.02)
            return request, first, path, await opened(other, "GET", f"{path}/stream")

        async def ending(response):
            await response.aread()
            return frames(response)[-1][1]

        # Following and retrying.
        request, first, path, follower = await begin("followed")
        retry = await opened(other, "POST", "/chat/stream", **request)
        Path("followed").touch()
        done = await ending(first)
        assert done["answer"] == "Results: Waited." and await ending(follower) == await ending(retry) == done

        # Cancelling.
        _, first, path, follower = await begin("cancelled")
        assert (await other.post(f"{path}/cancel")).status_code == 204
        assert (await ending(first))["code"] == (await ending(follower))["code"] == "cancelled"

        # A supervisor.
        paused = (await holder.post("/chat", json={"message": "refund"})).json()
        (waiting,) = (await other.get("/approvals", headers={"x-user": "boss"})).json()["approvals"]
        decision = {"conversation_id": waiting["conversation_id"], "approvals": {waiting["id"]: True}}
        boss = {"x-user": "boss", "idempotency-key": "1"}
        decided = await asyncio.gather(*(client.post("/chat", json=decision, headers=boss) for client in clients))
        assert [response.json()["answer"] for response in decided] == ["Results: Refunded 5."] * 2
        assert Path("refunds").read_text() == "5\n"
        assert (await holder.get(f"/conversations/{paused['conversation_id']}")).json()["pending"] == []

        # A replica that dies.
        request, first, path, follower = await begin("killed")
        processes[0].kill()
        assert (await ending(follower))["code"] == "interrupted"
        assert not (await other.get(path)).json()["running"]
        Path("killed").touch()
        assert (await other.post("/chat", **request)).json()["answer"] == "Results: Waited."
        messages = (await other.get(path)).json()["messages"]
        assert [message["text"] for message in messages] == ["wait killed", "One moment.", "Results: Waited."]
    keys = await shared_store(store_url).list_keys()
    assert [key for key in keys if not key.endswith(".jsonl")] == ["conversations/waiting/.complete"]
