"""With an Idempotency-Key, a client's retry neither repeats nor loses work."""

import asyncio

import pytest

from spanwise import Agent, DiskStore, MemoryStore, ModelFailure, RetryStrategy, ToolError, tool
from spanwise.service import create_app
from spanwise.testing import ScriptedModel, call
from tests.service.people import Work, current_user, desk, new_id, obedient, speaker, supervisor
from tests.service.responses import frames, opened, problem, reassemble


async def test_a_retry_gets_the_same_answer_even_after_later_messages(serve):
    def price():
        return "4"

    model = ScriptedModel([call("price"), "Four euros.", "Later."])
    say = speaker(await serve(create_app(Agent(model, tools=[price]), owner=current_user)))
    first = (await say("ada", "Price?", key="1")).json()
    await say("ada", "Thanks.", key="2", conversation_id=first["conversation_id"])
    assert (await say("ada", "Price?", key="1")).json() == first
    found = frames(await say("ada", "Price?", "/v1/chat/stream", key="1"))
    assert found[-1][1] == first and reassemble(found) == "Four euros." and found[0][0] == "tool_call"
    problem(await say("ada", "Something else.", key="1"), 422, "idempotency_key_reused")
    assert len(model.requests) == 3


async def test_two_owners_keys_never_meet_and_an_anonymous_key_must_be_random(serve):
    say = speaker(await serve(create_app(Agent(ScriptedModel(obedient)))))
    problem(await say("ada", "Hi", key="1"), 400, "guessable_id")
    assert (await say("ada", "Hi", key=new_id())).status_code == 200
    say = speaker(await serve(create_app(Agent(ScriptedModel(["For Ada.", "For Bob."])), owner=current_user)))
    assert [(await say(user, "Hi", key="1")).json()["answer"] for user in ("ada", "bob")] == ["For Ada.", "For Bob."]


async def test_copies_that_arrive_together_on_two_replicas_run_once(serve):
    work, key = Work(), new_id()
    agent = Agent(ScriptedModel([call("work"), "Done."]), tools=[work.tool])
    clients = [await serve(create_app(agent, store=DiskStore("store"))) for _ in range(2)]
    request = {"json": {"message": "Go."}, "headers": {"idempotency-key": key}}
    streams = await asyncio.gather(*(opened(client, "POST", "/v1/chat/stream", **request) for client in clients * 2))
    work.may_end.set()
    await asyncio.gather(*(stream.aread() for stream in streams))
    endings = [frames(stream)[-1][1] for stream in streams]
    assert endings == [endings[0]] * 4 and endings[0]["answer"] == "Done." and work.runs == 1
    assert len(await DiskStore("store").list_keys()) == 1


@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_retry_after_a_disconnect_goes_on_from_finished_work(serve, idempotent):
    work, charges = Work(idempotent=idempotent), []

    def charge():
        charges.append(1)

    agent = Agent(ScriptedModel([call("charge"), call("work"), obedient]), tools=[charge, work.tool])
    client = await serve(create_app(agent))
    request = {"json": {"message": "Go."}, "headers": {"idempotency-key": new_id()}}
    first = await opened(client, "POST", "/v1/chat/stream", **request)
    await work.begun.wait()
    await first.aclose()
    path = f"/v1/conversations/{first.headers['x-conversation-id']}"
    while (await client.get(path)).json()["running"]:
        pass
    work.may_end.set()
    done = (await client.post("/v1/chat", **request)).json()
    assert [(made["name"], made["ok"]) for made in done["tool_calls"]] == [("charge", True), ("work", idempotent)]
    assert (len(charges), work.runs) == (1, 1 + idempotent)
    assert [one["role"] for one in (await client.get(path)).json()["messages"]].count("user") == 1


async def test_a_retry_after_an_outage_sends_the_message_once(serve):
    model = ScriptedModel([ModelFailure("auth"), lambda request: str(len(request.messages))])
    say, key = speaker(await serve(create_app(Agent(model)))), new_id()
    problem(await say("ada", "Hi", key=key), 502, "model_error")
    assert (await say("ada", "Hi", key=key)).json()["answer"] == "1"


async def test_a_cancel_stops_a_retry_that_waits_on_another_replica(serve):
    work = Work(idempotent=True)
    agent = Agent(ScriptedModel(obedient), tools=[work.tool])
    clients = [await serve(create_app(agent, store=DiskStore("store"))) for _ in range(2)]
    request = {"json": {"message": "work"}, "headers": {"idempotency-key": new_id()}}
    streams = [await opened(client, "POST", "/v1/chat/stream", **request) for client in clients]
    await work.begun.wait()
    await clients[0].post(f"/v1/conversations/{streams[0].headers['x-conversation-id']}/cancel")
    await asyncio.gather(*(stream.aread() for stream in streams))
    assert [frames(stream)[-1][1]["code"] for stream in streams] == ["cancelled"] * 2 and work.runs == 1


@pytest.mark.parametrize("fails_once", [False, True])
async def test_a_retried_decision_pays_once_and_another_approvers_comes_too_late(serve, fails_once):
    paid = []
    steps = [call("refund", amount=5), *[ModelFailure("auth")] * fails_once, "Refunded."]
    say = speaker(await serve(create_app(desk(paid, model=steps), owner=current_user, approver=supervisor)))
    paused = (await say("ada", "Refund.", key="1")).json()
    assert (await say("ada", "Refund.", key="1")).json() == paused
    own = {"conversation_id": paused["conversation_id"], "key": "1"}
    responses = [await say("boss", approvals={"call": True}, **own) for _ in range(3)]
    assert [response.status_code for response in responses] == [502 if fails_once else 200, 200, 200]
    done = responses[1].json()
    assert done == responses[2].json() and (done["answer"], done["tool_calls"][0]["result"]) == (
        "Refunded.",
        "refunded",
    )
    problem(await say("boss", approvals={"call": False}, **own), 422, "idempotency_key_reused")
    problem(await say("boss 2", approvals={"call": True}, **own), 409, "not_pending")
    # The user lost the first response, and the supervisor has decided meanwhile.
    assert (await say("ada", "Refund.", key="1")).json()["answer"] == "Refunded." and len(paid) == 1


async def test_a_retry_carries_out_only_the_decisions_that_still_wait(serve):
    paid, failures = [], [ValueError("The guard is down.")]

    @tool(needs_approval=True)
    def notify():
        return "sent"

    class Guard:
        def before_tool(self, ctx, call):
            if call.name == "notify" and failures:
                raise failures.pop()

    agent = desk(paid, Guard(), model=[[call("refund", amount=5), call("notify")], "Done."], tools=[notify])
    say = speaker(await serve(create_app(agent, approver="caller", store=MemoryStore())))
    paused = (await say("ada", "Go.")).json()
    decision = {"approvals": {one["id"]: True for one in paused["pending"]}, "key": "1"}
    problem(await say("ada", conversation_id=paused["conversation_id"], **decision), 422, "refused")
    done = (await say("ada", conversation_id=paused["conversation_id"], **decision)).json()
    assert [made["result"] for made in done["tool_calls"]] == ["refunded", "sent"] and len(paid) == 1


async def test_a_retry_does_not_revive_a_turn_that_a_later_message_has_overtaken(serve):
    def look():
        return "seen"

    model = ScriptedModel([call("look"), ModelFailure("auth"), "Later."])
    say = speaker(await serve(create_app(Agent(model, tools=[look]), owner=current_user)))
    failed = problem(await say("ada", "Look.", key="1"), 502, "model_error")
    await say("ada", "Never mind.", conversation_id=failed["conversation_id"])
    assert problem(await say("ada", "Look.", key="1"), 409, "interrupted")["tool_calls"] == failed["tool_calls"]


@pytest.mark.parametrize("path", ["/v1/chat", "/v1/ag-ui"])
async def test_going_on_checks_an_answer_that_was_left_unchecked(serve, path):
    outages = [ConnectionError()]

    def check(ctx, answer):
        if outages:
            raise outages.pop()

    client = await serve(create_app(Agent(ScriptedModel(["Four euros."]), validate=check)))
    thread = problem(await client.post("/v1/chat", json={"message": "Price?"}), 500, "internal_error")[
        "conversation_id"
    ]
    go_on = {"conversation_id": thread}
    if path == "/v1/ag-ui":
        go_on = {"threadId": thread, "runId": "1", "messages": [{"id": "1", "role": "assistant"}]}
    assert "Four euros." in (await client.post(path, json=go_on)).text
    messages = (await client.get(f"/v1/conversations/{thread}")).json()["messages"]
    assert [message["text"] for message in messages] == ["Price?", "Four euros."]
    problem(await client.post("/v1/chat", json={"conversation_id": thread}), 409, "nothing_to_do")


async def test_going_on_never_takes_a_rejected_answer_for_the_answer(serve):
    def check(ctx, answer):
        if answer == "Free.":
            raise ToolError("No.")

    agent = Agent(
        ScriptedModel(["Free.", "Two euros."]), validate=check, retry_strategy=RetryStrategy(output_repairs=0)
    )
    client = await serve(create_app(agent))
    thread = problem(await client.post("/v1/chat", json={"message": "Price?"}), 502, "invalid_output")[
        "conversation_id"
    ]
    assert "Free." not in (await client.get(f"/v1/conversations/{thread}")).text
    assert (await client.post("/v1/chat", json={"conversation_id": thread})).json()["answer"] == "Two euros."
    assert "Free." not in (await client.get(f"/v1/conversations/{thread}")).text


async def test_going_on_never_takes_a_sub_agents_answer_for_the_answer(serve):
    class FailsBeforeTheResult(MemoryStore):
        is_down = True

        async def write(self, key, content):
            if self.is_down and "tool_result_text" in content:
                raise ConnectionError
            await super().write(key, content)

        async def append(self, key, content):
            await self.write(key, (await self.read(key) or "") + content)

    helper = Agent(ScriptedModel(["Helped."]), name="helper")
    agent = Agent(ScriptedModel([call("helper", input="Go."), "Done."]), tools=[helper.as_tool()])
    client = await serve(create_app(agent, store=(store := FailsBeforeTheResult())))
    failed = problem(await client.post("/v1/chat", json={"message": "Go."}), 500, "internal_error")
    store.is_down = False
    answer = await client.post("/v1/chat", json={"conversation_id": failed["conversation_id"]})
    assert answer.json().get("answer") == "Done."
