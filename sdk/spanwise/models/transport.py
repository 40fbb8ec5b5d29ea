"""Posts a request and yields its server-sent events, over one connection pool for each event loop."""

import asyncio
import importlib
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from spanwise.errors import ModelFailure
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
        await asyncio.to_thread(importlib.import_module, "aiohttp")
        _loaded = True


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


async def post_for_events(
    url: str, proxy: str | None, headers: Mapping[str, str], body: bytes, is_finished: Callable[[], bool]
) -> AsyncGenerator[list[bytes], None]:
    """Yield the `data` of the events that each read completes, until the body ends or `is_finished()`."""
    import aiohttp

    client = await _sessions.get()
    try:
        # A redirect could carry the key to another host.
        async with client.post(url, data=body, headers=headers, proxy=proxy, allow_redirects=False) as response:
            if response.status != 200:
                raise await _failure(response)
            parser = EventParser()
            while data := await response.content.readany():
                if events := parser.feed(data):
                    yield events
                    if is_finished():
                        await _release(response)
                        return
            yield parser.finish()
    except TimeoutError:
        raise ModelFailure("timeout", f"No connection within {_CONNECT_TIMEOUT} s.") from None
    except aiohttp.ClientResponseError as error:
        # Its text would include the proxy's address, and any password in that.
        raise ModelFailure("network", f"{type(error).__name__}: {error.status} {error.message}") from None
    except (aiohttp.ClientError, OSError) as error:
        raise ModelFailure("network", f"{type(error).__name__}: {error}") from None


async def _failure(response: "aiohttp.ClientResponse") -> ModelFailure:
    body = b""
    while len(body) < 100_000 and (data := await response.content.readany()):
        body += data
    return classify(response.status, body.decode(errors="replace") or str(response.reason), response.headers)


async def _release(response: "aiohttp.ClientResponse") -> None:
    """Wait a moment for the end of the body, so that the connection can be used again. The answer is whole."""
    import aiohttp

    if not response.content.is_eof():
        try:
            async with asyncio.timeout(0.2):
                await response.content.wait_eof()
        except (TimeoutError, aiohttp.ClientError):
            response.close()
