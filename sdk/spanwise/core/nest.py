"""What a run shares with the runs above it."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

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
    # A digest of the owner, or of an anonymous caller's conversation id. Private files and tasks are kept under it.
    private_to: str | None = None

    def claim(self, owner: str, conversation_id: str | None) -> None:
        whose = f"owner {owner}" if owner else f"conversation {conversation_id}"
        self.owner, self.private_to = owner, hashlib.sha256(whose.encode(errors="surrogatepass")).hexdigest()
