"""The agent, model and tool spans, and their metrics. docs/trace-format.md lists every attribute."""

import re
import time
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from opentelemetry import trace
from opentelemetry.metrics import Histogram

from spanwise.conversation_ids import digest, shown_id
from spanwise.errors import ModelFailure
from spanwise.items import Item, ResultItem, ToolDef, ToolUse, encodable, parse_object
from spanwise.tracing import content, metrics
from spanwise.tracing.content import FULL_BYTES, PREVIEW_BYTES
from spanwise.tracing.messages import MessageLog
from spanwise.tracing.provider import current_diversion, logger
from spanwise.tracing.span import Span, user_attributes, without_none
from spanwise.usage import Usage

_TRACE_AND_SPAN_ID = r"[0-9a-fA-F]{32} [0-9a-fA-F]{16}"


def hiding_attributes(conversation_id: str) -> dict[str, str]:
    """Run attributes that put a digest on spans in place of this conversation id.

    Ids that the service issues are hidden anyway. Those that 0.1.0 issued are secrets too, but look like any other id.
    """
    is_hidden = shown_id(conversation_id) != conversation_id
    return {} if is_hidden else {"gen_ai.conversation.id": digest(conversation_id)}


class _MeasuredSpan(Span):
    """Metrics count every operation, sampled or not."""

    duration: ClassVar[Histogram]

    def _start_measuring(self, labels: dict[str, Any], *, measured: bool) -> None:
        self._labels, self.measured = labels, measured
        self._started = time.perf_counter()

    def _measure(self, labels: dict[str, Any]) -> None:
        self.duration.record(time.perf_counter() - self._started, labels)

    def end(self, end_time: int | None = None) -> None:
        try:
            if self.measured:
                self._measure(without_none(self._labels | {"error.type": self.error_type}))
        except Exception:
            logger.exception("Could not record a metric.")
        super().end(end_time)


class AgentSpan(_MeasuredSpan):
    duration = metrics.agent_duration

    def __init__(
        self,
        name: str,
        *,
        description: str | None,
        model: str | None,
        structured: bool,
        conversation_id: str | None,
        attributes: Mapping[str, Any],
    ) -> None:
        diversion = current_diversion.get()
        capture = content.capturing(diversion)
        given = user_attributes(attributes)
        self.shared = {**given, "gen_ai.agent.name": name}
        if conversation_id is not None:
            self.shared.setdefault("gen_ai.conversation.id", shown_id(conversation_id))
        self._left_out: dict[str, int] = {}
        own = {
            "spanwise.type": "agent",
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.description": description,
            "gen_ai.request.model": model,
            "gen_ai.output.type": "json" if structured else "text",
            "spanwise.content_captured": capture,
        }
        self._start_measuring({"gen_ai.agent.name": name}, measured=not diversion and metrics.has_provider())
        super().__init__(f"invoke_agent {name}", self.shared | without_none(own))
        self.messages = MessageLog(self, capture and self.recording, given)

    def record_input(self, earlier: Sequence[Item], new: Sequence[Item]) -> list[Item]:
        """`earlier` is the history that the model can see. Returns the new items, with their spans' ids."""
        if self.messages.capture:
            self.messages.record([item for item in earlier if not item.set_aside], "history")
        recorded = self.messages.record(new, "input")
        if self.messages.capture:
            self.messages.describe_input(self, recorded)
        return recorded

    def link_to(self, trace_id: str | None, span_id: str | None) -> None:
        """Link to the span that this run goes on from. The ids are stored ones, and may be anything."""
        if self.recording and trace_id and span_id and re.fullmatch(_TRACE_AND_SPAN_ID, f"{trace_id} {span_id}"):
            self.otel.add_link(trace.SpanContext(int(trace_id, 16), int(span_id, 16), is_remote=True))

    def set_active_agent(self, name: str) -> None:
        """After a handoff, the spans that follow carry this agent's name."""
        self.shared = self.shared | {"gen_ai.agent.name": name}

    def handoff_missing(self, name: str) -> None:
        self.otel.set_attribute("spanwise.handoff.missing", encodable(name)[:128])

    def answer_sent_back(self, check: str, problem: str) -> None:
        span = Span("answer sent back", {"spanwise.type": "custom", "spanwise.answer.check": check}, part_of=self)
        if self.messages.capture:
            span.set_content("spanwise.answer.problem", content.redacted(problem), PREVIEW_BYTES)
        span.end()

    def gave_stored_result(self, trace_id: str | None, span_id: str | None) -> None:
        self.otel.set_attribute("spanwise.stored_result", True)
        self.link_to(trace_id, span_id)

    def left_out(self, count: int, *, for_good: bool) -> None:
        key = "spanwise.set_aside" if for_good else "spanwise.left_out"
        self._left_out[key] = self._left_out.get(key, 0) + count
        self.otel.set_attribute(key, self._left_out[key])

    def set_turns(self, turns: int) -> None:
        self.otel.set_attribute("spanwise.turns", turns)

    def finish(self, finish_reason: str, answer: str, turns: int) -> None:
        self.otel.set_attributes({"gen_ai.response.finish_reasons": (finish_reason,), "spanwise.turns": turns})
        if (active := self.shared["gen_ai.agent.name"]) != self._labels["gen_ai.agent.name"]:
            self.otel.set_attribute("spanwise.answered_by", active)
        text = content.redacted(answer) if self.messages.capture and finish_reason != "approval" else None
        if text is not None:
            # In full, since middleware and tools can make an answer that no message span holds.
            _set_output(self, [{"type": "text", "content": text}], finish_reason, FULL_BYTES)

    def backoff(self, seconds: float) -> Span:
        return Span("backoff", {"spanwise.type": "custom", "spanwise.backoff.seconds": seconds}, part_of=self)

    def waiting_for_slot(self, model: str) -> Span:
        return Span("wait for slot", {"spanwise.type": "custom", "spanwise.slot.model": model}, part_of=self)

    def hook_failed(self, hook: str, error: BaseException) -> None:
        span = Span(f"middleware {hook}", {"spanwise.type": "custom"}, part_of=self)
        span.fail(error)
        span.end()


def _set_output(span: Span, parts: list[dict[str, Any]], finish_reason: str, cap: int) -> None:
    message = {"role": "assistant", "parts": parts, "finish_reason": finish_reason}
    span.set_content("gen_ai.output.messages", [message], cap)


class ModelSpan(_MeasuredSpan):
    duration = metrics.model_duration

    def __init__(
        self,
        agent: AgentSpan,
        *,
        provider: str,
        model: str,
        server: tuple[str, int] | None,
        turn: int,
        attempt: int,
        reason: str,
        skipped: Sequence[str],
        structured: bool,
    ) -> None:
        self._messages = agent.messages
        self._first_chunk: float | None = None
        self._usage: Usage | None = None
        self._settings: dict[str, Any] = {}
        labels: dict[str, Any] = {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": provider,
            "gen_ai.request.model": model,
        }
        if server:
            labels["server.address"], labels["server.port"] = server
        attributes = {
            **labels,
            **agent.shared,
            "spanwise.type": "model",
            "spanwise.turn": turn,
            "spanwise.attempt.number": attempt,
            "spanwise.attempt.reason": reason,
            "gen_ai.request.stream": True,
        }
        if skipped:
            attributes["spanwise.attempt.skipped"] = skipped
        if structured:
            attributes["gen_ai.output.type"] = "json"
        self._start_measuring(labels, measured=agent.measured)
        parent = agent.as_parent() if agent.recording else None
        super().__init__(f"chat {model}", attributes, kind=trace.SpanKind.CLIENT, parent=parent, part_of=agent)

    def describe_request(self, instructions: str | None, items: Sequence[Item], tools: Sequence[ToolDef]) -> None:
        if self._messages.capture and self.recording:
            self._messages.describe_request(self, instructions, items, tools)

    def set_settings(self, temperature: float | None, max_tokens: int | None, reasoning_effort: str | None) -> None:
        """Written when the attempt ends, since an attribute cannot be removed if the model leaves its setting out."""
        self._settings = {
            "gen_ai.request.temperature": temperature,
            "gen_ai.request.max_tokens": max_tokens,
            "gen_ai.request.reasoning.level": reasoning_effort,
        }

    def set_tool_settings(self, tool_choice: str | None, provider_tools: Sequence[str]) -> None:
        self.set_known(
            {"spanwise.request.tool_choice": tool_choice, "spanwise.request.provider_tools": provider_tools or None}
        )

    def first_chunk(self) -> None:
        self._first_chunk = time.perf_counter() - self._started

    def finish(
        self, items: Sequence[Item], finish_reason: str, usage: Usage, response_id: str | None, model: str | None
    ) -> None:
        self._set_response(finish_reason, usage, {"gen_ai.response.id": response_id, "gen_ai.response.model": model})
        if self._messages.capture and self.recording:
            _set_output(self, self._messages.parts(items), finish_reason, PREVIEW_BYTES)

    def fail(self, error: BaseException, error_type: str | None = None) -> None:
        super().fail(error, error_type)
        failure = error if isinstance(error, ModelFailure) else ModelFailure("unknown")
        self._set_response("error", failure.usage or Usage(), {"http.response.status_code": failure.status})

    def _set_response(self, finish_reason: str, usage: Usage, more: dict[str, Any]) -> None:
        self._usage = usage
        self.set_known(
            {
                "gen_ai.response.finish_reasons": (finish_reason,),
                "gen_ai.response.time_to_first_chunk": self._first_chunk,
                "gen_ai.usage.input_tokens": usage.input_tokens,
                "gen_ai.usage.output_tokens": usage.output_tokens,
                "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens,
                # The name that Phoenix and Langfuse read. Given `cache_write` too, Langfuse would count both.
                "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
                "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
                "spanwise.cost": usage.cost,
                "gen_ai.usage.cost": usage.cost,
                **self._settings,
                **more,
            }
        )

    def _measure(self, labels: dict[str, Any]) -> None:
        super()._measure(labels)
        if self._first_chunk is not None:
            metrics.time_to_first_chunk.record(self._first_chunk, labels)
        usage = self._usage or Usage()
        for token_type, count in (("input", usage.input_tokens), ("output", usage.output_tokens)):
            if count is not None:
                metrics.token_usage.record(count, labels | {"gen_ai.token.type": token_type})


class ToolSpan(_MeasuredSpan):
    duration = metrics.tool_duration

    def __init__(self, agent: AgentSpan, call: ToolUse, tool: ToolDef | None, kind: str) -> None:
        self._messages = agent.messages
        name = call.name[:128]
        labels = {
            # A model can invent any number of names.
            "gen_ai.tool.name": name if tool else "unknown",
            "gen_ai.tool.type": kind,
            "gen_ai.agent.name": agent.shared["gen_ai.agent.name"],
        }
        attributes = {
            **agent.shared,
            "spanwise.type": "tool",
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": name,
            "gen_ai.tool.type": kind,
            "gen_ai.tool.call.id": call.tool_use_id,
        }
        if tool and tool.description:
            attributes["gen_ai.tool.description"] = tool.description[:1000]
        self._start_measuring(labels, measured=agent.measured)
        super().__init__(f"execute_tool {name}", attributes, part_of=agent)
        if self._messages.capture and self.recording:
            for part in self._messages.parts([call]):
                self.set_content("gen_ai.tool.call.arguments", part["arguments"], PREVIEW_BYTES)

    def retrying(self, attempt: int, error_type: str) -> None:
        self.otel.add_event("spanwise.tool.retry", {"spanwise.attempt.number": attempt, "error.type": error_type})

    def decided(self, decision: str, by: str | None, edited_arguments: str | None) -> None:
        self.set_known({"spanwise.approval.decision": decision, "spanwise.approval.by": by})
        if edited_arguments is None or not self.recording:
            return
        self.otel.set_attribute("spanwise.approval.edited", True)
        if self._messages.capture and (text := content.redacted(edited_arguments)):
            self.set_content("spanwise.approval.arguments", parse_object(text), PREVIEW_BYTES)

    def handed_off(self, agent: str | None) -> None:
        if agent:
            self.set_known({"gen_ai.transfer.mode": "pass_control", "gen_ai.transfer.target.name": agent})

    def progress(self, text: str) -> None:
        if self.recording:
            shown = content.redacted(text) if self._messages.capture else None
            self.otel.add_event("spanwise.tool.progress", {"spanwise.progress.text": shown[:1000]} if shown else None)

    def paused(self) -> None:
        self.otel.set_attribute("spanwise.tool.paused", True)

    def finish(self, items: Sequence[ResultItem], *, ends_run: bool) -> list[Item]:
        """Record the result's messages, and return them with their span ids."""
        recorded = self._messages.record(items, "tool", self)
        if ends_run:
            self.otel.set_attribute("spanwise.tool.ends_run", True)
        if self._messages.capture and self.recording and self.error_type is None:
            responses = [part["response"] for part in self._messages.parts(recorded)]
            self.set_content("gen_ai.tool.call.result", _as_one_result(responses), PREVIEW_BYTES)
        return recorded


def _as_one_result(responses: list[Any]) -> Any:
    """Several parts are a list. A single one stands alone, and is parsed if it is a JSON object."""
    if len(responses) != 1:
        return responses or None
    only = responses[0]
    parsed = parse_object(only) if isinstance(only, str) else None
    return parsed or only
