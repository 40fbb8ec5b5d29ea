"""JSON schemas in the forms that providers take."""

from collections.abc import Callable
from typing import Any

from spanwise.items import to_json

Schema = dict[str, Any]

_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not")
# Inlining can multiply a schema's size at each level.
_MAX_INLINED = 2000

# What Claude's constrained decoding takes.
_ENFORCEABLE_KEYWORDS = ("type", "properties", "required", "items", "anyOf", "enum", "const", "title", "description")
_MAX_OPTIONAL = 24
_MAX_UNIONS = 16


def _map_children(schema: Schema, change: Callable[[Schema], Schema]) -> Schema:
    def visit(value: Any) -> Any:
        if isinstance(value, list):
            return [visit(entry) for entry in value]
        return change(value) if isinstance(value, dict) else value

    changed = dict(schema)
    for keyword, value in schema.items():
        if keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            changed[keyword] = {name: visit(child) for name, child in value.items()}
        elif keyword in _HOLD_SCHEMAS:
            changed[keyword] = visit(value)
    return changed


def with_array_items(schema: Schema) -> Schema:
    """OpenAI refuses an array without `items`, which is how a tuple or a bare list is described."""
    schema = _map_children(schema, with_array_items)
    if schema.get("type") == "array" and "items" not in schema:
        kinds = list({to_json(kind): kind for kind in schema.get("prefixItems", ())}.values())
        if len(kinds) > 1:
            schema["items"] = {"anyOf": kinds}
        else:
            schema["items"] = kinds[0] if kinds else {}
    return schema


def without_references(root: Schema) -> Schema:
    """Each `$ref` is replaced by its target. Where a schema recurs, it becomes any object."""
    inlined = 0

    def inline(schema: Schema, within: tuple[str, ...]) -> Schema:
        nonlocal inlined
        schema = {keyword: value for keyword, value in schema.items() if keyword not in ("$defs", "definitions")}
        reference = schema.pop("$ref", None)
        schema = _map_children(schema, lambda child: inline(child, within))
        if reference is None:
            return schema
        inlined += 1
        target = _target(root, reference)
        if target is None or reference in within or inlined > _MAX_INLINED:
            return {"type": "object"} | schema
        return inline(target, (*within, reference)) | schema

    return inline(root, ())


def _target(root: Schema, reference: str) -> Schema | None:
    found: Any = root if reference.startswith("#") else None
    for step in reference.split("/")[1:]:
        found = found.get(step) if isinstance(found, dict) else None
    return found if isinstance(found, dict) else None


def enforceable_by_claude(root: Schema) -> Schema | None:
    """The schema as Claude can enforce it, with its bounds in words. None if that would rule out a valid answer."""
    optional = unions = 0
    fits = True

    def restrict(schema: Schema) -> Schema:
        nonlocal optional, unions, fits
        schema = {"anyOf" if keyword == "oneOf" else keyword: value for keyword, value in schema.items()}
        schema.pop("discriminator", None)
        kinds = schema.get("type", ())
        kept = _map_children({key: value for key, value in schema.items() if key in _ENFORCEABLE_KEYWORDS}, restrict)
        if "object" in kinds:
            takes_other_keys = schema.pop("additionalProperties", False)
            if takes_other_keys or not schema.get("properties"):
                fits = False
            optional += len(schema.get("properties", {}).keys() - schema.get("required", ()))
            kept["additionalProperties"] = False
        is_any_value = not schema.keys() & {"type", "anyOf", "enum", "const"}
        is_untyped_array = "array" in kinds and "items" not in schema
        if is_any_value or is_untyped_array:
            fits = False
        if "anyOf" in schema or isinstance(kinds, list):
            unions += 1
        if bounds := {key: value for key, value in schema.items() if key not in _ENFORCEABLE_KEYWORDS}:
            kept["description"] = f"{schema.get('description', '')} {to_json(bounds)}".strip()
        return kept

    result = restrict(without_references(root))
    return result if fits and optional <= _MAX_OPTIONAL and unions <= _MAX_UNIONS else None
