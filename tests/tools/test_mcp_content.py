"""Whatever an MCP server returns or lists, the model gets all that it can take, once."""

import base64
import json

import pytest
from mcp import types
from mcp.server import MCPServer, Server
from pydantic import BaseModel

from spanwise import Agent, McpTools, models
from spanwise.testing import ScriptedModel, call
from tests.support.checks import results
from tests.tools.calling import use
from tests.tools.mcp_servers import Site, serving


def encoded(data):
    return base64.b64encode(data).decode()


def text(value):
    return {"type": "text", "text": value}


def blob(data, kind=None):
    return {"type": "resource", "resource": {"uri": "file:///out", "blob": encoded(data), "mimeType": kind}}


def image(data, kind="image/png"):
    return {"type": "image", "data": data, "mimeType": kind}


def returning(*answers):
    """A server whose tool gives the answer with that number. It declares an output schema that none of them fits."""

    async def list_tools(ctx, params):
        output = {"type": "object", "required": ["never"]}
        return types.ListToolsResult(
            tools=[types.Tool(name="work", input_schema={"type": "object"}, output_schema=output)]
        )

    async def call_tool(ctx, params):
        return types.CallToolResult.model_validate(answers[params.arguments["number"]])

    return Server("tests", on_list_tools=list_tools, on_call_tool=call_tool)


FILES = [
    (image(encoded(b"BM.."), "image/bmp"), "image/bmp, 4 bytes"),
    (blob(b"PK\3\4", "application/zip"), "file:///out, application/zip"),
    ({"type": "audio", "data": encoded(b"RIFF"), "mimeType": "audio/wav"}, "audio/wav"),
    (blob(b"\0\1"), "unknown type"),
    (image("not base64!"), "not valid base64"),
    (image("é"), "not valid base64"),
    (image(""), "0 bytes"),
    (blob(b"caf\xe9", "text/csv"), "text/csv, 4 bytes"),
    (blob(b"caf\xe9", "text/csv; charset=latin-1"), "café"),
    (blob(b"a", "text/csv; charset=nonsense"), "text/csv, 1 bytes"),
    (blob(b'\xef\xbb\xbf{"a": 1}', "Application/JSON"), '\n{"a": 1}'),
    ({"type": "resource_link", "uri": "file:///big", "name": "big"}, "file:///big"),
]


@pytest.mark.parametrize("sessions", [True, False])
async def test_a_file_that_not_every_model_takes_becomes_a_line(sessions, server):
    answers = [{"content": [text("Exported."), block]} for block, _ in FILES]
    async with serving(Site(returning(*answers), sessions=sessions)) as url:
        calls = [call("work", number=number) for number in range(len(FILES))]
        first = await Agent(ScriptedModel([calls, "Done."]), tools=[McpTools(url)]).run("Go.")
    for found, (_, expected) in zip(results(first.history), FILES, strict=True):
        assert found.startswith("Exported.\n") and expected in found
    server.script("Sent.")
    model = models.chat_completions_model("any", base_url=server.url)
    assert (await Agent(model).run([*first.history, {"type": "input_text", "content": "More."}])).output == "Sent."


async def test_images_and_pdfs_stay_files_except_in_an_error():
    blocks = [text("Look."), image("cG\n5n", "image/JPG"), blob(b"%PDF", "application/pdf")]
    async with serving(Site(returning({"content": blocks}, {"content": blocks, "isError": True}))) as url:
        *found, failed = await use([McpTools(url)], call("work", number=0), call("work", number=1))
    assert [item.content for item in found] == [
        "Look.",
        "data:image/jpeg;base64,cG5n",
        "data:application/pdf;base64,JVBERg==",
    ]
    assert failed.is_error and "Look." in failed.content and "application/pdf" in failed.content


@pytest.mark.parametrize("sessions", [True, False])
async def test_a_block_that_breaks_the_protocol_costs_nothing(sessions):
    site = Site(sessions=sessions)
    odd = [{"type": "video", "data": "AAAA"}, {"type": "image"}, {"type": "text", "text": 5}, "bare", None]
    async with serving(site) as url, Agent(ScriptedModel(), tools=[toolset := McpTools(url)]):
        site.answer("tools/call", {"content": [text("Saved."), *odd]})
        (found,) = await use([toolset], call("work"))
        assert not found.is_error and found.content.startswith("Saved.\n") and found.content.count("\n") == len(odd)
        site.answer("tools/call", {"structuredContent": [1, 2]})
        assert results(await use([toolset], call("work"))) == ["[1,2]"]


async def test_structured_content_arrives_once():
    rows = {"rows": [{"id": 1}, {"id": 2}]}
    compact, pretty = json.dumps(rows, separators=(",", ":")), json.dumps(rows, indent=2)
    cases = [
        ([text("2 rows.")], f"2 rows.\n{compact}"),
        ([], compact),
        ([text(pretty)], pretty),
        ([text("2 rows."), text(pretty)], f"2 rows.\n{pretty}"),
        ([text(f"Found:\n```json\n{pretty}\n```")], f"Found:\n```json\n{pretty}\n```"),
        ([text('{"rows": 2}')], f'{{"rows": 2}}\n{compact}'),
    ]
    answers = [
        {"content": blocks, "structuredContent": rows, "isError": failed}
        for failed in (False, True)
        for blocks, _ in cases
    ]
    async with serving(Site(returning(*answers))) as url:
        found = await use([McpTools(url)], *(call("work", number=number) for number in range(len(answers))))
    assert [(item.content, item.is_error) for item in found] == [
        (expected, failed) for failed in (False, True) for _, expected in cases
    ]


class Row(BaseModel):
    id: int


async def test_the_official_servers_own_wrapping_is_not_repeated():
    server = MCPServer("tests", log_level="ERROR")
    values = [("4242", str), (4242, int), (["4242", "b"], list[str]), ([Row(id=4242)], list[Row]), (Row(id=4242), Row)]

    def constant(value, kind):
        def give() -> kind:
            return value

        return give

    for number, (value, kind) in enumerate(values):
        server.add_tool(constant(value, kind), name=f"give_{number}")
    async with serving(Site(server)) as url:
        found = await use([McpTools(url)], *(call(f"give_{number}") for number in range(len(values))))
    assert [item.content.count("4242") for item in found] == [1] * len(values)


@pytest.mark.parametrize("sessions", [True, False])
async def test_one_badly_listed_tool_does_not_cost_the_others(sessions, caplog):
    site = Site(sessions=sessions)
    schema = {"type": "object"}
    usable = [
        {"name": "work", "inputSchema": schema},
        {"name": "bare"},
        {"name": "nulls", "description": 5, "inputSchema": {"properties": None, "required": None}, "outputSchema": []},
        {"name": "any", "inputSchema": schema | {"properties": {"x": True}}},
        {"name": "a.b", "inputSchema": schema},
    ]
    unusable = [
        {"name": "work", "inputSchema": schema},
        {"name": "a/b", "inputSchema": schema},
        {"name": "array", "inputSchema": {"type": "array"}},
        {"name": "flag", "inputSchema": schema | {"required": True}},
        {"name": "short", "inputSchema": schema | {"properties": {"x": "string"}}},
        {"inputSchema": schema},
        None,
    ]
    site.answer("tools/list", {"tools": usable + unusable})
    model = ScriptedModel([call("work", number=1), "Done."])
    async with serving(site) as url:
        assert results((await Agent(model, tools=[McpTools(url)]).run("Go.")).history) == ["1"]
    assert [tool.name for tool in model.requests[0].tools] == [tool["name"] for tool in usable]
    assert "'array' is left out" in caplog.text and "'a/b' is left out" in caplog.text
