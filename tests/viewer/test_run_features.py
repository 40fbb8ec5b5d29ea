"""Handoffs, answers that were sent back, waits, providers' tools, progress and resumed runs."""

import json
import os

import agent_trace
from tests.viewer.driving import findings, listed, replay, run, shown, stats, viewing
from tests.viewer.recording import EPOCH, Recording, greeting, set_attributes

CUSTOM = {"spanwise.type": "custom"}


def handed_off():
    recording, refund = Recording(), ("r", "refund", {"order": 1})
    agent = recording.agent("triage", 0, 1000, "My money, please.", instructions="Route.")
    agent.hand_off("billing", 0, 200, "Be fair.")
    agent.chat(200, 300, calls=[refund], tokens=(200, 20))
    agent.tool(refund, 300, 900)
    agent.chat(900, 1000, "Refunded.", tokens=(300, 30))
    return recording, agent


def by_agent(path):
    return {name: (a["calls"], a["total_ms"], a["input_tokens"]) for name, a in stats(path)["by_agent"].items()}


def test_after_a_handoff_calls_and_time_count_for_the_specialist(save):
    path = save(handed_off()[0])
    assert by_agent(path) == {"billing": (1, 800, 500), "triage": (1, 200, 100)}
    assert findings(path)["slowest"].startswith("refund in billing")
    assert len(listed(path, "--where", "agent:billing")) == 1
    (found,) = agent_trace.load(path)
    assert (found.agent, found.answered_by, found.output) == ("triage", "billing", "Refunded.")
    assert [call.agent for call in found.tool_calls] == ["triage", "billing"]


def test_the_tree_and_the_conversation_show_who_handed_off_to_whom(save):
    path = save(handed_off()[0])
    printed = run("tree", path).stdout
    assert "tool transfer_to_billing → billing" in printed and "model mini #2 as billing" in printed
    assert findings(path)["handoff"] == "triage handed off to billing"
    said = run("show", path).stdout
    parts = ("Route.", "Transferred to billing.", "triage handed off to billing", "Be fair.", "turn 2 · billing")
    assert sorted(parts, key=said.index) == list(parts)


def test_a_replay_fixture_keeps_a_handoff_as_one_run(save):
    (recorded,) = replay(save(handed_off()[0]))["runs"]
    assert (recorded["agent"], "runs" in recorded) == ("triage", False)
    assert [call.get("instructions") for call in recorded["calls"]] == ["Route.", "Be fair.", None]


def test_a_run_that_is_handed_back_counts_each_part(save):
    recording = Recording()
    agent = recording.agent("triage", 0, 600, "Help.")
    agent.hand_off("billing", 0, 100, "Be fair.")
    agent.hand_off("triage", 100, 300, "Route.")
    agent.chat(300, 600, "Sorry.")
    assert by_agent(save(recording)) == {"triage": (2, 400, 200), "billing": (1, 200, 100)}


def test_a_conversation_that_is_already_with_a_specialist(save):
    recording = Recording()
    agent = recording.agent("triage", 0, 100, "When?")
    agent.active = "billing"
    agent.chat(10, 100, "Tomorrow.")
    path = save(recording)
    assert by_agent(path) == {"billing": (1, 100, 100)}
    assert replay(path)["runs"][0]["agent"] == "triage"


def test_a_handoff_that_failed_is_none(save):
    recording, _ = handed_off()
    recording.named("execute_tool transfer_to_billing")[0]["status"] = {"code": 2}
    assert "handoff" not in findings(save(recording))


def test_a_specialist_that_no_longer_exists(save):
    recording = greeting()
    set_attributes(recording.spans[0], {"spanwise.handoff.missing": "billing"})
    path = save(recording)
    assert findings(path)["handoff_missing"].endswith("billing, which no longer exists, so greeter took over")
    assert "greeter in place of billing" in run("tree", path).stdout


def sent_back(problem):
    recording = Recording(capture=bool(problem))
    agent = recording.agent("clerk", 0, 100, "How much?")
    agent.chat(0, 40, "A lot.")
    attributes = {"spanwise.answer.check": "validate", "spanwise.answer.problem": problem and json.dumps(problem)}
    span = recording.span("answer sent back", agent.span, 41, 41, CUSTOM | attributes)
    agent.chat(50, 100, "20 euros.", reason="output_repair")
    return recording, span


def test_why_an_answer_was_sent_back(save):
    recording, span = sent_back('Give a "number".')
    path, why = save(recording), 'the agent\'s validate function refused it: Give a "number".'
    assert findings(path)["sent_back"] == f"an answer of clerk was sent back because {why}"
    assert 'answer sent back validate Give a "number".' in run("tree", path).stdout
    assert '▎ Give a "number".' in run("show", path, "--span", span["spanId"]).stdout
    said = run("show", path).stdout
    assert said.index("A lot.") < said.index(why) < said.index("20 euros.")
    assert (shown(path)["status"], shown(path)["output"]) == ("ok", "20 euros.")
    assert findings(save(sent_back(None)[0]))["sent_back"].endswith("validate function refused it")


def test_a_wait_for_a_slot_counts_as_time(save):
    recording = Recording()
    agent = recording.agent("clerk", 0, 1000, "Go.")
    recording.span("wait for slot", agent.span, 0, 800, CUSTOM | {"spanwise.slot.model": "acme:mini"})
    waited, prompt = agent.chat(800, 900, error="server"), agent.chat(900, 1000, "Done.")
    path = save(recording)
    assert findings(path)["slot_wait"] == "800ms lost while 1 call waited for a slot of acme:mini"
    assert findings(path)["slowest"] == "wait for slot in clerk took 800ms, 80% of the run"
    assert "waited 800ms for a slot" in run("show", path, "--span", waited["spanId"]).stdout
    assert "for a slot" not in run("show", path, "--span", prompt["spanId"]).stdout
    assert stats(path)["model_calls"] == 2


def test_what_a_provider_searched_for_is_shown_but_is_no_tool_call(save):
    recording = Recording()
    agent = recording.agent("clerk", 0, 100, "News?")
    call = agent.chat(0, 100)
    search = {"type": "server_tool_call", "id": "s", "name": "web_search"}
    search["server_tool_call"] = {"type": "web_search", "arguments": {"query": "Lisbon"}}
    agent.message("provider_tool_use", call, 50, "assistant", search)
    path = save(recording)
    assert 'mini #1 provider ran web_search {"query": "Lisbon"}' in run("tree", path, "--no-messages").stdout
    assert findings(path)["provider_tool"].endswith('ran web_search {"query": "Lisbon"}')
    assert "provider's call web_search" in run("show", path).stdout
    assert (stats(path)["tool_calls"], shown(path)["tool_calls"]) == (0, [])


def test_progress_is_shown_and_a_tool_that_reports_it_is_not_stuck(save):
    recording = Recording()
    reports = [("spanwise.tool.progress", 55_000, {"spanwise.progress.text": "page 3 of 4"})]
    tool = recording.agent("top", 0, None, "Go.").tool(("a", "crawl", {}), 0, None, events=reports)
    path = save(recording)
    os.utime(path, ns=(EPOCH + 60 * 10**9,) * 2)
    assert "+55.0s  page 3 of 4" in run("show", path, "--span", tool["spanId"]).stdout
    assert "last seen 5.00s" in findings(path)["stuck"]


def test_a_stored_result_and_refused_items(save):
    recording = Recording()
    agent = recording.agent("clerk", 0, 1, "Go.")
    set_attributes(agent.span, {"spanwise.stored_result": True, "spanwise.set_aside": 2, "spanwise.left_out": 1})
    path = save(recording)
    assert "nothing ran" in findings(path)["stored_result"]
    page = run("show", path, "--span", agent.span["spanId"]).stdout
    assert "2 items that a model refused had to be set aside" in page and "1 item that" in page


async def test_a_resumed_run_leads_to_the_call_that_waited(save):
    paused, resumed = Recording(), greeting(at=9000)
    waiting = paused.agent("greeter", 0, 10, "Pay.").tool(("a", "pay", {}), 0, 10)
    resumed.spans[0]["links"] = [{"traceId": paused.trace_id, "spanId": waiting["spanId"]}]
    path = save(paused.lines() + resumed.lines())
    assert findings(path, "--trace", "last")["resumed"].endswith(paused.trace_id[:8])
    async with viewing(path, trace="last") as viewer:
        await viewer.shows("Goes on from span")
        await viewer.press("o")
        await viewer.selects("■ pay")
