import asyncio

from spanwise import Agent

agent = Agent("openai:gpt-5.4-mini")


async def main() -> None:
    async with agent.stream("Explain a trace in two sentences.") as run:
        async for event in run:
            if event.type == "delta_output_text":
                print(event.delta, end="", flush=True)
            elif event.type == "attempt_discarded":
                print("\n(That answer broke off. Starting again.)")
    print(f"\n{run.result.output_tokens} tokens")


asyncio.run(main())
