"""Structured output. The model answers by calling one more tool, or with JSON text."""

import json
import re
from contextlib import suppress
from typing import Any

from spanwise.errors import OutputError
from spanwise.items import ToolUse, encodable, to_json
from spanwise.tools import ModelOutput, Tool
from spanwise.tools.results import to_text

OUTPUT_TOOL = "final_output"


class OutputTool(Tool):
    """The tool through which a model gives an answer of the agent's `output` type."""

    is_part_of_the_loop = True

    def __init__(self, output_type: Any) -> None:
        async def finish(value: Any) -> ModelOutput[Any]:
            return ModelOutput(value)

        description = "Give your final answer. This is the only way to finish, so call it once you have all you need."
        super().__init__(
            name=OUTPUT_TOOL, description=description, parameters=output_type, execute=finish, idempotent=True
        )
        self.is_wrapped = self._schema.is_wrapped

    def parse_answer(self, text: str) -> Any:
        """Raises ValueError with a message for the model."""
        text = _only_the_json(text)
        # A type that is not an object is asked for as {"value": ...}, but models also give it bare. Try both, the
        # likelier first, and report that one's problem.
        wrapped, bare = self._schema.parse, self._schema.parse_bare
        first, second = (wrapped, bare) if re.match(r'\s*\{\s*"value"\s*:', text) else (bare, wrapped)
        try:
            return first(text)
        except ValueError as error:
            try:
                return second(text)
            except ValueError:
                raise error from None

    def parse_stored(self, text: str) -> Any:
        """A `ModelOutput`'s value, from what `output_json` gave."""
        return self._schema.parse_stored(text)

    def readable_json(self, shown: str, value: object) -> str:
        """`shown`, unless the output type cannot read that back, as with a serialization alias or a computed field."""
        with suppress(ValueError):
            self.parse_stored(shown)
            return shown
        with suppress(ValueError):
            return self._schema.to_stored(self._schema.check(value))
        return shown

    def repair_prompt(self, problem: str) -> str:
        # Some servers ignore the schema in a request, so their model has not seen it yet.
        schema = to_json(self.definition.parameters)
        return f"That answer is not valid: {problem}\nGive it again, as JSON that fits this schema: {schema}"

    def check(self, value: object, tool_name: str) -> Any:
        try:
            return self._schema.check(value)
        except ValueError as error:
            raise OutputError(f"Tool {tool_name} returned a ModelOutput that does not fit output=: {error}") from None


def _only_the_json(text: str) -> str:
    """Strip a code fence, or an explanation after the JSON. Text with two values is ambiguous, and is left to fail."""
    if fenced := re.fullmatch(r"[^{\[`]*```(?:json)?(.*)```[^{\[`]*", text, re.DOTALL | re.IGNORECASE):
        return fenced[1]
    text = text.lstrip()
    with suppress(ValueError, RecursionError):
        value, end = json.JSONDecoder().raw_decode(text)
        if isinstance(value, dict | list) and not re.search(r"[{\[]", text[end:]):
            return text[:end]
    return text


def output_json(call: ToolUse, value: object, output_tool: OutputTool | None = None) -> str:
    """The JSON from which another process can read a call's output again."""
    if call.is_answer:
        return call.content.strip() or "{}"
    shown = _shown_json(value)
    return output_tool.readable_json(shown, value) if output_tool else shown


def _shown_json(value: object) -> str:
    text = to_text(value)
    if not isinstance(value, str):
        # The text of a value that cannot be encoded is a sentence, and not JSON.
        with suppress(ValueError, RecursionError):
            json.loads(text)
            return text
    return to_json(encodable(text))
