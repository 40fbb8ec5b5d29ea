"""The Open Responses wire format. Nothing is stored on the server: reasoning travels encrypted in the history."""

from collections.abc import Iterator, Sequence
from typing import Any

from spanwise.events import Delta, ToolUseStart
from spanwise.items import OutputItem, OutputText, ToolUse, wire_name
from spanwise.models.codec import (
    STILL_WORKING,
    Decoder,
    Encoder,
    Json,
    PartialCall,
    event_reader,
    malformed,
    read_usage,
    wire_arguments,
    wire_id,
)
from spanwise.models.failures import classify_event
from spanwise.models.files import WireFile

_decode = event_reader(dict)
_TEXT_DELTAS = ("response.output_text.delta", "response.refusal.delta")
_REASONING_DELTAS = (
    "response.reasoning_summary_text.delta",
    "response.reasoning_text.delta",
    "response.reasoning.delta",
)


def responses_parameters(chat: Json) -> Json:
    """Chat Completions parameters under their Responses names. Any others pass unchanged."""
    body: Json = {"store": False} | chat
    body["include"] = list(dict.fromkeys(["reasoning.encrypted_content", *chat.get("include", ())]))
    body.pop("stream_options", None)
    for name in ("max_tokens", "max_completion_tokens"):
        if name in body:
            body["max_output_tokens"] = body.pop(name)
    if effort := body.pop("reasoning_effort", None):
        body["reasoning"] = {"effort": effort, **body.get("reasoning", {})}
    if "tools" in body:
        # Strict is the default here, and refuses optional arguments.
        body["tools"] = [
            {"type": "function", "strict": False, **tool["function"]} if "function" in tool else tool
            for tool in body["tools"]
        ]
    if answer := body.pop("response_format", None):
        shape = {"type": answer["type"], **answer.get("json_schema", {}), "strict": False}
        body["text"] = {"format": shape, **body.get("text", {})}
    return body


class ResponsesEncoder(Encoder):
    def user(self, parts: Sequence[str | WireFile]) -> Iterator[Json]:
        yield {"type": "message", "role": "user", "content": [_part(part) for part in parts]}

    def assistant(self, items: Sequence[OutputItem]) -> Iterator[Json]:
        output: list[Json] = []
        for item in items:
            if isinstance(item, ToolUse):
                call = {"call_id": wire_id(item.tool_use_id), "name": wire_name(item.name)}
                output.append({"type": "function_call", **call, "arguments": wire_arguments(item)})
            elif isinstance(item, OutputText) and item.content:
                content = [{"type": "output_text", "text": item.content}]
                output.append({"type": "message", "role": "assistant", "content": content})
        # Reasoning comes first, and is refused unless something follows it.
        for item in items if output else ():
            yield from self.own_state(item).get("reasoning_items", ())
        yield from output

    def results(self, results: Sequence[tuple[str, Sequence[str | WireFile]]]) -> Iterator[Json]:
        for call_id, parts in results:
            content = [_part(part) for part in parts]
            only_text = all(part["type"] == "input_text" for part in content)
            output = "\n".join(part["text"] for part in content) if only_text else content
            yield {"type": "function_call_output", "call_id": call_id, "output": output}


def _part(part: str | WireFile) -> Json:
    if isinstance(part, str) or part.form == "text":
        return {"type": "input_text", "text": part if isinstance(part, str) else part.content}
    if part.form == "image":
        return {"type": "input_image", "image_url": part.content}
    return {"type": "input_file", "filename": part.filename, "file_data": part.content}


class ResponsesDecoder(Decoder):
    _streamed_text = False

    def feed_json(self, event: bytes) -> list[Delta | ToolUseStart]:
        try:
            return self._feed(_decode(event))
        except (LookupError, TypeError) as error:
            raise malformed(error) from None

    def _feed(self, event: Json) -> list[Delta | ToolUseStart]:
        kind = event.get("type")
        if kind == "error" or event.get("error"):
            raise classify_event(event.get("error") or event)
        self.received_any = True
        if kind in _TEXT_DELTAS:
            self._streamed_text = True
            return [self.text(event["delta"])] if event["delta"] else []
        if kind in _REASONING_DELTAS:
            return [self.reasoning(event["delta"])] if event["delta"] else []
        if kind == "response.output_item.added" and (item := event["item"])["type"] == "function_call":
            self.calls.append(PartialCall(item["call_id"], item["name"]))
            return [ToolUseStart(item["call_id"], item["name"])]
        if kind == "response.output_item.done":
            return self._add_item(event["item"])
        if kind == "response.failed":
            raise classify_event(event["response"].get("error") or "The response failed.")
        if kind in ("response.completed", "response.incomplete"):
            self._finish(event["response"])
        return [STILL_WORKING] if kind == "response.function_call_arguments.delta" else []

    def _add_item(self, item: Json) -> list[Delta | ToolUseStart]:
        if item["type"] == "message" and not self._streamed_text:
            return [self.text(part["text"]) for part in item.get("content") or () if part.get("text")]
        if item["type"] == "function_call":
            call = next((call for call in self.calls if call.id == item["call_id"] and not call.arguments), None)
            if call is None:
                self.calls.append(call := PartialCall(item["call_id"], item["name"]))
            call.arguments = [item.get("arguments") or ""]
        elif item["type"] == "reasoning" and (item.get("encrypted_content") or item.get("content")):
            kept = {key: value for key, value in item.items() if key != "status" and value is not None}
            self.state.setdefault("reasoning_items", []).append(kept)
        return []

    def _finish(self, response: Any) -> None:
        for call in self.calls:
            # Begun and never finished, so it must not run.
            call.arguments = call.arguments or ["{"]
        self.response_id, self.model = response.get("id"), response.get("model")
        self.usage = read_usage(response.get("usage"), "input_tokens", "output_tokens")
        reason = (response.get("incomplete_details") or {}).get("reason")
        cut_short = reason or response.get("status") == "incomplete"
        self.finish_reason = "content_filter" if reason == "content_filter" else "length" if cut_short else "stop"
