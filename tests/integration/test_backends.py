"""Our spans in servers that we did not write."""

import os
import pty
import re
import signal
import socket
import subprocess
import termios
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress

import httpx
import pytest
from aiohttp import web

from tests.integration.jaeger_bridge import thrift_batches
from tests.support.checks import agent_trace, program, read_spans, run_python, stats
from tests.support.server import eventually, free_port, serving
from tests.tracing.support import PROTOCOLS, running

pytestmark = pytest.mark.integration

DEMO = """
    from spanwise import configure_tracing
    from spanwise.commands.demo import TASK, build_planner
    configure_tracing(service_name="trips", directory="traces", capture_content=True)
    print(build_planner().run_sync(TASK).trace_id)
"""
# One run, a wait for a line, and then ten runs a second until its input is closed.
TRAFFIC = """
    import select
    configure_tracing()
    agent.run_sync("Hi")
    print(flush_tracing(30), flush=True)
    sys.stdin.readline()
    runs = 1
    while not select.select([sys.stdin], [], [], 0.1)[0]:
        agent.run_sync("Hi")
        runs += 1
    print(4 * runs)
"""
# otel-tui has no option to move it.
COLLECTOR_METRICS_PORT = 8888
# Each defaults to every interface, so each is named.
JAEGER_ADDRESSES = [
    "admin.http.host-port",
    "http-server.host-port",
    "collector.grpc-server.host-port",
    "collector.http-server.host-port",
    "processor.jaeger-binary.server-host-port",
    "processor.jaeger-compact.server-host-port",
    "processor.zipkin-compact.server-host-port",
    "query.grpc-server.host-port",
    "query.http-server.host-port",
]


async def test_jaeger_gives_back_the_same_tree(launch, tmp_path):
    ports = {name: free_port() for name in JAEGER_ADDRESSES}
    ports["reporter.grpc.host-port"] = ports["collector.grpc-server.host-port"]
    command = [program("jaeger-all-in-one"), *(f"--{name}=127.0.0.1:{port}" for name, port in ports.items())]
    launch(
        command,
        ports["query.http-server.host-port"],
        env=os.environ | {"JAEGER_DISABLED": "true"},
        stderr=subprocess.DEVNULL,
    )
    collector, query = (f"http://127.0.0.1:{ports[f'{part}.http-server.host-port']}" for part in ("collector", "query"))

    async def bridge(request):
        for batch in thrift_batches(await request.read()):
            httpx.post(
                f"{collector}/api/traces", content=batch, headers={"content-type": "application/x-thrift"}
            ).raise_for_status()
        return web.Response()

    with serving(bridge) as url:
        trace_id = run_python(DEMO, tmp_path, OTEL_EXPORTER_OTLP_ENDPOINT=url).stdout.strip()
    written = {(span["spanId"], span.get("parentSpanId"), span["name"]) for span in read_spans(tmp_path / "traces")}

    def stored():
        spans = (httpx.get(f"{query}/api/traces/{trace_id}").json()["data"] or [{"spans": []}])[0]["spans"]
        return {
            (span["spanID"], next((link["spanID"] for link in span["references"]), None), span["operationName"])
            for span in spans
        }

    await eventually(lambda: len(stored()) == len(written))
    assert stored() == written and len(written) > 30
    from_jaeger, from_files = stats("--jaeger", query), stats(tmp_path / "traces")
    for key in (
        "traces",
        "spans",
        "agents",
        "model_calls",
        "tool_calls",
        "error_spans",
        "input_tokens",
        "output_tokens",
    ):
        assert from_jaeger[key] == from_files[key], key
    assert "368 euros" in agent_trace("export", "--jaeger", query, "--format", "markdown").stdout


def start_otel_tui(launch, ports, *options):
    """otel-tui embeds the Collector's OTLP receiver. Returns its process, and what it has drawn so far."""
    command = [program("otel-tui"), "--host", "127.0.0.1", "--http", ports["http/protobuf"], "--grpc", ports["grpc"]]
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (50, 200))
    shown = bytearray()

    def watch():
        with suppress(OSError), open(screen, "rb", buffering=0) as output:
            while data := output.read(65536):
                shown.extend(data)

    threading.Thread(target=watch, daemon=True).start()
    in_terminal = {"preexec_fn": lambda: os.login_tty(terminal), "env": os.environ | {"TERM": "xterm"}}
    process = launch([*command, *options], ports["http/protobuf"], **in_terminal)
    os.close(terminal)
    return process, shown


def free_ports():
    return {protocol: free_port() for protocol in PROTOCOLS}


def pointing_at(ports, protocol):
    return {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{ports[protocol]}",
        "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
    }


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_the_collectors_own_receiver_takes_both_protocols(protocol, launch, tmp_path):
    ports = free_ports()
    _, shown = start_otel_tui(launch, ports, "--disable-internal-metrics")
    assert run_python(DEMO, tmp_path, **pointing_at(ports, protocol)).stderr == ""
    await eventually(lambda: b"trips" in re.sub(rb"\x1b[\[(][0-9;?]*\w", b"", bytes(shown)))


def accepted_spans():
    """The receiver's own count for each protocol. A span that arrives twice counts twice."""
    metrics = httpx.get(f"http://127.0.0.1:{COLLECTOR_METRICS_PORT}/metrics").text
    counts = dict(re.findall(r'^otelcol_receiver_accepted_spans\w*{.*transport="(\w+)".*} (\d+)', metrics, re.M))
    return Counter({protocol: int(counts[protocol.partition("/")[0]]) for protocol in PROTOCOLS})


@pytest.mark.timeout(400)
def test_every_span_arrives_once_after_the_receiver_is_stopped_for_two_minutes(launch, tmp_path):
    """One receiver is killed and started again, and another is frozen and thawed, through the same two minutes."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind(("127.0.0.1", COLLECTOR_METRICS_PORT))

    def start_senders(ports):
        senders = {
            protocol: stack.enter_context(running(TRAFFIC, tmp_path, **pointing_at(ports, protocol)))
            for protocol in PROTOCOLS
        }
        assert [sender.stdout.readline() for sender in senders.values()] == ["True\n"] * 2
        return senders

    def stop_senders(senders):
        """How many spans each one made."""
        made = Counter()
        for protocol, sender in senders.items():
            stdout, stderr = sender.communicate(timeout=60)
            assert sender.returncode == 0 and "dropped" not in stderr, stderr
            made[protocol] = int(stdout)
        assert min(made.values()) > 1000
        return made

    def kill(receiver):
        receiver.kill()
        receiver.wait()

    with ExitStack() as stack:
        # They take turns to run, since both want the metrics port.
        killed_ports, frozen_ports = free_ports(), free_ports()
        killed, _ = start_otel_tui(launch, killed_ports)
        to_killed = start_senders(killed_ports)
        before_the_kill = accepted_spans()
        kill(killed)
        frozen, _ = start_otel_tui(launch, frozen_ports)
        to_frozen = start_senders(frozen_ports)
        for sender in [*to_killed.values(), *to_frozen.values()]:
            print(file=sender.stdin, flush=True)
        time.sleep(1)

        frozen.send_signal(signal.SIGSTOP)
        time.sleep(120)
        frozen.send_signal(signal.SIGCONT)
        made = stop_senders(to_frozen)
        assert accepted_spans() == made
        kill(frozen)

        start_otel_tui(launch, killed_ports)
        # The senders must find it by themselves, and not only through the flush at exit.
        time.sleep(10)
        assert min(accepted_spans().values()) > 1000
        made = stop_senders(to_killed)
        assert before_the_kill + accepted_spans() == made
