"""The users, agents and requests that the service's tests share."""

import asyncio
import json
import uuid

from fastapi import Header

from spanwise import Agent, RunContext, external_tool, tool
from spanwise.testing import ScriptedModel, call


def current_user(x_user: str = Header()):
    return x_user


def supervisor(x_user: str = Header()):
    return x_user if x_user.startswith("boss") else None


def obedient(request):
    """Makes the call that the message spells out, and then repeats its result."""
    last = request.messages[-1]
    if last.content == "Hi" or last.type != "input_text":
        return last.content
    name, _, arguments = last.content.partition(" ")
    return call(name, **json.loads(arguments or "{}"))


def speaker(client):
    def say(user, message=None, path="/v1/chat", key=None, **body):
        headers = {"x-user": user} | ({"idempotency-key": key} if key else {})
        return client.post(path, json={"message": message, **body}, headers=headers)

    return say


def desk(paid, *middleware, model=None, tools=()):
    @tool(needs_approval=True)
    async def refund(ctx: RunContext[str], amount: int):
        paid.append((amount, ctx.deps, ctx.owner))
        return "refunded"

    locate = external_tool("locate", "Where the user is.", {})
    return Agent(ScriptedModel(model or obedient), name="desk", tools=[refund, locate, *tools], middleware=middleware)


class Work:
    """A tool, `work`, that runs until the test lets it end."""

    def __init__(self, **options):
        self.begun, self.may_end, self.runs = asyncio.Event(), asyncio.Event(), 0

        @tool(**options)
        async def work():
            self.runs += 1
            self.begun.set()
            await self.may_end.wait()
            return "worked"

        self.tool = work


def new_id():
    return str(uuid.uuid4())
