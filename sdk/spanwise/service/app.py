"""The routes."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from sse_starlette import EventSourceResponse
from starlette.exceptions import HTTPException
from starlette.responses import Response

from spanwise.agent import Agent, Budget
from spanwise.conversation_ids import new_secret_id
from spanwise.core.model_calls import label
from spanwise.middleware import Conversation
from spanwise.service.access import CALLER, Access
from spanwise.service.exchange import Exchange
from spanwise.service.gate import Gate
from spanwise.service.guard import Guard
from spanwise.service.problems import MEDIA_TYPE, to_response
from spanwise.service.schemas import ChatRequest, ChatResponse, Health, Problem
from spanwise.stores import DiskStore, LockingStore, check_usable
from spanwise.tools.toolset import held_open
from spanwise.tracing import flush_tracing
from spanwise.tracing.run_spans import hiding_attributes

DEFAULT_STORE = ".spanwise"
_STREAM_DESCRIPTION = "Frames: `token`, `tool_call`, `tool_result` and `discard`, then one `done` or `error`."


async def _nothing() -> None:
    return None


def create_app(
    agent: Agent[Any],
    deps: Callable[..., Any] | None = None,
    *,
    owner: Callable[..., Any] | None = None,
    approver: Callable[..., Any] | Literal["caller"] | None = None,
    owner_deps: Callable[[str], Any] | None = None,
    store: LockingStore | None = None,
    token: str | None = None,
    allowed_origins: Collection[str] = (),
    budget: Budget | None = None,
    timeout: float = 600,
    keep_alive: float = 15,
    max_body_bytes: int = 1_000_000,
    max_runs: int = 1000,
) -> FastAPI:
    """An agent as a FastAPI app, to run with uvicorn or to mount in an app of your own.

    Args:
        deps: A FastAPI dependency, whose value becomes each run's deps.
        owner: A dependency that gives the caller's id. Only they can then continue their conversations.
        approver: Who decides calls that need approval: a dependency that gives an approver's id or None, or "caller"
            for the client that chats. An agent that can ask for approval needs it.
        owner_deps: A function of an owner's id, sync or async. It gives the deps of a run that an approver continues
            in that owner's conversation, which must not go on with the approver's own.
        store: For conversations, unless the agent has its own `Conversation`. By default, the folder `.spanwise/`.
        token: A bearer token that every request must carry.
        allowed_origins: Web pages that may call the service, such as "https://app.example".
        budget: For each run.
        timeout: Seconds that one run may take.
        keep_alive: Seconds between the comments that keep a quiet stream open.
        max_body_bytes: The largest request.
        max_runs: How many runs may be in progress at once.
    """
    if token == "" or isinstance(allowed_origins, str) or "*" in allowed_origins:
        raise ValueError("The token must not be empty, and allowed origins must be listed one by one, without *.")
    limits = {"timeout": timeout, "keep_alive": keep_alive, "max_body_bytes": max_body_bytes, "max_runs": max_runs}
    for name, limit in limits.items():
        if not limit > 0:
            raise ValueError(f"{name} must be above 0.")
    if not isinstance(budget, Budget | None):
        raise TypeError("budget must be a Budget.")
    access = Access(agent, deps, owner, approver, owner_deps)
    conversations = next((one for one in agent.middleware if isinstance(one, Conversation)), None)
    if conversations is None:
        conversations = Conversation(_default_store() if store is None else store, wait=10)
        agent = agent.with_middleware(conversations)
    elif store is not None:
        raise ValueError("The agent has its own Conversation middleware. Give the store there or here, not both.")

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        await check_usable(conversations.store)
        async with agent:
            yield
        await asyncio.to_thread(flush_tracing)

    app = FastAPI(
        title=agent.name,
        description=agent.description or "",
        lifespan=lifespan,
        redirect_slashes=False,
        # The guard traces runs. FastAPI's own telemetry would add health checks, and quote invalid bodies.
        telemetry={"tracing": False, "logs": False},
    )
    app.add_middleware(Guard, token, allowed_origins, max_body_bytes, max_runs)
    if allowed_origins:
        exposed = ["x-request-id", "x-conversation-id"]
        app.add_middleware(CORSMiddleware, list(allowed_origins), ["GET", "POST"], ["*"], expose_headers=exposed)

    async def on_error(request: Request, error: Exception) -> Response:
        return to_response(error, request.scope["state"])

    for error_class in (RequestValidationError, HTTPException):
        app.add_exception_handler(error_class, on_error)

    async def begin(
        body: ChatRequest,
        request: Request,
        run_deps: Annotated[Any, Depends(deps or _nothing)],
        caller: Annotated[Any, Depends(owner or _nothing)],
        approver_id: Annotated[Any, Depends(approver if callable(approver) else _nothing)],
    ) -> Exchange:
        who = access.identify(caller, approver_id, run_deps)
        decisions = access.decisions(who, body)
        conversation_id = body.conversation_id
        if conversation_id is None:
            conversation_id, whose = new_secret_id(), who.id
            await conversations.claim(conversation_id, whose)
        else:
            whose = access.require_entry(who, await conversations.owner(conversation_id), body)
        state = request.scope["state"]
        state["conversation_id"] = conversation_id
        gate = Gate(whose, body.message is not None, list(body.results), message_overrules=approver == CALLER)
        stream = agent.with_middleware(gate, after=conversations).stream(
            body.message or (),
            deps=await access.deps_in(whose, who),
            conversation_id=conversation_id,
            approvals=decisions,
            budget=budget,
            attributes=hiding_attributes(conversation_id),
        )
        exchange = Exchange(agent, stream, gate, state, timeout)
        await exchange.admit()
        return exchange

    problems: dict[int | str, Any] = {"default": {"description": "A problem", "model": Problem}}

    @app.post("/v1/chat", responses=problems)
    async def chat(request: Request, exchange: Annotated[Exchange, Depends(begin)]) -> ChatResponse:
        return await exchange.respond(request.receive)

    frames = {"description": _STREAM_DESCRIPTION, "content": {"text/event-stream": {"schema": {"type": "string"}}}}

    @app.post("/v1/chat/stream", response_class=Response, responses={200: frames} | problems)
    async def chat_stream(request: Request, exchange: Annotated[Exchange, Depends(begin)]) -> Response:
        # In a header, so that a client which is cut off can still go on with the conversation.
        headers = {"x-conversation-id": request.scope["state"]["conversation_id"]}
        return EventSourceResponse(
            exchange.frames(),
            headers=headers,
            ping=keep_alive,
            sep="\n",
            shutdown_grace_period=timeout,
            send_timeout=timeout,
        )

    listed: dict[int, list[str]] = {}

    @app.get("/healthz", response_model_exclude_none=True, responses=problems)
    async def health(request: Request) -> Health:
        if not request.scope["state"]["authorized"]:
            return Health()
        for toolset in agent.toolsets:
            # Once, since listing may start a server.
            if id(toolset) not in listed:
                async with held_open(toolset):
                    listed[id(toolset)] = [definition.name for definition in await toolset.list_tools()]
        tools = [tool.name for tool in agent.tools] + [name for names in listed.values() for name in names]
        return Health(models=list(map(label, agent.models)), tools=tools)

    _correct_openapi(app, needs_token=token is not None)
    return app


def _default_store() -> DiskStore:
    """Made now, so that a folder which cannot be written is refused even in a mounted app, which has no start-up."""
    folder = Path(DEFAULT_STORE).absolute()
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        (folder / ".gitignore").write_text("*\n")
    except OSError as error:
        raise ValueError(f"Conversations cannot be kept in {folder}: {error.strerror}. Give another store.") from None
    return DiskStore(folder)


def _correct_openapi(app: FastAPI, *, needs_token: bool) -> None:
    """FastAPI cannot know what the guard does. It keeps the document that it returns, so edits to it last."""
    generate = app.openapi

    def openapi() -> dict[str, Any]:
        document = generate()
        for path, methods in document["paths"].items():
            for operation in methods.values():
                problem = operation["responses"].get("default", {})
                problem["content"] = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
                if needs_token and path != "/healthz":
                    operation["security"] = [{"token": []}]
        if needs_token:
            document["components"].setdefault("securitySchemes", {})["token"] = {"type": "http", "scheme": "bearer"}
        return document

    app.openapi = openapi  # type: ignore[method-assign]
