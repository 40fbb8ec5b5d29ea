"""What surrounds the loop: a run's span and scope, what comes before its first turn, and how it ends."""

import asyncio
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from spanwise.core import answers
from spanwise.core.answers import Answer
from spanwise.core.intake import Intake, through
from spanwise.core.loop import take_turns
from spanwise.core.middleware import Context
from spanwise.core.model_calls import prepare_models
from spanwise.core.record import MAX_DEPTH, pending_calls
from spanwise.core.result import RunResult
from spanwise.core.run import Run, Scope, current_scope
from spanwise.core.state import Ending
from spanwise.core.team import start_duty
from spanwise.core.tool_calls import close_unfinished
from spanwise.errors import AgentError, NestingError
from spanwise.items import Item
from spanwise.tracing.run_spans import AgentSpan

_Result = TypeVar("_Result")


async def execute(run: Run) -> RunResult[Any]:
    spec = run.spec
    run.span = AgentSpan(
        spec.name,
        description=spec.description,
        model=spec.models[0].name if len(spec.models) == 1 and not spec.team else None,
        structured=spec.output_tool is not None,
        conversation_id=run.options.conversation_id,
        attributes=run.nest.attributes,
    )
    if run.hooks.any:
        run.hooks.connect(Context(run), run.raise_if_fatal, run.span.hook_failed)
    with _own_scope(run), run.span:
        return await _Lifecycle(run).run_and_report()


@contextmanager
def _own_scope(run: Run) -> Iterator[None]:
    """Runs that start inside this block nest in this one, and a cancel reaches them on any thread."""
    task = run.task = asyncio.current_task()
    outer = run.scope
    if task and outer and outer.run.task and outer.run.task.get_loop() is not task.get_loop():
        outer.remote_tasks.add(task)
    scope = Scope(run)
    token = current_scope.set(scope)
    try:
        yield
    except asyncio.CancelledError:
        scope.cancel()
        raise
    finally:
        run.finished = True
        if task and outer:
            outer.remote_tasks.discard(task)
        current_scope.reset(token)


class _Lifecycle:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._intake = Intake(run)
        self._failure: BaseException | None = None

    async def _keeping_failure(self, step: Awaitable[_Result]) -> _Result | None:
        """Await a step, and keep its error for later. The first error is the run's, unless a cancel follows."""
        try:
            return await step
        except (Exception, asyncio.CancelledError) as error:
            if self._failure is None or not isinstance(error, Exception):
                self._failure = error
            return None

    async def run_and_report(self) -> RunResult[Any]:
        """Every after_agent hook is called, whatever has failed before it, since it may have a lock to release."""
        run = self._run
        answer = await self._keeping_failure(self._run_to_answer())
        rows = await self._record_ending(answer) if self._intake.has_begun else run.record.rows(run.key)
        if answer is None or self._failure:
            answer = Answer(Ending("error" if isinstance(self._failure, Exception) else "cancelled"))
        result = self._result(answer, rows)
        if run.key is None:
            run.record.end(result.history)
        for middleware in run.hooks.table["after_agent"]:
            run.hooks.context.error = self._failure
            await self._keeping_failure(run.hooks.call_one(middleware, "after_agent", result))
        if (failure := self._failure) is not None:
            if isinstance(failure, AgentError):
                failure.history, failure.new_items = result.history, result.new_items
                failure.usage, failure.trace_id = result.usage, run.span.trace_id
            run.span.set_turns(result.turns)
            raise failure
        run.span.finish(answer.ending.reason, answer.ending.text, result.turns)
        return result

    async def _run_to_answer(self) -> Answer:
        run, spec = self._run, self._run.spec
        if run.scope and run.scope.cancelled:
            raise asyncio.CancelledError
        if len(run.nest.meters) > MAX_DEPTH:
            raise NestingError(f"Agents are nested more than {MAX_DEPTH} deep. Check whether {spec.name} calls itself.")
        await run.hooks.call("before_agent")
        if run.key is None:
            self._intake.check_rows()
        if (ending := run.progress.ending) and not run.options.approvals:
            run.span.gave_stored_result(run.progress.trace_id, run.progress.span_id)
            return answers.stored_answer(run.first_spec.member(run.progress.agent), ending)
        for reachable in spec.reachable():
            await prepare_models(run, reachable, reachable.models)
        try:
            await start_duty(run)
            self._intake.begin()
            await run.commit()
            return await take_turns(run)
        finally:
            await run.close_toolsets()

    async def _record_ending(self, answer: Answer | None) -> list[Item]:
        """Close what must not stay open, and make the last commit. Returns the rows for the result."""
        run, history, progress = self._run, self._run.history, self._run.progress
        if answer is not None and self._failure is None:
            # A sub-agent stores no ending. After a crash it finds the same answer in its last response.
            progress.ending = None if run.key else answer.ending
        elif run.record.run_id is None:
            # Nothing will go on from here, so the calls that do not wait are closed now.
            history.repair_edits()
            close_unfinished(run, [call for call in history.open_calls.values() if not run.record.is_paused(call)])
        if run.hooks.any:
            await self._keeping_failure(run.tell_hooks())
        rows = run.record.rows(run.key)
        if isinstance(self._failure, Exception):
            # `rows` still has the message, for the error's history.
            self._intake.take_back_message()
        if run.record.is_saved:
            await self._keeping_failure(run.record.commit() if run.key else run.record.commit_last())
        return rows

    def _result(self, answer: Answer, rows: list[Item]) -> RunResult[Any]:
        run, progress = self._run, self._run.progress
        is_stored_result = not self._intake.has_begun and self._failure is None
        if is_stored_result and run.history[-1].item_id != progress.last_item:
            # The conversation has gone on since.
            rows = through(rows, progress.last_item) or rows
        return RunResult(
            output=answer.output,
            output_text=answer.ending.text,
            finish_reason=answer.ending.reason,
            agent=progress.agent or run.first_spec.name,
            turns=progress.turn,
            usage=progress.usage,
            trace_id=progress.trace_id if is_stored_result else run.span.trace_id,
            pending=pending_calls(rows) if answer.ending.reason == "approval" else [],
            history=rows,
            new_items=self._intake.new_items(rows),
        )
