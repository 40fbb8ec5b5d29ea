"""The service's POST /v1/feedback, on two replicas that share a store and a trace directory."""

import os
import sys
from pathlib import Path

import httpx
import pytest

import agent_trace
from tests.service.people import new_id
from tests.service.responses import events, problem
from tests.support.checks import ROOT
from tests.support.server import free_port

APP = """
import os
from spanwise import configure_tracing
from spanwise.service import create_app
from tests.service.people import current_user, desk, supervisor
configure_tracing(capture_content=os.environ["CAPTURE"] == "on")
app = create_app(desk([]), owner=current_user, approver=supervisor)
"""


@pytest.fixture
def replicas(launch):
    """Gives a function that posts to the one that captures content, or to the other, and one that stops both."""
    Path("app.py").write_text(APP)
    ports, processes = {"on": free_port(), "off": free_port()}, []
    for capture, port in ports.items():
        variables = os.environ | {"CAPTURE": capture, "PYTHONPATH": str(ROOT)}
        processes.append(launch([sys.executable, "-m", "uvicorn", "app:app", "--port", port], port, env=variables))

    def post(user, path, capture="on", **body):
        return httpx.post(f"http://127.0.0.1:{ports[capture]}/v1/{path}", json=body, headers={"x-user": user})

    def stop():
        for process in processes:
            process.terminate()
            process.wait(60)

    return post, stop


def test_only_the_owner_scores_and_only_their_own_conversations_runs(replicas):
    post, stop = replicas
    paused = post("ada", "chat", message='refund {"amount": 1}').json()
    own = {"conversation_id": paused["conversation_id"]}
    decided = post("boss", "chat", approvals={"call": True}, **own).json()
    bobs, another = (post(user, "chat", message="Hi").json() for user in ("bob", "ada"))
    message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "Hi"}]}
    in_thread = events(post("ada", "vercel", id="thread", messages=[message]))[-1]["messageMetadata"]["traceId"]

    def give(user="ada", capture="on", **changes):
        body = own | {"trace_id": paused["trace_id"], "name": "helpful", "value": False} | changes
        return post(user, "feedback", capture, **body)

    for user in ("bob", "boss"):
        problem(give(user), 404, "conversation_not_found")
    for other in (bobs, another):
        problem(give(trace_id=other["trace_id"]), 404, "trace_not_found")
    bad_names = ["", "a b", "a\n", "e\u0301", "a" * 60]
    bad = [{"value": "1"}, {"value": None}, {"value": 1e300}, *({"name": name} for name in bad_names)]
    names_no_one_run = [{"trace_id": None}, {"message_id": "m"}]
    for mistake in (*bad, {"trace_id": "abc"}, {"comment": "x" * 16_001}, {"score": 1}, *names_no_one_run):
        problem(give(**mistake), 400, "invalid_request")
    assert give(comment="Too slow.").status_code == 204
    assert give(capture="off", trace_id=decided["trace_id"], value=4, comment="PRIVATE").status_code == 204
    assert give(conversation_id="thread", trace_id=in_thread, value=True).status_code == 204
    stop()

    scored = {run.trace_id: run.evaluations for run in agent_trace.load(".traces", where="score:")}
    assert {trace_id: [(each.value, each.explanation) for each in found] for trace_id, found in scored.items()} == {
        paused["trace_id"]: [(0, "Too slow.")],
        decided["trace_id"]: [(4, None)],
        in_thread: [(1, None)],
    }
    assert all(found[0].span_id and found[0].name == "user.helpful" for found in scored.values())


def test_a_front_end_that_has_reloaded_names_an_answer_by_its_question(replicas):
    post, stop = replicas

    def use_chat(name, **options):
        message = {"id": name, "role": "user", "parts": [{"type": "text", "text": "Hi"}]}
        stream = post("ada", "vercel", id="chat", messages=[message], **options)
        return events(stream)[-1]["messageMetadata"]["traceId"]

    def ag_ui(*messages):
        body = {"threadId": "thread", "runId": new_id(), "tools": [], "context": [], "state": {}, "forwardedProps": {}}
        return events(post("ada", "ag-ui", messages=messages, **body))

    def give(thread, name, user="ada", **run):
        return post(user, "feedback", conversation_id=thread, name=name, value=True, **run)

    first, _replaced = use_chat("one"), use_chat("two")
    regenerated = use_chat("two", trigger="regenerate-message")
    in_thread = ag_ui({"id": "three", "role": "user", "content": "Hi"})[-1]["metadata"]["traceId"]
    (snapshot,) = (event for event in ag_ui() if event["type"] == "MESSAGES_SNAPSHOT")

    problem(give("chat", "a", "bob", message_id="one"), 404, "conversation_not_found")
    problem(give("chat", "a", message_id="three"), 404, "trace_not_found")
    for given in (
        give("chat", "a", message_id="one"),
        give("chat", "b", message_id="two"),
        give("thread", "c", message_id=snapshot["messages"][0]["id"]),
        give("thread", "d", trace_id=in_thread),
    ):
        assert given.status_code == 204
    stop()
    scored = {run.trace_id: list(run.scores) for run in agent_trace.load(".traces", where="score:")}
    assert scored == {first: ["user.a"], regenerated: ["user.b"], in_thread: ["user.c", "user.d"]}
