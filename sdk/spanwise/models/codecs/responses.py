"""OpenAI's Responses, and Open Responses. The server stores nothing: reasoning travels in the history."""

from collections.abc import Iterator, Sequence
from typing import Any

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
from spanwise.models.codecs.chat import function_definition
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
from spanwise.models.codecs.encoder import Content, Encoder, TurnPair, wire_arguments
from spanwise.models.failures import classify_event
from spanwise.models.protocol import SentSettings
from spanwise.models.quirks import Quirk

_TEXT_DELTAS = ("response.output_text.delta", "response.refusal.delta")
_REASONING_DELTAS = (
    "response.reasoning_summary_text.delta",
    "response.reasoning_text.delta",
    "response.reasoning.delta",
)
# The fields in which the provider's own tools say what they were asked.
_TOOL_INPUTS = ("action", "arguments", "code", "input", "queries", "revised_prompt")


class _Response(Struct, gc=False):
    id: str | None = None
    model: str | None = None
    status: str | None = None
    output: list[Json] | None = None
    usage: Json | None = None
    incomplete_details: Json | None = None
    error: Any = None


class _Event(_Response, gc=False):
    """An event, or a whole response, which has no type."""

    type: str | None = None
    delta: Any = None
    output_index: int | None = None
    summary_index: int | None = None
    item: Json | None = None
    response: _Response | None = None
    code: Any = None
    message: Any = None


class ResponsesDecoder(Decoder):
    event_type = _Event
    reads_think_tags = True

    def __init__(self, origin: Json) -> None:
        super().__init__(origin)
        # Calls that have begun and not finished, by their position in the output.
        self._calls: dict[int | None, Part] = {}
        # The kinds of text that have had deltas since an item of that kind was last finished.
        self._streamed: set[str] = set()
        self._has_reasoned = False

    def read(self, event: _Event) -> None:
        kind = event.type
        if kind in _TEXT_DELTAS:
            self._streamed.add("message")
            self.text(event.delta)
        elif kind in _REASONING_DELTAS:
            self._streamed.add("reasoning")
            self.reasoning(event.delta)
        elif kind == "response.function_call_arguments.delta":
            if call := self._calls.get(event.output_index):
                self.arguments(call, event.delta)
        elif kind == "response.reasoning_summary_part.added" and event.summary_index:
            self.reasoning("\n\n")
        elif kind == "response.output_item.added" and event.item and event.item["type"] == "function_call":
            self._calls[event.output_index] = self.start_call(event.item["call_id"], event.item["name"])
        elif kind == "response.output_item.done" and event.item:
            self._finish_item(event.item)
        elif kind == "error" or event.error:
            raise classify_event(event.error or {"code": event.code, "message": event.message})
        elif kind in ("response.completed", "response.incomplete", "response.failed") and event.response:
            self._finish(event.response, event.response.status or kind.removeprefix("response."))
        elif kind is None and event.output is not None:
            self._finish(event, event.status or "completed")
        elif self.parts:
            self.events.append(STILL_WORKING)

    def _finish_item(self, item: Json) -> None:
        kind = item["type"]
        if kind == "message":
            self._finish_message(item)
        elif kind == "reasoning":
            self._finish_reasoning(item)
        elif kind == "function_call":
            self._finish_call(item)
        elif kind.endswith("_call"):
            asked = json_text({name: item[name] for name in _TOOL_INPUTS if item.get(name)})
            call_id = item.get("call_id") or item.get("id") or ""
            # Opening a page that was found is free.
            if kind == "web_search_call" and (item.get("action") or {}).get("type", "search") == "search":
                self.searches += 1
            name = item.get("name") or kind.removesuffix("_call")
            self.add(ProviderToolUse, asked, id=call_id, name=name).state["block"] = item
        elif kind.endswith("_output"):
            found = json_text(item.get("output") or item.get("tools"))
            self.add(ProviderToolResult, found, id=item.get("call_id") or item.get("id") or "").state["block"] = item
        else:
            self.add_opaque_block(item)
        self._streamed.discard(kind)

    def _finish_message(self, item: Json) -> None:
        contents = item.get("content") or ()
        if "message" not in self._streamed:
            self.text("".join(content.get("text") or content.get("refusal") or "" for content in contents))
        annotations = [note for content in contents for note in content.get("annotations") or ()]
        if part := self._part_that_ends(OutputText):
            self._store_fields(part, item, {"phase": item.get("phase"), "annotations": annotations})
            part.citations = [citation for content in contents for citation in _citations(content)]

    def _finish_reasoning(self, item: Json) -> None:
        if "reasoning" not in self._streamed:
            self.reasoning("\n\n".join(piece["text"] for piece in item.get("content") or item.get("summary") or ()))
        part = self._part_that_ends(OutputReasoning)
        if item.get("encrypted_content") or item.get("content"):
            block = {name: value for name, value in item.items() if name != "status" and value is not None}
            (part or self.add(OutputReasoning)).state["block"] = block
            self._has_reasoned = True

    def _part_that_ends(self, item_class: type[OutputItem]) -> Part | None:
        """The part of the item that is ending. Some servers end an item only after the next has begun."""
        if not self.parts or self.parts[-1].item_class is item_class or item_class is OutputText:
            self.close_part()
        streamed = ("message" if item_class is OutputText else "reasoning") in self._streamed
        candidates = self.parts if streamed else self.parts[-1:]
        part = next((part for part in reversed(candidates) if part.item_class is item_class), None)
        return None if part is None or part.state else part

    def _finish_call(self, item: Json) -> None:
        begun = next((index for index, call in self._calls.items() if call.id == item["call_id"]), -1)
        call = self._calls.pop(begun, None) or self.start_call(item["call_id"], item["name"])
        if not call.pieces:
            self.arguments(call, item.get("arguments") or "")
        elif item.get("arguments"):
            call.pieces = [item["arguments"]]
        self._store_fields(call, item, {"namespace": item.get("namespace")})

    def _store_fields(self, part: Part, item: Json, fields: Json) -> None:
        """Store the fields to send back. After reasoning they include the id, by which OpenAI pairs the two."""
        fields["id"] = item.get("id") if self._has_reasoned else None
        if kept := {name: value for name, value in fields.items() if value}:
            part.state["fields"] = kept

    def _finish(self, response: _Response, status: str) -> None:
        self.response_id, self.model, self.ended = response.id, response.model, True
        self.usage = read_usage(response.usage, "input_tokens", "output_tokens")
        if status == "failed":
            raise classify_event(response.error or "The response failed.")
        if not self.parts:
            for item in response.output or ():
                self._finish_item(item)
        for call in self._calls.values():
            # It never finished. Broken arguments keep it from running.
            call.pieces = ["{"]
        reason = (response.incomplete_details or {}).get("reason")
        if status == "incomplete" or reason:
            self.reason = "content_filter" if reason and finish_reason_of(reason) == "content_filter" else "length"
        else:
            self.reason = status


def _citations(content: Json) -> Iterator[Json]:
    for note in content.get("annotations") or ():
        passage = (content.get("text") or "")[note.get("start_index") or 0 : note.get("end_index") or 0]
        yield from web_citation(note.get("url"), note.get("title"), passage)


class ResponsesEncoder(Encoder):
    decoder_class = ResponsesDecoder

    def envelope(self, parameters: Json, tools: Sequence[ToolDef], output: ToolDef | None) -> Json:
        """The parameters come under their Chat Completions names, since that is how litellm maps them."""
        body: Json = {"store": False} | parameters
        body["include"] = list(dict.fromkeys(["reasoning.encrypted_content", *body.get("include", ())]))
        body.pop("stream_options", None)
        for name in ("max_tokens", "max_completion_tokens"):
            if name in body:
                body["max_output_tokens"] = body.pop(name)
        if effort := body.pop("reasoning_effort", None):
            body["reasoning"] = {"effort": effort, **body.get("reasoning", {})}
        if verbosity := body.pop("verbosity", None):
            body["text"] = {"verbosity": verbosity, **body.get("text", {})}
        ours = [{"function": function_definition(tool, self.dialect)} for tool in tools]
        if listed := [*ours, *body.get("tools", ())]:
            # Strict is the default here, and refuses optional arguments.
            plain = {"type": "function", "strict": False}
            body["tools"] = [plain | tool["function"] if "function" in tool else tool for tool in listed]
        if isinstance(choice := body.get("tool_choice"), dict) and "function" in choice:
            body["tool_choice"] = {"type": "function", **choice["function"]}
        answer = body.pop("response_format", None)
        if output:
            schema = function_definition(output, self.dialect)["parameters"]
            answer = {"type": "json_schema", "json_schema": {"name": output.name, "schema": schema}}
        if answer:
            shape = {"strict": False, **answer["json_schema"]} if "json_schema" in answer else {}
            body["text"] = {**body.get("text", {}), "format": {"type": answer["type"], **shape}}
        return body

    def sent_settings(self, envelope: Json) -> SentSettings:
        effort = envelope.get("reasoning", {}).get("effort")
        return SentSettings(envelope.get("temperature"), envelope.get("max_output_tokens"), effort)

    async def body(self, envelope: Json) -> Json:
        body = envelope | {"input": await self.history()}
        if self.instructions:
            body["instructions"] = self.instructions
        return body

    def encode_pair(self, pair: TurnPair) -> list[Json]:
        items = self._output(pair.output)
        for result in pair.results.values():
            texts = [part for part in result.content if isinstance(part, str)]
            output = "\n".join(texts) if len(texts) == len(result.content) else list(map(_part, result.content))
            items.append({"type": "function_call_output", "call_id": result.call_id, "output": output})
        if pair.user_input:
            items.append({"type": "message", "role": "user", "content": list(map(_part, pair.user_input))})
        return items

    def _output(self, items: Sequence[OutputItem]) -> list[Json]:
        output: list[Json] = []
        has_reasoned = False
        if Quirk.CALLS_LAST in self.dialect.quirks:
            items = sorted(items, key=lambda item: isinstance(item, ToolUse))
        for item in items:
            state = self.own_state(item)
            # An id is refused without the reasoning that led to it.
            fields = {name: value for name, value in state.get("fields", {}).items() if has_reasoned or name != "id"}
            if isinstance(item, ToolUse):
                call = {"call_id": self.call_id(item.tool_use_id), "name": wire_name(item.name)}
                output.append({"type": "function_call", **call, "arguments": wire_arguments(item), **fields})
            elif isinstance(item, OutputText):
                if item.content:
                    output.append(_message(item.content, fields))
            elif "block" in state:
                output.append(state["block"])
                has_reasoned |= isinstance(item, OutputReasoning)
            else:
                # Reasoning that was kept for a whole message, as litellm gives it, goes before all of it.
                output = [*state.get("reasoning_items", ()), *output]
        # Reasoning is refused unless something follows it.
        while output and output[-1]["type"] == "reasoning":
            output.pop()
        return output


def _message(text: str, fields: Json) -> Json:
    annotations = fields.pop("annotations", [])
    message = {"type": "message", "role": "assistant", **fields}
    if "id" not in fields:
        return message | {"content": text}
    content = {"type": "output_text", "text": text, "annotations": annotations}
    return message | {"status": "completed", "content": [content]}


def _part(part: Content) -> Json:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    if part.form == "image":
        return {"type": "input_image", "image_url": part.url, "detail": "auto"}
    return {"type": "input_file", "filename": part.filename, "file_data": part.url}
