"""The service that the JavaScript clients, and the replicas, are tested against.

A message names a scene. `uvicorn --factory tests.service.clients.shop:site` serves it, on the store that STORE names.
"""

import asyncio
import os
from pathlib import Path

from fastapi import FastAPI

from spanwise import (
    Agent,
    File,
    MemoryStore,
    ModelFailure,
    PostgresStore,
    RedisStore,
    RetryStrategy,
    RunContext,
    ToolError,
    external_tool,
    tool,
)
from spanwise.service import create_app
from spanwise.testing import Reply, ScriptedModel, call
from tests.service.people import current_user, supervisor


async def stock(ctx: RunContext[None], product: str):
    ctx.progress("Counting.")
    if product != "tea":
        raise ToolError(f"We sell no {product}.")
    return ["4 boxes", File.from_bytes(b"picture", "image/png")]


def vault(code: str):
    return code


@tool(needs_approval=True)
def refund(euros: int):
    with Path("refunds").open("a") as ledger:
        ledger.write(f"{euros}\n")
    return f"Refunded {euros}."


@tool(idempotent=True)
async def wait(until: str):
    """Ends when the test makes this file."""
    while not Path(until).exists():
        await asyncio.sleep(0.02)
    return "Waited."


def play(request):
    question = next(item for item in reversed(request.messages) if item.type == "input_text")
    scene, _, argument = question.content.partition(" ")
    if request.messages[-1].type.startswith("tool_result"):
        turn = request.messages[max(at for at, item in enumerate(request.messages) if item is question) :]
        results = " ".join(item.content for item in turn if item.type == "tool_result_text")
        return ModelFailure("auth") if scene == "outage" else f"Results: {results}"
    files = [item.kind for item in request.messages if item.type == "input_file"]
    return {
        "tools": Reply("Looking.", [call("stock", product="tea"), call("stock", product="gin")], reasoning="Hm."),
        "hidden": call("vault", code="hunter2"),
        "refund": call("refund", euros=5),
        "delegate": call("clerk", input="refund"),
        "locate": call("locate"),
        "both": [call("locate"), call("refund", euros=5)],
        "theme": call("theme", colour="green"),
        "handoff": call("transfer_to_billing"),
        "wait": Reply("One moment.", [call("wait", until=argument)], reasoning="Hm."),
        "outage": call("stock", product="tea"),
    }.get(scene, f"Seen {len(request.messages)} {' '.join(files)}".strip())


def unreliable(request):
    if request.messages[-1].content == "failover":
        return Reply("A false start", [call("stock", product="tea")], "A false thought", error=ModelFailure("auth"))
    return play(request)


def shared_store(url):
    store_class = RedisStore if url.startswith("redis") else PostgresStore
    return store_class(url, lease=2)


def site():
    store = shared_store(os.environ["STORE"]) if "STORE" in os.environ else MemoryStore()
    clerk = Agent(ScriptedModel(play), name="clerk", tools=[refund])
    agent = Agent(
        [ScriptedModel(unreliable), ScriptedModel(play)],
        tools=[stock, vault, refund, wait, external_tool("locate", "Where the user is.", {}), clerk.as_tool()],
        handoffs=[Agent(ScriptedModel(lambda request: "Billing here."), name="billing")],
        retry_strategy=RetryStrategy(cooldown=0),
    )
    options = {"store": store, "on_disconnect": "continue", "client_tools": True, "show_tools": "vault".__ne__}
    app = FastAPI()
    app.mount("/open", create_app(agent, approver="caller", **options))
    app.mount("/supervised", create_app(agent, owner=current_user, approver=supervisor, **options))
    return app
