"""Attributes as other programs read them: backends' names, and providers' limits."""

import json
import re

import pytest

from spanwise import Agent
from spanwise.testing import ScriptedModel, call
from tests.support.checks import read_spans, run_python, stats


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


def test_the_directory_takes_an_applications_odd_values(tmp_path):
    code = r"""
        import http
        from opentelemetry import trace
        from spanwise import configure_tracing
        class Score(float):
            pass
        configure_tracing()
        attributes = {"score": Score(0.5), "method": http.HTTPMethod.GET, "path": "a\udc80"}
        trace.get_tracer("app").start_span("read", attributes=attributes).end()
    """
    run_python(code, tmp_path)
    (span,) = read_spans(tmp_path / ".traces")
    assert span["attributes"] == {"score": 0.5, "method": "GET", "path": "a?"}
