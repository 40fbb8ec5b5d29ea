"""The history as a request: with notes for what is set aside or still open, and with middleware's edits."""

from collections.abc import Mapping, Sequence
from functools import partial

from spanwise.core.invocation import closing_result
from spanwise.core.repair import repair
from spanwise.core.run import Run
from spanwise.items import (
    ContextSummary,
    InputFile,
    InputText,
    Item,
    OutputText,
    ResultItem,
    ToolDef,
    ToolResultText,
    ToolUse,
)
from spanwise.models import ModelRequest


async def build_request(run: Run, without: Mapping[str, str]) -> ModelRequest:
    """`without` has the ids of items to send as if they were set aside, and the reason for each."""
    spec, toolbox, config = run.spec, run.toolbox, run.spec.config
    if run.progress.tools_withdrawn:
        tools = []
    else:
        tools = await toolbox.enabled(run.tool_context) if toolbox.may_disable else toolbox.definitions
    if run.hooks.table["before_model"]:
        messages, tools = await _edited_by_hooks(run, tools, without)
    else:
        messages = _messages(run, without)
    await run.commit()
    allows_tools = not run.progress.tools_withdrawn and config.tool_choice != "none"
    request = ModelRequest(
        run.instructions,
        messages,
        tools,
        output=spec.output_tool.definition if spec.output_tool else None,
        temperature=config.temperature,
        max_tokens=config.max_tokens,
        reasoning_effort=config.reasoning_effort,
        cache=run.cache,
        tool_choice=_tool_choice(run, tools) if config.tool_choice else None,
        parallel_tool_calls=config.parallel_tool_calls,
        provider_tools=spec.provider_tools if allows_tools else (),
        is_watched=bool(run.events.channels),
    )
    toolbox.shown = request.all_tools
    return request


def _tool_choice(run: Run, shown: Sequence[ToolDef]) -> str | None:
    """A forced choice holds for an agent's first turn, or the model could never answer."""
    choice = run.spec.config.tool_choice
    is_first_turn = run.progress.unanswered or run.history.last_handoff() == run.spec.name
    if not shown or (choice != "none" and not is_first_turn):
        return None
    # A tool that is disabled or hidden cannot be forced.
    return choice if choice in ("none", "required", *(tool.name for tool in shown)) else None


def _messages(run: Run, without: Mapping[str, str]) -> list[Item]:
    history = run.history
    history.repair_edits()
    messages = history.visible()
    if history.open_calls:
        # A new message has come instead of a decision. The calls are closed for good only when a model answers it.
        messages = repair(messages, note=partial(closing_result, run))
    if without:
        messages = [item.replace(set_aside=without.get(item.item_id, item.set_aside)) for item in messages]
    return as_sent(messages) if without or history.has_set_aside else messages


async def _edited_by_hooks(
    run: Run, enabled: Sequence[ToolDef], without: Mapping[str, str]
) -> tuple[list[Item], list[ToolDef]]:
    """The messages and tools after the before_model hooks. If one adds a summary, all run once more."""
    for _ in range(2):
        unedited = _messages(run, without)
        messages, tools = list(unedited), run.toolbox.copies(enabled)
        summary = run.history.summary()
        await run.hooks.call("before_model", messages, tools)
        if run.history.summary() == summary:
            break
    if messages != unedited:
        messages = repair(messages)
    return messages, run.toolbox.without_copies(tools)


def as_sent(items: Sequence[Item]) -> list[Item]:
    """These items, with a note in place of each one that is set aside."""
    sent = (_note_for(item) if item.set_aside else item for item in items)
    return [item for item in sent if item is not None]


def _note_for(item: Item) -> Item | None:
    why = f"left out, because the model refused a request that held it ({item.set_aside})"
    if isinstance(item, ResultItem):
        text = f"This call's result was {why}. Whatever the call did is not undone."
        return ToolResultText(item.tool_use_id, text, is_error=True, item_id=item.item_id)
    if isinstance(item, ToolUse):
        return item.replace(content="{}", provider_data=None)
    if isinstance(item, InputFile):
        return InputText(f"(A file of type {item.kind} was {why}.)", item_id=item.item_id)
    if isinstance(item, InputText | OutputText | ContextSummary):
        return item.replace(content=f"(A message was {why}.)", provider_data=None)
    return None
