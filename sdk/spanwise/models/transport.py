"""Posts a request and reads its server-sent events, over one connection pool for each event loop."""

import asyncio
import importlib
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from spanwise.errors import ModelFailure
from spanwise.importing import collector_paused
from spanwise.models.failures import classify
from spanwise.models.per_loop import PerLoop
from spanwise.models.sse import EventParser

if TYPE_CHECKING:
    import aiohttp

_CONNECT_TIMEOUT = 10

_loaded = False


async def load() -> None:
    global _loaded
    if not _loaded:
        await asyncio.to_thread(_import_aiohttp)
        _loaded = True


def _import_aiohttp() -> None:
    with collector_paused():
        importlib.import_module("aiohttp")


def _new_session() -> "aiohttp.ClientSession":
    import aiohttp

    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_TIMEOUT),
        # One pool serves every key and tenant.
        cookie_jar=aiohttp.DummyCookieJar(),
    )


_sessions = PerLoop(_new_session)


def proxy_for(url: str) -> str | None:
    """aiohttp's own trust_env costs two thread hops a request, and would send credentials from .netrc."""
    from urllib.request import getproxies, proxy_bypass

    parts, proxies = urlsplit(url), getproxies()
    proxy = None if proxy_bypass(parts.netloc) else proxies.get(parts.scheme) or proxies.get("all")
    return proxy if proxy is None or "://" in proxy else f"http://{proxy}"


async def post(url: str, proxy: str | None, headers: Mapping[str, str], body: bytes) -> "EventReader":
    """Raises ModelFailure unless the server answers 200. The caller must close the reader."""
    client = await _sessions.get()
    try:
        # A redirect could carry the key to another host.
        response = await client.post(url, data=body, headers=headers, proxy=proxy, allow_redirects=False)
        if response.status != 200:
            async with response:
                raise await _refusal(response)
    except _connection_errors() as error:
        raise _connection_failure(error) from None
    return EventReader(response)


class EventReader:
    def __init__(self, response: "aiohttp.ClientResponse") -> None:
        self._response, self._parser = response, EventParser()
        self.at_end = False

    async def read(self) -> list[bytes]:
        """The `data` of the events that the next read completes. There may be none."""
        try:
            data = await self._response.content.readany()
        except _connection_errors() as error:
            raise _connection_failure(error) from None
        self.at_end = not data
        return self._parser.feed(data) if data else self._parser.finish()

    async def drain(self) -> None:
        """Once the answer is whole, wait a moment for the body to end, so that the connection can be used again."""
        if not self._response.content.is_eof():
            with suppress(*_connection_errors()):
                async with asyncio.timeout(0.2):
                    await self._response.content.wait_eof()

    def close(self) -> None:
        """The connection goes back to the pool if its body has ended, and is closed if not."""
        self._response.release()


def _connection_errors() -> tuple[type[Exception], ...]:
    import aiohttp

    return aiohttp.ClientError, OSError


def _connection_failure(error: Exception) -> ModelFailure:
    import aiohttp

    if isinstance(error, TimeoutError):
        return ModelFailure("timeout", f"No connection within {_CONNECT_TIMEOUT} s.")
    if isinstance(error, aiohttp.ClientResponseError):
        # Its text would include the proxy's address, and any password in that.
        return ModelFailure("network", f"{type(error).__name__}: {error.status} {error.message}")
    return ModelFailure("network", f"{type(error).__name__}: {error}")


async def _refusal(response: "aiohttp.ClientResponse") -> ModelFailure:
    body = b""
    while len(body) < 100_000 and (data := await response.content.readany()):
        body += data
    return classify(response.status, body.decode(errors="replace") or str(response.reason), response.headers)
