"""What an MCP server sends, as what a model can take. It reads raw JSON, so that one odd part spoils no other."""

import base64
import json
import logging
import re
from contextlib import suppress
from typing import Any

from spanwise.errors import ToolError
from spanwise.items import IMAGES_AND_PDF, TEXT_TYPES, File, media_type, to_json

logger = logging.getLogger("spanwise.tools")


def usable_tools(listed: list[Any]) -> list[dict[str, Any]]:
    """Each tool that has a name and takes an object, with only the fields that a model gets."""
    tools = []
    for entry in listed:
        fields = entry if isinstance(entry, dict) else {}
        name, description, schema = fields.get("name"), fields.get("description"), fields.get("inputSchema") or {}
        if isinstance(name, str) and name and (parameters := _parameters(schema)):
            description = description if isinstance(description, str) else ""
            tools.append({"name": name, "description": description, "inputSchema": parameters})
        else:
            logger.warning("The MCP tool %r is left out: it needs a name, and the schema of an object.", name)
    return tools


def _parameters(schema: Any) -> dict[str, Any] | None:
    if not isinstance(schema, dict):
        return None
    # Servers write null for what they mean to leave out.
    schema = {"type": "object", "properties": {}} | {key: value for key, value in schema.items() if value is not None}
    properties, required = schema["properties"], schema.get("required", [])
    is_valid = (
        schema["type"] == "object"
        and isinstance(schema.get("$schema", ""), str)
        and isinstance(properties, dict)
        and all(isinstance(one, dict | bool) for one in properties.values())
        and isinstance(required, list)
        and all(isinstance(name, str) for name in required)
    )
    return schema if is_valid else None


def read_result(result: dict[str, Any]) -> str | list[str | File]:
    """A call's result, as a function tool would return it. Raises ToolError if the server marks it as an error."""
    content = result.get("content") or []
    blocks = content if isinstance(content, list) else [content]
    is_error = bool(result.get("isError"))
    # An error result holds only text.
    parts = [_part(block, allow_file=not is_error) for block in blocks]
    structured = result.get("structuredContent")
    if structured is not None and not _is_repeated(structured, blocks, parts):
        parts.append(to_json(structured))
    if any(isinstance(part, File) for part in parts):
        return parts
    text = "\n".join(map(str, parts))
    if is_error:
        raise ToolError(text or "The tool failed.")
    return text


def _part(block: Any, *, allow_file: bool) -> str | File:
    if not isinstance(block, dict):
        return block if isinstance(block, str) else to_json(block)
    source = block["resource"] if isinstance(block.get("resource"), dict) else block
    data = source.get("data", source.get("blob"))
    if isinstance(data, str):
        return _file(data, str(source.get("mimeType") or "unknown type"), source.get("uri"), allow_file)
    text = source.get("text")
    return text if isinstance(text, str) else to_json(block)


def _file(encoded: str, stated_type: str, uri: object, allow_file: bool) -> str | File:
    kind = media_type(stated_type).replace("image/jpg", "image/jpeg")
    name = f"{str(uri)[:200]}, " if uri else ""
    try:
        data = base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError:
        return f"[The tool returned a file ({name}{kind}) that is not valid base64.]"
    # A run cannot choose what a server returns, so a file that some model would refuse must not reach a request.
    if data and allow_file and kind in IMAGES_AND_PDF:
        return File.from_bytes(data, kind)
    if TEXT_TYPES.fullmatch(kind):
        charset = re.search(r'charset="?([\w-]+)', stated_type, re.IGNORECASE)
        with suppress(ValueError, LookupError):
            return data.decode(charset[1] if charset else "utf-8-sig")
    return f"[The tool returned a file ({name}{kind}, {len(data):,} bytes) that cannot be shown.]"


def _is_repeated(structured: Any, blocks: list[Any], parts: list[str | File]) -> bool:
    """Whether the content holds the structured result already, as the MCP specification advises servers to do."""
    if structured == {}:
        return bool(parts)
    forms = [structured]
    # Servers wrap a value that is not an object under one of these keys.
    if isinstance(structured, dict) and structured.keys() in ({"result"}, {"content"}):
        forms += structured.values()
    readings = [_readings(part) for part in parts if isinstance(part, str)]
    for form in forms:
        if any(form in one for one in readings):
            return True
        # A list may come as one block for each element.
        if isinstance(form, list) and form:
            pairs = zip(form, readings, strict=False)
            is_spread = len(form) == len(readings) and all(element in reading for element, reading in pairs)
            if is_spread or form == blocks:
                return True
    return False


def _readings(text: str) -> list[Any]:
    """The values that a text can stand for: itself, its JSON, or JSON that follows some words."""
    with suppress(ValueError, RecursionError):
        return [text, json.loads(text)]
    if start := re.search(r"[\[{]", text):
        with suppress(ValueError, RecursionError):
            return [text, json.JSONDecoder().raw_decode(text, start.start())[0]]
    return [text]
