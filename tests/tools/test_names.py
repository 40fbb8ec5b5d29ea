"""A toolset can list any name at any time, so a name that is taken costs only that tool."""

import pytest
from fastapi.testclient import TestClient
from pydantic import BaseModel

from spanwise import Agent, McpTools, MemoryStore, ToolDef, tool, web_search
from spanwise.service import create_app
from spanwise.testing import ScriptedModel, call
from tests.service.people import new_id
from tests.tools.calling import Echoes, use
from tests.tools.mcp_servers import Site, serving


def listing(name):
    return Echoes(ToolDef(name, "Listed.", {"type": "object"}))


async def test_the_agents_own_tool_wins_and_then_the_earlier_toolsets(caplog):
    own = tool(name="work")(lambda number: "own")
    first, second = Site(), Site()
    async with serving(first) as first_url, serving(second) as second_url:
        servers = [McpTools(first_url), McpTools(second_url)]
        (result,) = await use([*servers, own], call("work", number=1))
        await use(servers, call("work", number=2))
    assert (result.content, first.ran, second.ran) == ("own", [2], [])
    assert caplog.text.count("'work' is left out of <McpTools") == 3


@pytest.mark.parametrize("name", ["final_output", "transfer_to_billing", "web_search", "look.up"])
async def test_every_name_that_a_model_sees_is_taken(name):
    class Reply(BaseModel):
        text: str

    model = ScriptedModel([call("final_output", text="Done.")])
    tools = [listing(name), listing("other"), web_search(), tool(name="look_up")(lambda: "")]
    agent = Agent(model, tools=tools, output=Reply, handoffs=[Agent(ScriptedModel(), name="billing")])
    assert (await agent.run("Go.")).output.text == "Done."
    assert [one.name for one in model.requests[0].tools] == ["look_up", "transfer_to_billing", "other"]


@pytest.mark.parametrize(("declared", "is_asked"), [("locate", True), ("verify", False)])
def test_a_clients_tool_never_takes_the_place_of_a_toolsets(declared, is_asked):
    model = ScriptedModel(["Done."])
    app = create_app(Agent(model, tools=[listing("verify")]), client_tools=True, store=MemoryStore())
    body = {
        "threadId": new_id(),
        "runId": new_id(),
        "messages": [{"id": "1", "role": "user", "content": "Hi"}],
        "tools": [{"name": declared, "description": "Mine.", "parameters": {"type": "object"}}],
    }
    with TestClient(app) as client:
        client.post("/v1/ag-ui", json=body)
    assert bool(model.requests) == is_asked
