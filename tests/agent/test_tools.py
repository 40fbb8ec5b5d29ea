import asyncio
import functools
import threading
from datetime import date
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from spanwise import Agent, File, ModelOutput, RunContext, Tool, ToolDef, ToolError, ToolUse, tool
from spanwise.testing import ScriptedModel, call
from tests.support.checks import assert_sendable, forever, results
from tests.support.server import eventually


async def use(tools, *calls, **options):
    """The result items that the model gets back for one turn of calls."""
    model = ScriptedModel([list(calls), "Done."])
    result = await Agent(model, tools=tools).run("Go.", **options)
    assert_sendable(result.history)
    return [item for item in model.requests[-1].messages if item.type.startswith("tool_result")]


class Point(BaseModel):
    x: int
    y: int = 0


def test_the_schema_comes_from_types_and_docstring():
    @tool
    def book(ctx: RunContext[str], day: date, seats: Annotated[int, Field(ge=1)] = 1, json: Literal["a", "b"] = "a"):
        """Book a table.

        Args:
            day: When to come.
        """

    assert book.definition == ToolDef(
        "book",
        "Book a table.",
        {
            "type": "object",
            "additionalProperties": False,
            "required": ["day"],
            "properties": {
                "day": {"type": "string", "format": "date", "description": "When to come."},
                "seats": {"type": "integer", "minimum": 1, "default": 1},
                "json": {"type": "string", "enum": ["a", "b"], "default": "a"},
            },
        },
    )


async def test_arguments_arrive_typed_with_the_context():
    def move(ctx: RunContext[str], to: Point, day: date, speed: int = Field(3, gt=0)):
        return [ctx.deps, ctx.tool_use_id, to.x + to.y, day.year, speed]

    (result,) = await use([move], ToolUse("c1", "move", '{"to": {"x": "2"}, "day": "2027-01-02"}'), deps="ada")
    assert result.content == '["ada","c1",2,2027,3]'


async def test_parameters_may_be_any_type_or_none():
    tools = [
        Tool(name="point", description="", parameters=Point, execute=lambda point: point.x),
        Tool(name="echo", description="", parameters=str, execute=lambda text, ctx: text + ctx.deps),
        Tool(name="total", description="", parameters=list[int], execute=lambda numbers: sum(numbers)),
        Tool(name="ping", description="", execute=lambda: "pong"),
    ]
    calls = [call("point", x=4), call("echo", value="hi"), call("total", value=[1, 2])]
    found = await use(tools, *calls, ToolUse("a", "ping", ""), ToolUse("b", "ping", "null"), deps="!")
    assert results(found) == ["4", "hi!", "3", "pong", "pong"]


async def test_methods_and_partials_hide_what_they_bind():
    class Counter:
        async def bump(self, by: int):
            return by + 1

    def lookup(tenant: str, key: str):
        return f"{tenant}/{key}"

    tools = [Counter().bump, functools.partial(lookup, tenant="acme")]
    found = await use(tools, call("bump", by=1), call("lookup", key="k"), call("lookup", key="k", tenant="other"))
    assert results(found)[:2] == ["2", "acme/k"] and found[2].is_error


@pytest.mark.parametrize(
    ("bad_call", "expected"),
    [
        (call("halve", number="many"), "number: Input should be a valid integer"),
        (call("halve"), "number: Field required"),
        (call("halve", number=1, more=2), "more: Extra inputs"),
        (ToolUse("c", "halve", '{"number": '), "Invalid JSON"),
        (ToolUse("c", "halve", "[" * 100_000), "Invalid JSON"),
        (call("double", number=1), "no tool named 'double'. The tools are: halve"),
    ],
    ids=["type", "missing", "extra", "cut", "deep", "unknown"],
)
async def test_invalid_calls_never_reach_the_function(bad_call, expected):
    reached = []

    def halve(number: int):
        reached.append(number)

    (result,) = await use([halve], bad_call)
    assert result.is_error and expected in result.content and not reached


@pytest.mark.parametrize("error", [KeyError, SystemExit, StopIteration, TimeoutError, asyncio.CancelledError])
async def test_the_model_sees_only_the_type_of_an_exception(error, caplog):
    def leak():
        raise error("password=hunter2")

    (result,) = await use([leak], call("leak"))
    assert result.is_error and "hunter2" not in result.content and result.content.startswith("The tool failed with")
    assert "hunter2" in caplog.text


async def test_retries_skip_deliberate_errors(spans):
    tries = []

    @tool(retries=2)
    async def flaky(deliberate: bool):
        tries.append(deliberate)
        if deliberate:
            raise ToolError("No such city.")
        if tries.count(False) < 3:
            raise ConnectionError
        return "ok"

    found = await use([flaky], call("flaky", deliberate=False), call("flaky", deliberate=True))
    assert [(item.content, item.is_error) for item in found] == [("ok", False), ("No such city.", True)]
    assert sorted(tries) == [False, False, False, True]
    recovered = spans.named("execute_tool")[0]
    assert [event.name for event in recovered.events] == ["spanwise.tool.retry"] * 2 and recovered.status.is_ok


async def test_a_timed_out_tool_is_retried_only_if_it_has_stopped():
    tries, stopped = [], threading.Event()

    @tool(timeout=0.05, retries=1)
    async def waits():
        tries.append("async")
        await forever()

    @tool(timeout=0.05, retries=1)
    def blocks(ctx: RunContext):
        tries.append("sync")
        while not ctx.cancelled:
            stopped.wait(0.01)
        stopped.set()

    found = await use([waits, blocks], call("waits"), call("blocks"))
    assert all(item.is_error and "outcome is unknown" in item.content for item in found)
    await eventually(stopped.is_set)
    assert sorted(tries) == ["async", "async", "sync"]


async def test_calls_run_at_once_and_results_keep_call_order():
    together = threading.Barrier(100, timeout=30)

    def meet(number: int):
        together.wait()
        return number

    found = await use([meet], *(call("meet", number=number) for number in range(100)))
    assert results(found) == [str(number) for number in range(100)]


async def test_what_a_tool_may_return():
    picture = File("image/png", "https://example.com/a.png")
    values = [Point(x=1), {"day": date(2027, 1, 2)}, None, "bad \udc80 name", ["look", picture], object()]

    async def give(index: int):
        return values[index]

    found = await use([give], *(call("give", index=index) for index in range(len(values))))
    expected = ['{"x":1,"y":0}', '{"day":"2027-01-02"}', "null", "bad ? name", "look", picture.content]
    assert [item.content for item in found[:-1]] == expected
    assert found[-2].type == "tool_result_file" and found[-1].content.startswith("The call ran")


async def test_model_output_ends_the_run():
    async def report(ids: list[int]):
        return ModelOutput(ids)

    result = await Agent(ScriptedModel([call("report", ids=[1, 2])]), tools=[report]).run("Go.")
    assert (result.output, result.output_text, result.finish_reason) == ([1, 2], "[1,2]", "tool_output")
    assert_sendable(result.history)


def test_mistakes_in_a_definition_are_named():
    def named(name):
        return Tool(name=name, execute=lambda: None)

    with pytest.raises(ValueError, match=r"'a\.b' and 'a/b'"):
        Agent(ScriptedModel(), tools=[named("a.b"), named("a/b")])
    with pytest.raises(TypeError, match="named parameters"):
        Tool(name="any", execute=lambda *values: None)
    with pytest.raises(TypeError, match="as_tool"):
        Agent(ScriptedModel(), tools=[Agent(ScriptedModel())])
    with pytest.raises(TypeError, match="by name, from: amount"):
        Tool(name="pay", execute=lambda amount: None, needs_approval=lambda arguments: True)
    assert (
        len(Agent(ScriptedModel(), tools=[named("天気"), named("時間"), named("x" * 99), named("x" * 98)]).tools) == 4
    )


async def test_a_toolset_is_opened_once_for_overlapping_runs():
    log = []

    class Echoes:
        async def open(self):
            log.append("open")

        async def close(self):
            log.append("close")

        async def list_tools(self):
            return [ToolDef("echo", "", {"type": "object", "properties": {}})]

        async def call_tool(self, name, arguments):
            await asyncio.sleep(0.01)
            return arguments

    toolset = Echoes()
    found = await asyncio.gather(*(use([toolset], call("echo", n=n)) for n in range(3)))
    assert [results(items) for items in found] == [['{"n":0}'], ['{"n":1}'], ['{"n":2}']]
    assert log == ["open", "close"]
    async with Agent(ScriptedModel(lambda request: "Hi."), tools=[toolset]) as agent:
        await agent.run("One.")
        await agent.run("Two.")
        assert log[2:] == ["open"]
    assert log[2:] == ["open", "close"]
