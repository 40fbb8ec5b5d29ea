"""What an evaluation costs for each case, beside pydantic-evals. Usage: python -m benchmarks.evals [alarms]

It prints a Markdown table of CPU time, in about three minutes. `alarms` simulates how often `agent-trace compare` calls
a version worse.
"""

import asyncio
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

# For each number of cases, how many processes measure it. The table has their median.
ROUNDS = {100: 3, 10_000: 1}
# The same for every size, since a run alone does not depend on it.
RUNS_ALONE = 1000
CONCURRENCY = 8
PEER = "peer_pydantic_evals"
PEER_PACKAGES = ["pydantic-evals==2.85.0", "pydantic-ai-slim==2.85.0"]
ENTRANTS = {
    "pydantic-evals, no tracing": (PEER, "untraced"),
    "pydantic-evals, spans in memory": (PEER, "traced"),
    "spanwise, traces on disk": ("ours", "traced"),
}


async def price(product: str) -> str:
    """Look a price up."""
    return f"${len(product)}"


def ours(traced):
    """Gives `run(question)` and `evaluate(cases)`. The model is a function, which calls the tool and then answers."""
    from spanwise import Agent, Usage
    from spanwise.evals import evaluate
    from spanwise.testing import Reply, ScriptedModel, call

    def respond(request):
        last = request.messages[-1]
        if last.type == "input_text":
            return Reply(calls=[call("price", product=last.content)], usage=Usage(50, 5))
        return Reply(f"It costs {last.content}", usage=Usage(60, 5))

    def is_right(run, case):
        return run.output == case["expected"]

    agent = Agent(ScriptedModel(respond), instructions="Be brief.", tools=[price])

    async def evaluate_all(cases):
        with tempfile.TemporaryDirectory() as folder:
            report = await evaluate(agent, cases, [is_right], name="v", concurrency=CONCURRENCY, directory=folder)
        return report.means["is_right"], len(report.results)

    return agent.run, evaluate_all


def peer_pydantic_evals(traced):
    from pydantic_ai import Agent
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel
    from pydantic_evals import Case, Dataset
    from pydantic_evals.evaluators import Evaluator

    async def respond(messages, info):
        last = messages[-1].parts[-1]
        if last.part_kind == "user-prompt":
            return ModelResponse([ToolCallPart("price", {"product": last.content})])
        return ModelResponse([TextPart(f"It costs {last.content}")])

    class IsRight(Evaluator):
        def evaluate(self, ctx):
            # With tracing, its scorers can look at the steps, as ours always can.
            assert not traced or ctx.span_tree.roots
            return ctx.output == ctx.expected_output

    agent = Agent(FunctionModel(respond), instructions="Be brief.", tools=[price])

    async def task(question):
        return (await agent.run(question)).output

    async def evaluate_all(cases):
        if traced:
            from opentelemetry import trace
            from opentelemetry.sdk.trace import TracerProvider

            if not isinstance(trace.get_tracer_provider(), TracerProvider):
                trace.set_tracer_provider(TracerProvider())
            Agent.instrument_all()
        listed = [Case(name=case["id"], inputs=case["input"], expected_output=case["expected"]) for case in cases]
        dataset = Dataset(name="v", cases=listed, evaluators=[IsRight()])
        report = await dataset.evaluate(task, max_concurrency=CONCURRENCY, progress=False)
        Agent.instrument_all(False)
        return report.averages().assertions, len(report.cases)

    return task, evaluate_all


async def measure(name, mode, size):
    """In a process of its own: CPU seconds a case for the runs alone and for the evaluation, and peak bytes."""
    run, evaluate_all = globals()[name](mode == "traced")
    questions = [f"tea number {number}" for number in range(int(size))]
    cases = [{"id": text, "input": text, "expected": f"It costs ${len(text)}"} for text in questions]
    await evaluate_all(cases[:20])
    waiting = (f"tea number {number}" for number in range(RUNS_ALONE))

    async def work():
        for question in waiting:
            await run(question)

    started = time.process_time()
    await asyncio.gather(*(work() for _ in range(CONCURRENCY)))
    between = time.process_time()
    assert await evaluate_all(cases) == (1, len(cases))
    ended = time.process_time()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps([(between - started) / RUNS_ALONE, (ended - between) / len(cases), peak]))


def race():
    from benchmarks.race import OFFLINE, PEERS, python_for

    PEERS[PEER] = PEER_PACKAGES
    variables = os.environ | OFFLINE | {"LOGFIRE_SEND_TO_LOGFIRE": "false", "LOGFIRE_IGNORE_NO_CONFIG": "1"}
    samples = defaultdict(list)
    for size, rounds in ROUNDS.items():
        for _ in range(rounds):
            for label, (name, mode) in ENTRANTS.items():
                command = [python_for(name), "-m", "benchmarks.evals", "measure", name, mode, str(size)]
                printed = subprocess.check_output(command, cwd=Path(__file__).parents[1], env=variables)
                samples[size, label].append(json.loads(printed))
                print(size, label, samples[size, label][-1], file=sys.stderr)
    print("| | Cases | Run alone, ms | Evaluated, ms | Overhead, ms | Peak memory, MB |\n|---|---|---|---|---|---|")
    for (size, label), rows in samples.items():
        columns = zip(*((alone, whole, whole - alone, peak) for alone, whole, peak in rows), strict=True)
        *seconds, peak = map(statistics.median, columns)
        print(f"| {label} | {size:,} | {' | '.join(f'{each * 1e3:.2f}' for each in seconds)} | {peak / 2**20:.0f} |")


def alarms():
    from tests.viewer.test_compare import KINDS, share_worse

    def row(label, kinds, repeats, **change):
        shares = (
            max(share_worse(kind, cases, pair, 4000, **change) for kind in kinds for pair in repeats)
            for cases in (3, 10, 30, 100)
        )
        print(f"| {label} | {' | '.join(f'{share:.1%}' for share in shares)} |", flush=True)

    row("Equal versions, the worst kind: 1 or 3 repeats each", KINDS, [(1, 1), (3, 3)])
    row("Equal versions, the worst kind: 1 repeat against 5", KINDS, [(1, 5), (5, 1)])
    row("A pass rate that fell from 50% to 30%: 1 repeat", ["pass or fail"], [(1, 1)], drop=0.2)
    row("The same, with 3 repeats", ["pass or fail"], [(3, 3)], drop=0.2)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["measure", *arguments]:
            asyncio.run(measure(*arguments))
        case ["alarms"]:
            alarms()
        case []:
            race()
        case _:
            sys.exit(__doc__)
