"""What the decoders share: ordered parts and their deltas, broken characters, and what an ending means."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from typing import Any, ClassVar

import msgspec
from msgspec import Struct

from spanwise.errors import ModelFailure
from spanwise.events import Delta, DeltaOutputReasoning, DeltaOutputText, DeltaToolArguments, ToolUseStart
from spanwise.items import (
    OutputItem,
    OutputReasoning,
    OutputText,
    ProviderToolResult,
    ProviderToolUse,
    ToolUse,
    encodable,
)
from spanwise.models.codecs.think_tags import ThinkTags
from spanwise.models.failures import cut_stream
from spanwise.models.protocol import FinishReason, ModelResponse
from spanwise.usage import UNREPORTED, Usage

Json = dict[str, Any]
Streamed = Delta | ToolUseStart | DeltaToolArguments

DONE = b"[DONE]"
STILL_WORKING = DeltaOutputText("")

# Every provider's words for an ending, in lower case.
_ENDINGS: dict[FinishReason, str] = {
    "stop": r"stop|stop_sequence|end|end_turn|eos|eos_token|completed?|tool_calls?|tool_use|function_call",
    "length": r"length|model_length|max_(output_)?tokens|model_context_window_exceeded",
    "pause": r"pause_turn|compaction",
    "content_filter": r"content_filter(ed)?|refusal|sensitive|guardrail_intervened|model_armor|blocklist|spii|jailbreak"
    r"|language|(image_)?(safety|recitation|prohibited_content)",
}
# The words for an ending that another attempt may avoid.
_FAILED = r"error|abort|insufficient|malformed|unexpected|too_many|missing|cancel|^other$"


class Part(Struct):
    """One item of a response, as it arrives."""

    item_class: type[OutputItem]
    id: str = ""
    name: str = ""
    pieces: list[str] = []
    # What its issuer needs back.
    state: Json = {}
    # The sources of a text, with the fields of `Citation`.
    citations: list[Json] = []
    # The first half of a character that a chunk ended in.
    half: str = ""


class Decoder(ABC):
    """Builds one response from its stream. `origin` is stored with each item's signatures."""

    # What `read` takes.
    event_type: ClassVar[Any]
    reads_think_tags: ClassVar[bool] = False

    def __init__(self, origin: Json) -> None:
        self._origin = origin
        self._decode = _json_reader(self.event_type)
        self._think_tags = ThinkTags() if self.reads_think_tags else None
        # The part that more text or reasoning would extend.
        self._open: Part | None = None
        self.parts: list[Part] = []
        self.events: list[Streamed] = []
        # Whether the next text may be added to the last of `events`, which costs less than an event of its own.
        self.joins_deltas = False
        self._last_delta: Delta | None = None
        self.usage = UNREPORTED
        self._audio_tokens = 0
        # How many web searches the provider bills for.
        self.searches = 0
        # The name and usage of each other model that the provider consulted. `usage` leaves them out.
        self.consulted: list[tuple[str, Usage]] = []
        # Sources that were given for the whole response. They go to its last text.
        self.citations: list[Json] = []
        # The provider's own word for why the answer ended.
        self.reason: str | None = None
        # Whether the provider has said that no more events follow.
        self.ended = False
        self.received_any = False
        self.response_id: str | None = None
        self.model: str | None = None

    @abstractmethod
    def read(self, event: Any) -> None:
        """Take one event, or a whole response from a server that does not stream."""

    def feed(self, received: Iterable[bytes]) -> None:
        """Read the data of some events. Their deltas wait in `take()`, even if one of them fails."""
        decode, read = self._decode, self.read
        try:
            for data in received:
                if self.ended or data == DONE:
                    self.ended = True
                    return
                try:
                    event = decode(data)
                except ValueError:
                    if data.strip() in (DONE, b""):
                        self.ended = data.strip() == DONE
                        continue
                    # Slower, but it takes the lone surrogates that msgspec refuses.
                    event = msgspec.convert(json.loads(data.decode(errors="replace")), self.event_type)
                read(event)
                self.received_any = True
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ModelFailure("server", f"The stream is malformed: {error}") from None

    def take(self) -> list[Streamed]:
        """The deltas and tool starts since it was last called."""
        events, self.events = self.events, []
        return events

    def text(self, text: str) -> None:
        if self._think_tags is None:
            self._write(OutputText, DeltaOutputText, text)
        else:
            self._write_thought_and_answer(*self._think_tags.split(text))
            if self._think_tags.answering:
                self._think_tags = None

    def reasoning(self, text: str) -> None:
        self._write(OutputReasoning, DeltaOutputReasoning, text)

    def _write_thought_and_answer(self, thought: str, answer: str) -> None:
        self._write(OutputReasoning, DeltaOutputReasoning, thought)
        self._write(OutputText, DeltaOutputText, answer)

    def _write(self, item_class: type[OutputItem], delta_class: type[Delta], text: str) -> None:
        if not text:
            return
        part = self._open
        if part is None or part.item_class is not item_class:
            part = self._open = Part(item_class)
            self.parts.append(part)
        if part.half or not text.isascii():
            text = _whole_characters(part, text)
            if not text:
                return
        if self.joins_deltas and part.pieces and self.events and self.events[-1] is self._last_delta:
            self._last_delta.delta += text
        else:
            self._last_delta = delta_class(text, not part.pieces)
            self.events.append(self._last_delta)
        part.pieces.append(text)

    def close_part(self) -> Part | None:
        """End the open text or reasoning, and return it. Any more begins a new item."""
        if self._think_tags is not None:
            self._write_thought_and_answer(*self._think_tags.flush())
        part, self._open = self._open, None
        return part

    def add(self, item_class: type[OutputItem], content: str = "", *, id: str = "", name: str = "") -> Part:
        """Add a part that has no deltas."""
        self.close_part()
        part = Part(item_class, encodable(id), encodable(name), [content] if content else [])
        self.parts.append(part)
        return part

    def add_opaque_block(self, block: Json) -> None:
        """Add a block that only its issuer can read."""
        self.add(OutputReasoning).state["block"] = block

    def start_call(self, call_id: str, name: str) -> Part:
        call = self.add(ToolUse, id=call_id, name=name)
        self.events.append(ToolUseStart(call.id, call.name))
        return call

    def arguments(self, call: Part, text: str) -> None:
        if call.half or not text.isascii():
            text = _whole_characters(call, text)
        if text:
            call.pieces.append(text)
            self.events.append(DeltaToolArguments(call.id, text))

    def reported_usage(self) -> Usage:
        """The usage that the provider has reported so far."""
        return self.usage

    def audio_tokens(self) -> int:
        """How many of the uncached input tokens were audio, which has its own price."""
        return self._audio_tokens

    def finish_reason(self) -> FinishReason:
        """Raises ModelFailure unless the answer is known to have ended well."""
        if self.reason is None:
            # Some servers never give a reason. Their usage and their closing event show that nothing was cut off.
            if self.ended and self.reported_usage().complete and self.parts:
                return "stop"
            raise cut_stream(self.received_any)
        if known := finish_reason_of(self.reason):
            return known
        failed = re.search(_FAILED, self.reason, re.IGNORECASE)
        raise ModelFailure("server" if failed else "unknown", f"The model stopped with {encodable(self.reason)}.")

    def response(self) -> ModelResponse:
        finish_reason = self.finish_reason()
        calls = [part for part in self.parts if part.item_class is ToolUse]
        if calls and finish_reason == "length" and not calls[-1].pieces:
            # A call cut off before its arguments must not pass for one that has none.
            calls[-1].pieces.append("{")
        if calls and finish_reason in ("stop", "pause"):
            finish_reason = "tool_call"
        if self.citations and (texts := [part for part in self.parts if part.item_class is OutputText]):
            texts[-1].citations += self.citations
        items = [self._item(part) for part in self.parts if part.pieces or part.state or part.item_class is ToolUse]
        return ModelResponse(items, finish_reason, self.reported_usage(), self.response_id, self.model)

    def _item(self, part: Part) -> OutputItem:
        content = "".join(part.pieces)
        data = json_text(self._origin | part.state) if part.state else None
        if part.item_class is ToolUse or part.item_class is ProviderToolUse:
            return part.item_class(part.id, part.name, content or "{}", provider_data=data)
        if part.item_class is ProviderToolResult:
            return ProviderToolResult(part.id, content, provider_data=data)
        if part.item_class is OutputText:
            citations = json_text(part.citations) if part.citations else None
            return OutputText(content, provider_data=data, citations=citations)
        return OutputReasoning(content, provider_data=data)


def web_citation(url: object, title: object, text: object) -> list[Json]:
    """One citation, or none if its source is not a web page. Front ends make links of these."""
    if not isinstance(url, str) or not url.lower().startswith(("http://", "https://")):
        return []
    words = {"title": title, "text": text}
    return [{"url": url} | {name: value for name, value in words.items() if value and isinstance(value, str)}]


@cache
def _json_reader(event_type: Any) -> Callable[[bytes], Any]:
    return msgspec.json.Decoder(event_type).decode


@lru_cache(maxsize=256)
def finish_reason_of(reason: str) -> FinishReason | None:
    return next((name for name, words in _ENDINGS.items() if re.fullmatch(words, reason.lower())), None)


def json_text(value: object) -> str:
    """JSON for a value that came from a provider, and so may hold lone surrogates."""
    try:
        return msgspec.json.encode(value).decode()
    except UnicodeEncodeError:
        return _mended(json.dumps(value, ensure_ascii=False))


def _whole_characters(part: Part, text: str) -> str:
    """A server that counts in UTF-16 can end a chunk in the middle of a character."""
    text, part.half = part.half + text, ""
    if "\ud800" <= text[-1:] <= "\udbff":
        text, part.half = text[:-1], text[-1]
    return _mended(text)


def _mended(text: str) -> str:
    """Join the halves of surrogate pairs, and replace those that stay alone."""
    return encodable(text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass"))


def read_usage(usage: Json | None, input_key: str, output_key: str) -> Usage:
    """Both of OpenAI's formats nest their details under KEY_details. All zeros means that nothing was counted."""
    if not usage or not (usage.get(input_key) or usage.get(output_key)):
        return UNREPORTED
    inputs, outputs = usage.get(f"{input_key}_details") or {}, usage.get(f"{output_key}_details") or {}
    input_tokens, output_tokens = usage.get(input_key), usage.get(output_key)
    if input_tokens and output_tokens is not None:
        # Some servers, such as Gemini's, count reasoning only in the total. It is billed as output.
        output_tokens = max(output_tokens, (usage.get("total_tokens") or 0) - input_tokens)
    return Usage(
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        cache_read_tokens=inputs.get("cached_tokens", usage.get("num_cached_tokens")),
        cache_write_tokens=inputs.get("cache_write_tokens", inputs.get("cache_creation_tokens")),
        reasoning_tokens=outputs.get("reasoning_tokens"),
        cost=_reported_cost(usage),
        complete=input_tokens is not None and output_tokens is not None,
    )


def _reported_cost(usage: Json) -> float | None:
    cost = usage.get("cost")
    if not isinstance(cost, int | float):
        return None
    if usage.get("is_byok"):
        # With the user's own provider key, OpenRouter's cost is only its fee. The provider bills the rest.
        cost += (usage.get("cost_details") or {}).get("upstream_inference_cost") or 0
    return float(cost)
