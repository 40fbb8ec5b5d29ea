"""Races spanwise against its peers, and prints Markdown tables. Usage: python -m benchmarks.race [ROUNDS] [RACE ...]"""

import compileall
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

from tests.support.server import free_port

ROOT = Path(__file__).parents[1]
PEERS = {
    "peer_pydantic_ai": ["pydantic-ai-slim[openai,anthropic,google]==2.85.0"],
    "peer_openai_agents": ["openai-agents==0.30.0", "openinference-instrumentation-openai-agents==2.6.0"],
    "peer_agno": ["agno==3.1.10", "openinference-instrumentation-agno==1.0.15", "openai", "anthropic", "google-genai"],
    "peer_strands": ["strands-agents[openai,anthropic,gemini]==1.72.0"],
}
# Each race: the rivals, and the routes of ours that are compared with the best of them.
ANY_PROVIDER = [name for name in PEERS if name != "peer_openai_agents"]
RACES = {
    "chat": ([(name, "chat") for name in PEERS], ["chat_completions", "openai"]),
    "responses": ([(name, "responses") for name in PEERS], ["openai_responses"]),
    "anthropic": ([(name, "anthropic") for name in ANY_PROVIDER], ["anthropic"]),
    "gemini": ([(name, "gemini") for name in ANY_PROVIDER], ["gemini"]),
    "litellm": ([("bare_litellm", "chat")], ["litellm"]),
}
UNITS = {
    "First start": (1, "s"),
    "Cold start": (1, "s"),
    "Memory": (2**-20, "MB"),
    "Burst chunk": (1e6, "µs"),
    "Paced chunk": (1e6, "µs"),
}
OFFLINE = {
    "LITELLM_OFFLINE_MODE": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AGNO_TELEMETRY": "false",
    "LANGSMITH_TRACING": "false",
    "PYDANTIC_AI_NO_BANNER": "1",
}


def python_for(name):
    if name not in PEERS:
        return sys.executable
    folder = ROOT / ".cache/peers" / name
    ready, wanted = folder / "ready", " ".join(PEERS[name])
    if not ready.exists() or ready.read_text() != wanted:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run(
            [folder / "bin/python", "-m", "pip", "install", "-q", "opentelemetry-sdk", *PEERS[name]], check=True
        )
        ready.write_text(wanted)
    return folder / "bin/python"


@contextmanager
def listening(*arguments):
    """Runs a Python module that takes a port as its last argument. Yields its URL and process."""
    port = free_port()
    with subprocess.Popen([sys.executable, "-m", *arguments, str(port)], stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}", process
        finally:
            process.kill()


def one_round(name, route, url):
    command = [python_for(name), "-m", "benchmarks.measure", name, route, url]

    def figures_of(cache, *more):
        variables = os.environ | OFFLINE | {"SPANWISE_CACHE_DIR": cache}
        done = subprocess.run([*command, *more], cwd=ROOT, env=variables, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{name} on {route} failed:\n{done.stderr[-3000:]}")
        return json.loads(done.stdout.splitlines()[-1])

    def start(cache):
        started = time.time()
        answered, memory = figures_of(cache, "cold")
        return answered - started, memory

    with tempfile.TemporaryDirectory() as cache:
        # The first start finds spanwise's cache of litellm's answers empty, and fills it for the next.
        (first, _), (cold, memory) = start(cache), start(cache)
        return {"First start": first, "Cold start": cold, "Memory": memory} | figures_of(cache)


def print_table(medians, rivals, routes):
    columns = list(medians[rivals[0]])
    units = {column: UNITS.get(column, (1e3, "ms")) for column in columns}
    print("| | " + " | ".join(f"{column}, {units[column][1]}" for column in columns) + " |")
    print("|---" * (len(columns) + 1) + "|")
    best = {column: min(medians[rival][column] for rival in rivals) for column in columns}
    for name, route in [*rivals, *(("ours", route) for route in routes)]:
        cells = []
        for column in columns:
            seconds = medians[name, route][column]
            ratio = f" ({best[column] / seconds:.2f}x)" if name == "ours" else ""
            cells.append(f"{float(f'{seconds * units[column][0]:.3g}'):g}{ratio}")
        print(f"| {f'spanwise, {route}' if name == 'ours' else name.removeprefix('peer_')} | {' | '.join(cells)} |")


def main(rounds="5", *chosen):
    races = {name: RACES[name] for name in chosen or RACES}
    entrants = dict.fromkeys(
        entrant for rivals, routes in races.values() for entrant in (*rivals, *(("ours", route) for route in routes))
    )
    # pip compiled the peers, but not an editable install.
    compileall.compile_dir(ROOT / "sdk", quiet=1)
    samples = defaultdict(list)
    with listening("benchmarks.server") as (url, _):
        for number in range(int(rounds)):
            for entrant in entrants:
                samples[entrant].append(one_round(*entrant, url))
                print(f"round {number + 1}", *entrant, samples[entrant][-1], file=sys.stderr)
    medians = {
        entrant: {column: statistics.median(sample[column] for sample in rows) for column in rows[0]}
        for entrant, rows in samples.items()
    }
    for name, race in races.items():
        print(f"\n{name}\n")
        print_table(medians, *race)


if __name__ == "__main__":
    main(*sys.argv[1:])
