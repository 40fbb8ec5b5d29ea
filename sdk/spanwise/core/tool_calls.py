"""Settles a turn's open calls, all at once. Every failure of a tool becomes a result that the model sees."""

import asyncio
import copy
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from spanwise.core import calls
from spanwise.core.decisions import Approve, Decision, Deny, Supply, to_decision
from spanwise.core.invocation import CallFailure, Invocation, closing_result, failure_result
from spanwise.core.output import output_json
from spanwise.core.run import Run
from spanwise.core.toolbox import is_enabled
from spanwise.core.turn import Turn
from spanwise.errors import AgentError, ApprovalError, ToolError
from spanwise.items import CallStatus, Item, ToolResultText, ToolUse, WaitsFor, encodable
from spanwise.threads import uninterrupted
from spanwise.tools import ToolResult
from spanwise.tools.callee import Callee, HandedOff, Paused
from spanwise.tools.results import to_result, to_text
from spanwise.tracing.run_spans import ToolSpan


async def settle_calls(run: Run, *, same_run: bool) -> dict[str, ToolResult]:
    """The results of the calls that were closed, by id. Those that wait stay open in the history."""
    run.history.repair_edits()
    if not run.history.open_calls:
        return {}
    turn = Turn(run, same_run)
    work = [_OpenCall(run, call, turn) for call in run.history.open_calls.values()]
    await run.events.wait_for_consumers()
    # Even one call has its own task, so that a tool which swallows a cancel cannot swallow the run's.
    tasks = [asyncio.create_task(call.settle()) for call in work]
    try:
        await turn.is_over
    finally:
        for call in work:
            call.invocation.cancelled = True
        if unfinished := [task for task in tasks if task.cancel()]:
            await uninterrupted(asyncio.wait(unfinished))
        errors = [error for task in tasks if not task.cancelled() and (error := task.exception())]
    if errors:
        raise errors[0]
    run.history.repair_edits()
    if run.record.setback and run.key is None:
        raise run.record.setback
    return {call.id: result for call, task in zip(work, tasks, strict=True) if (result := task.result())}


def close_call(run: Run, call_id: str, results: Sequence[Item], **recorded: str | None) -> None:
    """Record a call's results, after telling the model of any arguments that it did not choose."""
    call = run.history.open_calls.get(call_id)
    if call and call.edited_arguments:
        edit = ToolResultText(call_id, f"An approver changed this call's arguments to: {call.edited_arguments}")
        results = [*run.span.messages.record([edit], "added"), *results]
    run.history.close(call_id, results, "tool", **recorded)
    run.record.drop(call_id)


def close_unfinished(run: Run, unfinished: Sequence[ToolUse]) -> None:
    for call in unfinished:
        close_call(run, call.tool_use_id, [closing_result(run, call)])


class _Refused(Exception):
    """A decision cannot be carried out, so its call stays as it is."""


class _OpenCall:
    """Takes one call from its recorded status to a result, or to waiting."""

    def __init__(self, run: Run, call: ToolUse, turn: Turn) -> None:
        self._run, self._call, self._turn = run, call, turn
        self.id = call.tool_use_id
        self._tool = run.toolbox.by_name.get(call.name)
        # A decision is only for a call that the caller has seen, and never for a new one with the same id.
        given = run.options.approvals.get(self.id) if call.call_status != "proposed" else None
        self._decision: Decision | None = None if given is None else to_decision(given)
        decided_by = getattr(self._decision, "by", None)
        self._decided_by = encodable(decided_by) if decided_by else call.decided_by
        self._edited_arguments = call.edited_arguments
        self.invocation = Invocation(run, call)

    async def settle(self) -> ToolResult | None:
        raised = True
        try:
            result = await (self._settle_in_slot(self._turn.slots) if self._turn.slots else self._settle())
            raised = False
            return result
        finally:
            self._turn.call_ended(raised=raised)

    async def _settle_in_slot(self, slots: asyncio.Semaphore) -> ToolResult | None:
        async with slots:
            return await self._settle()

    async def _settle(self) -> ToolResult | None:
        if self._tool and not await self._may_use(self._tool):
            # From here on it is treated like a name that the model made up.
            self._tool = None
        try:
            status = self._call.call_status or await self._give_status()
            self._check_decision(status)
            step = calls.next_step(status, self._situation())
            if step == "ask the rule":
                return await self._wait_or_run()
            return None if step == "keep waiting" else await self._finish(step)
        except _Refused as refused:
            refusal = ApprovalError(f"The decision on {self.id!r} was not carried out. {refused}")
            refusal.__cause__ = refused.__cause__
            self._run.record.fail_after_turn(refusal)
            return None

    async def _may_use(self, tool: Callee) -> bool:
        run = self._run
        if run.spec.config.tool_choice == "none" and tool is not run.spec.output_tool:
            return False
        return tool.enabled is True or await is_enabled(run.spec, tool, lambda: run.tool_context(self._call))

    def _situation(self) -> calls.Situation:
        same_run = self._turn.same_run and self._call.item_id not in self._turn.inherited
        if self._call.call_status == "proposed" and same_run:
            return calls.JUST_PROPOSED
        waiting_below = [call.tool_use_id for call in self._run.record.waiting(self.id)]
        return calls.Situation(
            decision=self._decision,
            same_run=same_run,
            repeatable=bool(self._tool and self._tool.idempotent),
            waiting_below=bool(waiting_below),
            decided_below=any(call_id in self._run.options.approvals for call_id in waiting_below),
            idle_below=self._run.record.is_idle(self.id),
        )

    async def _give_status(self) -> CallStatus:
        """For a call that has no status. Only its approval rule can tell whether it paused or crashed."""
        run, call = self._run, self._call
        waits_for: WaitsFor | None = None
        if self.id not in run.record.histories and self._tool and self._tool.may_pause:
            try:
                waits_for = await self._ask_rule() or ("approval" if call.paused_trace_id else None)
            except Exception as error:
                run.raise_if_fatal(error)
        if waits_for:
            run.history.move(self.id, "wait", waits_for=waits_for)
        elif self._decision is None:
            run.history.move(self.id, "start")
        self._call = run.history.open_calls.get(self.id, call)
        return "waiting" if waits_for else "running"

    def _check_decision(self, status: CallStatus) -> None:
        """Raises _Refused if the decision does not fit the call. Otherwise takes any arguments that it gives."""
        decision = self._decision
        if decision is not None and status != "waiting":
            raise _Refused("The call does not wait for one. It may have run already.")
        if isinstance(decision, Approve) and self._call.waits_for == "result":
            raise _Refused("The call waits for its result. Give Supply(result) or Deny().")
        if self._tool is None and self._needs_tool_for_decision():
            raise _Refused(f"The tool {self._call.name} is disabled or gone. Decide again once it is back, or deny it.")
        if isinstance(decision, Approve) and decision.arguments is not None:
            try:
                self._edited_arguments = to_text(dict(decision.arguments))
                self._parse()
            except (ValueError, CallFailure) as problem:
                # Callers tell invalid arguments from a hook's refusal by the cause's type.
                raise _Refused(str(problem)) from ValueError(str(problem))

    def _needs_tool_for_decision(self) -> bool:
        """Whether a decision would run this call's tool, or go to its sub-agent. A denial needs neither."""
        waiting_ids = {call.tool_use_id for call in self._run.record.waiting(self.id)}
        below = [given for call_id, given in self._run.options.approvals.items() if call_id in waiting_ids]
        return isinstance(self._decision, Approve) or not all(isinstance(to_decision(one), Deny) for one in below)

    def _require_tool(self) -> Callee:
        if self._tool is not None:
            return self._tool
        if self._call.call_status == "running":
            # It was disabled or removed after it had begun, so the model must not think that nothing happened.
            raise CallFailure("unknown_tool", self._run.record.closing_note(self._call))
        message = f"There is no tool named {self._call.name[:128]!r}."
        # A rule or a hook may hide tools, so only those that the model has seen are named.
        if (shown := self._run.toolbox.shown) is not None:
            names = [tool.name for tool in shown if tool.name != self._call.name]
            message += f" The tools are: {', '.join(names) or 'none'}."
        raise CallFailure("unknown_tool", message)

    def _parse(self) -> Any:
        """Afresh for each use, so that what a rule or a failed try does to the arguments goes no further."""
        try:
            return self._require_tool().parse(self._edited_arguments or self._call.content)
        except ValueError as error:
            raise CallFailure("invalid_arguments", f"Invalid arguments: {error}") from None

    async def _ask_rule(self) -> WaitsFor | None:
        tool = self._require_tool()
        return await tool.waits_for(self._parse(), self._run.tool_context(self._call)) if tool.may_pause else None

    async def _wait_or_run(self) -> ToolResult | None:
        """For a call that has only been proposed."""
        run = self._run
        try:
            waits_for = await self._ask_rule()
            if waits_for == "result":
                # The caller will run it, so guards have their say before the caller sees it.
                await self._ask_guards()
        except Exception as error:
            return await self._finish("run", failed_with=error)
        if waits_for is None:
            return await self._finish("run")
        run.history.move(self.id, "wait", waits_for=waits_for, paused_trace_id=run.span.trace_id)
        await run.commit()
        run.events.call_waits(run.history.open_calls.get(self.id, self._call))
        return None

    async def _ask_guards(self) -> None:
        """Call the before_tool hooks. A refusal closes the call, unless that would use up or destroy a decision."""
        if not self._run.hooks.table["before_tool"]:
            return
        try:
            await self._run.hooks.call("before_tool", self._with_actual_arguments())
        except ToolError as refusal:
            if self._decision is not None or self._situation().waiting_below:
                raise _Refused(f"A hook refused it: {refusal}") from refusal
            ran_before = self._call.call_status == "running"
            raise CallFailure("refused", calls.OUTCOME_UNKNOWN if ran_before else str(refusal)) from None

    def _with_actual_arguments(self) -> ToolUse:
        """The call as hooks see it, so that a guard judges what the tool gets."""
        content = self._edited_arguments or self._call.content
        with suppress(CallFailure, ValueError):
            content = self._require_tool().as_validated(content)
        return self._call.replace(content=content)

    async def _finish(self, step: calls.Step, *, failed_with: Exception | None = None) -> ToolResult | None:
        """Get the call's result under its span, unless it has failed already. Let hooks edit it, and record it."""
        run, call, tool = self._run, self._call, self._tool
        run.spec.on_settle(call)
        run.span.link_to(call.paused_trace_id, call.span_id)
        with ToolSpan(run.span, call, tool.definition if tool else None, tool.kind if tool else "function") as span:
            if self._decision is not None:
                span.decided(type(self._decision).__name__.lower(), self._decided_by, self._edited_arguments)
            try:
                value = await self._outcome(step, span) if failed_with is None else failed_with
            except _Refused as refused:
                span.fail(refused, "refused")
                raise
            except (Exception, SystemExit) as error:
                value = error
            if self._stays_open(value, span):
                return None
            handed_to = None
            if isinstance(value, HandedOff):
                target, value = value.agent, self._turn.hand_off(value.agent)
                handed_to = target if isinstance(value, str) else None
                span.handed_off(handed_to)
            if isinstance(value, BaseException):
                result = failure_result(run, call, span, value)
            else:
                result = to_result(self.id, value)
            await self._let_hooks_edit(result)
            items = span.finish(result.items, ends_run=result.output is not None)
        run_output = None if result.output is None else output_json(call, result.output.value, run.spec.output_tool)
        close_call(run, self.id, items, decided_by=self._decided_by, run_output=run_output, handed_to=handed_to)
        await run.commit()
        return result

    def _stays_open(self, outcome: Any, span: ToolSpan) -> bool:
        """A call stays open while calls wait in its sub-agent, even if that has failed. This records why."""
        run, call = self._run, self._call
        if isinstance(outcome, Paused):
            span.paused()
            run.history.move(self.id, "start", paused_trace_id=call.paused_trace_id or run.span.trace_id)
            return True
        has_failed = self._tool and isinstance(outcome, Exception) and not run.find_fatal(outcome)
        if has_failed and any(run.record.waiting(self.id)):
            span.fail(outcome)
            setback = AgentError(f"{call.name} failed with {type(outcome).__name__}. Its calls keep waiting.")
            setback.__cause__ = outcome
            run.record.fail_after_turn(setback)
            return True
        return False

    async def _outcome(self, step: calls.Step, span: ToolSpan) -> Any:
        decision = self._decision
        if step == "close as interrupted":
            raise CallFailure("interrupted", calls.closing_note(self._call))
        if isinstance(decision, Deny):
            reason = f" The reason: {decision.reason}" if decision.reason else ""
            raise CallFailure("denied", f"The user denied this call. It did not run.{reason}")
        if isinstance(decision, Supply):
            return decision.result
        arguments = self._parse()
        await self._ask_guards()
        await self._record_running()
        return await self.invocation.run(self._require_tool(), arguments, self._parse, span)

    async def _record_running(self) -> None:
        """Store that the call is running. If the run ends during that write, the call goes back to how it was."""
        run, before = self._run, self._call
        run.history.move(self.id, "start", decided_by=self._decided_by, edited_arguments=self._edited_arguments)
        try:
            await run.commit()
            if self.invocation.cancelled:
                raise asyncio.CancelledError
        except BaseException:
            if before.call_status != "running":
                as_it_was = {name: getattr(before, name) for name in calls.RECORDED_FIELDS if name != "call_status"}
                run.history.move(self.id, "wait" if before.call_status == "waiting" else "propose", **as_it_was)
            raise

    async def _let_hooks_edit(self, result: ToolResult) -> None:
        run = self._run
        if not run.hooks.table["after_tool"]:
            return
        # A replayed result has the hooks' edits in it already, so they get a copy, and their edits are dropped.
        given = copy.deepcopy(result) if self.invocation.substituted else result
        ran = not result.is_error
        try:
            await run.hooks.call("after_tool", self._with_actual_arguments(), given)
        except BaseException:
            # The result must not get past a hook that may redact it, but the model must know that the tool ran.
            can_run_again = run.record.run_id and self._tool and self._tool.idempotent
            if ran and not can_run_again:
                withheld = ToolResultText(self.id, calls.WITHHELD, is_error=True)
                close_call(run, self.id, [withheld])
            raise
        if not result.items:
            result.items.append(ToolResultText(self.id, ""))
