"""record_score: where scores go, what they may hold, and that they are delivered as spans are."""

import json
import signal

import pytest
from google.protobuf import json_format
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

import agent_trace
from spanwise import record_score
from tests.support.checks import run_python
from tests.tracing.support import PROTOCOLS, UNAVAILABLE, Answer, receiving, running, script, signal_when_blocked

TRACE = "0af7651916cd43dd8448eb211c80319c"
RECORD = f"record_score({TRACE!r}, 'helpful', False, 'Card 4111 was wrong.')"
SENT = {"OTEL_LOGS_EXPORTER": "otlp"}
every_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)


def written(folder):
    return [
        {entry["key"]: next(iter(entry["value"].values())) for entry in record["attributes"]}
        for path in folder.glob("*.scores.jsonl")
        for line in path.read_text().splitlines()
        for record in json.loads(line)["resourceLogs"][0]["scopeLogs"][0]["logRecords"]
    ]


def test_another_process_with_no_set_up_scores_a_run_and_changes_nothing_else(tmp_path):
    trace_id = run_python(script("configure_tracing(); print(agent.run_sync('Hi').trace_id)"), tmp_path).stdout.strip()
    (before,) = agent_trace.load(tmp_path / ".traces")
    code = f"""
        record_score({trace_id.upper()!r}, "helpful", True)
        record_score({trace_id!r}, "helpful", False)
        record_score({trace_id!r}, "stars", 4.5)
        assert agent.run_sync("Hi").trace_id is None
    """
    assert run_python(script(code), tmp_path).stderr == ""
    (after,) = agent_trace.load(tmp_path / ".traces")
    assert after.scores == {"helpful": 0, "stars": 4.5}
    assert (after.duration, after.status, after.findings) == (before.duration, before.status, before.findings)
    (path,) = (tmp_path / ".traces").glob("*.scores.jsonl")
    assert path.stat().st_mode & 0o777 == 0o600
    json_format.Parse(path.read_text().splitlines()[0], ExportLogsServiceRequest())


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ("", None),
        ("capture_content=True", "Card 4111 was wrong."),
        ("capture_content=True, redact=lambda text: text.replace('4111', '#')", "Card # was wrong."),
        ("capture_content=True, redact=lambda text: 1 / 0", None),
    ],
)
def test_an_explanation_is_content(options, kept, tmp_path):
    done = run_python(script(f"configure_tracing(directory='here', {options}); {RECORD}"), tmp_path)
    (score,) = written(tmp_path / "here")
    assert score.get("gen_ai.evaluation.explanation") == kept and score["gen_ai.evaluation.score.value"] == 0
    assert bool(done.stderr) == (kept is None) and not (tmp_path / ".traces").exists()


@every_protocol
def test_scores_wait_out_an_outage_and_arrive_once_as_log_records(protocol, tmp_path):
    with receiving(protocol) as receiver:
        receiver.answers += [UNAVAILABLE] * 2
        run_python(
            script(f"for number in range(300): record_score({TRACE!r}, 'n', number)"),
            tmp_path,
            **receiver.variables,
            **SENT,
        )
    assert sorted(record.attributes[1].value.double_value for record in receiver.logs) == list(range(300))
    record = receiver.logs[0]
    assert (record.event_name, record.trace_id.hex(), record.span_id) == ("gen_ai.evaluation.result", TRACE, b"")
    assert record.time_unix_nano and not receiver.spans and not (tmp_path / ".traces").exists()


@every_protocol
def test_a_score_that_is_rejected_is_reported(protocol, tmp_path):
    with receiving(protocol, default=Answer(rejected=1)) as receiver:
        done = run_python(script(RECORD), tmp_path, **receiver.variables, **SENT)
    assert "dropped 1 scores bound for OTLP" in done.stderr


def test_spans_and_scores_keep_to_their_own_routes(tmp_path):
    with receiving() as receiver:
        code = f"""
            class Tracer:
                def event(self, event):
                    assert "evaluation" not in event.name
            register_global_tracer(Tracer())
            configure_tracing(otlp_endpoint={receiver.url!r}, directory="here")
            {RECORD.replace(", 'Card 4111 was wrong.'", "")}
            agent.run_sync("Hi")
        """
        assert run_python(script(code), tmp_path, **SENT).stderr == ""
    assert (len(receiver.spans), len(receiver.logs), len(written(tmp_path / "here"))) == (4, 1, 1)


def test_a_trace_backend_is_sent_no_score_unasked_and_the_score_is_kept(tmp_path):
    with receiving() as receiver:
        done = run_python(script(f"configure_tracing(); {RECORD}"), tmp_path, **receiver.variables)
    assert not receiver.logs and len(written(tmp_path / ".traces")) == 1 and "OTEL_LOGS_EXPORTER=otlp" in done.stderr


ENDINGS = {
    "an exception": (f"{RECORD}; 1 / 0", {}),
    "a frozen function": (f"{RECORD}; os._exit(0)", {"AWS_LAMBDA_FUNCTION_NAME": "f"}),
    "a forked child": (f"if not os.fork(): {RECORD}; os._exit(0)\nos.wait()", {}),
    "a flush": (f"{RECORD}; assert flush_tracing(); os._exit(0)", {}),
    "a pool": (
        f"import multiprocessing as mp\ndef work(): {RECORD}\nwith mp.get_context('fork').Pool(1) as p: p.apply(work)",
        {},
    ),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_score_survives_the_end_of_its_process(ending, tmp_path):
    code, variables = ENDINGS[ending]
    run_python(script(code), tmp_path, check=False, **variables)
    assert len(written(tmp_path / ".traces")) == 1


def test_a_score_from_a_late_exit_handler_is_kept(tmp_path):
    run_python(f"import atexit; atexit.register(lambda: {RECORD})\n" + script(""), tmp_path)
    assert len(written(tmp_path / ".traces")) == 1


def test_sigterm_sends_the_scores_that_wait(tmp_path):
    code = f"""
        from spanwise.tracing import export_queue
        export_queue.INTERVAL = 600
        {RECORD}
        print("recorded", flush=True)
        time.sleep(600)
    """
    with running(code, tmp_path) as process:
        process.stdout.readline()
        signal_when_blocked(process.pid)
        assert process.wait(30) == -signal.SIGTERM
    assert len(written(tmp_path / ".traces")) == 1


def test_a_fork_does_not_send_its_parents_scores_again(tmp_path):
    run_python(script(f"{RECORD}\nif not os.fork(): {RECORD}; os._exit(0)\nos.wait()"), tmp_path)
    assert len(written(tmp_path / ".traces")) == 2


def test_settings(tmp_path):
    run_python(script(f"record_score(None, 'helpful', 1); {RECORD}"), tmp_path, OTEL_SDK_DISABLED="true")
    printed = run_python(script(RECORD), tmp_path, OTEL_LOGS_EXPORTER="console").stdout
    assert TRACE in printed and not list(tmp_path.iterdir())
    assert "'otpl'" in run_python(script(RECORD), tmp_path, check=False, OTEL_LOGS_EXPORTER="otpl").stderr
    assert "Did you mean" in run_python(script(RECORD), tmp_path, check=False, OTEL_LOG_EXPORTER="otlp").stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((TRACE[:12], "helpful", 1), "32 hex digits"),
        (("0" * 32, "helpful", 1), "32 hex digits"),
        ((TRACE, "two words", 1), "name"),
        ((TRACE, "helpful", "1"), "not str"),
        ((TRACE, "helpful", None), "not NoneType"),
        ((TRACE, "helpful", float("nan")), "finite"),
        ((TRACE, "helpful", 1, 5), "explanation"),
    ],
)
def test_a_mistake_is_an_error(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        record_score(*arguments)
