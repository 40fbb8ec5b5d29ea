"""run_sync in a process that gevent has patched, as gunicorn's workers and Celery's pool do."""

import asyncio
import os
import signal
import subprocess
import sys
import textwrap
from collections import Counter
from pathlib import Path

import aiohttp
import pytest

from tests.support.checks import read_spans, run_python
from tests.support.server import eventually, free_port
from tests.support.wire import Answer
from tests.tools.test_mcp import COMMAND

USERS = 40


def answer(request):
    """The outer agent calls its tool, and then reports the result and how many questions it has been asked."""
    messages = request.body["messages"]
    last = messages[-1]
    if last["role"] == "tool":
        return f"{last['content']} #{sum(message['role'] == 'user' for message in messages)}"
    if last["content"].startswith("outer"):
        return Answer(calls=[(f"call_{len(messages)}", "consult", "{}")])
    return last["content"]


@pytest.mark.parametrize(("preload", "warm_up"), [(False, ""), (True, ""), (True, "yes")])
async def test_gunicorn_with_gevent_workers(preload, warm_up, server, launch, tmp_path):
    server.default = answer
    port = free_port()
    command = [sys.executable, "-m", "gunicorn", "gevent_app:app", "-k", "gevent", "-b", f"127.0.0.1:{port}"]
    command += ["--pythonpath", Path(__file__).parent, "--no-control-socket", *["--preload"] * preload]
    variables = os.environ | {"MODEL_URL": server.url, "WARM_UP": warm_up}
    process = launch(command, port, cwd=tmp_path, env=variables, stderr=subprocess.PIPE, text=True)
    users = [f"user{number}" for number in range(USERS)]
    trace_ids = []
    try:
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", raise_for_status=True) as client:

            async def get(path):
                async with client.get(f"/{path}", timeout=aiohttp.ClientTimeout(60)) as response:
                    return await response.json()

            await get("ping")
            # One run waits for its model throughout, and holds nobody up.
            server.script("hang")
            stuck = asyncio.create_task(get("stuck"))
            await eventually(lambda: not server.steps)
            for turn in (1, 2):
                answers = await asyncio.gather(*map(get, users))
                assert [one["output"] for one in answers] == [f"inner {user} #{turn}" for user in users]
                assert not any(one["sees_a_loop"] for one in answers)
                trace_ids += [one["trace_id"] for one in answers]
            assert not stuck.done()
            stuck.cancel()

        def all_traced():
            spans = read_spans(tmp_path / ".traces")
            runs = Counter(span["traceId"] for span in spans if span["name"].startswith("invoke_agent"))
            return [runs[trace_id] for trace_id in trace_ids] == [2] * 2 * USERS

        await eventually(all_traced)
    finally:
        # A quick shutdown, which takes the worker with it.
        process.send_signal(signal.SIGQUIT)
        log = process.communicate(timeout=60)[1]
    assert "Error handling request" not in log and "never retrieved" not in log


PRELUDE = """
from gevent import monkey
monkey.patch_all()
import asyncio, os, time, gevent, gevent.event, gevent.pool
from spanwise import *
from spanwise import models
from spanwise.testing import *

def agent_with(function, **options):
    def answer(request):
        return request.messages[-1].content if len(request.messages) > 1 else call(function.__name__)
    return Agent(ScriptedModel(answer), tools=[function], **options)
"""


def run_patched(code, folder, **variables):
    done = run_python(PRELUDE + textwrap.dedent(code), folder, **variables)
    assert not done.stderr
    return done.stdout.split()


def test_runs_overlap_wherever_they_block(tmp_path):
    code = """
        import greenlet, threading
        together = threading.Barrier(30, timeout=30)

        def in_a_sync_tool(ctx):
            together.wait()
            return ctx.deps

        async def in_a_coroutine(ctx):
            task, loop = asyncio.current_task(), asyncio.get_running_loop()
            # As SQLAlchemy's asyncio support does, in a greenlet that gevent knows nothing of.
            assert greenlet.greenlet(lambda: (together.wait(), asyncio.get_running_loop())).switch()[1] is loop
            assert asyncio.current_task() is task
            return ctx.deps

        async def in_a_nested_run(ctx):
            task = asyncio.current_task()
            output = agent_with(in_a_sync_tool).run_sync("Go.", deps=ctx.deps).output
            assert asyncio.current_task() is task
            return output

        switches = []
        greenlet.settrace(tracer := lambda *event: switches.append(1))
        names = list(map(str, range(30)))
        for function in (in_a_sync_tool, in_a_coroutine, in_a_nested_run):
            run = lambda name: agent_with(function).run_sync("Go.", deps=name).output
            print(gevent.pool.Pool(30).map(run, names) == names)
        print(greenlet.gettrace() is tracer and len(switches) > 100)
    """
    assert run_patched(code, tmp_path) == ["True"] * 4


def test_a_time_limit_or_a_kill_cancels_the_run(tmp_path):
    code = """
        started = gevent.event.Event()

        async def wait():
            started.set()
            try:
                await asyncio.Event().wait()
            finally:
                print("cancelled")

        def limited():
            limit = gevent.Timeout()
            gevent.spawn(lambda run=gevent.getcurrent(): (started.wait(), gevent.kill(run, limit)))
            try:
                agent_with(wait).run_sync("Go.")
            except gevent.Timeout as error:
                print(error is limit)

        gevent.spawn(limited).get()
        started.clear()
        victim = gevent.spawn(agent_with(wait).run_sync, "Go.")
        started.wait()
        victim.kill()
        print(Agent(ScriptedModel(["Fine."])).run_sync("Go.").output)
    """
    assert run_patched(code, tmp_path) == ["cancelled", "True", "cancelled", "Fine."]


def test_runs_leave_the_applications_own_loop_alone(tmp_path):
    code = """
        def nap():
            time.sleep(0.01)
            return "rested"

        async def main():
            loop, task = asyncio.get_running_loop(), asyncio.current_task()
            others = [gevent.spawn(agent_with(nap).run_sync, "Go.") for _ in range(5)]
            while not all(other.ready() for other in others):
                await asyncio.sleep(0.001)
            print(agent_with(nap).run_sync("Go.").output, *{other.get().output for other in others})
            print(asyncio.get_running_loop() is loop and asyncio.current_task() is task)

        asyncio.run(main())
    """
    assert run_patched(code, tmp_path) == ["rested", "rested", "True"]


def test_real_threads_beside_greenlets(tmp_path):
    code = """
        def nap():
            time.sleep(0.001)
            return "rested"

        run = lambda _: agent_with(nap).run_sync("Go.").output
        for _ in range(5):
            print(*set(gevent.pool.Pool(4).map(run, range(8)) + gevent.get_hub().threadpool.map(run, range(8))))
    """
    assert run_patched(code, tmp_path) == ["rested"] * 5


def test_an_idle_loop_leaves_gevent_nothing_to_wait_for(server, tmp_path):
    server.default = "Hello."
    code = """
        agent = Agent(models.chat_completions_model("any", base_url=os.environ["MODEL_URL"]))
        print(agent.run_sync("Go.").output, gevent.wait(timeout=30))
    """
    assert run_patched(code, tmp_path, MODEL_URL=server.url) == ["Hello.", "True"]


def test_a_stdio_mcp_server(tmp_path):
    code = f"""
        agent = Agent(ScriptedModel(lambda request: call("structured") if len(request.messages) == 1 else "Done."),
                      tools=[McpTools(command={COMMAND})])
        print(*gevent.pool.Pool(2).map(lambda _: agent.run_sync("Go.").history[2].content, range(2)))
    """
    assert run_patched(code, tmp_path) == ['{"rows":2}'] * 2
