"""Builds a worker."""

from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from temporalio.client import Client
from temporalio.worker import PollerBehaviorSimpleMaximum, Worker

from spanwise.agent import Agent
from spanwise.temporal.activities import HEARTBEAT_INTERVAL, Activities
from spanwise.temporal.attempt import MakeDeps
from spanwise.temporal.tickets import conversation_of
from spanwise.temporal.workflow import RunWorkflow
from spanwise.tools.options import check_takes, require

_DEFAULTS: dict[str, Any] = {
    # Kubernetes kills a process 30 seconds after it has asked it to stop.
    "graceful_shutdown_timeout": timedelta(seconds=20),
    "max_heartbeat_throttle_interval": HEARTBEAT_INTERVAL,
    # Temporal first offers a workflow's next step to the worker that took its last one, which may be dead.
    "sticky_queue_schedule_to_start_timeout": timedelta(seconds=1),
    # Each poll that a frozen worker has left open swallows one task, until that task times out.
    "activity_task_poller_behavior": PollerBehaviorSimpleMaximum(1),
    "workflow_task_poller_behavior": PollerBehaviorSimpleMaximum(2),
}


def create_worker(
    client: Client,
    agents: Agent[Any] | Iterable[Agent[Any]],
    *,
    task_queue: str,
    deps: MakeDeps | None = None,
    **options: Any,
) -> Worker:
    """A Temporal worker for these agents' runs. Use `await worker.run()`, or `async with worker:`.

    When it is shut down, it lets running tools finish, for up to 20 seconds, and hands its runs to other workers.

    Args:
        agents: Each needs a name of its own, and `Conversation` with a store that clients and workers share.
        deps: A function, sync or async, of a run's `context`. It gives the run's deps, anew for each attempt.
        options: For `temporalio.worker.Worker`, such as `max_concurrent_activities` (100 runs at once by default) and
            `graceful_shutdown_timeout`.
    """
    # Temporal's worker would poll a queue with no name for ever.
    require(
        isinstance(task_queue, str) and bool(task_queue.strip()), "create_worker", "task_queue", "a name", task_queue
    )
    by_name: dict[str, Agent[Any]] = {}
    for agent in [agents] if isinstance(agents, Agent) else agents:
        conversation_of(agent)
        if by_name.setdefault(agent.name, agent) is not agent:
            raise ValueError(f"Two agents are both named {agent.name!r}. Give each its own name=.")
        if deps is None:
            # Raises TypeError for an agent that needs deps. A stream that nobody reads runs nothing.
            agent.stream()
    if not by_name:
        raise ValueError("A worker needs at least one agent.")
    if deps is not None:
        check_takes("create_worker", "deps", deps, "context")
    own = Activities(by_name, deps)
    workflows = [RunWorkflow, *options.pop("workflows", ())]
    activities: list[Any] = [own.advance, own.watch, own.fail, own.cancel, *options.pop("activities", ())]
    return Worker(client, task_queue=task_queue, workflows=workflows, activities=activities, **_DEFAULTS | options)
