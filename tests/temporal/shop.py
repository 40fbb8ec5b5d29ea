"""An agent for worker processes. Each step is noted in the file `steps`, and waits while a file `hold-STEP` exists."""

import asyncio
import os
import time
from pathlib import Path

from spanwise import Agent, Conversation, PostgresStore, RunContext, Usage, tool
from spanwise.testing import Reply, ScriptedModel, call


def step(name):
    with open("steps", "a") as steps:
        steps.write(f"{name} {os.getpid()}\n")
    while Path(f"hold-{name}").exists():
        time.sleep(0.01)
    return f"{name} done"


def model(name, *replies):
    def answer(request):
        turn = sum(item.type == "tool_use" for item in request.messages)
        step(f"{name}-{turn}")
        reply = replies[turn]
        return Reply(reply, usage=Usage(10, 1)) if isinstance(reply, str) else Reply(calls=[reply], usage=Usage(10, 1))

    return ScriptedModel(answer)


def work(name, **options):
    return tool(name=name, **options)(lambda: step(name))


def build(url):
    tools = [work("count"), work("reserve", idempotent=True)]
    stock = Agent(model("stock", call("count"), call("reserve"), "Reserved."), name="stock", tools=tools)
    return Agent(
        model("shop", call("stock", input="Reserve it."), call("ship"), call("mail"), "Shipped."),
        name="shop",
        tools=[stock.as_tool(), work("ship", idempotent=True), work("mail")],
        middleware=[Conversation(PostgresStore(url, lease=float(os.environ.get("LEASE", 1))))],
    )


def build_desk(url):
    @tool(needs_approval=True)
    def refund(ctx: RunContext) -> str:
        return step(f"refund-{ctx.deps.name}")

    middleware = [Conversation(PostgresStore(url))]
    return Agent(model("desk", call("refund"), "Refunded."), name="desk", tools=[refund], middleware=middleware)


def build_porter(url):
    @tool(idempotent=True)
    async def carry():
        try:
            step("carry")
            await asyncio.Event().wait()
        finally:
            step("drop")

    middleware = [Conversation(PostgresStore(url, lease=1))]
    return Agent(model("porter", call("carry")), name="porter", tools=[carry], middleware=middleware)


def deps(context):
    return Path(context["user"])


if url := os.environ.get("SHOP_URL"):
    agent, desk, porter = build(url), build_desk(url), build_porter(url)
