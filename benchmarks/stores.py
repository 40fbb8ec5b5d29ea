"""Times a stored run on each store, and a takeover on Temporal.

Usage: python -m benchmarks.stores [turns] [calls] [temporal]

It starts its own servers, so `redis-server`, `initdb`, `postgres` and `temporal` must be on PATH.
"""

import asyncio
import gc
import os
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

from temporalio.client import Client

from spanwise import Agent, Conversation, DiskStore, MemoryStore, PostgresStore, RedisStore
from spanwise.temporal import start_run
from spanwise.testing import ScriptedModel, call
from tests.support.server import eventually
from tests.support.stores import postgres_server, redis_server
from tests.temporal import shop
from tests.temporal.server import temporal_server, worker_processes

ROUNDS = 3


async def lookup(number: int) -> str:
    """Look a number up."""
    return f"result-of-{number}"


async def time_run(store, turns, calls):
    """CPU and wall seconds of one durable run, or of a plain one if there is no store."""
    replies = iter([*([call("lookup", number=number) for number in range(calls)] for _ in range(turns)), "Done."])
    middleware = [] if store is None else [Conversation(store)]
    agent = Agent(ScriptedModel(lambda request: next(replies)), tools=[lookup], middleware=middleware)
    ids = {} if store is None else {"conversation_id": os.urandom(8).hex(), "run_id": "run"}
    gc.collect()
    cpu, wall = time.process_time(), time.perf_counter()
    result = await agent.run("Go.", max_turns=turns + 1, **ids)
    spent = time.process_time() - cpu, time.perf_counter() - wall
    assert result.output == "Done." and len(result.history) == 2 + 2 * turns * calls
    assert store is None or await middleware[0].load(ids["conversation_id"]) == result.history
    return spent


async def compare(stores, cases):
    """`cases` maps a column's name to turns, and calls a turn."""
    samples = {name: {case: [] for case in cases} for name in stores}
    for store in stores.values():
        await time_run(store, 10, 1)
    for _ in range(ROUNDS):
        for case, (turns, calls) in cases.items():
            for name, store in stores.items():
                spent = await time_run(store, turns, calls)
                samples[name][case].append([seconds * 1000 / (turns * calls) for seconds in spent])
    print(f"| ms, CPU / wall | {' | '.join(cases)} |\n|---|{'---|' * len(cases)}")
    for name, by_case in samples.items():
        medians = (map(statistics.median, zip(*rounds, strict=True)) for rounds in by_case.values())
        print(f"| {name} | {' | '.join(f'{cpu:.2f} / {wall:.2f}' for cpu, wall in medians)} |", flush=True)


async def time_takeover(client, start_worker, folder, url, how):
    """From the signal to a worker in a tool, until another worker begins the run's next piece of work."""

    def workers_in(step):
        return [int(line.split()[1]) for line in (folder / "steps").read_text().splitlines() if line.startswith(step)]

    (folder / "steps").write_text("")
    (folder / "hold-ship").touch()
    workers = {worker.pid: worker for worker in (start_worker(), start_worker())}
    run = await start_run(client, shop.build(url), "Go.", task_queue="bench", conversation_id=os.urandom(8).hex())
    (pid,) = await eventually(lambda: workers_in("ship"), 60)
    started = time.perf_counter()
    workers[pid].send_signal(how)
    # Long enough for the signal to have its effect first.
    await asyncio.sleep(0.05)
    (folder / "hold-ship").unlink()
    await eventually(lambda: set(workers_in("ship") + workers_in("shop-2")) - {pid}, 60)
    seconds = time.perf_counter() - started
    assert (await run.result()).output == "Shipped."
    for worker in workers.values():
        worker.kill()
        worker.wait()
    return seconds


async def time_temporal(folder, url):
    with temporal_server() as address, worker_processes(address, "bench", folder, SHOP_URL=url, LEASE="10") as start:
        client, agent = await Client.connect(address), shop.build(url)
        worker, spent = start("tests.temporal.shop"), {"here": [], "on Temporal": []}
        os.chdir(folder)
        for _ in range(20):
            started = time.perf_counter()
            await agent.run("Go.", conversation_id=os.urandom(8).hex(), run_id="run")
            spent["here"].append(time.perf_counter() - started)
            started = time.perf_counter()
            await (
                await start_run(client, agent, "Go.", task_queue="bench", conversation_id=os.urandom(8).hex())
            ).result()
            spent["on Temporal"].append(time.perf_counter() - started)
        for place, seconds in spent.items():
            print(f"A run of seven model calls {place}: {statistics.median(seconds) * 1000:.0f} ms")
        worker.terminate()
        worker.wait()
        for how in (signal.SIGTERM, signal.SIGKILL, signal.SIGSTOP):
            seconds = [
                await time_takeover(client, lambda: start("tests.temporal.shop"), folder, url, how)
                for _ in range(ROUNDS)
            ]
            print(f"Takeover after {how.name}: {', '.join(f'{one:.2f}' for one in sorted(seconds))} s", flush=True)


async def main(*wanted):
    with tempfile.TemporaryDirectory() as folder, redis_server(folder) as redis, postgres_server("on") as postgres:
        stores = {"No store": None, "Memory": MemoryStore(), "Disk": DiskStore(Path(folder, "store"))}
        stores |= {"Redis": RedisStore(redis.url), "Postgres": PostgresStore(postgres.url)}
        if "turns" in wanted:
            await compare(stores, {"A turn, of 100": (100, 1), "A turn, of 10,000": (10_000, 1)})
        if "calls" in wanted:
            await compare(stores, {"A call, of 500": (1, 500), "A call, of 5,000": (1, 5000)})
        if "temporal" in wanted:
            await time_temporal(Path(folder), postgres.url)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:] or ("turns", "calls", "temporal")))
