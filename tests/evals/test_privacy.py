"""An evaluation's content goes to its own folder, and nowhere else."""

import asyncio
import contextvars
from pathlib import Path

import pytest

import agent_trace
from spanwise import Agent, new_trace
from spanwise.evals import evaluate
from spanwise.testing import call
from tests.evals.shop import all_text, cases, echo, model_of, names_a_price
from tests.support.checks import run_python
from tests.tracing.support import receiving, script

# Two evaluations and an ordinary run, all in progress at once, with sub-agents, threads, errors and judges.
TOGETHER = """
from opentelemetry import trace
from spanwise.evals import evaluate, judge
{set_up}
together = threading.Barrier(3)
inner = Agent(ScriptedModel(lambda request: request.messages[0].content), name="inner")
def in_thread(text: str):
    together.wait(60)
    with with_trace("own"), trace.get_tracer("library").start_as_current_span("library"):
        result = inner.run_sync(text)
    if result.trace_id:
        record_score(result.trace_id, "inline", 1, text.replace("ORDINARY", "ordinary"))
    raise ToolError(text)
def respond(request):
    text = request.messages[0].content
    return text if len(request.messages) > 1 else [call("in_thread", text=text), call("inner", input=text)]
outer = Agent(ScriptedModel(respond), tools=[in_thread, inner.as_tool()])
good = judge("Good?", ScriptedModel(lambda request: '{{"reason": "SECRET-verdict", "passed": true}}'))
async def main():
    with new_trace("job"):
        work = [evaluate(outer, [{{"input": f"SECRET-{{name}}"}}], [good], name=name) for name in ("one", "two")]
        await asyncio.gather(*work, outer.run("ORDINARY"))
asyncio.run(main())
"""
EVERYWHERE = """
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter()))
class Tracer:
    def event(self, event):
        print(event)
register_global_tracer(Tracer())
configure_tracing(directory=".traces", otlp_endpoint=os.environ["URL"], capture_content={})
"""
SET_UPS = {
    "no tracing": ("", {}),
    "capture off": (EVERYWHERE.format(False), {}),
    "capture on": (EVERYWHERE.format(True), {}),
    "nothing sampled": (EVERYWHERE.format(True), {"OTEL_TRACES_SAMPLER": "always_off"}),
    "disabled": (EVERYWHERE.format(True), {"OTEL_SDK_DISABLED": "true"}),
}


@pytest.mark.parametrize("name", SET_UPS)
def test_content_goes_to_the_evaluations_folder_alone(name, tmp_path):
    set_up, variables = SET_UPS[name]
    with receiving() as receiver:
        code = script(TOGETHER.format(set_up=set_up))
        done = run_python(code, tmp_path, URL=receiver.url, OTEL_LOGS_EXPORTER="otlp", **variables)
    for elsewhere in (done.stdout + done.stderr, f"{receiver.spans}{receiver.logs}", all_text(".traces")):
        assert "SECRET" not in elsewhere and "spanwise.eval" not in elsewhere
        assert ("ORDINARY" in elsewhere) == (name == "capture on")
    names = [span.name for span in receiver.spans]
    assert names.count("library") == names.count("invoke_agent agent") == name.startswith("capture")
    for own, other in (("one", "two"), ("two", "one")):
        (run,) = agent_trace.load(f".evals/{own}")
        assert [each.result for each in run.tool_calls] == [f"SECRET-{own}"] * 2
        assert run.scores == {"inline": 1, "good": 1}
        text = all_text(f".evals/{own}")
        assert text.count('"invoke_agent inner"') == 2 and f"SECRET-{other}" not in text and "ORDINARY" not in text


def test_the_applications_metrics_do_not_count_it(tmp_path):
    code = """
        from spanwise.evals import evaluate
        configure_tracing()
        def one(run): return 1
        asyncio.run(evaluate(Agent(agent.models, name="evaluated"), [{"input": "a"}], [one], name="v"))
        Agent(agent.models, name="ordinary").run_sync("a")
    """
    printed = run_python(script(code), tmp_path, OTEL_METRICS_EXPORTER="console").stdout
    assert '"ordinary"' in printed and '"evaluated"' not in printed


async def test_a_run_that_is_worked_on_from_another_context_keeps_to_its_own_side(spans):
    job = new_trace("job")

    class Elsewhere:
        critical = True

        async def before_model(self, ctx, messages, tools):
            await asyncio.create_task(ctx.generate("SECRET-generated"), context=contextvars.Context())
            job.end(ValueError("SECRET-error"))

    await evaluate(echo(middleware=[Elsewhere()]), cases("a"), [names_a_price], name="v")
    assert [span.name for span in spans.all()] == ["job"] and "SECRET" not in spans.text()
    assert "SECRET-generated" in all_text(".evals/v")


async def test_what_a_tool_starts_is_no_case_and_does_not_reach_the_application(spans):
    over, left_behind = asyncio.Event(), []

    async def later():
        await over.wait()
        await echo().run("SECRET")

    async def start():
        with new_trace("side job"):
            await echo().run("aside")
        left_behind.append(asyncio.create_task(later()))
        return "$"

    agent = Agent(model_of(lambda text: text if text == "$" else call("start")), tools=[start])
    await evaluate(agent, cases("a"), [names_a_price], name="v")
    over.set()
    await asyncio.gather(*left_behind)
    assert [run.input for folder in ("v", "v/other") for run in agent_trace.load(f".evals/{folder}")] == ["a", "aside"]
    assert not spans.all()


async def test_redaction_applies_and_the_files_are_private(capture):
    def explained(run, case):
        raise ValueError(case["expected"])

    capture(lambda text: text.replace("4111", "#"))
    given = [{"input": "card 4111", "expected": "4111", "metadata": {"card": "4111"}}]
    await evaluate(echo(), given, [explained], name="v")
    (run,) = agent_trace.load(".evals/v")
    assert (run.output, run.case.expected, run.case.metadata) == ("card #", "#", {"card": "#"})
    assert run.evaluations[0].explanation == "ValueError: #"
    assert {path.stat().st_mode & 0o077 for path in (Path(".evals/v"), *Path(".evals/v").glob("*.jsonl"))} == {0}
    assert Path(".evals/.gitignore").read_text() == "*\n"
