"""Every route, pointed at a stand-in server."""

from functools import cache

from aiohttp import web
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from spanwise import models

KEY = "sk-test-0123456789"


@cache
def _private_key():
    key = rsa.generate_private_key(public_exponent=65537, key_size=2048)
    form = (serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return key.private_bytes(*form).decode()


def service_account(server):
    """Its tokens come from the stand-in server. With it, Google's search for credentials never runs."""
    server.files.setdefault("/token", lambda request: web.json_response({"access_token": KEY, "expires_in": 3600}))
    return {
        "type": "service_account",
        "project_id": "test-project",
        "private_key": _private_key(),
        "client_email": "tests@test-project.example",
        "token_uri": f"{server.url}/token",
    }


# The factory, the model, the base URL's path, and the wire format.
ROUTES = {
    "chat_completions": (models.chat_completions_model, "local", "/v1", "chat"),
    "responses": (models.responses_model, "local", "/v1", "responses"),
    "openai": (models.openai_model, "gpt-4.1-mini", "/v1", "chat"),
    "openai_responses": (models.openai_model, "gpt-5-codex", "/v1", "responses"),
    "azure": (models.azure_model, "gpt-4.1-mini", "", "chat"),
    "openrouter": (models.openrouter_model, "anthropic/claude-sonnet-4.5", "/api/v1", "chat"),
    "tributary": (models.tributary_model, "some-model", "/openai/v1", "chat"),
    "anthropic": (models.anthropic_model, "claude-haiku-4-5", "", "anthropic"),
    "gemini": (models.gemini_model, "gemini-2.5-flash", "/v1beta", "gemini"),
    "vertex": (models.vertex_model, "gemini-2.5-flash", "", "gemini"),
    "vertex_claude": (models.vertex_model, "claude-haiku-4-5", "", "anthropic"),
    "litellm": (models.litellm_model, "openai/gpt-4.1-mini", "/v1", "chat"),
    "litellm_anthropic": (models.litellm_model, "anthropic/claude-haiku-4-5", "", "anthropic"),
    "litellm_gemini": (models.litellm_model, "gemini/gemini-2.5-flash", "/v1beta", "gemini"),
}
# One route for each of our codecs.
FORMAT_ROUTES = {"chat": "chat_completions", "responses": "responses", "anthropic": "anthropic", "gemini": "gemini"}


def wire_format(route):
    return ROUTES[route][3]


def make_model(route, server, url=None, name=None, **options):
    factory, usual_name, path, _ = ROUTES[route]
    if factory is models.vertex_model:
        options = {"credentials": service_account(server), "location": "us-central1"} | options
    else:
        options = {"api_key": KEY} | options
    return factory(name or usual_name, **{"base_url": (url or server.url) + path} | options)
