"""A research job: sub-agents search the web, five at a time, and the report is shown as it is written.

If it is interrupted, run it again: it goes on with only the unfinished work.
"""

import asyncio

from pydantic import BaseModel

from spanwise import Agent, AgentConfig, Conversation, DiskStore, RunContext, ToolError, configure_tracing, web_search
from spanwise.models import anthropic_model


class Brief(BaseModel):
    """One question to research."""

    question: str
    max_words: int = 100


class Report(BaseModel):
    title: str
    findings: list[str]


def has_findings(ctx: RunContext[None], report: Report) -> None:
    if len(report.findings) < 3:
        raise ToolError("Give at least three findings.")


model = anthropic_model("claude-haiku-4-5", max_concurrency=5)
researcher = Agent(
    model,
    name="researcher",
    description="Answers one question from the web.",
    instructions="Search, and answer with the addresses of your sources.",
    tools=[web_search()],
)
lead = Agent(
    model,
    name="lead",
    instructions="Split the topic into questions, ask them all at once, and then write the report.",
    tools=[researcher.as_tool(parameters=Brief)],
    output=Report,
    validate=has_findings,
    config=AgentConfig(tool_choice="researcher"),
    middleware=[Conversation(DiskStore("research-data"))],
)


async def main() -> None:
    job = lead.stream("The rivers of Portugal.", conversation_id="rivers", run_id="report-1", nested=True)
    async for event in job:
        if event.type == "provider_tool_use":
            print("Searching:", event.content)
        elif event.type == "partial_output" and event.output.get("findings"):
            print(f"Finding {len(event.output['findings'])}: {event.output['findings'][-1][-60:]}", end="\r")
    report = job.result.output
    print(f"\n{report.title}", *report.findings, sep="\n- ")


configure_tracing(capture_content=True)
asyncio.run(main())
