"""One round of one contender, in its own environment. Usage: python -m benchmarks.measure CONTENDER ROUTE URL [cold]

A contender module has `build(route, url, tools)`, which gives an async `run(prompt)` and an async `stream(prompt)`.
Both return the answer. `run` uses the SDK's plain call, which for the peers does not stream.
"""

import asyncio
import gc
import importlib
import json
import resource
import sys
import time

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

SHORT = 20


class Counter(SpanExporter):
    spans = 0

    def export(self, spans):
        self.spans += len(spans)
        return SpanExportResult.SUCCESS


async def lookup(number: int) -> str:
    """Look a number up."""
    return f"result-of-{number}"


async def ask(call, tools=0, chunks=SHORT, pace=0.0, latency=0.0):
    answer = await call(f"tools={tools} chunks={chunks} pace={pace} latency={latency}")
    assert answer.strip() == " ".join(f"w{number}" for number in range(chunks)), answer[:200]


async def cpu_seconds(provider, work, repeats):
    """Deferred work counts too: background tasks, and exporting."""
    gc.collect()
    started = time.process_time()
    for _ in range(repeats):
        await work()
    for _ in range(20):
        before = time.process_time()
        await asyncio.sleep(0.02)
        if time.process_time() - before < 0.002:
            break
    provider.force_flush()
    return (time.process_time() - started) / repeats


async def main(name, route, url, cold=None):
    provider, counter = TracerProvider(), Counter()
    provider.add_span_processor(BatchSpanProcessor(counter, max_queue_size=100_000))
    trace.set_tracer_provider(provider)
    run, stream = importlib.import_module(f"benchmarks.contenders.{name}").build(route, url, [lookup])
    await ask(run)
    if cold:
        answered = time.time()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(json.dumps([answered, peak]))
        return
    for call in (run, stream):
        await ask(call, tools=3)
    work = {
        "1 turn": (lambda: ask(run), 60, 1),
        "10 tool turns": (lambda: ask(run, tools=10), 8, 1),
        "100 tool turns": (lambda: ask(run, tools=100), 1, 1),
        "Burst chunk": (lambda: ask(stream, chunks=2000), 3, 2000),
        "Paced chunk": (lambda: ask(stream, chunks=300, pace=0.001), 2, 300),
        "500 at once": (lambda: asyncio.gather(*(ask(run, tools=2, latency=0.05) for _ in range(500))), 1, 500),
    }
    figures = {}
    for column, (job, repeats, units) in work.items():
        exported = counter.spans
        figures[column] = await cpu_seconds(provider, job, repeats) / units
        assert counter.spans - exported >= 2 * repeats, f"{name} traced nothing"
    print(json.dumps(figures))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
