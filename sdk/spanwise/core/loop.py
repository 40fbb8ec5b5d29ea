"""The one loop: ask the model, settle its calls, and repeat until it answers."""

from spanwise.core import answers, calls
from spanwise.core.answers import Answer
from spanwise.core.draft import unique_call_id
from spanwise.core.refusals import ask_model
from spanwise.core.run import Run
from spanwise.core.state import Ending
from spanwise.core.team import follow_handoff, signed
from spanwise.core.tool_calls import close_unfinished, settle_calls
from spanwise.errors import MaxTurnsError, NestingError
from spanwise.item_ids import random_id
from spanwise.items import Item, OutputItem, ToolUse
from spanwise.models import ModelResponse


async def take_turns(run: Run) -> Answer:
    """Go on from wherever the record stands. Each step is committed before the next begins."""
    has_unfinished_turn = run.history.open_calls or run.progress.step == "response"
    answer = await _finish_earlier_turn(run) if has_unfinished_turn else None
    while answer is None:
        if run.progress.step != "model":
            _begin_turn(run)
        await run.events.wait_for_consumers()
        await _record_response(run, await ask_model(run))
        answer = await _act_on_response(run, same_run=True)
    return answer


async def _finish_earlier_turn(run: Run) -> Answer | None:
    """An earlier run or attempt got a response, and stopped before it had finished acting on it."""
    progress, has_open_calls = run.progress, bool(run.history.open_calls)
    if has_open_calls and progress.unanswered:
        # A new message has come since. Carry out any decisions, and then let the model answer it.
        await settle_calls(run, same_run=run.record.same_run)
        await follow_handoff(run)
        return None
    progress.step = "response"
    progress.made_calls |= has_open_calls
    return await _act_on_response(run, same_run=run.record.same_run)


def _begin_turn(run: Run) -> None:
    max_turns = run.options.max_turns or run.first_spec.config.max_turns
    if run.progress.turn >= max_turns:
        raise MaxTurnsError(
            f"{run.spec.name} gave no answer in {max_turns} turns. Raise max_turns, or run error.history to go on."
        )
    run.progress.turn += 1
    run.progress.step = "model"


async def _record_response(run: Run, response: ModelResponse) -> None:
    """Let hooks edit the response, and add it to the history with its calls as proposed."""
    edited = await _edited_by_hooks(run, response) if run.hooks.table["after_model"] else response.items
    items: list[Item] = [calls.proposed(item) if isinstance(item, ToolUse) else item for item in edited]
    if run.history.has_handoff:
        items = signed(items, run.spec.name)
    run.history.repair_edits()
    # Calls are still open only if a new message came instead of their decision, and now that has been answered.
    if run.history.open_calls:
        close_unfinished(run, list(run.history.open_calls.values()))
    run.history.add(items, "model")
    progress = run.progress
    # A provider may pause in a long search. What it sends next is the rest of the same response.
    earlier_items = progress.response_items if progress.response_finish == "pause" else 0
    progress.response_finish, progress.response_items = response.finish_reason, earlier_items + len(items)
    progress.step, progress.made_calls = "response", bool(run.history.open_calls)
    progress.unanswered, progress.refusals = (), 0
    for meter in run.nest.meters:
        meter.note_response(response.usage)


async def _edited_by_hooks(run: Run, response: ModelResponse) -> list[OutputItem]:
    """The response's items after the after_model hooks. A call that one adds or repeats gets an id of its own."""
    reserved_ids = {call.tool_use_id for call in response.items if isinstance(call, ToolUse)}
    await run.hooks.call("after_model", response)

    def with_own_id(call: ToolUse) -> ToolUse:
        if call.tool_use_id in reserved_ids:
            reserved_ids.remove(call.tool_use_id)
            return call
        return call.replace(tool_use_id=unique_call_id(run, call.tool_use_id, call.name), item_id=random_id())

    return [with_own_id(item) if isinstance(item, ToolUse) else item for item in response.items]


async def _act_on_response(run: Run, *, same_run: bool) -> Answer | None:
    """Settle the latest response's calls, or else take its text. None if the model is to be asked again."""
    progress = run.progress
    # Read first, since the commit lets hooks edit the history.
    text = "" if progress.made_calls else answers.response_text(run)
    await run.commit()
    for meter in run.nest.meters:
        meter.require_countable()
    if progress.made_calls:
        results = await settle_calls(run, same_run=same_run)
        if run.history.open_calls:
            return _pause(run)
        answer = answers.from_calls(run, results)
    else:
        answer = None if progress.response_finish == "pause" else answers.from_text(run, text)
    if answer is not None and run.spec.validators:
        answer = await answers.validated(run, answer)
    if answer is None:
        progress.step = "turn"
        if run.history.has_handoff:
            await follow_handoff(run)
    return answer


def _pause(run: Run) -> Answer:
    if run.scope and run.key is None:
        raise NestingError(
            f"{run.spec.name} needs an approval, but runs inside an ordinary tool or hook, whose side effects "
            "would repeat on resume. Call it through as_tool()."
        )
    return Answer(Ending("approval"))
