"""Puts the agent that has the conversation on duty: at the start of a run, and after each handoff."""

from spanwise.core.run import Run
from spanwise.core.toolbox import check_tool_choice
from spanwise.errors import AgentError, ScriptError
from spanwise.events import Handoff
from spanwise.items import ToolUse, encodable
from spanwise.threads import resolved


def recorded_agent(run: Run) -> str:
    """Who the history was last handed to. A handoff takes effect only once the loop has finished its turn."""
    history, first, progress = run.history, run.first_spec, run.progress
    if not history.has_handoff:
        return first.name
    is_mid_turn = history.open_calls or (progress.step == "response" and progress.made_calls)
    unsettled = {item.item_id for item in history.last_response()} if is_mid_turn else ()
    calls = (item for item in reversed(history) if isinstance(item, ToolUse) and item.item_id not in unsettled)
    name = next((call.handed_to for call in calls if call.handed_to), first.name)
    if not first.has_member(name):
        run.span.handoff_missing(name)
        return first.name
    return name


async def go_on_duty(run: Run, name: str) -> None:
    """From now on the run uses this agent's models, instructions and tools, and its hooks after the first agent's."""
    first, before = run.first_spec, run.spec
    spec = run.spec = first.member(name)
    run.progress.agent = name
    if spec is not before:
        run.events.agent_name = name
        run.span.set_active_agent(name)
        await run.hooks.join(first.hooks, spec.hooks)
    if spec.toolsets or spec is not before:
        await run.open_toolbox()
        check_tool_choice(spec, first, run.toolbox)
    instructions = spec.instructions
    if callable(instructions):
        instructions = await resolved(instructions(run.tool_context()))
    run.instructions = encodable(instructions) if instructions else None


async def follow_handoff(run: Run) -> None:
    """Change the agent on duty, if the turn that has just been settled asked for that."""
    name = run.history.last_handoff()
    if name is None or name == run.spec.name or not run.first_spec.has_member(name):
        return
    run.events.emit(Handoff(run.spec.name, name))
    run.progress.reason, run.progress.tools_withdrawn = "handoff", False
    try:
        await go_on_duty(run, name)
    except (AgentError, ScriptError):
        raise
    except Exception as error:
        # Tools may have run by now, so the caller needs an error that carries the history.
        raise AgentError(f"{name} could not take over: {error!r}") from error
