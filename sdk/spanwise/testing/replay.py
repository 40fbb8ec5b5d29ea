"""Runs unchanged code against a recorded trace."""

import json
import os
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NoReturn, get_args

from msgspec import structs

from spanwise.agent.handoffs import HandoffTool
from spanwise.agent.override import Place, overriding
from spanwise.core.model_calls import label
from spanwise.core.refusals import REFUSALS
from spanwise.core.requests import as_sent
from spanwise.core.run import Run, Scope, current_scope
from spanwise.core.spec import Spec
from spanwise.core.toolbox import Toolbox
from spanwise.errors import FailureKind, ModelFailure, ScriptError, ToolError
from spanwise.items import File, ToolDef, ToolUse, to_items, wire_name
from spanwise.models import Model, ModelInfo, ModelOutputEvent, ModelRequest, ModelResponse, Prices
from spanwise.models.health import Health, ModelState
from spanwise.testing.compare import RECORDED_FILE, Comparer
from spanwise.testing.fixture import Fixture, RecordedCall, RecordedError, RecordedRun, RecordedTool, Row, read_fixture
from spanwise.testing.scripted import stream_items
from spanwise.tools import ModelOutput, RunContext
from spanwise.tools.callee import Callee
from spanwise.tools.typed import Enabled


@contextmanager
def replay(
    path: str | os.PathLike[str],
    *,
    tools: Literal["recorded", "live"] = "recorded",
    lenient: bool = False,
    redact: Callable[[str], str] | None = None,
) -> Iterator[None]:
    """Within this block every agent's model answers from the fixture, and so do its tools unless `tools="live"`.

    A request that differs from the recording raises ScriptError, as do unused steps. `lenient` tolerates changed
    instructions and tool descriptions. `redact` is the function that the recording used.
    """
    if tools not in ("recorded", "live"):
        raise ValueError('tools must be "recorded" or "live".')
    fixture = read_fixture(path)
    comparer = Comparer(redact, from_other_sdk=fixture.source != "spanwise", is_version_1=fixture.version == 1)
    session = _Session(fixture, comparer, lenient, tools == "live")
    with overriding(session.apply):
        yield
    session.verify()


@dataclass(eq=False)
class _Session:
    fixture: Fixture
    comparer: Comparer
    lenient: bool
    live_tools: bool
    # By the id() of the recorded run that each one plays.
    players: dict[int, "_Player"] = field(default_factory=dict)
    first_error: ScriptError | None = None
    # Once a tool has not really run, whatever it would have changed is out of date, for every run.
    has_skipped_a_tool: bool = False
    lock: threading.RLock = field(default_factory=threading.RLock)

    def apply(self, spec: Spec, place: Place) -> Spec:
        # An agent that takes over goes on with the same recorded run.
        player = place.first.override_data[self] if place.first else _Player(self, spec, place.scope)
        spec = structs.replace(
            spec,
            substitute_model=lambda model: _StandIn(player, model),
            on_settle=player.on_settle,
            state_of=player.state_of,
            waits_between_retries=False,
            override_data={**spec.override_data, self: player},
        )
        if self.live_tools:
            return spec
        # Opening a real toolset would need its server.
        toolsets = [_RecordedToolset(player, spec, index, toolset) for index, toolset in enumerate(spec.toolsets)]
        return structs.replace(
            spec,
            substitute_tool=player.substitute_tool,
            substitute_enabled=player.substitute_enabled,
            toolsets=toolsets,
        )

    def fail(self, message: str) -> NoReturn:
        self.first_error = self.first_error or ScriptError(message)
        raise ScriptError(message)

    def verify(self) -> None:
        if self.first_error:
            # The code under test caught it.
            raise self.first_error
        runs = deque(self.fixture.runs)
        while runs:
            run = runs.popleft()
            player = self.players.get(id(run))
            if (used := player.position if player else 0) < len(run.calls):
                raise ScriptError(f"{run.agent} made {used} of its {len(run.calls)} recorded model calls.")
            answered = player.answered if player else set()
            runs += run.runs
            runs += [nested for tool in run.tools if id(tool) not in answered for nested in tool.runs]


class _Player:
    """Plays one recorded run to one live run."""

    def __init__(self, session: _Session, spec: Spec, scope: Scope | None) -> None:
        self._session, self.spec = session, spec
        # The player of the run that this one nests in, and the call that it runs under.
        self._outer: _Player | None = scope.run.spec.override_data.get(session) if scope else None
        self._outer_call = scope.call if scope else None
        self._run: RecordedRun | None = None
        self.position = 0
        self._turn = 1
        self._transcript: list[Row] = []
        self._instructions: str | None = None
        self._tools: list[Row] | None = None
        self._matched: set[Any] = set()
        self._claimed: dict[str, RecordedTool] = {}
        # Tools that were answered from the recording, so the agents inside them do not run.
        self.answered: set[int] = set()

    def candidates(self) -> list[RecordedRun]:
        """The recorded runs that this one could be."""
        if self._run:
            return [self._run]
        outer, call = self._outer, self._outer_call
        if outer is None:
            runs = self._session.fixture.runs
        else:
            tool = outer.recorded_tool(call) if call else None
            runs = tool.runs if tool else [nested for run in outer.candidates() for nested in run.runs]
        return [run for run in runs if run.agent == self.spec.name and id(run) not in self._session.players]

    def likeliest_run(self) -> RecordedRun | None:
        """The first candidate that did something. A run that did nothing is never claimed, so it stays a candidate."""
        return next((run for run in self.candidates() if run.calls or run.tools), None)

    def _bind(self, fits: Callable[[RecordedRun], bool]) -> RecordedRun:
        """This player's recorded run. The first time, it takes one that fits, or else any, to report a difference."""
        with self._session.lock:
            if self._run is None:
                candidates = self.candidates()
                if not candidates:
                    self._session.fail(f"{self.spec.name} ran, but the recording has no such run here.")
                self._run = next(filter(fits, candidates), None) or self.likeliest_run() or candidates[0]
                self._session.players[id(self._run)] = self
            return self._run

    def _difference(self, call: RecordedCall, request: ModelRequest) -> str | None:
        comparer, lenient = self._session.comparer, self._session.lenient
        instructions = self._instructions if call.instructions is None else call.instructions
        return (
            (None if lenient else comparer.instructions(instructions, request.instructions))
            or comparer.tools(self._tools if call.tools is None else call.tools, request.all_tools, names_only=lenient)
            or comparer.messages(self._transcript[: call.kept] + call.messages, request.messages, self._matched)
        )

    def next_call(self, request: ModelRequest) -> RecordedCall:
        run = self._bind(lambda run: bool(run.calls) and self._difference(run.calls[0], request) is None)
        where = f"{run.agent}, turn {self._turn}"
        if self.position >= len(run.calls):
            if run.calls and (error := run.calls[-1].error) and error.kind in REFUSALS:
                # Version 0.1 ended a run at a refusal, where a run now tries again with less.
                return run.calls[-1]
            self._session.fail(f"{where}: the recording has no more model calls.")
        call = run.calls[self.position]
        if difference := self._difference(call, request):
            self._session.fail(f"{where}: {difference}")
        self.position += 1
        if call.response is not None and call.is_a_turn:
            self._turn += 1
        self._transcript = (
            self._transcript[: call.kept] + call.messages + (call.response.items if call.response else [])
        )
        self._instructions = self._instructions if call.instructions is None else call.instructions
        self._tools = self._tools if call.tools is None else call.tools
        return call

    def state_of(self, model: Model) -> ModelState:
        """The real model's outages and slots neither affect a replay nor hear of it."""
        state = ModelState()
        state.health = _RecordedHealth(self, label(model))
        return state

    def is_finished(self) -> bool:
        return self._run is not None and self.position >= len(self._run.calls)

    def _upcoming_calls(self) -> list[RecordedCall]:
        """The next model call of each recorded run that this one could be."""
        return [run.calls[self.position] for run in self.candidates() if self.position < len(run.calls)]

    def skipped_next(self) -> list[str]:
        upcoming = self._upcoming_calls()
        return upcoming[0].skipped if upcoming else []

    def compacts_next(self) -> bool:
        return any(call.reason == "compaction" for call in self._upcoming_calls())

    def _run_that_settled(self, call_id: str) -> RecordedRun | None:
        return next((run for run in self.candidates() if run.tool_for(call_id)), None)

    def on_settle(self, call: ToolUse) -> None:
        """Claim a recorded run that has no request to know it by, or the next run would take it for its own."""
        with self._session.lock:
            settled_by = self._run_that_settled(call.tool_use_id)
            if settled_by and not settled_by.calls:
                self._bind(lambda run: run is settled_by)

    def recorded_tool(self, call: ToolUse) -> RecordedTool | None:
        if call.tool_use_id not in self._claimed:
            run = self._bind(lambda run: run.tool_for(call.tool_use_id) is not None)
            taken = set(map(id, self._claimed.values()))
            # If the recording repeats an id, the run has added a suffix to it, so try it without one too.
            for wanted in (call.tool_use_id, call.tool_use_id.rpartition("_")[0]):
                for tool in run.tools:
                    is_match = tool.tool_use_id == wanted and wire_name(tool.name) == wire_name(call.name)
                    if is_match and id(tool) not in taken:
                        return self._claimed.setdefault(call.tool_use_id, tool)
        return self._claimed.get(call.tool_use_id)

    def substitute_tool(self, tool: Callee, call: ToolUse) -> Callee:
        if tool.is_part_of_the_loop:
            return tool
        recorded = self.recorded_tool(call)
        if recorded is None:
            self._session.fail(f"{self.spec.name}, turn {self._turn - 1}: {call.name} has no recorded result.")
        self.answered.add(id(recorded))
        self._session.has_skipped_a_tool = True
        return _RecordedTool(recorded)

    def substitute_enabled(self, tool: Callee) -> Enabled:
        """An `enabled` function may read what a skipped tool would have changed, so then the recording answers."""
        if callable(tool.enabled) and self._session.has_skipped_a_tool:
            return partial(self._was_enabled, tool)
        return tool.enabled

    def _was_enabled(self, tool: Callee, context: RunContext[Any]) -> bool:
        if call_id := context.tool_use_id:
            run = self._run_that_settled(call_id)
            recorded = run.tool_for(call_id) if run else None
            return not (recorded and recorded.unknown_tool)
        if scope := current_scope.get():
            self._bind_by_input(scope.run)
        run = self.likeliest_run()
        shown = run.shown_next(self.position, self._tools) if run else None
        return shown is None or any(wire_name(row["name"]) == wire_name(tool.name) for row in shown)

    def _bind_by_input(self, live: Run) -> None:
        """Take the recorded run that began like this one, if any. Its first request cannot tell, until it has tools."""
        comparer = self._session.comparer

        def fits(run: RecordedRun) -> bool:
            return bool(run.calls) and not (
                (None if self._session.lenient else comparer.instructions(run.calls[0].instructions, live.instructions))
                or comparer.messages(run.calls[0].messages, as_sent(live.history.visible()), self._matched)
            )

        with self._session.lock:
            if self._run is None and any(map(fits, self.candidates())):
                self._bind(fits)


class _RecordedHealth(Health):
    """A model is down exactly where the recording skipped it."""

    def __init__(self, player: _Player, model: str) -> None:
        super().__init__()
        self._player, self._model = player, model

    def outage(self, cooldown: float, own_failures: int, *, about_to_send: bool) -> ModelFailure | None:
        for model, _, kind in (entry.rpartition(" ") for entry in self._player.skipped_next()):
            if model == self._model:
                failure = ModelFailure(_known_kind(kind), "It was skipped in the recording.")
                failure.model = model
                return failure
        return None

    def is_told_to_wait(self) -> bool:
        """A skipped model gets its last-resort try only if the recording has a call left for it."""
        return self._player.is_finished()


def _known_kind(kind: Any) -> FailureKind:
    known: FailureKind = kind if kind in get_args(FailureKind) else "server"
    return known


class _StandIn:
    runs_provider_tools = True

    def __init__(self, player: _Player, model: Model) -> None:
        self._player = player
        self.provider, self.name = model.provider, model.name

    async def info(self) -> ModelInfo:
        # The real window would need litellm. A window of one token makes a Compactor act just where it did.
        return ModelInfo(1 if self._player.compacts_next() else None, prices=Prices(0, 0))

    async def stream(self, request: ModelRequest) -> AsyncIterator[ModelOutputEvent]:
        call = self._player.next_call(request)
        if call.response is None:
            error = call.error or RecordedError("server")
            raise ModelFailure(_known_kind(error.kind), error.message or "", status=error.status)
        items: list[Any] = to_items(call.response.items)
        for event in stream_items(items):
            yield event
        usage = replace(call.response.usage, complete=call.response.usage.input_tokens is not None)
        yield ModelResponse(items, call.response.finish_reason, usage, model=self.name)


class _RecordedTool(Callee):
    def __init__(self, recorded: RecordedTool) -> None:
        self._recorded = recorded

    async def invoke(self, parsed: Any, context: RunContext[Any]) -> Any:
        rows = self._recorded.result
        parts = [File(row["kind"], RECORDED_FILE + row["content"]) if "kind" in row else row["content"] for row in rows]
        if any(isinstance(part, File) for part in parts):
            return parts
        text = "\n".join(map(str, parts))
        if any(row.get("is_error") for row in rows):
            raise ToolError(text)
        if not self._recorded.ends_run:
            return text
        try:
            return ModelOutput(json.loads(text))
        except ValueError:
            return ModelOutput(text)


class _RecordedToolset:
    """Lists the recorded tools that are not the agent's own. The first toolset lists them all."""

    def __init__(self, player: _Player, spec: Spec, index: int, real: object) -> None:
        self._player, self._spec, self._index = player, spec, index
        self.needs_approval = getattr(real, "needs_approval", False)

    async def open(self) -> None:
        """There is no server."""

    async def close(self) -> None:
        """There is no server."""

    async def list_tools(self) -> Sequence[ToolDef]:
        run = self._player.likeliest_run()
        if self._index or run is None:
            return []
        own = Toolbox(self._spec).by_name
        handoffs = {name for name, tool in own.items() if isinstance(tool, HandoffTool)}
        return [tool for tool in run.definitions(self._player.position, handoffs) if tool.name not in own]

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> Any:
        raise ScriptError(f"{name} has no recorded result.")
