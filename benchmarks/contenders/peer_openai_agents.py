from agents import (
    Agent,
    OpenAIChatCompletionsModel,
    OpenAIResponsesModel,
    RunConfig,
    Runner,
    function_tool,
    set_trace_processors,
)
from openai import AsyncOpenAI
from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor

from benchmarks.contenders import MODELS


def build(route, url, tools):
    # The default processor uploads traces to OpenAI.
    set_trace_processors([])
    OpenAIAgentsInstrumentor().instrument()
    model_class = OpenAIChatCompletionsModel if route == "chat" else OpenAIResponsesModel
    model = model_class(MODELS[route], AsyncOpenAI(base_url=url, api_key="key"))
    agent = Agent("agent", instructions="Be brief.", model=model, tools=list(map(function_tool, tools)))
    options = {"max_turns": 200, "run_config": RunConfig(trace_include_sensitive_data=False)}

    async def run(prompt):
        return (await Runner.run(agent, prompt, **options)).final_output

    async def stream(prompt):
        events = Runner.run_streamed(agent, prompt, **options).stream_events()
        raw = [event.data async for event in events if event.type == "raw_response_event"]
        return "".join(event.delta for event in raw if event.type == "response.output_text.delta")

    return run, stream
