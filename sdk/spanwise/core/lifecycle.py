"""What surrounds the loop: a run's span and scope, what comes before its first turn, and how it ends."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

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


class _Failure:
    """`with failure:` keeps a step's error for later. The first error is the run's, unless a cancel follows."""

    error: BaseException | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, stack: object) -> bool:
        if error is None or not isinstance(error, Exception | asyncio.CancelledError):
            return False
        if self.error is None or isinstance(error, asyncio.CancelledError):
            self.error = error
        return True


async def execute(run: Run) -> RunResult[Any]:
    """Every after_agent hook is called, whatever has failed before it, since it may have a lock to release."""
    run.span = _start_span(run)
    if run.hooks.any:
        run.hooks.connect(Context(run), run.raise_if_fatal, run.span.hook_failed)
    intake, failure, answer = Intake(run), _Failure(), None
    with _own_scope(run), run.span:
        with failure:
            answer = await _run_to_answer(run, intake)
        rows = await _record_ending(run, intake, answer, failure) if intake.has_begun else run.record.rows(run.key)
        if answer is None or failure.error is not None:
            answer = Answer(Ending("error" if isinstance(failure.error, Exception) else "cancelled"))
        result = _result(run, intake, answer, rows, is_stored=not intake.has_begun and failure.error is None)
        if run.key is None:
            run.record.end(result.history)
        for middleware in run.hooks.table["after_agent"]:
            run.hooks.context.error = failure.error
            with failure:
                await run.hooks.call_one(middleware, "after_agent", result)
        if (error := failure.error) is not None:
            if isinstance(error, AgentError):
                error.history, error.new_items = result.history, result.new_items
                error.usage, error.trace_id = result.usage, run.span.trace_id
            run.span.set_turns(result.turns)
            raise error
        run.span.finish(answer.ending.reason, answer.ending.text, result.turns)
        return result


def _start_span(run: Run) -> AgentSpan:
    spec = run.spec
    return AgentSpan(
        spec.name,
        description=spec.description,
        model=spec.models[0].name if len(spec.models) == 1 and not spec.team else None,
        structured=spec.output_tool is not None,
        conversation_id=run.options.conversation_id,
        attributes=run.nest.attributes,
    )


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


async def _run_to_answer(run: Run, intake: Intake) -> Answer:
    spec = run.spec
    if run.scope and run.scope.cancelled:
        raise asyncio.CancelledError
    if len(run.nest.meters) > MAX_DEPTH:
        raise NestingError(f"Agents are nested more than {MAX_DEPTH} deep. Check whether {spec.name} calls itself.")
    await run.hooks.call("before_agent")
    if run.key is None:
        intake.check_rows()
    if (ending := run.progress.ending) and not run.options.approvals:
        run.span.gave_stored_result(run.progress.trace_id, run.progress.span_id)
        return answers.stored_answer(run.first_spec.member(run.progress.agent), ending)
    for reachable in spec.reachable():
        await prepare_models(run, reachable, reachable.models)
    try:
        await start_duty(run)
        intake.begin()
        await run.commit()
        return await take_turns(run)
    finally:
        await run.close_toolsets()


async def _record_ending(run: Run, intake: Intake, answer: Answer | None, failure: _Failure) -> list[Item]:
    """Close what must not stay open, and make the last commit. Returns the rows for the result."""
    history = run.history
    if answer is not None:
        # A sub-agent stores no ending. After a crash it finds the same answer in its last response.
        run.progress.ending = None if run.key else answer.ending
    elif run.record.run_id is None:
        # Nothing will go on from here, so the calls that do not wait are closed now.
        history.repair_edits()
        close_unfinished(run, [call for call in history.open_calls.values() if not run.record.is_paused(call)])
    if run.hooks.any:
        with failure:
            await run.hooks.announce_items()
    rows = run.record.rows(run.key)
    if isinstance(failure.error, Exception):
        # `rows` still has the message, for the error's history.
        intake.take_back_message()
    if run.record.is_saved:
        with failure:
            await (run.record.commit() if run.key else run.record.commit_last())
    return rows


def _result(run: Run, intake: Intake, answer: Answer, rows: list[Item], *, is_stored: bool) -> RunResult[Any]:
    """`is_stored` says that an earlier attempt gave the answer."""
    progress = run.progress
    if is_stored and run.history[-1].item_id != progress.last_item:
        # The conversation has gone on since.
        rows = through(rows, progress.last_item) or rows
    return RunResult(
        output=answer.output,
        output_text=answer.ending.text,
        finish_reason=answer.ending.reason,
        agent=progress.agent or run.first_spec.name,
        turns=progress.turn,
        usage=progress.usage,
        trace_id=progress.trace_id if is_stored else run.span.trace_id,
        pending=pending_calls(rows) if answer.ending.reason == "approval" else [],
        history=rows,
        new_items=intake.new_items(rows),
    )
