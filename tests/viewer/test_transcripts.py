"""Who said what, in the shapes that other SDKs give a run."""

import json

import agent_trace
from tests.viewer.driving import replay, run, shown, viewing
from tests.viewer.recording import Recording, conversation, set_attributes


def user(*texts):
    return {"role": "user", "parts": [{"type": "text", "content": text} for text in texts]}


def assistant(text):
    return {"role": "assistant", "content": text}


def asks(*calls):
    return {"role": "assistant", "tool_calls": [{"id": id_, "name": "read", "args": args} for id_, args in calls]}


def result(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def agent(recording, name, start, parent=None):
    attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name}
    return recording.span(name, parent, start, start + 50, attributes)


def chat(recording, parent, at, request, response):
    attributes = {"gen_ai.input.messages": json.dumps(request), "gen_ai.output.messages": json.dumps([response])}
    recording.span("chat mini", parent, at, at + 1, {"gen_ai.operation.name": "chat"} | attributes)


def tool(recording, parent, at, call_id, arguments):
    attributes = {"gen_ai.tool.call.id": call_id, "gen_ai.tool.call.arguments": json.dumps(arguments)}
    return recording.span("read", parent, at, at + 5, {"gen_ai.operation.name": "execute_tool"} | attributes)


def contents(path):
    return [item["content"] for item in shown(path)["messages"]]


def test_a_model_call_that_a_tool_makes_is_not_the_agents(save):
    recording, question, call = Recording(), user("Read it."), asks(("a", {}))
    reader = agent(recording, "reader", 0)
    chat(recording, reader, 0, [question], call)
    chat(recording, tool(recording, reader, 2, "a", {}), 3, [user("Summarise.")], assistant("It is short."))
    chat(recording, reader, 10, [question, call, result("a", "Short.")], assistant("Done."))
    path = save(recording)
    assert contents(path) == ["Read it.", "{}", "Short.", "Done."]
    assert shown(path)["tool_calls"][0]["result"] == "Short."
    assert len(replay(path)["runs"][0]["calls"]) == 2
    assert "It is short." in run("show", path).stdout.partition("Model calls inside the tool read")[2]


def test_an_agent_that_takes_over_in_a_span_of_its_own_does_not_repeat_the_conversation(save):
    recording, question, call = Recording(), user("Refund me."), asks(("a", {}))
    workflow = recording.span("workflow", None, 0, 100)
    chat(recording, agent(recording, "triage", 0, workflow), 0, [question], call)
    request = [question, call, result("a", "Transferred.")]
    chat(recording, agent(recording, "billing", 50, workflow), 50, request, assistant("Done."))
    path = save(recording)
    assert contents(path) == ["Refund me.", "{}", "Transferred.", "Done."]
    assert run("show", path, "--conversation").stdout.count("Refund me.") == 1


def test_a_question_in_several_parts_is_whole(save):
    recording = Recording()
    request = [user("Hello."), assistant("Hi."), user("Translate this:", "Bom dia.")]
    chat(recording, agent(recording, "reader", 0), 0, request, assistant("Good morning."))
    assert shown(save(recording))["input"] == "Translate this:\n\nBom dia."


def test_a_question_in_several_message_spans_is_whole_and_without_the_history(save):
    recording = conversation(["Hello.", "Translate this:"])[1]
    top, first_part = recording.spans[0], recording.named("message input_text")[-1]
    set_attributes(top, {"spanwise.truncated": ["gen_ai.input.messages"]})
    set_attributes(first_part, {"spanwise.message.origin": "input"})
    set_attributes(recording.named("message output_text")[-1], {"spanwise.message.index": 4})
    second_part = {"type": "message", "message.type": "input_text", "message.origin": "input", "message.index": 3}
    second_part["message.content"] = json.dumps(user("Bom dia."))
    recording.span("message", top, 0, 0, {f"spanwise.{key}": value for key, value in second_part.items()})
    assert shown(save(recording))["input"] == "Translate this:\n\nBom dia."


def test_a_tool_whose_arguments_were_respelt_does_not_take_another_calls_result(save):
    recording, question = Recording(), user("Read both.")
    calls, reader = asks(("a", {"page": 1}), ("b", {"page": "2"})), agent(recording, "reader", 0)
    chat(recording, reader, 0, [question], calls)
    tool(recording, reader, 2, None, {"page": 2})
    tool(recording, reader, 3, None, {"page": 1})
    chat(recording, reader, 10, [question, calls, result("a", "One."), result("b", "Two.")], assistant("Done."))
    (loaded,) = agent_trace.load(save(recording))
    assert [call.result for call in loaded.tool_calls] == ["Two.", "One."]


def test_a_failed_trace_without_an_agent_has_no_answer(save):
    recording = Recording()
    chat(recording, recording.span("chain", None, 0, 9, error="ParseError"), 1, [user("Hi.")], assistant("A draft."))
    assert shown(save(recording))["output"] is None


async def test_a_trace_opens_on_the_agent_that_gave_the_answer(save):
    recording = Recording().score("helpful", 1)
    workflow = recording.span("workflow", None, 0, 100)
    chat(recording, agent(recording, "triage", 0, workflow), 0, [user("Refund me.")], asks(("a", {})))
    chat(recording, agent(recording, "billing", 50, workflow), 50, [user("Refund me.")], assistant("Refunded."))
    async with viewing(save(recording), size=(80, 24)) as viewer:
        await viewer.shows("ANSWER", "Refunded.", "SCORES")
