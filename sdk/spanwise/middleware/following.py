"""Follows a conversation from any process, by reading only what is added to its log."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from spanwise.agent import Progress
from spanwise.items import Item, to_items
from spanwise.middleware.conversation_log import Log
from spanwise.stores import Store, read_from

# This much of what has been read is read again, to notice a log that was rolled back or replaced.
_OVERLAP = 200


@dataclass(frozen=True)
class Update:
    """What `Conversation.follow` has found since its last update.

    Attributes:
        items: Those that are new, in the order in which they were stored. A sub-agent's have `parent_call_id`.
        runs: By run_id, the progress of each durable run that has moved.
    """

    items: list[Item] = field(default_factory=list)
    runs: dict[str, Progress] = field(default_factory=dict)


async def follow(store: Store, key: str, interval: float) -> AsyncIterator[Update]:
    seen: set[str] = set()
    log, size, overlap = None, 0, b""
    while True:
        data = await read_from(store, key, size - len(overlap))
        # A line that is still being written is left for the next time.
        whole = data[: data.rfind(b"\n") + 1]
        if not whole.startswith(overlap):
            # What we read before is gone, so start again.
            log, size, overlap = None, 0, b""
            continue
        added = whole[len(overlap) :]
        if log is None:
            log = Log.parse(key, added.decode(errors="replace"))
            items, run_ids = log.items(), list(log.runs)
        else:
            items, run_ids = _read_on(log, added)
        size, overlap = size + len(added), whole[-_OVERLAP:]
        new = [item for item in items if item.item_id not in seen]
        seen.update(item.item_id for item in new)
        yield Update(new, {run_id: log.runs[run_id].progress()[None] for run_id in run_ids})
        await asyncio.sleep(interval)


def _read_on(log: Log, added: bytes) -> tuple[list[Item], list[str]]:
    lines = [log.read_on(source) for source in added.splitlines() if source.strip()]
    splices = (splice for line in lines for splice in line.changes)
    items = to_items(row | {"parent_call_id": splice.under} for splice in splices for row in splice.items)
    return list({item.item_id: item for item in items}.values()), [line.run for line in lines if line.run]
