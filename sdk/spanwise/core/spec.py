"""What one run uses, fixed when it starts."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from msgspec import Struct

from spanwise.core.budget import Budget
from spanwise.core.config import AgentConfig
from spanwise.core.decisions import Approvals
from spanwise.core.hooks import HookTable
from spanwise.core.output import OutputTool
from spanwise.items import ProviderTool, ToolUse
from spanwise.models import Model, RetryStrategy
from spanwise.models.health import ModelState, state_of
from spanwise.tools import RunContext, Tools
from spanwise.tools.callee import Callee
from spanwise.tools.typed import Enabled

Instructions = str | Callable[[RunContext[Any]], str | Awaitable[str]] | None
Validator = Callable[[RunContext[Any], Any], object]


class Options(Struct, frozen=True):
    """What the caller chose for this run."""

    deps: Any = None
    max_turns: int | None = None
    conversation_id: str | None = None
    run_id: str | None = None
    budget: Budget | None = None
    approvals: Approvals = {}
    attributes: Mapping[str, Any] = {}


class Spec(Struct, frozen=True):
    """An agent as this run sees it, after any override for tests."""

    name: str
    description: str | None
    instructions: Instructions
    models: Sequence[Model]
    tools: Sequence[Callee]
    toolsets: Sequence[Tools]
    provider_tools: Sequence[ProviderTool]
    output_tool: OutputTool | None
    validators: Sequence[Validator]
    retry_strategy: RetryStrategy
    hooks: HookTable
    config: AgentConfig
    deps_type: Any
    # By name, the agents to which the conversation can be handed, directly or not.
    team: Mapping[str, "Spec"] = {}
    # Those at any depth. Their keys and prices are checked when the run starts.
    sub_agents: Sequence["Spec"] = ()
    # The rest is for replay. These are applied to each model just before use, and to each call once it may run.
    substitute_model: Callable[[Model], Model] = lambda model: model
    substitute_tool: Callable[[Callee, ToolUse], Callee] = lambda tool, call: tool
    # Gives what to ask in place of a tool's `enabled` function.
    substitute_enabled: Callable[[Callee], Enabled] = lambda tool: tool.enabled
    # Hears of each call that is about to get a result, whether or not its tool will run.
    on_settle: Callable[[ToolUse], None] = lambda call: None
    # Gives a model's outages and concurrency slots, which outlive a run.
    state_of: Callable[[Model], ModelState] = state_of
    waits_between_retries: bool = True
    # Each override's own data for this run, which it looks up when another run nests in this one.
    override_data: Mapping[object, Any] = {}

    def has_member(self, name: str) -> bool:
        return name == self.name or name in self.team

    def member(self, name: str | None) -> "Spec":
        """The agent of this one's team that has this name, or else this one."""
        return self.team.get(name or self.name, self)

    def reachable(self) -> "list[Spec]":
        """This agent, its team and its sub-agents."""
        return [self, *self.team.values(), *self.sub_agents]
