from agno.agent import Agent
from openinference.instrumentation import TraceConfig
from openinference.instrumentation.agno import AgnoInstrumentor

from benchmarks.contenders import MODELS


def build(route, url, tools):
    AgnoInstrumentor().instrument(config=TraceConfig(hide_inputs=True, hide_outputs=True))
    if route == "anthropic":
        from agno.models.anthropic import Claude

        model = Claude(id=MODELS[route], api_key="key", client_params={"base_url": url})
    elif route == "gemini":
        from agno.models.google import Gemini

        model = Gemini(id=MODELS[route], api_key="key", client_params={"http_options": {"base_url": url}})
    else:
        from agno.models.openai import OpenAIChat, OpenAIResponses

        model = (OpenAIChat if route == "chat" else OpenAIResponses)(id=MODELS[route], base_url=url, api_key="key")
    agent = Agent(model=model, instructions="Be brief.", tools=tools, telemetry=False)

    async def run(prompt):
        return (await agent.arun(prompt)).content

    async def stream(prompt):
        events = agent.arun(prompt, stream=True)
        return "".join([event.content or "" async for event in events if event.event == "RunContent"])

    return run, stream
