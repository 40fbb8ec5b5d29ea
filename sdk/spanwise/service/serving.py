"""Tells tools when this process is serving, so that they refuse a run which has lost its owner."""

import asyncio

from starlette.types import ASGIApp, Receive, Scope, Send

from spanwise.tools.serving import start_serving


class MarkServing:
    """The process serves during the app's lifespan and during each request."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._marked_loop: asyncio.AbstractEventLoop | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop = asyncio.get_running_loop()
        if scope["type"] == "lifespan":
            self._marked_loop = loop
        elif self._marked_loop is not loop and "state" in scope:
            # A mounted app has no lifespan, so it serves for as long as its server's loop runs.
            # Only servers send "state". A test that calls the app directly may share its loop with later tests.
            self._marked_loop = loop
            start_serving()
        stop_serving = start_serving()
        try:
            await self._app(scope, receive, send)
        finally:
            stop_serving()
