"""What a run leaves when it fails is enough for the next one to go on, and uses up nothing that the user gave."""

import pytest
from pydantic import BaseModel, ConfigDict, Field, computed_field

from spanwise import (
    Agent,
    AgentConfig,
    ApprovalError,
    Conversation,
    MemoryStore,
    ModelOutput,
    OutputError,
    RetryStrategy,
    ToolError,
    tool,
)
from spanwise.testing import ScriptedModel, call
from tests.agent.test_durable import JOB


class Drink(BaseModel):
    name: str


def no_coffee(ctx, output):
    if "coffee" in str(output):
        raise ToolError("We sell no coffee.")


@pytest.mark.parametrize("options", [{}, {"conversation_id": "c"}, JOB])
@pytest.mark.parametrize("output", [None, Drink])
async def test_after_too_many_invalid_answers_the_model_reads_why_and_has_its_repairs_again(output, options):
    names = ["coffee"] * 3 + ["tea"]
    model = ScriptedModel([call("final_output", name=name) for name in names] if output else names)
    agent = Agent(
        model,
        output=output,
        validate=no_coffee,
        retry_strategy=RetryStrategy(output_repairs=1),
        middleware=[Conversation(MemoryStore())],
    )
    with pytest.raises(OutputError, match="2 invalid answers") as failed:
        await agent.run("A drink?", **options)
    result = await agent.run(() if options else failed.value.history, **options)
    assert "tea" in result.output_text
    assert "We sell no coffee." in model.requests[2].messages[-1].content


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("obstacle", ["enabled raises", "tool_choice"])
async def test_an_approval_is_not_used_up_while_its_tool_is_unavailable(obstacle, nested):
    paid, outage = [], []

    def is_allowed(ctx):
        if outage:
            raise ConnectionError
        return True

    @tool(needs_approval=True, enabled=True if nested else is_allowed)
    async def refund():
        paid.append(True)

    conversations = Conversation(MemoryStore())
    agent = Agent(ScriptedModel([call("refund"), "Done."]), name="clerk", tools=[refund])
    if nested:
        agent = Agent(ScriptedModel([call("clerk", input="Go."), "Done."]), tools=[agent.as_tool(enabled=is_allowed)])
    agent = agent.with_middleware(conversations)
    approvals = {(await agent.run("Refund me.", conversation_id="c")).pending[0].tool_use_id: True}

    outage += [True] * (obstacle == "enabled raises")
    config = None if outage else AgentConfig(tool_choice="none")
    with pytest.raises(ApprovalError, match="disabled or gone"):
        await agent.run(conversation_id="c", approvals=approvals, config=config)
    assert not paid and await conversations.pending("c")
    outage.clear()
    assert (await agent.run(conversation_id="c", approvals=approvals)).output == "Done."
    assert paid == [True]


class Renamed(BaseModel):
    order_id: str = Field(serialization_alias="orderId")


class Computed(BaseModel):
    model_config = ConfigDict(extra="forbid")
    net: int

    @computed_field
    def gross(self) -> int:
        return self.net * 2


class Excluded(BaseModel):
    secret: str = Field(exclude=True)


def finishing_with(value):
    finish = tool(name="finish")(lambda: ModelOutput(value))
    model = ScriptedModel([call("finish")])
    return Agent(model, tools=[finish], output=type(value), middleware=[Conversation(MemoryStore())])


@pytest.mark.parametrize("value", [Renamed(order_id="A1"), Computed(net=1)])
async def test_a_tools_output_is_read_back_although_its_json_differs_from_its_fields(value):
    agent = finishing_with(value)
    assert [(await agent.run("Go.", **JOB)).output for _ in range(2)] == [value] * 2


async def test_an_output_that_its_type_keeps_out_of_json_is_a_clear_error_when_it_is_read_back():
    agent = finishing_with(Excluded(secret="x"))
    await agent.run("Go.", **JOB)
    with pytest.raises(OutputError, match="stored output does not fit output=: secret"):
        await agent.run("Go.", **JOB)
