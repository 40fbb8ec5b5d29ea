from benchmarks.contenders import MODELS
from spanwise import Agent, AgentConfig, models

ROUTES = {
    "chat_completions": (models.chat_completions_model, MODELS["chat"]),
    "openai": (models.openai_model, MODELS["chat"]),
    "openai_responses": (models.openai_model, f"responses/{MODELS['responses']}"),
    "anthropic": (models.anthropic_model, MODELS["anthropic"]),
    "gemini": (models.gemini_model, MODELS["gemini"]),
    "litellm": (models.litellm_model, f"openai/{MODELS['chat']}"),
}


def build(route, url, tools):
    factory, name = ROUTES[route]
    model = factory(name, base_url=url, api_key="key")
    agent = Agent(model, instructions="Be brief.", tools=tools, config=AgentConfig(max_turns=200))

    async def run(prompt):
        return (await agent.run(prompt)).output

    async def stream(prompt):
        return "".join([event.delta async for event in agent.stream(prompt) if event.type == "delta_output_text"])

    return run, stream
