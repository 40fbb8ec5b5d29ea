"""A FastAPI service that has its own OpenTelemetry set-up. Run: uvicorn examples.existing_service:app"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import FastAPI, Header
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter

from spanwise import Agent, RunContext
from spanwise.service import create_app

# spanwise needs no set-up of its own: its spans join this provider, under the request's span.
provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(ConsoleSpanExporter(), schedule_delay_millis=500))
trace.set_tracer_provider(provider)


def current_user(x_user: Annotated[str, Header()]) -> str:
    """Stands in for the service's own authentication."""
    return x_user


def my_orders(ctx: RunContext[str]) -> list[str]:
    """List the user's orders."""
    return [f"tea for {ctx.deps}"]


agent = Agent("openai:gpt-5.4-mini", name="support", tools=[my_orders])
chat = create_app(agent, deps=current_user, owner=current_user, on_disconnect="continue")


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    # A mounted app gets no start-up or shutdown of its own, so the site lends it one.
    async with chat.router.lifespan_context(chat):
        yield


app = FastAPI(lifespan=lifespan)
app.mount("/agent", chat)
