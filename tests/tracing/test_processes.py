"""What concerns a whole process: set-up, exit, forks and crashes."""

import asyncio
import json
import signal
import stat
import subprocess
import sys
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from tests.support.checks import ROOT, python_command, read_spans, run_python, stats
from tests.support.server import eventually, free_port
from tests.tracing.support import PROTOCOLS, Answer, assert_each_once, cancelled, receiving, running, script


def test_the_default_directory_is_private_and_ignored_by_git(tmp_path):
    done = run_python(script("configure_tracing(); configure_tracing(); agent.run_sync('Hi')"), tmp_path)
    folder = tmp_path / ".traces"
    assert_each_once(read_spans(folder), 4)
    (file,) = folder.glob("*.jsonl")
    assert (stat.S_IMODE(folder.stat().st_mode), stat.S_IMODE(file.stat().st_mode)) == (0o700, 0o600)
    assert (folder / ".gitignore").read_text() == "*\n" and done.stderr == "" and "Hello" not in file.read_text()


def test_a_second_call_changes_only_what_it_names(tmp_path):
    code = """
        configure_tracing(directory="out", redact=str.upper)
        configure_tracing(capture_content=True)
        agent.run_sync("Hi")
    """
    run_python(script(code), tmp_path)
    assert "HELLO." in str(read_spans(tmp_path / "out")) and not (tmp_path / ".traces").exists()


def test_an_uncaught_exception_loses_nothing(tmp_path):
    done = run_python(script("configure_tracing(); agent.run_sync('Hi'); 1 / 0"), tmp_path, check=False)
    assert done.stderr.count("Traceback") == 1
    assert_each_once(read_spans(tmp_path / ".traces"), 4)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
async def test_a_hung_run_is_visible_and_stays_so_when_stopped(stop, tmp_path):
    code = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        configure_tracing(capture_content=True)
        def hang(path: str):
            time.sleep(600)
        Agent(ScriptedModel([call("hang", path="/slow")]), tools=[hang]).run_sync("Go.")
    """
    folder = tmp_path / ".traces"
    with subprocess.Popen(python_command(script(code)), cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
        await eventually(lambda: len(read_spans(folder, "*.unfinished.jsonl")) == 2)
        process.send_signal(stop)
    unfinished = read_spans(folder, "*.unfinished.jsonl")
    if stop == signal.SIGKILL:
        assert [span["name"] for span in unfinished] == ["invoke_agent agent", "execute_tool hang"]
        assert unfinished[1]["attributes"]["gen_ai.tool.call.arguments"] == '{"path":"/slow"}'
        assert (stats(folder)["unfinished_spans"], stats(folder)["spans"]) == (2, 5)
    else:
        assert not unfinished
        assert sum("spanwise.cancelled" in span["attributes"] for span in read_spans(folder)) == 2
        assert_each_once(read_spans(folder), 5)


@pytest.mark.parametrize(
    ("how", "protocol"),
    [
        *(
            (how, "http/protobuf")
            for how in ("os.fork", "fork process", "forkserver process", "fork pool", "spawn pool")
        ),
        ("os.fork", "grpc"),
    ],
)
def test_workers_spans_arrive_once(how, protocol, tmp_path):
    code = f"""
        import multiprocessing
        configure_tracing(directory="traces")
        def work(number=0):
            agent.run_sync("Hi")
        if __name__ == "__main__":
            work()
            flush_tracing()
            work()
            how, context = "{how}", multiprocessing.get_context("{how.split()[0].removeprefix("os.")}")
            if "pool" in how:
                with context.Pool(3) as pool:
                    pool.map(work, range(3))
            for _ in range(3):
                if "process" in how:
                    (process := context.Process(target=work)).start()
                    process.join()
                elif how == "os.fork" and not os.fork():
                    work()
                    os._exit(0)
                elif how == "os.fork":
                    os.wait()
            work()
    """
    (tmp_path / "main.py").write_text(script(code))
    run_main = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, 'main.py']))"
    with receiving(protocol) as receiver:
        run_python(run_main, tmp_path, **receiver.variables)
    assert_each_once(read_spans(tmp_path / "traces"), 24)
    assert_each_once(receiver.spans, 24)


def test_a_burst_from_several_processes_loses_nothing(tmp_path):
    code = """
        configure_tracing(directory="traces", otlp_endpoint=os.environ["URL"])
        async def main():
            await asyncio.gather(*(agent.run("Hi") for _ in range(2000)))
        asyncio.run(main())
    """
    with receiving() as receiver, ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: run_python(script(code), tmp_path, URL=receiver.url), range(2)))
    assert_each_once(read_spans(tmp_path / "traces"), 16_000)
    assert_each_once(receiver.spans, 16_000)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_otlp_follows_the_standard_variables_and_fits_large_content(protocol, tmp_path):
    code = """
        configure_tracing(capture_content=True)
        async def fetch():
            return "é" * 50_000
        model = ScriptedModel([[call("fetch")] * 300, "Done."])
        Agent(model, tools=[fetch]).run_sync([InputFile.from_bytes(os.urandom(10_000_000), "application/pdf")])
        assert len(model.requests[0].messages[0].content) > 10_000_000
    """
    with receiving(protocol) as receiver:
        variables = {
            **receiver.variables,
            "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip",
            "OTEL_EXPORTER_OTLP_HEADERS": "x-team=red",
            "OTEL_EXPORTER_OTLP_TRACES_HEADERS": "X-Team = light%20blue, x-key=Basic YQ==,",
            "OTEL_RESOURCE_ATTRIBUTES": "region=eu",
            "OTEL_SERVICE_NAME": "shop",
        }
        assert run_python(script(code), tmp_path, **variables).stderr == ""
    received, seen = receiver.spans, receiver.seen
    assert seen["x-key"] == "Basic YQ==" and (protocol == "grpc" or seen["content-encoding"] == "gzip")
    assert len(received) == 905 and not (tmp_path / ".traces").exists()
    assert (seen["x-team"], seen["region"], seen["service.name"]) == ("light blue", "eu", "shop")
    (file,) = [span for span in received if span.name == "message input_file"]
    content = next(entry.value.string_value for entry in file.attributes if entry.key == "spanwise.message.content")
    assert json.loads(content)["parts"][0]["size"] == 10_000_000 and len(content) < 300


@pytest.mark.parametrize("destination", ["http", "grpc", "full disk"])
def test_a_dead_destination_is_reported_once_with_its_count(destination, tmp_path):
    code = f"""
        import resource
        if "{destination}" == "full disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))
            configure_tracing()
        else:
            configure_tracing(otlp_endpoint="http://127.0.0.1:{free_port()}")
        for _ in range(3):
            assert agent.run_sync("Hi").output == "Hello."
            time.sleep(0.25)
    """
    # Far past the test's own limit, so exit must not wait for the exporter to give up.
    variables = {"OTEL_EXPORTER_OTLP_TIMEOUT": "3600", "PYTHONDONTWRITEBYTECODE": "1"}
    variables["OTEL_EXPORTER_OTLP_PROTOCOL"] = "grpc" if destination == "grpc" else "http/protobuf"
    (line,) = run_python(script(code), tmp_path, **variables).stderr.splitlines()
    assert "dropped 12 spans" in line


def test_the_sdk_can_be_disabled(tmp_path):
    code = "configure_tracing(); assert agent.run_sync('Hi').trace_id is None"
    run_python(script(code), tmp_path, OTEL_SDK_DISABLED="TRUE")
    assert not list(tmp_path.iterdir())


def test_at_home_in_an_instrumented_service(tmp_path):
    code = """
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, sampling
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

        register_global_tracer(registered := InMemorySpanExporter())
        agent.run_sync("Before the application has a provider.")
        provider = TracerProvider(sampling.ParentBased(sampling.ALWAYS_ON))
        provider.add_span_processor(SimpleSpanProcessor(own := InMemorySpanExporter()))
        trace.set_tracer_provider(provider)
        redacted = []
        configure_tracing(capture_content=True, redact=lambda text: redacted.append(text) or text)
        assert trace.get_tracer_provider() is provider
        tracer = trace.get_tracer("app")

        unsampled = trace.NonRecordingSpan(trace.SpanContext(1, 1, is_remote=True))
        with trace.use_span(unsampled):
            assert agent.run_sync("Hi").output == "Hello."
        assert not redacted and not own.get_finished_spans()

        def query():
            tracer.start_span("SELECT").end()
        with tracer.start_as_current_span("GET /"):
            Agent(ScriptedModel([call("query"), "Done."]), tools=[query]).run_sync("Go.")
        spans = {span.context.span_id: span for span in own.get_finished_spans()}
        parents = {span.name: spans[span.parent.span_id].name for span in spans.values() if span.parent}
        assert parents["invoke_agent agent"] == "GET /" and parents["SELECT"] == "execute_tool query"
        assert "Done." in redacted and len(registered.get_finished_spans()) == len(spans) + 4
    """
    assert run_python(script(code), tmp_path).stderr == ""
    assert not list(tmp_path.iterdir())


def test_metrics_have_the_conventional_names_and_few_attributes(tmp_path):
    code = """
        configure_tracing(otlp_endpoint=os.environ["URL"])
        model = ScriptedModel([ModelFailure("server"), call("invented"), Reply("Done.", usage=Usage(30, 5))])
        agent = Agent(model, retry_strategy=RetryStrategy(backoff=0))
        agent.run_sync("Go.", conversation_id="c", attributes={"user": 1})
    """
    with receiving() as receiver:
        run_python(script(code), tmp_path, URL=receiver.url, OTEL_METRICS_EXPORTER="otlp")
    metrics = {
        metric.name: metric.histogram.data_points
        for metric in receiver.seen["metrics"].resource_metrics[0].scope_metrics[0].metrics
    }
    assert {name: sum(point.count for point in points) for name, points in metrics.items()} == {
        "gen_ai.client.operation.duration": 3,
        "gen_ai.client.operation.time_to_first_chunk": 2,
        "gen_ai.client.token.usage": 2,
        "gen_ai.execute_tool.duration": 1,
        "gen_ai.invoke_agent.duration": 1,
    }
    assert sorted(point.sum for point in metrics["gen_ai.client.token.usage"]) == [5, 30]
    assert not any(word in str(metrics) for word in ("invented", "conversation", '"user"'))


def test_trace_size_grows_linearly_with_turns(tmp_path):
    code = """
        turns = int(os.environ["TURNS"])
        configure_tracing(directory=str(turns), capture_content=True)
        async def fetch(page: int):
            return f"page {page} " * 100
        model = ScriptedModel([*(call("fetch", page=page) for page in range(turns - 1)), "Done."])
        Agent(model, tools=[fetch]).run_sync("Go.", max_turns=turns)
    """
    per_turn = {}
    for turns in (50, 500):
        run_python(script(code), tmp_path, TURNS=str(turns))
        per_turn[turns] = sum(path.stat().st_size for path in (tmp_path / str(turns)).glob("*.jsonl")) / turns
    print(per_turn)
    assert per_turn[500] < 1.1 * per_turn[50]


def test_the_directory_is_capped_and_only_our_files_are_deleted(tmp_path):
    (tmp_path / "mine.jsonl").write_text("x" * 100_000)
    code = """
        from spanwise.tracing import directory
        directory.MAX_FILE_BYTES, directory.MAX_DIRECTORY_BYTES = 5_000, 30_000
        configure_tracing(directory=".")
        for _ in range(40):
            trace_id = agent.run_sync("Hi").trace_id
            flush_tracing()
        print(trace_id)
    """
    last_trace = run_python(script(code), tmp_path).stdout.strip()
    assert sum(path.stat().st_size for path in tmp_path.glob("*.otlp.jsonl")) < 35_000
    assert Counter(span["traceId"] for span in read_spans(tmp_path))[last_trace] == 4
    assert (tmp_path / "mine.jsonl").exists() and not (tmp_path / ".gitignore").exists()


def test_the_collector_configuration_uses_only_components_that_it_defines():
    configuration = yaml.safe_load((ROOT / "otel-collector.yaml").read_text())
    pipelines = configuration["service"]["pipelines"]
    assert pipelines.keys() == {"traces", "metrics"}
    for role in ("receivers", "processors", "exporters"):
        assert {name for pipeline in pipelines.values() for name in pipeline[role]} == configuration[role].keys()


def test_workers_that_fork_under_an_open_span_keep_their_own_spans(tmp_path):
    code = """
        import multiprocessing
        configure_tracing()
        def job(number=0):
            with with_trace("job"):
                if number:
                    agent.run_sync("Hi")
        context = multiprocessing.get_context("fork")
        with with_trace("batch"):
            (process := context.Process(target=job)).start()
            process.join()
            with context.Pool(2) as pool:
                pool.map(job, range(3))
    """
    run_python(script(code), tmp_path)
    assert_each_once(read_spans(tmp_path / ".traces"), 13)


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_worker_keeps_the_applications_own_spans_and_its_threads_runs(method, tmp_path):
    code = f"""
        import multiprocessing
        from opentelemetry import trace
        configure_tracing()
        def query():
            trace.get_tracer("app").start_span("SELECT").end()
        def run_in_a_thread():
            slow = Agent(ScriptedModel([Reply("One two three.", pace=0.1)]))
            threading.Thread(target=slow.run_sync, args=["Hi"]).start()
            time.sleep(0.1)
        if __name__ == "__main__":
            for job in (query, run_in_a_thread):
                (process := multiprocessing.get_context("{method}").Process(target=job)).start()
                process.join()
    """
    (tmp_path / "main.py").write_text(script(code))
    subprocess.run([sys.executable, "main.py"], cwd=tmp_path, check=True)
    assert_each_once(spans := read_spans(tmp_path / ".traces"), 5)
    assert "spanwise.cancelled" not in str(spans)


def test_exit_ends_open_spans_and_a_later_exit_handler_still_gets_its_run_out(tmp_path):
    code = """
        configure_tracing()
        job = new_trace("job")
        threading.Thread(target=hanging.run_sync, args=["Go."], daemon=True).start()
        sys.stdin.readline()
    """
    with receiving() as receiver:
        first = "import atexit; atexit.register(lambda: agent.run_sync('Hi'))"
        with running(code, tmp_path, first=first, **receiver.variables) as process:
            process.stdout.readline()
            assert process.communicate("\n")[1] == ""
    assert cancelled(receiver.spans) == ["execute_tool hang", "invoke_agent agent", "job"]
    assert_each_once(receiver.spans, 10)


@pytest.mark.parametrize(
    "host", ["AWS_LAMBDA_FUNCTION_NAME", "K_SERVICE", "FUNCTION_TARGET", "FUNCTIONS_WORKER_RUNTIME", "VERCEL"]
)
def test_a_serverless_handler_has_sent_its_trace_when_it_returns(host, tmp_path):
    code = """
        from opentelemetry import trace
        configure_tracing()
        for _ in range(4):
            agent.run_sync("Hi")
        with trace.get_tracer("app").start_as_current_span("request"), with_trace("step"):
            agent.run_sync("Hi")
        os.kill(os.getpid(), signal.SIGKILL)
    """
    with receiving() as receiver:
        run_python(script(code), tmp_path, check=False, **receiver.variables, **{host: "1"})
    assert_each_once(receiver.spans, 22)


def test_a_serverless_run_that_ends_during_anothers_flush_is_sent_too(tmp_path):
    code = """
        configure_tracing()
        threading.Thread(target=agent.run_sync, args=["Hi"]).start()
        sys.stdin.readline()
        agent.run_sync("Hi")
        os.kill(os.getpid(), signal.SIGKILL)
    """
    with (
        receiving(answers=deque([Answer(delay=0.5)])) as receiver,
        running(code, tmp_path, **receiver.variables, K_SERVICE="shop") as process,
    ):
        asyncio.run(eventually(lambda: receiver.spans))
        process.communicate("\n")
    assert_each_once(receiver.spans, 8)


def test_a_serverless_host_flushes_the_applications_own_provider(tmp_path):
    code = """
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        trace.set_tracer_provider(provider := TracerProvider())
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        agent.run_sync("Hi")
        os.kill(os.getpid(), signal.SIGKILL)
    """
    with receiving() as receiver:
        run_python(script(code), tmp_path, check=False, **receiver.variables, K_SERVICE="shop")
    assert_each_once(receiver.spans, 4)


def test_a_serverless_host_waits_only_once_for_a_silent_collector_and_says_so(tmp_path):
    # Waiting after each run would take longer than the test may.
    code = """
        configure_tracing()
        for _ in range(100):
            agent.run_sync("Hi")
        os.kill(os.getpid(), signal.SIGKILL)
    """
    with receiving(default=Answer(delay=600)) as receiver:
        (line,) = run_python(script(code), tmp_path, check=False, **receiver.variables, VERCEL="1").stderr.splitlines()
    assert "holding 4 spans" in line


@pytest.mark.parametrize("given", ["BatchSpanProcessor(Exporter())", "Exporter()"])
def test_a_registered_tracer_is_flushed_and_shut_down_at_exit(given, tmp_path):
    code = f"""
        from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
        class Exporter(SpanExporter):
            def export(self, spans):
                print("span " * len(spans))
                return SpanExportResult.SUCCESS
            def shutdown(self):
                print("shutdown")
        unregister = register_global_tracer({given})
        agent.run_sync("Hi")
        unregister()
        print("unregistered")
        register_global_tracer({given})
        agent.run_sync("Hi")
    """
    printed = run_python(script(code), tmp_path).stdout.split()
    assert printed == [*["span"] * 4, "unregistered", *["span"] * 4, "shutdown"]


def test_a_registered_processor_that_hangs_does_not_hold_up_exit(tmp_path):
    code = """
        from opentelemetry.sdk.trace import SpanProcessor
        class Stuck(SpanProcessor):
            def shutdown(self):
                time.sleep(600)
        register_global_tracer(Stuck())
        configure_tracing()
        agent.run_sync("Hi")
    """
    assert "Stuck did not finish" in run_python(script(code), tmp_path).stderr
    assert_each_once(read_spans(tmp_path / ".traces"), 4)


def test_no_private_name_of_otels_is_needed(tmp_path):
    code = """
        import requests
        from opentelemetry import context, trace
        from opentelemetry.sdk import trace as sdk
        import opentelemetry.sdk.trace.export
        del context._SUPPRESS_INSTRUMENTATION_KEY

        # A later OTel, with one more hook.
        sdk.SpanProcessor._on_sampled = lambda self, span: None
        on_start = sdk.SynchronousMultiSpanProcessor.on_start
        def with_new_hook(self, span, parent_context=None):
            for processor in self._span_processors:
                processor._on_sampled(span)
            on_start(self, span, parent_context)
        sdk.SynchronousMultiSpanProcessor.on_start = with_new_hook

        # An instrumented HTTP client, whose spans of our own requests must not be sent in their turn.
        send = requests.Session.send
        def traced_send(*arguments, **keywords):
            with trace.get_tracer("requests").start_as_current_span("POST"):
                return send(*arguments, **keywords)
        requests.Session.send = traced_send

        configure_tracing()
        agent.run_sync("Hi")
        assert flush_tracing() and flush_tracing()
    """
    with receiving() as receiver:
        assert run_python(script(code), tmp_path, **receiver.variables, OTEL_TRACES_SAMPLER="always_on").stderr == ""
    assert_each_once(receiver.spans, 4)


def test_importing_spanwise_loads_no_exporter_and_takes_no_signal(tmp_path):
    code = """
        agent.run_sync("Hi")
        assert not {"opentelemetry.sdk.trace", "grpc", "requests", "google.protobuf"} & sys.modules.keys()
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    """
    run_python(script(code), tmp_path)
