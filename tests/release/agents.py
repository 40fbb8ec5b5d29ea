"""The agents that recorded the samples. This file runs unchanged on every release."""

from spanwise import Agent, tool
from spanwise.testing import ScriptedModel, call


def results(items):
    return [item.content for item in items if item.type == "tool_result_text"]


def payroll(record, middleware=()):
    """boss > manager > clerk. The clerk makes three payments, and the two large ones need approval."""

    @tool(needs_approval=lambda amount: amount > 100)
    async def pay(to: str, amount: int):
        record(f"pay {to}")
        return f"paid {to}"

    async def note(by: str):
        record(f"note {by}")
        return "noted"

    def agent(name, tools, calls, **options):
        def answer(request):
            return calls if len(request.messages) == 1 else " | ".join(results(request.messages))

        return Agent(ScriptedModel(answer), name=name, tools=[note, *tools], **options)

    payments = [call("pay", to=to, amount=amount) for to, amount in (("ann", 500), ("bob", 900), ("cy", 5))]
    clerk = agent("clerk", [pay], payments)
    manager = agent("manager", [clerk.as_tool()], [call("clerk", input="Pay."), call("note", by="manager")])
    delegation = [call("manager", input="Pay."), call("note", by="boss")]
    return agent("boss", [manager.as_tool()], delegation, middleware=middleware)


def counter(middleware=()):
    """Answers with the number of messages that it was sent."""
    return Agent(ScriptedModel(lambda request: str(len(request.messages))), name="counter", middleware=middleware)


def add(left: int, right: int) -> int:
    """Add two numbers."""
    return left + right


def adder(model, middleware=()):
    return Agent(model, name="adder", tools=[add], middleware=middleware)
