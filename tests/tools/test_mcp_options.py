"""A wrong option of McpTools is an error, never ignored."""

import pytest

from spanwise import AgentError, McpTools
from spanwise.testing import call
from tests.tools.calling import pauses, use
from tests.tools.mcp_servers import Site, serving

HTTP = {"url": "http://127.0.0.1/mcp"}
STDIO = {"command": ["server"]}


@pytest.mark.parametrize(
    ("server", "option", "value"),
    [
        (STDIO, "headers", {"Authorization": "hunter2"}),
        (HTTP, "env", {"KEY": "hunter2"}),
        (HTTP, "cwd", "."),
        (HTTP, "command", []),
        ({}, "url", "python server.py"),
        ({}, "url", ["python", "server.py"]),
        ({}, "command", "python server.py"),
        ({}, "command", ["server", "--port", 80]),
        (HTTP, "headers", {"Authorization": None}),
        (HTTP, "headers", {"Authorization": "hunter2\nHost: other"}),
        (HTTP, "headers", "Authorization: hunter2"),
        (STDIO, "env", {"KEY": None}),
        (STDIO, "cwd", 3),
        (HTTP, "prefix", None),
        (HTTP, "include", "work"),
        (HTTP, "include", {"work": True, "delete": False}),
        (HTTP, "include", [print]),
        (HTTP, "include", False),
        (HTTP, "timeout", None),
        (HTTP, "timeout", 0),
        (HTTP, "needs_approval", None),
        (HTTP, "needs_approval", ["delete"]),
        (HTTP, "needs_approval", lambda name: True),
    ],
)
def test_a_wrong_option_is_named_and_its_value_is_not(server, option, value):
    with pytest.raises((TypeError, ValueError), match=option) as raised:
        McpTools(**server, **{option: value})
    assert "hunter2" not in str(raised.value)


async def test_guards_hold_however_they_are_given():
    class Guarded(McpTools):
        def needs_approval(self, name, arguments):
            return True

    async def none_of_them(name):
        return False

    site, work = Site(), call("work", number=1)
    async with serving(site) as url:
        assert await pauses([Guarded(url)], work)
        assert (await use([McpTools(url, include=none_of_them)], work))[0].is_error
        with pytest.raises(AgentError, match="no tool named 'wrok'"):
            await use([McpTools(url, include=iter(["wrok"]))], work)
        misspelt = McpTools(url)
        misspelt.need_approval = True
        with pytest.raises((TypeError, AgentError), match="needs_approval"):
            await use([misspelt], work)
    assert not site.ran


async def test_a_url_and_a_token_may_end_in_a_newline():
    site, tokens = Site(), set()
    site.intercept = lambda message: tokens.add(message["headers"][b"authorization"])
    async with serving(site) as url:
        await use([McpTools(f"{url}\n", headers={"Authorization": "Bearer a\r\n"})], call("work", number=1))
    assert site.ran == [1] and tokens == {b"Bearer a"}
