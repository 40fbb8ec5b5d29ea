"""Chat Completions chunks, from the wire or from litellm, to deltas and a response."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from spanwise.errors import ModelFailure
from spanwise.events import Delta, ToolUseStart
from spanwise.items import to_json
from spanwise.models.codec import STILL_WORKING, Decoder, Json, PartialCall, event_reader, read_usage
from spanwise.models.failures import classify_event
from spanwise.models.protocol import FinishReason


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class _CallDelta(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    provider_specific_fields: Json | None = None
    extra_content: Json | None = None


class _Delta(Struct, gc=False):
    content: str | list[Json] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_CallDelta] | None = None
    thinking_blocks: list[Json] | None = None
    reasoning_details: list[Json] | None = None
    reasoning_items: list[Json] | None = None
    provider_specific_fields: Json | None = None


class _Choice(Struct, gc=False):
    delta: _Delta | None = None
    finish_reason: str | None = None
    provider_specific_fields: Json | None = None
    error: Any = None


class Chunk(Struct, gc=False):
    id: str | None = None
    model: str | None = None
    choices: list[_Choice] | None = None
    usage: Any = None
    error: Any = None


_decode = event_reader(Chunk)
_FINISH_REASONS: dict[str, FinishReason] = {
    "length": "length",
    "max_tokens": "length",
    "model_length": "length",
    "content_filter": "content_filter",
}
_FAILED = re.compile(r"error|abort|insufficient|malformed|unexpected|too_many|missing|cancel|^other$", re.IGNORECASE)


class ChatDecoder(Decoder):
    def __init__(self, issuer: str, *, keeps_reasoning_text: bool = True) -> None:
        super().__init__(issuer)
        self._keeps_reasoning_text = keeps_reasoning_text
        self._by_index: dict[int | None, PartialCall] = {}

    def feed_json(self, event: bytes) -> list[Delta | ToolUseStart]:
        return self.feed(_decode(event))

    def feed(self, chunk: Chunk) -> list[Delta | ToolUseStart]:
        if chunk.error:
            raise classify_event(chunk.error)
        self.received_any = True
        self.response_id, self.model = self.response_id or chunk.id, chunk.model or self.model
        if chunk.usage:
            self.usage = read_usage(chunk.usage, "prompt_tokens", "completion_tokens")
        events: list[Delta | ToolUseStart] = []
        if not chunk.choices:
            return events
        choice = chunk.choices[0]
        if delta := choice.delta:
            if thought := delta.reasoning_content or delta.reasoning:
                events.append(self.reasoning(thought))
                if self._keeps_reasoning_text:
                    self.state["text_field"] = "reasoning_content" if delta.reasoning_content else "reasoning"
            if text := delta.content or delta.refusal:
                events += [self.text(text)] if isinstance(text, str) else self._feed_parts(text)
            if delta.tool_calls:
                events += map(self._feed_call, delta.tool_calls)
            if (
                delta.thinking_blocks
                or delta.reasoning_details
                or delta.reasoning_items
                or delta.provider_specific_fields
            ):
                self._keep_signatures(delta)
        if choice.error:
            raise classify_event(choice.error)
        if choice.finish_reason:
            self.finish(choice.finish_reason)
            if native := (choice.provider_specific_fields or {}).get("native_finish_reason"):
                self.finish(native)
        return events

    def finish(self, reason: str) -> None:
        """There may be several names for one ending, and the worst counts."""
        if self.finish_reason in (None, "stop"):
            if _FAILED.search(reason):
                raise ModelFailure("server", f"The model stopped with {reason}.")
            self.finish_reason = _FINISH_REASONS.get(reason, "stop")
        if self.state.keys() & {"thinking_blocks", "reasoning_details", "reasoning_items"}:
            # The signed blocks hold the text already.
            self.state.pop("text_field", None)

    def _feed_parts(self, parts: list[Json]) -> Iterator[Delta]:
        """Mistral's reasoning models send content as a list."""
        for part in parts:
            if thought := "".join(piece.get("text", "") for piece in part.get("thinking") or ()):
                yield self.reasoning(thought)
            if part.get("text"):
                yield self.text(part["text"])

    def _feed_call(self, delta: _CallDelta) -> Delta | ToolUseStart:
        function = delta.function or _Function()
        # litellm packs Gemini's signature into the id as well as into its own field.
        call_id = (delta.id or "").partition("__thought__")[0]
        call = self._by_index.get(delta.index)
        # Some servers give every call the same index, or none, or the same id.
        begins = function.name and (not call_id or function.arguments)
        if call is None or (call_id and call.id and call_id != call.id) or (begins and _is_whole(call)):
            call = self._by_index[delta.index] = PartialCall(call_id, "")
            self.calls.append(call)
        call.id, call.name = call.id or call_id, call.name or function.name or ""
        if function.arguments not in (None, ""):
            arguments = function.arguments
            call.arguments.append(arguments if isinstance(arguments, str) else to_json(arguments))
        for name in ("provider_specific_fields", "extra_content"):
            if value := getattr(delta, name):
                call.state[name] = value
        if call.announced or not call.name:
            return STILL_WORKING
        call.announced = True
        return ToolUseStart(call.id, call.name)

    def _keep_signatures(self, delta: _Delta) -> None:
        for block in delta.thinking_blocks or ():
            _join(self.state.setdefault("thinking_blocks", []), block, ("thinking",))
        for block in delta.reasoning_details or ():
            _join(self.state.setdefault("reasoning_details", []), block, ("text", "summary"))
        if delta.reasoning_items:
            self.state.setdefault("reasoning_items", []).extend(delta.reasoning_items)
        if signatures := (delta.provider_specific_fields or {}).get("thought_signatures"):
            self.state["provider_specific_fields"] = {"thought_signatures": signatures}


def _is_whole(call: PartialCall) -> bool:
    if not call.arguments or not call.arguments[-1].rstrip().endswith("}"):
        return False
    try:
        msgspec.json.decode("".join(call.arguments))
    except (ValueError, RecursionError):
        return False
    return True


def _join(blocks: list[Json], piece: Json, text_keys: tuple[str, ...]) -> None:
    """Streamed pieces continue the last block until it is signed. Encrypted blocks come whole."""
    last = blocks[-1] if blocks else None
    same = last is not None and all(last.get(key) == piece.get(key) for key in ("type", "index"))
    if last is None or not same or last.get("signature") or "data" in piece:
        blocks.append(dict(piece))
        return
    for key, value in piece.items():
        if value:
            last[key] = (last.get(key) or "") + value if key in text_keys else value
