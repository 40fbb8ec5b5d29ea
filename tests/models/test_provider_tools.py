"""Tools that the provider runs: what is sent, what a model without them does, sources and cost."""

import json

import pytest

from spanwise import Agent, Citation, Conversation, MemoryStore, ModelError, Usage, provider_tool, web_search
from spanwise.models import model_info
from tests.models.official import assert_official
from tests.models.routes import ROUTES, make_model
from tests.support.server import Raw, Status

CLAUDE_SEARCH = {"type": "web_search_20250305", "name": "web_search"}
# The wire format that carries the search, and its definition.
SEARCHES = {
    "openai": ("responses", {"type": "web_search"}),
    "openai_responses": ("responses", {"type": "web_search"}),
    "azure": ("responses", {"type": "web_search"}),
    "openrouter": (None, {"type": "openrouter:web_search"}),
    "anthropic": ("anthropic", CLAUDE_SEARCH),
    "vertex_claude": (None, CLAUDE_SEARCH),
    "gemini": ("gemini", {"googleSearch": {}}),
    "vertex": ("gemini", {"googleSearch": {}}),
}
INTERPRETER = {"type": "code_interpreter", "container": {"type": "auto"}}


def look_up(river: str) -> str:
    return "897 km"


def events(*objects):
    return Raw([f"data: {json.dumps(each)}\n\n".encode() for each in objects])


@pytest.mark.parametrize("route", SEARCHES)
@pytest.mark.parametrize("ours", [[], [look_up]])
async def test_web_search_is_each_providers_own(route, ours, server):
    server.script("Long.")
    assert (await Agent(make_model(route, server), tools=[*ours, web_search()]).run("How long?")).output == "Long."
    body, (official, definition) = server.requests[0].body, SEARCHES[route]
    assert body["tools"][len(ours) :] == [definition]
    assert ("toolConfig" in body) == (route == "gemini" and bool(ours))
    if official:
        assert_official(official, body)


@pytest.mark.parametrize("route", [route for route in ROUTES if route not in SEARCHES])
async def test_a_model_without_web_search_is_not_asked_and_the_fallback_is(route, server, backup):
    model = make_model(route, server)
    with pytest.raises(ModelError) as raised:
        await Agent(model, tools=[web_search()]).run("How long?")
    backup.script("Long.")
    result = await Agent([model, make_model("gemini", backup)], tools=[web_search()]).run("How long?")
    assert (raised.value.kind, result.output, server.requests) == ("unsupported_tool", "Long.", [])


async def test_each_provider_gets_only_its_own_tools(server, backup):
    tools = [provider_tool("openai", INTERPRETER), provider_tool("gemini", {"codeExecution": {}})]
    server.default, backup.default = Status(401), "4"
    models = [make_model("openai", server), make_model("anthropic", backup), make_model("gemini", backup)]
    assert (await Agent(models, tools=tools).run("2 + 2?")).output == "4"
    sent = [request.body["tools"] for request in (*server.requests, *backup.requests)]
    assert sent == [[INTERPRETER], [{"codeExecution": {}}]]


@pytest.mark.parametrize(
    ("route", "words"),
    [
        ("openai", "Hosted tool 'web_search' is not supported with this model."),
        ("anthropic", "'claude-haiku-4-5' does not support tool types: web_search_20250305."),
        ("vertex", "Built-in tools ({google_search}) and Function Calling cannot be combined in the same request."),
    ],
)
async def test_a_providers_refusal_of_its_tool_is_named(route, words, server):
    server.default = Status(400, words)
    with pytest.raises(ModelError) as raised:
        await Agent(make_model(route, server), tools=[web_search()]).run("How long?")
    assert (raised.value.kind, len(server.requests)) == ("unsupported_tool", 1)


def claude_citing(*urls, usage=None):
    cited = [
        {"type": "web_search_result_location", "url": url, "title": "Rivers", "cited_text": "897 km"} for url in urls
    ]
    usage = usage or {"input_tokens": 100, "output_tokens": 50, "server_tool_use": {"web_search_requests": 2}}
    return events(
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": "Long."}},
        *(
            {"type": "content_block_delta", "index": 0, "delta": {"type": "citations_delta", "citation": c}}
            for c in cited
        ),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    )


def gemini_citing(*urls):
    grounding = {
        "groundingChunks": [{"web": {"uri": url, "title": "Rivers"}} for url in urls],
        "groundingSupports": [{"segment": {"text": "897 km"}, "groundingChunkIndices": [0, 1]}],
        "webSearchQueries": ["", "Douro", "Douro length"],
    }
    usage = {"promptTokenCount": 100, "candidatesTokenCount": 50}
    return events(
        {"candidates": [{"content": {"parts": [{"text": "Long."}]}, "groundingMetadata": {}}]},
        {"candidates": [{"finishReason": "STOP", "groundingMetadata": grounding}], "usageMetadata": usage},
    )


def openrouter_citing(*urls):
    notes = [
        {"type": "url_citation", "url_citation": {"url": url, "title": "Rivers", "content": "897 km"}} for url in urls
    ]
    return events(
        {"choices": [{"delta": {"content": "", "annotations": notes}}]},
        {"choices": [{"delta": {"content": "Long."}, "finish_reason": "stop"}]},
    )


@pytest.mark.parametrize(
    ("route", "citing"), [("anthropic", claude_citing), ("gemini", gemini_citing), ("openrouter", openrouter_citing)]
)
async def test_web_pages_are_cited_and_stored_and_nothing_else_is(route, citing, server):
    server.script(citing("https://example.com/douro", "javascript:alert(1)"), "Yes.")
    agent = Agent(make_model(route, server), tools=[web_search()], middleware=[Conversation(MemoryStore())])
    result = await agent.run("How long?", conversation_id="c")
    assert result.citations == [Citation("https://example.com/douro", "Rivers", "897 km")]
    later = await agent.run("Sure?", conversation_id="c")
    assert later.citations == [] and any(
        "example.com/douro" in (getattr(i, "citations", "") or "") for i in later.history
    )


@pytest.mark.parametrize("route", ["anthropic", "litellm_anthropic"])
@pytest.mark.parametrize("advisor", ["claude-opus-4-8", "claude-unlisted"])
async def test_the_cost_includes_an_advisor_at_its_own_price(route, advisor, server):
    own, advice = {"input_tokens": 100, "output_tokens": 50}, {"input_tokens": 2000, "output_tokens": 30}
    iterations = [{"type": "message", **own}, {"type": "advisor_message", "model": advisor, **advice}]
    server.script(claude_citing(usage={**own, "iterations": iterations}))
    usage = (await Agent(make_model(route, server)).run("How long?")).usage
    assert (usage.input_tokens, usage.output_tokens, usage.complete) == (100, 50, True)
    if advisor == "claude-unlisted":
        assert usage.cost is None
    else:
        haiku, opus = (model_info(f"anthropic:{name}").prices for name in ("claude-haiku-4-5", advisor))
        assert usage.cost == pytest.approx(haiku.cost(Usage(**own)) + opus.cost(Usage(**advice)))


async def test_geminis_search_is_a_call_in_the_history(server):
    server.script(gemini_citing())
    stream = Agent(make_model("gemini", server), tools=[web_search()]).stream("How long?")
    (search,) = [event async for event in stream if event.type == "provider_tool_use"]
    assert (search.name, json.loads(search.content)) == ("web_search", {"queries": ["Douro", "Douro length"]})
    assert [item.type for item in stream.result.history] == ["input_text", "provider_tool_use", "output_text"]


@pytest.mark.parametrize(
    ("route", "name", "citing", "dollars"),
    [
        ("anthropic", "claude-haiku-4-5", claude_citing, 2 * 0.01),
        ("gemini", "gemini-3.5-flash", gemini_citing, 2 * 0.014),
        ("gemini", "gemini-2.5-flash", gemini_citing, 0.035),
    ],
)
async def test_searches_are_part_of_the_cost(route, name, citing, dollars, server):
    server.script(citing())
    usage = (await Agent(make_model(route, server, name=name), tools=[web_search()]).run("How long?")).usage
    assert usage.cost == pytest.approx(model_info(f"{route}:{name}").prices.cost(usage) + dollars)
