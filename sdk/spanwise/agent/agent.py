"""The Agent: a description of what to run. It holds no run state, so one instance serves many runs at once."""

import copy
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, suppress
from typing import TYPE_CHECKING, Any, Generic, Self, TypedDict, TypeVar, Unpack, overload

from msgspec.structs import replace

from spanwise.agent.blocking import run_blocking
from spanwise.agent.handoffs import HandoffTool
from spanwise.agent.nesting import sub_agent_tool
from spanwise.agent.options import Input, Models, RunOptions, read_input, read_models, read_options
from spanwise.agent.override import Place, overridden, overriding
from spanwise.agent.stream import RunStream
from spanwise.agent.toolkit import ToolLike, check_deps, check_works_without_deps, sort_tools
from spanwise.core.config import AgentConfig
from spanwise.core.hooks import hook_table
from spanwise.core.lifecycle import execute
from spanwise.core.output import OutputTool
from spanwise.core.result import Output, RunResult
from spanwise.core.run import Run, Scope, enclosing_scope
from spanwise.core.spec import Spec
from spanwise.core.toolbox import Toolbox, check_tool_choice
from spanwise.errors import ModelFailure
from spanwise.models import RetryStrategy
from spanwise.models.protocol import prepare
from spanwise.tools import RunContext, Tool
from spanwise.tools.options import check_takes, require
from spanwise.tools.tool import NeedsApproval
from spanwise.tools.toolset import held_open
from spanwise.tools.typed import Enabled, Needs

if TYPE_CHECKING:
    from typing_extensions import TypeForm

_Answer = TypeVar("_Answer")
_Deps = TypeVar("_Deps")
# What an agent that takes over may answer. One with a text answer gets the first agent's output type.
_Handed = TypeVar("_Handed")


class _AgentOptions(TypedDict, Generic[_Answer, _Deps, _Handed], total=False):
    name: str
    description: str | None
    instructions: str | Callable[[RunContext[_Deps]], str | Awaitable[str]] | None
    tools: Iterable[ToolLike[_Deps] | Sequence[ToolLike[_Deps]]]
    handoffs: "Sequence[Agent[_Handed, _Deps]] | Callable[[], Sequence[Agent[_Handed, _Deps]]]"
    validate: Callable[[RunContext[_Deps], _Answer], object] | None
    retry_strategy: RetryStrategy | None
    middleware: Sequence[object]
    config: AgentConfig | None


class Agent(Generic[Output, Needs]):
    """A model with instructions and tools. One instance serves many runs at once.

        agent = Agent("openai:gpt-5.4-mini", instructions="Be brief.", tools=[divide])
        result = await agent.run("What is 144 divided by 12?")

    Args:
        model: A shorthand such as "openai:gpt-5.4-mini", a `Model`, or a list of them in fallback order.
        name: For traces, and for `as_tool`.
        description: What the agent is for. Another agent's model reads it, when this one is its tool.
        instructions: A string, or a function (sync or async) of a `RunContext`, called once a run.
        tools: Functions, tools and toolsets.
        output: A type that pydantic can validate, for a structured answer. By default the answer is text.
        deps_type: The type of a run's `deps`, for type checkers to hold runs and tools to.
        validate: A function (sync or async) of the `RunContext` and the output. To send the answer back to the model,
            it raises `ToolError` with the reason.
        handoffs: Agents to which the model may hand the conversation, or a function that returns them, for cycles.
        retry_strategy: What to do when a model fails.
        middleware: Objects with hooks, such as `Conversation`. They run in this order.
        config: Model settings and limits.
    """

    @overload
    def __init__(
        self: "Agent[str, Any]",
        model: Models,
        *,
        output: None = None,
        deps_type: None = None,
        **options: Unpack[_AgentOptions[str, Any, Any]],
    ) -> None: ...
    @overload
    def __init__(
        self: "Agent[_Answer, Any]",
        model: Models,
        *,
        output: "TypeForm[_Answer]",
        deps_type: None = None,
        **options: Unpack[_AgentOptions[_Answer, Any, _Answer | str]],
    ) -> None: ...
    @overload
    def __init__(
        self: "Agent[str, _Deps]",
        model: Models,
        *,
        output: None = None,
        deps_type: "TypeForm[_Deps]",
        **options: Unpack[_AgentOptions[str, _Deps, Any]],
    ) -> None: ...
    @overload
    def __init__(
        self: "Agent[_Answer, _Deps]",
        model: Models,
        *,
        output: "TypeForm[_Answer]",
        deps_type: "TypeForm[_Deps]",
        **options: Unpack[_AgentOptions[_Answer, _Deps, _Answer | str]],
    ) -> None: ...
    def __init__(
        self,
        model: Models,
        *,
        name: str = "agent",
        description: str | None = None,
        instructions: str | Callable[[RunContext[Any]], str | Awaitable[str]] | None = None,
        tools: Iterable[Any] = (),
        output: Any = None,
        deps_type: Any = None,
        validate: Callable[[RunContext[Any], Any], object] | None = None,
        handoffs: "Sequence[Agent[Any]] | Callable[[], Sequence[Agent[Any]]]" = (),
        retry_strategy: RetryStrategy | None = None,
        middleware: Sequence[object] = (),
        config: AgentConfig | None = None,
    ) -> None:
        require(isinstance(name, str) and bool(name.strip()), "Agent", "name", "a string that is not blank", name)
        owner = f"Agent {name}"
        require(isinstance(description, str | None), owner, "description", "a string", description)
        is_valid = callable(instructions) or isinstance(instructions, str | None)
        require(is_valid, owner, "instructions", "a string or a function", instructions)
        is_valid = isinstance(retry_strategy, RetryStrategy | None)
        require(is_valid, owner, "retry_strategy", "a RetryStrategy", retry_strategy)
        require(isinstance(config, AgentConfig | None), owner, "config", "an AgentConfig", config)
        if validate is not None:
            check_takes(owner, "validate", validate, "ctx", "output")
        self.models = read_models(model)
        self.name, self.description, self.instructions = name, description, instructions
        self.tools, self.toolsets, self.provider_tools = sort_tools(tools)
        self.deps_type, self.validate, self.handoffs = deps_type, validate, handoffs
        self.output_tool = None if output in (None, str) else OutputTool(output)
        self.retry_strategy = retry_strategy or RetryStrategy()
        self.middleware = tuple(middleware)
        self.config = config or AgentConfig()
        # For each `async with agent` block that is open: the toolsets that it holds.
        self._held: list[AsyncExitStack] = []
        # A copy from `with_middleware` keeps this, so that overrides and handoffs know it for the same agent.
        self._original = self
        self._handoff_tool = HandoffTool(name, description)
        for tool in self.tools:
            check_deps(name, deps_type, f"The tool {tool.name}", tool.deps_type)
        # A function for `handoffs` may name agents that do not exist yet, so its tools are checked when a run starts.
        spec = self._own_spec(None, [] if callable(handoffs) else self._targets())
        toolbox = Toolbox(spec)  # Refuses two tools with one name.
        if not callable(handoffs) and not self.toolsets:
            check_tool_choice(spec, spec, toolbox)

    @property
    def middleware(self) -> tuple[object, ...]:
        """In the order in which its hooks run. What you assign is checked like what is passed in."""
        return self._middleware

    @middleware.setter
    def middleware(self, middleware: tuple[object, ...]) -> None:
        self._hooks, self._middleware = hook_table(middleware), tuple(middleware)

    def __repr__(self) -> str:
        return f"<Agent {self.name}>"

    @overload
    async def run(
        self: "Agent[Output, None]", input: Input = (), *, deps: Needs = ..., **options: Unpack[RunOptions]
    ) -> RunResult[Output]: ...
    @overload
    async def run(self, input: Input = (), *, deps: Needs, **options: Unpack[RunOptions]) -> RunResult[Output]: ...
    async def run(self, input: Input = (), *, deps: Any = None, **options: Unpack[RunOptions]) -> RunResult[Output]:
        """Run until the model answers or a call must wait. Raises an `AgentError` if it ends without either.

        Args:
            input: A string, or a list of items or of dicts shaped like items.
            deps: Anything. Tools, instructions and hooks get it as `ctx.deps`.
            model: Replaces the agent's for this run, and that of any agent that it hands off to. So does `config`.
            max_turns: Replaces the config's.
            conversation_id: Goes on spans, and selects the stored history under `Conversation`.
            run_id: With `Conversation`, makes the run durable: called again, it goes on from where it stood.
            budget: A `Budget` for this run and its sub-agents.
            approvals: By call id, a decision for each waiting call: True, False, `Approve`, `Deny` or `Supply`.
            attributes: Go on the run's spans.
        """
        return await execute(self._new_run(input, deps, options))

    @overload
    def run_sync(
        self: "Agent[Output, None]", input: Input = (), *, deps: Needs = ..., **options: Unpack[RunOptions]
    ) -> RunResult[Output]: ...
    @overload
    def run_sync(self, input: Input = (), *, deps: Needs, **options: Unpack[RunOptions]) -> RunResult[Output]: ...
    def run_sync(self, input: Input = (), *, deps: Any = None, **options: Unpack[RunOptions]) -> RunResult[Output]:
        """`run` for sync code. It blocks until the run ends, and works under a running loop too, as in a notebook."""
        return run_blocking(self.run(input, deps=deps, **options))

    @overload
    def stream(
        self: "Agent[Output, None]",
        input: Input = (),
        *,
        deps: Needs = ...,
        nested: bool = False,
        **options: Unpack[RunOptions],
    ) -> RunStream[Output]: ...
    @overload
    def stream(
        self, input: Input = (), *, deps: Needs, nested: bool = False, **options: Unpack[RunOptions]
    ) -> RunStream[Output]: ...
    def stream(
        self, input: Input = (), *, deps: Any = None, nested: bool = False, **options: Unpack[RunOptions]
    ) -> RunStream[Output]:
        """`run` as events: `async for event in agent.stream(...)`. With `nested`, sub-agents' events arrive too."""
        return RunStream(self._new_run(input, deps, options), nested)

    def as_tool(
        self,
        name: str | None = None,
        description: str | None = None,
        *,
        parameters: Any = None,
        needs_approval: NeedsApproval = False,
        enabled: Enabled = True,
    ) -> Tool[Needs]:
        """This agent as another's tool. It gets the caller's deps, and starts with an empty history.

        The model gives it one text, `input`. With a type as `parameters`, it gives a value of that type instead, as
        for `Tool`, and the agent gets that as JSON. The other options are those of `Tool`.
        """
        return sub_agent_tool(
            self,
            self._spec,
            name=name or self.name,
            description=description or self.description or f"Ask the {self.name} agent.",
            parameters=parameters,
            needs_approval=needs_approval,
            enabled=enabled,
        )

    def with_middleware(self, *middleware: object, after: object = None) -> Self:
        """A copy of this agent with more middleware: ahead of its own, or straight after the one given as `after`."""
        position = 0 if after is None else self.middleware.index(after) + 1
        agent = copy.copy(self)
        agent.middleware = (*self.middleware[:position], *middleware, *self.middleware[position:])
        agent._held = []
        return agent

    def override(
        self, *, model: Models | None = None, tools: Iterable[ToolLike[Needs]] | None = None
    ) -> AbstractContextManager[None]:
        """For tests: inside `with agent.override(...)`, and nowhere else, the agent runs on these models or tools."""
        changes: dict[str, Any] = {} if model is None else {"models": read_models(model)}
        kit = None if tools is None else sort_tools(tools)

        def apply(spec: Spec, place: Place) -> Spec:
            if self not in (place.agent, place.agent._original):
                return spec
            if kit is not None:
                handoffs = [tool for tool in spec.tools if isinstance(tool, HandoffTool)]
                spec = replace(
                    spec, tools=kit.tools + handoffs, toolsets=kit.toolsets, provider_tools=kit.provider_tools
                )
            return replace(spec, **changes)

        return overriding(apply)

    async def __aenter__(self) -> Self:
        """Load the models now, and hold toolsets open instead of opening them for each run. Sub-agents' too."""
        async with AsyncExitStack() as stack:
            for spec in self.reachable_specs():
                for model in map(spec.substitute_model, spec.models):
                    # A missing key is for a run to report.
                    with suppress(ModelFailure):
                        await prepare(model)
                for toolset in spec.toolsets:
                    await stack.enter_async_context(held_open(toolset))
            self._held.append(stack.pop_all())
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._held.pop().aclose()

    def _new_run(self, input: Input, deps: Any, options: RunOptions) -> Run:
        chosen = read_options(deps, options)
        changes: dict[str, Any] = {}
        if (model := options.get("model")) is not None:
            changes["models"] = read_models(model)
        if (config := options.get("config")) is not None:
            changes["config"] = config
        spec = self._with_sub_agents(self._spec(enclosing_scope(), changes))
        if deps is None:
            for reachable in spec.reachable():
                check_works_without_deps(reachable.name, reachable.deps_type)
        return Run(spec, chosen, read_input(input))

    def reachable_specs(self) -> list[Spec]:
        """What this agent runs on, and then what each agent does that it can hand off to or call."""
        return self._with_sub_agents(self._spec(None)).reachable()

    def _with_sub_agents(self, first: Spec) -> Spec:
        """This agent's spec, with those of the sub-agents that its run can reach, at any depth."""
        sub_agents: list[Spec] = []
        unvisited, seen = [first, *first.team.values()], {self}
        while unvisited:
            for tool in unvisited.pop(0).tools:
                if tool.agent is not None and tool.agent not in seen:
                    seen.add(tool.agent)
                    found = tool.agent._spec(None).reachable()
                    sub_agents += found
                    unvisited += found
        return replace(first, sub_agents=sub_agents) if sub_agents else first

    def _spec(self, scope: Scope | None, changes: dict[str, Any] | None = None) -> Spec:
        """For a run that this agent begins. `changes` are the run's own settings, which its whole team gets."""

        def spec_of(agent: Agent[Any, Any], first: Spec | None) -> Spec:
            spec = agent._own_spec(first, agent._targets() if agent.handoffs else ())
            return overridden(replace(spec, **changes) if changes else spec, Place(agent, scope, first))

        spec = spec_of(self, None)
        if self.handoffs:
            spec = replace(spec, team={name: spec_of(member, spec) for name, member in self._team().items()})
        for member in (spec, *spec.team.values()):
            check_tool_choice(member, spec)
        return spec

    def _own_spec(self, first: Spec | None, targets: "Sequence[Agent[Any]]") -> Spec:
        """`first` is the agent that began the run, if that is another. This one can hand off to `targets`."""
        output_tool = self.output_tool
        validators = [self.validate] if self.validate else []
        if first is not None:
            # An agent that takes over answers the first agent's caller, so that one's output type and checks apply.
            output_tool = output_tool or first.output_tool
            validators += [validator for validator in first.validators if validator != self.validate]
        return Spec(
            name=self.name,
            description=self.description,
            instructions=self.instructions,
            models=self.models,
            tools=[*self.tools, *(target._handoff_tool for target in targets)] if targets else self.tools,
            toolsets=self.toolsets,
            provider_tools=self.provider_tools,
            output_tool=output_tool,
            validators=validators,
            retry_strategy=self.retry_strategy,
            hooks=self._hooks,
            config=self.config,
            deps_type=self.deps_type,
        )

    def _targets(self) -> "Sequence[Agent[Any]]":
        targets = self.handoffs() if callable(self.handoffs) else self.handoffs
        is_valid = isinstance(targets, Sequence) and all(isinstance(one, Agent) for one in targets)
        require(is_valid, f"Agent {self.name}", "handoffs", "a list of agents, or a function that gives one", targets)
        return targets

    def _team(self) -> "dict[str, Agent[Any]]":
        """The other agents that a conversation can reach by handoffs. The history records them by name."""
        members: list[Agent[Any]] = [self]
        by_name: dict[str, Agent[Any]] = {self.name: self}
        for member in members:  # It grows as we go.
            for target in member._targets():
                if target.name not in by_name:
                    by_name[target.name] = target
                    members.append(target)
                    check_deps(self.name, self.deps_type, target.name, target.deps_type)
                elif by_name[target.name]._original is not target._original:
                    raise ValueError(
                        f"Two agents that hand off are both named {target.name!r}. Give each its own name=."
                    )
        del by_name[self.name]
        return by_name
