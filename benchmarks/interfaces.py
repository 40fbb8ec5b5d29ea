"""Times each interface at its usual size and at ten times that. Usage: python -m benchmarks.interfaces [NAME ...]

Each case runs in a fresh process, so that tracing set-ups do not mix.
"""

import asyncio
import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
from pydantic import BaseModel

import spanwise
from benchmarks.measure import lookup
from benchmarks.race import ROOT, listening
from spanwise import Agent, AgentConfig, InputText, OutputText, configure_tracing, flush_tracing, models
from spanwise.testing import ScriptedModel, call, replay

URL = os.environ.get("MODEL_URL", "")
CASES = {}


def case(unit, *sizes):
    def register(function):
        CASES[function.__name__] = (function, unit, sizes)

    return register


def prompt(tools=0, chunks=20, pace=0):
    return f"tools={tools} chunks={chunks} pace={pace} latency=0"


def agent(model=None, **options):
    model = model or models.chat_completions_model("gpt-4.1-mini", base_url=URL)
    return Agent(model, **{"tools": [lookup], **options}, config=AgentConfig(max_turns=10_000))


def cpu(work):
    """Of all threads, with spans exported. The first call warms up."""
    samples = []
    for _ in range(4):
        started = time.process_time()
        work()
        flush_tracing(60)
        samples.append(time.process_time() - started)
    return statistics.median(samples[1:])


def wall(*arguments):
    samples = []
    for _ in range(5):
        started = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
        samples.append(time.perf_counter() - started)
    return statistics.median(samples)


@case("process (wall)", 1)
def import_spanwise(_):
    return wall("-c", "import spanwise")


@case("process (wall)", 1)
def spanwise_help(_):
    return wall("-m", "spanwise", "--help")


@case("tool", 50, 500)
def build_an_agent(tools):
    def search(query: str, limit: int = 10, tags: list[str] | None = None):
        """Search.

        Args:
            query: What to look for.
        """

    return cpu(lambda: agent(tools=[spanwise.tool(name=f"search_{number}")(search) for number in range(tools)]))


@case("run", 100, 1000)
def run_sync_in_a_loop(runs):
    configure_tracing()
    one = agent()
    return cpu(lambda: [one.run_sync(prompt()).turns for _ in range(runs)])


def tool_turns(turns, result_size=0, sync=False, **tracing):
    def blocking(number: int):
        return f"result-of-{number} " + "x" * result_size

    async def awaited(number: int):
        return blocking(number)

    configure_tracing(**tracing)
    one = agent(tools=[spanwise.tool(name="lookup")(blocking if sync else awaited)])
    return cpu(lambda: one.run_sync(prompt(tools=turns)))


@case("turn", 50, 500)
def async_tools(turns):
    return tool_turns(turns)


@case("turn", 50, 500)
def sync_tools(turns):
    return tool_turns(turns, sync=True)


@case("turn", 10, 100)
def results_of_100_kb(turns):
    return tool_turns(turns, 100_000)


@case("turn", 50, 500)
def capture_to_files(turns):
    return tool_turns(turns, 1000, capture_content=True)


@case("turn", 50, 500)
def capture_to_otlp(turns):
    return tool_turns(turns, 1000, capture_content=True, otlp_endpoint=URL)


@case("call", 100, 1000)
def parallel_calls(calls):
    configure_tracing()
    steps = [[call("lookup", number=number) for number in range(calls)], "Done."]
    return cpu(lambda: agent(ScriptedModel(steps)).run_sync("Go."))


@case("call", 500, 5000)
def approved_calls(calls):
    configure_tracing()
    steps = [[call("lookup", number=number) for number in range(calls)], "Done."]

    def work():
        stored = [spanwise.Conversation(spanwise.MemoryStore())]
        one = agent(ScriptedModel(steps), tools=[spanwise.tool(needs_approval=True)(lookup)], middleware=stored)
        waiting = one.run_sync("Go.", conversation_id="c").pending
        one.run_sync(conversation_id="c", approvals={each.tool_use_id: True for each in waiting})

    return cpu(work)


@case("sub-agent", 30, 300)
def durable_fan_out(count):
    configure_tracing()
    steps = [[call("agent", input=prompt(tools=2))] * count, "Done."]

    def work():
        stored = [spanwise.Conversation(spanwise.DiskStore(tempfile.mkdtemp(dir=".")))]
        lead = agent(ScriptedModel(steps), tools=[agent().as_tool()], middleware=stored)
        lead.run_sync("Go.", conversation_id="c", run_id="r")

    return cpu(work)


@case("handoff", 50, 500)
def handoffs(count):
    configure_tracing()

    def work():
        model = ScriptedModel([*[call("transfer_to_pong"), call("transfer_to_ping")] * (count // 2), "Done."])
        pong = agent(model, name="pong", handoffs=lambda: [ping])
        ping = agent(model, name="ping", handoffs=[pong])
        ping.run_sync("Go.")

    return cpu(work)


@case("KB", 100, 1000)
def partial_output(kilobytes):
    configure_tracing()
    text = json.dumps([{"name": "a row of some words", "size": number} for number in range(kilobytes * 21)])

    async def work():
        async for _ in agent(ScriptedModel([text]), tools=[], output=list[Row]).stream("Go."):
            pass

    return cpu(lambda: asyncio.run(work()))


@case("stored conversation", 1000, 10_000)
def listing_ten_pending(count):
    conversations = spanwise.Conversation(spanwise.MemoryStore())
    model = ScriptedModel(lambda request: call("lookup", number=1) if request.messages[0].content == "Ask." else "Hi.")
    one = agent(model, tools=[spanwise.tool(needs_approval=True)(lookup)], middleware=[conversations])
    for number in range(count):
        one.run_sync("Ask." if number < 10 else "Hi.", conversation_id=str(number))
    return cpu(lambda: asyncio.run(conversations.pending()))


class Row(BaseModel):
    name: str
    size: int


@case("row", 100, 1000)
def structured_output(rows):
    configure_tracing()
    one = agent(tools=[], output=list[Row])
    return cpu(lambda: one.run_sync(prompt(chunks=rows)))


@case("stored turn", 1000, 10_000)
def one_run_on_a_conversation(turns):
    configure_tracing()
    one = agent(middleware=[spanwise.Conversation(spanwise.DiskStore("store"))])
    history = [
        item for turn in range(turns) for item in (InputText(f"Question {turn}?"), OutputText("An answer. " * 20))
    ]
    one.run_sync([*history, InputText(prompt())], conversation_id="long")
    return cpu(lambda: one.run_sync(prompt(), conversation_id="long"))


@case("call", 100, 1000)
def mcp_calls(calls):
    configure_tracing()
    server = spanwise.McpTools(command=[sys.executable, str(ROOT / "tests/tools/mcp_stdio_server.py")])
    steps = [*[call("echo", text="hi")] * calls, "Done."]
    holder = agent(tools=[server])
    with asyncio.Runner() as runner:
        runner.run(holder.__aenter__())
        seconds = cpu(lambda: runner.run(agent(ScriptedModel(steps), tools=[server]).run("Go.")))
        runner.run(holder.__aexit__())
    return seconds


@case("turn", 50, 500)
def replaying(turns):
    configure_tracing(capture_content=True)
    agent().run_sync(prompt(tools=turns))
    flush_tracing()
    export = [sys.executable, "-m", "agent_trace", "export", "--format", "replay"]
    Path("run.json").write_bytes(subprocess.check_output(export))
    configure_tracing(capture_content=False)

    def work():
        with replay("run.json"):
            agent().run_sync(prompt(tools=turns))

    return cpu(work)


@case("open stream of 100 tokens", 50, 500)
def service(streams):
    async def one(client, url):
        async with client.post(f"{url}/v1/chat/stream", json={"message": prompt(chunks=100, pace=0.02)}) as response:
            assert (await response.text()).count("event: token") == 100

    async def load(url, count):
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as client:
            await asyncio.gather(*(one(client, url) for _ in range(count)))

    def server_cpu(process):
        user, system = Path(f"/proc/{process.pid}/stat").read_text().split()[13:15]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    Path("served.py").write_text("from benchmarks.interfaces import agent as build\nagent = build()\n")
    with listening("spanwise", "serve", "served:agent", "--port") as (url, process):
        asyncio.run(load(url, 1))
        started = server_cpu(process)
        asyncio.run(load(url, streams))
        return server_cpu(process) - started


def longest_stall(model):
    async def main():
        run, longest = asyncio.create_task(agent(model).run(prompt(tools=1))), 0
        while not run.done():
            before = time.perf_counter()
            await asyncio.sleep(0.001)
            longest = max(longest, time.perf_counter() - before)
        run.result()
        return longest

    configure_tracing()
    return asyncio.run(main())


@case("first run (wall)", 1)
def longest_stall_on_openai(_):
    return longest_stall(models.openai_model("gpt-4.1-mini", base_url=URL, api_key="key"))


@case("first run (wall)", 1)
def longest_stall_on_anthropic(_):
    return longest_stall(models.anthropic_model("claude-haiku-4-5", base_url=URL, api_key="key"))


def viewer_case(*arguments):
    def measure(runs):
        configure_tracing(capture_content=True)
        one = agent()
        trace_ids = [one.run_sync(prompt(tools=5)).trace_id for _ in range(runs)]
        flush_tracing(60)
        return wall("-m", "agent_trace", *(word.replace("FIRST", trace_ids[0]) for word in arguments))

    measure.__name__ = f"agent_trace_{arguments[0]}"
    case("trace of 24 spans (wall)", 100, 1000)(measure)


viewer_case("tree")
viewer_case("stats")
viewer_case("export", "--format", "markdown")
viewer_case("diff", ".traces@FIRST", ".traces@last")


def main(*names):
    for package in ("sdk", "viewer"):
        compileall.compile_dir(ROOT / package, quiet=1)
    print("| Case | Unit | Size: total ms (ms a unit) | |\n|---|---|---|---|")
    with listening("benchmarks.server") as (url, _):
        for name in names or CASES:
            _, unit, sizes = CASES[name]
            cells = []
            for size in sizes:
                with tempfile.TemporaryDirectory() as folder:
                    command = [sys.executable, "-m", "benchmarks.interfaces", name, str(size)]
                    variables = os.environ | {"MODEL_URL": url, "PYTHONPATH": str(ROOT)}
                    milliseconds = 1000 * json.loads(subprocess.check_output(command, cwd=folder, env=variables))
                cells.append(
                    f"{size:,}: {milliseconds:,.0f} ({milliseconds / size:.2g})" if size > 1 else f"{milliseconds:.0f}"
                )
            print(f"| {name.replace('_', ' ')} | {unit} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    if URL:
        print(CASES[sys.argv[1]][0](int(sys.argv[2])))
    else:
        main(*sys.argv[1:])
