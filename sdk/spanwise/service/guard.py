"""What every request passes first: its id and span, who may call, and how much it may send."""

import hmac
import ipaddress
import logging
import re
import time
import uuid
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass
from urllib.parse import urlsplit

from fastapi.routing import iter_route_contexts
from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from spanwise.service.problems import Refusal, log, to_response
from spanwise.tracing import continue_trace
from spanwise.tracing.request_paths import hide_on_current_span

HEALTH_ROUTE = "/healthz"
# Stands for a path that matches no route. It may be a mistyped one that holds an id.
_NO_ROUTE = "/{unknown}"


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def read_origin(typed: str) -> str:
    """An allowed origin as a browser spells it: in lower case, with no default port and no closing slash."""
    if typed == "null":
        return typed
    match = re.fullmatch(r"([a-z][a-z0-9+.-]*)://([^\s/?#@*,]+)/?", typed.strip().lower())
    if match is None:
        raise ValueError(
            f"{typed!r} in allowed_origins (--allow-origin) would match no page. "
            "List each origin by itself, as in https://app.example, with no path and no *."
        )
    scheme, host = match.groups()
    default_port = {"http": ":80", "https": ":443"}.get(scheme, "")
    return f"{scheme}://{host.removesuffix(default_port)}"


class CorsForAllowedOrigins(CORSMiddleware):
    """Leaves other origins to the guard, whose refusal names the cause. That includes their preflight requests."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_allowed = scope["type"] == "http" and self.is_allowed_origin(Headers(scope=scope).get("origin", ""))
        await (super().__call__ if is_allowed else self.app)(scope, receive, send)


@dataclass
class Guard:
    app: ASGIApp
    token: str | None
    allowed_origins: Collection[str]
    max_body_bytes: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        state = scope.setdefault("state", {})
        request_id = state["request_id"] = uuid.uuid4().hex
        method, headers, route = scope["method"], Headers(scope=scope), state["route"]
        started, status = time.perf_counter(), 0

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                response_headers = MutableHeaders(scope=message)
                sent = response_headers.raw
                sent += [header for header in state.get("dependency_headers", ()) if header not in sent]
                response_headers["x-request-id"] = request_id
                response_headers.setdefault("cache-control", "no-store")
            await send(message)

        is_traced = route not in (HEALTH_ROUTE, _NO_ROUTE)
        with continue_trace(method, route, headers, request_id) if is_traced else nullcontext() as span:
            try:
                self._check_origin(headers, is_mounted="app_root_path" in scope)
                state["authorized"] = self._check_token(route, headers)
                await self.app(scope, await self._with_body_read(headers, receive), send_with_id)
            except Exception as error:
                response = to_response(error, state)
                if not status:
                    await response(scope, receive, send_with_id)
            if span:
                span.set({"http.response.status_code": status})
            milliseconds = round((time.perf_counter() - started) * 1000)
            fields = {"method": method, "path": route, "status": status, "ms": milliseconds}
            log(logging.INFO, "request", request_id=request_id, trace_id=span and span.trace_id, **fields)

    def _check_origin(self, headers: Headers, *, is_mounted: bool) -> None:
        origin = headers.get("origin")
        # Sec-Fetch-Site comes first, since it stays right behind a proxy that rewrites Host. Browsers send it only
        # over https and to localhost.
        if not origin or origin in self.allowed_origins or headers.get("sec-fetch-site") == "same-origin":
            return
        try:
            page = urlsplit(origin)
        except ValueError:
            page = urlsplit("")
        # Matching the Host header is not enough, since a stranger's page can point its own domain at this machine.
        # Such a page has no token, and a site that has mounted the service checks its own host names.
        is_trusted_host = is_mounted or self.token or is_loopback(page.hostname)
        if page.netloc != headers.get("host") or not is_trusted_host:
            raise Refusal(
                403,
                "origin_not_allowed",
                "Pages from this origin may not call the service. Add it to allowed_origins (--allow-origin).",
            )

    def _check_token(self, route: str, headers: Headers) -> bool:
        """Whether the caller is authorised. Only the health route is open to one who is not."""
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if not self.token or (scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), self.token.encode())):
            return True
        if route != HEALTH_ROUTE:
            raise Refusal(401, "unauthorized", "Send the bearer token.", {"WWW-Authenticate": "Bearer"})
        return False

    async def _with_body_read(self, headers: Headers, receive: Receive) -> Receive:
        """Read and check the body, and return a `receive` from which the app gets it again."""
        unread = [await self._read_body(headers, receive)]
        media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        if unread[0]["body"] and media_type != "application/json":
            raise Refusal(415, "unsupported_media_type", "Send Content-Type: application/json.")

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        return receive_again

    async def _read_body(self, headers: Headers, receive: Receive) -> Message:
        self._check_size(int(headers.get("content-length", 0)))
        body = bytearray()
        while True:
            message = await receive()
            body += message.get("body", b"")
            self._check_size(len(body))
            if not message.get("more_body"):
                return {**message, "body": bytes(body)}

    def _check_size(self, size: int) -> None:
        if size > self.max_body_bytes:
            detail = f"The body is larger than max_body_bytes, which is {self.max_body_bytes:,}."
            raise Refusal(413, "body_too_large", detail)


@dataclass
class HidePaths:
    """A path can hold a conversation's id, which is a secret. So whatever records the request gets only its route.

    That is this app's own log and span, the span of a site that has mounted it, and the server's access log.
    """

    app: ASGIApp
    router: Router

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        routes = iter_route_contexts(self.router.routes)
        route = next((one.path_format for one in routes if one.path_regex.match(path)), None) or _NO_ROUTE
        scope.setdefault("state", {})["route"] = route
        if route == path:
            await self.app(scope, receive, send)
            return
        shown = scope["path"].removesuffix(path) + route
        hide_on_current_span(shown)
        own_scope = dict(scope)
        # The server writes its access log from the scope that it passed in.
        scope["path"], scope["raw_path"] = shown, shown.encode()
        await self.app(own_scope, receive, send)
