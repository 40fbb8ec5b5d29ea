"""Puts the app together."""

import asyncio
import logging
import sys
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, nullcontext
from typing import Annotated, Any, Literal

from fastapi import Depends, FastAPI, Header, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from spanwise.agent import Agent, Budget
from spanwise.middleware import Conversation
from spanwise.service import feedback
from spanwise.service.access import Access, Caller
from spanwise.service.default_store import default_folder, origin_of, serving_from
from spanwise.service.display import Display
from spanwise.service.guard import HEALTH_ROUTE, CorsForAllowedOrigins, Guard, HidePaths, read_origin
from spanwise.service.open_files import make_room_for
from spanwise.service.problems import DOCUMENTED, MEDIA_TYPE, log, to_response
from spanwise.service.protocols import ag_ui, chat, vercel
from spanwise.service.schemas import Health
from spanwise.service.service import Service
from spanwise.service.serving import MarkServing
from spanwise.service.settings import Settings
from spanwise.service.signals import Signals
from spanwise.stores import DiskStore, LockingStore, check_usable
from spanwise.tools.toolset import held_open
from spanwise.tracing import flush_tracing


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
    on_disconnect: Literal["cancel", "continue"] = "cancel",
    show_tools: bool | Callable[[str], object] = True,
    client_tools: bool = False,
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
        store: For conversations, unless the agent has its own `Conversation`. By default, a folder in `.spanwise/`
            that has the agent's name. An agent with no name gets one for the calling file, `owner` and `approver`.
        token: A bearer token that every request must carry.
        allowed_origins: Web pages that may call the service, such as "https://app.example".
        on_disconnect: What becomes of a run when the client that started it goes away. With "continue", a page that
            is reloaded can follow it again.
        show_tools: A flag, or a function of a tool's name. A client learns that a hidden tool was called, but never
            its arguments or results.
        client_tools: Whether the agent gets the tools that a Vercel or AG-UI client declares. That lets any caller
            put text of their own before the model, as a tool's description.
        budget: For each run.
        timeout: Seconds that one run may take.
        keep_alive: Seconds between the comments that keep a quiet stream open.
        max_body_bytes: The largest request.
        max_runs: How many runs may be in progress at once, and how many streams may follow them. The process's
            soft limit of open files is raised to fit them.
    """
    # A token that was read from a file often ends with a line break, which no header can carry.
    token = token and token.strip()
    if token == "":
        raise ValueError("The token must not be empty.")
    if isinstance(allowed_origins, str):
        raise ValueError(f"allowed_origins must be a list, as in [{allowed_origins!r}].")
    allowed_origins = [read_origin(origin) for origin in allowed_origins]
    limits = {"timeout": timeout, "keep_alive": keep_alive, "max_body_bytes": max_body_bytes, "max_runs": max_runs}
    for name, limit in limits.items():
        if not limit > 0:
            raise ValueError(f"{name} must be above 0.")
    if not isinstance(budget, Budget | None):
        raise TypeError("budget must be a Budget.")
    if on_disconnect not in ("cancel", "continue"):
        raise ValueError(f'on_disconnect must be "cancel" or "continue", not {on_disconnect!r}.')
    if not isinstance(client_tools, bool):
        raise TypeError("client_tools must be True or False.")
    if client_tools and show_tools is False:
        raise ValueError(
            "A client cannot run a hidden tool. With client_tools, make show_tools a function of the name."
        )
    access, display = Access(agent, deps, owner, approver, owner_deps), Display(agent, show_tools)
    if deps is None:
        # Raises TypeError for an agent that needs deps. A stream that nobody reads runs nothing.
        agent.stream()
    conversations = next((one for one in agent.middleware if isinstance(one, Conversation)), None)
    folder = None
    if conversations is None:
        if store is None:
            calling_file = sys._getframe(1).f_globals.get("__file__")
            folder = default_folder(agent.name, origin_of(calling_file, owner, approver))
            store = DiskStore(folder)
        conversations = Conversation(store, wait=10)
        agent = agent.with_middleware(conversations)
    elif store is not None:
        raise ValueError("The agent has its own Conversation middleware. Give the store there or here, not both.")

    # Every route runs all three dependencies, since any of them may be the application's authentication.
    async def caller(
        request: Request,
        response: Response,
        run_deps: Annotated[Any, Depends(deps or _nothing)],
        caller_id: Annotated[Any, Depends(owner or _nothing)],
        approver_id: Annotated[Any, Depends(approver if callable(approver) else _nothing)],
        idempotency_key: Annotated[str | None, Header(min_length=1, max_length=255)] = None,
    ) -> Caller:
        # The guard sends the headers that dependencies set, such as a session's cookie. FastAPI would drop them,
        # since our routes make their own responses.
        request.scope["state"]["dependency_headers"] = response.raw_headers
        return access.identify(caller_id, approver_id, run_deps, request.scope["state"], idempotency_key)

    settings = Settings(
        agent,
        conversations,
        Signals(conversations),
        access,
        display,
        budget,
        timeout,
        keep_alive,
        max_runs,
        cancels_on_disconnect=on_disconnect == "cancel",
        takes_client_tools=client_tools,
    )
    service = Service(settings, caller)
    make_room_for(max_runs)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with serving_from(folder, owner) if folder else nullcontext():
            await check_usable(conversations.store)
            async with agent:
                yield
                await service.close()
        await asyncio.to_thread(flush_tracing)

    app = FastAPI(
        title=agent.name,
        description=agent.description or "",
        lifespan=lifespan,
        redirect_slashes=False,
        # The guard traces requests. FastAPI's own telemetry would add health checks, and quote invalid bodies.
        telemetry={"tracing": False, "logs": False},
    )
    app.add_middleware(Guard, token, allowed_origins, max_body_bytes)
    if allowed_origins:
        methods, exposed = ["GET", "POST", "DELETE"], ["x-request-id", "x-conversation-id"]
        app.add_middleware(CorsForAllowedOrigins, allowed_origins, methods, ["*"], expose_headers=exposed)
    app.add_middleware(HidePaths, app.router)
    app.add_middleware(MarkServing)

    async def on_error(request: Request, error: Exception) -> Response:
        return to_response(error, request.scope["state"])

    for error_class in (RequestValidationError, HTTPException):
        app.add_exception_handler(error_class, on_error)

    for protocol in (chat, vercel, ag_ui):
        protocol.add_routes(app.router, service)
    feedback.add_routes(app.router, service)
    _add_health_route(app, agent)
    _correct_openapi(app, needs_token=token is not None)
    return app


def _add_health_route(app: FastAPI, agent: Agent[Any]) -> None:
    # The names of each toolset's tools, by its `id()`.
    listed: dict[int, list[str]] = {}

    @app.get(HEALTH_ROUTE, response_model_exclude_none=True, responses=DOCUMENTED)
    async def health(request: Request) -> Health:
        if not request.scope["state"]["authorized"]:
            return Health()
        for toolset in agent.toolsets:
            # Each is listed only once, since that may start a server.
            if id(toolset) in listed:
                continue
            try:
                async with held_open(toolset):
                    listed[id(toolset)] = [definition.name for definition in await toolset.list_tools()]
            except Exception as error:
                # Restarting this service would not bring that server back, so it is still healthy.
                log(logging.WARNING, "toolset_not_listed", error, request_id=request.scope["state"]["request_id"])
        tools = [tool.name for tool in agent.tools] + [name for names in listed.values() for name in names]
        return Health(models=[f"{model.provider}:{model.name}" for model in agent.models], tools=tools)


def _correct_openapi(app: FastAPI, *, needs_token: bool) -> None:
    """Add the guard's token and error format, which FastAPI cannot know of. It caches the document that we edit."""
    generate = app.openapi

    def openapi() -> dict[str, Any]:
        document = generate()
        for path, methods in document["paths"].items():
            for operation in methods.values():
                problem = operation["responses"].get("default", {})
                problem["content"] = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
                if needs_token and path != HEALTH_ROUTE:
                    operation["security"] = [{"token": []}]
        if needs_token:
            document["components"].setdefault("securitySchemes", {})["token"] = {"type": "http", "scheme": "bearer"}
        return document

    app.openapi = openapi  # type: ignore[method-assign]
