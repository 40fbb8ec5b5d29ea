"""Stores for tests: one that a user wrote from the manual, and a real Redis server that can be disturbed."""

import asyncio
import signal
import subprocess
import time
from collections import defaultdict
from contextlib import asynccontextmanager, contextmanager, suppress

import redis

from tests.support.checks import program
from tests.support.server import free_port


class OwnStore:
    """Only the six methods that the manual of 0.1.0 lists."""

    def __init__(self):
        self.values, self.locks = {}, defaultdict(asyncio.Lock)

    async def read(self, key):
        return self.values.get(key)

    async def write(self, key, content):
        self.values[key] = content

    async def append(self, key, content):
        self.values[key] = self.values.get(key, "") + content

    async def delete(self, key):
        self.values.pop(key, None)

    async def list_keys(self, prefix=""):
        return sorted(key for key in self.values if key.startswith(prefix))

    @asynccontextmanager
    async def lock(self, key, timeout=30):
        async with asyncio.timeout(timeout):
            await self.locks[key].acquire()
        try:
            yield
        finally:
            self.locks[key].release()


class RedisServer:
    def __init__(self, folder):
        self.port, self.folder = free_port(), folder
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis(host="127.0.0.1", port=self.port, retry=None)

    def start(self):
        """Loads the last snapshot, if `client.save()` took one."""
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", "", "--dir", str(self.folder)]
        self.process = subprocess.Popen([program("redis-server"), *options], stdout=subprocess.DEVNULL)
        while self.process.poll() is None:
            with suppress(redis.ConnectionError):
                return self.client.ping()
            time.sleep(0.02)
        raise AssertionError("redis-server exited")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)


@contextmanager
def redis_server(folder):
    server = RedisServer(folder)
    server.start()
    try:
        yield server
    finally:
        server.client.close()
        server.kill()
