"""One pydantic schema validates a tool's arguments or a run's output, and is what the model sees."""

import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Annotated, Any

from spanwise.importing import collector_paused
from spanwise.tools.context import RunContext
from spanwise.tools.docstrings import split_docstring
from spanwise.tools.quoted_json import unquote_json
from spanwise.tools.signature import Signature

with collector_paused():
    from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError, create_model
    from pydantic.json_schema import GenerateJsonSchema

_MAX_PROBLEMS = 10
_ANY = TypeAdapter[Any](Any, config=ConfigDict(ser_json_inf_nan="constants", defer_build=True))


class _Untitled(GenerateJsonSchema):
    """A title only repeats the field's name, and costs tokens."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _json_schema(adapter: TypeAdapter[Any]) -> dict[str, Any]:
    schema = adapter.json_schema(schema_generator=_Untitled)
    if "$ref" in schema:
        # A recursive model's root is a reference, and providers want an object there.
        name = schema.pop("$ref").rpartition("/")[2]
        schema = schema["$defs"][name] | schema
    schema.pop("title", None)
    return schema


def _model_adapter(fields: dict[str, Any]) -> TypeAdapter[Any]:
    return TypeAdapter(create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields))


def _core_nodes(node: Any) -> Iterator[dict[str, Any]]:
    """Every part of what pydantic validates. That can be more than the JSON schema shows."""
    if isinstance(node, dict):
        is_schema = isinstance(node.get("type"), str)
        if is_schema:
            yield node
        children = [child for key, child in node.items() if not (is_schema and key in ("default", "metadata"))]
    else:
        children = node
    for child in children:
        if isinstance(child, dict | list | tuple):
            yield from _core_nodes(child)


class _Parser:
    """Validates a model's JSON into values that hold no context, and that share no data with earlier ones."""

    def __init__(self, adapter: TypeAdapter[Any]) -> None:
        nodes = list(_core_nodes(adapter.core_schema))
        if any(isinstance(node.get("cls"), type) and issubclass(node["cls"], RunContext) for node in nodes):
            raise TypeError("a model would fill in a RunContext. Take the context as a parameter of its own.")
        self._validate = adapter.validate_json
        self.json_schema = _json_schema(adapter)
        # pydantic copies a default only if it is unhashable, but a hashable dataclass or model can be changed too.
        hashable = [node["default"] for node in nodes if "default" in node and isinstance(node["default"], Hashable)]
        self._must_copy = any(map(_is_record, hashable))
        # Other defaults, such as a sentinel or a client, must keep their identity. As deepcopy's memo, this skips them.
        self._never_copied = {id(default): default for default in hashable if not _is_record(default)}

    def parse(self, text: str) -> Any:
        try:
            value = _validated(self._validate, text)
        except ValueError:
            unquoted = unquote_json(text, self.json_schema)
            if unquoted == text:
                raise
            value = _validated(self._validate, unquoted)
        return copy.deepcopy(value, dict(self._never_copied)) if self._must_copy else value


def _is_record(value: object) -> bool:
    return isinstance(value, BaseModel) or dataclasses.is_dataclass(value)


class Schema:
    """Any type as a JSON object. Providers accept no other root, so other types go under "value"."""

    def __init__(self, value_type: Any) -> None:
        self._bare = TypeAdapter[Any](value_type)
        self._parser = _Parser(self._bare)
        self.is_wrapped = "properties" not in self._parser.json_schema
        if self.is_wrapped:
            self._parser = _Parser(_model_adapter({"value": (value_type, ...)}))
        self.json_schema = self._parser.json_schema

    def parse(self, text: str) -> Any:
        """Raises ValueError with a message for the model."""
        value = self._parser.parse(text)
        return value.value if self.is_wrapped else value

    def parse_bare(self, text: str) -> Any:
        return _validated(self._bare.validate_json, text)

    def to_stored(self, value: Any) -> str:
        return self._bare.dump_json(value, by_alias=False, round_trip=True).decode()

    def parse_stored(self, text: str) -> Any:
        return _validated(partial(self._bare.validate_json, by_name=True), text)

    def check(self, value: object) -> Any:
        return _validated(self._bare.validate_python, value)

    def to_json_value(self, value: Any) -> Any:
        dumped = self._bare.dump_python(value, mode="json", by_alias=True, fallback=_type_name)
        return {"value": dumped} if self.is_wrapped else dumped


class SignatureSchema(Schema):
    """A function's parameters. It parses to their keyword arguments."""

    is_wrapped = False

    def __init__(self, signature: Signature, types: dict[str, Any]) -> None:
        parameters = signature.visible
        # Aliases let a parameter be called "json", "copy" or "_id", which pydantic keeps for itself.
        self._names = {f"field_{position}": parameter.name for position, parameter in enumerate(parameters)}
        fields = {
            field: (
                Annotated[types[parameter.name], Field(alias=parameter.name)],
                ... if parameter.default is parameter.empty else parameter.default,
            )
            for field, parameter in zip(self._names, parameters, strict=True)
        }
        self._parser = _Parser(_model_adapter(fields))
        self.json_schema = self._parser.json_schema

    def parse(self, text: str) -> dict[str, Any]:
        fields = vars(self._parser.parse(text))
        return {name: fields[field] for field, name in self._names.items()}

    def to_json_value(self, value: Any) -> Any:
        return _ANY.dump_python(value, mode="json", by_alias=True, fallback=_type_name)


def _type_name(value: object) -> str:
    """For a default that is not data, such as a client."""
    return f"<{type(value).__name__}>"


def tool_schema(signature: Signature, value_type: Any, docstring: str) -> tuple[Schema, str]:
    """A tool's schema, with what the docstring says of each parameter, and the rest of the docstring.

    The schema is that of `value_type`, or, if that is None, of the signature.
    """
    if isinstance(value_type, dict | list | str):
        raise TypeError(f"{signature.owner}: parameters must be a type, such as a pydantic model or list[int].")
    if value_type is None and signature.takes_any_keyword:
        raise TypeError(f"{signature.owner}: a model cannot fill in ** parameters. Use named parameters.")
    types = signature.types() if value_type is None else {}
    try:
        schema = SignatureSchema(signature, types) if value_type is None else Schema(value_type)
    except (TypeError, PydanticUserError) as error:
        raise TypeError(f"{signature.owner}: {error}") from error

    properties = dict(schema.json_schema["properties"])
    if schema.is_wrapped:
        # The docstring knows the value by its parameter's name.
        name = signature.value_parameter()
        properties[name], types[name] = properties["value"], value_type
    hidden = dict.fromkeys([*signature.contexts, *signature.bound], "")
    description, texts = split_docstring(docstring, hidden | {name: str(types.get(name, "")) for name in properties})
    for name, text in texts.items():
        if text and name in properties:
            # A pydantic Field may have described it already.
            both = dict.fromkeys([properties[name].get("description"), text])
            properties[name]["description"] = "\n".join(filter(None, both))
    return schema, description


def _validated(validate: Callable[[Any], Any], value: object) -> Any:
    try:
        return validate(value)
    except ValidationError as error:
        problems = error.errors(include_url=False, include_input=False)[:_MAX_PROBLEMS]
        lines = []
        for problem in problems:
            where = ".".join(map(str, problem["loc"]))
            lines.append(f"{where}: {problem['msg']}" if where else problem["msg"])
        raise ValueError("; ".join(lines)) from None
