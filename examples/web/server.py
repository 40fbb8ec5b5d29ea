"""A shop's support chat: a React page, and the agent behind it. Run `make web`, and open http://localhost:8000.

The models are scripted, so it needs no key. For real ones, give the agent a list such as
["openai:gpt-5.4-mini", "anthropic:claude-haiku-4-5"].
"""

from pathlib import Path

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles

from spanwise import Agent, ModelFailure, RetryStrategy, configure_tracing, external_tool, tool
from spanwise.models import ModelRequest
from spanwise.service import create_app
from spanwise.testing import Reply, ScriptedModel, call

STORY = (
    "Your tea began on a hillside in the Azores, where it was picked one damp morning in April. It was withered on "
    "long racks, rolled until the leaves gave up their juice, and dried by a machine that is older than anyone who "
    "works there. Then it crossed the sea to Lisbon, waited a week in our warehouse, and left in a small green box. "
    "That is the whole story."
)


@tool(needs_approval=True)
def refund(order: str, euros: int) -> str:
    """Refund an order."""
    return f"Refunded {euros} euros for order {order}."


time_zone = external_tool("time_zone", "Get the time zone of the user's browser.", {"type": "object"})


def backup(request: ModelRequest) -> Reply:
    last = request.messages[-1]
    said = last.content.lower()
    if last.type == "tool_result_text":
        return Reply("All right, I have changed nothing." if last.is_error else f"Done: {last.content}", pace=0.05)
    if "refund" in said:
        return Reply("That needs your approval.", [call("refund", order="A1", euros=25)], pace=0.05)
    if "time zone" in said:
        return Reply(calls=[call("time_zone")])
    if "story" in said:
        return Reply(STORY, pace=0.1)
    if "order" in said:
        return Reply("Order A1 left our warehouse today, and arrives on Friday.", pace=0.05)
    return Reply("I follow a script, so please try one of the suggestions.", pace=0.05)


def unreliable(request: ModelRequest) -> Reply:
    """Breaks off when it is asked where an order is."""
    if "where" in request.messages[-1].content.lower():
        return Reply("I am afraid that your order has been", pace=0.2, error=ModelFailure("model_unavailable"))
    return backup(request)


agent = Agent(
    [ScriptedModel(unreliable, name="unreliable"), ScriptedModel(backup, name="backup")],
    name="support",
    tools=[refund, time_zone],
    # Otherwise the unreliable model would soon be skipped, and there would be no failover to watch.
    retry_strategy=RetryStrategy(cooldown=0),
)

configure_tracing(service_name="web-example")
app = FastAPI()
# A real shop also passes owner=, and an approver= that is not the customer.
app.mount("/agent", create_app(agent, approver="caller", on_disconnect="continue"))
app.mount("/", StaticFiles(directory=Path(__file__).with_name("public"), html=True))
