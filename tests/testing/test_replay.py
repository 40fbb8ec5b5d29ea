import asyncio
import json
import random
import re
from pathlib import Path

import pytest
from pydantic import BaseModel

from spanwise import (
    Agent,
    AgentConfig,
    Approve,
    Citation,
    Compactor,
    Deny,
    File,
    InputFile,
    InputText,
    McpTools,
    Middleware,
    ModelFailure,
    ModelOutput,
    RetryStrategy,
    Supply,
    ToolDef,
    ToolError,
    external_tool,
    register_global_tracer,
    tool,
    web_search,
    with_trace,
)
from spanwise.testing import ScriptedModel, ScriptError, call, replay
from spanwise.tracing import content
from spanwise.tracing.directory import DirectoryProcessor
from tests.agent.test_features_together import SEARCH, SOURCE, Searcher, cited
from tests.models.routes import make_model
from tests.release.agents import add
from tests.release.test_stored_samples import SAMPLES
from tests.support.checks import agent_trace, read_spans, results, run_python
from tests.support.server import Status
from tests.tools.test_mcp import COMMAND


@pytest.fixture
def record(tmp_path, capture):
    """Awaits some work with tracing on, and exports its trace as a fixture."""

    async def run(work):
        unregister = register_global_tracer(DirectoryProcessor(tmp_path / "traces"))
        with with_trace("request") as handle:
            result = await work
        unregister()
        exported = agent_trace("export", tmp_path / "traces", "--trace", handle.trace_id, "--format", "replay")
        assert exported.returncode == 0, exported.stderr
        (path := tmp_path / f"{handle.trace_id}.json").write_text(exported.stdout)
        return result, path

    return run


def test_the_demo_replays_offline_and_diffs_as_equal(tmp_path):
    code = """
        import sys
        from spanwise import configure_tracing
        from spanwise.commands.demo import TASK, build_planner
        from spanwise.testing import replay
        configure_tracing(directory="{folder}", capture_content=True)
        {action}
    """
    first = run_python(code.format(folder="a", action="print(build_planner().run_sync(TASK).output)"), tmp_path)
    (tmp_path / "run.json").write_text(agent_trace("export", tmp_path / "a", "--format", "replay").stdout)
    action = 'with replay("run.json"): print(build_planner().run_sync(TASK).output)'
    assert run_python(code.format(folder="b", action=action), tmp_path).stdout == first.stdout
    assert agent_trace("diff", tmp_path / "a", tmp_path / "b").returncode == 0
    run_python(code.format(folder="c", action="build_planner().run_sync('Plan a week in Porto.')"), tmp_path)
    changed = agent_trace("diff", tmp_path / "a", tmp_path / "c")
    assert changed.returncode == 1 and "Porto" in changed.stdout


async def test_replay_needs_no_network_key_or_litellm_and_does_not_wait(record, server, tmp_path):
    server.script(Status(500), Status(401), "From the fallback.")
    models = [make_model("openai", server), make_model("anthropic", server)]
    _, path = await record(Agent(models, retry_strategy=RetryStrategy(backoff=0)).run("Hi"))
    code = f"""
        import sys
        from spanwise import *
        from spanwise.testing import replay
        sys.addaudithook(lambda event, details: event in ("socket.connect", "socket.getaddrinfo") and sys.exit(event))
        ended = []
        register_global_tracer(type("Tracer", (), {{"event": ended.append}})())
        agent = Agent(["openai:gpt-4.1-mini", "anthropic:claude-haiku-4-5"], middleware=[Compactor()])
        with replay({str(path)!r}):
            result = agent.run_sync("Hi", budget=Budget(cost=1))
        assert "litellm" not in sys.modules and not any(event.name == "backoff" for event in ended)
        print(result.output, result.input_tokens, [event.error for event in ended if event.type == "model"])
    """
    assert run_python(code, tmp_path).stdout == "From the fallback. 100 ['server', 'auth', None]\n"


def shop(model=None, *, sold=None, instructions="Sell.", price=5, description="Buy one."):
    @tool(description=description)
    async def buy(item: str):
        sold.append(item)
        return f"{item} costs {price}"

    clerk = Agent(model or ScriptedModel(), name="clerk", instructions=instructions, tools=[buy])
    return Agent(model or ScriptedModel(), name="shop", tools=[clerk.as_tool()])


@pytest.fixture
async def sale(record):
    model = ScriptedModel([call("clerk", input="Get tea."), call("buy", item="tea"), "Tea is 5.", "Sold for 5."])
    return (await record(shop(model, sold=[]).run("Tea, please.")))[1]


async def test_tools_answer_from_the_recording_unless_live(sale):
    sold = []
    with replay(sale):
        assert (await shop(sold=sold, price=6).run("Tea, please.")).output == "Sold for 5." and not sold
    with replay(sale, tools="live"):
        assert (await shop(sold=sold).run("Tea, please.")).output == "Sold for 5." and sold == ["tea"]


@pytest.mark.parametrize(
    ("change", "lenient", "expected"),
    [
        ({"price": 6}, True, r"clerk, turn 2: message 3 differs.*-tea costs 5\n\+tea costs 6"),
        ({"instructions": "Haggle."}, False, r"clerk, turn 1: the instructions differ.*-Sell\.\n\+Haggle\."),
        ({"description": "Buy two."}, False, r"clerk, turn 1: the definition of buy differs"),
    ],
)
async def test_the_first_divergence_fails_with_a_diff(sale, change, lenient, expected):
    with pytest.raises(ScriptError, match=re.compile(expected, re.DOTALL)), replay(sale, tools="live", lenient=lenient):
        await shop(sold=[], **change).run("Tea, please.")


async def test_lenient_tolerates_new_instructions_but_nothing_hides_a_mismatch(sale):
    with replay(sale, lenient=True):
        await shop(instructions="Haggle.").run("Tea, please.")
    with pytest.raises(ScriptError, match="shop made 0 of its 2"), replay(sale):
        pass
    with pytest.raises(ScriptError, match="Coffee"), replay(sale):
        await asyncio.gather(shop().run("Coffee, please."), return_exceptions=True)


async def test_parallel_runs_get_their_own_answers_whatever_the_scheduling(record):
    chance = random.Random(1)

    class Jitter:
        async def before_model(self, ctx, messages, tools):
            await asyncio.sleep(chance.random() / 100)

    async def work(child_answers, parent_answers):
        child = Agent(ScriptedModel(child_answers), name="child", middleware=[Jitter()])
        parent = Agent(ScriptedModel(parent_answers), tools=[child.as_tool()], middleware=[Jitter()])
        return [results(result.history) for result in await asyncio.gather(*map(parent.run, "abc"))]

    def delegate(request):
        return [call("child", input="Same.")] * 3 if len(request.messages) == 1 else "Done."

    recorded, path = await record(work([str(number) for number in range(9)], delegate))
    for _ in range(5):
        with replay(path):
            assert await work([], []) == recorded


async def test_files_redaction_structured_output_and_compaction_replay(record, capture):
    class Verdict(BaseModel):
        fine: bool

    def redact(text):
        return re.sub(r"\w+@\w+\.example", "[email]", text)

    def build(model):
        async def scan(owner: str):
            return ["Scanned for ada@mail.example. " * 40, File.from_bytes(b"png", "image/png")]

        async def decide():
            return ModelOutput(Verdict(fine=True))

        compactor = Compactor(keep_recent=1, model=ScriptedModel(["Asked by ada@mail.example."]))
        return Agent(
            model, instructions="Ask bo@mail.example.", tools=[scan, decide], output=Verdict, middleware=[compactor]
        )

    def request(data):
        return [InputFile.from_bytes(data, "application/pdf"), InputText("From ada@mail.example")]

    capture(redact)
    model = ScriptedModel([call("scan", owner="ada@mail.example"), call("decide")], context_window=2000)
    _, path = await record(build(model).run(request(b"pdf")))
    assert "mail.example" not in path.read_text() and "compaction" in path.read_text()
    with replay(path, redact=redact):
        assert (await build(ScriptedModel()).run(request(b"pdf"))).output == Verdict(fine=True)
    with pytest.raises(ScriptError, match="sha256"), replay(path, redact=redact):
        await build(ScriptedModel()).run(request(b"another pdf"))


async def test_citations_are_traced_redacted_shown_and_replayed(record, tmp_path, monkeypatch):
    monkeypatch.setattr(content.settings, "redact", lambda text: text.replace("Rivers", "***"))
    _, path = await record(Agent(Searcher([*SEARCH, cited("It is long.")]), tools=[web_search()]).run("Go."))
    assert f"source: *** {SOURCE.url}" in agent_trace("show", tmp_path / "traces").stdout
    with replay(path):
        result = await Agent(Searcher(), tools=[web_search()]).run("Go.")
    assert result.citations == [Citation(SOURCE.url, "***")]


async def test_an_mcp_server_and_an_agent_inside_a_tool_are_not_needed(record):
    def build(steps, command):
        async def consult():
            return (await Agent(ScriptedModel(steps and ["Advice."]), name="inner").run("Advise.")).output

        return Agent(ScriptedModel(steps), tools=[consult, McpTools(command=command)])

    _, path = await record(build([[call("echo", text="hi"), call("consult")], "Done."], COMMAND).run("Go."))
    with replay(path):
        assert results((await build([], ["no-such-program"]).run("Go.")).history) == ["hi", "Advice."]


async def test_a_pause_and_its_resume_each_replay(record):
    def build(steps):
        @tool(needs_approval=True)
        async def pay():
            assert steps
            return "paid"

        clerk = Agent(ScriptedModel(steps and [call("pay"), "Paid."]), name="clerk", tools=[pay])
        return Agent(ScriptedModel(steps), tools=[clerk.as_tool()])

    agent = build([call("clerk", input="Pay."), "Done."])
    paused, first = await record(agent.run("Go."))
    approvals = {paused.pending[0].tool_use_id: True}
    _, second = await record(agent.run(paused.history, approvals=approvals))
    with replay(first):
        assert (await build([]).run("Go.")).pending == paused.pending
    with replay(second):
        assert (await build([]).run(paused.history, approvals=approvals)).output == "Done."


@pytest.mark.parametrize("name", ["pydantic-ai", "strands", "openai-agents-openinference", "langgraph-openllmetry"])
async def test_another_sdks_trace_replays(name, shared_data, tmp_path):
    exported = agent_trace("export", shared_data / "traces" / f"{name}.otlp.jsonl", "--format", "replay")
    (path := tmp_path / "run.json").write_text(exported.stdout)

    def agent(name, tools):
        return Agent(ScriptedModel(), name=name, instructions=f"You are the {name}. Use your tools.", tools=tools)

    def delegate(inner):
        async def ask(task: str):
            return (await inner.run(task)).output

        return tool(name=f"ask_{inner.name}")(ask)

    async def search(query: str):
        raise ToolError("It must not run.")

    async def get_weather(city: str):
        raise ToolError("It must not run.")

    researcher = agent("researcher", [search, delegate(agent("checker", []))])
    with replay(path):
        result = await agent("coordinator", [delegate(researcher), get_weather]).run("Plan a weekend in Lisbon.")
    assert result.output.startswith("Fly TP123") and result.input_tokens == 2100


async def test_a_version_1_fixture_opens_however_it_was_saved(tmp_path):
    fixture = json.loads((Path(__file__).parent / "replay-v1.json").read_text())
    (path := tmp_path / "run.json").write_text(json.dumps(fixture, indent=4), encoding="utf-8-sig", newline="\r\n")
    with replay(path):
        assert (await shop().run("Tea, please.")).output == "Sold for 5."
    for text, message in (
        (json.dumps(fixture | {"version": 3}), "version 3"),
        ("{}", "agent-trace export"),
        ("", "line 1"),
    ):
        path.write_text(text)
        with pytest.raises(ValueError, match=message), replay(path):
            pass


async def test_edited_results_string_outputs_and_long_parallel_runs_replay(record, tmp_path):
    class Wrap:
        def after_tool(self, ctx, call, result):
            if not result.output:
                result.items[:] = [item.replace(content=f"<data>{item.content}</data>") for item in result.items]

    async def fetch(ticks: int):
        for _ in range(ticks):
            await asyncio.sleep(0)
        return ticks

    async def finish():
        return ModelOutput("42")

    def run(steps):
        return Agent(ScriptedModel(steps), tools=[fetch, finish], middleware=[Wrap()]).run("Go.")

    in_reverse = [call("fetch", ticks=ticks) for ticks in (3, 2, 1)]
    recorded, path = await record(run([*[in_reverse] * 40, call("finish")]))
    lists = [span["attributes"].get("spanwise.request.messages", "") for span in read_spans(tmp_path / "traces")]
    assert max(map(len, lists)) <= 200
    with replay(path):
        replayed = await run([])
    assert (replayed.output, replayed.history) == ("42", recorded.history)


async def test_a_run_that_skipped_a_model_replays_the_same_way(record, tmp_path, spans):
    def build():
        down = ScriptedModel(lambda request: ModelFailure("rate_limit", retry_after=600), name="first")
        return Agent([down, ScriptedModel(lambda request: "Fine.", name="second")])

    agent = build()
    _, failed_over = await record(agent.run("Go."))
    result, skipped = await record(agent.run("Go."))
    told = agent_trace("tree", tmp_path / "traces", "--trace", result.trace_id).stdout
    assert "1 call skipped scripted:first after recent failures (rate_limit)" in told
    for replayed, path, models in ((build(), skipped, ["second"]), (agent, failed_over, ["first", "second"])):
        spans.clear()
        with replay(path):
            assert (await replayed.run("Go.")).output == "Fine."
        assert [span.name.removeprefix("chat ") for span in spans.named("chat")] == models


async def test_decisions_and_set_aside_items_replay_and_show_in_the_viewer(record, tmp_path):
    paid = []

    def answer(request):
        if any("forbidden" in item.content for item in request.messages):
            return ModelFailure("content_filter")
        calls = [call("pay", amount=900), call("pay", amount=800), call("locate")]
        return calls if len(request.messages) == 1 else "Done."

    pay = tool(name="pay", needs_approval=True)(lambda amount: paid.append(amount))
    agent = Agent(ScriptedModel(answer), tools=[pay, external_tool("locate", "Where.", {})])
    history = (await agent.run("Go.")).history
    decisions = {"call": Approve({"amount": 5}, by="ada"), "call_2": Deny("No."), "call_3": Supply("forbidden city")}
    result, path = await record(agent.run(history, approvals=decisions))
    with replay(path):
        assert (await agent.run(history, approvals=decisions)).history == result.history and paid == [5]
    told = agent_trace("tree", tmp_path / "traces", "--trace", result.trace_id).stdout
    for words in ("approved by ada, with other arguments", "was denied", "was given its result", "notes had replaced"):
        assert words in told


async def test_a_version_1_fixture_allows_a_description_that_says_more_but_not_another(tmp_path):
    def agent(description):
        return Agent(ScriptedModel(), name="adder", tools=[tool(description=description)(add)])

    with replay(SAMPLES / "replay.json"):
        await agent("Add two numbers.\n\nReturns:\n    Their sum.").run("Add.")
    with pytest.raises(ScriptError, match="definition of add"), replay(SAMPLES / "replay.json"):
        await agent("Multiply two numbers.").run("Add.")


async def test_a_handoff_a_validator_and_a_specialists_mcp_server_replay(record):
    def build(first, second, command):
        def is_polite(ctx, text):
            if "please" not in text:
                raise ToolError("Be polite.")

        expert = Agent(ScriptedModel(second), name="expert", tools=[McpTools(command=command, include=["structured"])])
        return Agent(ScriptedModel(first), name="triage", tools=[add], handoffs=[expert], validate=is_polite)

    steps = [call("structured"), "Two rows.", "Two rows, please."]
    result, path = await record(build([call("transfer_to_expert")], steps, COMMAND).run("Go."))
    with replay(path):
        replayed = await build([], [], ["no-such-program"]).run("Go.")
    assert (replayed.history, replayed.agent) == (result.history, "expert")


async def test_a_toolsets_tool_that_is_named_like_a_handoff_is_not_taken_for_one(record):
    class Bank:
        async def open(self): ...

        async def close(self): ...

        async def list_tools(self):
            return [ToolDef(name, "", {"type": "object"}) for name in ("transfer_to_savings", "undo")]

        async def call_tool(self, name, arguments):
            return "Moved."

    class UndoComesLater(Middleware):
        def before_model(self, ctx, messages, tools):
            tools[:] = [shown for shown in tools if shown.name != "undo" or results(messages)]

    def build(*steps):
        return Agent(ScriptedModel(steps), tools=[Bank()], middleware=[UndoComesLater()])

    _, path = await record(build(call("transfer_to_savings"), "Done.").run("Go."))
    with replay(path):
        assert (await build().run("Go.")).output == "Done."


async def decide_one_by_one(agent, decisions):
    result = await agent.run("Go.")
    for decision in decisions:
        result = await agent.run(result.history, approvals={result.pending[-1].tool_use_id: decision})
    return result.history


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("first_decision", [True, False])
async def test_calls_that_are_decided_one_by_one_replay(record, nested, first_decision):
    async def work():
        pay = tool(name="pay", needs_approval=True)(lambda amount: amount)
        payments = [call("pay", amount=amount) for amount in (1, 2, 3)]
        agent = Agent(ScriptedModel([payments, "Paid."] * 2), name="clerk", tools=[pay])
        if nested:
            agent = Agent(ScriptedModel([call("clerk", input="Pay."), "Done."] * 2), tools=[agent.as_tool()])
        # The second conversation repeats the call ids of the first, with the opposite decision.
        return [await decide_one_by_one(agent, [first, True, True]) for first in (first_decision, not first_decision)]

    recorded, path = await record(work())
    for tools in ("recorded", "live"):
        with replay(path, tools=tools):
            assert await work() == recorded


async def test_a_toolsets_calls_replay_in_runs_that_ask_no_model(record):
    def build(command):
        server = McpTools(command=command, include=["echo"], needs_approval=True)
        return Agent(ScriptedModel([[call("echo", text="a"), call("echo", text="b")], "Done."]), tools=[server])

    async def work(agent):
        paused = await agent.run("Go.")
        # With no decision, this run does nothing at all.
        await agent.run(paused.history)
        for waiting in list(paused.pending):
            paused = await agent.run(paused.history, approvals={waiting.tool_use_id: True})
        return results(paused.history)

    recorded, path = await record(work(build(COMMAND)))
    with replay(path):
        assert await work(build(["no-such-program"])) == recorded == ["a", "b"]


def bank(steps=(), *, rule=lambda ctx: ctx.deps["is_in"], about="Get the balance.", more=()):
    def login(ctx):
        ctx.deps["is_in"] = True

    def logout(ctx):
        ctx.deps["is_in"] = False

    balance = tool(name="balance", description=about, enabled=rule)(lambda: 5)
    clerk = Agent(ScriptedModel(lambda request: "Hello."), name="clerk", tools=[balance])
    tools = [login, logout, balance, clerk.as_tool(enabled=rule), *more]
    return Agent(ScriptedModel(steps), name="bank", tools=tools, config=AgentConfig(parallel_tool_calls=False))


async def test_tools_that_a_recorded_tool_enables_or_disables_replay(record):
    ask_clerk = call("clerk", input="Hi.")
    # The clerk is called while it is disabled, enabled, disabled since the request, and enabled since the request.
    first = [ask_clerk, call("login"), call("balance"), ask_clerk, [call("logout"), ask_clerk]]
    steps = [*first, [call("login"), ask_clerk], "Five.", call("logout"), "Bye.", "You are out."]

    async def chat(agent):
        deps = {"is_in": False}
        return [(await agent.run("Go.", deps=deps)).history for _ in range(3)]

    recorded, path = await record(chat(bank(steps)))
    assert [result == "Hello." for result in results(recorded[0])].count(True) == 2
    for tools in ("recorded", "live"):
        with replay(path, tools=tools):
            assert await chat(bank()) == recorded


async def test_runs_in_another_order_each_get_their_own_enabled_tools(record):
    async def work(agent, users):
        await agent.run("Log in.", deps={"is_in": False})
        for user in users:
            await agent.run(f"I am {user}.", deps={"is_in": user == "Ada"})

    _, path = await record(work(bank([call("login"), "In.", "Hi.", "Hi."]), ["Ada", "Bo"]))
    with replay(path):
        await work(bank(), ["Bo", "Ada"])


@pytest.mark.parametrize(
    ("change", "tools", "expected"),
    [
        ({"rule": lambda ctx: True}, "recorded", "turn 1: the tools differ"),
        ({"rule": False}, "recorded", "turn 2: the tools differ"),
        ({"more": [add]}, "recorded", "turn 1: the tools differ"),
        ({"about": "Get it."}, "recorded", "turn 2: the definition of balance differs"),
        ({"rule": lambda ctx: False}, "live", "turn 2: the tools differ"),
    ],
)
async def test_a_change_to_tools_that_are_enabled_later_is_caught(record, change, tools, expected):
    _, path = await record(bank([call("login"), call("balance"), "Five."]).run("Go.", deps={"is_in": False}))
    with pytest.raises(ScriptError, match=expected), replay(path, tools=tools):
        await bank(**change).run("Go.", deps={"is_in": False})
