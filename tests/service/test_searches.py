"""How a provider's own search, and its sources, reach a client."""

import json

import pytest

from spanwise import Agent, OutputText, ProviderToolResult, ProviderToolUse, web_search
from spanwise.models import ModelResponse
from spanwise.service import create_app
from spanwise.testing import ScriptedModel, call
from tests.models.routes import make_model
from tests.models.test_provider_tools import gemini_citing
from tests.service.people import new_id
from tests.service.responses import events
from tests.service.test_visibility import request_of

SEARCH, FOUND = ProviderToolUse("search", "web_search", "{}"), ProviderToolResult("search", "Two pages.")


class Responding:
    """A model that gives these responses, each of them whole."""

    provider, name = "test", "responding"

    def __init__(self, *responses):
        self.responses = list(responses)

    async def stream(self, request):
        yield self.responses.pop(0)


@pytest.mark.parametrize("protocol", ["vercel", "ag-ui"])
@pytest.mark.parametrize("result_comes", ["never", "at once", "after a pause"])
async def test_a_search_ends_once(serve, server, protocol, result_comes):
    """OpenAI and Gemini report no result, and a client would show such a call as running for ever."""
    server.script(gemini_citing("https://example.com/a"))
    answer = OutputText("Long.")
    agents = {
        "never": Agent(make_model("gemini", server), tools=[web_search()]),
        "at once": Agent(Responding(ModelResponse([SEARCH, FOUND, answer]))),
        "after a pause": Agent(Responding(ModelResponse([SEARCH], "pause"), ModelResponse([FOUND, answer]))),
    }
    client, thread = await serve(create_app(agents[result_comes])), new_id()
    path, body = request_of(protocol, thread, 1)
    streamed = [event["type"] for event in events(await client.post(path, json=body))]
    assert streamed.count("tool-output-available" if protocol == "vercel" else "TOOL_CALL_RESULT") == 1
    (search,) = (await client.get(f"/v1/conversations/{thread}")).json()["messages"][1]["tool_calls"]
    assert (search["ok"], search["result"]) == (True, "" if result_comes == "never" else "Two pages.")


@pytest.mark.parametrize("validate", [None, lambda ctx, answer: None])
async def test_a_response_names_its_agent_and_each_source_once(serve, validate):
    def citing(text, *pages):
        return OutputText(text, citations=json.dumps([{"url": f"https://{page}", "title": page} for page in pages]))

    answer = ModelResponse(
        [SEARCH, FOUND, citing("Long, ", "a.example"), citing("and wide.", "a.example", "b.example")]
    )
    guide = Agent(Responding(answer), name="guide", validate=validate)
    client = await serve(create_app(Agent(ScriptedModel([call("transfer_to_guide")]), handoffs=[guide])))
    request = {"json": {"message": "The Douro?"}, "headers": {"idempotency-key": new_id()}}
    first, retried = [(await client.post("/v1/chat", **request)).json() for _ in range(2)]
    sources = [{"url": f"https://{page}", "title": page} for page in ("a.example", "b.example")]
    assert (first["agent"], first["sources"]) == ("guide", sources) and retried == first
    messages = (await client.get(f"/v1/conversations/{first['conversation_id']}")).json()["messages"]
    assert messages[-1]["sources"] == sources
