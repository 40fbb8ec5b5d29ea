"""What a request asks for, whichever protocol brought it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from spanwise.items import ToolDef, encodable
from spanwise.service.attachments import Attachment
from spanwise.service.ids import digest_of
from spanwise.service.schemas import Verdict


@dataclass(frozen=True)
class Posted:
    """What is kept of a history that a client has posted."""

    last_id: str
    # Of all its messages.
    ids: Collection[str]
    # Whether the client says that it regenerates or edits the last message.
    replaces: bool
    # Of the request as it came, before `only_what_waits`. These clients repeat a request's headers on later ones, so
    # a request is a retry only if both its idempotency key and this digest are the same.
    digest: str


@dataclass(frozen=True)
class Ask:
    """With no message and no decisions, the conversation goes on as it stands."""

    message: Sequence[str | Attachment] = ()
    # By call id.
    approvals: Mapping[str, Verdict] = field(default_factory=dict)
    results: Mapping[str, Any] = field(default_factory=dict)
    tools: Sequence[ToolDef] = ()
    posted: Posted | None = None

    def with_history(self, message_ids: Sequence[str], *, replaces: bool = False) -> Self:
        ids = [encodable(one) for one in message_ids] or [""]
        return replace(self, posted=Posted(ids[-1], set(ids), replaces, digest_of(self.digest(), ids[-1])))

    def digest(self) -> str:
        return self.posted.digest if self.posted else digest_of(self.message, self.approvals, self.results)
