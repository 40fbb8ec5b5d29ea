"""A support desk: triage hands the conversation to a specialist, and large refunds wait for a supervisor."""

from dataclasses import dataclass

from spanwise import Agent, Approve, Conversation, DiskStore, RunContext, ToolError, configure_tracing, tool

MODEL = "openai:gpt-5.4-mini"
ORDERS = {"ada": {"A1": 250, "A2": 30}}


@dataclass
class Customer:
    name: str
    is_verified: bool


@tool
def my_orders(ctx: RunContext[Customer]) -> dict[str, int]:
    """List the customer's orders, with their prices in euros."""
    return ORDERS[ctx.deps.name]


@tool(enabled=lambda ctx: ctx.deps.is_verified, needs_approval=lambda euros: euros > 100)
def refund(ctx: RunContext[Customer], order: str, euros: int) -> str:
    """Refund an order, in whole or in part."""
    if euros > ORDERS[ctx.deps.name].get(order, 0):
        raise ToolError(f"Order {order} did not cost that much.")
    return f"Refunded {euros} euros."


billing: Agent[str, Customer] = Agent(
    MODEL,
    name="billing",
    description="Handles payments and refunds.",
    deps_type=Customer,
    tools=[my_orders, refund],
    handoffs=lambda: [triage],
)
tech = Agent(MODEL, name="tech", description="Helps with faults in our products.")
triage: Agent[str, Customer] = Agent(
    MODEL,
    name="triage",
    instructions=lambda ctx: f"Find out what {ctx.deps.name} needs, and hand them to the right specialist.",
    deps_type=Customer,
    handoffs=[billing, tech],
    middleware=[Conversation(DiskStore("desk-data"))],
)

configure_tracing(capture_content=True)
ada = Customer("ada", is_verified=True)
result = triage.run_sync("Order A1 arrived broken. Please refund it.", deps=ada, conversation_id="ticket-1")
while result.pending:
    print("A supervisor approves:", *(f"{call.name} {call.content}" for call in result.pending))
    decisions = {call.tool_use_id: Approve(by="supervisor") for call in result.pending}
    result = triage.run_sync(deps=ada, conversation_id="ticket-1", approvals=decisions)
print(f"{result.agent}: {result.output}")

# The conversation stays with the specialist.
result = triage.run_sync("When will I have the money?", deps=ada, conversation_id="ticket-1")
print(f"{result.agent}: {result.output}")
