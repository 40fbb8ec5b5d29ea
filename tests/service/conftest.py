import asyncio
from contextlib import AsyncExitStack

import httpx
import pytest
import uvicorn

from tests.support.server import eventually, free_port
from tests.support.stores import postgres, postgres_url  # noqa: F401


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """The default store is a folder under the current one."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
async def serve():
    """Serves an app on a real socket, and gives a client for it."""
    async with AsyncExitStack() as stack:

        async def start(app, access_log=False):
            port = free_port()
            server = uvicorn.Server(uvicorn.Config(app, port=port, log_config=None, access_log=access_log))
            task = asyncio.create_task(server._serve())

            async def stop():
                server.should_exit = server.force_exit = True
                await task
                await server.lifespan.shutdown()

            stack.push_async_callback(stop)
            await eventually(lambda: server.started)
            return await stack.enter_async_context(httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=30))

        yield start
