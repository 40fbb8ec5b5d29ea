"""The service when its store is down, or its process is short of open files."""

import asyncio
import subprocess
import sys

import aiohttp
import pytest

from spanwise import Agent, RedisStore
from spanwise.service import create_app
from spanwise.testing import ScriptedModel
from tests.service.people import current_user, new_id, supervisor
from tests.service.responses import problem
from tests.support.server import free_port
from tests.support.stores import redis_server


@pytest.mark.integration
async def test_every_route_answers_503_while_the_store_is_down(serve, tmp_path):
    with redis_server(tmp_path) as server:
        agent = Agent(ScriptedModel(lambda request: "Hello."))
        client = await serve(create_app(agent, owner=current_user, approver=supervisor, store=RedisStore(server.url)))
        client.headers["x-user"] = "boss"
        known = (await client.post("/v1/chat", json={"message": "Hi"})).json()["conversation_id"]
        server.kill()
        message = {"id": "1", "role": "user", "content": "Hi", "parts": [{"type": "text", "text": "Hi"}]}
        feedback = {"conversation_id": known, "message_id": "1", "name": "good", "value": True}
        responses = await asyncio.gather(
            client.post("/v1/chat", json={"message": "Hi"}),
            client.post("/v1/chat", json={"message": "Hi"}, headers={"idempotency-key": new_id()}),
            client.post("/v1/chat/stream", json={"message": "Hi", "conversation_id": known}),
            client.post("/v1/vercel", json={"id": known, "messages": [message]}),
            client.post("/v1/ag-ui", json={"threadId": known, "runId": "1", "messages": [message]}),
            client.post("/v1/feedback", json=feedback),
            client.post(f"/v1/conversations/{known}/cancel"),
            client.delete(f"/v1/conversations/{known}"),
            client.get("/v1/approvals"),
            *(
                client.get(f"/v1/{kind}/{known}{end}")
                for kind in ("conversations", "vercel")
                for end in ("", "/stream")
            ),
        )
        for response in responses:
            assert str(server.port) not in problem(response, 503, "store_unavailable")["detail"]
            assert response.headers["retry-after"] == "1"
        server.start()
        assert (await client.post("/v1/chat", json={"message": "Hi"})).json()["answer"] == "Hello."


async def test_a_low_soft_limit_of_open_files_does_not_limit_the_chats(launch, tmp_path):
    (tmp_path / "crowd.py").write_text("""
import asyncio
from spanwise import Agent
from spanwise.testing import ScriptedModel, call

everyone = asyncio.Barrier(100)

async def work():
    await everyone.wait()

agent = Agent(ScriptedModel(lambda request: call("work") if len(request.messages) == 1 else "Done."), tools=[work])
""")
    port = free_port()
    command = f"ulimit -Sn 128; exec {sys.executable} -m spanwise serve crowd:agent --port {port}"
    launch(["bash", "-c", command], port, cwd=tmp_path, stderr=subprocess.DEVNULL)
    async with aiohttp.ClientSession() as client:

        async def chat():
            async with client.post(f"http://127.0.0.1:{port}/v1/chat", json={"message": "Go."}) as response:
                assert response.status == 200

        await asyncio.gather(*(chat() for _ in range(100)))
