"""Attributes as other programs read them: backends' names, and providers' limits."""

import json
import re

import pytest

from spanwise import Agent
from spanwise.testing import ScriptedModel, call
from tests.support.checks import read_spans, run_python, stats
from tests.tracing.support import receiving, script


def test_usage_has_the_names_that_phoenix_and_langfuse_read_and_counts_once(tmp_path):
    code = """
        from spanwise import Agent, Usage, configure_tracing
        from spanwise.testing import Reply, ScriptedModel
        configure_tracing()
        usage = Usage(100, 20, cache_read_tokens=50, cache_write_tokens=30, reasoning_tokens=5, cost=0.25)
        Agent(ScriptedModel([Reply("Hello.", usage=usage)])).run_sync("Hi")
    """
    run_python(code, tmp_path)
    usage = [
        (key.removeprefix("gen_ai.usage."), float(value))
        for span in read_spans(tmp_path / ".traces")
        for key, value in span["attributes"].items()
        if key.startswith("gen_ai.usage.")
    ]
    # Langfuse adds any other name under this prefix to its total.
    assert sorted(usage) == [
        ("cache_creation.input_tokens", 30),
        ("cache_read.input_tokens", 50),
        ("cost", 0.25),
        ("input_tokens", 100),
        ("output_tokens", 20),
        ("reasoning.output_tokens", 5),
    ]
    totals = stats(tmp_path / ".traces")
    assert (totals["input_tokens"], totals["cache_write_tokens"], totals["cost"]) == (100, 30, 0.25)


@pytest.mark.parametrize(
    ("where", "limit"),
    [("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", 4095), ("OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT", 255), ("CODE", 64)],
)
def test_content_stays_valid_and_is_marked_under_a_length_limit(where, limit, tmp_path):
    code = """
        import os
        from opentelemetry import trace
        from opentelemetry.sdk.trace import SpanLimits, TracerProvider
        from spanwise import Agent, configure_tracing
        from spanwise.testing import ScriptedModel, call
        if "CODE" in os.environ:
            trace.set_tracer_provider(TracerProvider(span_limits=SpanLimits(max_attribute_length=64)))
        configure_tracing(directory="traces", capture_content=True)
        long = 'é"' * 5000
        def echo(text: str):
            return text
        Agent(ScriptedModel([call("echo", text=long), long]), tools=[echo], instructions=long).run_sync(long)
    """
    run_python(code, tmp_path, **{where: str(limit)})
    marked = set()
    for span in read_spans(tmp_path / "traces"):
        attributes = span["attributes"]
        cut = [entry["stringValue"] for entry in attributes.get("spanwise.truncated", {"values": []})["values"]]
        assert len(cut) == len(set(cut))
        assert ("spanwise.message.content" in cut) == span["name"].startswith("message")
        for key in cut:
            assert len(attributes[key]) <= limit
            json.loads(attributes[key])
        marked.update(cut)
    assert marked >= {"gen_ai.system_instructions", "gen_ai.output.messages", "gen_ai.tool.call.arguments"}


@pytest.mark.parametrize("mode", ["NO_CONTENT", "SPAN_ONLY"])
async def test_a_tools_stack_trace_starts_at_the_users_frame(mode, spans, monkeypatch):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", mode)

    def helper():
        raise KeyError

    def blocking():
        helper()

    async def awaited():
        helper()

    await Agent(ScriptedModel([[call("blocking"), call("awaited")], "Done."]), tools=[blocking, awaited]).run("Go.")
    for name in ("blocking", "awaited"):
        stack = spans.named(f"execute_tool {name}")[0].events[-1].attributes["exception.stacktrace"]
        assert re.findall(r", in (\w+)", stack) == [name, "helper"]


def test_an_applications_odd_values_cost_no_span(tmp_path):
    code = r"""
        import http
        from opentelemetry import trace
        from spanwise import configure_tracing
        class Score(float):
            pass
        configure_tracing(directory="traces")
        attributes = {"score": Score(0.5), "method": http.HTTPMethod.GET, "path": "a\udc80", "size": 2**70}
        trace.get_tracer("app").start_span("read \udc80", attributes=attributes).end()
    """
    with receiving() as receiver:
        run_python(code, tmp_path, **receiver.variables)
    (written,), (sent,) = read_spans(tmp_path / "traces"), receiver.spans
    assert written["attributes"] == {"score": 0.5, "method": "GET", "path": "a?", "size": str(2**70)}
    assert {entry.key: entry.value.ListFields()[0][1] for entry in sent.attributes} == written["attributes"]


@pytest.mark.parametrize("seed", range(2))
def test_otlp_gets_the_message_that_otels_own_exporter_sends(seed, tmp_path):
    code = """
        import random
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import SpanLimits, TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        chance = random.Random(os.environ["SEED"])
        def value(depth):
            simple = ["", "é", True, False, 0, -(2**63), 0.0, 1.5, b"", bytes([255]), None]
            nested = [list(attributes(depth - 1).values()), attributes(depth - 1)] if depth else []
            return chance.choice(simple + nested * 3)
        def attributes(depth=2):
            return {f"key{number}": value(depth) for number in range(chance.randrange(6))}
        def context(*state):
            is_remote = chance.random() < 0.5
            return trace.SpanContext(2**127 + 1, 2**63 + 1, is_remote, trace.TraceFlags(1), trace.TraceState(state))

        limits = SpanLimits(max_attributes=4, max_events=2, max_links=2)
        provider = TracerProvider(resource=Resource({"region": "eu"}, "r"), span_limits=limits)
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        trace.set_tracer_provider(provider)
        configure_tracing(otlp_endpoint=os.environ["URL"])
        tracers = [trace.get_tracer("plain"), trace.get_tracer("full", "1.0", schema_url="s", attributes={"a": 1})]
        for _ in range(100):
            parent = trace.set_span_in_context(trace.NonRecordingSpan(context(("a", "1"), ("b", "2"))))
            kind = chance.choice(list(trace.SpanKind))
            links = [trace.Link(context(), attributes()) for _ in range(chance.randrange(4))]
            span = chance.choice(tracers).start_span("step", chance.choice([None, parent]), kind, attributes(), links)
            for _ in range(chance.randrange(4)):
                span.add_event("event", attributes())
            span.set_status(chance.choice([*trace.StatusCode, trace.Status(trace.StatusCode.ERROR, "bad")]))
            span.end()
    """
    with receiving() as ours, receiving() as theirs:
        run_python(script(code), tmp_path, SEED=str(seed), URL=ours.url, **theirs.variables)
    assert len(ours.spans) == 100 and ours.sources == theirs.sources
    assert {span.span_id: span for span in ours.spans} == {span.span_id: span for span in theirs.spans}
