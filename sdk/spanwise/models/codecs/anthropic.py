"""Anthropic's Messages, which Claude speaks on Vertex AI too."""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from spanwise.items import (
    OutputReasoning,
    OutputText,
    ProviderToolResult,
    ProviderToolUse,
    ToolDef,
    ToolUse,
    parse_object,
    wire_name,
)
from spanwise.models.codecs import schemas
from spanwise.models.codecs.decoder import STILL_WORKING, Decoder, Json, Part, json_text, web_citation
from spanwise.models.codecs.encoder import Content, Encoder, TurnPair, is_blank, wire_arguments
from spanwise.models.failures import classify_event
from spanwise.models.protocol import SentSettings
from spanwise.models.quirks import Quirk
from spanwise.usage import Usage

_CACHE_MARK = {"cache_control": {"type": "ephemeral"}}
_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_LEAST_THINKING_TOKENS = 1024
# A history with tool calls is refused unless the request has a tool.
_NO_TOOLS = {
    "tools": [{"name": "unavailable", "description": "No tool can be used now.", "input_schema": {"type": "object"}}],
    "tool_choice": {"type": "none"},
}


class _Event(Struct, gc=False):
    """An event, or a whole message."""

    type: str = ""
    delta: Json | None = None
    content_block: Json | None = None
    message: "_Event | None" = None
    usage: Json | None = None
    error: Any = None
    id: str | None = None
    model: str | None = None
    content: list[Json] | None = None
    stop_reason: str | None = None
    index: int | None = None


class _Block(Struct):
    """A content block that has begun."""

    fields: Json
    call: Part | None = None
    # The arguments of one of the provider's own tools, or the text of a thought.
    pieces: list[str] = []


class AnthropicDecoder(Decoder):
    event_type = _Event

    def __init__(self, origin: Json) -> None:
        super().__init__(origin)
        self._blocks: dict[int | None, _Block] = {}
        self._counts: Json = {}

    def read(self, event: _Event) -> None:
        kind, delta = event.type, event.delta
        if kind == "content_block_delta" and delta:
            if delta["type"] == "text_delta":
                self.text(delta["text"])
            else:
                self._extend(self._blocks[event.index], delta)
        elif kind == "content_block_start" and event.content_block:
            self._blocks[event.index] = self._start(event.content_block)
        elif kind == "content_block_stop" and event.index in self._blocks:
            self._stop(self._blocks.pop(event.index))
        elif kind in ("message_start", "message"):
            self._read_message(event.message or event)
        elif kind == "message_delta":
            self.reason = (delta or {}).get("stop_reason") or self.reason
            self._read_usage(event.usage, is_final=True)
        elif kind == "message_stop":
            self.ended = True
        elif event.error:
            raise classify_event(event.error)
        elif self.parts or self._blocks:
            self.events.append(STILL_WORKING)

    def _read_message(self, message: _Event) -> None:
        self.response_id, self.model, self.reason = message.id, message.model, message.stop_reason
        self._read_usage(message.usage, is_final=bool(message.stop_reason))
        for fields in message.content or ():
            self._stop(self._start(fields))

    def _start(self, fields: Json) -> _Block:
        self.close_part()
        block = _Block(fields)
        if fields["type"] == "text":
            self.text(fields.get("text") or "")
        elif fields["type"] == "thinking":
            block.pieces.append(fields.get("thinking") or "")
            self.reasoning(block.pieces[0])
        elif fields["type"] == "tool_use":
            block.call = self.start_call(fields["id"], fields["name"])
        return block

    def _extend(self, block: _Block, delta: Json) -> None:
        kind = delta.pop("type")
        if kind == "thinking_delta":
            block.pieces.append(delta["thinking"])
            self.reasoning(delta["thinking"])
        elif kind == "input_json_delta" and block.call:
            self.arguments(block.call, delta["partial_json"])
        elif kind == "input_json_delta":
            block.pieces.append(delta["partial_json"])
            self.events.append(STILL_WORKING)
        elif kind == "citations_delta":
            block.fields["citations"] = [*(block.fields.get("citations") or ()), delta["citation"]]
        else:
            # A signature, or a piece of a kind of block that only the provider reads.
            for name, value in delta.items():
                block.fields[name] = (block.fields.get(name) or "") + value if isinstance(value, str) else value

    def _stop(self, block: _Block) -> None:
        fields, kind = block.fields, block.fields["type"]
        if block.call:
            if fields.get("input") and not block.call.pieces:
                self.arguments(block.call, json_text(fields["input"]))
            if (caller := fields.get("caller")) and caller.get("type") != "direct":
                block.call.state["fields"] = {"caller": caller}
        elif kind == "text":
            if (part := self.close_part()) and fields.get("citations"):
                part.state["fields"] = {"citations": fields["citations"]}
                for source in fields["citations"]:
                    part.citations += web_citation(source.get("url"), source.get("title"), source.get("cited_text"))
        elif kind == "thinking":
            part = self.close_part()
            # Thinking without a signature would be refused.
            if fields.get("signature"):
                (part or self.add(OutputReasoning)).state["block"] = fields | {"thinking": "".join(block.pieces)}
        elif kind.endswith("_tool_use"):
            fields["input"] = parse_object("".join(block.pieces)) or fields.get("input") or {}
            asked = json_text(fields["input"])
            self.add(ProviderToolUse, asked, id=fields["id"], name=fields["name"]).state["block"] = fields
        elif kind.endswith("_tool_result"):
            found = json_text(_without_opaque_data(fields.get("content")))
            self.add(ProviderToolResult, found, id=fields["tool_use_id"]).state["block"] = fields
        else:
            self.add_opaque_block(fields)

    def _read_usage(self, usage: Json | None, *, is_final: bool) -> None:
        self._counts |= {name: value for name, value in (usage or {}).items() if value is not None}
        counts = self._counts
        self.searches = counts.get("server_tool_use", {}).get("web_search_requests") or 0
        total = _usage(counts, complete=is_final and bool(usage))
        # The totals leave out what the provider spent on compacting the conversation, and on an advisor model.
        self.consulted = []
        for step in counts.get("iterations", ()):
            if step.get("type") == "compaction":
                total += _usage(step)
            elif step.get("type") == "advisor_message":
                self.consulted.append((step.get("model", ""), _usage(step)))
        if total.input_tokens or total.output_tokens:
            self.usage = total


def _usage(counts: Json, *, complete: bool = True) -> Usage:
    """Anthropic's `input_tokens` leaves out the cached ones, which ours includes."""
    read, written = counts.get("cache_read_input_tokens"), counts.get("cache_creation_input_tokens")
    return Usage(
        input_tokens=(counts.get("input_tokens") or 0) + (read or 0) + (written or 0),
        output_tokens=counts.get("output_tokens"),
        cache_read_tokens=read,
        cache_write_tokens=written,
        reasoning_tokens=counts.get("output_tokens_details", {}).get("thinking_tokens"),
        complete=complete,
    )


def _without_opaque_data(content: Any) -> Any:
    """A tool's result without its encrypted parts and file data."""
    if isinstance(content, list):
        return list(map(_without_opaque_data, content))
    if isinstance(content, dict):
        return {
            name: _without_opaque_data(value)
            for name, value in content.items()
            if not name.startswith(("encrypted", "data"))
        }
    return content


class AnthropicEncoder(Encoder):
    decoder_class = AnthropicDecoder

    @classmethod
    def takes_schema(cls, schema: Json) -> bool:
        return schemas.enforceable_by_claude(schema) is not None

    def envelope(self, parameters: Json, tools: Sequence[ToolDef], output: ToolDef | None) -> Json:
        if tools:
            ours = [
                {"name": wire_name(tool.name), "description": tool.description, "input_schema": tool.parameters}
                for tool in tools
            ]
            parameters["tools"] = [*ours, *parameters.get("tools", ())]
        if output:
            shape = {"type": "json_schema", "schema": schemas.enforceable_by_claude(output.parameters)}
            parameters["output_config"] = {**parameters.get("output_config", {}), "format": shape}
        fit_thinking(parameters)
        if Quirk.BINDS_REASONING in self.dialect.quirks:
            # These models think by default. The server knows best which blocks are stale, so let it drop them.
            thinking = parameters.get("thinking", {"type": "adaptive"})
            if thinking["type"] in ("adaptive", "enabled"):
                parameters["thinking"] = {"block_binding": {"prefix_mismatch_behavior": "drop_block"}} | thinking
        return parameters

    def sent_settings(self, envelope: Json) -> SentSettings:
        asked, effort = self.dialect.effort, envelope.get("output_config", {}).get("effort")
        thinking = envelope.get("thinking", {}).get("type", "disabled")
        if effort is None and (thinking == "enabled" or (thinking == "disabled" and asked == "none")):
            effort = asked
        return SentSettings(envelope.get("temperature"), envelope.get("max_tokens"), effort)

    async def body(self, envelope: Json) -> Json:
        if "block_binding" in envelope.get("thinking", ()):
            # The server drops it.
            self.drops_stale_reasoning = False
        request, messages = self.request, await self.history()
        body = envelope | {"messages": messages}
        mark = _CACHE_MARK if self.dialect.marks_cache else {}
        if self.instructions:
            # Marked too, so that other conversations can reuse the cached instructions.
            body["system"] = [{"type": "text", "text": self.instructions, **mark}]
        if mark and messages and messages[-1]["role"] == "user":
            messages[-1]["content"][-1] |= mark
        if "tools" not in body and any(isinstance(item, ToolUse) for item in request.messages):
            body |= _NO_TOOLS
        return body

    def betas(self, body: Json) -> Iterable[str]:
        return (_BINDING_BETA,) if "block_binding" in body.get("thinking", ()) else ()

    def encode_pair(self, pair: TurnPair) -> list[Json]:
        replies = [
            {"type": "tool_result", "tool_use_id": result.call_id, "content": list(map(_block, result.content))}
            | ({"is_error": True} if result.is_error else {})
            for result in pair.results.values()
        ]
        turns = {"assistant": self._model_turn(pair), "user": [*replies, *map(_block, pair.user_input)]}
        return [{"role": role, "content": blocks} for role, blocks in turns.items() if blocks]

    def _model_turn(self, pair: TurnPair) -> list[Json]:
        blocks: list[Json] = []
        for item in pair.output:
            state = self.own_state(item)
            if isinstance(item, ToolUse):
                call = {"id": self.call_id(item.tool_use_id), "name": wire_name(item.name)}
                arguments = msgspec.Raw(wire_arguments(item))
                blocks.append({"type": "tool_use", **call, "input": arguments, **state.get("fields", {})})
            elif isinstance(item, OutputText):
                if not is_blank(item.content):
                    blocks.append({"type": "text", "text": item.content, **state.get("fields", {})})
            elif "block" in state:
                blocks.append(state["block"])
            else:
                # Thinking that was kept for a whole message, as litellm gives it, goes before all of it.
                signed = (block for block in state.get("thinking_blocks", ()) if block.keys() & {"signature", "data"})
                thinking = [{name: block[name] for name in block if name != "index"} for block in signed]
                blocks = thinking + blocks
        if pair.user_input:
            # A call of the provider's own tool that has no result is refused once user input follows it.
            answered = {block.get("tool_use_id") for block in blocks}
            blocks = [block for block in blocks if not block["type"].endswith("_tool_use") or block["id"] in answered]
        # A turn that ends with thinking is refused.
        while blocks and blocks[-1]["type"] in ("thinking", "redacted_thinking"):
            blocks.pop()
        return blocks


def has_thinking_budget(parameters: Json) -> bool:
    """Whether Claude is to think on a budget, which it refuses within a round of tool calls that began without."""
    thinking = parameters.get("thinking")
    return isinstance(thinking, dict) and thinking.get("type") == "enabled"


def fit_thinking(parameters: Json) -> None:
    """Leave out what Claude refuses while it thinks, or the thinking if there is no room for it."""
    thinking = parameters.get("thinking") or {}
    if has_thinking_budget(parameters):
        limit = parameters.get("max_tokens")
        if limit and limit <= _LEAST_THINKING_TOKENS:
            del parameters["thinking"]
            return
        if limit and thinking.get("budget_tokens", 0) >= limit:
            parameters["thinking"] = thinking | {"budget_tokens": max(limit // 2, _LEAST_THINKING_TOKENS)}
    if thinking.get("type") in ("enabled", "adaptive"):
        parameters.pop("temperature", None)
        choice = parameters.get("tool_choice")
        if isinstance(choice, dict) and choice.get("type") == "any":
            parameters["tool_choice"] = choice | {"type": "auto"}
        elif choice == "required":
            del parameters["tool_choice"]


def _block(part: Content) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if part.base64 is None:
        return {"type": "image", "source": {"type": "url", "url": part.url}}
    source = {"type": "base64", "media_type": part.kind, "data": part.base64}
    return {"type": "image" if part.form == "image" else "document", "source": source}
