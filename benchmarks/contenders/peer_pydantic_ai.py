from pydantic_ai import Agent, UsageLimits

from benchmarks.contenders import MODELS


def build(route, url, tools):
    if route == "anthropic":
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        model = AnthropicModel(MODELS[route], provider=AnthropicProvider(base_url=url, api_key="key"))
    elif route == "gemini":
        from pydantic_ai.models.google import GoogleModel
        from pydantic_ai.providers.google import GoogleProvider

        model = GoogleModel(MODELS[route], provider=GoogleProvider(base_url=url, api_key="key"))
    else:
        from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
        from pydantic_ai.providers.openai import OpenAIProvider

        model_class = OpenAIChatModel if route == "chat" else OpenAIResponsesModel
        model = model_class(MODELS[route], provider=OpenAIProvider(base_url=url, api_key="key"))
    from pydantic_ai.models.instrumented import InstrumentationSettings

    Agent.instrument_all(InstrumentationSettings(include_content=False))
    # On a busy machine, 500 runs at once outlast its 5 s for connecting.
    agent = Agent(model, instructions="Be brief.", tools=tools, model_settings={"timeout": 600})
    limits = UsageLimits(request_limit=200)

    async def run(prompt):
        return (await agent.run(prompt, usage_limits=limits)).output

    async def stream(prompt):
        async with agent.run_stream(prompt, usage_limits=limits) as result:
            return "".join([text async for text in result.stream_text(delta=True, debounce_by=None)])

    return run, stream
