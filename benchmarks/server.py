"""The model server that every contender talks to: all four wire formats, streamed or not.

The prompt says what to do, as in "tools=10 chunks=20 pace=0 latency=0". Usage: python -m benchmarks.server PORT
"""

import asyncio
import json
import re
import sys

from aiohttp import web

from benchmarks.contenders import MODELS
from tests.support import wire

PLAN = re.compile(rb"tools=(\d+) chunks=(\d+) pace=([\d.]+) latency=([\d.]+)")
RESULT = re.compile(rb"result-of-(\d+)")


async def handle(request):
    body = await request.read()
    tools, chunks, pace, latency = map(float, PLAN.findall(body)[-1])
    # Counted by their values, so a contender that loses or garbles a result never finishes.
    done = len(set(RESULT.findall(body)))
    if done < tools:
        answer = wire.Answer(calls=[(f"call_n{done}", "lookup", json.dumps({"number": done}))])
    elif b'"json_schema"' in body:
        answer = wire.Answer(json.dumps({"value": [{"name": f"row {n}", "size": n} for n in range(int(chunks))]}))
    else:
        answer = wire.Answer(" ".join(f"w{number}" for number in range(int(chunks))))
    await asyncio.sleep(latency)
    name = wire.format_of(request.path)
    if "streamGenerate" not in request.path and not re.search(rb'"stream": ?true', body):
        return web.json_response(wire.whole(name, answer, {"model": MODELS[name]}))
    events = [wire.encode(event) for event in wire.FORMATS[name](answer, {"model": MODELS[name]})]
    if not pace:
        return web.Response(body=b"".join(events), content_type="text/event-stream")
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    for event in events:
        await response.write(event)
        await asyncio.sleep(pace)
    return response


async def accept_spans(request):
    await request.read()
    return web.Response()


if __name__ == "__main__":
    app = web.Application(client_max_size=10**9)
    app.router.add_post("/v1/traces", accept_spans)
    app.router.add_post("/{path:.*}", handle)
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), print=None, access_log=None, backlog=4096)
