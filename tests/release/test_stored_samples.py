"""What users stored with a release opens, whole. The samples were recorded by that release, and are never edited."""

import json
import shutil
from pathlib import Path

import httpx
import pytest
from fastapi import Header

from spanwise import Conversation, DiskStore, InputText, ModelError, Transcript, dump_history, load_history
from spanwise.service import create_app
from spanwise.testing import ScriptedModel, replay
from tests.models.routes import make_model
from tests.release.agents import adder, counter, payroll
from tests.support.checks import stats

SAMPLES = Path(__file__).with_name("samples-0.1.0")
ANN, BOB = "call_b14e4551", "call_b14e4551_2"
PAYROLL_ANSWER = "paid ann | The user denied this call. It did not run. | paid cy | noted | noted"


@pytest.fixture
def store(tmp_path):
    return DiskStore(shutil.copytree(SAMPLES / "store", tmp_path / "store"))


def assert_whole(items, sample):
    rows, stored = json.loads(dump_history(items)), json.loads((SAMPLES / sample).read_text())
    assert len(rows) == len(stored)
    for row, stored_row in zip(rows, stored, strict=True):
        assert row.items() >= stored_row.items()


@pytest.mark.parametrize("sample", ["paused-history.json", "paused-traced-history.json"])
async def test_a_history_paused_two_agents_deep_resumes(sample):
    history, done = load_history((SAMPLES / sample).read_bytes()), []
    assert_whole(history, sample)
    result = await payroll(done.append).run(history, approvals={ANN: True, BOB: False})
    assert (result.output, done) == (PAYROLL_ANSWER, ["pay ann"])


@pytest.mark.parametrize("name", ["paused", "paused-traced"])
async def test_a_conversation_paused_two_agents_deep_resumes(store, name):
    conversations, done = Conversation(store), []
    assert await conversations.load(name) == load_history((SAMPLES / "paused-history.json").read_bytes())
    waiting = await conversations.pending()
    assert waiting.keys() == {"paused", "paused-traced"} and [call.tool_use_id for call in waiting[name]] == [ANN, BOB]
    agent = payroll(done.append, [conversations])
    first = await agent.run(conversation_id=name, approvals={ANN: True})
    assert [call.tool_use_id for call in first.pending] == [BOB]
    last = await agent.run(conversation_id=name, approvals={BOB: False})
    assert (last.output, done) == (PAYROLL_ANSWER, ["pay ann"])
    assert await conversations.load(name) == last.history


async def test_a_compacted_conversation_goes_on_from_its_summary(store):
    conversations = Conversation(store)
    assert_whole(await conversations.load("compacted"), "compacted-history.json")
    assert (await counter([conversations]).run("More.", conversation_id="compacted")).output == "4"


async def test_the_services_conversations_keep_their_owners(store):
    def current_user(x_user: str = Header()):
        return x_user

    async def say(owner, user, conversation_id):
        transport = httpx.ASGITransport(create_app(counter(), store=store, owner=owner))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            body = {"message": "More.", "conversation_id": conversation_id}
            response = await client.post("/v1/chat", json=body, headers={"x-user": user})
        return response.json().get("answer", response.status_code)

    ids = json.loads((SAMPLES / "service-ids.json").read_text())
    for answer in ("3", "5"):
        assert await say(current_user, "bob", ids["owned"]) == 404
        assert await say(None, "ada", ids["owned"]) == 404
        assert await say(current_user, "ada", ids["owned"]) == answer
        assert await say(None, "anyone", ids["ownerless"]) == answer


@pytest.mark.parametrize("sample", sorted((SAMPLES / "signatures").iterdir()), ids=lambda path: path.stem)
async def test_stored_signatures_go_back_to_their_issuer(sample, server):
    # A signature names its issuer's address, and the stand-in's port changes.
    history = load_history(sample.read_text().replace("127.0.0.1:PORT", server.url.removeprefix("http://")))
    server.script("Yes.")
    await adder(make_model(sample.stem, server)).run([*history, InputText("Sure?")])
    for signature in ("c2lnbmVkIGJlZm9yZSB0aGUgY2FsbA==", "c2lnbmVkIGJlZm9yZSB0aGUgYW5zd2Vy"):
        assert server.requests[-1].text.count(signature) == 1


async def test_a_transcript_is_continued_and_its_items_load(store):
    before = await store.read("transcript.jsonl")
    await counter([Transcript(store)]).run("Hi")
    text = await store.read("transcript.jsonl")
    lines = [json.loads(line) for line in text.splitlines()]
    items = load_history(json.dumps([line["item"] for line in lines if line["event"] == "item"]))
    assert text.startswith(before) and {line["version"] for line in lines} == {1}
    assert [item.content for item in items] == ["Add.", '{"left":1,"right":2}', "3", "Three.", "Hi", "1"]


def test_a_trace_folder_opens_in_the_viewer():
    totals = stats(SAMPLES / "traces")
    expected = {"traces": 2, "spans": 32, "agents": 4, "model_calls": 5, "tool_calls": 6, "input_tokens": 20}
    assert totals.items() >= expected.items()


async def test_replay_fixtures_play():
    done = []
    with replay(SAMPLES / "replay.json"):
        assert (await adder(ScriptedModel()).run("Add.")).output == "Three."
    with replay(SAMPLES / "replay-refused.json"), pytest.raises(ModelError, match="Flagged"):
        await adder(ScriptedModel()).run("Add.")
    with replay(SAMPLES / "replay-paused.json"):
        paused = await payroll(done.append).run("Pay them.")
    decisions = {paused.pending[0].tool_use_id: True, paused.pending[1].tool_use_id: False}
    history = load_history((SAMPLES / "paused-traced-history.json").read_bytes())
    assert list(decisions) == [ANN, BOB]
    with replay(SAMPLES / "replay-resumed.json"):
        result = await payroll(done.append).run(history, approvals=decisions)
    assert (result.output, done) == (PAYROLL_ANSWER, [])
