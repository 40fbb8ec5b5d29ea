"""Sends a run's events to its own stream, and to the streams above it that asked for sub-agents' events."""

import copy
from collections.abc import Sequence

from spanwise.core.channel import Channel
from spanwise.core.history import Change, History
from spanwise.events import ApprovalRequested, Event, item_event
from spanwise.items import ContextSummary, Item, ResultItem, ToolUse


class Publisher:
    def __init__(self, agent_name: str, outer: Sequence[Channel] = (), call_id: str | None = None) -> None:
        self.agent_name = agent_name
        self.channels = [channel for channel in outer if channel.nested]
        self._own: Channel | None = None
        self._call_id = call_id

    def attach(self, channel: Channel) -> None:
        self._own = channel
        self.channels.append(channel)

    def emit(self, event: Event) -> None:
        event.agent = self.agent_name
        for channel in self.channels:
            if channel is self._own:
                channel.put(event)
            else:
                nested = copy.copy(event)
                nested.parent_call_id = self._call_id
                channel.put(nested)

    def emit_item(self, item: Item, later_items: int, call: ToolUse | None = None) -> None:
        if self.channels and (event := item_event(item, later_items, call)):
            self.emit(event)

    def report(self, history: History, change: Change) -> None:
        """Emit the events for one change of the history."""
        if change.author == "model":
            # Only the calls are left to send: the rest of the response was streamed while it arrived.
            later = sum(not isinstance(item, ToolUse) for item in change.added)
            for item in change.added:
                if isinstance(item, ToolUse):
                    self.emit_item(item, later)
                else:
                    later -= 1
        elif change.author == "tool":
            for item in change.added:
                if isinstance(item, ResultItem):
                    self.emit_item(item, history.later_results(change), history.latest_call(item.tool_use_id))
        elif change.author == "hook":
            for item in change.joined:
                if isinstance(item, ContextSummary):
                    position = change.at + change.added.index(item)
                    self.emit_item(item, len(history) - position - 1)

    def call_waits(self, call: ToolUse) -> None:
        if self.channels and call.waits_for:
            self.emit(ApprovalRequested(call.tool_use_id, call.name, call.content, call.waits_for))

    async def wait_for_consumers(self) -> None:
        for channel in self.channels:
            await channel.wait_for_room()
