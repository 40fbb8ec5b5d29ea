"""What a run shares with the runs above it."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from spanwise.conversation_ids import private_name
from spanwise.core.budget import Meter
from spanwise.models.retry import RuledOut
from spanwise.tools.serving import is_serving


class Nest(Struct):
    # This run's meter, and then those of the runs above it.
    meters: list[Meter] = []
    attributes: dict[str, Any] = {}
    # The call ids in use, and the models that have failed for good. All the runs of one nest add to both.
    taken_ids: dict[str, int] = {}
    ruled_out: RuledOut = {}
    _owner: str | None = None
    # The name under which private files and tasks are kept. Use it only if the owner is known.
    private_to: str | None = None
    # For each call through which the owner was inherited: a function that says whether it is still in progress.
    _inherited_through: tuple[Callable[[], bool], ...] = ()

    def claim(self, owner: str, conversation_id: str | None) -> None:
        self._owner, self.private_to = owner, private_name(owner, conversation_id)
        self._inherited_through = ()

    def inherit_owner(self, outer: "Nest", is_in_progress: Callable[[], bool]) -> None:
        """Only while the call lasts. A task that outlives it, such as a queue's worker, may work for anyone."""
        self._owner, self.private_to = outer._owner, outer.private_to
        self._inherited_through = (*outer._inherited_through, is_in_progress)

    @property
    def owner(self) -> str | None:
        return None if self._owner is None or self.is_owner_unknown() else self._owner

    def is_owner_unknown(self) -> bool:
        """Whether the run may be some user's, and there is no telling whose."""
        if self._owner is None:
            return is_serving()
        return not all(is_in_progress() for is_in_progress in self._inherited_through)
