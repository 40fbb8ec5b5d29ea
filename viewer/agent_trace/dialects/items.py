"""Conversation items, and reading them from every SDK's way of writing a message."""

import hashlib
import json
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from agent_trace.text import as_text, parsed

INSTRUCTIONS = "instructions"
_ROLES = dict.fromkeys(("system", "developer"), INSTRUCTIONS) | dict.fromkeys(
    ("assistant", "model", "ai"), "output_text"
)


class Item(Struct, frozen=True):
    """One step of a conversation, with the types and fields of spanwise's history."""

    type: str
    content: str
    tool_use_id: str = ""
    name: str = ""
    kind: str = ""
    is_error: bool = False

    @property
    def is_result(self) -> bool:
        return self.type.startswith("tool_result")

    @property
    def meaning(self) -> tuple[str, str, str]:
        """What is left when ids and the spelling of JSON arguments are ignored."""
        return self.type, self.name, canonical(self.content) if self.type == "tool_use" else self.content


def canonical(arguments: str) -> str:
    value = parsed(arguments or "{}")
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, ensure_ascii=False)


def from_messages(messages: Any, role: str) -> list[Item]:
    """Items from a list of messages, one message, or bare content; `role` is for those that name none."""
    value = parsed(messages)
    entries = value if isinstance(value, list) else [value]
    if all(isinstance(entry, dict) and entry.keys() & {"role", "parts", "tool_calls"} for entry in entries):
        return [item for entry in entries for item in from_message(entry, role)]
    return from_message({"content": blocks_or_text(messages)}, role)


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
        return [_result(call_id, content, False)]
    text_type = _ROLES.get(role, "input_text")
    items = [_part(part, text_type) for part in _listed(content)]
    for call in _listed(message.get("tool_calls")):
        if isinstance(call, dict):
            function = call["function"] if isinstance(call.get("function"), dict) else call
            items.append(_call(call.get("id"), function.get("name"), function.get("arguments")))
    return items


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value in (None, "") else [value]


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
        case {"toolUse": dict(call)}:
            return _call(call.get("toolUseId"), call.get("name"), call.get("input"))
        case {"type": "tool_call_response" | "tool_result"}:
            response = part.get("response", part.get("result", part.get("content")))
            return _result(part.get("id", part.get("tool_use_id")), response, part.get("is_error") is True)
        case {"toolResult": dict(result)}:
            return _result(result.get("toolUseId"), result.get("content"), result.get("status") == "error")
        case {"type": "reasoning" | "thinking"}:
            return Item("output_reasoning", as_text(part.get("content", part.get("thinking", part.get("text")))))
        case {"reasoningContent": {"reasoningText": {"text": text}}}:
            return Item("output_reasoning", as_text(text))
        case {"type": "file" | "blob" | "uri" | "image" | "image_url"} | {"image": _}:
            return Item("input_file", _file_hash(part), kind=as_text(part.get("mime_type")))
        case {"type": "text", "content": text} | {"text": text}:
            return Item(text_type, as_text(text))
    return Item(text_type, as_text(part))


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
    if blocks and all(isinstance(each, dict) and "text" in each and _is_block(each) for each in blocks):
        return "".join(as_text(block["text"]) for block in blocks)
    return as_text(response)


def _file_hash(part: dict[str, Any]) -> str:
    if str(part.get("file_id")).startswith("sha256:"):
        return str(part["file_id"])
    return "sha256:" + hashlib.sha256(as_text(part.get("uri", part)).encode(errors="replace")).hexdigest()
