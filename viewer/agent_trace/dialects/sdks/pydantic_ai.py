"""pydantic-ai, where it departs from the GenAI conventions."""

from typing import Any

from agent_trace.dialects.dialect import OLDER_CONVENTION, Dialect, attribute
from agent_trace.spans import SpanData
from agent_trace.text import as_text


def _response(span: SpanData) -> Any:
    result = span.attributes.get("final_result")
    return None if result is None else [{"role": "assistant", "content": as_text(result)}]


DIALECT = Dialect(
    rank=OLDER_CONVENTION,
    facts={"agent": ("agent_name",)},
    usage={"cost": ("operation.cost",)},
    content={"response": _response, "arguments": attribute("tool_arguments"), "result": attribute("tool_response")},
)
