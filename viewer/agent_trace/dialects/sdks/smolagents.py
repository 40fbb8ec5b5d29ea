"""smolagents, through OpenInference. An agent answers by calling a tool, which may be in code that the model wrote."""

from typing import Any

from msgspec.structs import replace

from agent_trace.dialects.dialect import Dialect, at, has_key
from agent_trace.dialects.sdks import openinference
from agent_trace.spans import Attributes, Facts, SpanData
from agent_trace.text import parsed, parsed_python

_LAST_STEP = "FinalAnswerStep(output="


def _identify(facts: Facts, _: Attributes) -> Facts:
    name = facts.label.removesuffix(".run")
    return replace(facts, label=name, agent=name, usage_may_be_cumulative=True)


def _request(span: SpanData) -> Any:
    """`smolagents.task` is that of the run before."""
    task = at(parsed(span.attributes.get("input.value")), "task")
    return [{"role": "user", "content": task}] if task else None


def _answer(span: SpanData) -> Any:
    """A streamed run's output is all of its events as Python prints them, and the last has the answer."""
    output = span.attributes.get("output.value")
    if not isinstance(output, str) or _LAST_STEP not in output:
        return None if output == openinference.HIDDEN else output
    printed = output.rpartition(_LAST_STEP)[2].removesuffix(")")
    match parsed_python(f"[{printed}]"):
        case [answer]:
            return answer
    return printed


DIALECT = Dialect(
    recognises=has_key("smolagents."), identify=_identify, content={"request": _request, "answer": _answer}
)
