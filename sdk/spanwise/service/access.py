"""Who may do what with a conversation."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal
from uuid import UUID

from spanwise.agent import Agent, Approve, Deny, Supply
from spanwise.service.problems import Refusal
from spanwise.service.schemas import Verdict
from spanwise.threads import resolved

CALLER: Literal["caller"] = "caller"
Decisions = dict[str, Approve | Deny | Supply]


def not_found() -> Refusal:
    """The same for a conversation that is someone else's, so that nobody learns which ids exist."""
    return Refusal(404, "conversation_not_found", "There is no such conversation. Leave the id out to start one.")


def _to_id(value: object, dependency: str) -> str | None:
    """What an `owner` or `approver` dependency gave, as text."""
    # False is an int, and would otherwise make an approver called "False".
    if not isinstance(value, str | int | UUID | None) or isinstance(value, bool):
        raise TypeError(f"The {dependency} dependency must give a string, a number, a UUID or None.")
    return None if value is None or value == "" else str(value)


def _can_ask_for_approval(agent: Agent[Any]) -> bool:
    return any(
        getattr(tool, "needs_approval", False)
        for spec in agent.reachable_specs()
        for tool in (*spec.tools, *spec.toolsets)
    )


@dataclass(frozen=True)
class Caller:
    # As conversations record their owner: "" for an anonymous caller.
    id: str
    # What the owner dependency gave, before it became text.
    given_id: Any
    approver_id: str | None
    deps: Any
    # The request's ASGI state. Logs and problems take the request's id and the conversation's from it.
    state: dict[str, Any]
    idempotency_key: str | None


@dataclass(frozen=True)
class Place:
    """A conversation that a caller may use. `is_new` if it is not in the store yet."""

    id: str
    owner: str
    is_new: bool = False


class Access:
    def __init__(
        self,
        agent: Agent[Any],
        deps: Callable[..., Any] | None,
        owner: Callable[..., Any] | None,
        approver: Callable[..., Any] | str | None,
        owner_deps: Callable[[str], Any] | None,
    ) -> None:
        for name, given in (("deps", deps), ("owner", owner), ("owner_deps", owner_deps)):
            if given is not None and not callable(given):
                raise TypeError(f"{name} must be a function.")
        if not (approver in (None, CALLER) or callable(approver)):
            raise ValueError(f'approver must be "caller" or a FastAPI dependency, not {approver!r}.')
        if approver is None and _can_ask_for_approval(agent):
            raise ValueError(
                f"{agent.name} can ask for approval, so say who decides. Give approver= a dependency that names an "
                'approver, or approver="caller" (--approver caller) to let the client that chats decide.'
            )
        if callable(approver) and deps not in (None, owner) and owner_deps is None:
            raise ValueError(
                "An approver's request continues another user's run, which must not get the approver's deps. "
                "Give owner_deps= a function that makes the deps from the owner's id."
            )
        self.callers_decide = approver == CALLER
        self._owner_deps = owner_deps
        self._deps_are_the_id = deps is not None and deps is owner

    def identify(self, caller: Any, approver: Any, deps: Any, state: dict[str, Any], key: str | None) -> Caller:
        return Caller(_to_id(caller, "owner") or "", caller, _to_id(approver, "approver"), deps, state, key)

    def may_decide(self, who: Caller) -> bool:
        return self.callers_decide or who.approver_id is not None

    def decisions(self, who: Caller, approvals: Mapping[str, Verdict], results: Mapping[str, Any]) -> Decisions:
        if approvals and not self.may_decide(who):
            raise Refusal(403, "not_an_approver", "Only an approver may decide this call.")
        by = who.approver_id or who.id or None
        decisions: Decisions = {call_id: Supply(result) for call_id, result in results.items()}
        for call_id, verdict in approvals.items():
            decisions[call_id] = Approve(verdict.arguments, by) if verdict.approved else Deny(verdict.reason, by)
        return decisions

    async def deps_in(self, owner: str, who: Caller) -> Any:
        """The deps of a run that `who` starts in this owner's conversation."""
        # All anonymous callers have the id "", so an approver who has it too must not count as the owner.
        is_anonymous_approver = not who.id and who.approver_id is not None
        if owner == who.id and not is_anonymous_approver:
            return who.deps
        if self._owner_deps is not None:
            return await resolved(self._owner_deps(owner))
        if self._deps_are_the_id:
            # The store has the owner's id as text. Give it back as the type that the dependency returns.
            id_type = str if who.given_id is None else type(who.given_id)
            return id_type(owner) if owner else None
        return who.deps
