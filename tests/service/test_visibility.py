"""What an end user must not see reaches them by no route: not live, not as a follower, and not on a reload."""

import asyncio
import json
import random

import pytest

from spanwise import (
    Agent,
    Compactor,
    Conversation,
    DiskStore,
    File,
    MemoryStore,
    ModelFailure,
    ModelOutput,
    OutputReasoning,
    OutputText,
    RetryStrategy,
    RunContext,
    ToolError,
    tool,
)
from spanwise.service import create_app
from spanwise.testing import Reply, ScriptedModel, call
from tests.service.people import Work, new_id
from tests.service.responses import events, frames, opened
from tests.support.middleware import hook

SECRET = "hunter2"
IMPATIENT = RetryStrategy(backoff=0, cooldown=0)


def request_of(protocol, thread, number):
    if protocol == "vercel":
        message = {"id": str(number), "role": "user", "parts": [{"type": "text", "text": "Go."}]}
        return "/v1/vercel", {"id": thread, "messages": [message]}
    if protocol == "ag-ui":
        message = {"id": str(number), "role": "user", "content": "Go."}
        return "/v1/ag-ui", {"threadId": thread, "runId": "run", "messages": [message]}
    return "/v1/chat/stream", {"message": "Go."} | ({"conversation_id": thread} if number else {})


def rejects(ctx, output):
    if SECRET in str(output):
        raise ToolError(f"Do not say {SECRET}.")


def crashed_tool():
    def crash():
        raise type(SECRET, (Exception,), {})

    return Agent(ScriptedModel([call("crash"), "Shown."]), tools=[crash]), {}


def hidden_tool():
    async def vault(ctx: RunContext[None], code: str):
        ctx.progress(code)
        return [code, File("text/plain", f"data:,{code}")]

    steps = [Reply("Shown.", [call("vault", code=SECRET), call("vault", wrong=SECRET)]), ModelFailure("auth")]
    return Agent(ScriptedModel(steps), tools=[vault]), {"show_tools": lambda name: name != "vault"}


def rule_that_raises():
    return hidden_tool()[0], {"show_tools": lambda name: 1 / 0}


def call_that_waits_in_a_hidden_sub_agent():
    pay = tool(name="pay", needs_approval=True)(lambda to: to)
    clerk = Agent(ScriptedModel([call("pay", to=SECRET)]), name="clerk", tools=[pay])
    agent = Agent(ScriptedModel([Reply("Shown.", [call("clerk", input=SECRET)])]), tools=[clerk.as_tool()])
    return agent, {"show_tools": lambda name: name != "clerk", "approver": "caller"}


def sub_agents_rows():
    look, pay = tool(name="look")(lambda: SECRET), tool(name="pay", needs_approval=True)(lambda: "paid")
    clerk = Agent(ScriptedModel([Reply(SECRET, [call("look")]), call("pay")]), name="clerk", tools=[look, pay])
    agent = Agent(ScriptedModel([Reply("Shown.", [call("clerk", input="Pay.")])]), tools=[clerk.as_tool()])
    return agent, {"approver": "caller"}


def rejected_text():
    return Agent(
        ScriptedModel([Reply(SECRET, reasoning="Hm."), Reply("Shown.", reasoning="Oh.")]), validate=rejects
    ), {}


def rejected_for_good():
    model = ScriptedModel([SECRET, "Shown."])
    return Agent(model, validate=rejects, retry_strategy=RetryStrategy(output_repairs=0)), {"messages": 2}


def rejected_after_a_handoff():
    billing = Agent(ScriptedModel([SECRET, "Shown."]), name="billing", validate=rejects)
    return Agent(ScriptedModel([call("transfer_to_billing")]), handoffs=[billing]), {}


def rejected_by_the_first_agent_after_a_handoff():
    billing = Agent(ScriptedModel([SECRET, "Shown."]), name="billing")
    return Agent(ScriptedModel([call("transfer_to_billing")]), handoffs=[billing], validate=rejects), {}


def rejected_structure_after_a_handoff():
    billing = Agent(ScriptedModel([SECRET, '{"value": "Shown."}']), name="billing")
    return Agent(ScriptedModel([call("transfer_to_billing")]), handoffs=[billing], output=str | int), {}


def rejected_output_of_a_tool():
    finish = tool(name="finish")(lambda: ModelOutput(SECRET))
    return Agent(ScriptedModel([call("finish"), "Shown."]), tools=[finish], validate=rejects), {}


def rejected_structure():
    steps = [call("final_output", value=[SECRET]), SECRET, '{"value": "Shown."}']
    look = tool(name="look")(lambda: "")
    return Agent(
        ScriptedModel(steps), tools=[look], output=str | int, retry_strategy=RetryStrategy(output_repairs=3)
    ), {}


def summary():
    compactor = Compactor(threshold_tokens=50, keep_recent=1, model=ScriptedModel(lambda request: SECRET))
    model = ScriptedModel(["Long. " * 200, lambda request: "Shown." * (SECRET in str(request.messages))])
    return Agent(model, middleware=[compactor]), {"messages": 2}


def signatures():
    def sign(ctx, response):
        response.items = [item.replace(provider_data=json.dumps({"issuer": SECRET})) for item in response.items]

    return Agent(ScriptedModel([Reply("Shown.", reasoning="Hm.")]), middleware=[hook("after_model", sign)]), {}


def link_that_is_a_script():
    def cite(ctx, response):
        cited = [{"url": f"javascript:{SECRET}"}, {"url": "https://example.com/Shown."}]
        response.items = [response.items[0].replace(citations=json.dumps(cited))]

    return Agent(ScriptedModel(["Shown."]), middleware=[hook("after_model", cite)]), {}


CASES = [
    crashed_tool,
    hidden_tool,
    rule_that_raises,
    call_that_waits_in_a_hidden_sub_agent,
    sub_agents_rows,
    rejected_text,
    rejected_for_good,
    rejected_after_a_handoff,
    rejected_by_the_first_agent_after_a_handoff,
    rejected_structure_after_a_handoff,
    rejected_output_of_a_tool,
    rejected_structure,
    summary,
    signatures,
    link_that_is_a_script,
]


@pytest.mark.parametrize("case", CASES)
async def test_no_route_shows(serve, case):
    async def check(protocol):
        agent, options = case()
        message_count, thread, followed = options.pop("messages", 1), new_id(), asyncio.Event()

        async def linger(ctx, commit):
            """So that a follower on the other replica sees the run at several of its steps."""
            await followed.wait()
            await asyncio.sleep(0.1)

        agent = agent.with_middleware(hook("on_commit", linger))
        holder, other = [await serve(create_app(agent, store=DiskStore("store"), **options)) for _ in range(2)]
        for number in range(message_count):
            followed.clear()
            path, body = request_of(protocol, thread, number)
            live = await opened(holder, "POST", path, json=body)
            own = f"/v1/conversations/{live.headers['x-conversation-id']}"
            thread = live.headers["x-conversation-id"]
            responses = [live, *[await opened(client, "GET", f"{own}/stream") for client in (holder, other)]]
            followed.set()
            await asyncio.gather(*(response.aread() for response in responses))
            responses += [
                await other.get(own),
                await other.get(f"/v1/vercel/{thread}"),
                await other.post("/v1/ag-ui", json={"threadId": thread, "runId": "run", "messages": []}),
            ]
            for response in responses:
                assert response.status_code == 200 and SECRET not in response.text, response.url
                assert "Shown." in response.text or number < message_count - 1, response.url
        assert SECRET in await DiskStore("store").read(Conversation(DiskStore("store")).key(thread))

    await asyncio.gather(*map(check, ["chat", "vercel", "ag-ui"]))


def masks(ctx, response):
    response.items = [item.replace(content=item.content.replace(SECRET, "Shown.")) for item in response.items]


def blocks(ctx, response):
    if SECRET in response.text:
        raise ToolError("Shown.")


@pytest.mark.parametrize("protocol", ["chat", "vercel", "ag-ui"])
@pytest.mark.parametrize("guard", [masks, blocks])
@pytest.mark.parametrize("guarded", ["alone", "first", "specialist"])
async def test_a_client_gets_only_what_a_critical_hook_lets_through(serve, protocol, guard, guarded):
    guards = [hook("after_model", guard, critical=True)]
    model = ScriptedModel([Reply(SECRET, [call("note", text=SECRET)], SECRET), f"Card {SECRET}"])
    note = tool(name="note")(lambda text: "noted")
    agent = Agent(model, name="billing", tools=[note], middleware=[] if guarded == "first" else guards)
    if guarded != "alone":
        triage = ScriptedModel([call("transfer_to_billing")])
        agent = Agent(triage, handoffs=[agent], middleware=guards if guarded == "first" else [])
    path, body = request_of(protocol, new_id(), 0)
    sent = (await (await serve(create_app(agent))).post(path, json=body)).text
    assert SECRET not in sent and ("Card Shown." if guard is masks else "refused") in sent


async def test_only_an_agent_whose_answers_are_checked_holds_its_text_back(serve):
    steps = ["One two.", call("transfer_to_triage")]
    billing = Agent(ScriptedModel(steps), name="billing", validate=rejects, handoffs=lambda: [triage])
    steps = ["One two.", call("transfer_to_billing"), "One two."]
    triage = Agent(ScriptedModel(steps), name="triage", handoffs=[billing])
    client, thread, tokens = await serve(create_app(triage)), new_id(), []
    for number in range(3):
        path, body = request_of("vercel", thread, number)
        tokens.append([chunk["delta"] for chunk in events(await client.post(path, json=body)) if "delta" in chunk])
    assert tokens == [["One ", "two."], ["One two."], ["One ", "two."]]


async def test_a_rejected_answer_stays_hidden_once_the_agent_has_lost_its_check(serve):
    before = await serve(create_app(Agent(ScriptedModel([SECRET, "Shown."]), validate=rejects)))
    thread = (await before.post("/v1/chat", json={"message": "Go."})).json()["conversation_id"]
    after = await serve(create_app(Agent(ScriptedModel())))
    messages = (await after.get(f"/v1/conversations/{thread}")).json()["messages"]
    assert [message["text"] for message in messages] == ["Go.", "Shown."]


async def test_what_a_hook_edits_replaces_what_was_streamed(serve):
    def edit(ctx, response):
        response.items = [OutputReasoning("Hm."), OutputText("Edited.")]

    client = await serve(create_app(Agent(ScriptedModel(["First draft."]), middleware=[hook("after_model", edit)])))
    found = frames(await client.post("/v1/chat/stream", json={"message": "Go."}))
    assert found[2:4] == [("discard", {"reason": "replaced"}), ("token", {"text": "Edited."})] and len(found) == 5


async def test_what_a_hook_refuses_is_taken_back_if_it_was_streamed(serve):
    client = await serve(create_app(Agent(ScriptedModel([SECRET]), middleware=[hook("after_model", blocks)])))
    found = frames(await client.post("/v1/chat/stream", json={"message": "Go."}))
    assert [name for name, _ in found] == ["token", "discard", "error"]


async def test_after_a_handoff_calls_are_shown_as_that_agents_tools_read_them(serve):
    def lookup(order: str = "none"):
        return order

    @tool(name="lookup", needs_approval=True)
    def billing_lookup(order: int):
        return order

    billing = Agent(ScriptedModel([call("lookup", order="7"), "Found."]), name="billing", tools=[billing_lookup])
    triage = Agent(ScriptedModel([call("transfer_to_billing")]), tools=[lookup], handoffs=[billing])
    client = await serve(create_app(triage, approver="caller"))
    found = frames(await client.post("/v1/chat/stream", json={"message": "Go."}))
    paused = found[-1][1]
    assert ("handoff", {"agent": "billing"}) in found and found[-2][1]["input"] == {"order": 7}
    decision = {"conversation_id": paused["conversation_id"], "approvals": {paused["pending"][0]["id"]: True}}
    done = (await client.post("/v1/chat", json=decision)).json()
    messages = (await client.get(f"/v1/conversations/{paused['conversation_id']}")).json()["messages"]
    assert paused["pending"][0]["input"] == done["tool_calls"][0]["input"] == messages[2]["tool_calls"][0]["input"]
    assert [message["agent"] for message in messages] == [None, "agent", "billing", "billing"]


@pytest.mark.parametrize("seed", range(4))
async def test_a_stream_adds_up_to_what_a_reload_gives(serve, seed):
    rng = random.Random(seed)

    def respond(request):
        calls = [call(rng.choice(["look", "crash", "unknown"])) for _ in range(rng.choice([0, 0, 1, 3]))]
        text = rng.choice([SECRET, "One two.", "Three.", *[""] * bool(calls)])
        error = ModelFailure("network") if rng.random() < 0.2 else None
        return Reply("Broken." if error else text, calls, rng.choice(["", "Hm hm."]), error=error)

    tools = [tool(name="look")(lambda: "seen"), tool(name="crash")(lambda: 1 / 0)]
    models = [ScriptedModel(respond) for _ in range(3)]
    agent = Agent(models, tools=tools, validate=rejects if seed % 2 else None, retry_strategy=IMPATIENT)
    client, thread = await serve(create_app(agent, store=MemoryStore())), new_id()
    for number in range(15):
        path, body = request_of("vercel", thread, number)
        steps = []
        for chunk in events(await client.post(f"{path}?ai=7", json=body)):
            if chunk["type"] == "start-step":
                steps.append({})
            elif chunk["type"] == "reset-step":
                steps[-1].clear()
            elif chunk["type"] in ("text-delta", "reasoning-delta"):
                steps[-1][chunk["id"]] = steps[-1].get(chunk["id"], "") + chunk["delta"]
            elif chunk["type"] in ("tool-output-available", "tool-output-error"):
                steps[-1][chunk["toolCallId"]] = chunk.get("output") or chunk["errorText"]
        messages = (await client.get(f"/v1/vercel/{thread}")).json()["messages"]
        parts = [part for one in messages if one["id"] == f"{number}-answer" for part in one["parts"]]
        reloaded = [part[name] for part in parts for name in ("text", "output", "errorText") if name in part]
        assert sorted(text for step in steps for text in step.values()) == sorted(reloaded)


async def test_what_a_stopped_sub_agent_had_done_reaches_the_model_and_not_the_user(serve):
    work = Work()
    model = ScriptedModel([call("look_up"), call("work")])
    helper = Agent(model, name="helper", tools=[tool(name="look_up")(lambda: SECRET), work.tool])
    agent = Agent(ScriptedModel([call("helper", input="Go."), "Done."]), tools=[helper.as_tool()])
    client = await serve(create_app(agent))
    async with client.stream("POST", "/v1/chat/stream", json={"message": "Go."}) as stream:
        conversation_id = stream.headers["x-conversation-id"]
        await work.begun.wait()
        await client.post(f"/v1/conversations/{conversation_id}/cancel")
        stopped = (await stream.aread()).decode()
    answer = await client.post("/v1/chat", json={"conversation_id": conversation_id})
    reloaded = await client.get(f"/v1/conversations/{conversation_id}")
    assert answer.json()["answer"] == "Done." and SECRET in agent.models[0].requests[-1].messages[-1].content
    assert SECRET not in stopped + answer.text + reloaded.text
