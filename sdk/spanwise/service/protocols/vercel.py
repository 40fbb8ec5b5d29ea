"""The Vercel AI SDK's `useChat`: its requests, and its UI message stream."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query
from pydantic import BaseModel, Field, StrictBool, TypeAdapter, ValidationError
from starlette.responses import Response

from spanwise.errors import ToolError
from spanwise.items import ToolDef, to_json
from spanwise.service.access import Caller
from spanwise.service.asks import Ask
from spanwise.service.attachments import Attachment
from spanwise.service.problems import DOCUMENTED, invalid
from spanwise.service.protocols.vercel_output import Chunks, to_ui_messages
from spanwise.service.responses import StreamedAnswer, documented_stream
from spanwise.service.schemas import Verdict
from spanwise.service.service import Service

_HEADERS = {"x-vercel-ai-ui-message-stream": "v1"}
_CHUNKS = documented_stream("The AI SDK's UI message stream.")
_Version = Annotated[int, Query(ge=6, description="The client's major version. From 7 on, it can erase text.")]


class UiApproval(BaseModel):
    approved: StrictBool | None = None
    reason: str | None = None


class UiPart(BaseModel):
    """The fields that the service reads, of any kind of part."""

    type: str
    text: str = ""
    url: str = ""
    media_type: str | None = Field(None, alias="mediaType")
    tool_call_id: str | None = Field(None, alias="toolCallId")
    provider_executed: bool | None = Field(None, alias="providerExecuted")
    state: str | None = None
    approval: UiApproval | None = None
    output: Any = None
    error_text: str | None = Field(None, alias="errorText")


class UiMessage(BaseModel):
    id: str = Field(min_length=1, max_length=255)
    role: Literal["system", "user", "assistant"]
    parts: list[UiPart]


class UiTool(BaseModel):
    description: str = ""
    parameters: dict[str, Any] = {}


_TOOLS = TypeAdapter(dict[str, UiTool])


class VercelRequest(BaseModel):
    """Other fields are the application's own, for its dependencies to read."""

    id: str = Field(min_length=1, max_length=255)
    messages: list[UiMessage] = Field(min_length=1, description="Only the last message, and decisions, are taken.")
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = Field(None, alias="messageId")
    tools: Any = Field(None, description="With `client_tools`: by name, each tool's `description` and `parameters`.")


def add_routes(router: APIRouter, service: Service) -> None:
    @router.post("/v1/vercel", **_CHUNKS)
    async def vercel_chat(
        body: VercelRequest, who: Annotated[Caller, Depends(service.caller)], ai: _Version = 6
    ) -> Response:
        place = await service.thread(who, body.id)
        posted = _to_ask(body, with_tools=service.settings.takes_client_tools)
        ask = await service.only_what_waits(place, posted)
        if not (ask.message or ask.approvals or ask.results):
            # Someone else has decided these calls, and the client must hear that its own decision came too late.
            ask = replace(ask, approvals=posted.approvals)
        last = body.messages[-1]
        chunks = Chunks(
            can_erase=ai >= 7,
            may_decide=service.settings.access.may_decide(who),
            continued=None if ask.message else {part.tool_call_id for part in last.parts if part.tool_call_id},
            denied={call_id for call_id, verdict in ask.approvals.items() if not verdict.approved},
        )
        return StreamedAnswer(service.settings, place.id, service.start(who, place, ask), chunks, _HEADERS)

    # A chat's id may hold a slash.
    @router.get("/v1/vercel/{id:path}/stream", **_CHUNKS)
    async def vercel_resume(id: str, who: Annotated[Caller, Depends(service.caller)], ai: _Version = 6) -> Response:
        """The running answer from its start, or 204 if there is none."""
        place = await service.thread(who, id)
        if not await service.is_running(place):
            return Response(status_code=204)
        chunks = Chunks(can_erase=ai >= 7, may_decide=service.settings.access.may_decide(who))
        reading = service.follow(who, place)
        return StreamedAnswer(service.settings, place.id, reading, chunks, _HEADERS, is_follower=True)

    @router.get("/v1/vercel/{id:path}", responses=DOCUMENTED)
    async def vercel_messages(id: str, who: Annotated[Caller, Depends(service.caller)]) -> Response:
        """`messages` for `useChat`, and whether an answer is `running`. A chat that has not begun has none."""
        view = await service.view(await service.thread(who, id))
        # While a run goes on, its stream is what brings the calls that wait.
        pending = [] if view.running else view.pending
        messages = to_ui_messages(view.updates, pending, may_decide=service.settings.access.may_decide(who))
        return Response(to_json({"messages": messages, "running": view.running}), media_type="application/json")


def _to_ask(body: VercelRequest, *, with_tools: bool) -> Ask:
    last = body.messages[-1]
    if last.role == "system":
        raise invalid("The last message must be the user's. A client cannot give instructions.")
    approvals: dict[str, Verdict] = {}
    results: dict[str, Any] = {}
    for part in _latest_answer(body.messages):
        if part.tool_call_id is None:
            continue
        if part.state == "approval-responded" and part.approval and part.approval.approved is not None:
            reason = None if part.approval.approved else part.approval.reason
            approvals[part.tool_call_id] = Verdict(approved=part.approval.approved, reason=reason)
        elif part.state == "output-available" and not part.provider_executed:
            results[part.tool_call_id] = part.output
        elif part.state == "output-error" and not part.provider_executed:
            results[part.tool_call_id] = ToolError(part.error_text or "The tool failed.")
    content = list(_content(last)) if last.role == "user" else []
    if last.role == "user" and not content:
        raise invalid("The message has no text and no file.")
    replaces = body.trigger == "regenerate-message" or body.message_id == last.id
    ask = Ask(content, approvals, results, _to_tools(body.tools) if with_tools else ())
    return ask.with_history([message.id for message in body.messages], replaces=replaces)


def _latest_answer(messages: list[UiMessage]) -> list[UiPart]:
    """The parts of the assistant's message that ends the history, or that the user's new message follows."""
    earlier = messages[:-1] if messages[-1].role == "user" else messages
    return earlier[-1].parts if earlier and earlier[-1].role == "assistant" else []


def _content(message: UiMessage) -> Iterator[str | Attachment]:
    for part in message.parts:
        if part.type == "file":
            yield Attachment(part.media_type, part.url)
        elif part.type == "text" and part.text.strip():
            yield part.text


def _to_tools(declared: Any) -> list[ToolDef]:
    try:
        tools = _TOOLS.validate_python(declared or {})
    except ValidationError:
        raise invalid("tools must give each tool's description and parameters, by its name.") from None
    return [ToolDef(name, tool.description, tool.parameters) for name, tool in tools.items()]
