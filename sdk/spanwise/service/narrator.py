"""Turns a history, and a run's events, into what an end user may see. Streams, followers and reloads all use it."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Self

import msgspec

from spanwise.events import Event
from spanwise.items import (
    Citation,
    ContextSummary,
    InputItem,
    Item,
    OutputItem,
    OutputReasoning,
    OutputText,
    ProviderToolResult,
    ProviderToolUse,
    ResultItem,
    ToolUse,
    parse_object,
)
from spanwise.service.display import Display
from spanwise.service.messages import message_at, message_id, message_starts
from spanwise.service.updates import (
    Arguments,
    Asked,
    CallBegun,
    Cited,
    Discarded,
    HandedOff,
    Progressed,
    Returned,
    Step,
    Text,
    Update,
)


@dataclass(frozen=True)
class Endings:
    """What is known of the runs that wrote a history, by the id of each run's last item."""

    # The text of each answer that was accepted.
    answers: Mapping[str, str] = field(default_factory=dict)
    # The last items of runs that have not answered. Text there may look like an answer, but has not passed its checks.
    unsettled: Collection[str] = ()

    @classmethod
    def in_progress(cls, items: Sequence[Item]) -> Self:
        return cls(unsettled=[item.item_id for item in items[-1:]])


@dataclass
class _Draft:
    """What has been streamed of a response that is not stored yet."""

    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    # The pieces of each call's arguments, by call id. None for a hidden tool.
    arguments: dict[str, list[str] | None] = field(default_factory=dict)


class Narrator:
    """Tells each thing once. `earlier` are items that are not to be told."""

    def __init__(self, display: Display, earlier: Sequence[Item] = ()) -> None:
        self._display = display
        self._agent = display.agent_after(earlier)
        self._told = {item.item_id for item in earlier}
        # By call id: each call that has been told, and the agent that made it.
        self._callers: dict[str, str] = {}
        self._draft: _Draft | None = None

    @property
    def _holds_text(self) -> bool:
        """Whether the current agent's text is held back until it is accepted, instead of being streamed."""
        return self._display.checks_answers(self._agent)

    def hear(self, event: Event) -> list[Update]:
        """What a live event adds. Only drafts and progress come this way: the rest is told once it is stored."""
        if event.type == "tool_progress":
            shows = self._display.shows(event.name)
            return [Progressed(event.tool_use_id, event.name, event.text)] if shows else []
        if self._display.guards_responses(event.agent or self._agent):
            # Only the stored response has been through the hook.
            return []
        if event.type == "delta_output_text" or event.type == "delta_output_reasoning":
            is_reasoning = event.type == "delta_output_reasoning"
            if not event.delta or event.item_id in self._told or (self._holds_text and not is_reasoning):
                return []
            draft, updates = self._drafting()
            (draft.reasoning if is_reasoning else draft.text).append(event.delta)
            updates.append(Text(event.item_id or "", event.delta, is_reasoning))
            return updates
        if event.type == "tool_use_start":
            if event.name in self._display.answer_tools or event.tool_use_id in self._callers:
                return []
            draft, updates = self._drafting()
            draft.arguments[event.tool_use_id] = [] if self._display.shows(event.name) else None
            return [*updates, CallBegun(event.tool_use_id, event.name)]
        if event.type == "delta_tool_arguments" and self._draft:
            if (pieces := self._draft.arguments.get(event.tool_use_id)) is not None:
                pieces.append(event.delta)
                return [Arguments(event.tool_use_id, event.delta)]
        elif event.type == "attempt_discarded" and self._draft:
            self._draft = None
            return [Discarded("attempt_failed")]
        return []

    def withdraw_draft(self) -> list[Update]:
        """Take back what has been streamed of a response that will not be stored."""
        draft, self._draft = self._draft, None
        return [Discarded("replaced")] if draft else []

    def _drafting(self) -> tuple[_Draft, list[Update]]:
        """The current draft, with a `Step` to tell if it has only now begun."""
        if self._draft is not None:
            return self._draft, []
        self._draft = _Draft()
        return self._draft, [Step(self._agent)]

    def catch_up(self, history: Sequence[Item], endings: Endings) -> list[Update]:
        """What this history holds that has not been told yet."""
        items = [item for item in history if not (item.parent_call_id or isinstance(item, ContextSummary))]
        first = next((at for at, item in enumerate(items) if item.item_id not in self._told), len(items))
        groups = [list(group) for _, group in groupby(items[first:], _kind)]
        calls = {item.tool_use_id: item for item in items if isinstance(item, ToolUse)}
        latest_response = next((group for group in reversed(groups) if isinstance(group[0], OutputItem)), None)
        updates: list[Update] = []
        for group, following in pairwise([*groups, []]):
            untold = [item for item in group if item.item_id not in self._told]
            if not untold:
                continue
            self._told.update(item.item_id for item in untold)
            accepted = _is_accepted(group, following, endings)
            answer = endings.answers.get(group[-1].item_id)
            if isinstance(group[0], InputItem):
                updates += [Asked(message_id(untold[at]), message_at(untold, at)) for at in message_starts(untold)]
            elif isinstance(group[0], OutputItem):
                draft = None
                if group is latest_response:
                    draft, self._draft = self._draft, None
                updates += self._response(untold, draft, accepted, answer)
            else:
                updates += self._results(untold, calls, accepted, answer)
        return updates

    def _response(
        self, items: Sequence[Item], draft: _Draft | None, accepted: bool | None, answer: str | None
    ) -> Iterator[Update]:
        """Tell one stored response. `draft` is what was streamed of it, and `answer` its text as it was accepted."""
        makes_calls = any(isinstance(item, ToolUse) for item in items)
        held: list[OutputText] = []
        if (self._holds_text or accepted is False) and not makes_calls:
            held = [item for item in items if isinstance(item, OutputText)]
            items = [item for item in items if not isinstance(item, OutputText)]
        items = [item for item in items if not (isinstance(item, ToolUse) and item.is_answer)]
        if draft and not self._matches(draft, items):
            # A hook has edited the response.
            yield Discarded("replaced")
            draft = None
        found = {item.tool_use_id: item for item in items if isinstance(item, ProviderToolResult)}
        told = [update for item in items for update in self._output(item, found, was_streamed=draft is not None)]
        told += _citations(items)
        if told and draft is None:
            yield Step(self._agent)
        yield from told
        if held and accepted is None:
            # It is not checked yet, so a later `catch_up` must look at it again.
            self._told.difference_update(item.item_id for item in held)
        elif held and accepted:
            yield Step(self._agent)
            yield Text(held[0].item_id, "".join(item.content for item in held) if answer is None else answer)
            yield from _citations(held)

    def _matches(self, draft: _Draft, items: Sequence[Item]) -> bool:
        text = "".join(item.content for item in items if isinstance(item, OutputText))
        reasoning = "".join(item.content for item in items if isinstance(item, OutputReasoning))
        arguments = {item.tool_use_id: item.content for item in items if isinstance(item, ToolUse)}
        return (
            (self._holds_text or "".join(draft.text) == text)
            and "".join(draft.reasoning) == reasoning
            and draft.arguments.keys() <= arguments.keys()
            and all(
                parse_object("".join(pieces)) == parse_object(arguments[call_id])
                for call_id, pieces in draft.arguments.items()
                if pieces
            )
        )

    def _output(self, item: Item, found: Mapping[str, ProviderToolResult], *, was_streamed: bool) -> Iterator[Update]:
        if isinstance(item, OutputReasoning) and item.content and not was_streamed:
            yield Text(item.item_id, item.content, is_reasoning=True)
        elif isinstance(item, OutputText) and item.content and (self._holds_text or not was_streamed):
            yield Text(item.item_id, item.content)
        elif isinstance(item, ToolUse | ProviderToolUse):
            self._callers[item.tool_use_id] = self._agent
            yield (called := self._display.called(item, self._agent))
            if called.by_provider:
                # A provider's call is over once the response is complete. Most providers report no result for it.
                yield self._display.returned(called, [found[called.id]] if called.id in found else [])

    def _results(
        self,
        items: Sequence[Item],
        calls: Mapping[str, ToolUse],
        accepted: bool | None,
        answer: str | None,
    ) -> Iterator[Update]:
        output: Text | None = None
        for call_id, group in groupby((item for item in items if isinstance(item, ResultItem)), _call_id):
            results, call = list(group), calls.get(call_id)
            if call is None:
                continue
            if call.run_output is not None and accepted is None:
                # Its result is the run's answer, unless a check rejects that.
                self._told.difference_update(result.item_id for result in results)
                continue
            if call.run_output is not None and accepted and output is None:
                output = Text(call.item_id, _as_text(call.run_output) if answer is None else answer)
            if call.is_answer:
                continue
            is_rejected = call.run_output is not None and not accepted
            # Made afresh, since an approver may have edited the arguments.
            called = self._display.called(call, self._callers.get(call_id, self._agent))
            yield Returned(called, ok=False) if is_rejected else self._display.returned(called, results)
            if call.handed_to:
                self._agent = call.handed_to
                yield HandedOff(call.handed_to)
        if output:
            yield Step(self._agent)
            yield output


def _kind(item: Item) -> str:
    if isinstance(item, InputItem):
        return "input"
    return "output" if isinstance(item, OutputItem) else "result"


def _call_id(result: ResultItem) -> str:
    return result.tool_use_id


def _is_accepted(group: Sequence[Item], following: Sequence[Item], endings: Endings) -> bool | None:
    """Whether an answer in this group has passed its checks. None while that is open."""
    last_id = group[-1].item_id
    if following and getattr(following[0], "sends_back", False):
        return False
    if last_id in endings.unsettled and last_id not in endings.answers:
        # If the conversation has gone on, its run will never check it.
        return False if following else None
    return True


def _as_text(output_json: str) -> str:
    return json.loads(output_json) if output_json.startswith('"') else output_json


def _citations(items: Sequence[Item]) -> Iterator[Cited]:
    """Each page that these items cite, once."""
    lists = (item.citations for item in items if isinstance(item, OutputText) and item.citations)
    cited = (citation for text in lists for citation in msgspec.json.decode(text, type=list[Citation]))
    for url, title in {citation.url: citation.title for citation in cited}.items():
        # A page will make a link of it, so schemes such as javascript: are left out.
        if url.lower().startswith(("http://", "https://")):
            yield Cited(url, title)
