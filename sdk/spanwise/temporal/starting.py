"""Starts a run: its content goes into the store, and then its ids to Temporal."""

import json
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from datetime import timedelta
from typing import Any

from temporalio.client import Client
from temporalio.common import WorkflowIDConflictPolicy

from spanwise.agent import Agent, Budget
from spanwise.agent.options import Input, read_input, read_options
from spanwise.core.result import Output
from spanwise.errors import RunIdError
from spanwise.items import Item, to_row, trailing_inputs
from spanwise.middleware import Conversation
from spanwise.middleware.conversation_log import Log
from spanwise.middleware.resuming import earlier_attempt, input_digest, new_part
from spanwise.temporal.handle import RunHandle
from spanwise.temporal.snapshot import has_answered
from spanwise.temporal.tickets import Request, TicketSlot, conversation_of, new_ticket, ticket_key
from spanwise.temporal.workflow import Job, RunWorkflow
from spanwise.tracing.propagation import trace_headers


async def start_run(
    client: Client,
    agent: Agent[Output, Any],
    input: Input,
    *,
    task_queue: str,
    conversation_id: str,
    run_id: str | None = None,
    context: Any = None,
    budget: Budget | None = None,
    max_turns: int | None = None,
    attributes: Mapping[str, Any] | None = None,
    heartbeat_timeout: float = 10,
) -> RunHandle[Output]:
    """Have a worker on `task_queue` run this agent, in the current trace: `run = await start_run(...)`.

    Args:
        agent: Workers find theirs by its name. Here only its store and its output type are used.
        run_id: By default a new one. With the same id again you get the same run, and one that failed or was
            cancelled goes on from where it stood. With another input that is a `RunIdError`.
        context: Any JSON. The worker's `deps` function makes the run's deps from it.
        budget: As for `Agent.run`. So are `input`, `conversation_id`, `max_turns` and `attributes`.
        heartbeat_timeout: Seconds after which a worker that has died or frozen loses the run to another.
    """
    if not 2 <= heartbeat_timeout <= 86_400:
        raise ValueError("heartbeat_timeout must be at least 2 seconds, for two heartbeats, and at most a day.")
    is_new = run_id is None
    run = RunHandle(client, agent, conversation_id, uuid.uuid4().hex if run_id is None else run_id)
    read_options(None, {"budget": budget, "max_turns": max_turns, "attributes": attributes})
    items = read_input(input)
    request = Request(
        conversation_id,
        run.run_id,
        run.workflow_id,
        [to_row(item) for item in items],
        input_digest(items),
        _to_json("context", context),
        _to_json("attributes", dict(attributes or {})),
        None if budget is None else asdict(budget),
        max_turns,
        trace_headers(),
    )
    conversation = conversation_of(agent)
    slot = TicketSlot(conversation.store, ticket_key(conversation, conversation_id, run.run_id))

    async def start(if_open: WorkflowIDConflictPolicy) -> None:
        await client.start_workflow(
            RunWorkflow.run,
            args=[Job(agent.name, slot.key, heartbeat_timeout), False],  # It is not waiting for a decision.
            id=run.workflow_id,
            task_queue=task_queue,
            id_conflict_policy=if_open,
            task_timeout=timedelta(seconds=min(heartbeat_timeout, 10)),
        )

    # Held until Temporal has the run, so that two callers with one run_id start it once.
    async with slot.store.lock(slot.key):
        ticket = await slot.read()
        if ticket.request is not None:
            if trailing_inputs(items) and request.input_digest != ticket.request.input_digest:
                raise RunIdError(f"The run {run.run_id!r} was started with another input. Use a new run_id.")
            await start(WorkflowIDConflictPolicy.USE_EXISTING)
        elif is_new or not await _has_answered(conversation, request, items) or ticket.failure is not None:
            await slot.save(new_ticket(request))
            try:
                # A workflow that is still open has lost its ticket: it is closing, or its conversation was deleted.
                await start(WorkflowIDConflictPolicy.TERMINATE_EXISTING)
            except BaseException:
                with suppress(Exception):
                    await slot.save(ticket)
                raise
    return run


async def _has_answered(conversation: Conversation, request: Request, items: list[Item]) -> bool:
    """Raises RunIdError for a reused id. If a worker found that out, it would store it as the earlier run's outcome."""
    key = conversation.key(request.conversation_id)
    log = Log.parse(key, await conversation.store.read(key) or "")
    if request.run_id not in log.runs:
        return False
    progress = earlier_attempt(log, request.run_id, trailing_inputs(new_part(log.items(), items)))
    return progress is not None and has_answered(progress[None])


def _to_json(name: str, value: object) -> str:
    try:
        return json.dumps(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} goes to another process, so it must be JSON. {error}") from None
