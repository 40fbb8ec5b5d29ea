"""A wrong option is an error, never ignored."""

import functools

import pytest
from pydantic import BaseModel

from spanwise import Agent, AgentConfig, AgentError, Tool, ToolDef, tool, web_search, with_trace
from spanwise.testing import ScriptedModel, call
from tests.tools.calling import Echoes, pauses, use

ECHO = ToolDef("echo", "", {"type": "object", "properties": {}})


def refund(amount: int, reason: str = ""):
    return "Refunded."


class Refund(BaseModel):
    action: str


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("name", ""),
        ("name", 3),
        ("description", ["Refund."]),
        ("retries", 1.5),
        ("retries", True),
        ("retries", -1),
        ("timeout", "10"),
        ("timeout", True),
        ("timeout", float("nan")),
        ("timeout", 0),
        ("parameters", {"type": "object", "properties": {}}),
        ("need_approval", True),
        ("needs_approval", None),
        ("needs_approval", "never"),
        ("needs_approval", []),
        ("needs_approval", lambda amout=0: amout > 100),
        ("needs_approval", lambda amount, /: amount > 100),
        ("needs_approval", lambda total, **others: total > 100),
    ],
)
def test_a_wrong_option_is_named(option, value):
    with pytest.raises((TypeError, ValueError), match=option):
        tool(**{option: value})(refund)


def test_a_function_that_could_never_be_called_is_refused():
    with pytest.raises(TypeError, match="by name"):
        tool("refund")
    with pytest.raises(TypeError, match="one argument"):
        Tool(name="refund", parameters=Refund, execute=lambda request, other: None)
    with pytest.raises(TypeError, match="named parameters"):
        Tool(name="refund", execute=lambda ctx, /: None)
    with pytest.raises(TypeError, match="named parameters"):
        Tool(name="refund", execute=lambda **anything: None)


async def test_with_parameters_a_rule_takes_the_value_under_its_name_in_execute():
    def guarded(rule):
        return Tool(name="act", parameters=Refund, execute=lambda request: "Done.", needs_approval=rule)

    with pytest.raises(TypeError, match="from: request"):
        guarded(lambda action: action == "delete")
    assert await pauses([guarded(lambda request: request.action == "delete")], call("act", action="delete"))


@pytest.mark.parametrize(
    "rule",
    [
        lambda amount, limit=100: amount > limit,
        lambda **arguments: arguments["amount"] > 100,
        functools.partial(lambda limit, amount: amount > limit, limit=100),
    ],
)
async def test_a_rule_may_have_values_of_its_own(rule):
    guarded = [tool(needs_approval=rule)(refund)]
    assert await pauses(guarded, call("refund", amount=101)) and not await pauses(guarded, call("refund", amount=100))


@pytest.mark.parametrize(
    ("attribute", "value"),
    [
        ("needs_aproval", True),
        ("need_approval", lambda self, name, arguments: True),
        ("needsApproval", True),
        ("requires_approval", True),
        ("approval_required", True),
        ("needs_approval", None),
        ("needs_approval", set()),
        ("needs_approval", lambda self, name: True),
        ("needs_approval", lambda self, arguments, name: name == "echo"),
        ("needs_approval", lambda self, ctx, tool: tool == "echo"),
        ("needs_approval", property(lambda self: self.no_such_setting)),
    ],
)
async def test_a_toolset_with_a_broken_guard_never_runs(attribute, value):
    toolset = type("Guarded", (Echoes,), {attribute: value})(ECHO)
    with pytest.raises((TypeError, AttributeError, AgentError), match=r"needs_approval|no_such_setting"):
        await use([toolset], call("echo"))
    assert not toolset.calls


async def test_a_toolset_may_have_other_attributes_about_approval():
    class Invoices(Echoes):
        approvals = approve_invoice = None

    class Guarded(Echoes):
        needs_approval_for = ("echo",)

        async def needs_approval(self, name, arguments):
            return name in self.needs_approval_for

    assert not await pauses([Invoices(ECHO)], call("echo")) and await pauses([Guarded(ECHO)], call("echo"))


async def test_a_rule_that_is_set_later_is_the_one_in_force():
    guarded = tool(needs_approval=lambda reason: reason == "fraud")(refund)
    guarded.needs_approval = lambda amount: amount > 100
    assert await pauses([guarded], call("refund", amount=101))


@pytest.mark.parametrize("choice", ["required", "web_search"])
def test_a_providers_tool_cannot_be_forced(choice):
    with pytest.raises(ValueError, match="a tool that the provider runs, such as web_search, cannot be forced"):
        Agent(ScriptedModel(), tools=[web_search()], config=AgentConfig(tool_choice=choice))


@pytest.mark.parametrize(
    "wrap", [lambda one: functools.partial(one, shop="eu"), functools.cache, with_trace("refund"), tool(name="other")]
)
def test_a_tool_that_is_wrapped_again_is_refused_for_that_reason(wrap):
    @tool(needs_approval=True)
    def refund(order: str, shop: str = "main"):
        return "Refunded."

    with pytest.raises(TypeError, match=r"refund is a tool already.*apply @tool last"):
        Agent(ScriptedModel(), tools=[wrap(refund)])
