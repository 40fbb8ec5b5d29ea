"""Google's generateContent, on the Gemini API and on Vertex AI."""

import base64
import os
import re
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from spanwise.items import (
    OutputItem,
    OutputReasoning,
    OutputText,
    ProviderToolResult,
    ProviderToolUse,
    ToolDef,
    ToolUse,
    wire_name,
)
from spanwise.models.codecs.decoder import Decoder, Json, Part, finish_reason_of, json_text, web_citation
from spanwise.models.codecs.encoder import Content, Encoder, TurnPair, separate_files, wire_arguments
from spanwise.models.failures import classify_event
from spanwise.models.protocol import ModelResponse, SentSettings
from spanwise.usage import Usage

# Every other parameter belongs in generationConfig.
_TOP_LEVEL = ("tools", "toolConfig", "safetySettings", "cachedContent", "labels", "serviceTier", "generationConfig")
# The value that Google documents for a call which another model made.
_UNSIGNED = base64.b64encode(b"skip_thought_signature_validator").decode()
_BEFORE_SIGNATURES = re.compile(r"gemini-[12]\b")


class _Content(Struct, gc=False):
    parts: list[Json] | None = None


class _Candidate(Struct, gc=False, rename="camel"):
    content: _Content | None = None
    finish_reason: str | None = None
    grounding_metadata: Json | None = None


class _Counts(Struct, gc=False, rename="camel"):
    prompt_token_count: int = 0
    tool_use_prompt_token_count: int = 0
    cached_content_token_count: int | None = None
    candidates_token_count: int = 0
    thoughts_token_count: int | None = None
    prompt_tokens_details: list[Json] = []
    cache_tokens_details: list[Json] = []


class _Chunk(Struct, gc=False, rename="camel"):
    candidates: list[_Candidate] | None = None
    usage_metadata: _Counts | None = None
    prompt_feedback: Json | None = None
    response_id: str | None = None
    model_version: str | None = None
    error: Any = None


class GeminiDecoder(Decoder):
    event_type = _Chunk
    _counts: _Counts | None = None

    def __init__(self, origin: Json) -> None:
        super().__init__(origin)
        # A citation names its source by its position among all that the stream has listed.
        self._sources: list[Json] = []
        self._supports: list[Json] = []
        self._queries: list[str] = []

    def read(self, chunk: _Chunk) -> None:
        if chunk.error:
            raise classify_event(chunk.error)
        self.response_id, self.model = chunk.response_id or self.response_id, chunk.model_version or self.model
        if chunk.usage_metadata and chunk.usage_metadata.prompt_token_count:
            self._counts = chunk.usage_metadata
        if chunk.candidates:
            candidate = chunk.candidates[0]
            for part in (candidate.content and candidate.content.parts) or ():
                if len(part) == 1 and "text" in part:
                    self.text(part["text"])
                else:
                    self._read_part(part)
            if grounding := candidate.grounding_metadata:
                self._sources += [source.get("web") or {} for source in grounding.get("groundingChunks") or ()]
                self._supports += grounding.get("groundingSupports") or ()
                self._queries += grounding.get("webSearchQueries") or ()
            if candidate.finish_reason and (self.reason is None or finish_reason_of(self.reason) == "stop"):
                self.reason = candidate.finish_reason
        elif chunk.prompt_feedback and chunk.prompt_feedback.get("blockReason"):
            self.reason = "content_filter"

    def response(self) -> ModelResponse:
        queries = list(dict.fromkeys(filter(None, self._queries)))
        self.searches = len(queries)
        if queries and not any(part.item_class is ProviderToolUse and "search" in part.name for part in self.parts):
            # In a request without function tools, a search has no part of its own, and is reported after the answer.
            self.parts.insert(0, Part(ProviderToolUse, _new_id(), "web_search", [json_text({"queries": queries})]))
        passages: dict[int, list[str | None]] = {}
        for support in self._supports:
            for position in support.get("groundingChunkIndices") or ():
                passages.setdefault(position, []).append((support.get("segment") or {}).get("text"))
        for position, source in enumerate(self._sources):
            for passage in passages.get(position, [None]):
                self.citations += web_citation(source.get("uri"), source.get("title"), passage)
        return super().response()

    def reported_usage(self) -> Usage:
        """Every chunk has the counts so far, so they are read only once."""
        if (counts := self._counts) is None:
            return self.usage
        return Usage(
            input_tokens=counts.prompt_token_count + counts.tool_use_prompt_token_count,
            output_tokens=counts.candidates_token_count + (counts.thoughts_token_count or 0),
            cache_read_tokens=counts.cached_content_token_count,
            reasoning_tokens=counts.thoughts_token_count,
        )

    def audio_tokens(self) -> int:
        def audio(details: list[Json]) -> int:
            return sum(detail.get("tokenCount", 0) for detail in details if detail.get("modality") == "AUDIO")

        counts = self._counts or _Counts()
        return audio(counts.prompt_tokens_details) - audio(counts.cache_tokens_details)

    def _read_part(self, part: Json) -> None:
        signature = part.get("thoughtSignature")
        if call := part.get("functionCall"):
            started = self.start_call(call.get("id") or _new_id(), call["name"])
            self.arguments(started, json_text(call.get("args") or {}))
            if signature:
                started.state["provider_specific_fields"] = {"thought_signature": signature}
            if call.get("id"):
                started.state["fields"] = {"id": call["id"]}
        elif "text" in part and part.get("thought"):
            self.reasoning(part["text"])
            if signature:
                thought = self.close_part() if part["text"] else None
                (thought or self.add(OutputReasoning)).state["block"] = part
        elif "text" in part:
            self._read_text(part, signature)
        elif asked := part.get("executableCode") or part.get("toolCall"):
            name, call_id = asked.get("toolType", "code_execution").lower(), asked.get("id") or _new_id()
            self.add(ProviderToolUse, json_text(asked.get("args", asked)), id=call_id, name=name).state["block"] = part
        elif found := part.get("codeExecutionResult") or part.get("toolResponse"):
            calls = [earlier.id for earlier in self.parts if earlier.item_class is ProviderToolUse]
            text = found.get("output") or json_text(found.get("response", found))
            call_id = found.get("id") or (calls[-1] if calls else "")
            self.add(ProviderToolResult, text, id=call_id).state["block"] = part
        elif part:
            self.add_opaque_block(part)

    def _read_text(self, part: Json, signature: str | None) -> None:
        """A signature comes with the first piece of a text, or in an empty piece after its last."""
        if signature and self.parts and self.parts[-1].state:
            self.close_part()
        self.text(part["text"])
        if not signature:
            return
        if self.parts and self.parts[-1].item_class is OutputText and not self.parts[-1].state:
            self.parts[-1].state["fields"] = {"thoughtSignature": signature}
        else:
            self.add_opaque_block(part)


def _new_id() -> str:
    return f"call_{os.urandom(12).hex()}"


class GeminiEncoder(Encoder):
    decoder_class = GeminiDecoder

    def envelope(self, parameters: Json, tools: Sequence[ToolDef], output: ToolDef | None) -> Json:
        """litellm gives the parameters side by side, some under OpenAI's names and some in snake case."""
        named = {_camel_case("tool_config" if name == "tool_choice" else name): parameters[name] for name in parameters}
        body = {name: named.pop(name) for name in _TOP_LEVEL if name in named}
        if server_side := named.pop("includeServerSideToolInvocations", None):
            body["toolConfig"] = body.get("toolConfig", {}) | {"includeServerSideToolInvocations": server_side}
        config = {name: value for name, value in named.items() if name not in ("stream", "model", "parallelToolCalls")}
        config |= body.pop("generationConfig", {})
        if tools:
            ours = [
                {"name": wire_name(tool.name), "description": tool.description, "parametersJsonSchema": tool.parameters}
                for tool in tools
            ]
            body["tools"] = [{"functionDeclarations": ours}, *body.get("tools", ())]
        if output:
            config |= {"responseMimeType": "application/json", "responseJsonSchema": output.parameters}
        return body | {"generationConfig": config} if config else body

    def sent_settings(self, envelope: Json) -> SentSettings:
        config = envelope.get("generationConfig", {})
        thinking = config.get("thinkingConfig")
        effort = thinking.get("thinkingLevel", self.dialect.effort) if thinking else None
        return SentSettings(config.get("temperature"), config.get("maxOutputTokens"), effort)

    async def body(self, envelope: Json) -> Json:
        body = envelope | {"contents": await self.history()}
        if self.instructions:
            instructions = {"parts": [{"text": self.instructions}]}
            if self.dialect.system_role == "system":
                body["systemInstruction"] = instructions
            else:
                body["contents"].insert(0, instructions | {"role": "user"})
        return body

    def needs_closing_user_input(self, items: Sequence[OutputItem]) -> bool:
        return True

    def encode_pair(self, pair: TurnPair) -> list[Json]:
        model_parts, calls = self._model_turn(pair.output)
        texts, attachments = separate_files(pair.results.values())
        replies = [
            {
                "functionResponse": calls.get(call_id, {"name": "unknown"})
                | {"response": {"error" if result.is_error else "output": text}}
            }
            for (call_id, result), text in zip(pair.results.items(), texts, strict=True)
        ]
        # A turn with function responses may hold nothing else.
        user_parts = [_part(part) for part in attachments + pair.user_input]
        turns = (("model", model_parts), ("user", replies), ("user", user_parts))
        return [{"role": role, "parts": parts} for role, parts in turns if parts]

    def _model_turn(self, items: Sequence[OutputItem]) -> tuple[list[Json], dict[str, Json]]:
        """The parts, and the fields by which a response names each call."""
        parts: list[Json] = []
        calls: dict[str, Json] = {}
        # Histories that went through litellm have these, which may repeat a call's own signature.
        message_signatures: list[str] = []
        for item in items:
            state = self.own_state(item)
            signed = state.get("provider_specific_fields", {})
            if isinstance(item, ToolUse):
                signature = signed.get("thought_signature")
                if not signature and not calls and not _BEFORE_SIGNATURES.search(self.dialect.model):
                    signature = _UNSIGNED
                call = calls[item.tool_use_id] = {"name": wire_name(item.name), **state.get("fields", {})}
                parts.append({"functionCall": call | {"args": msgspec.Raw(wire_arguments(item))}})
                if signature:
                    parts[-1]["thoughtSignature"] = signature
            elif isinstance(item, OutputText):
                if item.content:
                    parts.append({"text": item.content, **state.get("fields", {})})
            elif "block" in state:
                parts.append(state["block"])
            else:
                message_signatures += signed.get("thought_signatures", ())
        is_sent = any(part.get("thoughtSignature") in message_signatures for part in parts)
        if message_signatures and parts and not is_sent:
            parts[0].setdefault("thoughtSignature", message_signatures[0])
        return parts, calls


def _camel_case(name: str) -> str:
    return re.sub(r"_([a-z])", lambda match: match[1].upper(), name)


def _part(part: Content) -> Json:
    return {"text": part} if isinstance(part, str) else {"inlineData": {"mimeType": part.kind, "data": part.base64}}
