import json
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp import web

from spanwise import (
    Agent,
    AgentConfig,
    InputFile,
    InputText,
    ModelError,
    ModelFailure,
    RetryStrategy,
    ToolResultText,
    ToolUse,
)
from spanwise.models import (
    Model,
    ModelInfo,
    Prices,
    anthropic_model,
    chat_completions_model,
    downloads,
    litellm_model,
    model_info,
    resolve_model,
    responses_model,
)
from spanwise.testing import ScriptedModel
from tests.models.routes import KEY, make_model
from tests.support.checks import collect, results, run_python
from tests.support.server import Raw, Status, free_port
from tests.support.wire import Answer, chat, encode

ONCE = RetryStrategy(same_model_retries=0)
VARIABLES = {
    "openai:gpt-4.1-mini": ("OPENAI_API_KEY", "OPENAI_BASE_URL"),
    "anthropic:claude-haiku-4-5": ("ANTHROPIC_API_KEY", "ANTHROPIC_API_BASE"),
    "gemini:gemini-2.5-flash": ("GEMINI_API_KEY", "GEMINI_API_BASE"),
    "openrouter:openai/gpt-4.1-mini": ("OPENROUTER_API_KEY", "OPENROUTER_API_BASE"),
    "tributary:some-model": ("TRIBUTARY_API_KEY", "TRIBUTARY_BASE_URL"),
    "groq/llama-3.3-70b-versatile": ("GROQ_API_KEY", "GROQ_API_BASE"),
}


async def add(left: int = 0, right: int = 0):
    """Add two numbers."""
    return left + right


@pytest.fixture
def every_key(monkeypatch):
    for key_variable, _ in VARIABLES.values():
        monkeypatch.setenv(key_variable, f"secret-{key_variable}")


@pytest.mark.parametrize("shorthand", VARIABLES)
async def test_each_provider_gets_its_own_key_and_no_other(shorthand, server, monkeypatch, every_key):
    key_variable, url_variable = VARIABLES[shorthand]
    monkeypatch.setenv(url_variable, server.url)
    server.script("Hi.")
    agent = Agent(shorthand)
    await agent.run("Hi")
    sent = str(server.requests[0])
    assert f"secret-{key_variable}" in sent and sent.count("secret-") == 1

    monkeypatch.delenv(key_variable)
    primary = ScriptedModel(["Unused."])
    with pytest.raises(ModelError, match=key_variable):
        await Agent([primary, shorthand]).run("Hi")
    assert not primary.requests


@pytest.mark.parametrize("factory", [chat_completions_model, responses_model, litellm_model])
async def test_a_generic_server_gets_nothing_from_the_environment(factory, server, monkeypatch, every_key):
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: secret-gateway\nAuthorization: Bearer secret-token")
    monkeypatch.setenv("OPENAI_ORGANIZATION", "secret-organization")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "secret-project")
    server.script("Hi.")
    await Agent(factory("openai/local", base_url=server.url)).run("Hi")
    assert "secret-" not in str(server.requests[0])


@pytest.mark.parametrize("name", ["openai/local", "azure/deployment", "deepinfra/some-model", "groq/some-model"])
async def test_headers_meant_for_openai_never_replace_or_join_a_models_own(name, server, monkeypatch):
    for_openai = "X-Gateway: secret-gateway\nx-team : secret-team\nAuthorization: Bearer secret-token"
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", for_openai)
    server.script("Hi.")
    await Agent(litellm_model(name, base_url=server.url, api_key=KEY, headers={"X-Team": "own-team"})).run("Hi")
    sent = str(server.requests[0].headers)
    assert "secret-" not in sent and KEY in sent and "own-team" in sent


@pytest.mark.parametrize("route", ["chat_completions", "openai", "anthropic", "gemini", "litellm"])
async def test_a_key_that_is_quoted_back_appears_nowhere(route, server, spans, capture, caplog):
    server.script(Status(401, f"Incorrect API key provided: {KEY}"))
    model = make_model(route, server)
    with pytest.raises(ModelError, match="Incorrect API key") as raised:
        await Agent(model).run("Hi")
    assert isinstance(model, Model)
    assert KEY not in repr(model) + "".join(traceback.format_exception(raised.value)) + spans.text() + caplog.text


async def test_litellm_decides_which_requests_go_to_the_responses_api(server):
    server.script("Hi.", "Hi.")
    model = resolve_model("openai:gpt-5.4", base_url=server.url, api_key=KEY)
    for tools in ([], [add]):
        await Agent(model, tools=tools, config=AgentConfig(reasoning_effort="low", max_tokens=99)).run("Hi")
    assert [request.path for request in server.requests] == ["/chat/completions", "/responses"]
    body = server.requests[1].body
    assert (body["reasoning"], body["max_output_tokens"], body["store"]) == ({"effort": "low"}, 99, False)


async def test_litellm_model_fires_litellms_callbacks(server, monkeypatch):
    from spanwise.models.litellm.loader import litellm

    seen = []

    class Callback(litellm().integrations.custom_logger.CustomLogger):
        def log_pre_api_call(self, model, messages, kwargs):
            seen.append(model)

    for name in (
        "input_callback",
        "success_callback",
        "failure_callback",
        "_async_success_callback",
        "_async_failure_callback",
    ):
        monkeypatch.setattr(litellm(), name, [])
    monkeypatch.setattr(litellm(), "callbacks", [Callback()])
    server.script("Hi.")
    await Agent(make_model("litellm", server)).run("Hi")
    assert seen == ["gpt-4.1-mini"]


async def test_claude_does_not_think_inside_another_models_tool_turn(server):
    server.script("Done.", "Hi.")
    model = anthropic_model("claude-haiku-4-5", base_url=server.url, api_key=KEY, prompt_caching=False)
    agent = Agent(model, tools=[add], config=AgentConfig(reasoning_effort="low"))
    await agent.run([InputText("Add."), ToolUse("call_a1", "add", "{}"), ToolResultText("call_a1", "0")])
    await agent.run("Hi")
    assert ["thinking" in request.body for request in server.requests] == [False, True]
    assert "cache_control" not in server.requests[0].text


@pytest.mark.parametrize(
    ("route", "thinking", "in_extra_body"),
    [
        ("chat_completions", {"type": "enabled"}, False),
        ("chat_completions", {"type": "enabled"}, True),
        ("chat_completions", True, False),
        ("anthropic", {"type": "enabled", "budget_tokens": 1024}, True),
    ],
)
async def test_another_models_thinking_option_and_any_in_extra_body_are_sent_within_a_tool_turn(
    route, thinking, in_extra_body, server
):
    server.script("Done.")
    options = {"extra_body": {"thinking": thinking}} if in_extra_body else {"thinking": thinking}
    agent = Agent(make_model(route, server, **options), tools=[add])
    await agent.run([InputText("Add."), ToolUse("call_a1", "add", "{}"), ToolResultText("call_a1", "0")])
    assert server.requests[0].body["thinking"] == thinking


async def test_claude_with_thinking_turned_off_is_forced_to_call(server):
    server.script("Done.")
    model = make_model("anthropic", server, thinking={"type": "disabled"})
    await Agent(model, tools=[add], config=AgentConfig(tool_choice="add")).run("Add.")
    assert server.requests[0].body["tool_choice"] == {"type": "tool", "name": "add"}


def chunk(delta, finish=None):
    return encode({"choices": [{"delta": delta, "finish_reason": finish}]})


@pytest.mark.parametrize(
    "label", [lambda n: {"index": 0, "id": f"c{n}"}, lambda n: {"id": f"c{n}"}, lambda n: {"id": "c"}, lambda n: {}]
)
async def test_parallel_calls_stay_apart_however_a_server_labels_them(label, server):
    calls = [label(n) | {"function": {"name": "add", "arguments": json.dumps({"left": n})}} for n in (1, 2)]
    server.script(Raw([*(chunk({"tool_calls": [call]}) for call in calls), chunk({}, "stop")]), "Done.")
    result = await Agent(make_model("chat_completions", server), tools=[add]).run("Add.")
    assert results(result.history) == ["1", "2"]


@pytest.mark.parametrize("route", ["chat_completions", "responses", "anthropic"])
async def test_a_call_cut_off_before_its_arguments_does_not_run(route, server):
    server.script(Answer(calls=[("call_a1", "add", "")], finish="length"), "Sorry.")
    result = await Agent(make_model(route, server), tools=[add]).run("Add.")
    assert "Invalid JSON" in results(result.history)[0]


@pytest.mark.parametrize("size", [1, 7, 1000])
async def test_events_may_be_split_anywhere(size, server):
    text = ': comment\r\n\r\ndata:{"choices":\r\ndata: [{"delta":{"content":"Olá ☀"}}]}\r\n\r\n'
    data = text.encode() + chunk({}, "stop").rstrip()
    server.script(Raw([data[at : at + size] for at in range(0, len(data), size)]))
    assert (await Agent(make_model("chat_completions", server)).run("Hi")).output == "Olá ☀"


@pytest.mark.parametrize("streams", [False, True])
async def test_the_trace_has_all_of_a_cut_answer_whether_or_not_a_stream_watches(server, spans, capture, streams):
    deltas = [{"reasoning": "I "}, {"reasoning": "think."}, {"content": "It "}, {"content": "is "}, {"content": "so"}]
    events = [f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n".encode() for delta in deltas]
    server.script(Raw([b"".join(events)]))
    agent = Agent(make_model("chat_completions", server), retry_strategy=RetryStrategy(same_model_retries=0))
    with pytest.raises(ModelError):
        await (collect(agent.stream("Hi")) if streams else agent.run("Hi"))
    messages = [json.loads(span.attributes["spanwise.message.content"]) for span in spans.named("message output")]
    assert [message["parts"][0]["content"] for message in messages] == ["I think.", "It is so"]


async def test_connections_are_reused_and_proxy_variables_honoured(server, backup, monkeypatch):
    server.default = backup.default = "Hi."
    agent = Agent(make_model("chat_completions", server))
    for _ in range(3):
        await agent.run("Hi")
    assert len({request.peer for request in server.requests}) == 1
    monkeypatch.setenv("http_proxy", backup.url)
    for bypassed in ("example.com", "127.0.0.1"):
        monkeypatch.setenv("no_proxy", bypassed)
        await Agent(make_model("chat_completions", server)).run("Hi")
    assert (len(server.requests), len(backup.requests)) == (4, 1)


@pytest.mark.parametrize("route", ["chat_completions", "openai", "anthropic", "gemini"])
async def test_a_redirect_is_not_followed(route, server, backup):
    server.script(Status(307, headers={"location": f"{backup.url}/v1/chat/completions"}))
    with pytest.raises(ModelError, match="307"):
        await Agent(make_model(route, server)).run("Hi")
    assert not backup.requests


def test_repeated_loops_leave_no_warning_and_litellm_stays_quiet(server, tmp_path):
    server.default = lambda request: Status(400) if "Fail" in request.text else "Hi."
    done = run_python(
        f"""
        import asyncio, gc, logging, sys
        from spanwise import Agent, ModelError
        from spanwise.models import *

        heavy = {{"litellm", "textual", "mcp", "fastapi", "grpc", "spanwise.stores", "spanwise.tracing.configure"}}
        assert not heavy & sys.modules.keys()
        logging.basicConfig(level=logging.INFO, stream=sys.stdout)
        logging.getLogger("httpx").setLevel(logging.WARNING)
        addresses = set()
        sys.addaudithook(lambda event, details: event == "socket.connect" and addresses.add(details[1][0]))
        sys.addaudithook(lambda event, details: event == "socket.getaddrinfo" and addresses.add(details[0]))
        for factory in (chat_completions_model, openai_model, anthropic_model):
            agent = Agent(factory("claude-haiku-4-5", base_url="{server.url}", api_key="key"))
            for _ in range(3):
                assert asyncio.run(agent.run("Hi")).output == agent.run_sync("Hi").output == "Hi."
            try:
                agent.run_sync("Fail")
            except ModelError:
                pass
            assert ("litellm" in sys.modules) == (factory is not chat_completions_model)
        assert gc.isenabled() and "DiskStore" in dir(sys.modules["spanwise"])
        assert addresses == {{"127.0.0.1"}}, addresses
        """,
        tmp_path,
    )
    assert (done.stdout, done.stderr) == ("", "")


@pytest.mark.parametrize("factory", ["openai_model", "anthropic_model", "gemini_model"])
def test_the_first_call_imports_almost_nothing_on_the_event_loop(factory, server, tmp_path):
    server.default = "Hi."
    done = run_python(
        f"""
        import asyncio, sys, threading
        from spanwise import Agent, models

        on_loop = []
        main = threading.main_thread()
        agent = Agent(models.{factory}("some-model", base_url="{server.url}", api_key="key"))
        def watch(event, details):
            if event == "import" and threading.current_thread() is main:
                on_loop.append(details[0])
        sys.addaudithook(watch)
        asyncio.run(agent.run("Hi"))
        print(*on_loop)
        """,
        tmp_path,
    )
    assert len(done.stdout.split()) < 25, done.stdout


def test_model_info_from_litellms_table():
    assert model_info("anthropic:claude-haiku-4-5") == ModelInfo(
        200_000, 64_000, Prices(*map(pytest.approx, (1, 5, 0.1, 1.25)))
    )
    assert model_info("anthropic:claude-unlisted-9").prices is None
    assert model_info("openai:unlisted") is None


@pytest.mark.parametrize("route", ["openrouter:maker/model", "openrouter/maker/model"])
@pytest.mark.parametrize(("own_key", "fee", "cost"), [(False, 0.5, 0.5), (True, 0, 0.5), (True, 0.025, 0.525)])
async def test_openrouters_cost_includes_what_the_users_own_provider_key_is_billed(route, own_key, fee, cost, server):
    billed = {"cost": fee, "is_byok": own_key, "cost_details": {"upstream_inference_cost": 0.5}}
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15} | billed
    *answer, last, done = chat(Answer("Hi."), {"model": "maker/model"})
    server.script(Raw([encode(event) for event in (*answer, last | {"usage": usage}, done)]))
    result = await Agent(resolve_model(route, base_url=server.url, api_key=KEY)).run("Hi")
    assert result.usage.cost == pytest.approx(cost)


@pytest.mark.parametrize(
    ("reported", "count", "expected"),
    [
        # Gemini's Chat Completions endpoint counts thinking only in the total.
        ({"total_tokens": 109}, "output_tokens", 74),
        ({"total_tokens": 0}, "output_tokens", 12),
        # Mistral.
        ({"num_cached_tokens": 32}, "cache_read_tokens", 32),
    ],
)
async def test_counts_that_a_server_reports_in_its_own_way(reported, count, expected, server):
    usage = {"prompt_tokens": 35, "completion_tokens": 12} | reported
    server.script(Raw([chunk({"content": "Hi."}, "stop"), encode({"choices": [], "usage": usage})]))
    result = await Agent(make_model("chat_completions", server)).run("Hi")
    assert getattr(result.usage, count) == expected


def test_model_info_from_openrouter_is_fetched_once(server, monkeypatch):
    fetches = []
    entry = {
        "id": "maker/model",
        "context_length": 1000,
        "top_provider": {"max_completion_tokens": 100},
        "pricing": {"prompt": "0.000002", "completion": "0.000008"},
    }
    server.files["/models"] = lambda request: fetches.append(1) or web.json_response({"data": [entry]})
    monkeypatch.setenv("OPENROUTER_API_BASE", server.url)
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(model_info, ["openrouter:maker/model"] * 8)) == {ModelInfo(1000, 100, Prices(2, 8))}
    assert len(fetches) == 1
    monkeypatch.setenv("OPENROUTER_API_BASE", f"http://127.0.0.1:{free_port()}")
    assert model_info("openrouter:maker/model") is None


async def test_downloads_are_bounded_and_refuse_private_addresses(server, monkeypatch):
    fetched = []
    server.files["/a.pdf"] = lambda request: fetched.append(1) or web.Response(body=b"x" * 2000)
    server.files["/loop"] = lambda request: web.Response(status=302, headers={"location": "/loop"})

    async def refusal(url, **options):
        with pytest.raises(ModelError) as raised:
            await Agent(make_model("chat_completions", server, **options)).run([InputFile("application/pdf", url)])
        assert raised.value.kind == "unsupported_file"
        return str(raised.value)

    for host in ("127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "2130706433"):
        assert "private address" in await refusal(f"{server.url.replace('127.0.0.1', host)}/a.pdf")
    assert not fetched
    assert "redirects too often" in await refusal(f"{server.url}/loop", allow_private_urls=True)
    monkeypatch.setattr(downloads, "MAX_BYTES", 1000)
    assert "larger than" in await refusal(f"{server.url}/a.pdf", allow_private_urls=True)
    monkeypatch.setattr(downloads, "TIMEOUT", 0)
    assert "took more than" in await refusal(f"{server.url}/a.pdf", allow_private_urls=True)


async def test_a_text_file_in_another_encoding_must_say_so(server):
    server.script("Read.")
    agent, data = Agent(make_model("chat_completions", server)), "Águeda".encode("cp1252")
    with pytest.raises(ModelError, match="charset"):
        await agent.run([InputFile.from_bytes(data, "text/csv")])
    await agent.run([InputFile.from_bytes(data, "Text/CSV; charset=cp1252")])
    assert "Águeda" in server.requests[0].text


async def test_an_unsupported_file_moves_on_to_a_model_that_takes_it(server):
    server.script("A cat.")
    agent = Agent([make_model("anthropic", server), make_model("gemini", server)], retry_strategy=ONCE)
    await agent.run([InputFile.from_bytes(b"mp4", "video/mp4"), InputText("What is it?")])
    (request,) = server.requests
    assert "gemini" in request.path and "video/mp4" in request.text


@pytest.mark.parametrize("prefix", ["zai", "cerebras", "perplexity", "deepinfra", "nebius", "litellm_proxy", "openai"])
async def test_openais_key_goes_to_no_other_litellm_route(prefix, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret-of-openai")
    server.default = "Hi."
    await Agent(litellm_model(f"{prefix}/model", api_base=server.url)).run("Hi")
    assert "secret-of-openai" not in str(server.requests)
    if prefix != "openai":
        with pytest.raises(ModelFailure, match=r"Set \w+_API_KEY"):
            await litellm_model(f"{prefix}/model").prepare()


async def test_a_key_that_litellm_found_is_kept_out_of_errors(server, every_key):
    server.script(lambda request: Status(401, f"Wrong: {request.headers['authorization']}"))
    with pytest.raises(ModelError, match=r"Wrong: Bearer \[secret\]"):
        await Agent(litellm_model("groq/model", base_url=server.url)).run("Hi")


@pytest.mark.parametrize("factory", [chat_completions_model, litellm_model])
@pytest.mark.parametrize("reason", [None, "error", "network_error", "insufficient_system_resource"])
async def test_an_answer_that_ends_badly_is_not_passed_off_as_finished(factory, reason, server):
    server.script(Raw([chunk({"content": "half"}), chunk({}, reason), encode("[DONE]")]))
    with pytest.raises(ModelError):
        await Agent(factory("groq/model", base_url=server.url, api_key=KEY), retry_strategy=ONCE).run("Hi")


@pytest.mark.parametrize("reason", ["MALFORMED_FUNCTION_CALL", "UNEXPECTED_TOOL_CALL", "MISSING_THOUGHT_SIGNATURE"])
async def test_geminis_failing_finish_reasons(reason, server):
    server.script(Raw([encode({"candidates": [{"content": {"parts": [{"text": "half"}]}, "finishReason": reason}]})]))
    with pytest.raises(ModelError, match=reason):
        await Agent(make_model("gemini", server), retry_strategy=ONCE).run("Hi")


async def test_the_odd_streams_of_some_servers(server):
    pieces = [{"id": "c", "function": {"name": "add", "arguments": text}} for text in ('{"left"', ": 5}", "")]
    repeats_the_name = Raw([*(chunk({"tool_calls": [piece]}) for piece in pieces), chunk({}, "stop")])
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, {"type": "text", "text": "Five."}]
    server.script(repeats_the_name, Raw([chunk({"content": parts}, "stop") + encode("[DONE]") * 2]))
    result = await Agent(make_model("chat_completions", server), tools=[add]).run("Add.")
    assert [item.content for item in result.new_items] == ['{"left": 5}', "5", "Hm.", "Five."]

    message = {"type": "message", "content": [{"type": "output_text", "text": "Whole."}]}
    events = [{"type": "response.output_item.done", "item": message}, {"type": "response.completed", "response": {}}]
    server.script(Raw(list(map(encode, events))))
    assert (await Agent(make_model("responses", server)).run("Hi")).output == "Whole."


async def test_claude_keeps_thinking_through_its_own_tool_turn(server):
    calls = [("call_a1", "add", "{}")]
    server.script(Answer(reasoning="Hm.", signature="c2ln", calls=calls), Answer(calls=calls), "1")
    config = AgentConfig(reasoning_effort="high", temperature=0.2, max_tokens=2000)
    await Agent(make_model("anthropic", server), tools=[add], output=int, config=config).run("Add.")
    for body in (request.body for request in server.requests):
        assert body["thinking"]["budget_tokens"] < body["max_tokens"] == 2000
        assert not body.keys() & {"temperature", "tool_choice"}


def test_litellm_may_rename_the_modules_that_we_warm_up(server, tmp_path):
    server.default = "Hi."
    code = f"""
        import importlib
        from spanwise import Agent, models

        def renamed(name, package=None, real=importlib.import_module):
            return real(name.replace("litellm.proxy.", "litellm.renamed."), package)

        importlib.import_module = renamed
        print(Agent(models.litellm_model("openai/local", base_url="{server.url}")).run_sync("Hi").output)
    """
    assert run_python(code, tmp_path).stdout == "Hi.\n"
