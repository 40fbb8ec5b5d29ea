"""The floor for litellm_model: a span for each step, with no validation and no retries."""

import json

import litellm
from opentelemetry import trace

from benchmarks.contenders import MODELS

PARAMETERS = {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]}


def build(route, url, tools):
    (lookup,) = tools
    span = trace.get_tracer("bare").start_as_current_span
    options = {"model": f"openai/{MODELS[route]}", "api_base": url, "api_key": "key", "max_retries": 0}
    options |= {"stream": True, "stream_options": {"include_usage": True}}
    options["tools"] = [{"type": "function", "function": {"name": "lookup", "parameters": PARAMETERS}}]

    def add(messages, **message):
        with span("message"):
            messages.append(message)

    async def run(prompt):
        with span("agent"):
            messages = [{"role": "system", "content": "Be brief."}]
            add(messages, role="user", content=prompt)
            while True:
                with span("chat"):
                    chunks = await litellm.acompletion(messages=messages, **options)
                    deltas = [chunk.choices[0].delta async for chunk in chunks if chunk.choices]
                pieces = [piece for delta in deltas for piece in delta.tool_calls or ()]
                if not pieces:
                    add(messages, role="assistant", content="".join(delta.content or "" for delta in deltas))
                    return messages[-1]["content"]
                function = {"name": "lookup", "arguments": "".join(piece.function.arguments or "" for piece in pieces)}
                add(
                    messages,
                    role="assistant",
                    tool_calls=[{"id": pieces[0].id, "type": "function", "function": function}],
                )
                with span("tool"):
                    result = await lookup(**json.loads(function["arguments"]))
                add(messages, role="tool", tool_call_id=pieces[0].id, content=result)

    return run, run
