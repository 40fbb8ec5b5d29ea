"""Scripts that run agents in a process of their own, and an OTLP receiver that can be told how to answer."""

import asyncio
import os
import signal
import subprocess
import textwrap
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import grpc
from aiohttp import web
from google.rpc import error_details_pb2, status_pb2
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2, logs_service_pb2_grpc
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.support.checks import python_command
from tests.support.server import serving

PROTOCOLS = ["http/protobuf", "grpc"]
# One plain run makes 4 spans. A run of `hanging` ends 3 and leaves 2 open.
PRELUDE = """
import asyncio, os, signal, sys, threading, time
from spanwise import *
from spanwise.testing import *
agent = Agent(ScriptedModel(lambda request: Reply("Hello.", usage=Usage(3, 2))))
async def hang():
    print("hanging", flush=True)
    await asyncio.sleep(600)
hanging = Agent(ScriptedModel(lambda request: call("hang")), tools=[hang])
"""


def script(code):
    return PRELUDE + textwrap.dedent(code)


def assert_each_once(spans, count):
    ids = [span["spanId"] if isinstance(span, dict) else span.span_id for span in spans]
    assert len(set(ids)) == len(ids) == count


def cancelled(spans):
    return sorted(span.name for span in spans if any(entry.key == "spanwise.cancelled" for entry in span.attributes))


@contextmanager
def running(code, cwd, *, first="", through=(), **variables):
    """Yields the script's process, with pipes to it. `first` runs before spanwise is imported.

    The process is killed if it outlives the block.
    """
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [*through, *python_command(first + script(code))]
    with subprocess.Popen(command, cwd=cwd, env=os.environ | variables, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def signal_when_blocked(pid, number=signal.SIGTERM):
    """Python runs no handler for a signal that comes just as its main thread begins to wait, so let that begin."""

    def states():
        return {path.read_text().rpartition(") ")[2][0] for path in Path(f"/proc/{pid}/task").glob("*/stat")}

    for _ in range(2000):
        # A thread may end while it is read.
        with suppress(OSError):
            if states() <= {"S"}:
                break
        time.sleep(0.01)
    os.kill(pid, number)


@dataclass
class Answer:
    """A failure, as each protocol says it. With no status, the spans are taken except for the first `rejected`."""

    status: int | None = None
    code: str | None = None
    retry_after: float | None = None
    rejected: int = 0
    delay: float = 0


UNAVAILABLE = Answer(503, "UNAVAILABLE")


@dataclass
class Receiver:
    """Gives the `answers` in turn, and then `default`. The gRPC server keeps its 4 MB limit."""

    protocol: str
    url: str = ""
    answers: deque = field(default_factory=deque)
    default: Answer = field(default_factory=Answer)
    max_bytes: int = 4_194_304
    spans: list = field(default_factory=list)
    logs: list = field(default_factory=list)
    # For each span's id: its resource and scope.
    sources: dict = field(default_factory=dict)
    seen: dict = field(default_factory=dict)
    request_times: list = field(default_factory=list)

    @property
    def variables(self):
        return {"OTEL_EXPORTER_OTLP_ENDPOINT": self.url, "OTEL_EXPORTER_OTLP_PROTOCOL": self.protocol}

    def take(self, request):
        self.request_times.append(time.monotonic())
        answer = self.answers.popleft() if self.answers else self.default
        if isinstance(request, logs_service_pb2.ExportLogsServiceRequest):
            return answer, self.take_logs(request, answer)
        response = trace_service_pb2.ExportTraceServiceResponse()
        if answer.status is None:
            spans = []
            for resource in request.resource_spans:
                self.seen.update({entry.key: entry.value.string_value for entry in resource.resource.attributes})
                for scope in resource.scope_spans:
                    source = (resource.resource, resource.schema_url, scope.scope, scope.schema_url)
                    self.sources.update({span.span_id: source for span in scope.spans})
                    spans += scope.spans
            self.spans += spans[answer.rejected :]
            if answer.rejected:
                response.partial_success.rejected_spans = answer.rejected
                response.partial_success.error_message = "too old\x1b[2J"
        return answer, response

    def take_logs(self, request, answer):
        if answer.status is None:
            scopes = (scope for resource in request.resource_logs for scope in resource.scope_logs)
            self.logs += [record for scope in scopes for record in scope.log_records][answer.rejected :]
        return logs_service_pb2.ExportLogsServiceResponse(partial_success={"rejected_log_records": answer.rejected})

    async def over_http(self, request):
        self.seen.update({name.lower(): value for name, value in request.headers.items()})
        body = await request.read()
        if request.path == "/v1/metrics":
            self.seen["metrics"] = ExportMetricsServiceRequest.FromString(body)
            return web.Response()
        kind = {
            "/v1/traces": trace_service_pb2.ExportTraceServiceRequest,
            "/v1/logs": logs_service_pb2.ExportLogsServiceRequest,
        }[request.path]
        if len(body) > self.max_bytes:
            return web.Response(status=413)
        answer, response = self.take(kind.FromString(body))
        await asyncio.sleep(answer.delay)
        if answer.status:
            response = status_pb2.Status(message="not now")
        return web.Response(
            status=answer.status or 200,
            body=response.SerializeToString(),
            headers={"Retry-After": str(answer.retry_after)} if answer.retry_after else {},
            content_type="application/x-protobuf",
        )

    def Export(self, request, context):
        self.seen.update(context.invocation_metadata())
        answer, response = self.take(request)
        abandoned = threading.Event()
        if context.add_callback(abandoned.set):
            abandoned.wait(answer.delay)
        if answer.retry_after:
            retry, status = error_details_pb2.RetryInfo(), status_pb2.Status()
            retry.retry_delay.FromSeconds(answer.retry_after)
            status.details.add().Pack(retry)
            context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
        if answer.code:
            context.abort(grpc.StatusCode[answer.code], "not now")
        return response


@contextmanager
def receiving(protocol="http/protobuf", **options):
    receiver = Receiver(protocol, **options)
    if protocol != "grpc":
        with serving(receiver.over_http) as receiver.url:
            yield receiver
        return
    server = grpc.server(ThreadPoolExecutor(4), options=[("grpc.max_receive_message_length", receiver.max_bytes)])
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(receiver, server)
    logs_service_pb2_grpc.add_LogsServiceServicer_to_server(receiver, server)
    receiver.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield receiver
    finally:
        server.stop(0).wait()
