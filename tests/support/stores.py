"""Stores for tests: one that a user wrote from the manual, and real servers that can be disturbed."""

import asyncio
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections import defaultdict
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import psycopg
import pytest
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


class PostgresServer:
    """It asks for a password, so that every test can show that none leaks."""

    password = "hunter2"

    def __init__(self, folder, fsync):
        self.port, self.fsync = free_port(), fsync
        self.url = f"postgresql://postgres:{self.password}@127.0.0.1:{self.port}/postgres"
        # Postgres refuses to run as root.
        self._as_user = {"cwd": folder, "user": "nobody" if os.getuid() == 0 else None}
        Path(folder, "password").write_text(self.password)
        for path in (folder, Path(folder, "password")) if self._as_user["user"] else ():
            shutil.chown(path, "nobody")
        options = ["-U", "postgres", "-A", "password", "--pwfile", "password", "-E", "UTF8", "--no-locale", "--no-sync"]
        subprocess.run(
            [self._program("initdb"), "data", *options], check=True, stdout=subprocess.DEVNULL, **self._as_user
        )

    def _program(self, name):
        return os.path.realpath(program(name))

    def start(self):
        command = [self._program("postgres"), "-D", "data", "-p", str(self.port), "-h", "127.0.0.1", "-k", ""]
        self.process = subprocess.Popen([*command, f"--fsync={self.fsync}"], stderr=subprocess.DEVNULL, **self._as_user)
        while self.process.poll() is None:
            with suppress(psycopg.OperationalError):
                return self.query("SELECT 1")
            time.sleep(0.02)
        raise AssertionError("postgres exited")

    def kill(self):
        """As in a crash: clients are dropped, and the next start recovers from the write-ahead log."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def query(self, statement, url=None):
        with psycopg.connect(url or self.url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def new_database(self, options=""):
        name = f"test_{os.urandom(6).hex()}"
        self.query(f"CREATE DATABASE {name} {options}")
        return f"{self.url.rpartition('/')[0]}/{name}"


@contextmanager
def postgres_server(fsync="off"):
    # Not under pytest's folder, which only its owner may enter.
    with tempfile.TemporaryDirectory() as folder:
        server = PostgresServer(folder, fsync)
        server.start()
        try:
            yield server
        finally:
            server.kill()


@pytest.fixture(scope="session")
def postgres():
    with postgres_server() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    return postgres.new_database()
