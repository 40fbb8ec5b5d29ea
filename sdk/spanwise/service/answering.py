"""The task that writes a feed: a request's run, or a follower's reading of the store."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from spanwise.service.feed import Feed
from spanwise.service.problems import cancelled, to_problem
from spanwise.service.retelling import retell
from spanwise.service.schemas import ChatResponse, PendingCall
from spanwise.service.settings import Settings
from spanwise.service.updates import Failed, Finished, Queued, finished_calls


class Answering(ABC):
    """Its feed always ends with `Finished` or `Failed`. That comes after the task has released its locks."""

    def __init__(self, settings: Settings, conversation_id: str, state: dict[str, Any]) -> None:
        self.conversation_id, self.feed = conversation_id, Feed()
        self._settings, self._state = settings, state
        self._pending: list[PendingCall] = []
        self._stopped_for: Exception | None = None

    def start(self, on_end: Callable[[], object] = lambda: None) -> None:
        self._task = asyncio.create_task(self._answer())
        self._task.add_done_callback(lambda _: on_end())
        self._task.add_done_callback(self._end_feed)

    def stop(self, reason: Exception) -> None:
        """Only the first call counts, so that clean-up is not interrupted."""
        if self._stopped_for is None:
            self._stopped_for = reason
            self._task.cancel()

    async def ended(self) -> None:
        await asyncio.wait([self._task])

    @abstractmethod
    async def _answer(self) -> ChatResponse: ...

    def _end_feed(self, task: asyncio.Task[ChatResponse]) -> None:
        error = (self._stopped_for or cancelled()) if task.cancelled() else task.exception()
        if error is None:
            self.feed.add([Finished(task.result())])
        else:
            state = self._state | {"tool_calls": finished_calls(self.feed.updates)}
            self.feed.add([Failed(to_problem(error, state), self._pending)])


class Retelling(Answering):
    """For a follower of a run that another process holds."""

    async def _answer(self) -> ChatResponse:
        self.feed.add([Queued()])
        return await retell(self._settings, self.conversation_id, self.feed)
