"""An event log of every run."""

import time
import uuid
from dataclasses import dataclass
from typing import Any

from spanwise.agent import Context, Middleware, RunResult
from spanwise.conversation_ids import shown_id
from spanwise.errors import ModelFailure
from spanwise.items import Item, to_json, to_row
from spanwise.models import ModelResponse
from spanwise.stores import Store, check_key

VERSION = 1


@dataclass(eq=False)
class Transcript(Middleware):
    """Middleware that appends one JSON line to `key` in `store` for each event of each run, with all its content."""

    store: Store
    key: str = "transcript.jsonl"

    def __post_init__(self) -> None:
        check_key(self.key)

    async def _write(self, ctx: Context, event: str, **fields: Any) -> None:
        if self not in ctx.state:
            ctx.state[self] = uuid.uuid4().hex
        line = {"version": VERSION, "time": time.time(), "run": ctx.state[self], "agent": ctx.agent_name}
        await self.store.append(self.key, to_json(line | {"event": event, "turn": ctx.turn} | fields) + "\n")

    async def before_agent(self, ctx: Context) -> None:
        await self._write(ctx, "run_start", trace_id=ctx.trace_id, conversation_id=shown_id(ctx.conversation_id))

    async def after_model(self, ctx: Context, response: ModelResponse) -> None:
        await self._write(
            ctx, "model", model=response.model, finish_reason=response.finish_reason, usage=response.usage
        )

    async def on_model_error(self, ctx: Context, error: ModelFailure) -> None:
        await self._write(ctx, "model_error", model=error.model, kind=error.kind, message=error.message)

    async def on_item(self, ctx: Context, item: Item) -> None:
        await self._write(ctx, "item", item=to_row(item))

    async def after_agent(self, ctx: Context, result: RunResult[Any]) -> None:
        error = type(ctx.error).__name__ if ctx.error else None
        await self._write(ctx, "run_end", finish_reason=result.finish_reason, usage=result.usage, error=error)
