"""The Agent, and the ways to run it."""

from spanwise.importing import collector_paused

with collector_paused():
    from spanwise.agent.agent import Agent
    from spanwise.agent.stream import RunStream
    from spanwise.core.budget import Budget
    from spanwise.core.config import AgentConfig
    from spanwise.core.decisions import Approve, Deny, Supply
    from spanwise.core.history import Change
    from spanwise.core.middleware import Context, Middleware
    from spanwise.core.record import Commit, pending_calls
    from spanwise.core.result import RunResult
    from spanwise.core.state import Progress

__all__ = [
    "Agent",
    "AgentConfig",
    "Approve",
    "Budget",
    "Change",
    "Commit",
    "Context",
    "Deny",
    "Middleware",
    "Progress",
    "RunResult",
    "RunStream",
    "Supply",
    "pending_calls",
]
