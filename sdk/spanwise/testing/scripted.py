"""A model that follows a script."""

import asyncio
import re
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from spanwise.errors import ScriptError
from spanwise.events import DeltaOutputReasoning, DeltaOutputText, DeltaToolArguments, ToolUseStart
from spanwise.items import OutputItem, OutputReasoning, OutputText, ToolUse, to_json
from spanwise.models import ModelInfo, ModelOutputEvent, ModelRequest, ModelResponse, Prices
from spanwise.models.protocol import FinishReason
from spanwise.usage import UNREPORTED, Usage


def call(name: str, /, **arguments: Any) -> ToolUse:
    """A step that calls a tool: `call("add", left=1, right=2)`. A list of them is one turn."""
    return ToolUse("call", name, to_json(arguments))


@dataclass(frozen=True)
class Reply:
    """A step in full detail: `Reply("It is 3.", usage=Usage(20, 5), delay=0.5)`.

    With `error`, the attempt fails after streaming the rest. `delay` is the seconds before the first chunk, and `pace`
    the seconds between chunks.
    """

    text: str = ""
    calls: Sequence[ToolUse] = ()
    reasoning: str = ""
    usage: Usage = UNREPORTED
    finish_reason: FinishReason | None = None
    error: Exception | None = None
    delay: float = 0
    pace: float = 0


Answer = str | ToolUse | Sequence[ToolUse] | Reply | Exception
Step = Answer | Callable[[ModelRequest], Answer]


class ScriptedModel:
    """Answers each request with the next step: text, calls, a Reply, an exception, or a function of the request.

        ScriptedModel([call("add", left=1, right=2), "It is 3."])

    A request past the end raises ScriptError, and so do unused steps when a `with` block ends.
    Give one function in place of the list to have it answer every request. `requests` lists what a list was asked.
    """

    runs_provider_tools = True

    def __init__(
        self,
        steps: Iterable[Step] | Callable[[ModelRequest], Answer] = (),
        *,
        name: str = "scripted",
        provider: str = "scripted",
        context_window: int | None = None,
        prices: Prices | None = None,
    ) -> None:
        if isinstance(steps, str):
            raise TypeError('The steps are a list, as in ScriptedModel(["Hello."]).')
        self.name, self.provider = name, provider
        self._answer_all = steps if callable(steps) else None
        self._steps: deque[Step] = deque(() if callable(steps) else steps)
        self._info = ModelInfo(context_window, prices=prices)
        # Not kept for one function, which may serve without end.
        self.requests: list[ModelRequest] = []

    async def info(self) -> ModelInfo:
        """The `context_window` and `prices` that it was given."""
        return self._info

    def assert_finished(self) -> None:
        """Raise ScriptError if any step was not used."""
        if self._steps:
            raise ScriptError(f"{len(self._steps)} steps of {self.name} were not used. The first: {self._steps[0]!r}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, stack: object) -> None:
        if error is None:
            self.assert_finished()

    def _next_reply(self, request: ModelRequest) -> Reply:
        if self._answer_all:
            answer = self._answer_all(request)
        else:
            self.requests.append(request)
            if not self._steps:
                raise ScriptError(
                    f"{self.name} has no step for request {len(self.requests)}: {request.messages[-1]!r:.300}"
                )
            step = self._steps.popleft()
            answer = step(request) if callable(step) else step
        if isinstance(answer, Reply):
            return answer
        if isinstance(answer, Exception):
            return Reply(error=answer)
        if isinstance(answer, str):
            return Reply(answer)
        return Reply(calls=[answer] if isinstance(answer, ToolUse) else answer)

    async def stream(self, request: ModelRequest) -> AsyncIterator[ModelOutputEvent]:
        """Stream the next step, a word at a time. An agent calls this itself."""
        try:
            reply = self._next_reply(request)
        except AssertionError as error:
            # A failed check in a step must fail the test, not set off a fallback.
            raise ScriptError(*error.args) from error
        texts: list[OutputItem] = [OutputReasoning(reply.reasoning), OutputText(reply.text)]
        items = [item for item in texts if item.content] + list(reply.calls)
        await asyncio.sleep(reply.delay)
        for event in stream_items(items):
            yield event
            if reply.pace:
                await asyncio.sleep(reply.pace)
        if reply.error:
            raise reply.error
        usage, prices = reply.usage, self._info.prices
        if prices and usage.complete and usage.cost is None:
            usage = replace(usage, cost=prices.cost(usage))
        yield ModelResponse(
            items, reply.finish_reason or ("tool_call" if reply.calls else "stop"), usage, model=self.name
        )


def stream_items(items: Iterable[OutputItem]) -> Iterable[ModelOutputEvent]:
    """Deltas for these items, a word at a time."""
    for item in items:
        if isinstance(item, ToolUse):
            yield ToolUseStart(item.tool_use_id, item.name)
            yield from (DeltaToolArguments(item.tool_use_id, word) for word in _words(item.content))
            continue
        if not isinstance(item, OutputText | OutputReasoning):
            continue
        delta = DeltaOutputText if isinstance(item, OutputText) else DeltaOutputReasoning
        for position, word in enumerate(_words(item.content)):
            yield delta(word, starts_item=position == 0)


def _words(text: str) -> list[str]:
    return re.findall(r"\S+\s*|\s+", text)
