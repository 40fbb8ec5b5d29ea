"""Who may do what with a conversation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal
from uuid import UUID

from spanwise.agent import Agent, Approve, Deny, Supply
from spanwise.service.problems import Refusal
from spanwise.service.schemas import ChatRequest, Verdict
from spanwise.threads import resolved

CALLER: Literal["caller"] = "caller"


def not_found() -> Refusal:
    """The same for a conversation that is someone else's, so that nobody learns which ids exist."""
    return Refusal(404, "conversation_not_found", "There is no such conversation. Leave the id out to start one.")


def _to_id(value: object, dependency: str) -> str | None:
    """What an `owner` or `approver` dependency gave, as text."""
    # False is an int, and would otherwise make an approver called "False".
    if not isinstance(value, str | int | UUID | None) or isinstance(value, bool):
        raise TypeError(f"The {dependency} dependency must give a string, a number, a UUID or None.")
    return None if value is None else str(value) or None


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
        self._callers_decide = approver == CALLER
        self._owner_deps = owner_deps
        self._deps_are_the_id = deps is not None and deps is owner

    def identify(self, caller: Any, approver: Any, deps: Any) -> Caller:
        return Caller(_to_id(caller, "owner") or "", caller, _to_id(approver, "approver"), deps)

    def decisions(self, who: Caller, body: ChatRequest) -> dict[str, Approve | Deny | Supply]:
        if body.approvals and not self._callers_decide and who.approver_id is None:
            raise Refusal(403, "not_an_approver", "Only an approver may decide this call.")
        by = who.approver_id or who.id or None
        decisions: dict[str, Approve | Deny | Supply] = {key: Supply(result) for key, result in body.results.items()}
        for call_id, given in body.approvals.items():
            verdict = given if isinstance(given, Verdict) else Verdict.model_construct(approved=given)
            decisions[call_id] = Approve(verdict.arguments, by) if verdict.approved else Deny(verdict.reason, by)
        return decisions

    def require_entry(self, who: Caller, owner: str | None, body: ChatRequest) -> str:
        """Returns the conversation's owner. An approver may decide its calls, but not speak in it."""
        only_decides = bool(body.approvals) and body.message is None and not body.results
        if owner is None or not (owner == who.id or (who.approver_id is not None and only_decides)):
            raise not_found()
        return owner

    async def deps_in(self, owner: str, who: Caller) -> Any:
        """The deps of a run that `who` starts in this owner's conversation."""
        # Anonymous callers all have one id, so an approver among them is never taken for the owner.
        if owner == who.id and (owner or who.approver_id is None):
            return who.deps
        if self._owner_deps is not None:
            return await resolved(self._owner_deps(owner))
        if self._deps_are_the_id:
            id_type = str if who.given_id is None else type(who.given_id)
            return id_type(owner) if owner else None
        return who.deps
