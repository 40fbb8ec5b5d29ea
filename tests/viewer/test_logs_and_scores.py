"""Log records: content that is joined to its span, and scores."""

import io
import json
import warnings

import pytest
from opentelemetry.exporter.otlp.proto.common.log_encoder import encode_logs
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import ConsoleLogRecordExporter, InMemoryLogRecordExporter, SimpleLogRecordProcessor
from opentelemetry.trace import NonRecordingSpan, SpanContext, use_span

import agent_trace
from tests.viewer.driving import listed, run, shown, stats
from tests.viewer.recording import Recording, greeting, log_request, pairs, request

CALL = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "mini"}


def logged(answer="Hi."):
    recording = Recording()
    call = recording.span("chat", None, 0, 9, CALL)
    recording.log(call, 1, "gen_ai.system.message", {"content": "Be brief."})
    recording.log(call, 2, "gen_ai.user.message", {"content": "Hello?"})
    recording.log(call, 8, "gen_ai.choice", {"message": {"content": answer}})
    return recording


def older_name(record):
    return record | {"eventName": "", "attributes": pairs({"event.name": record["eventName"]})}


LAYOUTS = {
    "after the spans": lambda r: [r.lines()],
    "before the spans, and backwards": lambda r: ["".join(r.lines().splitlines(True)[::-1])],
    "in another file": lambda r: [json.dumps(log_request(r.logs), indent=2), json.dumps(request(r.spans))],
    "twice": lambda r: [r.lines(), json.dumps(log_request(r.logs))],
    "first in one document": lambda r: [json.dumps(log_request(r.logs) | request(r.spans))],
    "named by an attribute": lambda r: [json.dumps(request(r.spans) | log_request(list(map(older_name, r.logs))))],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_content_is_joined_wherever_it_lies(layout, save):
    found = shown(*map(save, LAYOUTS[layout](logged())))
    assert [each["content"] for each in found["messages"]] == ["Be brief.", "Hello?", "Hi."]


def test_a_message_that_was_really_sent_twice_stays_twice(save):
    recording = logged()
    path = save(json.dumps(request(recording.spans) | log_request(recording.logs + recording.logs[1:2])))
    assert [each["content"] for each in shown(path)["messages"]].count("Hello?") == 2


@pytest.mark.parametrize("encoding", ["protobuf", "console"])
def test_encodings_written_by_opentelemetry_itself(encoding, save):
    recording, memory, console, provider = Recording(), InMemoryLogRecordExporter(), io.StringIO(), LoggerProvider()
    span = recording.span("chat", None, 0, 9, CALL)
    for exporter in (memory, ConsoleLogRecordExporter(console)):
        provider.add_log_record_processor(SimpleLogRecordProcessor(exporter))
    with use_span(NonRecordingSpan(SpanContext(int(span["traceId"], 16), int(span["spanId"], 16), False))):
        provider.get_logger("tests").emit(event_name="gen_ai.user.message", body={"content": "Olá?"})
    logs = encode_logs(memory.get_finished_logs()).SerializeToString() if encoding == "protobuf" else console.getvalue()
    assert shown(save(recording), save(logs))["input"] == "Olá?"


def test_search_diff_and_the_detail_see_log_records(save):
    recording = logged()
    recording.log(recording.spans[0], 3, "", "cache was cold")
    path = save(recording)
    assert [len(listed(path, "--where", word)) for word in ("hello", "goodbye")] == [1, 0]
    assert "answer changed" in run("diff", path, save(logged("Go away.")), status=1).stdout
    assert "cache was cold" in run("show", path, "--span", recording.spans[0]["spanId"]).stdout


def test_log_records_that_cannot_be_joined_are_told_of(save):
    recording = logged()
    assert "only log records" in run("tree", save(json.dumps(log_request(recording.logs))), status=2).stderr
    del recording.logs[0]["traceId"]
    recording.logs[1]["spanId"] = "not an id"
    told = run("tree", save(recording)).stderr
    assert "left out 1 GenAI log record with no trace id" in told and "skipped 1 record" in told


def test_the_latest_score_of_a_name_counts_and_changes_nothing_else(save):
    recording = greeting().score("helpful", 0, at=9000, explanation="Changed my mind.").score("helpful", 1)
    recording.score("tone", label="curt").score("grounded", error="TimeoutError")
    path = save(recording)
    (found,) = agent_trace.load(path)
    assert found.scores == {"helpful": 0, "tone": "curt", "grounded": None}
    assert (len(found.evaluations), found.evaluations[-1].explanation) == (4, "Changed my mind.")
    assert (found.duration, found.status) == (0.1, "ok")
    assert "helpful=0 tone=curt grounded=not scored" in run("list", path).stdout
    assert "helpful=1  replaced by a later one" in run("show", path).stdout


def test_a_score_that_cannot_be_read_is_not_dropped_in_silence(save):
    path = save(greeting().score("helpful", 0.25).lines().replace("0.25", '"n/a"'))
    (found,) = agent_trace.load(path)
    with pytest.warns(UserWarning, match="a log record is damaged"):
        assert found.scores == {}
    assert "a log record is damaged" in run("list", path).stderr


@pytest.mark.parametrize("change", [{"spanId": "f" * 16}, {"spanId": ""}, {"traceId": "f" * 32}])
def test_a_genai_record_whose_span_never_arrives_is_told_of(change, save):
    recording = logged().score("helpful", 1)
    recording.log(recording.spans[0], 3, "", "cache was cold").update(change)
    assert run("show", save(recording)).stderr == ""
    recording.logs[1].update(change)
    path, warning = save(recording), "left out 1 GenAI log record whose span is missing"
    assert warning in run("show", path).stderr and warning in stats(path)["notes"]
    with pytest.warns(UserWarning, match=warning):
        agent_trace.load(path)


def test_a_score_whose_trace_is_missing_is_told_of_and_leaves_the_totals_complete(save):
    recording = greeting().score("helpful", 1).score("tone", 1)
    recording.logs[0]["spanId"] = "f" * 16
    recording.logs[1]["traceId"] = "f" * 32
    path = save(recording)
    assert run("list", path).stderr == "Warning: left out 1 score whose trace is missing\n"
    assert stats(path)["complete"]
    with warnings.catch_warnings(action="error"):
        agent_trace.load(path)
