"""The one loop: ask the model, run its tools, and repeat until it answers."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, NamedTuple

from spanwise.agent import history, output, pauses
from spanwise.agent.hooks import call_hook, call_hooks
from spanwise.agent.model_calls import call_model, prepare_models
from spanwise.agent.override import reachable_setups
from spanwise.agent.requests import build_request
from spanwise.agent.result import RunFinishReason, RunResult
from spanwise.agent.run import MAX_DEPTH, Run, Scope, current_scope
from spanwise.agent.tool_calls import run_calls
from spanwise.errors import AgentError, MaxTurnsError, NestingError
from spanwise.items import InputText, ToolUse, encodable
from spanwise.threads import resolved
from spanwise.tools import RunContext, ToolResult
from spanwise.tools.results import to_text
from spanwise.tools.toolset import ToolsetTool, held_open
from spanwise.tracing.run_spans import AgentSpan


class _Ending(NamedTuple):
    reason: RunFinishReason
    output: Any = None
    text: str = ""


class Loop:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._agent = run.agent
        self._instructions: str | None = None
        self._initial = list(run.history)
        self._invalid_answers = 0

    async def execute(self) -> RunResult[Any]:
        run, agent = self._run, self._agent
        run.loop, task = asyncio.get_running_loop(), asyncio.current_task()
        run.task, run.earlier_cancels = task, task.cancelling() if task else 0
        remote_tasks = run.scope.remote_tasks if run.scope and run.scope.run.loop is not run.loop else set()
        remote_tasks.update([task] if task else ())
        run.span = AgentSpan(
            agent.name,
            description=agent.description,
            model=run.setup.models[0].name if len(run.setup.models) == 1 else None,
            structured=agent.output_tool is not None,
            conversation_id=run.conversation_id,
            attributes=run.attributes,
        )
        token = current_scope.set(scope := Scope(run))
        try:
            with run.span:
                return await self._run_and_report()
        except AgentError as error:
            error.history, error.usage, error.trace_id = list(run.history), run.meter.usage, run.span.trace_id
            raise
        except asyncio.CancelledError:
            scope.cancel()
            raise
        finally:
            run.finished = True
            remote_tasks.difference_update([task])
            current_scope.reset(token)

    async def _run_and_report(self) -> RunResult[Any]:
        """after_agent hooks release what they hold, so each one runs whatever happened before it."""
        run = self._run
        failure: BaseException | None = None
        try:
            async with AsyncExitStack() as toolsets:
                await self._start(toolsets)
                ending = await self._resume() or await self._take_turns()
        except (Exception, asyncio.CancelledError) as error:
            failure = run.context.error = error
            ending = _Ending("error" if isinstance(error, Exception) else "cancelled")
            run.history[:], run.if_interrupted = run.sendable_history(), {}
        run.span.set_turns(run.turn)
        result = self._result(ending)
        for middleware in self._agent.hooks["after_agent"]:
            try:
                await call_hook(run, middleware, "after_agent", result)
            except (Exception, asyncio.CancelledError) as error:
                failure = error if failure is None or not isinstance(error, Exception) else failure
        if failure is not None:
            raise failure
        run.span.finish(ending.reason, ending.text)
        return result

    def _result(self, ending: _Ending) -> RunResult[Any]:
        run = self._run
        items, initial = list(run.history), set(map(id, self._initial))
        return RunResult(
            output=ending.output,
            output_text=ending.text,
            finish_reason=ending.reason,
            turns=run.turn,
            usage=run.meter.usage,
            trace_id=run.span.trace_id,
            pending=history.waiting(items, history.unanswered(items)) if ending.reason == "approval" else [],
            history=items,
            new_items=[item for item in items if id(item) not in initial],
        )

    async def _start(self, toolsets: AsyncExitStack) -> None:
        run, agent = self._run, self._agent
        if run.scope and run.scope.cancelled:
            raise asyncio.CancelledError
        if len(run.meters) > MAX_DEPTH:
            raise NestingError(
                f"Agents are nested more than {MAX_DEPTH} deep. Check whether {agent.name} calls itself."
            )
        for setup in [run.setup] if run.as_tool else reachable_setups(run.setup):
            await prepare_models(run, setup, setup.models)
        await self._list_tools(toolsets)
        await call_hooks(run, "before_agent")
        if not run.history or (len(run.history) == 1 and not run.history[0].content.strip()):
            raise ValueError("The input is empty. Give a message, or a history to go on from.")
        await self._adopt_input()
        instructions = agent.instructions
        if callable(instructions):
            instructions = await resolved(instructions(RunContext(run.deps, "", run.conversation_id)))
        self._instructions = encodable(instructions) if instructions else None

    async def _list_tools(self, toolsets: AsyncExitStack) -> None:
        run, agent = self._run, self._agent
        tools = run.setup.tools
        for toolset in run.setup.toolsets:
            try:
                await toolsets.enter_async_context(held_open(toolset))
                tools = [*tools, *(ToolsetTool(toolset, definition) for definition in await toolset.list_tools())]
            except ImportError:
                raise
            except Exception as error:
                raise AgentError(f"Could not list the tools of {toolset!r}. Check its server. {error!r}") from error
        run.tools = agent.tool_index if tools is agent.tools else agent.index_with_output(tools)
        self._definitions = [tool.definition for tool in tools]

    async def _adopt_input(self) -> None:
        run = self._run
        items = run.history
        first_new = history.first_new_input(items)
        new = items[first_new:]
        earlier = items[:first_new]
        open_calls = history.unanswered(earlier)
        pauses.check_approvals(run, history.waiting(earlier, open_calls))
        earlier = history.repair(earlier, open_calls)
        items[:] = earlier + new
        run.span.record_input(items, len(earlier))
        run.taken_ids.update((item.tool_use_id, 1) for item in items if isinstance(item, ToolUse))
        self._initial = list(items)
        self._has_new_input = bool(new)
        run.known_items = {id(item): item for item in items} if self._agent.middleware else {}
        await run.announce(items[len(earlier) :])

    async def _resume(self) -> _Ending | None:
        """Settle the calls that the incoming history leaves open."""
        run = self._run
        calls = history.unanswered(run.history)
        if not calls:
            return None
        run.if_interrupted = dict.fromkeys(call.tool_use_id for call in calls)
        results = await run_calls(run, calls, resuming=True)
        if self._has_new_input and None in results:
            pauses.close_undecided(run)
            return None
        return self._after_tools(calls, results)

    async def _take_turns(self) -> _Ending:
        run, output_tool = self._run, self._agent.output_tool
        reason = "first_try"
        definitions = self._definitions
        while run.turn < run.max_turns:
            run.turn += 1
            await run.wait_for_consumers()
            response = await call_model(
                run, run.setup.models, partial(build_request, run, self._instructions, definitions), reason
            )
            await call_hooks(run, "after_model", response)
            run.history += response.items
            calls = [item for item in response.items if isinstance(item, ToolUse)]
            run.if_interrupted = {call.tool_use_id: history.NOT_RUN for call in calls}
            for call in calls:
                run.emit_item(call)
            await run.announce(response.items)
            for meter in run.meters:
                meter.require_countable(response.usage)
            invalid_before = self._invalid_answers
            if calls:
                await run.wait_for_consumers()
                if ending := self._after_tools(calls, await run_calls(run, calls)):
                    return ending
            elif response.finish_reason == "pause":
                continue
            elif output_tool is None:
                return _Ending("length" if response.finish_reason == "length" else "stop", response.text, response.text)
            else:
                try:
                    if response.finish_reason == "length":
                        raise ValueError("It was cut off at the token limit.")
                    value = output_tool.parse_answer(response.text)
                    return _Ending("stop", value, to_text(value))
                except ValueError as problem:
                    self._count_invalid_answer(str(problem))
                    # A model that answers in text is done with its tools. Without them a server can enforce the schema.
                    definitions = []
                    await self._ask_again(output_tool.repair_prompt(str(problem)))
            reason = "output_repair" if self._invalid_answers > invalid_before else "after_tools"
        raise MaxTurnsError(
            f"{self._agent.name} gave no answer in {run.max_turns} turns. "
            "Raise max_turns, or run error.history to go on."
        )

    def _count_invalid_answer(self, problem: str) -> None:
        self._invalid_answers += 1
        if self._invalid_answers > self._run.setup.retry_strategy.output_repairs:
            raise output.gave_up(problem, self._invalid_answers) from None

    async def _ask_again(self, text: str) -> None:
        prompt = self._run.span.messages.record(InputText(text), "added")
        self._run.history.append(prompt)
        await self._run.announce([prompt])

    def _after_tools(self, calls: Sequence[ToolUse], results: Sequence[ToolResult | None]) -> _Ending | None:
        if None in results:
            pauses.pause(self._run)
            return _Ending("approval")
        output_tool = self._agent.output_tool
        finished = [(call, result) for call, result in zip(calls, results, strict=True) if result]
        for call, result in finished:
            if result.output is not None:
                value = result.output.value
                if output_tool and call.name == output_tool.name:
                    return _Ending("stop", value, to_text(value))
                value = output_tool.check(value, call.name) if output_tool else value
                return _Ending("tool_output", value, to_text(value))
        for call, result in finished:
            if output_tool and call.name == output_tool.name:
                self._count_invalid_answer(result.text)
                break
        return None
