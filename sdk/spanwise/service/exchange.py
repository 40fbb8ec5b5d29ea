"""One request's run, as frames or as one response."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import Any

from starlette.types import Receive

from spanwise.agent import Agent, RunResult, RunStream
from spanwise.events import Event, ToolResultFileEvent, ToolResultTextEvent, ToolUseEvent
from spanwise.items import ResultItem, ToolResultFile, ToolUse, to_json
from spanwise.service.gate import Gate
from spanwise.service.problems import Refusal, to_problem
from spanwise.service.schemas import Call, ChatResponse, FinishedCall, PendingCall


def _frame(event: str, fields: dict[str, Any]) -> bytes:
    # JSON has no raw line ends, so one data line holds it.
    return f"event: {event}\ndata: {to_json(fields)}\n\n".encode()


def _outcome(result: ResultItem | ToolResultTextEvent | ToolResultFileEvent) -> tuple[str, bool]:
    if isinstance(result, ToolResultFile | ToolResultFileEvent):
        return f"({result.kind} file)", True
    return "The tool failed." if result.crashed else result.content, not result.is_error


class Exchange:
    def __init__(
        self, agent: Agent[Any], stream: RunStream[Any], gate: Gate, state: dict[str, Any], timeout: float
    ) -> None:
        self._agent, self._stream, self._gate, self._state, self._timeout = agent, stream, gate, state, timeout
        self._shown: list[str] = []
        self._calls: dict[str, ToolUse | ToolUseEvent] = {}

    async def admit(self) -> None:
        """Start the run, and raise if it is turned away. That gives a stream a real status before its first frame."""
        await self._stream.__aenter__()
        await self._gate.decided.wait()
        if not self._gate.admitted:
            async for _ in self._stream:
                pass

    @asynccontextmanager
    async def _running(self) -> AsyncIterator[None]:
        timer = asyncio.get_running_loop().call_later(self._timeout, self._stream.cancel)
        try:
            async with self._stream:
                yield
        finally:
            timer.cancel()
            # For an error to say what ran before it.
            self._state["tool_calls"] = self._gate.result and self._finished_calls(self._gate.result)

    async def respond(self, receive: Receive) -> ChatResponse:
        # The body has been read, so the next message is the disconnect.
        disconnect = asyncio.ensure_future(receive())
        disconnect.add_done_callback(lambda _: self._stream.cancel())
        try:
            async with self._running():
                async for _ in self._stream:
                    pass
            if disconnect.done():
                raise Refusal(400, "disconnected", "The client went away.")
        finally:
            disconnect.cancel()
        return self._response()

    async def frames(self) -> AsyncIterator[bytes]:
        try:
            async with self._running():
                async for event in self._stream:
                    for frame in self._translate(event):
                        yield frame
            response = self._response()
        except Exception as error:
            yield _frame("error", to_problem(error, self._state).model_dump(exclude_none=True))
            return
        # Structured output and a tool's own output are not streamed as they stand.
        if "".join(self._shown) != response.answer:
            yield b"".join([*self._discard("replaced"), _frame("token", {"text": response.answer})])
        yield _frame("done", response.model_dump(mode="json"))

    def _discard(self, reason: str) -> Iterator[bytes]:
        if self._shown:
            self._shown = []
            yield _frame("discard", {"reason": reason})

    def _translate(self, event: Event) -> Iterator[bytes]:
        if event.type == "delta_output_text" and event.delta:
            self._shown.append(event.delta)
            yield _frame("token", {"text": event.delta})
        elif event.type == "attempt_discarded":
            yield from self._discard("attempt_failed")
        elif event.type == "answer_sent_back":
            yield from self._discard("replaced")
        elif event.type == "tool_use":
            yield from self._discard("tool_call")
            self._calls[event.tool_use_id] = event
            if not event.is_answer:
                yield _frame("tool_call", self._call(event).model_dump(mode="json"))
        elif isinstance(event, ToolResultTextEvent | ToolResultFileEvent):
            if event.tool_use_id not in self._calls:
                self._calls |= {call.tool_use_id: call for call in self._stream.history if isinstance(call, ToolUse)}
            call = self._calls.get(event.tool_use_id)
            if call and not call.is_answer:
                text, ok = _outcome(event)
                yield _frame("tool_result", {"id": event.tool_use_id, "name": call.name, "result": text, "ok": ok})

    def _call(self, call: ToolUse | ToolUseEvent) -> Call:
        # A sub-agent's tool is not in the index, so a pending call of one shows its arguments as written.
        tool = None if call.parent_call_id else self._agent.tool_index.get(call.name)
        text = getattr(call, "edited_arguments", None) or call.content
        try:
            arguments = tool.to_json_value(tool.parse(text)) if tool else json.loads(text)
            # Raises for what a response cannot carry, such as very deep nesting or half a character.
            Call(id="", name="", input=[[arguments]]).model_dump_json()
        except Exception:
            arguments = text
        return Call(id=call.tool_use_id, name=call.name, input=arguments)

    def _response(self) -> ChatResponse:
        if self._stream.cancelled:
            raise Refusal(504, "timeout", f"The run took more than {self._timeout:g} s.")
        result = self._stream.result
        return ChatResponse(
            answer=result.output_text,
            conversation_id=self._state["conversation_id"],
            finish_reason=result.finish_reason,
            iterations=result.turns,
            tool_calls=self._state["tool_calls"],
            pending=[
                PendingCall(**dict(self._call(call)), waits_for=call.waits_for or "approval") for call in result.pending
            ],
            usage=result.usage,
            trace_id=result.trace_id,
        )

    def _finished_calls(self, result: RunResult[Any]) -> list[FinishedCall]:
        calls = {item.tool_use_id: item for item in result.history if isinstance(item, ToolUse)}
        outcomes: dict[str, list[tuple[str, bool]]] = {}
        for item in result.new_items:
            if isinstance(item, ResultItem) and item.parent_call_id is None and item.tool_use_id in calls:
                outcomes.setdefault(item.tool_use_id, []).append(_outcome(item))
        return [
            FinishedCall(
                **dict(self._call(calls[call_id])),
                result="\n".join(text for text, _ in parts),
                ok=all(ok for _, ok in parts),
            )
            for call_id, parts in outcomes.items()
            if not calls[call_id].is_answer
        ]
