"""What an end user is told of a conversation, in no protocol's terms. Each protocol translates these."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import UnionType
from typing import Any, Literal

from spanwise.items import File, InputItem
from spanwise.service.schemas import ChatResponse, FinishedCall, PendingCall, Problem, Source


@dataclass(slots=True)
class Asked:
    """A user's message."""

    id: str
    items: list[InputItem]


@dataclass(slots=True)
class Step:
    """A model's response begins."""

    agent: str


@dataclass(slots=True)
class Text:
    """The next piece of the text with this id."""

    id: str
    text: str
    is_reasoning: bool = False


@dataclass(slots=True)
class Cited:
    url: str
    title: str | None


@dataclass(slots=True)
class CallBegun:
    """The model is still writing this call's arguments."""

    id: str
    name: str


@dataclass(slots=True)
class Arguments:
    """The next piece of a call's JSON arguments."""

    id: str
    text: str


@dataclass(slots=True)
class Called:
    """A whole call. Its `input` is None if the tool is hidden."""

    id: str
    name: str
    input: Any
    by_provider: bool = False


@dataclass(slots=True)
class Progressed:
    id: str
    name: str
    text: str


@dataclass(slots=True)
class Returned:
    """How a call ended. Its `text` is None if the user may not see it."""

    call: Called
    ok: bool
    text: str | None = None
    files: Sequence[File] = ()
    # True for a call of a sub-agent, which the user knows only because it waited.
    is_nested: bool = False


@dataclass(slots=True)
class HandedOff:
    agent: str


@dataclass(slots=True)
class Discarded:
    """Everything since the last `Step` is taken back."""

    reason: Literal["attempt_failed", "replaced"]


@dataclass(slots=True)
class Queued:
    """The request is accepted, though it may be a while until there is anything to tell."""


@dataclass(slots=True)
class Opened:
    """Comes before any content.

    Attributes:
        question_id: The user's message that is being answered.
        earlier: The part of the answer from before this request, as before an approval. Only a follower lacks it.
    """

    question_id: str
    earlier: Sequence["Update"]


@dataclass(slots=True)
class Finished:
    response: ChatResponse


@dataclass(slots=True)
class Failed:
    problem: Problem
    pending: Sequence[PendingCall] = ()


Content = Step | Text | Cited | CallBegun | Arguments | Called | Progressed | Returned | HandedOff | Discarded
Update = Asked | Content | Queued | Opened | Finished | Failed


def finished_calls(updates: Sequence[Update]) -> list[FinishedCall]:
    """The calls of the agent's own tools that ended in these updates, in the order in which they were made."""
    made = {update.id: position for position, update in enumerate(updates) if isinstance(update, Called)}
    ended = [update for update in updates if isinstance(update, Returned)]
    ended.sort(key=lambda one: made.get(one.call.id, -1))
    return [
        FinishedCall(id=one.call.id, name=one.call.name, input=one.call.input, result=one.text, ok=one.ok)
        for one in ended
        if not (one.is_nested or one.call.by_provider)
    ]


def sources(updates: Sequence[Update]) -> list[Source]:
    titles = {update.url: update.title for update in updates if isinstance(update, Cited)}
    return [Source(url=url, title=title) for url, title in titles.items()]


def without_discarded(updates: Sequence[Update]) -> list[Update]:
    """These updates without each `Discarded` and the step that it takes back."""
    kept: list[Update] = []
    step_at = None
    for update in updates:
        if isinstance(update, Discarded) and step_at is not None:
            del kept[step_at:]
            step_at = None
            continue
        if isinstance(update, Step):
            step_at = len(kept)
        kept.append(update)
    return kept


def split_at(updates: Sequence[Update], kind: type | UnionType) -> list[list[Update]]:
    """Stretches of these updates. A new one begins at each update of this kind."""
    stretches: list[list[Update]] = []
    for update in updates:
        if not stretches or isinstance(update, kind):
            stretches.append([])
        stretches[-1].append(update)
    return stretches
