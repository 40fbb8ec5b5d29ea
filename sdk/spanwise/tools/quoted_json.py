"""Some models send a list or an object as a string of JSON. This undoes that, where a schema allows no string."""

import re
from typing import Any

import msgspec

_JSON_TYPES = {list: "array", dict: "object", type(None): "null"}
# The start of a JSON string that holds a list, an object or null. Most arguments have none, and need no more work.
_QUOTED = re.compile(r'"(?:\s|\\[nrt])*(?:[\[{]|null)')


def unquote_json(text: str, schema: dict[str, Any]) -> str:
    """`text` with such strings replaced by what they hold, at any depth. Anything else is left for validation."""
    if not _QUOTED.search(text):
        return text
    try:
        value = msgspec.json.decode(text)
        unquoted = _unquoted(value, [schema], schema)
        return text if unquoted == value else msgspec.json.encode(unquoted).decode()
    except (ValueError, RecursionError):
        return text
    except (AttributeError, LookupError, TypeError):
        # A toolset's schema may be malformed, or refer to another document. Then we cannot tell what it allows.
        return text


def _unquoted(value: Any, schemas: list[Any], root: dict[str, Any]) -> Any:
    """`schemas` are the alternatives that `value` may fit."""
    if not schemas or not isinstance(value, str | list | dict):
        return value
    options = [option for schema in schemas for option in _options(schema, root)]
    if isinstance(value, str):
        value = _decoded(value, options)
    if isinstance(value, dict):
        objects = [option for option in options if "object" in _types(option)]
        return {key: _unquoted(part, _property_schemas(objects, key), root) for key, part in value.items()}
    if isinstance(value, list):
        arrays = [option for option in options if "array" in _types(option)]
        return [_unquoted(part, [_item_schema(one, index) for one in arrays], root) for index, part in enumerate(value)]
    return value


def _decoded(text: str, options: list[dict[str, Any]]) -> Any:
    allowed = {name for option in options for name in _types(option)}
    if "string" in allowed or not allowed & {"array", "object"}:
        return text
    try:
        value = msgspec.json.decode(text)
    except ValueError:
        return text
    return value if _JSON_TYPES.get(type(value)) in allowed else text


def _options(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """A schema's alternatives, with references followed."""
    if isinstance(schema, bool):
        return [{}] if schema else []
    if "$ref" in schema:
        target = root
        for key in schema["$ref"].removeprefix("#").split("/")[1:]:
            target = target[key]
        return _options(target, root) if schema["$ref"].startswith("#") else [{}]
    if "type" not in schema and (parts := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")):
        return [option for part in parts for option in _options(part, root)]
    return [schema]


def _types(schema: dict[str, Any]) -> list[str]:
    # With no type, anything goes.
    named = schema.get("type", ["string", "array", "object"])
    return [named] if isinstance(named, str) else named


def _property_schemas(objects: list[dict[str, Any]], key: str) -> list[Any]:
    declared = [one["properties"][key] for one in objects if key in one.get("properties", ())]
    return declared or [one.get("additionalProperties", True) for one in objects]


def _item_schema(array: dict[str, Any], index: int) -> Any:
    leading = array.get("prefixItems", ())
    return leading[index] if index < len(leading) else array.get("items", True)
