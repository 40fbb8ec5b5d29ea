"""Runs one tool: its timeout, its retries and its cancellation, and what the model is told when it fails."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from spanwise.core import calls
from spanwise.core.run import Run, Scope, current_scope
from spanwise.errors import ToolError
from spanwise.events import ToolProgress
from spanwise.items import ToolResultText, ToolUse, encodable
from spanwise.tools import ToolResult
from spanwise.tools.callee import Callee
from spanwise.tools.work_done import work_done
from spanwise.tracing.run_spans import ToolSpan

logger = logging.getLogger("spanwise.tools")

_FIRST_RETRY_SECONDS = 0.05
_MAX_RETRY_SECONDS = 2
_MAX_UNREAD_EVENTS = 10_000


class CallFailure(Exception):
    """A failure that we found ourselves, so its message is safe for the model."""

    def __init__(self, error_type: str, message: str) -> None:
        super().__init__(message)
        self.error_type = error_type


def failure_result(run: Run, call: ToolUse, span: ToolSpan, error: BaseException) -> ToolResult:
    run.raise_if_fatal(error)
    span.fail(error, error.error_type if isinstance(error, CallFailure) else None)
    work = work_done(run.record.histories, call.tool_use_id)
    if isinstance(error, ToolError | CallFailure):
        return ToolResult([calls.error_result(call, str(error), work)])
    logger.error("Tool %s raised.", call.name, exc_info=error)
    # Its text could repeat a secret, so the model gets only its type.
    text = f"The tool failed with {type(error).__name__}.{work}"
    return ToolResult([ToolResultText(call.tool_use_id, text, is_error=True, crashed=True)])


def closing_result(run: Run, call: ToolUse) -> ToolResultText:
    """For a call that is closed without hooks. An after_tool hook may be there to redact, so then nothing is quoted."""
    work = work_done(run.record.histories, call.tool_use_id, may_quote=not run.hooks.table["after_tool"])
    return calls.error_result(call, run.record.closing_note(call), work)


class Invocation:
    """The tries of one call's tool."""

    def __init__(self, run: Run, call: ToolUse) -> None:
        self._run, self._call = run, call
        # How often the run's task had been asked to cancel already. Any more means that it is stopping now.
        self._earlier_cancels = run.task.cancelling() if run.task else 0
        # Set by the run when it stops its calls.
        self.cancelled = False
        # Whether a replay stands in for the tool.
        self.substituted = False

    async def run(self, own_tool: Callee, arguments: Any, parse_again: Callable[[], Any], span: ToolSpan) -> Any:
        """What the tool returned. Raises what its last try raised."""
        run, name = self._run, self._call.name
        tool = run.spec.substitute_tool(own_tool, self._call)
        self.substituted = tool is not own_tool
        tries = 0
        while True:
            tries += 1
            try:
                return await self._try(tool, arguments, span)
            except (Exception, SystemExit) as error:
                if self.cancelled and not run.find_fatal(error):
                    logger.error("Tool %s raised while it was being cancelled.", name, exc_info=error)
                    raise asyncio.CancelledError from None
                # A sync tool that timed out cannot be stopped, so another try would run beside it.
                is_still_running = isinstance(error, CallFailure) and not tool.is_async
                if isinstance(error, ToolError) or is_still_running or tries > tool.retries or run.find_fatal(error):
                    raise
                logger.warning("Tool %s failed, and will be tried again.", name, exc_info=error)
                span.retrying(tries, error.error_type if isinstance(error, CallFailure) else type(error).__name__)
            await asyncio.sleep(min(_FIRST_RETRY_SECONDS * 2 ** (tries - 1), _MAX_RETRY_SECONDS))
            arguments = parse_again()

    async def _try(self, tool: Callee, arguments: Any, span: ToolSpan) -> Any:
        context = self._run.tool_context(self._call, partial(self._report_progress, span))
        scope = Scope(self._run, self._call)
        token = current_scope.set(scope)
        deadline = None if tool.timeout is None else asyncio.timeout(tool.timeout)
        try:
            if deadline is None:
                return await tool.invoke(arguments, context)
            async with deadline:
                return await tool.invoke(arguments, context)
        except (asyncio.CancelledError, TimeoutError) as error:
            context.cancelled = True
            scope.cancel()
            if deadline and deadline.expired() and isinstance(error, TimeoutError):
                message = f"The tool timed out after {tool.timeout:g} s. Its outcome is unknown."
                raise CallFailure("timeout", message) from None
            if isinstance(error, asyncio.CancelledError) and not self._run_is_stopping():
                raise RuntimeError("Something that the tool awaited was cancelled.") from error
            raise
        finally:
            current_scope.reset(token)

    def _report_progress(self, span: ToolSpan, text: str) -> None:
        run, call = self._run, self._call
        if call.tool_use_id not in run.history.open_calls or run.finished:
            return
        span.progress(text)
        # `ctx.progress` cannot wait, so reports are dropped while a stream's consumer is far behind.
        if all(len(channel.events) < _MAX_UNREAD_EVENTS for channel in run.events.channels):
            run.events.emit(ToolProgress(call.tool_use_id, call.name, encodable(text)))

    def _run_is_stopping(self) -> bool:
        """A loop that shuts down cancels all its tasks at once, before the run can tell its calls."""
        task = self._run.task
        return self.cancelled or (task is not None and task.cancelling() > self._earlier_cancels)
