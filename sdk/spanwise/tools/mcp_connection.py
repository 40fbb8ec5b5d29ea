"""One connection to an MCP server, made with the official client."""

import asyncio
import logging
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from contextvars import Context, ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from spanwise.threads import run_in_thread
from spanwise.tools.mcp_content import usable_tools
from spanwise.tracing.propagation import propagating_without_spans

_MAX_EVENT_BYTES = 64_000_000
_MIN_CONNECT_SECONDS = 30
# How long a server gets to hear that its session is over.
_GOODBYE_SECONDS = 2

Transport = Callable[[], AbstractAsyncContextManager[Any]]


@dataclass
class Request:
    """What passes between us and the wire for one request, beside what the client carries."""

    trace_headers: dict[str, str] = field(default_factory=dict)
    # The client's errors do not say what the HTTP status was.
    error_status: int | None = None
    # A tool's result as it arrived. The client would refuse all of it for one block that it does not know.
    raw_result: dict[str, Any] = field(default_factory=dict)

    def describe(self, error: BaseException) -> str:
        status = f"HTTP {self.error_status}, " if self.error_status else ""
        return f"{status}{type(error).__name__}: {error}".removesuffix(": ")


_current_request: ContextVar[Request] = ContextVar("spanwise_mcp_request")


class CannotConnect(ConnectionError):
    """No connection was made, so nothing was sent."""


class Connection:
    """Owns a client in a task of its own, since mcp must be left in the task that entered it."""

    def __init__(self, transport: Transport, name: str, timeout: float) -> None:
        self._name, self._timeout = name, timeout
        self._client: Any = None
        self._failure = "It was closed."
        self._settled = asyncio.Event()
        self._closing = asyncio.Event()
        self._in_flight = 0
        self.is_retired = False
        # A fresh context: the connection outlives the run, and the span, that opened it.
        self.task = asyncio.create_task(self._hold(transport), context=Context())
        self.task.add_done_callback(self._ended)

    async def _hold(self, transport: Transport) -> None:
        import mcp

        _current_request.set(handshake := Request())
        try:
            with propagating_without_spans():
                # The model reads a result whether or not it fits the tool's output schema.
                client = mcp.Client(transport(), middleware=[_on_message], validate_tool_results=False)
                async with asyncio.timeout(max(self._timeout, _MIN_CONNECT_SECONDS)) as deadline, client:
                    deadline.reschedule(None)
                    self._client = client
                    self._settled.set()
                    await self._closing.wait()
        except Exception as error:
            cause: BaseException = error
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            self._failure = handshake.describe(cause)
            logging.getLogger("spanwise.tools").debug("An MCP connection ended.", exc_info=error)

    def _ended(self, task: object) -> None:
        self._client, self.is_retired = None, True
        self._settled.set()

    async def ready(self) -> Any:
        await self._settled.wait()
        if self._client is None:
            raise CannotConnect(f"Could not connect to {self._name}: {self._failure}")
        return self._client

    async def send(self, request: Request, through: Callable[[Any], Awaitable[Any]]) -> Any:
        """Call `through` with the client, within the time limit."""
        self._in_flight += 1
        token = _current_request.set(request)
        try:
            client = await self.ready()
            async with asyncio.timeout(self._timeout):
                with propagating_without_spans() as request.trace_headers:
                    return await through(client)
        finally:
            _current_request.reset(token)
            self._in_flight -= 1
            if self.is_retired:
                self.retire()

    def retire(self) -> None:
        """Take no new requests, and close once those in flight have their answers."""
        self.is_retired = True
        if not self._in_flight:
            self.close()

    def close(self) -> None:
        """Start to close. It is done when `task` is."""
        if not self._settled.is_set() and not self._closing.is_set():
            self.task.cancel()
        self.is_retired = True
        self._closing.set()


async def _on_message(message: Any, call_next: Any) -> Any:
    request = _current_request.get(None) or Request()
    result = await call_next(message.with_meta(request.trace_headers) if request.trace_headers else message)
    if message.method == "tools/list" and isinstance(result.get("tools"), list):
        return result | {"tools": usable_tools(result["tools"])}
    if message.method == "tools/call" and result.get("resultType", "complete") == "complete":
        request.raw_result = result
        return {"resultType": "complete", "content": []}
    return result


def stdio_transport(command: Sequence[str], env: Mapping[str, str] | None, cwd: str | None) -> Any:
    import mcp

    program, *arguments = command
    server = mcp.StdioServerParameters(command=program, args=arguments, env=dict(env or {}), cwd=cwd)
    # The real stderr: a notebook's stand-in has no descriptor to give the child.
    return mcp.stdio_client(server, errlog=sys.__stderr__ or sys.stderr)


@asynccontextmanager
async def http_transport(url: str, headers: Mapping[str, str]) -> AsyncIterator[Any]:
    import httpx2
    from mcp.client.streamable_http import streamable_http_client

    make_client = partial(
        httpx2.AsyncClient,
        # A token that was read from a file ends in a newline.
        headers={name: value.strip() for name, value in headers.items()},
        timeout=None,
        # A call that waited for a free connection would spend its time limit without having been sent.
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
        event_hooks={"request": [_limit_goodbye], "response": [_note_status]},
    )
    # In a thread, because it loads the CA certificates.
    async with (
        await run_in_thread(make_client) as client,
        streamable_http_client(
            url, http_client=client, keep_open_on_network_error=True, max_sse_event_size=_MAX_EVENT_BYTES
        ) as streams,
    ):
        yield streams


async def _limit_goodbye(request: Any) -> None:
    if request.method == "DELETE":
        request.extensions["timeout"] = dict.fromkeys(("connect", "read", "write", "pool"), _GOODBYE_SECONDS)


async def _note_status(response: Any) -> None:
    # The client makes each HTTP request in the context of the task that asked for it.
    if response.request.method == "POST" and (request := _current_request.get(None)):
        request.error_status = response.status_code if response.is_error else None
