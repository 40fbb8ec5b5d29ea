"""Files as they are really saved, damaged files, and files past the limits."""

import gzip
import json
import random
import subprocess
import sys

import pytest
from google.protobuf.json_format import MessageToJson
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from agent_trace.formats import framing
from agent_trace.sources import files
from tests.viewer.driving import run, stats, tree
from tests.viewer.recording import greeting, request, set_attributes, trip


def pretty(recording, indent=2):
    return "\n".join(json.dumps(request([span]), indent=indent) for span in recording.spans)


SPELLINGS = {
    "crlf": lambda r: r.lines().replace("\n", "\r\n"),
    "bom": lambda r: "\ufeff" + r.lines(),
    "blank lines": lambda r: "\n\n" + r.lines().replace("\n", "\n \n"),
    "no last newline": lambda r: r.lines().rstrip(),
    "run together": lambda r: r.lines().replace("\n", ""),
    "pretty": pretty,
    "pretty with crlf": lambda r: pretty(r, "\t").replace("\n", "\r\n"),
    "pretty without indent": lambda r: pretty(r, 0),
    "array": lambda r: json.dumps([request([span]) for span in r.spans], indent=1),
    "one request": lambda r: json.dumps(request(r.spans)),
    "tempo": lambda r: json.dumps({"trace": request(r.spans), "metrics": {"inspectedBytes": "9"}}),
    "among metrics": lambda r: '{"resourceMetrics": [{"scopeMetrics": []}]}\n' + r.lines(),
    "sorted keys": lambda r: json.dumps(request(r.spans), sort_keys=True),
    "upper-case ids": lambda r: r.lines().replace(r.trace_id, r.trace_id.upper()),
    "gzip": lambda r: gzip.compress(r.lines().encode()),
    "gzip members": lambda r: b"".join(gzip.compress(line.encode()) for line in r.lines().splitlines(True)),
    "whole numbers with a point": lambda r: r.lines().replace('"code": 2', '"code": 2.0').replace('"100"', "100.0"),
    "a bare NaN": lambda r: r.lines().replace('"events": []', '"events": [], "score": NaN'),
    "twice": lambda r: r.lines() * 2,
    "reversed": lambda r: "".join(r.lines().splitlines(True)[::-1]),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(("chunk", "in_place"), [(2**20, False), (97, True)])
def test_every_spelling_reads_like_the_clean_file(spelling, chunk, in_place, save, monkeypatch):
    recording = trip()
    clean = run("export", save(recording), "--format", "markdown")
    monkeypatch.setattr(files, "CHUNK", chunk)
    monkeypatch.setattr(files, "_IN_PLACE_BYTES", 0 if in_place else 2**30)
    assert run("export", save(SPELLINGS[spelling](recording)), "--format", "markdown").output == clean.output


@pytest.fixture(scope="module")
def sdk_spans():
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracer = provider.get_tracer("tests")
    attributes = {"gen_ai.request.model": "mini", "gen_ai.usage.input_tokens": 7, "list": [1.5, 2.5], "flag": False}
    with (
        tracer.start_as_current_span("job"),
        pytest.raises(KeyError),
        tracer.start_as_current_span("ask", attributes=attributes),
    ):
        raise KeyError("é")
    return exporter.get_finished_spans()


def proto(spans):
    return encode_spans(spans).SerializeToString()


ENCODINGS = {
    "protobuf": proto,
    "protobuf, end to end": lambda spans: b"".join(proto([span]) for span in spans),
    "protobuf with lengths": lambda spans: b"".join(len(proto([s])).to_bytes(4) + proto([s]) for s in spans),
    "protobuf in gzip": lambda spans: gzip.compress(proto(spans)),
    "base64 ids": lambda spans: MessageToJson(encode_spans(spans)),
    "snake case": lambda spans: MessageToJson(encode_spans(spans), preserving_proto_field_name=True),
    "console": lambda spans: "\n".join(span.to_json() for span in spans),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_encodings_written_by_opentelemetry_itself(encoding, sdk_spans, save):
    path = save(ENCODINGS[encoding](sdk_spans))
    trace = tree(path)
    assert trace["trace_id"] == f"{sdk_spans[0].context.trace_id:032x}"
    assert [(s["label"], s["depth"], s["error"]) for s in trace["spans"]] == [
        ("job", 0, None),
        ("mini", 1, "KeyError: 'é'"),
    ]
    assert trace["input_tokens"] == 7
    exported = run("export", path, "--format", "otlp").stdout
    assert '{"key":"list","value":{"arrayValue":{"values":[{"doubleValue":1.5},{"doubleValue":2.5}]}}}' in exported
    assert '{"key":"flag","value":{"boolValue":false}}' in exported


def test_console_output_among_a_programs_own_lines(sdk_spans, save):
    found = stats(save("".join(f"[INFO] working {{\n{span.to_json()}\n" for span in sdk_spans)))
    assert (found["spans"], found["skipped_records"]) == (2, 2)


def test_a_cut_protobuf_tail_costs_only_its_record(sdk_spans, save):
    found = stats(save(ENCODINGS["protobuf, end to end"](sdk_spans)[:-5]))
    assert (found["spans"], found["skipped_records"]) == (1, 1)


@pytest.mark.parametrize("indent", [None, 2])
def test_a_record_cut_anywhere_costs_only_itself(indent, save):
    generator = random.Random(5)
    records = [json.dumps(request([span]), indent=indent) for span in greeting().spans]
    for _ in range(60):
        damaged, victim = list(records), generator.randrange(len(records))
        damaged[victim] = records[victim][: generator.randrange(1, len(records[victim]))]
        found = stats(save("\n".join(damaged) + generator.choice(["", "\n"])))
        assert (found["spans"], found["skipped_records"]) == (len(records) - 1, 1), damaged[victim]


@pytest.mark.parametrize("damage", [{"spanId": "xyz"}, {"traceId": ""}, {"startTimeUnixNano": "-1"}, {"attributes": 3}])
def test_a_bad_span_costs_only_itself_and_is_reported(damage, save):
    spans = greeting().spans
    spans[1] |= damage
    path = save(json.dumps(request(spans)))
    assert stats(path)["spans"] == 3
    result = run("tree", path)
    assert "Warning: skipped 1 record" in result.stderr
    assert "Hi." in result.stdout


def test_randomly_mistyped_fields_never_crash(save):
    generator = random.Random(7)
    junk = [None, 5, "x", [], {}, [1], {"a": []}, True, "[{", '[{"role": 1, "parts": [null, {"type": []}]}]']
    for _ in range(40):
        document = request(trip().spans)
        for _ in range(12):
            holder = generator.choice(document["resourceSpans"][0]["scopeSpans"][0]["spans"])
            while True:
                key = generator.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
                if not (holder[key] and isinstance(holder[key], dict | list) and generator.random() < 0.9):
                    break
                holder = holder[key]
            holder[key] = json.loads(json.dumps(generator.choice(junk)))
        path = save(json.dumps(document))
        assert stats(path)["spans"] > 5
        assert "trace " in run("tree", path).stdout
        assert "# Trace of" in run("export", path, "--format", "markdown").stdout
        exported = run("export", path, "--format", "otlp")
        lost = stats(path)["spans"] - stats(save(exported.stdout))["spans"]
        assert not lost or f"could not read the content of {lost} record" in exported.stderr


@pytest.mark.parametrize("depth", [101, *range(900, 1000, 11), 50_000])
def test_content_nested_past_the_limit_stays_text(depth, save):
    recording, nested = trip(), "[" * depth + "]" * depth
    set_attributes(recording.named("execute_tool search")[0], {"gen_ai.tool.call.arguments": nested})
    path = save(recording)
    assert "Same behaviour" in run("diff", path, path).stdout
    assert nested in run("diff", path, save(trip()), "--json", status=1).stdout


def test_half_an_emoji_does_not_lose_the_span(save):
    recording = greeting(name="cut \ud83d")
    assert tree(save(recording))["name"] == "cut \ufffd"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no traces in"),
        (b"hello\n", "not JSON"),
        (b'{"name": "package"}', "not OTLP, Jaeger or console"),
        (greeting().lines().encode("utf-16"), "UTF-8"),
        (b'{"resourceSpans":[],"x":' + b"[" * 2_000_000 + b"]" * 2_000_000 + b"}", "nested too deeply"),
        (b"\x1f\x8b" + b"junk" * 9, "decompressing"),
    ],
    ids=["empty", "text", "other json", "utf-16", "nesting", "bad gzip"],
)
def test_a_file_without_traces_says_why(content, cause, save):
    assert cause in run("stats", save(content), status=2).stderr


def test_a_cut_gzip_file_gives_what_it_has(save):
    found = stats(save(gzip.compress(greeting().lines().encode())[:-8]))
    assert (found["spans"], found["skipped_records"]) == (4, 1)


def test_a_gzip_bomb_is_refused(save):
    assert "expands more than 500 times" in run("stats", save(gzip.compress(bytes(2**23)) * 400), status=2).stderr


def test_an_oversized_record_is_refused(save, monkeypatch):
    monkeypatch.setattr(framing, "MAX_RECORD", 2**20)
    assert "larger than 1 MB" in run("stats", save('{"a": "' + "x" * 2**21), status=2).stderr


def test_nothing_to_read_says_how_to_produce_traces(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "configure_tracing()" in run("tree", status=2).stderr
    assert "nowhere: no such file" in run("nowhere", status=2).stderr


def test_a_directory_holds_rotated_and_compressed_files(tmp_path):
    for name in ("a.JSONL", "b.jsonl.1", "notes.txt", ".hidden.json"):
        greeting().write(tmp_path / name)
    (tmp_path / "c.jsonl.2.gz").write_bytes(gzip.compress(greeting().lines().encode()))
    assert stats(tmp_path)["traces"] == 3


def test_choosing_a_trace(tmp_path):
    first, last = greeting(name="first"), greeting(at=5, name="second")
    path = last.write(first.write(tmp_path / "both.jsonl"))
    assert tree(path, "--trace", first.trace_id[:8].upper())["name"] == "first"
    assert tree(path, "--trace", "last")["name"] == "second"
    assert last.trace_id in run("tree", path, "--trace", "ffffffffff", status=2).stderr


def test_standard_input_and_reports_load_no_user_interface():
    script = (
        "import sys\nfrom agent_trace.cli import main\nmain(['-'], standalone_mode=False)\nprint(sorted(sys.modules))"
    )
    data = gzip.compress(trip().lines().encode())
    output = subprocess.run([sys.executable, "-c", script], input=data, capture_output=True, check=True).stdout.decode()
    assert "agent planner" in output
    assert not [name for name in ("textual", "grpc", "httpx", "spanwise", "google.protobuf") if f"'{name}'" in output]


def test_a_broken_file_in_a_directory_costs_only_itself(tmp_path):
    greeting().write(tmp_path / "good.jsonl")
    (tmp_path / "bad.jsonl.gz").write_bytes(b"\x1f\x8b" + b"junk" * 9)
    result = run("stats", tmp_path)
    assert "4 spans" in result.stdout
    assert f"gave up on 1 file ({tmp_path / 'bad.jsonl.gz'}: " in result.stderr


def test_a_warning_gives_its_cause_before_a_path_that_may_not_fit(save):
    path = save("hello\n" + greeting().lines())
    assert run("stats", path).stderr == f"Warning: skipped 1 record (not JSON in UTF-8, in {path})\n"
