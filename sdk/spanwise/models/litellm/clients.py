"""The HTTP clients that we hand to litellm, and the base URL and headers that go with them."""

import importlib
import os
from functools import lru_cache, partial
from typing import Any
from urllib.parse import parse_qsl

from spanwise.errors import ModelFailure
from spanwise.models.litellm.loader import litellm
from spanwise.models.per_loop import PerLoop

NATIVE_PREFIXES = ("anthropic", "gemini", "vertex_ai")
# The loop's own timeouts come first.
NO_TIMEOUT = 86_400


async def connection(prefix: str, base_url: str | None, key: str | None) -> dict[str, Any]:
    """Arguments for `acompletion`. It would put its path after a base URL's query, so the query travels apart."""
    address, _, query = (base_url or "").strip().partition("?")
    arguments: dict[str, Any] = {"api_base": address.rstrip("/") or None}
    if prefix in NATIVE_PREFIXES:
        return arguments | {"client": await _clients(query, for_openai=False).get()}
    if not query:
        return arguments
    if prefix == "openai":
        client = await _clients(query, for_openai=True).get()
        return arguments | {"client": client.with_options(base_url=address, api_key=key)}
    if prefix == "azure" and (fields := dict(parse_qsl(query))).keys() == {"api-version"}:
        return {"api_base": address.removesuffix("/chat/completions"), "api_version": fields["api-version"]}
    if address.endswith("/chat/completions"):
        return {"api_base": f"{address}?{query}"}
    raise ModelFailure(
        "client", f"litellm cannot add a path to a {prefix} base_url that has a query. Give the whole URL."
    )


def without_openais_headers(headers: dict[str, str], key: str | None) -> dict[str, str]:
    """`headers`, and a blank for each one that the OpenAI client would otherwise fill in from the environment."""
    lines = os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()
    names = [line.partition(":")[0].strip().lower() for line in lines if ":" in line]
    blanks = dict.fromkeys(["openai-organization", "openai-project", *names], "")
    if key and "authorization" in blanks:
        blanks["authorization"] = f"Bearer {key}"
    given = {name.lower() for name in headers}
    return {name: value for name, value in blanks.items() if name not in given} | headers


@lru_cache(maxsize=64)
def _clients(query: str, *, for_openai: bool) -> PerLoop[Any]:
    return PerLoop(partial(_openai_client if for_openai else _litellm_client, dict(parse_qsl(query))))


def _openai_client(query: dict[str, str]) -> Any:
    openai = importlib.import_module("openai")
    return openai.AsyncOpenAI(api_key="no-key", default_query=query, max_retries=0)


def _litellm_client(query: dict[str, str]) -> Any:
    """litellm's own clients follow redirects, with the key, and are never closed."""

    async def add_query(request: Any) -> None:
        request.url = request.url.copy_merge_params(query)

    hooks = {"request": [add_query]} if query else None
    handler = litellm().llms.custom_httpx.http_handler.AsyncHTTPHandler(timeout=NO_TIMEOUT, event_hooks=hooks)
    handler.client.follow_redirects = False
    return handler
