"""What a request asks for, whichever protocol brought it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from spanwise.items import ToolDef, encodable
from spanwise.service.attachments import Attachment
from spanwise.service.ids import digest_of
from spanwise.service.schemas import Verdict


@dataclass(frozen=True)
class Ask:
    """With no message and no decisions, the conversation goes on as it stands."""

    message: Sequence[str | Attachment] = ()
    # By call id.
    approvals: Mapping[str, Verdict] = field(default_factory=dict)
    results: Mapping[str, Any] = field(default_factory=dict)
    tools: Sequence[ToolDef] = ()
    # The client's id for the message. If the conversation has it already, this is a regeneration or an edit.
    message_id: str | None = None
    # Given if the client says that it is one: the ids of all the messages that it has.
    replaces_among: Collection[str] | None = None
    # Given by protocols whose clients send a request's headers again with the next one: a digest of what was posted.
    # An idempotency key then names a retry only if this is the same.
    key_scope: str | None = None

    @classmethod
    def from_history(
        cls,
        message: Sequence[str | Attachment],
        last_id: str,
        approvals: Mapping[str, Verdict],
        results: Mapping[str, Any],
        tools: Sequence[ToolDef],
        replaces_among: Collection[str] | None = None,
    ) -> Self:
        """For a client that posts its history. `last_id` is that of its last message."""
        ask = cls(message, approvals, results, tools, encodable(last_id), replaces_among)
        return replace(ask, key_scope=ask.digest())

    def digest(self) -> str:
        return self.key_scope or digest_of(self.message, self.message_id, self.approvals, self.results)
