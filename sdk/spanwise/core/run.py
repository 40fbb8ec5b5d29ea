"""One run: what it uses, what it has recorded, who hears of it, and where it stands among nested runs."""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from contextvars import ContextVar
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from spanwise.core.budget import Meter
from spanwise.core.history import Change, History
from spanwise.core.hooks import Hooks
from spanwise.core.nest import Nest
from spanwise.core.publisher import Publisher
from spanwise.core.record import Key, Record
from spanwise.core.spec import Options, Spec
from spanwise.core.state import Progress
from spanwise.core.toolbox import Toolbox
from spanwise.errors import BudgetError, NestingError, ScriptError
from spanwise.items import Item, ToolUse
from spanwise.models import Model, ModelInfo
from spanwise.tools import RunContext
from spanwise.tools.context import without_owner
from spanwise.tracing.run_spans import AgentSpan


class Scope(Struct):
    """Where code is running: in one of a run's tool calls, or else in its hooks. A run that starts there nests."""

    run: "Run"
    call: ToolUse | None = None
    cancelled: bool = False
    # Runs on other threads' loops, which asyncio's own cancellation cannot reach.
    remote_tasks: set[asyncio.Task[Any]] = set()

    def cancel(self) -> None:
        self.cancelled = True
        for task in list(self.remote_tasks):
            with suppress(RuntimeError):
                task.get_loop().call_soon_threadsafe(task.cancel)

    def is_in_progress(self) -> bool:
        return not self.run.finished and (self.call is None or self.call.tool_use_id in self.run.history.open_calls)


current_scope: ContextVar[Scope | None] = ContextVar("spanwise_scope", default=None)


def enclosing_scope() -> Scope | None:
    """What a new run nests in. A background task can outlive the run that started it; its runs then stand alone."""
    scope = current_scope.get()
    # A cancelled scope still counts, so that a run which starts in it is cancelled too.
    return scope if scope and (scope.cancelled or not scope.run.finished) else None


class Run:
    """Holds the pieces of one run together.

    An `as_tool` sub-agent's run has a `key`, the id of the call that it runs under, and shares its parent's record.
    """

    span: AgentSpan
    # The task that runs it, from when it starts until it has finished.
    task: asyncio.Task[Any] | None = None
    finished = False

    def __init__(self, spec: Spec, options: Options, input: Sequence[Item], key: Key = None) -> None:
        self.first_spec, self.options, self.key = spec, options, key
        # These three are of the agent on duty, so a handoff changes them.
        self.spec = spec
        self.toolbox = Toolbox(spec)
        self.instructions: str | None = None
        self.scope: Scope | None = enclosing_scope()
        self.record: Record = self.scope.run.record if self.scope and key else Record(options.run_id)
        if key:
            self.record.open(key)
        self.history: History = self.record.histories[key]
        self.progress: Progress = self.record.progress[key]
        if not self.history:
            self.history.add(input, "caller")
        self.nest: Nest = self._join_nest()
        self.events: Publisher = self._join_streams()
        self.hooks = Hooks(spec.hooks, may_join=bool(spec.team))
        # What models and the loop have worked out during this run, such as encoded messages.
        self.cache: dict[Any, Any] = {}
        self._open_toolsets: AsyncExitStack | None = None

    def _join_nest(self) -> Nest:
        meter = Meter(self.options.budget, self.progress)
        if self.scope:
            outer = self.scope.run.nest
            attributes = {**outer.attributes, **self.options.attributes}
            nest = replace(outer, meters=[meter, *outer.meters], attributes=attributes)
        else:
            nest = Nest([meter], dict(self.options.attributes))
        # From a scope that has ended too, so that a user's background task is not taken for the application's.
        if origin := current_scope.get():
            nest.inherit_owner(origin.run.nest, origin.is_in_progress)
        return nest

    def _join_streams(self) -> Publisher:
        if self.scope and self.scope.call:
            return Publisher(self.spec.name, self.scope.run.events.channels, self.scope.call.tool_use_id)
        return Publisher(self.spec.name)

    async def open_toolbox(self) -> None:
        """Get the tools of the agent on duty. Its toolsets stay open until `close_toolsets`."""
        self._open_toolsets = self._open_toolsets or AsyncExitStack()
        self.toolbox = await Toolbox.open(self.spec, self.tool_context(), self._open_toolsets)

    async def close_toolsets(self) -> None:
        if self._open_toolsets:
            await self._open_toolsets.aclose()

    def restore(self, rows: Sequence[Item], progress: Mapping[Key, Progress] | None, used_ids: Iterable[str]) -> None:
        if self.record.active:
            raise RuntimeError("Only the outermost agent's before_agent hooks can restore a run.")
        self.record.restore(rows, progress)
        self.progress = self.nest.meters[0].progress = self.record.progress[None]
        for call_id in used_ids:
            self.nest.taken_ids.setdefault(call_id, 1)

    def subscribe(self) -> None:
        """From now on the stream, the message spans and on_item hooks hear of each change."""
        if self.events.channels or self.hooks.any:
            self.history.subscribers.append(self._on_change)

    def _on_change(self, change: Change) -> None:
        if self.events.channels:
            self.events.report(self.history, change)
        if change.author == "hook":
            self.span.messages.record(change.joined, "added")
        if self.hooks.table["on_item"]:
            self.hooks.note_items(change.joined)

    async def commit(self) -> None:
        """Store the changes so far, and then tell on_item hooks of the new items."""
        if self.record.is_saved:
            await self.record.commit()
        if self.hooks.any:
            await self.hooks.announce_items()

    def tool_context(self, call: ToolUse | None = None, report: Callable[[str], None] | None = None) -> RunContext[Any]:
        context = RunContext(
            self.options.deps,
            call.tool_use_id if call else "",
            self.options.conversation_id,
            idempotency_key=call.item_id if call else "",
            owner=self.nest.owner,
            private_to=self.nest.private_to,
            _report=report,
        )
        return without_owner(context) if self.nest.is_owner_unknown() else context

    async def model_info(self, model: Model) -> ModelInfo:
        key = ("info", id(model))
        actual = self.spec.substitute_model(model)
        # A replay's stand-in gives a different answer from one call to the next.
        if key not in self.cache or actual is not model:
            info = getattr(actual, "info", None)
            # Keeps the model alive, because the cache is keyed by its id().
            self.cache[key] = (await info() if info else ModelInfo(), model)
        found: ModelInfo = self.cache[key][0]
        return found

    def raise_if_fatal(self, error: BaseException) -> None:
        if fatal := self.find_fatal(error):
            raise fatal from fatal.__cause__

    def find_fatal(self, error: BaseException) -> BaseException | None:
        """The error in `error`, if any, that no tool or hook may absorb."""
        if isinstance(error, BaseExceptionGroup):
            return next(filter(None, map(self.find_fatal, error.exceptions)), None)
        # A sub-agent's own, smaller budget is just that tool's failure.
        spent = isinstance(error, BudgetError) and any(meter.stopped_because for meter in self.nest.meters)
        ends_run = error is self.hooks.failure or error is self.record.failure
        return error if spent or ends_run or isinstance(error, NestingError | ScriptError) else None
