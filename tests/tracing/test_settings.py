"""Every option and variable is followed or refused, never ignored."""

import copy
import os
import signal
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.sdk.trace import SpanProcessor

from spanwise import configure_tracing, register_global_tracer
from spanwise.tracing import content
from tests.support.checks import program, read_spans, run_python
from tests.tracing.support import PROTOCOLS, Receiver, assert_each_once, receiving, script


@pytest.mark.parametrize(
    ("exporters", "argument", "to_otlp", "to_console"),
    [("none", True, 0, 0), ("console", False, 0, 4), ("console", True, 0, 4), (" OTLP, console", False, 4, 4)],
)
def test_the_exporter_variable_decides_whatever_the_endpoint(exporters, argument, to_otlp, to_console, tmp_path):
    with receiving() as receiver:
        code = f"configure_tracing(otlp_endpoint={receiver.url if argument else None!r}); agent.run_sync('Hi')"
        done = run_python(script(code), tmp_path, **receiver.variables, OTEL_TRACES_EXPORTER=exporters)
    assert (len(receiver.spans), done.stdout.count('"span_id"')) == (to_otlp, to_console)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("ratio", "count"), [("0", 0), (" 1.0 ", 4)])
def test_the_sampler_variables_are_followed(ratio, count, tmp_path):
    variables = {"OTEL_TRACES_SAMPLER": "ParentBased_TraceIdRatio ", "OTEL_TRACES_SAMPLER_ARG": ratio}
    run_python(script("configure_tracing(); agent.run_sync('Hi')"), tmp_path, **variables)
    assert len(read_spans(tmp_path / ".traces")) == count


def test_a_service_name_that_cannot_apply_is_named_and_others_variables_are_left_alone(tmp_path):
    code = "for name in ('shop', 'shop', 'till'): configure_tracing(service_name=name)"
    others = dict.fromkeys(("OTEL_SERVICE_HOST", "OTEL_SERVICE_NAMESPACE", "OTEL_EXPORTER_OTLP_SPAN_INSECURE"), "1")
    (line,) = run_python(script(code), tmp_path, **others).stderr.splitlines()
    assert "stays 'shop'" in line


BAD_VARIABLES = [
    ("OTEL_SDK_DISABLED", "1"),
    ("OTEL_SDK_DISABLE", "true"),
    ("OTEL_TRACES_EXPORTER", "oltp"),
    ("OTEL_TRACES_EXPORTER", "none,otlp"),
    ("OTEL_METRICS_EXPORTER", "oltp"),
    ("OTEL_TRACES_SAMPLER", "always_of"),
    ("OTEL_TRACES_SAMPLER_ARG", "10%"),
    ("OTEL_TRACES_SAMPLER_ARG", "10"),
    ("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "SPANS_ONLY"),
    ("OTEL_EXPORTER_OTLP_ENDPOINT", "127.0.0.1:1"),
    ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://127.0.0.1:port"),
    ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http"),
    ("OTEL_EXPORTER_OTLP_HEADER", "authorization=s3cr3t"),
    ("OTEL_EXPORTER_OTLP_HEADERS", "Authorization: Bearer s3cr3t"),
    ("OTEL_EXPORTER_OTLP_HEADERS", "key=s3cr3t%0D%0Aother: 1"),
    ("OTEL_EXPORTER_OTLP_TIMEOUT", "5s"),
    ("OTEL_EXPORTER_OTLP_COMPRESSION", "zstd"),
    ("OTEL_EXPORTER_OTLP_INSECURE", "yes"),
    ("OTEL_EXPORTER_OTLP_CERTIFICATE", "missing.pem"),
    ("OTEL_PYTHON_EXPORTER_OTLP_HTTP_CREDENTIAL_PROVIDER", "gcp"),
]


@pytest.fixture
def nothing_changes():
    def state():
        return trace.get_tracer_provider(), copy.copy(content.settings), signal.getsignal(signal.SIGTERM)

    before = state()
    yield
    assert state() == before


@pytest.mark.parametrize(("name", "value"), BAD_VARIABLES)
def test_a_bad_variable_is_refused_by_name(name, value, monkeypatch, nothing_changes):
    sound = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1", "OTEL_TRACES_SAMPLER": "traceidratio"}
    for variable, setting in (sound | {name: value}).items():
        monkeypatch.setenv(variable, setting)
    with pytest.raises(ValueError, match=rf"{name}\b") as raised:
        configure_tracing(capture_content=True)
    assert "s3cr3t" not in str(raised.value)


async def redact_later(text):
    return text


@pytest.mark.parametrize(
    "argument",
    [
        {"capture_content": "false"},
        {"redact": r"\d{16}"},
        {"redact": redact_later},
        {"service_name": 7},
        {"otlp_endpoint": "http://"},
        {"directory": __file__},
    ],
)
def test_a_bad_argument_is_refused_by_name(argument, nothing_changes):
    with pytest.raises((TypeError, ValueError), match=next(iter(argument))):
        configure_tracing(**argument)


@pytest.mark.parametrize(
    ("base", "methods", "message"),
    [
        (object, {"event": print, "strat": print}, "Did you mean start"),
        (object, {"event": print, "on_start": print}, "Did you mean start"),
        (object, {"event": print, "start": redact_later}, "start must be sync"),
        (object, {"export": redact_later}, "export must be sync"),
        (SpanProcessor, {"on_ended": print}, "Did you mean on_end"),
        (SpanProcessor, {"on_end": print, "shut_down": print}, "Did you mean shutdown"),
        (SpanProcessor, {"on_end": redact_later}, "on_end must be sync"),
    ],
)
def test_a_tracer_whose_hook_would_never_run_is_refused(base, methods, message):
    with pytest.raises(TypeError, match=message):
        register_global_tracer(type("Tracer", (base,), methods)())


def test_a_tracer_may_have_other_methods_but_may_not_be_a_class():
    class Tracer:
        def event(self, event): ...
        def events(self): ...
        def stats(self): ...
        def restart(self): ...

    register_global_tracer(Tracer())()
    with pytest.raises(TypeError, match="instance of Tracer"):
        register_global_tracer(Tracer)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_certificate_variables_give_mutual_tls(protocol, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    options = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([program("openssl"), *options.split(), "-out", certificate, "-keyout", key], capture_output=True)
    receiver = Receiver(protocol)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            receiver.take(trace_service_pb2.ExportTraceServiceRequest.FromString(body))
            self.send_response(204)
            self.end_headers()

    if protocol == "grpc":
        server = grpc.server(ThreadPoolExecutor(1))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(receiver, server)
        pair = (key.read_bytes(), certificate.read_bytes())
        port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair], pair[1], True))
        server.start()
    else:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
        context.load_cert_chain(certificate, key)
        context.verify_mode = ssl.CERT_REQUIRED
        server = HTTPServer(("127.0.0.1", 0), Handler)
        server.socket, port = context.wrap_socket(server.socket, server_side=True), server.server_port
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    receiver.url = f"https://127.0.0.1:{port}"
    paths = {"CERTIFICATE": certificate, "CLIENT_CERTIFICATE": certificate, "CLIENT_KEY": key}
    variables = {f"OTEL_EXPORTER_OTLP_{name}": os.fspath(path) for name, path in paths.items()}
    try:
        run_python(script("configure_tracing(); agent.run_sync('Hi')"), tmp_path, **receiver.variables, **variables)
    finally:
        if protocol == "grpc":
            server.stop(0)
        else:
            server.shutdown()
            server.server_close()
    assert_each_once(receiver.spans, 4)
