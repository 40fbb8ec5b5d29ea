"""Durable runs on Redis while everything breaks. Usage: python -m benchmarks.chaos [JOBS]

Each job is handed off, calls a sub-agent, and waits for approval of a payment. Two workers share the jobs. One is
killed again and again; the other is not, so its spans and its memory can be checked.
Needs redis-server.
"""

import asyncio
import json
import logging
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from redis import RedisError

import spanwise
from benchmarks.soak import FAULTS
from spanwise import Agent, AgentError, Conversation, RedisStore, RetryStrategy, tool
from spanwise.models import chat_completions_model
from tests.support.server import Status, provider_server
from tests.support.stores import redis_server
from tests.support.wire import Answer
from tests.tracing import support as tracing

AT_ONCE = 25
# What the model is told when a payment's result was lost with its process, or when a sub-agent's models all failed.
HONEST_FAILURES = ("outcome is unknown", "result is withheld", "failed with ModelError")


def respond(request, chance, outages):
    if request.body["model"] == "first" and outages["provider"]:
        return Status(503)
    if chance.random() < 0.1:
        return chance.choice(FAULTS[1:])
    messages, name = request.body["messages"], request.body["tools"][0]["function"]["name"]
    if messages[-1]["role"] == "tool" and not messages[-1]["content"].startswith("Transferred"):
        return messages[-1]["content"]
    arguments = {} if name.startswith("transfer") else {"input": messages[0]["content"]}
    return Answer(calls=[("call_0", name, json.dumps(arguments))])


def note(path, line):
    with open(path, "a") as file:
        file.write(f"{line}\n")


def lines(path):
    return Path(path).read_text().splitlines() if Path(path).exists() else []


async def work(name, first_job, jobs, model_url, redis_url):
    @tool(needs_approval=True)
    async def pay(input: str):
        note("payments", input)
        await asyncio.sleep(0.02)
        return f"paid {input}"

    class Counting:
        count = 0

        def event(self, event):
            self.count += 1

    logging.disable(logging.CRITICAL)
    spanwise.configure_tracing(service_name=name)
    spanwise.register_global_tracer(spans := Counting())
    models = [chat_completions_model(model, base_url=model_url) for model in ("first", "second")]
    options = {"retry_strategy": RetryStrategy(backoff=0.01, cooldown=1)}
    clerk = Agent(models, name="clerk", tools=[pay], **options)
    billing = Agent(models, name="billing", tools=[clerk.as_tool()], **options)
    conversations = Conversation(RedisStore(redis_url, lease=2))
    triage = Agent(models, name="triage", handoffs=[billing], middleware=[conversations], **options)
    finished = {line.split()[0] for line in lines("answers")}
    remaining = (job for job in map(str, range(int(first_job), int(jobs), 2)) if job not in finished)

    async def attempt(job):
        waiting = (await conversations.pending(job)).get(job, ())
        decisions = {call.tool_use_id: True for call in waiting}
        return await triage.run(job, conversation_id=job, run_id="pay", approvals=decisions)

    async def take_jobs():
        for job in remaining:
            result = None
            while result is None or result.pending:
                try:
                    result = await attempt(job)
                except (AgentError, RedisError):
                    await asyncio.sleep(0.1)
            note("answers", f"{job} {result.agent} {json.dumps(result.output)}")
            if name == "steady":
                note("memory", int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"))

    await asyncio.gather(*(take_jobs() for _ in range(AT_ONCE)))
    note(f"spans-{name}", spans.count if spanwise.flush_tracing(120) else "not flushed")


def disturb(chance, redis, collector, outages, restart_victim):
    """Break one thing, or mend it. Returns its name."""
    fault = chance.choice(["kill", "kill", "provider", "collector", "stall", "restart"])
    if fault == "kill":
        restart_victim()
    elif fault in outages:
        outages[fault] = not outages[fault]
        collector.default = tracing.UNAVAILABLE if outages["collector"] else tracing.Answer()
    elif fault == "stall":
        redis.freeze()
        time.sleep(1)
        redis.thaw()
    else:
        redis.client.shutdown(save=True)
        redis.process.wait()
        redis.start()
    return fault


def chaos(jobs, folder, seed=1):
    """Returns the figures, and a list of what went wrong."""
    chance, outages, faults = random.Random(seed), {"provider": False, "collector": False}, Counter()
    with provider_server() as server, redis_server(folder) as redis, tracing.receiving() as collector:
        server.default = lambda request: server.requests.clear() or respond(request, random, outages)
        variables = os.environ | collector.variables | {"PYTHONPATH": str(Path(__file__).parents[1])}

        def start(name, first_job):
            command = [sys.executable, "-m", "benchmarks.chaos", name, first_job, str(jobs), server.url, redis.url]
            return subprocess.Popen(command, cwd=folder, env=variables)

        def restart_victim():
            workers["victim"].kill()
            workers["victim"].wait()
            workers["victim"] = start("victim", "1")

        workers = {"steady": start("steady", "0"), "victim": start("victim", "1")}
        try:
            while len(lines(folder / "answers")) < jobs and workers["steady"].poll() in (None, 0):
                time.sleep(1 + 3 * chance.random())
                faults[disturb(chance, redis, collector, outages, restart_victim)] += 1
            collector.default = tracing.Answer()
            workers["steady"].wait()
        finally:
            for worker in workers.values():
                worker.kill()
                worker.wait()
    return judge(folder, jobs, collector, faults)


def judge(folder, jobs, collector, faults):
    payments, outcomes, problems = Counter(lines(folder / "payments")), Counter(), []
    problems += [f"job {job} was paid {count} times" for job, count in payments.items() if count > 1]
    for job, agent, answer in (line.split(" ", 2) for line in lines(folder / "answers")):
        outcome = "paid" if answer == f'"paid {job}"' and payments[job] else None
        outcome = outcome or next((words for words in HONEST_FAILURES if words in answer), None)
        outcomes[outcome] += 1
        problems += [] if outcome and agent == "billing" else [f"job {job}: {agent} answered {answer}"]
    ids = [span.span_id for span in collector.spans]
    steady = sum('"steady"' in str(collector.sources[span_id][0]) for span_id in ids)
    problems += ["a span arrived twice"] * (len(set(ids)) < len(ids)) + ["a job has no answer"] * (
        outcomes.total() < jobs
    )
    if [str(steady)] != (made := lines(folder / "spans-steady")):
        problems.append(f"the steady worker made {made} spans, and {steady} arrived")
    memory = [int(line) // 10**6 for line in lines(folder / "memory")]
    figures = {
        "outcomes": dict(outcomes),
        "faults": dict(faults),
        "spans": len(ids),
        "MB": memory[:: len(memory) // 10],
    }
    return figures, problems


if __name__ == "__main__":
    if len(sys.argv) > 2:
        asyncio.run(work(*sys.argv[1:]))
    else:
        logging.getLogger("aiohttp.server").setLevel(logging.CRITICAL)
        with tempfile.TemporaryDirectory() as scratch:
            measured, found = chaos(int(sys.argv[1]) if sys.argv[1:] else 10_000, Path(scratch))
        print(measured, f"problems: {found[:10]}", sep="\n")
        sys.exit(bool(found))
