"""An MCP server that forgets, refuses or stalls costs as little as it can, and no call runs twice."""

import asyncio

import httpx2
import pytest
from mcp import MCPError, types
from mcp.server import Server
from starlette.responses import Response

from spanwise import Agent, AgentError, McpTools
from spanwise.testing import ScriptedModel, call
from tests.support.checks import results
from tests.support.server import eventually
from tests.tools.calling import use
from tests.tools.mcp_servers import Site, serving


def held_open(toolset):
    return Agent(ScriptedModel(), tools=[toolset])


def refusing(method, status):
    return lambda message: Response(status_code=status) if method in (None, message.get("method")) else None


@pytest.mark.parametrize("status", [404, 400])
async def test_runs_go_on_after_a_held_session_is_forgotten(status):
    site = Site()
    site.forgotten_status = status
    async with serving(site) as url, held_open(toolset := McpTools(url)):
        for start in (0, 10, 20):
            numbers = range(start, start + 10)
            found = await asyncio.gather(*(use([toolset], call("work", number=number)) for number in numbers))
            assert [results(items) for items in found] == [[str(number)] for number in numbers]
            site.forget_sessions()
    assert sorted(site.ran) == list(range(30)) and len(site.session_ids) == 3


@pytest.mark.parametrize("json_response", [False, True])
async def test_a_call_whose_session_ends_while_it_runs_is_not_repeated(json_response):
    site = Site(json_response=json_response)
    async with serving(site) as url, held_open(toolset := McpTools(url)), httpx2.AsyncClient() as client:
        running = asyncio.create_task(use([toolset], call("work", number=1, wait=True)))
        await eventually(lambda: site.ran)
        assert (await client.delete(url, headers={b"mcp-session-id": site.session_ids[0]})).is_success
        assert "outcome is unknown" in (await running)[0].content
        assert results(await use([toolset], call("work", number=2))) == ["2"]
    assert site.ran == [1, 2]


@pytest.mark.parametrize("json_response", [False, True])
async def test_calls_that_meet_a_forgotten_session_run_once_and_those_in_flight_finish(json_response):
    site = Site(json_response=json_response)

    def answer(request):
        if len(request.messages) > 1:
            return "Done."
        site.forget_sessions()
        return [call("work", number=number) for number in range(1, 41)]

    async with serving(site) as url:
        toolset = McpTools(url)
        slow = asyncio.create_task(use([toolset], call("work", number=0, wait=True)))
        await eventually(lambda: site.ran)
        many = await Agent(ScriptedModel(answer), tools=[toolset]).run("Go.")
        site.release.set()
        assert results(await slow) + results(many.history) == [str(number) for number in range(41)]
    assert sorted(site.ran) == list(range(41)) and len(site.session_ids) == 2


@pytest.mark.parametrize("sessions", [True, False])
@pytest.mark.parametrize(("status", "verdict"), [(401, "did not run"), (404, "did not run"), (502, "is unknown")])
async def test_a_refused_call_names_its_status(sessions, status, verdict):
    site, sent = Site(sessions=sessions), []

    def intercept(message):
        if message.get("params", {}).get("arguments") == {"number": 1}:
            sent.append(message)
            return Response(status_code=status)
        return None

    site.intercept = intercept
    async with serving(site) as url:
        refused, other = await use([McpTools(url)], call("work", number=1), call("work", number=2))
    assert refused.is_error and f"HTTP {status}" in refused.content and verdict in refused.content
    assert other.content == "2" and len(sent) == (3 if sessions and status == 404 else 1)


@pytest.mark.parametrize("sessions", [True, False])
@pytest.mark.parametrize("method", [None, "tools/list"])
async def test_a_refused_connection_or_listing_names_its_status(sessions, method):
    site = Site(sessions=sessions)
    site.intercept = refusing(method, 401)
    async with serving(site) as url:
        with pytest.raises(AgentError, match="HTTP 401") as raised:
            await use([McpTools(f"{url}?key=hunter2", headers={"Authorization": "hunter2"})], call("work"))
    assert "hunter2" not in str(raised.value)


async def test_a_broken_response_does_not_end_the_other_calls():
    site = Site()

    async def broken(scope, receive, send):
        await eventually(lambda: site.ran)
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        await send({"type": "http.response.body"})

    site.intercept = lambda message: broken if message.get("params", {}).get("arguments") == {"number": 1} else None
    async with serving(site) as url:
        toolset = McpTools(url)
        slow = asyncio.create_task(use([toolset], call("work", number=0, wait=True)))
        assert "outcome is unknown" in (await use([toolset], call("work", number=1)))[0].content
        site.release.set()
        assert results(await slow) == ["0"]


async def test_more_calls_than_a_default_pool_holds_run_at_once():
    site = Site(sessions=False)
    async with serving(site) as url:
        calls = [call("work", number=number, wait=True) for number in range(110)]
        run = asyncio.create_task(use([McpTools(url)], *calls))
        await eventually(lambda: len(site.ran) == 110)
        site.release.set()
        assert not any(item.is_error for item in await run)


async def test_a_run_ends_though_the_server_never_answers_its_goodbye():
    site = Site()
    site.intercept = lambda message: (lambda *request: site.release.wait()) if message["verb"] == "DELETE" else None
    async with serving(site) as url, asyncio.timeout(30):
        assert results(await use([McpTools(url)], call("work", number=1))) == ["1"]


@pytest.mark.parametrize(
    "pages",
    [
        {None: ("a", ""), "": ("b", "2"), "2": ("c", None)},
        {None: ("a", ""), "": ("", "2"), "2": ("bc", None)},
        {None: ("abc", ""), "": ("abc", "")},
        {None: ("ab", "2"), "2": ("c", ""), "": ("ab", "2")},
        {None: ("abc", ""), "": ("", "")},
        {None: ("abc", "")},
    ],
    ids=["cursor", "empty page", "same page", "first page", "nothing", "refused"],
)
async def test_an_empty_cursor_is_followed_and_the_listing_ends(pages):
    async def list_tools(ctx, params):
        cursor = params and params.cursor
        if cursor not in pages:
            raise MCPError(-32602, "Invalid cursor")
        names, following = pages[cursor]
        tools = [types.Tool(name=name, input_schema={"type": "object"}) for name in names]
        return types.ListToolsResult(tools=tools, next_cursor=following)

    model = ScriptedModel(["Done."])
    async with serving(Site(Server("tests", on_list_tools=list_tools))) as url:
        await Agent(model, tools=[McpTools(url)]).run("Go.")
    assert [tool.name for tool in model.requests[0].tools] == ["a", "b", "c"]
