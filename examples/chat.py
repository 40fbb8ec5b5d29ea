"""Run this file, or: spanwise chat examples.chat:agent"""

import asyncio

from spanwise import Agent, cli, tool


@tool(needs_approval=True)
def send_email(to: str, text: str) -> str:
    """Send an email."""
    return f"This example only pretends to write to {to}."


agent = Agent("openai:gpt-5.4-mini", name="assistant", tools=[send_email])

if __name__ == "__main__":
    asyncio.run(cli(agent))
