"""OpenAI's Chat Completions, which most servers speak, and which is litellm's own format too."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from spanwise.items import OutputItem, OutputReasoning, OutputText, ToolDef, ToolUse, parse_object, wire_name
from spanwise.models.codecs import schemas
from spanwise.models.codecs.decoder import (
    STILL_WORKING,
    Decoder,
    Json,
    Part,
    finish_reason_of,
    json_text,
    read_usage,
    web_citation,
)
from spanwise.models.codecs.encoder import Content, Dialect, Encoder, TurnPair, separate_files, wire_arguments
from spanwise.models.failures import classify_event
from spanwise.models.protocol import ModelResponse, SentSettings
from spanwise.models.quirks import Quirk

# The fields in which servers, and litellm, sign a message and a call.
_SIGNED_REASONING = ("thinking_blocks", "reasoning_details", "reasoning_items")
_CALL_STATE = ("provider_specific_fields", "extra_content")
# Where litellm takes the blocks that the other formats keep.
_BLOCK_FIELDS = {"thinking": "thinking_blocks", "redacted_thinking": "thinking_blocks", "reasoning": "reasoning_items"}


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
    annotations: list[Json] | None = None
    thinking_blocks: list[Json] | None = None
    reasoning_details: list[Json] | None = None
    reasoning_items: list[Json] | None = None
    provider_specific_fields: Json | None = None


class _Choice(Struct, gc=False):
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None
    native_finish_reason: str | None = None
    error: Any = None


class Chunk(Struct, gc=False):
    id: str | None = None
    model: str | None = None
    choices: list[_Choice] | None = None
    usage: Any = None
    error: Any = None


class ChatDecoder(Decoder):
    event_type = Chunk
    reads_think_tags = True

    def __init__(self, origin: Json) -> None:
        super().__init__(origin)
        self._calls: dict[int | None, Part] = {}
        # Calls whose name has not arrived yet.
        self._nameless: dict[int | None, _CallDelta] = {}
        # This format signs a whole message, not its parts.
        self._state: Json = {}
        # The pieces of each signed block, by the field that they came in.
        self._pieces: dict[str, list[list[Json]]] = {}
        # Whether the provider takes unsigned reasoning back in later requests.
        self.keeps_reasoning_text = True

    def read(self, chunk: Chunk) -> None:
        if chunk.usage:
            self.usage = read_usage(chunk.usage, "prompt_tokens", "completion_tokens")
            self._audio_tokens = (chunk.usage.get("prompt_tokens_details") or {}).get("audio_tokens") or 0
        if chunk.error:
            raise classify_event(chunk.error)
        self.response_id, self.model = self.response_id or chunk.id, chunk.model or self.model
        if not chunk.choices:
            return
        choice = chunk.choices[0]
        if delta := choice.delta or choice.message:
            if thought := delta.reasoning_content or delta.reasoning:
                self.reasoning(thought)
                self._state["text_field"] = "reasoning_content" if delta.reasoning_content else "reasoning"
            if text := delta.content or delta.refusal:
                if isinstance(text, str):
                    self.text(text)
                else:
                    self._read_parts(text)
            if delta.tool_calls:
                for call in delta.tool_calls:
                    self._read_call(call)
            if delta.annotations:
                for source in (note.get("url_citation") or {} for note in delta.annotations):
                    self.citations += web_citation(source.get("url"), source.get("title"), source.get("content"))
            if (
                delta.thinking_blocks
                or delta.reasoning_details
                or delta.reasoning_items
                or delta.provider_specific_fields
            ):
                self._keep_signatures(delta)
        if choice.error:
            raise classify_event(choice.error)
        # A stream may give several reasons, and any other wins over "stop".
        if choice.finish_reason and (self.reason is None or finish_reason_of(self.reason) == "stop"):
            blocked = choice.native_finish_reason and finish_reason_of(choice.native_finish_reason) == "content_filter"
            self.reason = choice.native_finish_reason if blocked else choice.finish_reason

    def _read_parts(self, parts: list[Json]) -> None:
        """Mistral's reasoning models send content as a list."""
        for part in parts:
            self.reasoning("".join(piece.get("text", "") for piece in part.get("thinking") or ()))
            self.text(part.get("text") or "")

    def _read_call(self, delta: _CallDelta) -> None:
        function = delta.function or _Function()
        arguments = function.arguments if isinstance(function.arguments, str | None) else json_text(function.arguments)
        # litellm packs Gemini's signature into the id as well as into its own field.
        call_id = (delta.id or "").partition("__thought__")[0]
        if earlier := self._nameless.pop(delta.index, None):
            call_id = call_id or earlier.id or ""
            arguments = (earlier.function or _Function()).arguments + (arguments or "")
        call = self._calls.get(delta.index)
        # Some servers give every call the same index, or none, or the same id.
        has_new_id = call and call.id and call_id and call_id != call.id
        looks_like_a_start = function.name and (not call_id or arguments)
        if call is None or has_new_id or (looks_like_a_start and _has_whole_arguments(call)):
            if not function.name:
                self._nameless[delta.index] = _CallDelta(id=call_id, function=_Function(arguments=arguments or ""))
                self.events.append(STILL_WORKING)
                return
            call = self._calls[delta.index] = self.start_call(call_id, function.name)
        self.arguments(call, arguments or "")
        for name in _CALL_STATE:
            if value := getattr(delta, name):
                call.state[name] = value

    def _keep_signatures(self, delta: _Delta) -> None:
        for block in delta.thinking_blocks or ():
            _add_piece(self._pieces.setdefault("thinking_blocks", []), block)
        for block in delta.reasoning_details or ():
            _add_piece(self._pieces.setdefault("reasoning_details", []), block)
        if delta.reasoning_items:
            self._pieces.setdefault("reasoning_items", []).extend([item] for item in delta.reasoning_items)
        if signatures := (delta.provider_specific_fields or {}).get("thought_signatures"):
            self._state["provider_specific_fields"] = {"thought_signatures": signatures}

    def take_signatures(self, wire: Decoder) -> None:
        """Take the signatures of a decoder that read the provider's own stream, since litellm may lose them."""
        if isinstance(wire, ChatDecoder):
            self._pieces |= wire._pieces
        signed: Json = {}
        for part in wire.parts:
            _add_block(signed, part.state)
        self._pieces |= {name: [[block] for block in blocks] for name, blocks in signed.items()}

    def response(self) -> ModelResponse:
        for nameless in self._nameless.values():
            # The model hears that there is no such tool.
            self.add(ToolUse, (nameless.function or _Function()).arguments, id=nameless.id or "")
        self._state |= {name: list(map(_whole_block, blocks)) for name, blocks in self._pieces.items()}
        if self._pieces or not self.keeps_reasoning_text:
            # The signed blocks hold the text already.
            self._state.pop("text_field", None)
        if self._state:
            self._last_reasoning().state = self._state
        return super().response()

    def _last_reasoning(self) -> Part:
        for part in reversed(self.parts):
            if part.item_class is OutputReasoning:
                return part
        before_calls = next((at for at, part in enumerate(self.parts) if part.item_class is ToolUse), len(self.parts))
        part = Part(OutputReasoning)
        self.parts.insert(before_calls, part)
        return part


def _has_whole_arguments(call: Part) -> bool:
    if not call.pieces or not call.pieces[-1].rstrip().endswith("}"):
        return False
    return parse_object("".join(call.pieces)) is not None


def _add_piece(blocks: list[list[Json]], piece: Json) -> None:
    """Streamed pieces continue the last block until it is signed. Encrypted blocks come whole."""
    last = blocks[-1][-1] if blocks else None
    same = last is not None and all(last.get(key) == piece.get(key) for key in ("type", "index"))
    if last is None or not same or last.get("signature") or "data" in piece:
        blocks.append([])
    blocks[-1].append(piece)


def _whole_block(pieces: list[Json]) -> Json:
    block = pieces[0] | {name: value for piece in pieces[1:] for name, value in piece.items() if value}
    for name in ("thinking", "text", "summary"):
        if isinstance(block.get(name), str):
            block[name] = "".join(piece.get(name) or "" for piece in pieces)
    return block


class ChatEncoder(Encoder):
    decoder_class = ChatDecoder

    def envelope(self, parameters: Json, tools: Sequence[ToolDef], output: ToolDef | None) -> Json:
        if tools:
            ours = [{"type": "function", "function": function_definition(tool, self.dialect)} for tool in tools]
            parameters["tools"] = [*ours, *parameters.get("tools", ())]
        if output:
            schema = {"name": output.name, "schema": function_definition(output, self.dialect)["parameters"]}
            parameters["response_format"] = {"type": "json_schema", "json_schema": schema}
        return parameters

    def sent_settings(self, envelope: Json) -> SentSettings:
        reasoning = envelope.get("reasoning")
        effort = envelope.get("reasoning_effort") or (reasoning.get("effort") if isinstance(reasoning, dict) else None)
        limit = envelope.get("max_completion_tokens", envelope.get("max_tokens"))
        return SentSettings(envelope.get("temperature"), limit, effort)

    async def body(self, envelope: Json) -> Json:
        messages = await self.history()
        if self.dialect.marks_cache and messages:
            messages[-1] = _with_cache_mark(messages[-1])
        if self.instructions:
            system = {"role": self.dialect.system_role, "content": self.instructions}
            # Marked too, so that other conversations can reuse the cached instructions.
            messages.insert(0, _with_cache_mark(system) if self.dialect.marks_cache else system)
        return envelope | {"messages": messages}

    def needs_closing_user_input(self, items: Sequence[OutputItem]) -> bool:
        return Quirk.STRICT_TURNS in self.dialect.quirks or super().needs_closing_user_input(items)

    def encode_pair(self, pair: TurnPair) -> list[Json]:
        messages = [self._assistant(pair.output)] if pair.output else []
        texts, attachments = separate_files(pair.results.values())
        for result, text in zip(pair.results.values(), texts, strict=True):
            messages.append({"role": "tool", "tool_call_id": result.call_id, "content": text})
        if parts := attachments + pair.user_input:
            if texts and Quirk.STRICT_TURNS in self.dialect.quirks:
                messages.append({"role": "assistant", "content": "Noted."})
            words = [part for part in parts if isinstance(part, str)]
            content = "\n\n".join(words) if len(words) == len(parts) else [_part(part) for part in parts]
            messages.append({"role": "user", "content": content})
        return messages

    def _assistant(self, items: Sequence[OutputItem]) -> Json:
        message: Json = {"role": "assistant"}
        text, calls = "", []
        for item in items:
            state = self.own_state(item)
            if isinstance(item, OutputText):
                text += item.content
            elif isinstance(item, ToolUse):
                function = {"name": wire_name(item.name), "arguments": wire_arguments(item)}
                call = {"id": self.call_id(item.tool_use_id), "type": "function", "function": function}
                calls.append(call | {name: state[name] for name in _CALL_STATE if name in state})
            elif state:
                _add_reasoning(message, state, items)
        if text or not calls:
            message["content"] = text
        if calls:
            message["tool_calls"] = calls
            if Quirk.NEEDS_REASONING_TEXT in self.dialect.quirks:
                message.setdefault("reasoning_content", "")
        return message


def _add_reasoning(message: Json, state: Json, items: Sequence[OutputItem]) -> None:
    if text_field := state.get("text_field"):
        message[text_field] = "".join(item.content for item in items if isinstance(item, OutputReasoning))
    for name in _SIGNED_REASONING:
        if name in state:
            message.setdefault(name, []).extend(state[name])
    _add_block(message, state)
    if "provider_specific_fields" in state:
        message["provider_specific_fields"] = state["provider_specific_fields"]


def _add_block(message: Json, state: Json) -> None:
    if block_field := _BLOCK_FIELDS.get(state.get("block", {}).get("type")):
        message.setdefault(block_field, []).append(state["block"])


def function_definition(tool: ToolDef, dialect: Dialect) -> Json:
    schema = tool.parameters
    if Quirk.NO_SCHEMA_REFERENCES in dialect.quirks:
        schema = schemas.without_references(schema)
    return {
        "name": wire_name(tool.name),
        "description": tool.description,
        "parameters": schemas.with_array_items(schema),
    }


def _with_cache_mark(message: Json) -> Json:
    content = message.get("content")
    if not content:
        return message
    *before, last = content if isinstance(content, list) else [_part(content)]
    return message | {"content": [*before, last | {"cache_control": {"type": "ephemeral"}}]}


def _part(part: Content) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if part.form == "image":
        return {"type": "image_url", "image_url": {"url": part.url}}
    if part.form == "audio" and (extension := part.filename.rpartition(".")[2]) in ("wav", "mp3"):
        return {"type": "input_audio", "input_audio": {"data": part.base64, "format": extension}}
    return {"type": "file", "file": {"filename": part.filename, "file_data": part.url}}
