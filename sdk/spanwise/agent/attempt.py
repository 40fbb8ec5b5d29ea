"""One attempt: one request to one model, and one span."""

import asyncio
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from spanwise.agent.history import claim_id
from spanwise.agent.run import Run
from spanwise.errors import ModelFailure, ScriptError
from spanwise.events import (
    AttemptDiscarded,
    Delta,
    DeltaOutputText,
    DeltaToolArguments,
    ToolUseStart,
    UsageEvent,
    item_event,
)
from spanwise.items import OutputItem, OutputReasoning, OutputText, ToolUse
from spanwise.models import Model, ModelRequest, ModelResponse
from spanwise.models.failures import cut_stream
from spanwise.models.protocol import SentSettings
from spanwise.tracing.run_spans import ModelSpan
from spanwise.tracing.span import Span
from spanwise.usage import UNREPORTED, Usage


@dataclass(slots=True)
class _Streamed:
    """An item that has begun to arrive."""

    type: str
    span: Span | None
    span_id: str | None
    last_delta_at: int
    parts: list[str] = field(default_factory=list)
    tool_use_id: str = ""
    name: str = ""

    def partial_item(self) -> OutputItem:
        if self.type == "tool_use":
            return ToolUse(self.tool_use_id, self.name, "")
        return (OutputText if self.type == "output_text" else OutputReasoning)("".join(self.parts))


class Attempt:
    _timer: asyncio.TimerHandle

    def __init__(self, run: Run, model: Model, request: ModelRequest, *, streams: bool) -> None:
        self._run, self._model, self._request = run, model, request
        self._emits = streams and bool(run.channels)
        self._texts: list[_Streamed] = []
        self._calls: list[_Streamed] = []
        self._last_activity: int | None = None
        self._waiting_since: int | None = None
        self._timed_out = ""
        self._epoch = time.time_ns() - time.monotonic_ns()

    def _now(self) -> int:
        """Unix nanoseconds, for spans, that a step of the system clock cannot turn into a timeout."""
        return self._epoch + time.monotonic_ns()

    async def make(self, number: int, reason: str) -> ModelResponse:
        run, model, request = self._run, self._model, self._request
        self._span = ModelSpan(
            run.span,
            provider=model.provider,
            model=model.name,
            server=getattr(model, "server", None),
            turn=max(run.turn, 1),
            attempt=number,
            reason=reason,
            temperature=request.temperature,
            max_tokens=request.max_tokens,
            reasoning_effort=request.reasoning_effort,
            structured=request.output is not None,
        )
        with self._span:
            self._span.describe_request(request.instructions, request.messages, request.all_tools)
            try:
                response = await self._receive_in_time()
            except BaseException as error:
                self._discard(error)
                raise
            response.items = [self._accept(item) for item in response.items]
            self._drop_unfinished()
            self._count(response.usage)
            self._span.finish(response.items, response.finish_reason, response.usage, response.id, response.model)
            return response

    async def _receive_in_time(self) -> ModelResponse:
        self._started = self._now()
        try:
            async with asyncio.timeout(None) as self._deadline:
                self._check_clock()
                response = await self._receive()
        except (ModelFailure, ScriptError):
            raise
        except TimeoutError as error:
            raise ModelFailure("timeout", self._timed_out or str(error)) from None
        except Exception as error:
            kind: Any = "network" if isinstance(error, ConnectionError) else "unknown"
            raise ModelFailure(kind, f"{type(error).__name__}: {error}") from error
        finally:
            self._timer.cancel()
        if response.finish_reason == "content_filter":
            raise ModelFailure("content_filter", "The provider's filter stopped the answer.", usage=response.usage)
        return response

    def _check_clock(self) -> None:
        """One timer that looks at the last activity, since resetting it for each chunk would cost more."""
        strategy, whole = self._run.setup.retry_strategy, self._run.agent.config.api_timeout
        # The clocks stand still while the consumer is behind.
        now = self._waiting_since or self._now()
        elapsed = (now - self._started) / 1e9
        limits = [(whole - elapsed, f"The attempt took more than api_timeout ({whole:g} s).")]
        if (first := strategy.first_token_timeout) and self._last_activity is None:
            limits.append((first - elapsed, f"No first token within {first:g} s."))
        if idle := strategy.idle_timeout:
            quiet = (now - (self._last_activity or now)) / 1e9
            limits.append((idle - quiet, f"The stream stalled for {idle:g} s."))
        remaining, message = min(limits)
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(max(remaining, 0.01), self._check_clock)
        if remaining <= 0:
            self._timer.cancel()
            self._timed_out = message
            self._deadline.reschedule(loop.time())

    async def _receive(self) -> ModelResponse:
        stream = self._model.stream(self._request)
        try:
            async for event in stream:
                if isinstance(event, SentSettings):
                    self._span.set_settings(event.temperature, event.max_tokens, event.reasoning_effort)
                    continue
                if self._last_activity is None:
                    self._span.first_chunk()
                self._last_activity = now = self._now()
                if isinstance(event, ModelResponse):
                    return event
                if isinstance(event, ToolUseStart):
                    self._start_call(event, now)
                elif event.delta and not isinstance(event, DeltaToolArguments):
                    self._add_delta(event, now)
                elif self._calls:
                    self._calls[-1].last_delta_at = now
                if self._emits:
                    for channel in self._run.channels:
                        if channel.full:
                            await self._wait_for_consumers()
        finally:
            with suppress(AttributeError):
                await stream.aclose()  # type: ignore[attr-defined]
        raise cut_stream(self._last_activity is not None)

    async def _wait_for_consumers(self) -> None:
        self._waiting_since = since = self._now()
        await self._run.wait_for_consumers()
        self._waiting_since, self._last_activity = None, self._now()
        self._started += self._last_activity - since

    def _begin(self, item_type: str, now: int) -> _Streamed:
        span = self._run.span.messages.start(item_type, "model", self._span, now)
        return _Streamed(item_type, span, span.span_id if span else None, now)

    def _add_delta(self, event: Delta, now: int) -> None:
        item_type = "output_text" if isinstance(event, DeltaOutputText) else "output_reasoning"
        starts = not self._texts or self._texts[-1].type != item_type or event.starts_item
        if starts:
            self._texts.append(self._begin(item_type, now))
        streamed = self._texts[-1]
        streamed.parts.append(event.delta)
        streamed.last_delta_at = now
        if self._emits:
            self._run.emit(type(event)(event.delta, starts, span_id=streamed.span_id))

    def _start_call(self, event: ToolUseStart, now: int) -> None:
        streamed = self._begin("tool_use", now)
        tool, wanted, scope = self._run.tools.get(event.name), event.tool_use_id, self._run.scope
        if tool and (tool.needs_approval or tool.agent) and scope and scope.call:
            # A sub-agent's rows leave the history when it ends. Its ids must not come back, and meet an old approval.
            suffix = f"_{zlib.crc32(scope.call.tool_use_id.encode()):08x}"
            wanted += "" if suffix in wanted else suffix
        streamed.tool_use_id = claim_id(wanted, self._run.taken_ids)
        streamed.name = tool.name if tool else event.name
        self._calls.append(streamed)
        if self._emits:
            self._run.emit(ToolUseStart(streamed.tool_use_id, streamed.name))

    def _accept(self, item: OutputItem) -> Any:
        """Match a finished item with what was streamed of it, and stream whatever was not."""
        messages, now = self._run.span.messages, self._now()
        if isinstance(item, ToolUse):
            if not self._calls:
                self._start_call(ToolUseStart(item.tool_use_id, item.name), now)
            streamed = self._calls.pop(0)
            tool = self._run.tools.get(item.name)
            item = item.replace(tool_use_id=streamed.tool_use_id, name=tool.name if tool else item.name)
            event = None
        elif self._texts and self._texts[0].type == item.type and item.content:
            streamed = self._texts.pop(0)
            event = item_event(item.replace(content="")) if item.provider_data else None
            if isinstance(event, Delta):
                event.starts_item = False
        else:
            streamed = self._begin(item.type, now)
            event = item_event(item)
        if self._emits and isinstance(event, Delta):
            event.span_id = streamed.span_id
            self._run.emit(event)
        return messages.finish(streamed.span, item.replace(span_id=streamed.span_id), end_time=streamed.last_delta_at)

    def _drop_unfinished(self) -> None:
        for streamed in (*self._texts, *self._calls):
            item = streamed.partial_item()
            self._run.span.messages.finish(streamed.span, item, end_time=streamed.last_delta_at, discarded=True)

    def _discard(self, error: BaseException) -> None:
        self._drop_unfinished()
        began = bool(self._texts or self._calls)
        if self._emits and began and isinstance(error, ModelFailure):
            self._run.emit(AttemptDiscarded(error.kind, len(self._texts)))
        # A provider bills for a broken answer too, without saying how much.
        if usage := (error.usage if isinstance(error, ModelFailure) else None) or (UNREPORTED if began else None):
            self._count(usage)

    def _count(self, usage: Usage) -> None:
        for meter in self._run.meters:
            meter.add(usage)
        if self._run.channels and usage is not UNREPORTED:
            self._run.emit(UsageEvent(usage))
