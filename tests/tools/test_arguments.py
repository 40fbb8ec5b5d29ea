import json
import random
from dataclasses import dataclass, field
from typing import Any

import pytest
from pydantic import BaseModel, Field

from spanwise import Agent, Tool, ToolDef, ToolUse, tool
from spanwise.testing import ScriptedModel, call
from tests.tools.calling import Echoes, pauses, use


class Node(BaseModel):
    label: str
    children: list["Node"] = []


def plant(
    tree: Node | None = None,
    sizes: dict[str, list[int]] | None = None,
    pair: tuple[str, list[int]] | None = None,
    either: str | list[str] = "",
    anything: Any = None,
):
    return {"tree": tree, "sizes": sizes, "pair": pair, "either": either, "anything": anything}


def as_function():
    return tool(plant)


def as_toolset():
    return Echoes(tool(plant).definition)


def random_tree(rng, depth=0):
    children = [random_tree(rng, depth + 1) for _ in range(rng.randrange(3 - depth))]
    return {"label": rng.choice(["[1]", '{"a": 1}', "null", "é"]), "children": children}


def quote_some(rng, value):
    if isinstance(value, dict):
        value = {key: quote_some(rng, part) for key, part in value.items()}
    elif isinstance(value, list):
        value = [quote_some(rng, part) for part in value]
    else:
        return value
    return json.dumps(value, indent=rng.choice([None, 1])) if rng.random() < 0.5 else value


@pytest.mark.parametrize("make", [as_function, as_toolset])
async def test_quoted_lists_and_objects_run_and_real_strings_stay_strings(make):
    rng = random.Random(1)
    meant, calls = [], []
    for number in range(60):
        clear = {"tree": random_tree(rng), "sizes": {"a": [1, 2**70]}, "pair": ["[2]", [3]]}
        doubtful = {"either": '["a"]', "anything": '{"a": "[1]"}'}
        sent = json.dumps({name: quote_some(rng, value) for name, value in clear.items()} | doubtful)
        calls.append(ToolUse(str(number), "plant", json.dumps(sent) if number % 5 == 0 else sent))
        meant.append(clear | doubtful)
    assert [json.loads(item.content) for item in await use([make()], *calls)] == meant


async def test_a_quoted_value_is_still_validated():
    wrong = [call("plant", sizes='{"a": ["x"]}'), call("plant", sizes="[1]"), call("plant", sizes="{cut")]
    found = await use([plant], *wrong, call("plant", sizes="null"))
    assert [item.is_error for item in found] == [True, True, True, False] and "sizes.a.0" in found[0].content


async def test_parameters_and_output_types_take_quoted_values_too():
    total = Tool(name="total", parameters=list[int], execute=lambda numbers: sum(numbers))
    assert (await use([total], call("total", value="[1, 2]")))[0].content == "3"
    model = ScriptedModel([call("final_output", label="a", children='[{"label": "b"}]')])
    assert (await Agent(model, output=Node).run("Go.")).output.children == [Node(label="b")]


async def test_a_toolsets_rule_sees_what_the_tool_would_get():
    toolset = as_toolset()
    toolset.needs_approval = lambda name, arguments: arguments["sizes"] == {"a": [1]}
    assert await pauses([toolset], call("plant", sizes='{"a": [1]}'))


@pytest.mark.parametrize(
    "odd", [{"$ref": "#/missing"}, {"$ref": "other.json"}, {"$ref": "#/properties/x"}, {"type": 3}, None, True, []]
)
async def test_an_odd_toolset_schema_changes_nothing(odd):
    toolset = Echoes(ToolDef("echo", "", {"type": "object", "properties": {"x": odd}}))
    await use([toolset], call("echo", x="[1]"))
    assert toolset.calls == [{"x": "[1]"}]


@dataclass(eq=False)
class Basket:
    items: list[str] = field(default_factory=list)


class Order(BaseModel):
    basket: Basket = Basket()


UNSET, EMPTY_BASKET, EMPTY_ORDER = object(), Basket(), Order()


@pytest.mark.filterwarnings("ignore:Default value")
async def test_no_call_sees_what_another_did_to_a_default():
    async def add(
        plain: list[str] = [],  # noqa: B006
        described: list[str] = Field([]),  # noqa: B008
        basket: Basket = EMPTY_BASKET,
        order: Order = EMPTY_ORDER,
        marker: Any = UNSET,
    ):
        lists = [plain, described, basket.items, order.basket.items]
        for one in lists:
            one.append("x")
        return marker is UNSET and [len(one) for one in lists]

    found = await use([add], call("add"), call("add"), call("add", order={}), call("add", order={}))
    assert [item.content for item in found] == ["[1,1,1,1]"] * 4


@pytest.mark.parametrize("subject", [tool(plant), Tool(name="plant", parameters=Node, execute=lambda node: node)])
def test_each_parse_gives_new_values(subject):
    text = '{"label": "a"}' if "label" in subject.definition.parameters["properties"] else '{"tree": {"label": "a"}}'
    first, second = (one if isinstance(one, Node) else one["tree"] for one in map(subject.parse, [text, text]))
    first.children.append(Node(label="b"))
    assert second.children == []
