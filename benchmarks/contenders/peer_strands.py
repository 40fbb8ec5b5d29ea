from strands import Agent, tool
from strands.agent.conversation_manager import NullConversationManager

from benchmarks.contenders import MODELS


def build(route, url, tools):
    # A client is shared where one can be given, since by default its models build one for every request.
    if route == "anthropic":
        from strands.models.anthropic import AnthropicModel

        model = AnthropicModel(client_args={"base_url": url, "api_key": "key"}, model_id=MODELS[route], max_tokens=1024)
    elif route == "gemini":
        from google import genai
        from strands.models.gemini import GeminiModel

        model = GeminiModel(client=genai.Client(api_key="key", http_options={"base_url": url}), model_id=MODELS[route])
    else:
        from openai import AsyncOpenAI

        if route == "chat":
            from strands.models.openai import OpenAIModel as Model
        else:
            from strands.models.openai_responses import OpenAIResponsesModel as Model

        model = Model(client=AsyncOpenAI(base_url=url, api_key="key"), model_id=MODELS[route])
    wrapped = list(map(tool, tools))

    def agent():
        """It holds one conversation, so each run needs its own."""
        keep_all = NullConversationManager()
        return Agent(
            model, system_prompt="Be brief.", tools=wrapped, callback_handler=None, conversation_manager=keep_all
        )

    async def run(prompt):
        return str(await agent().invoke_async(prompt))

    async def stream(prompt):
        return "".join([event["data"] async for event in agent().stream_async(prompt) if "data" in event])

    return run, stream
