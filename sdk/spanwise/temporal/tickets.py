"""A run's ticket: the content that clients and workers pass to each other, kept in the store and out of Temporal.

It is one key beside the conversation's log. It goes when the run has answered, and shrinks to the error if it fails.
"""

import hashlib
import re
import traceback
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import msgspec
from msgspec import Struct

from spanwise.agent import Agent
from spanwise.middleware import Conversation
from spanwise.stores import LockingStore, MemoryStore
from spanwise.temporal.decisions import StoredDecision
from spanwise.temporal.failures import Failure

_VERSION = 1


class Request(Struct):
    """What `start_run` was given. The ids are here too, since a conversation's id may be a secret."""

    conversation_id: str
    run_id: str
    workflow_id: str
    # Emptied at the first pause, when the conversation's log has it and can no longer take it back.
    input: list[dict[str, Any]]
    input_digest: str
    context_json: str
    attributes_json: str
    budget: dict[str, Any] | None
    max_turns: int | None
    trace_headers: dict[str, str]


class Delivery(Struct):
    """One call of `decide`."""

    decisions: dict[str, StoredDecision]
    # The calls that have stopped waiting because of it.
    taken: set[str] = set()


class Ticket(Struct, omit_defaults=True):
    version: int
    # None once the run has ended. Only then does `failure` count, since a worker that has lost the run may leave one.
    request: Request | None = None
    failure: Failure | None = None
    # Both by token. A refused delivery is replaced by its error, which stays until the decider has read it.
    deliveries: dict[str, Delivery] = {}
    refusals: dict[str, Failure] = {}


class TicketSlot:
    """The place of one run's ticket."""

    def __init__(self, store: LockingStore, key: str) -> None:
        self.store, self.key = store, key

    async def read(self) -> Ticket:
        """An empty one if there is none."""
        return self._decode(await self.store.read(self.key))

    @asynccontextmanager
    async def edit(self) -> AsyncIterator[Ticket]:
        """Change the ticket in place, under its lock. One that is left empty is deleted."""
        async with self.store.lock(self.key):
            ticket = await self.read()
            before = msgspec.json.encode(ticket)
            yield ticket
            if msgspec.json.encode(ticket) != before:
                await self.save(ticket)

    async def save(self, ticket: Ticket) -> None:
        """Call it with the lock held."""
        if ticket.request is None and ticket.failure is None:
            await self.store.delete(self.key)
        else:
            await self.store.write(self.key, msgspec.json.encode(ticket).decode())

    def is_outage(self, error: BaseException) -> bool:
        """Whether this error, or its cause, came from the store and is temporary. A refused key or value is not."""
        # A store may raise any type, and a user's hook may raise the same. So look for the store in the traceback.
        origins = (one for one in (error, error.__cause__) if one and not isinstance(one, TypeError | ValueError))
        frames = (frame for one in origins for frame, _ in traceback.walk_tb(one.__traceback__))
        return any(frame.f_locals.get("self") is self.store for frame in frames)

    def _decode(self, text: str | None) -> Ticket:
        try:
            ticket = Ticket(_VERSION) if text is None else msgspec.json.decode(text, type=Ticket)
        except msgspec.DecodeError as error:
            raise ValueError(f"{self.key} cannot be read: {error}") from None
        if ticket.version > _VERSION:
            raise ValueError(f"A later spanwise wrote {self.key}. Upgrade to open it.")
        return ticket


def new_ticket(request: Request) -> Ticket:
    return Ticket(_VERSION, request)


def close(ticket: Ticket, failure: Failure | None = None) -> None:
    """Drop all that only a run in progress needs."""
    ticket.request, ticket.failure, ticket.deliveries, ticket.refusals = None, failure, {}, {}


def ticket_key(conversation: Conversation, conversation_id: str, run_id: str) -> str:
    """It begins with the log's key, so that `Conversation.delete` removes it too."""
    is_plain = re.fullmatch(r"[a-z0-9_-]{1,40}", run_id)
    name = run_id if is_plain else f"sha256.{hashlib.sha256(run_id.encode()).hexdigest()[:32]}"
    return f"{conversation.key(conversation_id)}.run.{name}"


def conversation_of(agent: Agent[Any]) -> Conversation:
    """Raises ValueError unless the agent keeps its runs where another process can find them."""
    if not isinstance(agent, Agent):
        raise TypeError(f"Give the Agent itself, not a {type(agent).__name__}: its store is where the run is kept.")
    conversation = next((one for one in agent.middleware if isinstance(one, Conversation)), None)
    if conversation is None:
        raise ValueError(
            f"{agent.name} has no Conversation middleware. On Temporal a run's record stays in the agent's store, "
            "so add Conversation(store), with a store that clients and workers share."
        )
    if isinstance(conversation.store, MemoryStore):
        raise ValueError(
            f"{agent.name} keeps its conversations in a MemoryStore, which no other process can read. "
            "Use PostgresStore or RedisStore, or DiskStore on one machine."
        )
    return conversation
