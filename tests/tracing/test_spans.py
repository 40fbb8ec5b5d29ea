import asyncio
import json
import random
import re
import threading

import jsonschema
import pytest
from opentelemetry.sdk.trace import SpanProcessor
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.trace import SpanKind
from pydantic import BaseModel

from spanwise import (
    Agent,
    AgentConfig,
    AgentError,
    Compactor,
    File,
    InputFile,
    InputText,
    ModelFailure,
    OutputText,
    ToolError,
    ToolUse,
    new_trace,
    register_global_tracer,
    tool,
    with_trace,
)
from spanwise.testing import Reply, ScriptedModel, call
from tests.models.routes import make_model
from tests.support.server import Status
from tests.support.wire import Answer

SECRET = "s3cr3t-4111"


async def echo(text: str):
    """Say it back."""
    return text


async def test_a_run_is_a_tree_of_conventional_spans(server, backup, spans):
    server.default = Status(429)
    backup.script(Answer(reasoning="Let me see.", calls=[("call_a1", "echo", '{"text": "hi"}')]), "It said hi.")
    models = [make_model("openai", server), make_model("anthropic", backup)]
    agent = Agent(models, name="planner", tools=[echo], config=AgentConfig(temperature=0.5))
    result = await agent.run("Go.", conversation_id="c1", attributes={"user.id": 7})

    tree = [(span.name, spans.parent(span).name if span.parent else None) for span in spans.all()]
    root, claude = "invoke_agent planner", "chat claude-haiku-4-5"
    assert tree == [
        (root, None),
        ("message input_text", root),
        ("chat gpt-4.1-mini", root),
        (claude, root),
        ("message output_reasoning", claude),
        ("message tool_use", claude),
        ("execute_tool echo", root),
        ("message tool_result_text", "execute_tool echo"),
        ("chat gpt-4.1-mini", root),
        (claude, root),
        ("message output_text", claude),
    ]
    attempts = spans.named("chat")
    reasons = [span.attributes["spanwise.attempt.reason"] for span in attempts]
    assert reasons == ["first_try", "fallback", "after_tools", "fallback"]
    failed, answered = attempts[:2]
    assert not failed.status.is_ok and failed.attributes["http.response.status_code"] == 429
    assert answered.kind is SpanKind.CLIENT and answered.attributes["gen_ai.response.time_to_first_chunk"] > 0
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "anthropic",
        "gen_ai.conversation.id": "c1",
        "gen_ai.request.temperature": 0.5,
        "gen_ai.response.finish_reasons": ("tool_call",),
        "gen_ai.usage.input_tokens": 100,
        "gen_ai.usage.cache_read.input_tokens": 80,
        "spanwise.cost": pytest.approx(278e-6),
        "server.address": "127.0.0.1",
        "user.id": 7,
    }
    assert {key: answered.attributes[key] for key in expected} == expected
    assert spans.all()[0].status.is_ok and f"{spans.all()[0].context.trace_id:032x}" == result.trace_id
    assert [item.span_id for item in result.history] == [
        f"{span.context.span_id:016x}" for span in spans.named("message")
    ]


async def leaky_run():
    """Puts the secret everywhere that content can be, and in every kind of error."""

    class Report(BaseModel):
        count: int

    @tool(retries=1, description=f"Uses {SECRET}.")
    async def crash(text: str):
        try:
            raise KeyError(text)
        except KeyError as error:
            raise ValueError("s3cr3t-4111") from error

    async def refuse(text: str):
        raise ToolError(text)

    async def number(value: int):
        return {"line": f"x\n{SECRET}"}

    class Broken:
        def before_model(self, ctx, messages, tools):
            raise RuntimeError(messages[0].content)

    calls = [call(name, text=SECRET) for name in ("echo", "crash", "refuse")]
    calls += [call("number", value=SECRET), call("number", value=1, **{SECRET: 1}), call("number", value=1)]
    steps = [Reply(SECRET, error=ModelFailure("unknown", f"Bad prompt: {SECRET}")), *[SECRET] * 3]
    models = [ScriptedModel([Reply(SECRET, calls, SECRET), *steps]), ScriptedModel([ValueError(SECRET)])]
    agent = Agent(
        models, instructions=SECRET, tools=[echo, crash, refuse, number], output=Report, middleware=[Broken()]
    )
    for _ in range(2):
        with pytest.raises(AgentError), with_trace("request"):
            await agent.run([InputText(SECRET), InputFile("image/png", f"https://example.com/{SECRET}")])


def without_descriptions(spans):
    return spans.text().replace(f'"gen_ai.tool.description": "Uses {SECRET}."', "")


async def test_without_capture_no_content_reaches_any_span(spans):
    await leaky_run()
    assert SECRET not in without_descriptions(spans)
    (crashed,) = spans.named("execute_tool crash")
    stack = crashed.events[-1].attributes["exception.stacktrace"]
    assert crashed.attributes["error.type"] == "ValueError" and "in crash" in stack and "KeyError" in stack


async def test_redact_sees_all_content_first(spans, capture):
    capture(lambda text: re.sub(rf"\b{SECRET}", "[redacted]", text))
    await leaky_run()
    assert SECRET not in without_descriptions(spans)
    assert spans.named("execute_tool refuse")[0].status.description == "[redacted]"


async def test_content_is_dropped_if_redact_raises(spans, capture):
    capture(lambda text: 1 / 0)
    await leaky_run()
    assert SECRET not in without_descriptions(spans) and len(spans.named("execute_tool")) == 6


@pytest.mark.parametrize(("value", "captured"), [("span_and_event", True), ("EVENT_ONLY", False), ("true", False)])
async def test_the_standard_variable_switches_capture(value, captured, spans, monkeypatch):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", value)
    await Agent(ScriptedModel([SECRET])).run("Go.")
    assert (SECRET in spans.text()) == captured


async def test_captured_content_fits_the_schemas_part_by_part(spans, capture, shared_data):
    async def scan(text: str):
        return ["é" * 2_000_000, File.from_bytes(b"pdf", "application/pdf")]

    model = ScriptedModel([Reply("Looking.", [call("scan", text='"\n' * 9000)], "Hm."), "Done."])
    await Agent(model, instructions="Be brief.", tools=[scan]).run(
        [InputFile.from_bytes(b"png", "image/png"), InputText("Go.")]
    )

    def schema(name):
        return json.loads((shared_data / "genai-schemas" / f"gen-ai-{name}.json").read_text())

    def check(value, definition, name="input-messages"):
        jsonschema.validate(value, {"$ref": f"#/$defs/{definition}", "$defs": schema(name)["$defs"]})

    parts = {
        "text": "Text",
        "reasoning": "Reasoning",
        "tool_call": "ToolCallRequest",
        "tool_call_response": "ToolCallResponse",
        "file": "File",
    }
    seen = set()
    for span in spans.all():
        content = {key: json.loads(text) for key, text in span.attributes.items() if str(text).startswith(("[", "{"))}
        for key in ("gen_ai.input.messages", "gen_ai.output.messages", "gen_ai.system_instructions"):
            if key in content:
                jsonschema.validate(content[key], schema(key[7:].replace(".", "-").replace("_", "-")))
        for definition in content.get("gen_ai.tool.definitions", ()):
            check(definition, "FunctionToolDefinition", "tool-definitions")
        messages = content.get("gen_ai.input.messages", []) + content.get("gen_ai.output.messages", [])
        for message in filter(None, [*messages, content.get("spanwise.message.content")]):
            for part in message["parts"]:
                check(part, f"{parts[part['type']]}Part")
                seen.add(part["type"])
    assert seen == parts.keys()
    (large,) = spans.named("message tool_result_text")
    assert 900_000 < len(large.attributes["spanwise.message.content"].encode()) <= 1_000_000
    assert large.attributes["spanwise.truncated"] == ("spanwise.message.content",)


@pytest.mark.parametrize("seed", range(5))
async def test_any_arguments_are_cut_to_valid_json_within_the_cap(seed, spans, capture):
    chance = random.Random(seed)

    def value(depth):
        size = chance.choice([1, 5, 60])
        if depth == 0:
            return chance.choice([1, None, chance.choice('aé😀"\x01') * chance.choice([1, 300])])
        return chance.choice(
            [[value(depth - 1) for _ in range(size)], {f"k{n}": value(depth - 1) for n in range(size)}]
        )

    await Agent(ScriptedModel([[call("any", data=value(2)) for _ in range(5)], "Done."])).run("Go.")
    for span in spans.named("execute_tool"):
        preview = span.attributes["gen_ai.tool.call.arguments"]
        assert len(preview.encode()) <= 4000 and "data" in json.loads(preview)


async def test_every_request_can_be_rebuilt_from_message_spans(spans, capture):
    class Reminder:
        def before_model(self, ctx, messages, tools):
            messages.append(InputText("Remember the rules."))

    model = ScriptedModel([*(call("echo", text=f"{turn} " * 400) for turn in range(8)), "Done."])
    compactor = Compactor(
        threshold_tokens=1500, keep_recent=2, model=ScriptedModel(lambda request: "So far.", name="small")
    )
    history = [InputText("Earlier."), OutputText("Yes."), InputText("Go.")]
    await Agent(model, instructions="rule " * 2000, tools=[echo], middleware=[compactor, Reminder()]).run(history)

    parts = {
        span.attributes["spanwise.message.index"]: json.loads(span.attributes["spanwise.message.content"])["parts"][0]
        for span in spans.named("message")
    }
    attempts = spans.named("chat scripted")
    for span, request in zip(attempts, model.requests, strict=True):
        bounds = [list(map(int, piece.split("-"))) for piece in span.attributes["spanwise.request.messages"].split(",")]
        sent = [parts[index] for pair in bounds for index in range(pair[0], pair[-1] + 1)]
        texts = [
            part.get("content") or part.get("response") or json.dumps(part["arguments"], separators=",:")
            for part in sent
        ]
        assert texts == [item.content for item in request.messages]
        shown = len(json.loads(span.attributes["gen_ai.input.messages"]))
        assert shown + span.attributes["spanwise.request.omitted_messages"] == len(sent)
    assert (
        spans.named("chat small") and sum(part.get("content") == "Remember the rules." for part in parts.values()) == 1
    )
    assert ["gen_ai.system_instructions" in span.attributes for span in attempts] == [True] + [False] * 8


async def test_custom_spans(spans):
    @with_trace("sync step", size=1)
    def sync_step():
        raise KeyError

    @with_trace("async step")
    async def async_step():
        with pytest.raises(KeyError):
            sync_step()

    async with with_trace("outer", tenant="acme") as outer:
        await asyncio.gather(async_step(), async_step())
        outer.set(rows=2**70)
        outer.log("halfway", done=1)
        job = new_trace("job")
    job.end()
    assert [spans.parent(span).name for span in spans.named("sync step")] == ["async step"] * 2
    assert spans.parent(spans.named("halfway")[0]).attributes["rows"] == str(2**70)
    (job_span,) = spans.named("job")
    assert job.trace_id != outer.trace_id and job_span.parent is None
    assert job_span.links[0].context.span_id == spans.named("outer")[0].context.span_id


async def test_every_kind_of_tracer_gets_the_spans_and_a_broken_one_harms_nothing(caplog):
    started, ended, exported = [], [], []

    class Plain:
        start, event = started.append, ended.append

    class Exporter(SpanExporter):
        def export(self, spans):
            exported.extend(spans)
            return SpanExportResult.SUCCESS

    class Broken(SpanProcessor):
        def on_start(self, span, parent_context=None):
            raise RuntimeError

        on_end = on_start

    removers = [register_global_tracer(tracer) for tracer in (Broken(), Plain(), Exporter())]
    result = await Agent(ScriptedModel([call("missing"), "Done."])).run("Go.")
    for unregister in removers * 2:
        unregister()
    await Agent(ScriptedModel(["Unseen."])).run("Go.")
    assert len(started) == len(ended) == len(exported) == 8 and len(caplog.records) == 1
    root, failed = ended[-1], next(event for event in ended if event.error)
    assert (root.type, root.parent, root.trace_id, started[0].end) == ("agent", None, result.trace_id, None)
    assert (failed.type, failed.error, failed.parent) == ("tool", "unknown_tool", root.id)


async def test_tracers_come_and_go_while_runs_are_in_flight(spans, caplog):
    stop = threading.Event()

    def churn():
        while not stop.wait(0.0005):
            register_global_tracer(SpanProcessor())()

    (thread := threading.Thread(target=churn)).start()
    agent = Agent(ScriptedModel(lambda request: Reply("A few words.", pace=0.001)))
    await asyncio.gather(*(agent.run("Go.") for _ in range(200)))
    stop.set()
    thread.join()
    assert len(spans.all()) == 800 and not caplog.records


async def test_what_cannot_be_recorded_does_not_fail_the_run(spans, capture):
    class Unprintable:
        def __str__(self):
            raise RuntimeError

    nested = '{"a":' * 900 + "1" + "}" * 900
    model = ScriptedModel([[call("echo", text=nested), ToolUse("c", "echo", nested)], "Done."])
    assert (await Agent(model, tools=[echo]).run("Go.", attributes={"user": Unprintable()})).output == "Done."
    assert {span.attributes["user"] for span in spans.all()} == {"<Unprintable>"}
