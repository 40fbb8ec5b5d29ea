"""Decides whether a settled turn is the run's answer, and sends one back that is not valid."""

import json
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from spanwise.core.run import Run
from spanwise.core.spec import Spec
from spanwise.core.state import Ending, RunFinishReason
from spanwise.errors import AgentError, OutputError, ToolError
from spanwise.events import AnswerSentBack
from spanwise.items import InputText, OutputText, ProviderToolUse, ToolUse
from spanwise.threads import resolved
from spanwise.tools import ToolResult
from spanwise.tools.results import to_text


class Answer(NamedTuple):
    ending: Ending
    output: Any = None


def stored_answer(spec: Spec, ending: Ending) -> Answer:
    """Read an output back from its record, as the type that `spec`, the agent who gave it, asks for."""
    if ending.output_json is None:
        return Answer(ending, None if ending.reason == "approval" else ending.text)
    output_tool = spec.output_tool
    if output_tool is None:
        return Answer(ending, json.loads(ending.output_json))
    # The model's answer may be wrapped in {"value": ...}. A tool's `ModelOutput` never is.
    read = output_tool.parse_answer if ending.reason == "stop" else output_tool.parse_stored
    try:
        return Answer(ending, read(ending.output_json))
    except ValueError as problem:
        raise OutputError(f"The stored output does not fit output=: {problem}") from None


def response_text(run: Run) -> str:
    """The text of the latest response, as far as it could be the answer."""
    count = run.progress.response_items
    items = run.history.last_response()[-count:] if count else ()
    texts: list[str] = []
    has_searched = False
    for item in items:
        if isinstance(item, ProviderToolUse):
            has_searched = True
        elif isinstance(item, OutputText):
            if has_searched and run.spec.output_tool:
                # What a model says before a provider's tool runs, such as "I will search.", is not part of the JSON.
                texts.clear()
            elif has_searched and texts:
                texts.append("\n\n")
            texts.append(item.content)
            has_searched = False
    return "".join(texts)


def from_text(run: Run, text: str) -> Answer | None:
    """The answer in a response that made no calls. None if it was sent back."""
    progress, output_tool = run.progress, run.spec.output_tool
    cut_off = progress.response_finish == "length"
    if output_tool is None:
        return Answer(Ending("length" if cut_off else "stop", text), text)
    try:
        if cut_off:
            raise ValueError("It was cut off at the token limit.")
        value = output_tool.parse_answer(text)
    except ValueError as problem:
        # A model that answers in text is done with its tools. Without them a server can enforce the schema.
        progress.tools_withdrawn = True
        _send_back(run, "schema", str(problem), output_tool.repair_prompt(str(problem)))
        return None
    return Answer(Ending("stop", to_text(value), text), value)


def from_calls(run: Run, results: Mapping[str, ToolResult]) -> Answer | None:
    """The answer, if a call of the latest response gave one. `results` lacks the calls closed by an earlier run."""
    made = [item for item in run.history.last_response() if isinstance(item, ToolUse)]
    output_tool = run.spec.output_tool
    for call in made:
        if call.run_output is None:
            continue
        reason: RunFinishReason = "stop" if call.is_answer else "tool_output"
        result = results.get(call.tool_use_id)
        if result is None or result.output is None:
            value = stored_answer(run.spec, Ending(reason, output_json=call.run_output)).output
        elif output_tool and not call.is_answer:
            value = output_tool.check(result.output.value, call.name)
        else:
            value = result.output.value
        return Answer(Ending(reason, to_text(value), call.run_output), value)
    run.progress.reason = "after_tools"
    if invalid := next((call for call in made if call.is_answer), None):
        result = results.get(invalid.tool_use_id)
        # The call's result has told the model what is wrong.
        _send_back(run, "schema", result.text if result else "It did not fit the output type.", prompt=None)
    return None


async def validated(run: Run, answer: Answer) -> Answer | None:
    """The answer, if the agent's `validate` functions take it. After a handoff that includes the first agent's."""
    for validate in run.spec.validators:
        try:
            verdict = await resolved(validate(run.tool_context(), answer.output))
            if verdict is False and answer.output is not False:
                raise TypeError("validate returned False. To reject an answer, raise ToolError with the reason.")
        except ToolError as problem:
            run.progress.tools_withdrawn = False
            _send_back(run, "validate", str(problem), f"That answer was not accepted: {problem}\nGive a new one.")
            return None
        except Exception as error:
            run.raise_if_fatal(error)
            raise AgentError(f"The validate function of {run.spec.name} raised {error!r}") from error
    return answer


def _send_back(run: Run, check: Literal["schema", "validate"], problem: str, prompt: str | None) -> None:
    """Count an invalid answer, report it, and add `prompt` for the model to read. Raises if it is one too many."""
    progress = run.progress
    progress.invalid_answers += 1
    progress.step, progress.reason = "turn", "output_repair"
    run.span.answer_sent_back(check, problem)
    run.events.emit(AnswerSentBack(problem))
    if prompt is not None:
        run.history.add(run.span.messages.record([InputText(prompt, sends_back=True)], "added"), "loop")
    if progress.invalid_answers > run.spec.retry_strategy.output_repairs:
        # A run that goes on from here has all of its repairs again.
        count, progress.invalid_answers = progress.invalid_answers, 0
        raise OutputError(
            f"The model gave {count} invalid answers. The last: {problem}\n"
            "Simplify the output type or its checks, raise max_tokens, or raise RetryStrategy.output_repairs."
        ) from None
