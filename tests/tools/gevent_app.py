"""A WSGI application that runs an agent for each request. gunicorn imports it, before or after gevent's patching."""

import asyncio
import json
import os
import time

from spanwise import Agent, Conversation, DiskStore, RunContext, configure_tracing, models

configure_tracing()
model = models.chat_completions_model("any", base_url=os.environ["MODEL_URL"])
inner = Agent(model, name="inner")


def sees_a_loop():
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def consult(ctx: RunContext[str]) -> str:
    time.sleep(0.01)
    # Django's ORM refuses to work where it finds a running loop.
    assert not sees_a_loop()
    return inner.run_sync(f"inner {ctx.deps}").output


agent = Agent(model, name="outer", tools=[consult], middleware=[Conversation(DiskStore("store"))])
if os.environ.get("WARM_UP"):
    inner.run_sync("inner warm-up")


def app(environ, start_response):
    user = environ["PATH_INFO"].strip("/")
    answer = {"sees_a_loop": sees_a_loop()}
    if user != "ping":
        result = agent.run_sync(f"outer {user}", deps=user, conversation_id=user)
        answer |= {"output": result.output, "trace_id": result.trace_id}
    start_response("200 OK", [("Content-Type", "application/json")])
    return [json.dumps(answer).encode()]
