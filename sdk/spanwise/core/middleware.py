"""Middleware as users write it: the hooks, and the context that they are given."""

import copy
from collections.abc import Iterable, Mapping, MutableSequence, Sequence
from typing import Any

from spanwise.core.decisions import Approvals
from spanwise.core.hooks import placeholder
from spanwise.core.model_calls import call_for_middleware
from spanwise.core.record import Commit, Key, pending_calls
from spanwise.core.requests import as_sent
from spanwise.core.result import RunResult
from spanwise.core.run import Run
from spanwise.core.state import Progress
from spanwise.errors import ModelFailure
from spanwise.items import InputText, Item, ToolDef, ToolUse
from spanwise.models import Model, ModelInfo, ModelResponse, resolve_model
from spanwise.tools import ToolResult
from spanwise.usage import Usage


class Context:
    """One run, as middleware sees it. Every hook gets it as its first argument."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.deps: Any = run.options.deps
        self.conversation_id = run.options.conversation_id
        self.approvals: Approvals = dict(run.options.approvals)
        # For middleware's own use, since one instance serves many runs at once.
        self.state: dict[Any, Any] = {}
        # In after_agent: why the run failed.
        self.error: BaseException | None = None

    @property
    def agent_name(self) -> str:
        """The name of the agent that is running."""
        return self._run.spec.name

    @property
    def is_handed_off(self) -> bool:
        """Whether the agent that is running has taken over, by a handoff, from the one that began the run."""
        return self._run.spec is not self._run.first_spec

    @property
    def run_id(self) -> str | None:
        """The id of a durable run. A `before_agent` hook that finds the run in a store may set it."""
        return self._run.record.run_id

    @run_id.setter
    def run_id(self, run_id: str | None) -> None:
        self._run.record.run_id = run_id

    @property
    def history(self) -> MutableSequence[Item]:
        """The run's items. Edit it like a list, or assign one to it."""
        return self._run.history

    @history.setter
    def history(self, items: Sequence[Item]) -> None:
        self._run.history[:] = items

    @property
    def pending(self) -> list[ToolUse]:
        """The calls that wait for a decision or a result, in sub-agents too."""
        run = self._run
        return list(run.record.waiting(run.key)) if run.record.active else pending_calls(run.history)

    @property
    def owner(self) -> str | None:
        """Whose run this is: a user's id, "" for an anonymous caller of the service, or None for the application.

        It is None too when the owner cannot be known, as in a thread pool of a process that is serving.
        `Conversation` sets it from the stored conversation. Tools and sub-agents inherit it.
        """
        return self._run.nest.owner

    @owner.setter
    def owner(self, owner: str) -> None:
        self._run.nest.claim(owner, self.conversation_id)

    @property
    def progress(self) -> Progress:
        """A copy of the run's counters."""
        return copy.copy(self._run.progress)

    @property
    def turn(self) -> int:
        """The number of the current turn, from 1. It is 0 before the first."""
        return self._run.progress.turn

    @property
    def usage(self) -> Usage:
        """Tokens and cost so far, sub-agents included."""
        return self._run.progress.usage

    @property
    def trace_id(self) -> str | None:
        """The run's trace, or None when tracing is off."""
        return self._run.span.trace_id

    def restore(
        self, rows: Sequence[Item], progress: Mapping[Key, Progress] | None = None, *, used_call_ids: Iterable[str] = ()
    ) -> None:
        """In `before_agent`: replace the history with stored `rows`. `on_commit` then gets only what differs from them.

        With the `progress` that `on_commit` got, this is that same run again, and it goes on from where it stood.
        No new call gets an id in `used_call_ids`. Pass the id of each call that has ever waited, so that an old
        decision cannot match a new call.
        """
        self._run.restore(rows, progress, used_call_ids)

    async def model_info(self) -> ModelInfo:
        """The context window and prices of the agent's first model."""
        return await self._run.model_info(self._run.spec.models[0])

    async def edited(self, items: Sequence[Item], *, skip: object) -> list[Item]:
        """These items as a request would carry them, after the `before_model` hooks of all middleware but `skip`.

        `generate` runs no hooks, so pass history through this first.
        """
        hooks, toolbox = self._run.hooks, self._run.toolbox
        messages = as_sent(items)
        tools = toolbox.copies(await toolbox.enabled(self._run.tool_context))
        for middleware in hooks.table["before_model"]:
            if middleware is not skip:
                await hooks.call_one(middleware, "before_model", messages, tools)
        return messages

    async def generate(
        self,
        input: str | Sequence[Item],
        *,
        instructions: str | None = None,
        model: str | Model | None = None,
        reason: str = "middleware",
    ) -> ModelResponse:
        """One model call with no tools: traced, counted, budgeted and retried, but not streamed or kept."""
        messages: list[Item] = [InputText(input)] if isinstance(input, str) else list(input)
        chosen = None if model is None else resolve_model(model)
        return await call_for_middleware(self._run, messages, instructions, chosen, reason)


class Middleware:
    """Override any of these, sync or async, and pass an instance in `Agent(middleware=[...])`.

    Any object with some of them will do as well. An error in a hook is logged and traced, and the run goes on, unless
    `critical` is true. To refuse, raise `ToolError`.
    """

    critical: bool = False

    @placeholder
    def before_agent(self, ctx: Context) -> Any:
        """`ctx.history` holds the input."""

    @placeholder
    def before_model(self, ctx: Context, messages: list[Item], tools: list[ToolDef]) -> Any:
        """Edit the lists in place, for this request only."""

    @placeholder
    def after_model(self, ctx: Context, response: ModelResponse) -> Any:
        """Before `response.items` join the history."""

    @placeholder
    def on_model_error(self, ctx: Context, error: ModelFailure) -> Any:
        """Return True to try the same model again, with a newly built request."""

    @placeholder
    def before_tool(self, ctx: Context, call: ToolUse) -> Any:
        """Raise to refuse the call. `call.content` is the arguments that it would run with."""

    @placeholder
    def after_tool(self, ctx: Context, call: ToolUse, result: ToolResult) -> Any:
        """Before `result.items` join the history."""

    @placeholder
    def on_item(self, ctx: Context, item: Item) -> Any:
        """Once for each item, after it has joined the history."""

    @placeholder
    def on_commit(self, ctx: Context, commit: Commit) -> Any:
        """Store what has changed, in this run and its sub-agents. No tool runs until this has returned.

        An error here always ends the run. The last commit then offers the same changes once more.
        """

    @placeholder
    def after_agent(self, ctx: Context, result: RunResult[Any]) -> Any:
        """Also after a failure or a cancel, which `result.finish_reason` and `ctx.error` show."""
