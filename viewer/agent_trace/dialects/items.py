"""Conversation items, and reading them from the shapes of message that many SDKs share."""

import hashlib
import json
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from agent_trace.text import as_text, parsed

INSTRUCTIONS = "instructions"
# The type of item that text has, by its role. Text of any other role is the user's.
_TEXT_TYPES = {
    **dict.fromkeys(("system", "developer"), INSTRUCTIONS),
    **dict.fromkeys(("assistant", "model", "ai", "tool-call"), "output_text"),
    **dict.fromkeys(("tool", "tool-response"), "tool_result_text"),
}
# In OpenAI's Responses API these stand among the messages.
_RESPONSES_ITEMS = ("function_call", "function_call_output", "reasoning")


class Item(Struct, frozen=True, omit_defaults=True):
    """One step of a conversation, with the types and fields of spanwise's history.

    `type` is `instructions`, `input_text`, `output_text`, `tool_use`, `tool_result_text` and so on. A tool call's
    `content` is its arguments as JSON, and a file's is its hash, with its media type in `kind`. `citations` is a JSON
    list of the sources that a provider gave for a text.
    """

    type: str
    content: str
    tool_use_id: str = ""
    name: str = ""
    kind: str = ""
    is_error: bool = False
    citations: str = ""

    @property
    def is_result(self) -> bool:
        """Whether this is what a tool returned, or its error."""
        return self.type.startswith("tool_result")

    @property
    def meaning(self) -> tuple[str, str, str]:
        """What is left when ids and the spelling of JSON arguments are ignored."""
        return self.type, self.name, canonical(self.content) if self.type == "tool_use" else self.content


def canonical(arguments: str) -> str:
    """One spelling for equal JSON arguments."""
    value = parsed(arguments or "{}")
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, ensure_ascii=False)


def from_messages(messages: Any, role: str) -> list[Item]:
    """Items from a list of messages, one message, or bare content; `role` is for those that name none."""
    value = parsed(messages)
    entries = value if isinstance(value, list) else [value]
    if all(map(is_message, entries)):
        return [item for entry in entries for item in from_message(entry, role)]
    return from_message({"content": blocks_or_text(messages)}, role)


def is_message(entry: Any) -> bool:
    return isinstance(entry, dict) and (
        bool(entry.keys() & {"role", "parts", "tool_calls"}) or entry.get("type") in _RESPONSES_ITEMS
    )


def blocks_or_text(content: Any) -> Any:
    """Content that may be JSON-encoded blocks. Other JSON is what the user or the model wrote, and stays text."""
    value = parsed(content)
    is_blocks = isinstance(value, list) and all(isinstance(each, dict) and _is_block(each) for each in value)
    return value if is_blocks and value else content


def _is_block(block: dict[str, Any]) -> bool:
    if "type" in block:
        return str(block["type"]) in ("text", "tool_use", "tool_result", "thinking", "image", "image_url")
    return len(block) == 1 and bool(block.keys() & {"text", "toolUse", "toolResult", "reasoningContent", "image"})


def from_message(message: dict[str, Any], role: str) -> list[Item]:
    role = str(message.get("role") or role).lower()
    content = message.get("parts") or message.get("content") or message.get("contents")
    if call_id := message.get("tool_call_id"):
        return [_result(call_id, content, message.get("status") == "error")]
    if message.get("type") in _RESPONSES_ITEMS:
        content = [message]
    text_type = _TEXT_TYPES.get(role, "input_text")
    parts = (_part(part, text_type) for part in _listed(content))
    items = [item for item in parts if item.content or item.type != "output_text"]
    for call in _listed(message.get("tool_calls")):
        if isinstance(call, dict):
            function = call["function"] if isinstance(call.get("function"), dict) else call
            items.append(_call(call.get("id"), function.get("name"), function.get("arguments", function.get("args"))))
    # LangChain repeats among its calls those that Anthropic's content already holds.
    calls = {item.tool_use_id: item for item in reversed(items) if item.type == "tool_use" and item.tool_use_id}
    return [item for item in items if item.type != "tool_use" or calls.get(item.tool_use_id, item) is item]


def _listed(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [] if value in (None, "") else [value]


def _part(part: Any, text_type: str) -> Item:
    match part:
        case {"type": "server_tool_call"}:
            details = part.get("server_tool_call", part)
            arguments = details.get("arguments", details) if isinstance(details, dict) else details
            return replace(_call(part.get("id"), part.get("name"), arguments), type="provider_tool_use")
        case {"type": "server_tool_call_response"}:
            details = part.get("server_tool_call_response")
            found = details.get("content", details) if isinstance(details, dict) else details
            return Item("provider_tool_result", as_text(found), as_text(part.get("id")))
        case {"type": "tool_call" | "tool_use"}:
            return _call(part.get("id"), part.get("name"), part.get("arguments", part.get("input")))
        case {"type": "tool-call"}:
            return _call(part.get("toolCallId"), part.get("toolName"), part.get("input", part.get("args")))
        case {"type": "function_call"}:
            return _call(part.get("call_id"), part.get("name"), part.get("arguments"))
        case {"function_call": dict(call)} | {"functionCall": dict(call)}:
            return _call(call.get("id"), call.get("name"), call.get("args"))
        case {"toolUse": dict(call)}:
            return _call(call.get("toolUseId"), call.get("name"), call.get("input"))
        case {"type": "tool_call_response" | "tool_result"}:
            response = part.get("response", part.get("result", part.get("content")))
            return _result(part.get("id", part.get("tool_use_id")), response, part.get("is_error") is True)
        case {"type": "tool-result", "output": {"type": str(form), "value": value}}:
            return _result(part.get("toolCallId"), value, form.startswith("error"))
        case {"type": "tool-result"}:
            return _result(part.get("toolCallId"), part.get("result", part.get("output")), part.get("isError") is True)
        case {"type": "function_call_output"}:
            return _result(part.get("call_id"), part.get("output"), False)
        case {"function_response": dict(result)} | {"functionResponse": dict(result)}:
            return _result(result.get("id"), result.get("response"), reports_error(result.get("response")))
        case {"toolResult": dict(result)}:
            return _result(result.get("toolUseId"), result.get("content"), result.get("status") == "error")
        case {"type": "reasoning", "summary": list(summary)}:
            return Item("output_reasoning", result_text(summary or None))
        case {"type": "reasoning" | "thinking"}:
            return Item("output_reasoning", as_text(part.get("content", part.get("thinking", part.get("text")))))
        case {"reasoningContent": {"reasoningText": {"text": text}}} | {"thought": True, "text": text}:
            return Item("output_reasoning", as_text(text))
        case {"type": "file" | "blob" | "uri" | "image" | "image_url"} | {"image": _}:
            return Item("input_file", _file_hash(part), kind=as_text(part.get("mime_type")))
        case {"inline_data": dict(file)} | {"file_data": dict(file)}:
            return Item("input_file", _file_hash(file), kind=as_text(file.get("mime_type")))
        case {"type": "text", "content": text} | {"text": text}:
            return Item(text_type, as_text(text))
    return Item(text_type, as_text(part))


def reports_error(response: Any) -> bool:
    """Gemini's convention for a function that failed."""
    return isinstance(response, dict) and bool(response.get("error"))


def _call(call_id: Any, name: Any, arguments: Any) -> Item:
    if isinstance(arguments, dict):  # their spelling was lost, so use the one that spanwise writes
        arguments = json.dumps(arguments, ensure_ascii=False, separators=(",", ":"), default=repr)
    return Item("tool_use", as_text(arguments), as_text(call_id), as_text(name))


def _result(call_id: Any, response: Any, is_error: bool) -> Item:
    match response:
        case {"type": "file", "file_id": _}:
            kind = as_text(response.get("mime_type"))
            return Item("tool_result_file", _file_hash(response), as_text(call_id), kind=kind)
    return Item("tool_result_text", result_text(response), as_text(call_id), is_error=is_error)


def result_text(response: Any) -> str:
    """A tool's result, without the text blocks that some SDKs wrap around it."""
    blocks = response if isinstance(response, list) else []
    texts = list(map(_block_text, blocks))
    return "".join(map(as_text, texts)) if texts and None not in texts else as_text(response)


def _block_text(block: Any) -> Any:
    match block:
        case {"type": "text" | "summary_text", "text": text} | {"type": "text", "content": text}:
            return text
        case {"text": text} if len(block) == 1:
            return text
    return None


def _file_hash(part: dict[str, Any]) -> str:
    if str(part.get("file_id")).startswith("sha256:"):
        return str(part["file_id"])
    return "sha256:" + hashlib.sha256(as_text(part.get("uri", part)).encode(errors="replace")).hexdigest()
