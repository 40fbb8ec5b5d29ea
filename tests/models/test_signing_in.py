"""Keys from functions, and the addresses and credentials of Azure and Vertex AI."""

import itertools
import json
import traceback

import pytest
from aiohttp import web
from anthropic import AnthropicVertex
from anthropic.lib.credentials._constants import OAUTH_API_BETA_HEADER

from spanwise import Agent, AgentConfig, InputText, ModelError, RetryStrategy, models
from spanwise.models import ModelRequest, vertex
from tests.models.routes import KEY, make_model, service_account
from tests.support.server import Status
from tests.support.wire import Answer

ENTRA_TOKEN = "eyJhbGciOiJub25lIn0.eyJzdWIiOiJ0ZXN0In0.c2ln"


@pytest.mark.parametrize("route", ["chat_completions", "openai", "azure", "anthropic", "gemini", "vertex", "litellm"])
@pytest.mark.parametrize("is_async", [False, True])
async def test_a_key_function_is_called_for_each_attempt_and_kept_out_of_errors(
    route, is_async, server, spans, capture
):
    numbers = itertools.count(1)

    def key():
        return f"fresh-secret-{next(numbers)}\n"

    async def async_key():
        return key()

    project = {"project": "acme"} if route == "vertex" else {}
    model = make_model(route, server, api_key=async_key if is_async else key, **project)
    server.script(Status(500, "Bad luck, fresh-secret-1."), Status(401, "Wrong key: fresh-secret-2"))
    agent = Agent(model, retry_strategy=RetryStrategy(backoff=0))
    with pytest.raises(ModelError, match=r"Wrong key: \[secret\]") as raised:
        await agent.run("Hi")
    assert [f"fresh-secret-{n}'" in str(request.headers) for n, request in enumerate(server.requests, 1)] == [
        True,
        True,
    ]
    assert "fresh-secret" not in "".join(traceback.format_exception(raised.value)) + spans.text()


def failing_key():
    raise RuntimeError(f"The vault refused {KEY}")


@pytest.mark.parametrize("key", [failing_key, lambda: None, lambda: " ", f"{KEY}\nx-evil: 1", f"{KEY}…"])
async def test_a_bad_key_sends_nothing_and_is_not_quoted(key, server):
    with pytest.raises(ModelError, match=r"api_key function|no key has") as raised:
        await Agent(make_model("anthropic", server, api_key=key)).run("Hi")
    assert raised.value.kind == "auth" and not server.requests
    assert KEY not in "".join(traceback.format_exception(raised.value))


async def test_credentials_in_a_url_are_used_and_kept_out_of_errors(server):
    server.script(Status(401, "No ada:open%sesame, nor ?code=query-secret."))
    url = server.url.replace("://", "://ada:open%25sesame@") + "/v1?code=query-secret"
    with pytest.raises(ModelError, match=r"No ada:\[secret\], nor \?code=\[secret\]"):
        await Agent(models.chat_completions_model("local", base_url=url)).run("Hi")
    assert server.requests[0].headers["authorization"] == "Basic YWRhOm9wZW4lc2VzYW1l"


def test_a_bad_url_or_header_is_refused_when_the_model_is_made():
    for url in ("localhost:8000", "http://user:hunter22@host:port/", ""):
        with pytest.raises(ValueError, match="base_url must be") as raised:
            models.chat_completions_model("local", base_url=url)
        assert "hunter22" not in "".join(traceback.format_exception_only(raised.value))
    with pytest.raises(ValueError, match="x-team has a line break"):
        models.openai_model("gpt-4.1", headers={"x-team": "a\r\nx-evil: 1"})


@pytest.mark.parametrize(
    ("base", "options", "path"),
    [
        ("", {"api_version": "2024-10-21"}, "/openai/deployments/chat/chat/completions?api-version=2024-10-21"),
        ("/openai/?api-version=2024-06-01", {}, "/openai/deployments/chat/chat/completions?api-version=2024-06-01"),
        (
            "/openai/deployments/x/chat/completions?api-version=1",
            {},
            "/openai/deployments/x/chat/completions?api-version=1",
        ),
        ("/openai/deployments/chat?api-version=1", {}, "/openai/deployments/chat/chat/completions?api-version=1"),
        ("/gateway/openai/v1/", {}, "/gateway/openai/v1/chat/completions"),
        ("", {"api_version": "v1"}, "/openai/v1/chat/completions"),
        ("", {"base_model": "gpt-5-codex"}, "/openai/v1/responses"),
        ("", {"base_model": "gpt-5-codex", "api_version": "2025-04-01"}, "/openai/responses?api-version=2025-04-01"),
    ],
)
async def test_azures_addresses(base, options, path, server):
    server.script("Hi.")
    await Agent(models.azure_model("chat", base_url=server.url + base, api_key=KEY, **options)).run("Hi")
    (request,) = server.requests
    assert (request.path, request.body["model"], request.headers["api-key"]) == (path, "chat", KEY)


@pytest.mark.parametrize(
    ("route", "base", "path"),
    [
        ("chat_completions", "/deployments/chat", "/deployments/chat/chat/completions"),
        ("chat_completions", "/v1/chat/completions", "/v1/chat/completions"),
        ("anthropic", "/v1", "/v1/messages"),
        ("anthropic", "/v1/messages", "/v1/messages"),
    ],
)
async def test_a_base_url_may_hold_the_version_or_the_whole_path(route, base, path, server):
    server.script("Hi.")
    await Agent(make_model(route, server, base_url=server.url + base)).run("Hi")
    assert server.requests[0].path == path


@pytest.mark.parametrize("given_by", ["variable", "option"])
async def test_azures_parameters_follow_the_api_version_that_is_used(given_by, server, monkeypatch):
    async def ping():
        return "pong"

    server.default = "Hi."
    for version in ("2024-02-01", "2024-10-21"):
        monkeypatch.setenv("AZURE_API_VERSION", version if given_by == "variable" else "2023-05-15")
        model = make_model("azure", server, api_version=version if given_by == "option" else None)
        await Agent(model, tools=[ping], config=AgentConfig(tool_choice="required")).run("Hi")
    # The older version refuses "required".
    assert [request.body.get("tool_choice") for request in server.requests] == [None, "required"]


async def test_an_anthropic_oauth_token_is_sent_with_the_beta_that_it_needs(server):
    server.default = "Hi."
    for key in ("sk-ant-oat01-token", KEY):
        await Agent(make_model("anthropic", server, api_key=key, headers={"anthropic-beta": "own"})).run("Hi")
    sent = [(request.headers.get("authorization"), request.headers["anthropic-beta"]) for request in server.requests]
    assert sent == [("Bearer sk-ant-oat01-token", f"own,{OAUTH_API_BETA_HEADER}"), (None, "own")]


async def test_an_azure_deployment_gets_its_base_models_prices_and_parameters(server):
    server.script("Hi.")
    model = models.azure_model("chat", base_url=server.url, api_key=lambda: ENTRA_TOKEN, base_model="o3-mini")
    result = await Agent(model, config=AgentConfig(max_tokens=50)).run("Hi")
    (request,) = server.requests
    assert request.body["max_completion_tokens"] == 50 and result.usage.cost > 0
    assert request.headers["authorization"] == f"Bearer {ENTRA_TOKEN}" and "api-key" not in request.headers


@pytest.mark.parametrize("shorthand", ["azure:chat", "azure/chat"])
@pytest.mark.parametrize("sign_in", ["AZURE_API_KEY", "AZURE_OPENAI_API_KEY", "azure_ad_token_provider"])
async def test_each_way_of_naming_azure_and_signing_in_to_it(shorthand, sign_in, server, monkeypatch):
    monkeypatch.setenv("AZURE_API_BASE", server.url)
    monkeypatch.setenv("AZURE_API_VERSION", "2024-10-21")
    options = {sign_in: lambda: KEY} if sign_in.islower() else {}
    monkeypatch.setenv(sign_in, KEY)
    server.script("Hi.")
    assert (await Agent(models.resolve_model(shorthand, **options)).run("Hi")).output == "Hi."
    (request,) = server.requests
    assert request.path == "/openai/deployments/chat/chat/completions?api-version=2024-10-21"
    assert KEY in str(request.headers) and KEY not in request.text


async def test_an_entra_application_in_the_environment_needs_no_key(server, monkeypatch):
    monkeypatch.setenv("AZURE_CLIENT_ID", "an-application")
    model = models.azure_model("chat", base_url=server.url)
    await model.prepare()
    assert model.stream(ModelRequest(None, [])).__qualname__ == "LitellmModel.stream"


async def test_azure_says_what_is_missing(monkeypatch):
    with pytest.raises(ModelError, match="AZURE_API_KEY"):
        await Agent("azure:chat").run("Hi")
    monkeypatch.setenv("AZURE_API_KEY", KEY)
    with pytest.raises(ModelError, match="AZURE_API_BASE"):
        await Agent("azure:chat").run("Hi")


@pytest.mark.parametrize("form", ["json", "file"])
async def test_vertex_signs_in_once_and_again_when_its_token_is_about_to_expire(form, server, tmp_path, monkeypatch):
    lifetimes, issued = [10, 3600], []

    def token(request):
        issued.append(f"token-{len(issued)}")
        return web.json_response({"access_token": issued[-1], "expires_in": lifetimes.pop(0)})

    server.files["/token"], server.default = token, "Hi."
    text = json.dumps(service_account(server), indent=2)
    (tmp_path / "key.json").write_text(text, "utf-8-sig", newline="\r\n")
    monkeypatch.setenv("VERTEXAI_CREDENTIALS", text if form == "json" else str(tmp_path / "key.json"))
    agent = Agent(models.vertex_model("gemini-2.5-flash", base_url=server.url, location="europe-west4"))
    for _ in range(3):
        await agent.run("Hi")
    assert [request.headers["authorization"][-1] for request in server.requests] == ["0", "1", "1"]
    assert server.requests[0].path.startswith("/v1/projects/test-project/locations/europe-west4/publishers/google/")


async def test_vertex_credentials_that_cannot_be_read_are_not_quoted(server):
    broken = json.dumps(service_account(server))[:-5]
    with pytest.raises(ModelError, match="neither JSON nor") as raised:
        await Agent(make_model("vertex", server, credentials=broken)).run("Hi")
    assert raised.value.kind == "auth" and "PRIVATE KEY" not in "".join(traceback.format_exception(raised.value))


async def test_a_vertex_location_cannot_name_another_host(server):
    with pytest.raises(ModelError, match="is not a Vertex AI location"):
        await Agent(make_model("vertex", server, location="host.invalid/x")).run("Hi")
    assert not server.requests


@pytest.mark.parametrize("location", ["global", "eu", "europe-west4"])
def test_vertexs_hosts_are_those_of_the_official_client(location):
    official = AnthropicVertex(region=location, project_id="unused", access_token="unused").base_url
    assert vertex.regional_url(location) == f"https://{official.host}"


async def test_a_signature_from_litellms_route_to_azure_goes_back_on_ours(server, monkeypatch):
    monkeypatch.setenv("AZURE_API_BASE", server.url)
    server.script(Answer("So.", "Hm.", "c2ln"), "Yes.", "Yes.")
    history = (await Agent(models.litellm_model("azure/gpt-5-codex", api_key=KEY)).run("Hi")).history
    for elsewhere in ({}, {"base_url": server.url + "/other"}):
        await Agent(models.azure_model("gpt-5-codex", api_key=KEY, **elsewhere)).run([*history, InputText("Sure?")])
    assert ["c2ln" in request.text for request in server.requests[1:]] == [True, False]
