"""Type checkers must report each line that is marked as wrong, and no other."""

from dataclasses import dataclass
from functools import partial
from typing import assert_type

from spanwise import Agent, MemoryStore, RunContext, external_tool, file_tools, tool, web_search


@dataclass
class Shop:
    name: str


class Branch(Shop):
    def describe(self) -> str:
        return self.name


@dataclass
class Bank:
    code: int


@tool
def stock(ctx: RunContext[Shop], product: str) -> int:
    return len(ctx.deps.name + product)


@tool(retries=1)
async def balance(account: str, ctx: RunContext[Bank]) -> float:
    return ctx.deps.code / len(account)


@tool
def add(left: int, right: int) -> int:
    return left + right


def bare(text: str, times: int) -> str:
    return text * times


def greeting(ctx: RunContext[Shop]) -> str:
    return ctx.deps.name


def check_count(ctx: RunContext[Shop], output: int) -> None:
    pass


locate = external_tool("locate", "Where the user is.", {})
shop = Agent("m:x", deps_type=Shop, instructions=greeting, tools=[stock, add, bare, partial(bare, times=2), locate])
counter = Agent(
    "m:x", output=int, deps_type=Branch, validate=check_count, tools=[stock, shop.as_tool()], handoffs=[shop]
)
untyped = Agent("m:x", tools=[Branch("a").describe, stock, balance, web_search(), file_tools(MemoryStore())])
bank = Agent("m:x", deps_type=Bank, tools=[balance], instructions=lambda ctx: f"Bank {ctx.deps.code}")
annotated: Agent[str] = untyped

assert_type(shop.run_sync("Hi", deps=Branch("north")).output, str)
assert_type(counter.run_sync("Hi", deps=Branch("north")).output, int)
assert_type(untyped.run_sync("Hi").output, str)
assert_type(untyped.run_sync("Hi", deps=5).output, str)
assert_type(add(1, right=2), int)
assert_type(stock(ctx=RunContext(Shop("a"), "id"), product="tea"), int)

shop.run_sync("Hi", deps=Bank(1))  # wrong
shop.run_sync("Hi")  # wrong
shop.stream("Hi")  # wrong
counter.run_sync("Hi", deps=Shop("a"))  # wrong
Agent("m:x", deps_type=Shop, tools=[balance])  # wrong
Agent("m:x", deps_type=Bank, tools=[stock])  # wrong
Agent("m:x", deps_type=Shop, tools=[bank.as_tool()])  # wrong
Agent("m:x", deps_type=Shop, handoffs=[bank])  # wrong
Agent("m:x", deps_type=Bank, instructions=greeting)  # wrong
Agent("m:x", deps_type=Shop, validate=check_count)  # wrong
print(Agent("m:x", output=Bank, handoffs=[Agent("m:x", output=Shop)]).run_sync("Hi").output.code)  # wrong
add(1, "2")  # wrong
add(1)  # wrong
stock(RunContext(Bank(1), "id"), "tea")  # wrong
