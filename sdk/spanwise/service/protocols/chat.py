"""The service's own protocol: chat, conversations and approvals."""

from collections.abc import Iterator
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request
from starlette.responses import Response

from spanwise.items import InputFile, InputText, to_json
from spanwise.service.access import Caller, Place
from spanwise.service.asks import Ask
from spanwise.service.problems import DOCUMENTED, as_json
from spanwise.service.responses import StreamedAnswer, documented_stream, whole_answer
from spanwise.service.schemas import (
    Approvals,
    ChatRequest,
    ChatResponse,
    ConversationState,
    Message,
    ShownCall,
    ShownFile,
    Source,
    Verdict,
)
from spanwise.service.service import Service
from spanwise.service.updates import (
    Asked,
    Called,
    Cited,
    Discarded,
    Failed,
    Finished,
    HandedOff,
    Opened,
    Progressed,
    Returned,
    Step,
    Text,
    Update,
)

_FRAMES = documented_stream(
    "Frames: `token`, `tool_call`, `tool_progress`, `tool_result`, `handoff` and `discard`, then one `done` or `error`."
)


def add_routes(router: APIRouter, service: Service) -> None:
    async def read_request(who: Caller, body: ChatRequest) -> tuple[Place, Ask]:
        approvals = {
            call_id: given if isinstance(given, Verdict) else Verdict(approved=given)
            for call_id, given in body.approvals.items()
        }
        ask = Ask([] if body.message is None else [body.message], approvals, body.results)
        if body.conversation_id is None:
            return service.new_conversation(who), ask
        only_to_decide = bool(approvals) and body.message is None and not body.results
        return await service.find(who, body.conversation_id, only_to_decide=only_to_decide), ask

    @router.post("/v1/chat", responses=DOCUMENTED)
    async def chat(
        body: ChatRequest, request: Request, who: Annotated[Caller, Depends(service.caller)]
    ) -> ChatResponse:
        place, ask = await read_request(who, body)
        return await whole_answer(service.start(who, place, ask), request.receive)

    @router.post("/v1/chat/stream", **_FRAMES)
    async def chat_stream(body: ChatRequest, who: Annotated[Caller, Depends(service.caller)]) -> Response:
        place, ask = await read_request(who, body)
        return StreamedAnswer(service.settings, place.id, service.start(who, place, ask), _Frames(whole_turn=False))

    @router.get("/v1/conversations/{id}", responses=DOCUMENTED)
    async def conversation(id: str, who: Annotated[Caller, Depends(service.caller)]) -> ConversationState:
        place = await service.find(who, id)
        view = await service.view(place)
        messages = _to_messages(view.updates)
        return ConversationState(
            conversation_id=place.id, messages=messages, pending=view.pending, running=view.running
        )

    @router.delete("/v1/conversations/{id}", status_code=204, responses=DOCUMENTED)
    async def delete(id: str, who: Annotated[Caller, Depends(service.caller)]) -> None:
        await service.delete(await service.find(who, id))

    @router.get("/v1/conversations/{id}/stream", **_FRAMES)
    async def follow(id: str, who: Annotated[Caller, Depends(service.caller)]) -> Response:
        """The running answer from its start, or 204 if there is none."""
        place = await service.find(who, id)
        if not await service.is_running(place):
            return Response(status_code=204)
        frames = _Frames(whole_turn=True)
        return StreamedAnswer(service.settings, place.id, service.follow(who, place), frames, is_follower=True)

    @router.post("/v1/conversations/{id}/cancel", status_code=204, responses=DOCUMENTED)
    async def cancel(id: str, who: Annotated[Caller, Depends(service.caller)]) -> None:
        await service.cancel(await service.find(who, id))

    @router.get("/v1/approvals", responses=DOCUMENTED)
    async def approvals(who: Annotated[Caller, Depends(service.caller)]) -> Approvals:
        return Approvals(approvals=await service.waiting_for_approval(who))


def _frame(event: str, fields: dict[str, Any]) -> str:
    # JSON has no raw line ends, so one data line holds it.
    return f"event: {event}\ndata: {to_json(fields)}\n\n"


class _Frames:
    """The tokens since the last `discard` are the answer."""

    def __init__(self, *, whole_turn: bool) -> None:
        self._whole_turn = whole_turn
        self._shown: list[str] = []

    def __call__(self, update: Update) -> Iterator[str]:
        match update:
            case Text(_, text, is_reasoning=False):
                self._shown.append(text)
                yield _frame("token", {"text": text})
            case Opened(_, earlier) if self._whole_turn:
                for one in earlier:
                    yield from self(one)
            case Discarded(reason):
                yield from self._discard(reason)
            case Called(id, name, input, by_provider=False):
                yield from self._discard("tool_call")
                yield _frame("tool_call", {"id": id, "name": name, "input": input})
            case Progressed(id, name, text):
                yield _frame("tool_progress", {"id": id, "name": name, "text": text})
            case Returned(call, ok, text) if not (call.by_provider or update.is_nested):
                yield _frame("tool_result", {"id": call.id, "name": call.name, "result": text, "ok": ok})
            case HandedOff(agent):
                yield _frame("handoff", {"agent": agent})
            case Finished(response):
                if "".join(self._shown) != response.answer:
                    yield from self._discard("replaced")
                    yield _frame("token", {"text": response.answer})
                yield f"event: done\ndata: {response.model_dump_json()}\n\n"
            case Failed(problem):
                yield f"event: error\ndata: {as_json(problem)}\n\n"

    def _discard(self, reason: str) -> Iterator[str]:
        if self._shown:
            self._shown = []
            yield _frame("discard", {"reason": reason})


def _to_messages(updates: list[Update]) -> list[Message]:
    messages: list[Message] = []
    calls: dict[str, tuple[Message, ShownCall]] = {}
    for update in updates:
        match update:
            case Asked(_, items):
                text = "\n".join(item.content for item in items if isinstance(item, InputText))
                files = [ShownFile(kind=item.kind, url=item.content) for item in items if isinstance(item, InputFile)]
                messages.append(Message(role="user", text=text, files=files))
            case Step(agent):
                messages.append(Message(role="assistant", agent=agent))
            case Text(_, text, is_reasoning=True):
                messages[-1].reasoning += text
            case Text(_, text):
                messages[-1].text += text
            case Cited(url, title):
                messages[-1].sources.append(Source(url=url, title=title))
            case Called(id, name, input):
                calls[id] = messages[-1], ShownCall(id=id, name=name, input=input)
                messages[-1].tool_calls.append(calls[id][1])
            case Returned(call, ok, result, returned_files) if call.id in calls:
                message, shown = calls[call.id]
                shown.result, shown.ok = result, ok
                message.files += [ShownFile(kind=file.kind, url=file.content) for file in returned_files]
    return messages
