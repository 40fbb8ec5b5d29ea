import asyncio

import pytest

from spanwise import Agent, AgentError, McpTools
from spanwise.testing import ScriptedModel, call
from tests.tools.mcp_servers import Site, serving


def worker(toolset):
    def answer(request):
        return call("work", number=int(request.messages[0].content)) if len(request.messages) == 1 else "Done."

    return Agent(ScriptedModel(answer), tools=[toolset])


async def test_each_users_credentials_go_only_on_their_own_calls_and_sessions():
    site, senders, sessions = Site(), {}, {}

    def watch(message):
        user = message["headers"][b"authorization"].decode()
        if message.get("method") == "tools/call":
            senders[message["params"]["arguments"]["number"]] = user
        if session := message["headers"].get(b"mcp-session-id"):
            sessions.setdefault(session, set()).add(user)

    async def headers(ctx):
        return {"authorization": ctx.deps}

    site.intercept = watch
    async with serving(site) as url, worker(McpTools(url, headers=headers)) as agent:
        await asyncio.gather(*(agent.run(str(number), deps=f"user {number % 3}") for number in range(30)))
    assert senders == {number: f"user {number % 3}" for number in range(30)}
    assert sorted(map(len, sessions.values())) == [1, 1, 1]


async def test_a_function_that_gives_no_headers_fails_the_run():
    with pytest.raises(AgentError, match="what headers returns"):
        await worker(McpTools("http://127.0.0.1:1/mcp", headers=lambda ctx: None)).run("1")
