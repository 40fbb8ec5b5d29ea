"""A stand-in for model providers: a real HTTP server on loopback that follows a script."""

import asyncio
import socket
import threading
import time
from collections import deque
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from aiohttp import web

from tests.support import wire
from tests.support.wire import Answer


@dataclass
class Status:
    code: int
    message: str = "Something failed."
    error_type: str = "error"
    headers: dict = field(default_factory=dict)


@dataclass
class Raw:
    """Bytes to send as they are, in these pieces."""

    pieces: list
    status: int = 200
    content_type: str = "text/event-stream"


@dataclass
class Received:
    path: str
    headers: dict
    body: dict
    text: str
    peer: tuple
    closed_early: bool = False


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


async def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never became true"
        await asyncio.sleep(0.01)
    return value


@contextmanager
def serving(handler):
    """Serve every path with `handler`, from a thread. Yields the URL."""
    loop = asyncio.new_event_loop()
    app = web.Application(client_max_size=200_000_000)
    app.router.add_route("*", "/{path:.*}", handler)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01, access_log=None)
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    async def start():
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=2048).start()

    asyncio.run_coroutine_threadsafe(start(), loop).result()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


class ProviderServer:
    """Steps: text, an Answer, a Status, Raw, "hang", "drop", or a function of the request that gives one."""

    def __init__(self):
        self.url = ""
        self.steps = deque()
        self.default = Status(400, "The script has no more steps.")
        self.requests = []
        self.files = {}

    def script(self, *steps):
        self.steps.extend(steps)

    async def handle(self, request):
        if request.path in self.files:
            found = self.files[request.path]
            return found(request) if callable(found) else web.Response(body=found)
        body, text = await request.json(), await request.text()
        headers = {name.lower(): value for name, value in request.headers.items()}
        received = Received(request.raw_path, headers, body, text, request.transport.get_extra_info("peername"))
        self.requests.append(received)
        step = self.steps.popleft() if self.steps else self.default
        try:
            return await self._respond(request, step(received) if callable(step) else step, body)
        except (asyncio.CancelledError, ConnectionError):
            received.closed_early = True
            raise

    async def _respond(self, request, step, body):
        name = wire.format_of(request.path)
        if step == "hang":
            await asyncio.Event().wait()
        if step == "drop":
            request.transport.abort()
            return web.Response()
        if isinstance(step, Status):
            message = wire.OVERFLOW_MESSAGES[name] if step.message == "overflow" else step.message
            error = {
                "message": message,
                "type": step.error_type,
                "code": step.code if name == "gemini" else step.error_type,
            }
            return web.json_response({"type": "error", "error": error}, status=step.code, headers=step.headers)
        head = step if isinstance(step, Raw) else Raw([])
        response = web.StreamResponse(status=head.status, headers={"content-type": head.content_type})
        await response.prepare(request)
        if isinstance(step, Raw):
            for piece in step.pieces:
                await response.write(piece)
                await asyncio.sleep(0.001)
            return response
        answer = Answer(step) if isinstance(step, str) else step
        events = list(wire.FORMATS[name](answer, body))
        for event in [] if answer.fault == "empty" else events[:3] if answer.fault else events:
            await response.write(wire.encode(event))
            if answer.pace:
                await asyncio.sleep(answer.pace)
        if answer.fault == "stall":
            await asyncio.Event().wait()
        elif answer.fault == "reset":
            await asyncio.sleep(0.1)
            request.transport.abort()
        elif answer.fault == "malformed":
            await response.write(b'data: {"choices": [{"delta": \n\n')
        elif answer.fault == "error":
            await response.write(wire.encode(wire.OVERLOADED_EVENTS[name]))
        with suppress(ConnectionError):
            await response.write_eof()
        return response


@contextmanager
def provider_server():
    server = ProviderServer()
    with serving(server.handle) as server.url:
        yield server
