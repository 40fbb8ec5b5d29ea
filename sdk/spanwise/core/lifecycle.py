"""What surrounds the loop: a run's span and scope, how it takes in its input, and how it ends."""

import asyncio
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from spanwise.core import answers
from spanwise.core.answers import Answer
from spanwise.core.loop import take_turns
from spanwise.core.middleware import Context
from spanwise.core.model_calls import prepare_models
from spanwise.core.record import MAX_DEPTH, pending_calls
from spanwise.core.result import RunResult
from spanwise.core.run import Run, Scope, current_scope
from spanwise.core.state import Ending
from spanwise.core.team import start_duty
from spanwise.core.tool_calls import close_unfinished
from spanwise.errors import AgentError, ApprovalError, NestingError
from spanwise.items import Item, ToolUse, trailing_inputs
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
        # Nothing is stored or announced for a run that fails before it has begun.
        self._begun = False
        # The item_ids that were there before this run did anything. None until its input is known.
        self._earlier_ids: set[str] | None = None
        # The item_ids of the new message that the caller gave, if any.
        self._message_ids: set[str] = set()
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
        rows = await self._record_ending(answer) if self._begun else run.record.rows(run.key)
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
            self._take_in_rows()
        if (ending := run.progress.ending) and not run.options.approvals:
            run.span.gave_stored_result(run.progress.trace_id, run.progress.span_id)
            return answers.stored_answer(run.first_spec.member(run.progress.agent), ending)
        for reachable in spec.reachable():
            await prepare_models(run, reachable, reachable.models)
        try:
            await start_duty(run)
            self._begin()
            await run.commit()
            return await take_turns(run)
        finally:
            await run.close_toolsets()

    def _take_in_rows(self) -> None:
        """Check the input, now that hooks have added any stored history to it, and start the record."""
        run, record = self._run, self._run.record
        if record.run_id is not None and record.stored is None:
            raise ValueError("run_id needs somewhere to keep the run: a conversation_id, and Conversation middleware.")
        if not run.history or (len(run.history) == 1 and not run.history[0].content.strip()):
            raise ValueError("The input is empty. Give a message, or a history to go on from.")
        record.begin([partial(run.hooks.call_one, store, "on_commit") for store in run.hooks.table["on_commit"]])
        waiting_ids = {call.tool_use_id for call in record.waiting(None)}
        if stray := run.options.approvals.keys() - waiting_ids:
            raise ApprovalError(f"No call with the id {min(stray)!r} waits for a decision. It may be decided already.")

    def _begin(self) -> None:
        run, history, progress = self._run, self._run.history, self._run.progress
        # Reserve the call ids that are in use. The outermost run reserves its sub-agents' too, or one of them could
        # take an id of another that has not been resumed yet.
        for recorded in [history] if run.key else run.record.histories.values():
            for call in recorded:
                if isinstance(call, ToolUse):
                    run.nest.taken_ids.setdefault(call.tool_use_id, 1)
        if progress.began_after is None:
            self._begin_anew()
        else:
            # An earlier attempt began this run.
            run.span.link_to(progress.trace_id, progress.span_id)
            run.span.record_input(history.visible(), [])
        progress.ending, progress.trace_id, progress.span_id = None, run.span.trace_id, run.span.span_id
        run.subscribe()
        self._begun = True

    def _begin_anew(self) -> None:
        run, history, progress = self._run, self._run.history, self._run.progress
        last_message = trailing_inputs(history)
        # Part of it may not be new: a run that was stopped leaves its message in the store.
        stored_ids = {item.item_id for item in run.record.stored or ()} if run.key is None else ()
        new_count = sum(item.item_id not in stored_ids for item in last_message)
        visible = history.visible()
        earlier_count = len(visible) - new_count
        new_message = run.span.record_input(visible[:earlier_count], visible[earlier_count:])
        if new_message:
            # These copies have the ids of their spans.
            history.renew_last(new_message)
        run.announce(new_message)
        self._message_ids = {item.item_id for item in new_message}
        # With no new message and no call to settle, the run answers the message that a stopped run left.
        to_answer = new_message if new_message or history.open_calls else last_message
        progress.unanswered = tuple(item.item_id for item in to_answer)
        progress.began_after = history[-1].item_id
        if history.open_calls and run.key is None:
            progress.inherited = run.record.left_in_progress()
        self._earlier_ids = {item.item_id for item in history}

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
        if isinstance(self._failure, Exception) and progress.unanswered and self._message_ids:
            # No model answered the message, so take it out of the store: the caller will send it again, or another
            # one. `rows` still has it, for the error's history.
            history.rewrite([item for item in history if item.item_id not in self._message_ids], "loop")
            progress.unanswered, progress.began_after = (), None
        if run.record.is_saved:
            await self._keeping_failure(run.record.commit() if run.key else run.record.commit_last())
        return rows

    def _result(self, answer: Answer, rows: list[Item]) -> RunResult[Any]:
        run, progress = self._run, self._run.progress
        is_stored_result = not self._begun and self._failure is None
        if is_stored_result and run.history[-1].item_id != progress.last_item:
            # The conversation has gone on since.
            rows = _through(rows, progress.last_item) or rows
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
            new_items=self._new_items(rows),
        )

    def _new_items(self, rows: list[Item]) -> list[Item]:
        earlier_ids = self._earlier_ids
        if earlier_ids is None:
            began_after = self._run.progress.began_after
            if began_after is None:
                return []  # The run never began.
            # An earlier attempt began it.
            earlier_ids = {row.item_id for row in _through(rows, began_after)}
        return [row for row in rows if row.item_id not in earlier_ids]


def _through(rows: list[Item], item_id: str | None) -> list[Item]:
    """The rows up to and including this item. None of them, if a hook has removed it."""
    end = next((position + 1 for position, row in enumerate(rows) if row.item_id == item_id), 0)
    return rows[:end]
