"""Updates as the Vercel AI SDK takes them: as a stream's chunks, and as the whole messages that those add up to."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from spanwise.items import InputText, to_json
from spanwise.service.problems import as_json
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
    split_at,
)

Chunk = dict[str, Any]
# Version 6 has no way to erase text, so it gets this after text that is taken back.
WITHDRAWN = "… [withdrawn]\n\n"
_FINISH_REASONS = {"length": "length", "approval": "tool-calls"}


class Chunks:
    """One stream.

    Every call is marked `providerExecuted` unless it waits for the client's result. So `onToolCall` and
    `sendAutomaticallyWhen` heed only the calls that the client is to run, and only after the server's guards.

    Args:
        can_erase: Whether the client knows `reset-step`, which is an error in version 6.
        continued: If the client adds this stream to a message that it has: the ids of that message's calls.
        denied: The calls that the request denies.
    """

    def __init__(
        self,
        *,
        can_erase: bool,
        may_decide: bool,
        continued: Collection[str] | None = None,
        denied: Collection[str] = (),
    ) -> None:
        self._can_erase, self._may_decide, self._denied = can_erase, may_decide, denied
        self._continues = continued is not None
        self._known_calls = set(continued or ())
        # The calls of this stream that have no result yet. It is a dict for its order.
        self._unended: dict[str, None] = {}
        self._in_step = False
        # By id, "text" or "reasoning" for each text of the current step that has not ended.
        self._texts: dict[str, str] = {}
        # By id, the name of each call whose arguments are still being written.
        self._begun: dict[str, str] = {}

    def __call__(self, update: Update) -> Iterator[str]:
        for chunk in self.chunks(update):
            yield f"data: {to_json(chunk)}\n\n"
        if isinstance(update, Finished | Failed):
            yield "data: [DONE]\n\n"

    def chunks(self, update: Update) -> Iterator[Chunk]:
        match update:
            case Text(id, text, is_reasoning):
                kind = "reasoning" if is_reasoning else "text"
                if id not in self._texts:
                    yield from self._end_texts(["reasoning"])
                    self._texts[id] = kind
                    yield {"type": f"{kind}-start", "id": id}
                yield {"type": f"{kind}-delta", "id": id, "delta": text}
            case Opened() if self._continues:
                yield {"type": "start"}
            case Opened(question_id, earlier):
                yield {"type": "start", "messageId": _answer_id(question_id)}
                for one in earlier:
                    yield from self.chunks(one)
            case Step():
                yield from self._end_step()
                self._in_step = True
                yield {"type": "start-step"}
            case Cited(url, title):
                yield {"type": "source-url", "sourceId": url, "url": url} | ({"title": title} if title else {})
            case CallBegun(id, name):
                self._begun[id] = name
                yield {"type": "tool-input-start", "toolCallId": id, "toolName": name, "providerExecuted": True}
            case Arguments(id, text):
                yield {"type": "tool-input-delta", "toolCallId": id, "inputTextDelta": text}
            case Called(id, name, input):
                yield from self._end_texts()
                self._unended[id] = None
                yield self._input(id, name, input)
            case Progressed(id, _, text):
                yield {"type": "data-progress", "data": {"toolCallId": id, "text": text}, "transient": True}
            case Returned() if update.call.id in self._known_calls:
                yield from self._result(update)
            case HandedOff(agent):
                yield {"type": "data-handoff", "data": {"agent": agent}}
            case Discarded():
                yield from self._discard()
            case Finished(response):
                yield from self.end(response.pending)
                reason = _FINISH_REASONS.get(response.finish_reason, "stop")
                metadata = {"messageMetadata": {"traceId": response.trace_id}} if response.trace_id else {}
                yield {"type": "finish", "finishReason": reason} | metadata
            case Failed(problem, pending):
                yield from self.end(pending)
                if problem.code == "cancelled":
                    yield {"type": "abort"}
                else:
                    # As JSON, so that `error.message` has one form. For a refused request it is the response's body.
                    yield {"type": "error", "errorText": as_json(problem)}

    def end(self, pending: Sequence[PendingCall]) -> Iterator[Chunk]:
        """Close the message, with these calls left waiting."""
        yield from self._abandon_calls()
        waiting = {call.id for call in pending}
        for id in (id for id in self._unended if waiting and id not in waiting):
            # This is a sub-agent in which calls wait. A client sends no decision while another call has no output.
            yield {"type": "tool-output-available", "toolCallId": id, "output": "Paused.", "providerExecuted": True}
        for call in pending:
            if call.waits_for == "result" or call.id not in self._known_calls:
                yield self._input(call.id, call.name, call.input) | {"providerExecuted": call.waits_for != "result"}
            if call.waits_for == "approval":
                yield {"type": "tool-approval-request", "approvalId": call.id, "toolCallId": call.id}
        if any(call.waits_for == "approval" for call in pending):
            yield {"type": "message-metadata", "messageMetadata": {"mayDecide": self._may_decide}}
        yield from self._end_step()

    def _input(self, id: str, name: str, input: Any) -> Chunk:
        self._known_calls.add(id)
        self._begun.pop(id, None)
        shown = {} if input is None else input
        return {
            "type": "tool-input-available",
            "toolCallId": id,
            "toolName": name,
            "input": shown,
            "providerExecuted": True,
        }

    def _result(self, returned: Returned) -> Iterator[Chunk]:
        self._unended.pop(returned.call.id, None)
        call = {"toolCallId": returned.call.id, "providerExecuted": True}
        if returned.ok:
            yield {"type": "tool-output-available", "output": returned.text} | call
        elif returned.call.id in self._denied:
            yield {"type": "tool-output-denied", "toolCallId": returned.call.id}
        else:
            yield {"type": "tool-output-error", "errorText": returned.text or "The call did not succeed."} | call
        for file in returned.files:
            yield {"type": "file", "mediaType": file.kind, "url": file.content}

    def _discard(self) -> Iterator[Chunk]:
        if self._can_erase:
            self._texts, self._begun = {}, {}
            yield {"type": "reset-step"}
        for id, kind in self._texts.items():
            yield {"type": f"{kind}-delta", "id": id, "delta": WITHDRAWN}
            yield {"type": f"{kind}-end", "id": id, "providerMetadata": {"spanwise": {"withdrawn": True}}}
        self._texts = {}
        yield from self._abandon_calls()

    def _abandon_calls(self) -> Iterator[Chunk]:
        for id, name in self._begun.items():
            call = {"toolCallId": id, "toolName": name, "input": {}, "providerExecuted": True}
            yield {"type": "tool-input-error", "errorText": "The call was withdrawn, and did not run."} | call
        self._begun = {}

    def _end_texts(self, kinds: Collection[str] = ("text", "reasoning")) -> Iterator[Chunk]:
        """Text stays open until its response is whole, since only open text can be marked as withdrawn."""
        for id, kind in list(self._texts.items()):
            if kind in kinds:
                del self._texts[id]
                yield {"type": f"{kind}-end", "id": id}

    def _end_step(self) -> Iterator[Chunk]:
        yield from self._end_texts()
        if self._in_step:
            self._in_step = False
            yield {"type": "finish-step"}


def _answer_id(question_id: str) -> str:
    """The same in every stream and reload, so that a resumed answer replaces its own beginning."""
    return f"{question_id}-answer"


def to_ui_messages(updates: Sequence[Update], pending: Sequence[PendingCall], *, may_decide: bool) -> list[Chunk]:
    messages: list[Chunk] = []
    turns = split_at(updates, Asked)
    for turn in turns:
        question = turn[0] if isinstance(turn[0], Asked) else None
        if question:
            parts = [
                {"type": "text", "text": item.content}
                if isinstance(item, InputText)
                else {"type": "file", "mediaType": item.kind, "url": item.content}
                for item in question.items
            ]
            messages.append({"id": question.id, "role": "user", "parts": parts})
        stream = Chunks(can_erase=True, may_decide=may_decide)
        chunks = [chunk for update in turn for chunk in stream.chunks(update)]
        answer = _add_up([*chunks, *stream.end(pending if turn is turns[-1] else ())])
        if answer["parts"]:
            messages.append({"id": _answer_id(question.id if question else ""), "role": "assistant"} | answer)
    return messages


def _add_up(chunks: Iterable[Chunk]) -> Chunk:
    """The `parts` and `metadata` that a client would make of these chunks, in which each text comes whole."""
    message: Chunk = {"parts": []}
    calls: dict[str, Chunk] = {}
    for chunk in chunks:
        kind, fields = chunk["type"], {name: value for name, value in chunk.items() if name != "type"}
        if kind == "start-step":
            message["parts"].append({"type": "step-start"})
        elif kind in ("text-delta", "reasoning-delta"):
            message["parts"].append({"type": kind.removesuffix("-delta"), "text": chunk["delta"], "state": "done"})
        elif kind in ("file", "source-url", "data-handoff"):
            message["parts"].append(chunk)
        elif kind == "tool-input-available":
            if chunk["toolCallId"] not in calls:
                calls[chunk["toolCallId"]] = {"type": f"tool-{chunk['toolName']}", "state": "input-available"}
                message["parts"].append(calls[chunk["toolCallId"]])
            del fields["toolName"]
            calls[chunk["toolCallId"]] |= fields
        elif kind in ("tool-output-available", "tool-output-error"):
            calls[chunk["toolCallId"]] |= fields | {"state": kind.removeprefix("tool-")}
        elif kind == "tool-approval-request":
            calls[chunk["toolCallId"]] |= {"state": "approval-requested", "approval": {"id": chunk["approvalId"]}}
        elif kind == "message-metadata":
            message["metadata"] = chunk["messageMetadata"]
    return message
