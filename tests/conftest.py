import os
import re
import socket
import subprocess
import time
from pathlib import Path

import pytest
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from spanwise import register_global_tracer
from spanwise.tracing import content
from tests.support.checks import program
from tests.support.server import free_port, provider_server

# No test may reach a real provider or collector through the developer's own settings.
SETTINGS = r"(OTEL|OPENAI|ANTHROPIC|GEMINI|GOOGLE|VERTEXAI|OPENROUTER|TRIBUTARY|GROQ|AZURE|LITELLM|AGENT)_|ENV_FILE"
for name in list(os.environ):
    if re.match(SETTINGS, name):
        del os.environ[name]


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """litellm's remembered answers, apart from the developer's own. Child processes inherit it."""
    os.environ["SPANWISE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared_data():
    """Traces from other SDKs and the GenAI JSON schemas, which are not ours to ship."""
    folder = os.environ.get("SPANWISE_TEST_DATA")
    if not folder:
        pytest.skip("set SPANWISE_TEST_DATA to a folder that holds traces/ and genai-schemas/")
    return Path(folder)


@pytest.fixture
def server():
    with provider_server() as running:
        yield running


@pytest.fixture
def backup():
    with provider_server() as running:
        yield running


class Spans(InMemorySpanExporter):
    def all(self):
        return sorted(self.get_finished_spans(), key=lambda span: span.start_time)

    def named(self, start):
        return [span for span in self.all() if span.name.startswith(start)]

    def parent(self, span):
        return next(other for other in self.all() if other.context.span_id == span.parent.span_id)

    def text(self):
        return "\n".join(span.to_json() for span in self.all())


@pytest.fixture
def spans():
    exporter = Spans()
    unregister = register_global_tracer(exporter)
    yield exporter
    unregister()


@pytest.fixture
def capture(monkeypatch):
    """Content capture, without configure_tracing, which would set this process's provider for good."""
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "SPAN_ONLY")
    return lambda redact: monkeypatch.setattr(content.settings, "redact", redact)


@pytest.fixture
def launch():
    """Start a server process and wait for its port. It is killed when the test ends."""
    started = []

    def start(command, port, **options):
        started.append(process := subprocess.Popen(list(map(str, command)), **options))
        for _ in range(1200):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    return process
            assert process.poll() is None, f"{command[0]} exited"
            time.sleep(0.05)
        pytest.fail(f"{command[0]} never listened")

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def redis_url(launch, tmp_path):
    port = free_port()
    options = ["--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", tmp_path]
    launch([program("redis-server"), *options], port, stdout=subprocess.DEVNULL)
    return f"redis://127.0.0.1:{port}"
