"""The receiver, driven by OpenTelemetry's own exporters; and Jaeger's API, played by a stand-in."""

import gzip
import json
import re
import signal
import subprocess
import sys
import threading
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import grpc
import httpx
import pytest
from google.rpc.status_pb2 import Status
from opentelemetry.exporter.otlp.proto.grpc.log_exporter import OTLPLogExporter as GrpcLogExporter
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.log_exporter import OTLPLogExporter as HttpLogExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import SimpleLogRecordProcessor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from agent_trace.sources.receiver import MAX_REQUEST, Receiver
from tests.viewer.driving import run, shown, stats, tree, viewing
from tests.viewer.recording import Recording, greeting, log_request, request, trip

JSON, PROTOBUF = {"content-type": "application/json"}, {"content-type": "application/x-protobuf"}


@pytest.fixture
def receiver(tmp_path):
    with Receiver(tmp_path / "saved", "127.0.0.1", 0, 0) as receiver:
        yield receiver


def post(port, content, headers, path="/v1/traces"):
    return httpx.post(f"http://127.0.0.1:{port}{path}", content=content, headers=headers, trust_env=False)


EXPORTERS = {
    "http": lambda r: HttpExporter(f"http://127.0.0.1:{r.http_port}/v1/traces"),
    "http gzip": lambda r: HttpExporter(f"http://127.0.0.1:{r.http_port}/v1/traces", compression=Compression.Gzip),
    "grpc": lambda r: GrpcExporter(f"127.0.0.1:{r.grpc_port}", insecure=True),
    "grpc gzip": lambda r: GrpcExporter(f"127.0.0.1:{r.grpc_port}", insecure=True, compression=grpc.Compression.Gzip),
}


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_what_is_received_is_saved_privately(exporter, receiver, tmp_path):
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(EXPORTERS[exporter](receiver)))
    tracer = provider.get_tracer("tests")
    with tracer.start_as_current_span("job"):
        tracer.start_span("ask", attributes={"gen_ai.request.model": "mini", "gen_ai.usage.input_tokens": 7}).end()
    provider.shutdown()
    saved = tmp_path / "saved"
    assert [(span["label"], span["subtree"]) for span in tree(saved)["spans"]] == [
        ("job", {"input_tokens": 7}),
        ("mini", {"input_tokens": 7}),
    ]
    assert [path.stat().st_mode & 0o777 for path in (saved, *saved.glob("*.jsonl"))] == [0o700, 0o600]
    assert (saved / ".gitignore").read_text() == "*\n"


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_log_records_are_received_and_joined_to_their_spans(protocol, receiver, tmp_path):
    exporter = (
        HttpLogExporter(f"http://127.0.0.1:{receiver.http_port}/v1/logs")
        if protocol == "http"
        else GrpcLogExporter(f"127.0.0.1:{receiver.grpc_port}", insecure=True)
    )
    spans, logs = TracerProvider(), LoggerProvider()
    spans.add_span_processor(SimpleSpanProcessor(EXPORTERS[protocol](receiver)))
    logs.add_log_record_processor(SimpleLogRecordProcessor(exporter))
    logger = logs.get_logger("tests")
    logger.emit(body="outside any trace")
    with spans.get_tracer("tests").start_as_current_span("chat", attributes={"gen_ai.request.model": "mini"}):
        logger.emit(event_name="gen_ai.user.message", body={"content": "Hello?"})
        logger.emit(event_name="gen_ai.choice", body={"message": {"content": "Hi."}})
    spans.shutdown()
    logs.shutdown()
    found = shown(tmp_path / "saved")
    assert (found["input"], found["output"]) == ("Hello?", "Hi.")
    assert "outside" not in "".join(path.read_text() for path in (tmp_path / "saved").glob("*.jsonl"))


async def test_a_score_that_is_posted_later_appears_on_the_screen(receiver, tmp_path):
    recording = greeting().score("helpful", 1)
    post(receiver.http_port, json.dumps(request(recording.spans)), JSON).raise_for_status()
    async with viewing(tmp_path / "saved") as viewer:
        await viewer.shows("◆ greeter", without=["helpful"])
        post(receiver.http_port, json.dumps(log_request(recording.logs)), JSON, "/v1/logs").raise_for_status()
        await viewer.shows("score helpful=1")


async def test_chunked_json_appears_on_the_screen(receiver, tmp_path):
    async with viewing(tmp_path / "saved") as viewer:
        await viewer.shows("Waiting for traces")
        body = gzip.compress(json.dumps(request(trip().spans)).encode())
        response = post(receiver.http_port, iter([body[:99], body[99:]]), JSON | {"content-encoding": "gzip"})
        assert (response.status_code, response.json()) == (200, {})
        await viewer.shows("planner", "Plan a trip.", without=["Waiting"])


@pytest.mark.parametrize(
    ("content", "headers", "status"),
    [
        (b"{", JSON, 400),
        (b'{"other": 1}', JSON, 400),
        (b"\x0a\xff", PROTOBUF, 400),
        (b"not gzip", JSON | {"content-encoding": "gzip"}, 400),
        (b"{}", {"content-type": "text/plain"}, 415),
        (gzip.compress(bytes(MAX_REQUEST + 1), 1), PROTOBUF | {"content-encoding": "gzip"}, 413),
    ],
    ids=["cut", "other json", "bad protobuf", "bad gzip", "form post", "too large unpacked"],
)
def test_bad_requests_are_refused_quietly_and_leave_nothing(content, headers, status, receiver, tmp_path, capfd):
    refusal = post(receiver.http_port, content, headers)
    assert refusal.status_code == status
    if headers["content-type"] == JSON["content-type"]:
        assert refusal.headers["content-type"].startswith("application/json") and refusal.json()["message"]
    else:
        assert refusal.headers["content-type"] == PROTOBUF["content-type"]
        assert Status.FromString(refusal.content).message
    assert post(receiver.http_port, b"{}", JSON).status_code == 200
    assert not list((tmp_path / "saved").glob("*.jsonl"))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(("size", "code"), [(9, "INVALID_ARGUMENT"), (MAX_REQUEST + 1, "RESOURCE_EXHAUSTED")])
def test_bad_grpc_requests_are_refused(size, code, receiver):
    with grpc.insecure_channel(f"127.0.0.1:{receiver.grpc_port}") as channel, pytest.raises(grpc.RpcError) as refusal:
        channel.unary_unary("/opentelemetry.proto.collector.trace.v1.TraceService/Export")(bytes(size))
    assert refusal.value.code().name == code


def test_a_port_in_use_is_a_clear_error(receiver, tmp_path):
    assert "Try --listen with another port" in run(tmp_path, "--listen", receiver.http_port, status=2).stderr


@pytest.mark.parametrize("folder", [[], ["new/folder"]])
def test_listening_without_a_terminal_saves_on_loopback_until_interrupted(folder, tmp_path):
    command = [sys.executable, "-m", "agent_trace", "--listen", "0", *folder]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            port = re.search(r"on 127\.0\.0\.1: HTTP (\d+)", process.stdout.readline())[1]
            post(port, json.dumps(request(trip().spans)), JSON).raise_for_status()
        finally:
            process.send_signal(signal.SIGTERM)
    assert stats(tmp_path.joinpath(*folder or [".traces"]))["input_tokens"] == 600
    assert (tmp_path / ".traces").exists() == (not folder)


def jaeger_trace(number):
    tags = [{"key": "gen_ai.request.model", "value": "mini"}, {"key": "gen_ai.usage.input_tokens", "value": number}]
    span = {"traceID": f"{number:x}", "spanID": "1", "operationName": "chat", "startTime": number, "duration": 5}
    return {"traceID": f"{number:x}", "spans": [span | {"tags": tags, "processID": "p1"}], "processes": {"p1": {}}}


class Jaeger(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        query = {key: values[0] for key, values in parse_qs(url.query).items()}
        numbers = {"shop": [1, 2], "a&b": [2, 4]}.get(query.get("service"), [])[: int(query.get("limit", 0))]
        data = {
            "/api/services": ["shop", "a&b"],
            "/api/traces": list(map(jaeger_trace, numbers)),
            f"/api/traces/{8:032x}": [jaeger_trace(8)],
        }.get(url.path)
        self.send_response(404 if data is None and url.path.startswith("/api") else 200)
        self.end_headers()
        self.wfile.write(b"<html>" if data is None else json.dumps({"data": data}).encode())

    def log_message(self, *_):
        pass


def otlp_span(number):
    recording = Recording()
    recording.trace_id = f"{number:032x}"
    attributes = {"gen_ai.request.model": "mini", "gen_ai.usage.input_tokens": number}
    return recording.span("chat", None, 0, 5, attributes) | {"spanId": f"{1:016x}"}


class JaegerV3(Jaeger):
    """As its HTTP gateway's source has it: both time bounds are required, and finding nothing is a 404."""

    def do_GET(self):
        url = urlsplit(self.path)
        query = {key.removeprefix("query."): values[0] for key, values in parse_qs(url.query).items()}
        numbers = [8] if url.path == f"/api/v3/traces/{8:032x}" else []
        if url.path == "/api/v3/traces":
            assert datetime.fromisoformat(query["startTimeMin"]) < datetime.fromisoformat(query["startTimeMax"])
            numbers = {"shop": [1, 2], "a&b": [2, 4]}.get(query["serviceName"], [])[: int(query["searchDepth"])]
        body = {"result": request(list(map(otlp_span, numbers)))} if numbers else None
        body = {"services": ["shop", "idle", "a&b"]} if url.path == "/api/v3/services" else body
        self.send_response(404 if body is None and url.path.startswith("/api") else 200)
        self.end_headers()
        self.wfile.write(b"<html>" if body is None else json.dumps(body).encode())


@pytest.fixture(params=[Jaeger, JaegerV3])
def jaeger(request):
    with ThreadingHTTPServer(("127.0.0.1", 0), request.param) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_jaeger_is_read_across_services_or_by_trace(jaeger):
    assert stats("--jaeger", jaeger)["input_tokens"] == 1 + 2 + 4
    assert stats("--jaeger", jaeger, "--trace", f"{8:032x}")["input_tokens"] == 8
    assert stats("--jaeger", f"{jaeger}/trace/{8:032x}?uiFind=x")["input_tokens"] == 8


def test_jaeger_trouble_is_told_without_the_password(jaeger):
    assert "only the newest 1 traces" in run("stats", "--jaeger", jaeger, "--limit", 1).stderr
    assert "answered 404" in run("stats", "--jaeger", jaeger, "--trace", "f" * 32, status=2).stderr
    message = run("stats", "--jaeger", jaeger.replace("//", "//user:secret@") + "/other", status=2).stderr
    assert "did not answer as Jaeger" in message
    assert "secret" not in message
