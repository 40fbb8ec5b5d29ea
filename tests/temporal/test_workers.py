"""`spanwise worker` processes that die, freeze and restart, on real Temporal and Postgres servers."""

import signal
import subprocess
import sys
from collections import Counter

import pytest

from spanwise import Agent, Conversation, DiskStore, MemoryStore, Usage, with_trace
from spanwise.temporal import create_worker, get_run, start_run
from spanwise.testing import ScriptedModel
from tests.support.checks import read_spans, results, run_python
from tests.support.server import eventually, free_port
from tests.temporal import shop
from tests.temporal.server import worker_processes


@pytest.fixture
def start_worker(address, site, postgres_url, tmp_path):
    (tmp_path / "steps").touch()
    with worker_processes(address, site.queue, tmp_path, SHOP_URL=postgres_url) as start:
        agents = [f"tests.temporal.shop:{name}" for name in ("agent", "desk", "porter")]
        yield lambda: start(*agents, "--deps", "tests.temporal.shop:deps")


def steps(folder):
    return [(name, int(pid)) for name, pid in map(str.split, (folder / "steps").read_text().splitlines())]


def stop(worker):
    worker.terminate()
    assert worker.wait(30) == 0


@pytest.mark.integration
async def test_a_run_outlives_a_killed_worker_and_a_frozen_one(site, start_worker, postgres_url, tmp_path, spans):
    async def reaches(name, times=1):
        pids = await eventually(lambda: [pid for one, pid in steps(tmp_path) if one == name][times - 1 :], 60)
        return workers[pids[0]]

    for name in ("reserve", "ship", "mail"):
        (tmp_path / f"hold-{name}").touch()
    workers = {worker.pid: worker for worker in (start_worker(), start_worker())}
    agent = shop.build(postgres_url)
    with with_trace("request") as request:
        run = await site.start(agent, context={"user": "ada"}, heartbeat_timeout=3)

    (await reaches("reserve")).kill()
    (tmp_path / "hold-reserve").unlink()
    replacement = start_worker()
    workers[replacement.pid] = replacement
    frozen = await reaches("ship")
    frozen.send_signal(signal.SIGSTOP)
    (tmp_path / "hold-ship").unlink()
    # It wakes with a result to store, while the last worker is in the middle of the run.
    last = await reaches("mail")
    frozen.send_signal(signal.SIGCONT)
    stop(frozen)
    (tmp_path / "hold-mail").unlink()
    result = await run.result()
    stop(last)

    assert (result.output, result.usage) == ("Shipped.", Usage(70, 7))
    assert results(result.history) == ["Reserved.", "ship done", "mail done"]
    counts = Counter(name for name, _ in steps(tmp_path))
    assert len(counts) == 11 and {name for name, count in counts.items() if count > 1} == {"reserve", "ship"}
    written = read_spans(tmp_path / ".traces")
    assert {span["traceId"] for span in written} == {request.trace_id}
    # The killed worker may not have written its last ones.
    names = Counter(span["name"] for span in written)
    assert 4 <= names["chat scripted"] <= 7 and names["execute_tool mail"] == 1 and names["execute_tool count"] <= 1


@pytest.mark.integration
async def test_a_worker_that_wakes_to_find_its_run_taken_cancels_its_tool(site, start_worker, postgres_url, tmp_path):
    frozen = start_worker()
    run = await site.start(shop.build_porter(postgres_url), context={"user": "ada"}, heartbeat_timeout=2)
    await eventually(lambda: ("carry", frozen.pid) in steps(tmp_path), 60)
    frozen.send_signal(signal.SIGSTOP)
    other = start_worker()
    await eventually(lambda: ("carry", other.pid) in steps(tmp_path), 60)
    frozen.send_signal(signal.SIGCONT)
    await eventually(lambda: ("drop", frozen.pid) in steps(tmp_path), 60)
    assert ("drop", other.pid) not in steps(tmp_path)
    await run.cancel()


@pytest.mark.integration
async def test_an_approval_after_every_worker_has_restarted_runs_its_tool_once(
    site, start_worker, postgres_url, tmp_path
):
    first = start_worker()
    run = await site.start(shop.build_desk(postgres_url), context={"user": "ada"})
    await site.paused(run)
    first.kill()
    start_worker()
    found = get_run(site.client, shop.build_desk(postgres_url), site.id, run.run_id)
    await found.decide({call.tool_use_id: True for call in await found.pending()})
    assert (await found.result()).output == "Refunded."
    assert [name for name, _ in steps(tmp_path)] == ["desk-0", "refund-ada", "desk-1"]


@pytest.mark.parametrize(
    ("middleware", "said"), [([], "no Conversation"), ([Conversation(MemoryStore())], "MemoryStore")]
)
async def test_an_agent_whose_record_no_other_process_can_read_is_refused(middleware, said):
    agent = Agent(ScriptedModel([]), middleware=middleware)
    with pytest.raises(ValueError, match=said):
        create_worker(None, [agent], task_queue="q")
    with pytest.raises(ValueError, match=said):
        await start_run(None, agent, "Go.", task_queue="q", conversation_id="c")


def test_mistakes_in_a_worker_are_named(tmp_path):
    def agent(**options):
        return Agent(ScriptedModel([]), middleware=[Conversation(DiskStore(tmp_path))], **options)

    for agents, deps, said in [
        ([agent(), agent()], None, "both named"),
        ([], None, "at least one"),
        (["shop"], None, "Agent itself"),
        ([agent(deps_type=dict)], None, "needs deps"),
        ([agent()], lambda: 1, r"takes \(context\)"),
    ]:
        with pytest.raises((TypeError, ValueError), match=said):
            create_worker(None, agents, task_queue="q", deps=deps)
    with pytest.raises((TypeError, ValueError), match="task_queue must be"):
        create_worker(None, [agent()], task_queue="")
    code = "import sys; sys.modules['temporalio'] = None; import spanwise.temporal"
    assert 'pip install "spanwise[temporal]"' in run_python(code, tmp_path, check=False).stderr


@pytest.mark.integration
async def test_mistakes_in_a_start_are_named_and_store_nothing(site):
    for options, said in [
        ({"context": object()}, "context .* must be JSON"),
        ({"run_id": ""}, "run_id must be"),
        ({"budget": 5}, "budget must be"),
        ({"input": 5}, "input must be"),
        ({"heartbeat_timeout": 0}, "at least 2"),
        ({"heartbeat_timeout": float("inf")}, "at most a day"),
    ]:
        with pytest.raises((TypeError, ValueError), match=said):
            await site.start(site.agent([]), **options)
    site.queue = ""
    with pytest.raises(Exception, match=r"(?i)task ?queue"):
        await site.start(site.agent([]))
    assert await site.beside_the_log() == {}


@pytest.mark.parametrize(
    ("store", "said"), [("MemoryStore()", "MemoryStore"), ("DiskStore('data')", "cannot be reached")]
)
def test_the_command_says_why_it_cannot_start(store, said, tmp_path):
    code = f"agent = Agent(ScriptedModel([]), middleware=[Conversation({store})])"
    (tmp_path / "app.py").write_text(f"from spanwise import *\nfrom spanwise.testing import *\n{code}")
    options = ["--temporal", f"127.0.0.1:{free_port()}", "--task-queue", "q"]
    command = [sys.executable, "-m", "spanwise", "worker", "app:agent", *options]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and said in done.stderr and "Traceback" not in done.stderr
