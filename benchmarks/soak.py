"""Nested runs over real sockets, with model faults and cancels. Usage: python -m benchmarks.soak [RUNS AT_ONCE]"""

import asyncio
import gc
import json
import logging
import os
import random
import re
import sys
import threading
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from spanwise import Agent, AgentError, RetryStrategy, ToolError, register_global_tracer
from spanwise.models import chat_completions_model
from tests.support.checks import assert_sendable
from tests.support.server import Status, provider_server
from tests.support.wire import Answer

FAULTS = [*map(Status, (400, 429, 500, 503)), "drop"]
FAULTS += [
    Answer("a wrong and partial answer", fault=fault) for fault in ("cut", "reset", "malformed", "error", "empty")
]
PASSED_ON = (
    r"Error: (The tool failed with ModelError\.( Its calls.*\n.*?: \d+)?|This call's result was left out.*?undone\.)"
)
PARENTS = {
    "agent": {None, "tool"},
    "model": {"agent"},
    "tool": {"agent"},
    "custom": {"agent"},
    "message": {"agent", "model", "tool"},
}


@dataclass
class Report(SpanExporter):
    """Checks each trace when its root arrives, and then forgets it, so that its own memory stays flat."""

    outcomes: Counter = field(default_factory=Counter)
    problems: list = field(default_factory=list)
    samples: list = field(default_factory=list)
    spans: int = 0
    started: int = 0
    open_traces: dict = field(default_factory=dict)

    def on_started(self, event):
        self.started += 1

    def export(self, spans):
        for span in spans:
            self.spans += 1
            trace = self.open_traces.setdefault(span.context.trace_id, {})
            if trace.setdefault(span.context.span_id, span) is not span:
                self.problems.append(f"{span.name} was exported twice")
            if span.parent is None:
                self._check(self.open_traces.pop(span.context.trace_id))
        return SpanExportResult.SUCCESS

    def _check(self, trace):
        if len({span.attributes.get("run") for span in trace.values()} - {None}) != 1:
            self.problems.append("a trace mixes runs")
        for span in trace.values():
            parent = span.parent and trace.get(span.parent.span_id)
            parent_type = parent.attributes["spanwise.type"] if parent else span.parent and "missing"
            if parent_type not in PARENTS[span.attributes["spanwise.type"]]:
                self.problems.append(f"{span.name} is under {parent_type}")

    def sample(self):
        gc.collect()
        proc = Path("/proc/self")
        resident = int((proc / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") if proc.exists() else 0
        figures = {
            "MB": resident // 10**6,
            "objects": len(gc.get_objects()),
            "tasks": len(asyncio.all_tasks()),
            "threads": threading.active_count(),
        }
        self.samples.append({"runs": self.outcomes.total(), **figures, "descriptors": len(os.listdir("/dev/fd"))})


def respond(request, chance):
    if chance.random() < 0.2:
        return chance.choice(FAULTS)
    messages, (tool,) = request.body["messages"], request.body["tools"]
    if messages[-1]["role"] == "tool":
        return " ".join(message["content"] for message in messages if message["role"] == "tool")
    name, arguments = tool["function"]["name"], json.dumps({"input": messages[0]["content"]})
    return Answer(calls=[(f"call_{index}", name, arguments) for index in range(2 if name == "child" else 1)])


def double(input: str):
    if not input.isdigit():
        raise ToolError("Not a number.")
    return int(input) * 2


async def soak(runs, at_once, seed):
    chance, report, numbers = random.Random(seed), Report(), iter(range(runs))

    async def one(agent, number):
        stream = agent.stream(str(number), nested=True, attributes={"run": number})
        stop_after = chance.randrange(20) if chance.random() < 0.1 else -1
        try:
            async with stream:
                async for _ in stream:
                    if (stop_after := stop_after - 1) == -1:
                        return "cancelled"
        except AgentError as error:
            return type(error).__name__
        finally:
            assert_sendable(stream.history)
        # A sub-agent whose models all fail is an error result, which the parent's model passes on. So is a result
        # whose request the server happened to refuse twice.
        leftover = re.sub(PASSED_ON, str(number * 2), stream.result.output)
        return "answered" if leftover == f"{number * 2} {number * 2}" else f"wrong: {stream.result.output}"

    async def worker(agent):
        for number in numbers:
            outcome = await one(agent, number)
            report.outcomes[outcome] += 1
            if report.outcomes.total() % max(runs // 10, 1) == 0:
                report.sample()

    starts = type("Starts", (), {"start": staticmethod(report.on_started), "event": staticmethod(id)})()
    removers = [register_global_tracer(report), register_global_tracer(starts)]
    with provider_server() as server:
        server.default = lambda request: server.requests.clear() or respond(request, chance)
        models = [chat_completions_model(name, base_url=server.url) for name in ("first", "second")]
        strategy = RetryStrategy(same_model_retries=1, backoff=0.001)
        child = Agent(models, name="child", tools=[double], retry_strategy=strategy)
        parent = Agent(models, name="parent", tools=[child.as_tool()], retry_strategy=strategy)
        await asyncio.gather(*(worker(parent) for _ in range(at_once)))
    for unregister in removers:
        unregister()
    if report.open_traces or report.spans != report.started:
        report.problems.append(f"{report.started} spans started, {report.spans} were exported, some after their root")
    return report


if __name__ == "__main__":
    for noisy in ("spanwise.tools", "aiohttp.server"):
        logging.getLogger(noisy).setLevel(logging.CRITICAL)
    runs, at_once = map(int, sys.argv[1:] or (20_000, 200))
    result = asyncio.run(soak(runs, at_once, seed=1))
    print(
        dict(result.outcomes), f"{result.spans} spans", f"problems: {result.problems[:10]}", *result.samples, sep="\n"
    )
    sys.exit(bool(result.problems) or any(outcome.startswith("wrong") for outcome in result.outcomes))
