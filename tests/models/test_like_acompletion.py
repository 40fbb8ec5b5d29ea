"""Our requests equal the ones that `litellm.acompletion` sends, apart from the differences listed here."""

import json
import re

import pytest

from spanwise import Agent, AgentConfig, File, InputFile, InputText, ToolResultText, ToolUse, models
from tests.models.routes import KEY, service_account
from tests.support.wire import Answer

MODELS = [
    "openai:gpt-4.1-mini",
    "openai:gpt-5.4-mini",
    "openai:o3-mini",
    "openai:unlisted",
    "azure:gpt-4.1-mini",
    "azure:unlisted",
    "openrouter:openai/gpt-4.1-mini",
    "openrouter:anthropic/claude-sonnet-4.5",
    "tributary:some-model",
    "anthropic:claude-haiku-4-5",
    "anthropic:claude-opus-4-6",
    "gemini:gemini-2.5-flash",
    "gemini:gemini-3-flash-preview",
    "vertex:gemini-2.5-flash",
    "vertex:claude-sonnet-4-6",
]
AUTHENTICATION = ("authorization", "api-key", "x-api-key", "x-goog-api-key")


def everywhere(value, change):
    """`value` with `change` applied to each object in it, innermost first."""
    if isinstance(value, list):
        return [everywhere(entry, change) for entry in value]
    return change({name: everywhere(value[name], change) for name in value}) if isinstance(value, dict) else value


def without(*names):
    return lambda fields: {name: value for name, value in fields.items() if name not in names}


def anthropic_differences(body):
    def change(fields):
        # "custom" is a tool's default type.
        if fields.get("type") == "custom":
            del fields["type"]
        # A result's content may be a string or a list, and we always send a list.
        if fields.get("type") == "tool_result" and isinstance(fields["content"], str):
            fields["content"] = [{"type": "text", "text": fields["content"]}]
        # We mark a result for the cache, and litellm the text in it.
        if fields.get("type") == "tool_result":
            fields = without("cache_control")(fields) | {
                "content": everywhere(fields["content"], without("cache_control"))
            }
        return fields

    # litellm gives the answer's format under its older name.
    if "output_format" in body:
        body["output_config"] = {"format": body.pop("output_format")}
    return everywhere(body, change)


def gemini_differences(body):
    def change(fields):
        # Google takes both spellings, and we use that of its own client.
        fields = {re.sub(r"_([a-z])", lambda match: match[1].upper(), name): fields[name] for name in fields}
        # We send a tool's schema whole, where litellm cuts it down to the older dialect.
        if "description" in fields and "name" in fields:
            fields = without("parameters", "parametersJsonSchema")(fields)
        # Google's word for a result is "output", and we send only those call ids that Google made.
        if "name" in fields and fields.keys() & {"response", "args"}:
            fields = without("id")(fields)
            if "response" in fields:
                fields["response"] = list(fields["response"].values())
        return fields

    body = everywhere(body, change)
    # Without a limit we send none, where litellm may send the model's own.
    config = body.pop("generationConfig", {})
    if config.get("maxOutputTokens", 0) > 60_000:
        del config["maxOutputTokens"]
    # Some versions of litellm add Gemini 3's default temperature.
    if config.get("temperature") == 1:
        del config["temperature"]
    return body | {"generationConfig": config}


def comparable(request):
    body = request.body
    if "contents" in body:
        body = gemini_differences(body)
    elif re.search("messages|Predict", request.path):
        body = anthropic_differences(body)
    signed_in = {name: request.headers[name] for name in AUTHENTICATION if name in request.headers}
    # litellm repeats Azure's key and Google's token under a second header.
    if len(signed_in) > 1:
        del signed_in["authorization" if "api-key" in signed_in else "x-api-key"]
    return request.path, signed_in, body


async def add(left: int = 0, right: int = 0):
    """Add two numbers."""
    return left + right


async def scan():
    """Scan the page."""
    return ["Scanned.", File.from_bytes(b"png", "image/png")]


HISTORY = [InputText("Add."), ToolUse("call_a1", "add", "{}"), ToolResultText("call_a1", "zero")]
FILES = [InputFile.from_bytes(b"png", "image/png"), InputFile.from_bytes(b"pdf", "application/pdf"), InputText("Read.")]
# The input, the agent's settings, the model's options, and the server's answers.
CASES = {
    "text": ("Hi", {"config": AgentConfig(max_tokens=50, temperature=0.5)}, {}, ["Hi."]),
    "tools": (HISTORY, {"tools": [add]}, {}, [Answer("So.", "Hm.", "c2ln", [("call_a2", "add", "{}")]), "Done."]),
    "reasoning": ("Hi", {"config": AgentConfig(reasoning_effort="high", max_tokens=3000)}, {}, ["Hi."]),
    "files": (FILES, {}, {}, ["Read."]),
    "file result": ("Scan.", {"tools": [scan]}, {}, [Answer(calls=[("call_a1", "scan", "{}")]), "Done."]),
    "output": ("Hi", {"output": int}, {}, ["1"]),
    "output and tools": ("Hi", {"output": int, "tools": [add]}, {}, ["1"]),
    "options": ("Hi", {}, {"top_p": 0.5, "top_k": 3, "stop": ["END"]}, ["Hi."]),
}


# We put a file inside Claude's tool result, which litellm's format cannot say. The conformance suite covers it.
PAIRS = [(name, case) for name in MODELS for case in CASES if not (":claude" in name and case == "file result")]
NUMBER = {
    "type": "object",
    "properties": {"value": {"type": "integer"}},
    "required": ["value"],
    "additionalProperties": False,
}
NUMBER_FORMAT = {"type": "json_schema", "json_schema": {"name": "final_output", "schema": NUMBER}}


@pytest.mark.parametrize(("name", "case"), PAIRS)
async def test_the_direct_request_equals_acompletions(name, case, server):
    given, settings, options, answers = CASES[case]
    provider, _, model = name.partition(":")
    if provider == "vertex":
        place = {"vertex_project": "test-project", "vertex_location": "us-east5"}
        options = options | place | {"base_url": server.url, "vertex_credentials": service_account(server)}
    else:
        options = options | {
            "base_url": server.url + ("" if provider in ("anthropic", "azure") else "/v1"),
            "api_key": KEY,
        }
    if re.search("o3|gpt-5", name):
        # We leave out what a model does not take, where acompletion raises.
        options = without("top_p", "stop")(options)
    prefix = {"tributary": "openai", "vertex": "vertex_ai"}.get(provider, provider)

    async def requests_of(route, settings, options):
        server.requests.clear()
        server.script(*answers)
        await Agent(models.resolve_model(route, **options), instructions="Be brief.", **settings).run(given)
        return list(map(comparable, server.requests))

    ours = await requests_of(name, settings, options)
    if "output" in settings and "Give your final answer" not in server.requests[0].text:
        # litellm_model prefers a tool for the answer, so litellm is asked for the schema by its own option.
        settings, options = without("output")(settings), options | {"response_format": NUMBER_FORMAT}
    litellms = await requests_of(f"{prefix}/{model}", settings, options)
    assert json.dumps(ours, indent=1, sort_keys=True) == json.dumps(litellms, indent=1, sort_keys=True)
