"""Updates as AG-UI takes them: as events, and as the messages of a snapshot."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import ag_ui.core as ag

from spanwise.items import File, InputText, to_json
from spanwise.service.schemas import PendingCall
from spanwise.service.updates import (
    Arguments,
    Asked,
    CallBegun,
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
    without_discarded,
)

_DECISION_SCHEMA = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "editedArgs": {"type": "object"}, "reason": {"type": "string"}},
    "required": ["approved"],
}
_MEDIA_PARTS: dict[str, Any] = {"image": ag.ImagePart, "audio": ag.AudioPart, "video": ag.VideoPart}
# These repeat the client's own text, which may hold a lone surrogate. json.dumps escapes that; pydantic would raise.
_ECHOES = (ag.RunStartedEvent, ag.RunFinishedEvent, ag.MessagesSnapshotEvent)


class Events:
    """One stream.

    Args:
        has_earlier: Whether the client has what the answer held before this request.
        supplied: The calls whose results the client has sent, and so has messages for.
        stored: The whole thread, if the client's messages are to be replaced with it.
    """

    def __init__(
        self,
        body: ag.RunAgentInput,
        *,
        may_decide: bool,
        has_earlier: bool = False,
        supplied: Collection[str] = (),
        stored: Sequence[Update] | None = None,
    ) -> None:
        self._body, self._may_decide, self._has_earlier = body, may_decide, has_earlier
        self._supplied, self._stored = supplied, stored
        self._ids: dict[str, Any] = {"thread_id": body.thread_id, "run_id": body.run_id}
        self._has_started = False
        # The client's messages are `_base`, followed by those that the updates in `_sent` make.
        self._base: list[ag.Message] = body.messages
        self._sent: list[Update] = []
        self._reasoning_ids = {message.id for message in body.messages if message.role == "reasoning"}
        # Of the current step: its agent and its assistant message.
        self._agent: str | None = None
        self._message_id: str | None = None
        # What has had its start event and not its end. `_open_calls` says for each whether arguments have been sent.
        self._text_is_open = False
        self._open_reasoning: str | None = None
        self._open_calls: dict[str, bool] = {}

    def __call__(self, update: Update) -> Iterator[str]:
        if not self._has_started:
            self._has_started = True
            yield _encode(self._started())
        for event in self._events(update):
            yield _encode(event)

    def as_it_stands(self, stored: Sequence[Update], pending: Sequence[PendingCall]) -> Iterator[str]:
        """A whole stream for a thread in which nothing runs."""
        self._base = _to_messages(stored)
        return map(_encode, [self._started(), self._snapshot(), *self._finish(pending)])

    def _started(self) -> ag.BaseEvent:
        return ag.RunStartedEvent(**self._ids, protocol_version=ag.PROTOCOL_VERSION)

    def _events(self, update: Update) -> Iterator[ag.BaseEvent]:
        if isinstance(update, Returned) and (update.call.id in self._supplied or not self._has_call(update.call.id)):
            return
        self._sent.append(update)
        match update:
            case Text(id, text, is_reasoning=False):
                if not self._text_is_open:
                    yield from self._end_reasoning()
                    self._text_is_open, self._message_id = True, self._message_id or id
                    yield ag.TextMessageStartEvent(message_id=self._message_id, role="assistant", name=self._agent)
                yield ag.TextMessageContentEvent(message_id=self._message_id or id, delta=text)
            case Text(id, text):
                if id != self._open_reasoning:
                    yield from self._end_reasoning()
                    self._open_reasoning = id
                    self._reasoning_ids.add(id)
                    yield ag.ReasoningStartEvent(message_id=id)
                    yield ag.ReasoningMessageStartEvent(message_id=id)
                yield ag.ReasoningMessageContentEvent(message_id=id, delta=text)
            case Opened():
                yield from self._open(update)
            case Step(agent):
                yield from self._end_all()
                self._agent, self._message_id = agent, None
            case CallBegun(id, name):
                yield from self._start_call(id, name)
            case Arguments(id, text):
                self._open_calls[id] = True
                yield ag.ToolCallArgsEvent(tool_call_id=id, delta=text)
            case Called(id, name, input):
                if id in self._open_calls:
                    yield from self._end_texts()
                else:
                    yield from self._start_call(id, name)
                has_sent_arguments = self._open_calls.pop(id)
                if not has_sent_arguments:
                    yield ag.ToolCallArgsEvent(tool_call_id=id, delta=_arguments(input))
                yield ag.ToolCallEndEvent(tool_call_id=id)
            case Returned(call):
                message = _tool_message(update)
                yield ag.ToolCallResultEvent(message_id=message.id, tool_call_id=call.id, content=message.content)
            case Progressed(id, _, text):
                yield ag.CustomEvent(name="progress", value={"toolCallId": id, "text": text})
            case Cited(url, title):
                yield ag.CustomEvent(name="source", value={"url": url, "title": title})
            case HandedOff(agent):
                yield ag.CustomEvent(name="handoff", value={"agent": agent})
            case Discarded():
                yield from self._end_all()
                yield self._snapshot()
            case Finished(response):
                yield from self._finish(response.pending, response.trace_id)
            case Failed(problem):
                had_unfinished_calls = bool(self._open_calls)
                yield from self._end_all()
                if had_unfinished_calls:
                    # Half of a call's arguments must not pass for a call that the client should run.
                    yield self._snapshot()
                if problem.code == "cancelled":
                    yield ag.RunFinishedEvent(**self._ids, outcome=ag.RunFinishedCancelledOutcome())
                else:
                    metadata = {"requestId": problem.request_id}
                    yield ag.RunErrorEvent(message=problem.detail, code=problem.code, metadata=metadata)

    def _open(self, opened: Opened) -> Iterator[ag.BaseEvent]:
        if self._stored is not None:
            # Take the stored thread only up to the question. The feed is about to bring the rest of this turn.
            asked = (
                at for at, one in enumerate(self._stored) if isinstance(one, Asked) and one.id == opened.question_id
            )
            question_at = next(asked, len(self._stored))
            self._base = _to_messages([*self._stored[: question_at + 1], *opened.earlier])
            yield self._snapshot()
        elif opened.earlier and not self._has_earlier:
            self._base = [*self._base, *_to_messages(opened.earlier)]
            yield self._snapshot()

    def _has_call(self, call_id: str) -> bool:
        if any(isinstance(update, Called) and update.id == call_id for update in reversed(self._sent)):
            return True
        answers = (message for message in reversed(self._base) if isinstance(message, ag.AssistantMessage))
        return any(call.id == call_id for message in answers for call in message.tool_calls or ())

    def _start_call(self, id: str, name: str) -> Iterator[ag.BaseEvent]:
        yield from self._end_texts()
        self._open_calls[id] = False
        self._message_id = self._message_id or _message_id_for_call(id)
        yield ag.ToolCallStartEvent(tool_call_id=id, tool_call_name=name, parent_message_id=self._message_id)

    def _end_reasoning(self) -> Iterator[ag.BaseEvent]:
        if id := self._open_reasoning:
            self._open_reasoning = None
            yield ag.ReasoningMessageEndEvent(message_id=id)
            yield ag.ReasoningEndEvent(message_id=id)

    def _end_texts(self) -> Iterator[ag.BaseEvent]:
        yield from self._end_reasoning()
        if self._text_is_open and self._message_id:
            self._text_is_open = False
            yield ag.TextMessageEndEvent(message_id=self._message_id)

    def _end_all(self) -> Iterator[ag.BaseEvent]:
        yield from self._end_texts()
        yield from (ag.ToolCallEndEvent(tool_call_id=id) for id in self._open_calls)
        self._open_calls = {}

    def _snapshot(self) -> ag.BaseEvent:
        messages = [*self._base, *_to_messages(without_discarded(self._sent))]
        if not any(message.role == "reasoning" for message in messages):
            # A client keeps its reasoning if a snapshot has none, so what is taken back must be emptied.
            messages += [ag.ReasoningMessage(id=id, content="") for id in self._reasoning_ids]
        return ag.MessagesSnapshotEvent(messages=messages)

    def _finish(self, pending: Sequence[PendingCall], trace_id: str | None = None) -> Iterator[ag.BaseEvent]:
        for call in pending:
            if not self._has_call(call.id):
                # A sub-agent's call is shown only once it waits.
                yield from self._events(Called(call.id, call.name, call.input))
        yield from self._end_all()
        interrupts = [self._interrupt(call) for call in pending if call.waits_for == "approval"]
        outcome: ag.RunFinishedOutcome = (
            ag.RunFinishedInterruptOutcome(interrupts=interrupts)
            if interrupts
            else ag.RunFinishedSuccessOutcome(pending_tool_call_ids=[call.id for call in pending] or None)
        )
        yield ag.RunFinishedEvent(**self._ids, outcome=outcome, metadata={"traceId": trace_id} if trace_id else None)

    def _interrupt(self, call: PendingCall) -> ag.Interrupt:
        if self._may_decide:
            message, schema = f"May {call.name} run?", _DECISION_SCHEMA
            return ag.Interrupt(
                id=call.id, reason="tool_call", message=message, tool_call_id=call.id, response_schema=schema
            )
        message = f"{call.name} waits for an approver."
        return ag.Interrupt(id=call.id, reason="spanwise:approver", message=message, tool_call_id=call.id)


def _encode(event: ag.BaseEvent) -> str:
    if isinstance(event, _ECHOES):
        return f"data: {json.dumps(event.model_dump(by_alias=True))}\n\n"
    return f"data: {event.model_dump_json(by_alias=True)}\n\n"


def _message_id_for_call(call_id: str) -> str:
    """For an assistant message that begins with this call."""
    return f"{call_id}-message"


def _arguments(shown_input: Any) -> str:
    return shown_input if isinstance(shown_input, str) else to_json({} if shown_input is None else shown_input)


def _file_part(file: File) -> Any:
    header, is_inline, data = file.content.partition(";base64,")
    source: ag.PartSource = ag.UrlSource(value=file.content, mime_type=file.kind)
    if is_inline and header.startswith("data:"):
        source = ag.DataSource(value=data, mime_type=file.kind)
    return _MEDIA_PARTS.get(file.kind.partition("/")[0], ag.DocumentPart)(source=source)


def _tool_message(returned: Returned) -> ag.ToolMessage:
    text = returned.text or ("" if returned.ok else "The call did not succeed.")
    content = [ag.TextPart(text=text), *map(_file_part, returned.files)] if returned.files else text
    id = returned.call.id
    return ag.ToolMessage(id=f"{id}-result", tool_call_id=id, content=content, error=None if returned.ok else text)


def _user_message(asked: Asked) -> ag.UserMessage:
    parts = [
        ag.TextPart(text=item.content) if isinstance(item, InputText) else _file_part(item) for item in asked.items
    ]
    is_plain = len(parts) == 1 and isinstance(parts[0], ag.TextPart)
    return ag.UserMessage(id=asked.id, content=asked.items[0].content if is_plain else parts)


def _to_messages(updates: Iterable[Update]) -> list[ag.Message]:
    """With the ids that the same updates have as events."""
    messages: list[ag.Message] = []
    texts: dict[str, list[str]] = {}
    agent: str | None = None
    answer: ag.AssistantMessage | None = None

    def assistant(id: str) -> ag.AssistantMessage:
        nonlocal answer
        if answer is None:
            answer = ag.AssistantMessage(id=id, name=agent)
            messages.append(answer)
        return answer

    for update in updates:
        match update:
            case Asked():
                messages.append(_user_message(update))
            case Step():
                agent, answer = update.agent, None
            case Text(id, text, is_reasoning=True):
                if id not in texts:
                    messages.append(ag.ReasoningMessage(id=id, content=""))
                texts.setdefault(id, []).append(text)
            case Text(id, text):
                texts.setdefault(assistant(id).id, []).append(text)
            case Called(id, name, input):
                message = assistant(_message_id_for_call(id))
                call = ag.ToolCall(id=id, function=ag.FunctionCall(name=name, arguments=_arguments(input)))
                message.tool_calls = [*(message.tool_calls or ()), call]
            case Returned():
                messages.append(_tool_message(update))
    for written in messages:
        if isinstance(written, ag.AssistantMessage | ag.ReasoningMessage) and written.id in texts:
            written.content = "".join(texts[written.id])
    return messages
