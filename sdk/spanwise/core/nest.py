"""What a run shares with the runs above it."""

from dataclasses import dataclass, field
from typing import Any

from spanwise.conversation_ids import private_name
from spanwise.core.budget import Meter
from spanwise.models.retry import RuledOut


@dataclass
class Nest:
    # This run's meter, and then those of the runs above it.
    meters: list[Meter] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)
    # The call ids in use, and the models that have failed for good. All the runs of one nest add to both.
    taken_ids: dict[str, int] = field(default_factory=dict)
    ruled_out: RuledOut = field(default_factory=dict)
    owner: str | None = None
    # The name under which private files and tasks are kept.
    private_to: str | None = None

    def claim(self, owner: str, conversation_id: str | None) -> None:
        self.owner, self.private_to = owner, private_name(owner, conversation_id)
