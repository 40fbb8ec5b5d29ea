"""Closes the calls that a cancelled run left open, so that no approver sees them and no decision can run them."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from spanwise.agent import Agent, Commit, Context, Middleware, pending_calls
from spanwise.core.calls import closing_note, error_result
from spanwise.core.record import split_rows
from spanwise.core.repair import repair
from spanwise.errors import AgentError, RunIdError
from spanwise.items import Item, ToolDef, ToolUse
from spanwise.middleware import Conversation
from spanwise.temporal.snapshot import has_answered
from spanwise.temporal.tickets import Request
from spanwise.testing import ScriptedModel
from spanwise.tools.work_done import work_done
from spanwise.tracing.propagation import propagating_without_spans


class _Closed(AgentError):
    pass


class _CloseCalls(Middleware):
    """Edits the loaded history, and ends the run once `Conversation` has stored that."""

    critical = True

    def before_agent(self, ctx: Context) -> None:
        stored = list(ctx.history)
        if has_answered(ctx.progress):
            raise _Closed("It has answered meanwhile.")
        # Drop the ending, since a paused run that has one returns its stored result and writes nothing.
        ctx.restore(stored, {None: replace(ctx.progress, ending=None)})
        nested = [item for item in stored if item.parent_call_id]
        rows_by_call = split_rows(nested)

        def note(call: ToolUse) -> Item:
            text = closing_note(call, waiting_below=not call.waits_for and bool(pending_calls([call, *nested])))
            # The agent's hooks do not run here, and one of them may be there to redact.
            return error_result(call, text, work_done(rows_by_call, call.tool_use_id, may_quote=False))

        ctx.history = repair([item for item in stored if not item.parent_call_id], note=note)

    def on_commit(self, ctx: Context, commit: Commit) -> None:
        raise _Closed("Its calls are closed.")

    def before_model(self, ctx: Context, messages: list[Item], tools: list[ToolDef]) -> None:
        raise _Closed("It had no calls to close.")


async def close_open_calls(name: str, conversation: Conversation, request: Request) -> None:
    """Only `Conversation` writes the log, so this is a run too: one with no model, tools or deps, and no trace."""
    closer: Agent[Any] = Agent(ScriptedModel([]), name=name, middleware=[conversation, _CloseCalls()])
    # After a RunIdError, a later run has closed them.
    with propagating_without_spans(), suppress(_Closed, RunIdError):
        await closer.run(conversation_id=request.conversation_id, run_id=request.run_id)
