"""A run that may be any user's gets neither the shared files nor a guessed owner."""

import asyncio
import contextvars
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import httpx
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from spanwise import Agent, AgentError, McpTools, MemoryStore, RunContext, file_tools, task_tools
from spanwise.service import create_app
from spanwise.testing import ScriptedModel, call
from tests.service.people import current_user, obedient, speaker
from tests.support.middleware import hook
from tests.tools.mcp_servers import Site, serving

WRITE, READ = 'write_file {"path": "diary", "content": "dear diary"}', 'read_file {"path": "diary"}'


def clerk(store, scope=None, **options):
    tools = [file_tools(store, scope=scope), task_tools(store, scope=scope)]
    return Agent(ScriptedModel(obedient), tools=tools, **options)


def delegating(ask, **options):
    def answer(request):
        last = request.messages[-1]
        return call(ask.__name__, task=last.content) if last.type == "input_text" else last.content

    return Agent(ScriptedModel(answer), tools=[ask], **options)


def service(ask):
    return create_app(delegating(ask), current_user, owner=current_user, store=MemoryStore())


def owned_by(owner):
    return hook("before_agent", lambda ctx: setattr(ctx, "owner", owner))


@asynccontextmanager
async def chatting(app):
    """Yields a function of a user and a message, which gives the answer."""
    app.release = asyncio.Event()
    async with serving(app) as url, httpx.AsyncClient(base_url=url.removesuffix("/mcp"), timeout=30) as client:

        async def say(user, message):
            return (await speaker(client)(user, message)).json()["answer"]

        yield say


def in_a_pool(agent):
    def ask(ctx: RunContext, task: str):
        with ThreadPoolExecutor() as pool:
            return pool.submit(agent.run_sync, task, deps=ctx.deps).result().output

    return ask


def in_an_executor(agent):
    async def ask(task: str):
        return (await asyncio.get_running_loop().run_in_executor(None, agent.run_sync, task)).output

    return ask


def in_a_pool_with_the_context(agent):
    def ask(task: str):
        with ThreadPoolExecutor() as pool:
            return pool.submit(contextvars.copy_context().run, agent.run_sync, task).result().output

    return ask


def gathered_in_a_thread(agent):
    async def ask(task: str):
        (result,) = await asyncio.gather(asyncio.to_thread(agent.run_sync, task))
        return result.output

    return ask


@pytest.fixture
async def in_a_worker():
    """Runs an agent in a queue's worker, which the first call starts."""
    jobs, workers = asyncio.Queue(), []

    async def work(agent):
        while True:
            task, answer = await jobs.get()
            answer.set_result((await agent.run(task)).output)

    def make_tool(agent):
        async def ask(task: str):
            if not workers:
                workers.append(asyncio.create_task(work(agent)))
            jobs.put_nowait((task, answer := asyncio.Future()))
            return await answer

        return ask

    yield make_tool
    workers[0].cancel()


@pytest.mark.parametrize("way", [in_a_pool, in_an_executor])
async def test_a_run_that_has_lost_its_owner_is_refused_files_and_tasks(way, caplog):
    async with chatting(service(way(clerk(store := MemoryStore())))) as say:
        for message in (WRITE, READ, "list_files", 'create_task {"title": "diary"}', "list_tasks"):
            assert "scope=" in await say("ada", message)
    assert await store.list_keys() == [] and "owner of this run is unknown" in caplog.text


@pytest.mark.parametrize(
    ("way", "scope"),
    [(in_a_pool, lambda ctx: ctx.deps), (in_a_pool_with_the_context, None), (gathered_in_a_thread, None)],
)
async def test_a_scope_or_the_callers_context_keeps_files_private_in_a_thread(way, scope):
    async with chatting(service(way(clerk(MemoryStore(), scope)))) as say:
        await say("ada", WRITE)
        assert await say("ada", READ) == "dear diary" and "There is no file" in await say("bob", READ)


async def test_a_worker_does_not_keep_its_first_caller_as_the_owner(in_a_worker):
    async with chatting(service(in_a_worker(clerk(MemoryStore())))) as say:
        await say("ada", WRITE)
        assert "scope=" in await say("bob", READ)


async def test_an_inherited_owner_ends_with_the_call_even_if_the_run_goes_on(in_a_worker):
    ask = in_a_worker(clerk(MemoryStore()))
    has_written, may_end = asyncio.Event(), asyncio.Event()

    async def wait():
        has_written.set()
        await may_end.wait()

    model = ScriptedModel([call("ask", task=WRITE), call("wait"), "Done."])
    adas = asyncio.create_task(Agent(model, tools=[ask, wait], middleware=[owned_by("ada")]).run("Go."))
    await has_written.wait()
    bobs = await delegating(ask, middleware=[owned_by("bob")]).run(READ)
    may_end.set()
    await adas
    assert "scope=" in bobs.output


async def test_a_job_beside_the_service_says_whose_files_it_wants():
    store = MemoryStore()
    async with chatting(create_app(clerk(store), owner=current_user, store=MemoryStore())) as say:
        assert "scope=" in (await clerk(store).run(WRITE)).output
        assert "Wrote" in (await clerk(store, "shared").run(WRITE)).output
        await clerk(store, middleware=[owned_by("ada")]).run(WRITE)
        assert await say("ada", READ) == "dear diary" and "There is no file" in await say("bob", READ)
    assert (await clerk(store).run(READ)).output == "dear diary"


async def test_only_reading_an_unknown_owner_is_refused():
    class Own(RunContext):
        pass

    def whose(ctx: Own):
        return ctx.owner

    def describe(ctx: RunContext):
        return repr(ctx)

    site = Site()
    agent = Agent(ScriptedModel(obedient), tools=[whose, describe])
    async with chatting(service(in_a_pool(agent))) as say, serving(site) as url:
        assert "is unknown" in await say("ada", "whose") and "deps='ada'" in await say("ada", "describe")
        toolset = McpTools(url, headers=lambda ctx: {"x-user": f"{ctx.owner}"})
        with pytest.raises(AgentError, match="owner of this run is unknown"):
            await Agent(ScriptedModel(obedient), tools=[toolset]).run('work {"number": 1}')
    assert site.session_ids == []


def test_a_mounted_service_counts_between_requests_and_until_its_server_stops():
    agent, site = clerk(MemoryStore()), FastAPI()
    site.mount("/agent", service(in_a_pool(agent)))
    with TestClient(site) as client:
        assert "scope=" in speaker(client)("ada", WRITE, "/agent/v1/chat").json()["answer"]
        assert "scope=" in agent.run_sync(WRITE).output
    assert "Wrote" in agent.run_sync(WRITE).output


async def test_a_service_that_is_called_without_a_server_counts_only_during_a_request():
    agent = clerk(MemoryStore())
    transport = httpx.ASGITransport(service(in_a_pool(agent)))
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
        assert "scope=" in (await speaker(client)("ada", WRITE)).json()["answer"]
    assert "Wrote" in (await agent.run(WRITE)).output
