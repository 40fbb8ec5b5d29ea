"""Writes a feed from the store alone: for a run that another replica holds, or one that has ended."""

from collections.abc import AsyncGenerator, Collection, Sequence
from contextlib import aclosing

from spanwise.agent import Progress
from spanwise.items import Item
from spanwise.service.feed import Feed
from spanwise.service.messages import position_after
from spanwise.service.narrator import Endings, Narrator
from spanwise.service.problems import Refusal, cancelled
from spanwise.service.schemas import ChatResponse
from spanwise.service.settings import Settings
from spanwise.service.stored import Stored, following, is_answered, open_turn
from spanwise.service.updates import Step, Text, finished_calls, sources, split_at

# While the log does not change, the lock is checked only once in this many polls.
_POLLS_BETWEEN_CHECKS = 5


async def retell(
    settings: Settings, conversation_id: str, feed: Feed, after: str | None = None, decided: Collection[str] = ()
) -> ChatResponse:
    """Write one turn to the feed, until it ends. It is the last turn, or the turn of the item with the id `after`.

    The client is taken to have that item and all before it, except the results of the `decided` calls.
    """
    narrator: Narrator | None = None
    async with aclosing(_versions(settings, conversation_id)) as versions:
        async for stored, running in versions:
            items = stored.items if after is None else stored.turn_of(after)
            if after is None and running and (not items or _has_ended(stored, items)):
                # The run that holds the conversation has stored nothing yet.
                continue
            if not items:
                break
            progress = stored.progress_at(items)
            is_live = running and len(items) == len(stored.items) and not (progress and progress.ending)
            endings = stored.endings()
            if is_live:
                endings = Endings(endings.answers, {*endings.unsettled, items[-1].item_id})
            if narrator is None:
                after = after or (progress and progress.began_after) or items[-1].item_id
                narrator, opened = open_turn(settings.display, items[: position_after(items, after)], endings, decided)
                feed.add([opened])
            feed.add(narrator.catch_up(items, endings))
            if not is_live:
                if response := _response(settings, conversation_id, stored, items, progress, feed):
                    return response
                break
    if await settings.signals.cancel_request(conversation_id):
        raise cancelled()
    raise Refusal(409, "interrupted", "The run failed or was stopped before it answered.")


async def _versions(settings: Settings, conversation_id: str) -> AsyncGenerator[tuple[Stored, bool], None]:
    """The conversation each time that it changes, and whether it is running. Ends once it is not."""
    conversations, quiet_polls, is_first = settings.conversations, 0, True
    async with following(conversations, conversation_id) as changes:
        async for change in changes:
            quiet_polls = 0 if is_first or change.items or change.runs else quiet_polls + 1
            # A run releases its lock just after its last write, so check soon after a change. The rarer checks
            # after that are for a replica that has died.
            if quiet_polls > 1 and quiet_polls % _POLLS_BETWEEN_CHECKS:
                continue
            # Checked before reading: if the run has ended, what we then read has all that it wrote.
            running = await settings.signals.is_running(conversation_id)
            if not (quiet_polls and running):
                # Read it all again, since a change has only new items, and not the new status of earlier calls.
                yield await Stored.read(conversations, conversation_id), running
            if not running:
                return
            is_first = False


def _has_ended(stored: Stored, items: Sequence[Item]) -> bool:
    progress = stored.progress_at(items)
    return is_answered(items) if progress is None else progress.ending is not None


def _response(
    settings: Settings,
    conversation_id: str,
    stored: Stored,
    items: Sequence[Item],
    progress: Progress | None,
    feed: Feed,
) -> ChatResponse | None:
    """None if the turn was left with no answer, and with no call that waits."""
    pending = settings.display.pending(stored.rows) if len(items) == len(stored.items) else []
    if pending:
        reason, answer = "approval", ""
    elif progress and progress.ending:
        reason, answer = progress.ending.reason, progress.ending.text
    elif progress is None and is_answered(items):
        # A run that was not durable has left nothing but its items.
        told = Narrator(settings.display).catch_up(items, Endings())
        texts = (update for update in split_at(told, Step)[-1] if isinstance(update, Text))
        reason, answer = "stop", "".join(text.text for text in texts if not text.is_reasoning)
    else:
        return None
    progress = progress or Progress()
    return ChatResponse(
        answer=answer,
        agent=progress.agent or settings.display.agent_after(items),
        sources=sources(feed.updates),
        conversation_id=conversation_id,
        finish_reason=reason,
        iterations=progress.turn,
        tool_calls=finished_calls(feed.updates),
        pending=pending,
        usage=progress.usage,
        trace_id=progress.trace_id,
    )
