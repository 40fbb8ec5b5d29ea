"""The Agent: a description of what to run. It holds no run state, so one instance serves many runs at once."""

import copy
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic, Self, TypedDict, Unpack, overload

from spanwise.agent.blocking import run_blocking
from spanwise.agent.nesting import sub_agent_tool
from spanwise.agent.options import Input, RunOptions, read_input, read_options
from spanwise.agent.override import overridden, overriding
from spanwise.agent.stream import RunStream
from spanwise.core.config import AgentConfig
from spanwise.core.hooks import hook_table
from spanwise.core.lifecycle import execute
from spanwise.core.output import OutputTool
from spanwise.core.result import Output, RunResult
from spanwise.core.run import Run, Scope, enclosing_scope
from spanwise.core.spec import Instructions, Spec
from spanwise.errors import ModelFailure
from spanwise.models import Model, RetryStrategy, resolve_model
from spanwise.models.protocol import prepare
from spanwise.tools import Tool, Tools
from spanwise.tools.approval import check_toolset
from spanwise.tools.callee import Callee, index_tools
from spanwise.tools.options import require
from spanwise.tools.tool import NeedsApproval
from spanwise.tools.toolset import held_open

if TYPE_CHECKING:
    from typing_extensions import TypeForm

Models = str | Model | Sequence[str | Model]
ToolLike = Callee | Tools | Callable[..., Any]


class _AgentOptions(TypedDict, total=False):
    name: str
    description: str | None
    instructions: Instructions
    tools: Iterable[ToolLike | Sequence[ToolLike]]
    retry_strategy: RetryStrategy | None
    middleware: Sequence[object]
    config: AgentConfig | None


class Agent(Generic[Output]):
    """A model with instructions and tools. One instance serves many runs at once.

        agent = Agent("openai:gpt-4.1-mini", instructions="Be brief.", tools=[divide])
        result = await agent.run("What is 144 divided by 12?")

    Args:
        model: A shorthand such as "openai:gpt-4.1-mini", a `Model`, or a list of them in fallback order.
        name: For traces, and for `as_tool`.
        description: What the agent is for. Another agent's model reads it, when this one is its tool.
        instructions: A string, or a function (sync or async) of a `RunContext`, called once a run.
        tools: Functions, tools and toolsets.
        output: A type that pydantic can validate, for a structured answer. By default the answer is text.
        retry_strategy: What to do when a model fails.
        middleware: Objects with hooks, such as `Conversation`. They run in this order.
        config: Model settings and limits.
    """

    @overload
    def __init__(
        self: "Agent[str]", model: Models, *, output: None = None, **options: Unpack[_AgentOptions]
    ) -> None: ...
    @overload
    def __init__(self, model: Models, *, output: "TypeForm[Output]", **options: Unpack[_AgentOptions]) -> None: ...
    def __init__(
        self,
        model: Models,
        *,
        name: str = "agent",
        description: str | None = None,
        instructions: Instructions = None,
        tools: Iterable[ToolLike | Sequence[ToolLike]] = (),
        output: Any = None,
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
        self.models = _resolve_models(model)
        self.name, self.description, self.instructions = name, description, instructions
        self.tools, self.toolsets = _sort_tools(tools)
        self.output_tool = None if output in (None, str) else OutputTool(output)
        self.tool_index = index_tools([*self.tools, self.output_tool] if self.output_tool else self.tools)
        self.retry_strategy = retry_strategy or RetryStrategy()
        self.middleware = tuple(middleware)
        self.config = config or AgentConfig()
        self._hooks = hook_table(self.middleware)
        self._held: list[AsyncExitStack] = []
        self._original = self

    def __repr__(self) -> str:
        return f"<Agent {self.name}>"

    async def run(self, input: Input = (), **options: Unpack[RunOptions]) -> RunResult[Output]:
        """Run until the model answers or a call must wait. Raises an `AgentError` if it ends without either.

        Args:
            input: A string, or a list of items or of dicts shaped like items.
            deps: Anything. Tools, instructions and hooks get it as `ctx.deps`.
            max_turns: Replaces the config's.
            conversation_id: Goes on spans, and selects the stored history under `Conversation`.
            run_id: With `Conversation`, makes the run durable: called again, it goes on from where it stood.
            budget: A `Budget` for this run and its sub-agents.
            approvals: By call id, a decision for each waiting call: True, False, `Approve`, `Deny` or `Supply`.
            attributes: Go on the run's spans.
        """
        return await execute(self._new_run(input, options))

    def run_sync(self, input: Input = (), **options: Unpack[RunOptions]) -> RunResult[Output]:
        """`run` for sync code. It blocks until the run ends, and works under a running loop too, as in a notebook."""
        return run_blocking(self.run(input, **options))

    def stream(self, input: Input = (), *, nested: bool = False, **options: Unpack[RunOptions]) -> RunStream[Output]:
        """`run` as events: `async for event in agent.stream(...)`. With `nested`, sub-agents' events arrive too."""
        return RunStream(self._new_run(input, options), nested)

    def as_tool(
        self, name: str | None = None, description: str | None = None, *, needs_approval: NeedsApproval = False
    ) -> Tool:
        """This agent as another's tool. It gets the caller's deps, and starts with an empty history."""
        summary = description or self.description or f"Ask the {self.name} agent."
        return sub_agent_tool(self, self._spec, name or self.name, summary, needs_approval)

    def with_middleware(self, *middleware: object, after: object = None) -> Self:
        """A copy of this agent with more middleware: ahead of its own, or straight after the one given as `after`."""
        position = 0 if after is None else self.middleware.index(after) + 1
        agent = copy.copy(self)
        agent.middleware = (*self.middleware[:position], *middleware, *self.middleware[position:])
        agent._hooks, agent._held = hook_table(agent.middleware), []
        return agent

    def override(
        self, *, model: Models | None = None, tools: Iterable[ToolLike] | None = None
    ) -> AbstractContextManager[None]:
        """For tests: inside `with agent.override(...)`, and nowhere else, the agent runs on these models or tools."""
        changes: dict[str, Any] = {} if model is None else {"models": _resolve_models(model)}
        if tools is not None:
            changes["tools"], changes["toolsets"] = _sort_tools(tools)

        def apply(spec: Spec, agent: Any, scope: Scope | None) -> Spec:
            return replace(spec, **changes) if self in (agent, agent._original) else spec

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

    def _new_run(self, input: Input, options: RunOptions) -> Run:
        spec, *reachable = self.reachable_specs(enclosing_scope())
        spec = replace(spec, reachable=reachable) if reachable else spec
        return Run(spec, read_options(options), read_input(input))

    def _spec(self, scope: Scope | None) -> Spec:
        spec = Spec(
            self.name,
            self.description,
            self.instructions,
            self.models,
            self.tools,
            self.toolsets,
            self.output_tool,
            self.retry_strategy,
            self._hooks,
            self.config,
        )
        return overridden(spec, self, scope)

    def reachable_specs(self, scope: Scope | None = None) -> list[Spec]:
        """What this agent runs on, and then what each agent below it does."""
        specs, seen = [self._spec(scope)], {self}
        for spec in specs:
            for tool in spec.tools:
                if tool.agent is not None and tool.agent not in seen:
                    seen.add(tool.agent)
                    specs.append(tool.agent._spec(None))
        return specs


def _resolve_models(model: Models) -> list[Model]:
    models = [resolve_model(one) for one in model] if isinstance(model, list | tuple) else [resolve_model(model)]  # type: ignore[arg-type]
    if not models:
        raise ValueError("An agent needs at least one model.")
    return models


def _sort_tools(given: Iterable[ToolLike | Sequence[ToolLike]]) -> tuple[list[Callee], list[Tools]]:
    tools: list[Callee] = []
    toolsets: list[Tools] = []
    for entry in given:
        if isinstance(entry, Callee):
            tools.append(entry)
        elif isinstance(entry, list | tuple):
            more_tools, more_toolsets = _sort_tools(entry)
            tools += more_tools
            toolsets += more_toolsets
        elif isinstance(entry, Tools):
            check_toolset(entry)
            toolsets.append(entry)
        elif callable(entry):
            tools.append(Tool(execute=entry))
        else:
            hint = "Pass agent.as_tool()." if isinstance(entry, Agent) else "Pass a function, a Tool or a toolset."
            raise TypeError(f"{entry!r} is not a tool. {hint}")
    return tools, toolsets
