"""Spans wait out an outage and arrive once, and whatever is dropped is counted in a warning."""

import asyncio
import random
import re
import time
from collections import deque
from contextlib import closing, suppress
from email.utils import formatdate
from urllib.parse import urlsplit

import pytest
from aiohttp import web
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from spanwise import flush_tracing, register_global_tracer, with_trace
from tests.support.checks import read_spans, run_python, stats
from tests.support.server import eventually, free_port, serving
from tests.tracing.support import PROTOCOLS, UNAVAILABLE, Answer, assert_each_once, receiving, running, script

THREE_RUNS = """
    configure_tracing()
    for _ in range(3):
        agent.run_sync("Hi")
    assert flush_tracing(60)
"""


def dropped(stderr):
    return sum(map(int, re.findall(r"spanwise dropped (\d+) spans", stderr)))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_spans_wait_out_an_outage(protocol, tmp_path):
    failures = [UNAVAILABLE, Answer(502, "ABORTED"), Answer(504, "DEADLINE_EXCEEDED"), Answer(429, "CANCELLED")]
    with receiving(protocol, answers=deque(failures * 2)) as receiver:
        assert run_python(script(THREE_RUNS), tmp_path, **receiver.variables).stderr == ""
    assert_each_once(receiver.spans, 12)


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_a_receiver_that_starts_late_gets_every_span_with_no_flush(protocol, tmp_path):
    code = """
        configure_tracing()
        for _ in range(3):
            agent.run_sync("Hi")
        print(flush_tracing(1), flush=True)
        sys.stdin.readline()
    """

    async def copy(reader, writer):
        with closing(writer), suppress(ConnectionError):
            while data := await reader.read(65536):
                writer.write(data)

    async def forward(reader, writer):
        onward_reader, onward_writer = await asyncio.open_connection("127.0.0.1", urlsplit(receiver.url).port)
        await asyncio.gather(copy(reader, onward_writer), copy(onward_reader, writer))

    port = free_port()
    with receiving(protocol) as receiver:
        variables = receiver.variables | {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}"}
        with running(code, tmp_path, **variables) as process:
            assert process.stdout.readline() == "False\n"
            with closing(await asyncio.start_server(forward, "127.0.0.1", port)):
                await eventually(lambda: len(receiver.spans) == 12)
                _, stderr = await asyncio.to_thread(process.communicate, "\n")
    assert "holding 12 spans" in stderr and not dropped(stderr)
    assert_each_once(receiver.spans, 12)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_receiver_that_names_a_delay_is_left_alone_for_that_long(protocol, tmp_path):
    with receiving(protocol, answers=deque([Answer(429, "RESOURCE_EXHAUSTED", retry_after=2)])) as receiver:
        # The timeout limits one request, not the wait between two.
        run_python(script(THREE_RUNS), tmp_path, **receiver.variables, OTEL_EXPORTER_OTLP_TIMEOUT="1.9")
    assert_each_once(receiver.spans, 12)
    # A lower bound, which no slow machine can break.
    assert receiver.request_times[1] - receiver.request_times[0] >= 2


def test_exit_tries_once_more_whatever_the_delay(tmp_path):
    code = """
        configure_tracing()
        agent.run_sync("Hi")
        assert not flush_tracing(1)
    """
    in_an_hour = formatdate(time.time() + 3600, usegmt=True)
    with receiving(answers=deque([Answer(503, retry_after=in_an_hour)])) as receiver:
        (line,) = run_python(script(code), tmp_path, **receiver.variables).stderr.splitlines()
    assert "holding 4 spans" in line and "HTTP 503 'not now'" in line
    assert_each_once(receiver.spans, 4)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_partial_success_and_a_refusal_are_counted_and_not_sent_again(protocol, tmp_path):
    code = """
        configure_tracing()
        for _ in range(3):
            with_trace("step").end()
            assert flush_tracing(60)
    """
    with receiving(protocol, answers=deque([Answer(rejected=1), Answer(401, "UNAUTHENTICATED")])) as receiver:
        stderr = run_python(script(code), tmp_path, **receiver.variables).stderr
    assert (dropped(stderr), len(receiver.spans), len(receiver.request_times)) == (2, 1, 3)
    assert "too old" in stderr and "not now" in stderr and "\x1b" not in stderr


@pytest.mark.parametrize(
    ("answer", "count"),
    [
        (lambda: web.Response(status=302, headers={"Location": "/login"}), 12),
        (lambda: web.Response(text="<!doctype html>", content_type="text/html"), 12),
        (lambda: web.json_response({"partialSuccess": {"rejectedSpans": "12"}}), 12),
        (lambda: web.json_response({"job": {"id": 1}}), 0),
        (lambda: web.Response(text="OK"), 0),
    ],
)
def test_an_answer_that_is_not_protobuf_is_taken_at_its_word(answer, count, tmp_path):
    async def handle(request):
        await request.read()
        return answer()

    with serving(handle) as url:
        assert dropped(run_python(script(THREE_RUNS), tmp_path, OTEL_EXPORTER_OTLP_ENDPOINT=url).stderr) == count


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_span_that_is_too_large_or_cannot_be_encoded_costs_no_other(protocol, tmp_path):
    code = """
        from opentelemetry import trace
        configure_tracing()
        for number in range(40):
            with_trace("step", text="x" * (200_000 if number == 7 else 20_000)).end()
            if number == 20:
                trace.get_tracer("app").start_span("before 1970", start_time=-1).end()
    """
    with receiving(protocol, max_bytes=100_000) as receiver:
        assert dropped(run_python(script(code), tmp_path, **receiver.variables).stderr) == 2
    assert_each_once(receiver.spans, 39)


def test_only_a_full_queue_drops_spans_and_it_fits_a_small_host(tmp_path):
    code = """
        configure_tracing()
        for number in range(1000):
            with_trace("step").end()
            if number == 0:
                flush_tracing(0.5)
    """
    with receiving(answers=deque([Answer(503, retry_after=600)])) as receiver:
        stderr = run_python(script(code), tmp_path, **receiver.variables, AWS_LAMBDA_FUNCTION_MEMORY_SIZE="4").stderr
    assert "queue is full" in stderr and 300 < len(receiver.spans) < 350
    assert_each_once(receiver.spans, 1000 - dropped(stderr))


def test_a_new_directory_keeps_the_spans_that_wait_for_otlp(tmp_path):
    code = """
        configure_tracing()
        agent.run_sync("Hi")
        flush_tracing(1)
        configure_tracing(directory="traces")
        assert not flush_tracing(0.3)
    """
    with receiving(answers=deque([Answer(503, retry_after=600)])) as receiver:
        run_python(script(code), tmp_path, **receiver.variables)
    assert_each_once(receiver.spans, 4)


@pytest.mark.parametrize("fault", ["full", "unwritable"])
def test_spans_wait_for_a_directory_that_takes_none(fault, tmp_path):
    # A file in the folder's path stops root too, which permissions do not.
    code = f"""
        import resource
        configure_tracing(directory="blocked/traces")
        if "{fault}" == "full":
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
        else:
            open("blocked", "w").close()
        for _ in range(2):
            agent.run_sync("Hi")
            assert not flush_tracing(0.3)
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
        if "{fault}" == "unwritable":
            os.remove("blocked")
        agent.run_sync("Hi")
    """
    (line,) = run_python(script(code), tmp_path, PYTHONDONTWRITEBYTECODE="1").stderr.splitlines()
    folder = tmp_path / "blocked/traces"
    assert "holding 4 spans" in line and (folder / ".gitignore").read_text() == "*\n"
    assert_each_once(read_spans(folder), 12)
    assert stats(folder)["spans"] == 12 and len(list(folder.glob("*.jsonl"))) == 1


def test_a_stalled_grpc_receiver_does_not_stall_a_gevent_application(tmp_path):
    code = """
        configure_tracing()
        with_trace("step").end()
        assert not flush_tracing(1)
        os._exit(0)
    """
    with receiving("grpc", default=Answer(delay=600)) as receiver:
        run_python("from gevent import monkey; monkey.patch_all()" + script(code), tmp_path, **receiver.variables)
    assert len(receiver.spans) == 1


@pytest.mark.parametrize("seed", range(3))
def test_an_exporter_that_fails_at_times_gets_each_span_once_and_one_that_it_never_takes_is_dropped(
    seed, monkeypatch, caplog
):
    monkeypatch.setattr("spanwise.tracing.export_queue.INTERVAL", 0.001)
    chance = random.Random(seed)
    taken, failures_left = [], [0]

    class Flaky(SpanExporter):
        def export(self, spans):
            if spans[0].name == "poison":
                raise ValueError("cannot take it")
            if failures_left[0]:
                failures_left[0] -= 1
                return SpanExportResult.FAILURE
            taken.extend(span.name for span in spans)
            return SpanExportResult.SUCCESS

    unregister = register_global_tracer(Flaky())
    with_trace("poison", text=["x" * 200_000] * 15).end()
    for number in range(20):
        failures_left[0] = chance.choice([0, 1, 6])
        with_trace(str(number)).end()
        while str(number) not in taken:
            flush_tracing(0.01)
    assert flush_tracing(60)
    unregister()
    assert taken == list(map(str, range(20))) and dropped(caplog.text) == 1 and "cannot take it" in caplog.text
