"""Server CPU for each open stream, by protocol, beside pydantic-ai's adapters. It reads /proc, so it needs Linux.

Usage: python -m benchmarks.streams [ROUNDS] [STREAMS]
"""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

TOKENS = 100
# Seconds between a stream's tokens. At the first pace a server falls behind, and handles several at once.
PACES = (0.02, 0.2)
SERVERS = {
    "pydantic-ai": ("vercel", "ag-ui"),
    "spanwise, MemoryStore": ("vercel", "ag-ui", "chat/stream"),
    "spanwise, DiskStore": ("vercel", "ag-ui", "chat/stream"),
}
# Our own versions of these, so that only the SDKs differ.
SHARED_PACKAGES = ("ag-ui-protocol", "fastapi", "starlette", "uvicorn")


def our_app(model_url, on_disk):
    from spanwise import Agent, MemoryStore
    from spanwise.models import openai_model
    from spanwise.service import create_app

    model = openai_model("gpt-4.1-mini", base_url=model_url, api_key="key")
    return create_app(Agent(model, instructions="Be brief."), store=None if on_disk else MemoryStore(), max_runs=10_000)


def peer_app(model_url):
    from fastapi import FastAPI, Request
    from pydantic_ai import Agent
    from pydantic_ai.models.instrumented import InstrumentationSettings
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider
    from pydantic_ai.ui.ag_ui import AGUIAdapter
    from pydantic_ai.ui.vercel_ai import VercelAIAdapter

    Agent.instrument_all(InstrumentationSettings(include_content=False))
    model = OpenAIChatModel("gpt-4.1-mini", provider=OpenAIProvider(base_url=model_url, api_key="key"))
    agent, app = Agent(model, instructions="Be brief."), FastAPI()

    @app.post("/v1/vercel")
    async def vercel(request: Request):
        return await VercelAIAdapter.dispatch_request(request, agent=agent, sdk_version=6)

    @app.post("/v1/ag-ui")
    async def ag_ui(request: Request):
        return await AGUIAdapter.dispatch_request(request, agent=agent)

    return app


def serve(name, model_url, port):
    import uvicorn
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    from benchmarks.measure import Counter

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(Counter(), max_queue_size=100_000, schedule_delay_millis=200))
    trace.set_tracer_provider(provider)
    app = peer_app(model_url) if name == "pydantic-ai" else our_app(model_url, on_disk="Disk" in name)
    uvicorn.run(app, port=int(port), log_level="warning", access_log=False, backlog=8192)


def peer_python():
    from importlib.metadata import version

    from benchmarks.race import PEERS, ROOT

    folder = ROOT / ".cache/peers/streams"
    if not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        packages = [*PEERS["peer_pydantic_ai"], *(f"{name}=={version(name)}" for name in SHARED_PACKAGES)]
        subprocess.run([folder / "bin/pip", "install", "-q", "opentelemetry-sdk", *packages], check=True)
        (folder / "ready").touch()
    return folder / "bin/python"


@contextmanager
def server(name, model_url):
    import socket

    from benchmarks.race import OFFLINE, ROOT
    from tests.support.server import free_port

    python, port = peer_python() if name == "pydantic-ai" else sys.executable, free_port()
    command = [python, "-m", "benchmarks.streams", "serve", name, model_url, str(port)]
    variables = os.environ | OFFLINE | {"PYTHONPATH": str(ROOT)}
    with tempfile.TemporaryDirectory() as folder, subprocess.Popen(command, cwd=folder, env=variables) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}", process
        finally:
            process.kill()


def body_for(protocol, prompt):
    thread = str(uuid.uuid4())
    if protocol == "vercel":
        message = {"id": "1", "role": "user", "parts": [{"type": "text", "text": prompt}]}
        return {"id": thread, "messages": [message], "trigger": "submit-message"}
    if protocol == "ag-ui":
        unused = {"state": {}, "tools": [], "context": [], "forwardedProps": {}}
        return {
            "threadId": thread,
            "runId": thread,
            "messages": [{"id": "1", "role": "user", "content": prompt}],
        } | unused
    return {"message": prompt}


async def load(url, protocol, streams, pace):
    import aiohttp

    async def one(client):
        body = body_for(protocol, f"tools=0 chunks={TOKENS} pace={pace} latency=0")
        async with client.post(f"{url}/v1/{protocol}", json=body) as response:
            lines = (await response.text()).splitlines()
        events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        answer = "".join(event.get("delta") or event.get("text") or "" for event in events)
        assert answer.split() == [f"w{number}" for number in range(TOKENS)], lines[-5:]

    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=600)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as client:
        await asyncio.gather(*(one(client) for _ in range(streams)))


def cpu_seconds(process):
    user, system = Path(f"/proc/{process.pid}/stat").read_text().split()[13:15]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def measure(url, process, protocol, streams, pace):
    asyncio.run(load(url, protocol, 5, 0))
    started = cpu_seconds(process)
    asyncio.run(load(url, protocol, streams, pace))
    # Exporting the last spans counts too.
    time.sleep(0.5)
    return (cpu_seconds(process) - started) / streams * 1000


def main(rounds="3", streams="500"):
    from benchmarks.race import listening

    samples = defaultdict(list)
    with listening("benchmarks.server") as (model_url, _):
        for number in range(int(rounds)):
            for name, protocols in SERVERS.items():
                with server(name, model_url) as (url, process):
                    for protocol in protocols:
                        for pace in PACES:
                            samples[name, protocol, pace].append(measure(url, process, protocol, int(streams), pace))
                            print(number + 1, name, protocol, pace, samples[name, protocol, pace], file=sys.stderr)
    medians = {key: statistics.median(values) for key, values in samples.items()}
    print("| Protocol | Tokens a second | " + " | ".join(f"{name}, ms" for name in SERVERS) + " |")
    print("|---" * (len(SERVERS) + 2) + "|")
    for protocol in SERVERS["spanwise, DiskStore"]:
        for pace in PACES:
            theirs, *ours = (medians.get((name, protocol, pace)) for name in SERVERS)
            cells = [f"{one:.1f}" + (f" ({theirs / one:.2f}x)" if theirs else "") for one in ours]
            print(f"| {protocol} | {1 / pace:g} | {f'{theirs:.1f}' if theirs else ''} | {' | '.join(cells)} |")


if __name__ == "__main__":
    serve(*sys.argv[2:]) if sys.argv[1:2] == ["serve"] else main(*sys.argv[1:])
