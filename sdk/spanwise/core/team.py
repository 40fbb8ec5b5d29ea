"""Puts the agent that has the conversation on duty: at the start of a run, and after each handoff."""

from collections.abc import Sequence

from spanwise.core.run import Run
from spanwise.core.spec import Spec
from spanwise.core.toolbox import check_tool_choice
from spanwise.errors import AgentError, MiddlewareError, ScriptError, ToolError
from spanwise.events import Handoff
from spanwise.items import Item, OutputText, ToolResultText, ToolUse, encodable
from spanwise.threads import resolved


async def start_duty(run: Run) -> None:
    """At the start of a run. The first agent stands in for one that no longer exists, or that refuses."""
    first, name = run.first_spec, _recorded_agent(run)
    if name is not None and not first.has_member(name):
        run.span.handoff_missing(name)
    spec = first.member(name)
    if spec is first or await _take_over(run, spec) is not None:
        await _go_on_duty(run, first)


async def follow_handoff(run: Run) -> None:
    """Change the agent on duty, if the turn that has just been settled asked for that."""
    name, before = run.history.last_handoff(), run.spec
    if name is None or name == before.name or not run.first_spec.has_member(name):
        return
    run.progress.reason, run.progress.tools_withdrawn = "handoff", False
    refusal = await _take_over(run, run.first_spec.member(name))
    if refusal is None:
        run.events.emit(Handoff(before.name, name))
    else:
        _take_back_handoff(run, f"{name} did not take over: {refusal}")
        await _go_on_duty(run, before)


def signed(items: Sequence[Item], agent: str) -> list[Item]:
    """A response, with who wrote it. A hook may remove the call that handed off, and this outlasts it."""
    return [item.replace(written_by=agent) if isinstance(item, OutputText | ToolUse) else item for item in items]


def _recorded_agent(run: Run) -> str | None:
    """Who had the conversation last. A handoff takes effect only once the loop has finished its turn."""
    history, progress = run.history, run.progress
    if history.has_handoff:
        is_mid_turn = history.open_calls or (progress.step == "response" and progress.made_calls)
        if not is_mid_turn and (name := history.last_handoff()):
            return name
        unsettled = {item.item_id for item in history.last_response()}
        for item in reversed(history):
            handed_to = item.handed_to if isinstance(item, ToolUse) and item.item_id not in unsettled else None
            if name := handed_to or getattr(item, "written_by", None):
                return name
    return progress.agent


async def _take_over(run: Run, spec: Spec) -> ToolError | None:
    """Put another agent on duty. Returns the refusal, if one of its before_agent hooks refuses."""
    try:
        await _go_on_duty(run, spec)
    except MiddlewareError as error:
        if isinstance(error.__cause__, ToolError):
            return error.__cause__
        raise
    except (AgentError, ScriptError):
        raise
    except Exception as error:
        # Tools may have run by now, so the caller needs an error that carries the history.
        raise AgentError(f"{spec.name} could not take over: {error!r}") from error
    return None


async def _go_on_duty(run: Run, spec: Spec) -> None:
    """From now on the run uses this agent's models, instructions and tools, and its hooks after the first agent's."""
    first, before = run.first_spec, run.spec
    run.spec, run.progress.agent = spec, spec.name
    if spec is not before:
        run.events.agent_name = spec.name
        run.span.set_active_agent(spec.name)
        await run.hooks.join(first.hooks, spec.hooks)
    if spec.toolsets or spec is not before:
        await run.open_toolbox()
        check_tool_choice(spec, first, run.toolbox)
    instructions = spec.instructions
    if callable(instructions):
        instructions = await resolved(instructions(run.tool_context()))
    run.instructions = encodable(instructions) if instructions else None


def _take_back_handoff(run: Run, reason: str) -> None:
    """Turn the latest response's transfers into failed calls."""
    history = run.history
    transfers = [item for item in history.last_response() if isinstance(item, ToolUse) and item.handed_to]
    call_ids = {call.tool_use_id for call in transfers}
    results = [item for item in history if isinstance(item, ToolResultText) and item.tool_use_id in call_ids]
    history.mark({call.item_id for call in transfers}, handed_to=None)
    history.mark({result.item_id for result in results}, content=reason, is_error=True)
