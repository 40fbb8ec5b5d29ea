"""Puts the agent that has the conversation on duty: at the start of a run, and after each handoff."""

from spanwise.core.run import Run
from spanwise.core.toolbox import Toolbox, check_tool_choice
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
    if name != first.name and name not in first.team:
        run.span.handoff_missing(name)
        return first.name
    return name


async def go_on_duty(run: Run, name: str) -> None:
    """From now on the run uses this agent's models, instructions and tools, and its hooks after the first agent's."""
    first, before = run.first_spec, run.spec
    spec = run.spec = first.team.get(name, first)
    run.progress.agent = name
    if spec is not before:
        run.events.agent_name = name
        run.span.set_active_agent(name)
        await run.hooks.join(first.hooks, spec.hooks)
    if spec.toolsets or spec is not before:
        run.toolbox = await Toolbox.open(spec, run.tool_context(), run.toolsets)
        check_tool_choice(spec, first, run.toolbox)
    instructions = spec.instructions
    if callable(instructions):
        instructions = await resolved(instructions(run.tool_context()))
    run.instructions = encodable(instructions) if instructions else None


async def follow_handoff(run: Run) -> None:
    """Call it when a turn's calls are settled."""
    calls = (item for item in run.history.last_response() if isinstance(item, ToolUse))
    name = next((call.handed_to for call in calls if call.handed_to), run.spec.name)
    if name != run.spec.name and (name == run.first_spec.name or name in run.first_spec.team):
        run.events.emit(Handoff(run.spec.name, name))
        run.progress.reason, run.progress.tools_withdrawn = "handoff", False
        await go_on_duty(run, name)
