"""AG-UI: its one request, which also reloads and follows a thread."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Annotated, Any

from ag_ui.core import ContentPart, ResumeEntry, RunAgentInput, TextPart, ToolMessage, UserMessage
from fastapi import APIRouter, Depends
from pydantic import ValidationError
from starlette.responses import Response

from spanwise.errors import ToolError
from spanwise.items import ToolDef
from spanwise.service.access import Caller
from spanwise.service.asks import Ask
from spanwise.service.attachments import Attachment
from spanwise.service.problems import invalid
from spanwise.service.protocols.ag_ui_output import Events
from spanwise.service.responses import StreamedAnswer, documented_stream
from spanwise.service.schemas import Verdict
from spanwise.service.service import Service


def add_routes(router: APIRouter, service: Service) -> None:
    @router.post("/v1/ag-ui", **documented_stream("AG-UI events."))
    async def ag_ui_run(body: RunAgentInput, who: Annotated[Caller, Depends(service.caller)]) -> Response:
        """With no new message and no decision, this sends the thread's messages and follows its running answer."""
        settings, place = service.settings, await service.thread(who, body.thread_id)
        may_decide = settings.access.may_decide(who)
        ask = await service.only_what_waits(place, _to_ask(body))
        if ask.message or ask.approvals or ask.results:
            events = Events(body, may_decide=may_decide, has_earlier=not ask.message, supplied=ask.results)
            return StreamedAnswer(settings, place.id, service.start(who, place, ask), events)
        view = await service.view(place)
        if not view.running and not (view.is_unfinished and body.messages):
            events = Events(body, may_decide=may_decide)
            return Response("".join(events.as_it_stands(view.updates, view.pending)), media_type="text/event-stream")
        reading = service.follow(who, place) if view.running else service.start(who, place, ask)
        events = Events(body, may_decide=may_decide, stored=view.updates)
        return StreamedAnswer(settings, place.id, reading, events, is_follower=view.running)


def _to_ask(body: RunAgentInput) -> Ask:
    # A client may add its own instructions or notes after what was said.
    said = [message for message in body.messages if message.role in ("user", "assistant", "tool")]
    question = said.pop() if said and isinstance(said[-1], UserMessage) else None
    content = list(_content(question.content)) if isinstance(question, UserMessage) else []
    if question and not (content and 0 < len(question.id) <= 255):
        raise invalid("A message needs text or a file, and an id of 1 to 255 characters.")
    last_turn = takewhile(lambda message: message.role != "user", reversed(said))
    results = {message.tool_call_id: _result(message) for message in last_turn if isinstance(message, ToolMessage)}
    verdicts = {entry.interrupt_id: _verdict(entry) for entry in body.resume or ()}
    approvals = {call_id: verdict for call_id, verdict in verdicts.items() if verdict}
    tools = [ToolDef(tool.name, tool.description, tool.parameters or {}) for tool in body.tools or ()]
    message_ids = [message.id for message in (*said, question) if message]
    return Ask(content, approvals, results, tools).with_history(message_ids)


def _content(content: str | Sequence[ContentPart]) -> Iterator[str | Attachment]:
    for part in [TextPart(text=content)] if isinstance(content, str) else content:
        if isinstance(part, TextPart):
            if part.text.strip():
                yield part.text
        elif part.source.type == "file":
            raise invalid("A file must be sent as data or as a URL, and not as a provider's handle.")
        else:
            prefix = "data:;base64," if part.source.type == "data" else ""
            yield Attachment(part.source.mime_type, prefix + part.source.value)


def _result(message: ToolMessage) -> Any:
    if message.error:
        return ToolError(message.error)
    if isinstance(message.content, str):
        return message.content
    parts = list(_content(message.content))
    # Only a result that has files is a list, since a list of texts would reach the model as JSON.
    return parts if any(isinstance(part, Attachment) for part in parts) else "\n".join(map(str, parts))


def _verdict(entry: ResumeEntry) -> Verdict | None:
    """None for an entry with no payload, by which a client asks whether an approver has decided."""
    if entry.status == "cancelled":
        return Verdict(approved=False)
    if entry.payload is None:
        return None
    fields = dict(entry.payload) if isinstance(entry.payload, dict) else {"approved": entry.payload}
    if "editedArgs" in fields:
        fields["arguments"] = fields.pop("editedArgs")
    try:
        return Verdict.model_validate(fields)
    except ValidationError:
        raise invalid(
            'A payload is {"approved": true}, with "editedArgs" if any, or {"approved": false}, with a "reason" if any.'
        ) from None
