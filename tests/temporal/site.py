"""What one test has to itself: a task queue, a store and a conversation."""

import asyncio
import os

from spanwise import Agent, Conversation, DiskStore
from spanwise.temporal import create_worker, start_run
from spanwise.testing import ScriptedModel


class Site:
    def __init__(self, client, folder):
        self.client, self.queue = client, f"queue-{os.urandom(4).hex()}"
        self.id = f"chat-{os.urandom(4).hex()}"
        self.conversation = Conversation(DiskStore(folder / "store"))

    def agent(self, steps, middleware=(), **options):
        return Agent(ScriptedModel(steps), middleware=[self.conversation, *middleware], **options)

    def worker(self, *agents, **options):
        return create_worker(self.client, agents, task_queue=self.queue, **options)

    async def start(self, agent, input="Go.", **options):
        return await start_run(self.client, agent, input, task_queue=self.queue, conversation_id=self.id, **options)

    async def beside_the_log(self):
        """What the store has besides the log, by key."""
        store, log = self.conversation.store, self.conversation.key(self.id)
        keys = [key for key in await store.list_keys() if key != log and not key.endswith(".complete")]
        return {key: await store.read(key) for key in keys}

    async def history(self, run):
        """All that Temporal keeps of the run, as bytes."""
        history = await self.client.get_workflow_handle(run.workflow_id).fetch_history()
        return b"".join(event.SerializeToString() for event in history.events)

    async def paused(self, run):
        """Wait until no worker is busy with the run. Returns its waiting calls."""
        workflow = self.client.get_workflow_handle(run.workflow_id)
        async with asyncio.timeout(30):
            while True:
                activities = (await workflow.describe()).raw_description.pending_activities
                if [one.activity_type.name for one in activities if one.attempt > 1] == ["spanwise.watch"]:
                    return await run.pending()
                await asyncio.sleep(0.03)
