import asyncio
import os
import sys
from pathlib import Path

import pytest

from spanwise import Agent, AgentError, McpTools
from spanwise.testing import ScriptedModel, call
from tests.support.checks import results, run_python
from tests.support.server import free_port

COMMAND = [sys.executable, str(Path(__file__).with_name("mcp_stdio_server.py"))]


@pytest.fixture(params=["stdio", "http"])
def connect(request, launch):
    """Starts the server, if it is one that we must start, and gives the options that reach it."""
    port, started = free_port(), []

    def start():
        if request.param == "stdio":
            return {"command": COMMAND, "env": {"TEAM": "blue"}}
        # A server that is dying may still listen, and would pass for its successor.
        for earlier in started:
            earlier.wait()
        started.append(launch([*COMMAND, port], port))
        return {"url": f"http://127.0.0.1:{port}/mcp", "headers": {"x-team": "blue"}}

    return start


def agent_with(toolset):
    """Makes the calls that are named in its input."""

    def answer(request):
        return [call(name) for name in request.messages[0].content.split()] if len(request.messages) == 1 else "Done."

    return Agent(ScriptedModel(answer), tools=[toolset])


def is_gone(pid):
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return True
    return False


async def test_every_kind_of_result_in_one_trace(connect, spans):
    options = connect()
    toolset = McpTools(**options, prefix="db.", include=lambda name: name != "die", timeout=3)
    calls = [
        call("db.echo", text="ab", times=1_000_000),
        *map(call, ("db_picture", "db.structured", "db.fail", "db.hang", "db.whoami")),
    ]
    model = ScriptedModel([calls, "Done."])
    result = await Agent(model, tools=[toolset]).run("Go.")
    assert [tool.name[3:] for tool in model.requests[0].tools] == [
        "echo",
        "picture",
        "structured",
        "fail",
        "hang",
        "whoami",
    ]
    large, picture, structured, failed, hung, whoami = result.history[-7:-1]
    assert large.content == "ab" * 1_000_000 and structured.content == '{"rows":2}'
    assert (picture.kind, picture.content) == ("image/png", "data:image/png;base64,cG5n")
    assert (failed.content, failed.is_error, hung.is_error) == (
        "No such row.",
        True,
        True,
    ) and "timed out" in hung.content
    pid, trace_id, team = whoami.content.split()
    assert (trace_id, team, is_gone(pid)) == (result.trace_id, "blue", "command" in options)


async def test_many_tasks_share_a_connection_that_comes_back_after_the_server_dies(connect, caplog):
    options = connect()
    agent = agent_with(McpTools(**options))

    async def pid():
        return results((await agent.run("whoami")).history)[0].split()[0]

    await asyncio.create_task(agent.__aenter__())
    (first,) = set(await asyncio.gather(*(pid() for _ in range(10))))
    assert "outcome is unknown" in results((await agent.run("die")).history)[0]
    connect()
    second = await pid()
    await asyncio.create_task(agent.__aexit__(None, None, None))
    assert second != first and is_gone(second) == ("command" in options)
    assert "cancel scope" not in caplog.text


async def test_a_cancelled_run_leaves_no_subprocess():
    async with agent_with(McpTools(command=COMMAND)).stream("whoami hang") as stream:
        pid = await anext(event.content.split()[0] async for event in stream if event.type == "tool_result_text")
    assert is_gone(pid)


async def test_mcp_tools_can_need_approval():
    agent = agent_with(McpTools(command=COMMAND, needs_approval=lambda name, arguments: name == "structured"))
    async with agent:
        paused = await agent.run("structured fail")
        assert results(paused.history) == ["No such row."]
        resumed = await agent.run(paused.history, approvals={paused.pending[0].tool_use_id: True})
    assert results(resumed.history) == ['{"rows":2}', "No such row."]


async def test_a_server_that_is_not_there_is_named():
    with pytest.raises(AgentError, match=r"no-such-program.*FileNotFoundError"):
        await agent_with(McpTools(command=["no-such-program"])).run("echo")
    with pytest.raises(AgentError, match=r"Could not connect to <McpTools 127\.0\.0\.1>"):
        await agent_with(McpTools(f"http://127.0.0.1:{free_port()}/mcp")).run("echo")


def test_a_servers_error_reaches_the_model_and_no_span(tmp_path):
    code = f"""
        from spanwise import *
        from spanwise.testing import *
        configure_tracing()
        agent = Agent(ScriptedModel([call("echo", text=["s3cr3t"]), "Done."]), tools=[McpTools(command={COMMAND})])
        print(agent.run_sync("Go.").history[2].content)
    """
    assert run_python(code, tmp_path).stdout == "Not text: ['s3cr3t']\n"
    written = "".join(path.read_text() for path in (tmp_path / ".traces").iterdir())
    assert "execute_tool echo" in written and "s3cr3t" not in written and "MCP send" not in written


async def test_a_server_that_hangs_is_replaced_and_a_misspelt_filter_is_named():
    model = ScriptedModel([call("hang", blocking=True), "Gave up.", call("structured"), "Done."])
    async with Agent(model, tools=[McpTools(command=COMMAND, timeout=2)]) as agent:
        await agent.run("Hang.")
        assert results((await agent.run("Again.")).history) == ['{"rows":2}']
    with pytest.raises(AgentError, match="no tool named 'ekho'"):
        await agent_with(McpTools(command=COMMAND, include=["ekho"])).run("echo")
