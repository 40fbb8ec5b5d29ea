"""Older or otherwise configured frameworks. Each trace here has the shape of a real one, cut down to what matters."""

import json

import pytest

import agent_trace
from tests.viewer.driving import findings, listed, stats, tree
from tests.viewer.driving import run as command
from tests.viewer.recording import Recording, pairs

KIND = "openinference.span.kind"
TOKENS = {"gen_ai.usage.input_tokens": 9, "gen_ai.usage.output_tokens": 1}
CHAT = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "mini"}


def loaded(path):
    (run,) = agent_trace.load(path)
    return run


def steps(path, kind):
    return [span["label"] for span in tree(path)["spans"] if span["kind"] == kind]


def llm(said, answer=None, calls=()):
    """An OpenInference model span. `said` are (role, text), and `calls` (id, name, arguments)."""
    attributes = {KIND: "LLM", "llm.model_name": "mini", "llm.token_count.prompt": 9, "llm.token_count.completion": 1}
    for number, (role, text) in enumerate(said):
        prefix = f"llm.input_messages.{number}.message."
        attributes |= {prefix + "role": role, prefix + "content": text}
    for number, (call_id, name, arguments) in enumerate(calls):
        prefix = f"llm.output_messages.0.message.tool_calls.{number}.tool_call."
        attributes |= {prefix + "id": call_id, prefix + "function.name": name}
        attributes[prefix + "function.arguments"] = json.dumps(arguments)
    return attributes | {"llm.output_messages.0.message.content": answer}


def test_a_graph_is_the_agent_whatever_openinference_guesses_from_names(save):
    def inside(node, kind):
        return {KIND: kind, "metadata": json.dumps({"langgraph_node": node})}

    said = [("user", "Plan a trip."), ("assistant", "Go in May."), ("user", "And Porto?")]
    state = {"messages": [{"type": {"user": "human"}.get(role, "ai"), "data": {"content": t}} for role, t in said]}
    first_only = {"llm.input_messages.0.message.role": "user", "llm.input_messages.0.message.content": "Plan a trip."}
    recording = Recording()
    graph = recording.span("planner", None, 0, 9, {KIND: "CHAIN", "input.value": json.dumps(state)} | first_only)
    node = recording.span("agent", graph, 0, 3, inside("agent", "AGENT"))
    recording.span("ChatOpenAI", node, 0, 2, llm(said, calls=[("c1", "ask_agent", {})]))
    recording.span("route_agent", node, 2, 3, inside("agent", "AGENT"))
    tools = recording.span("tools", graph, 3, 5, inside("tools", "CHAIN"))
    result = json.dumps({"type": "tool", "data": {"content": "Sunny.", "tool_call_id": "c1"}})
    recording.span(
        "ask_agent", tools, 3, 5, inside("tools", "AGENT") | {"tool.name": "ask_agent", "output.value": result}
    )
    recording.span("ChatOpenAI", recording.span("agent", graph, 5, 9, inside("agent", "AGENT")), 5, 9, llm([], "Yes."))
    path = save(recording)
    run = loaded(path)
    assert (steps(path, "agent"), run.input, run.output) == (["planner"], "And Porto?", "Yes.")
    assert [(call.agent, call.name, call.result) for call in run.tool_calls] == [("planner", "ask_agent", "Sunny.")]


@pytest.mark.parametrize(
    ("key", "kind"), [(KIND, "AGENT"), ("langfuse.observation.type", "agent"), ("langsmith.span.kind", "chain")]
)
def test_an_agent_executor_is_an_agent_and_its_parts_are_not(key, kind, save):
    recording = Recording()
    executor = recording.span("AgentExecutor", None, 0, 9, {key: kind})
    recording.span("RunnableParallel<agent_scratchpad>", executor, 0, 1, {key: kind})
    recording.span("ChatOpenAI", executor, 1, 8, CHAT)
    recording.span("ToolsAgentOutputParser", executor, 8, 9, {key: kind})
    assert steps(save(recording), "agent") == ["AgentExecutor"]


@pytest.mark.parametrize(
    "spelled",
    [
        lambda q: {KIND: "TOOL", "input.value": repr({"q": q})},
        lambda q: {KIND: "TOOL", "input.value": json.dumps({"args": [], "sanitize": True, "kwargs": {"q": q}})},
        lambda q: {"langsmith.span.kind": "tool", "gen_ai.prompt": json.dumps({"input": repr({"q": q})})},
        lambda q: {"langfuse.observation.type": "tool", "langfuse.observation.input": repr({"q": q})},
    ],
)
def test_parallel_calls_of_one_tool_are_told_apart_by_their_arguments(spelled, save):
    recording = Recording()
    agent = recording.span("planner", None, 0, 9, {KIND: "AGENT"})
    calls = [("c1", "search", {"q": "flights"}), ("c2", "search", {"q": "hotels"})]
    recording.span("chat", agent, 0, 1, llm([("user", "Go.")], calls=calls))
    recording.span("search", agent, 2, 5, spelled("hotels"), error="ValueError")
    recording.span("search", agent, 3, 5, spelled("flights"))
    assert {call.arguments["q"]: call.ok for call in loaded(save(recording)).tool_calls} == {
        "hotels": False,
        "flights": True,
    }


def test_older_langsmith_writes_its_content_as_bytes(save):
    recording = Recording()
    call = recording.span("ChatOpenAI", None, 0, 9, {"langsmith.span.kind": "llm"})
    content = {"prompt": {"messages": [["user", "Olá, Lisbon?"]]}, "completion": {"generations": [[{"text": "Hi."}]]}}
    call["attributes"] += pairs({f"gen_ai.{key}": json.dumps(value).encode() for key, value in content.items()})
    path = save(recording)
    assert (loaded(path).input, loaded(path).output) == ("Olá, Lisbon?", "Hi.")
    assert [len(listed(path, "--where", word)) for word in ("lisbon", "olá", "porto")] == [1, 1, 0]


@pytest.mark.parametrize("output", ["Porto too.", "ActionStep(step_number=1)FinalAnswerStep(output='Porto too.')"])
def test_a_later_run_of_a_smolagents_code_agent(output, save):
    recording = Recording()
    attributes = {KIND: "AGENT", "smolagents.task": "Plan a trip.", "llm.token_count.prompt": 500}
    attributes |= {"input.value": json.dumps({"task": "And Porto?"}), "output.value": output}
    agent = recording.span("planner.run", None, 0, 9, attributes)
    said = [("user", "New task: Plan"), ("tool-call", "Calling"), ("tool-response", "Seen"), ("user", "New task: And")]
    recording.span("OpenAIModel.generate", agent, 0, 9, llm(said, "<code>final_answer(text)</code>"))
    path = save(recording)
    run = loaded(path)
    assert (run.agent, run.input, run.output, stats(path)["complete"]) == ("planner", "And Porto?", "Porto too.", True)
    assert [item.type for item in run.messages][:4] == ["input_text", "output_text", "tool_result_text", "input_text"]


USAGE = {"usage": {"prompt_tokens": 9, "completion_tokens": 1}}
CHUNKS = [{"choices": [{"delta": {"content": "H"}}]}, {"choices": [{"delta": {"content": "i."}}]}, USAGE]


@pytest.mark.parametrize(
    ("method", "output"),
    [
        ("invoke", {"choices": [{"message": {"role": "assistant", "content": "Hi."}}]} | USAGE),
        ("ainvoke_stream", [*map(json.dumps, CHUNKS)]),
    ],
)
def test_agno_1_has_only_the_providers_response(method, output, save):
    recording = Recording()
    response = json.dumps({"content": "Hi.", "content_type": "str", "metrics": {}})
    agent = recording.span("host.run", None, 0, 9, {KIND: "AGENT", "agno.agent": "host", "output.value": response})
    recording.span(f"OpenAIChat.{method}", agent, 0, 9, {KIND: "LLM", "output.value": json.dumps(output)})
    run = loaded(save(recording))
    assert (run.agent, run.output, run.usage.tokens) == ("host", "Hi.", 10)
    assert [(item.type, item.content) for item in run.messages] == [("output_text", "Hi.")]


@pytest.mark.parametrize("silent", [None, "outer", "inner"])
def test_early_google_adk_with_a_sub_agent_inside_a_model_span(silent, save):
    recording, parent = Recording(), None
    for depth, name in enumerate(("outer", "inner")):
        agent = recording.span(f"agent_run [{name}]", parent, depth, 9)
        call = recording.span("call_llm", agent, depth, 9, CHAT | ({} if name == silent else TOKENS))
        parent = recording.span("execute_tool ask", call, depth, 9, {"gen_ai.operation.name": "execute_tool"})
    path = save(recording)
    assert (steps(path, "agent"), stats(path)["complete"]) == (["outer", "inner"], silent is None)


def test_early_strands_has_a_tools_failure_and_the_instructions_in_attributes(save):
    def strands(operation):
        return {"gen_ai.system": "strands-agents", "gen_ai.operation.name": operation}

    recording = Recording()
    agent = recording.span("invoke_agent a", None, 0, 9, strands("invoke_agent") | {"system_prompt": "Be brief."})
    cycle = recording.span("execute_event_loop_cycle", agent, 0, 9, {"event_loop.cycle_id": "1"})
    usage = TOKENS | {"gen_ai.usage.cache_write_input_tokens": 4}
    recording.span(
        "chat", cycle, 0, 1, strands("chat") | usage, events=[("gen_ai.user.message", 0, {"content": "Go."})]
    )
    result = ("gen_ai.choice", 2, {"message": '[{"text": "Error: no hotels"}]'})
    recording.span("execute_tool t", cycle, 1, 2, strands("execute_tool") | {"tool.status": "error"}, events=[result])
    path = save(recording)
    run = loaded(path)
    assert (run.status, run.messages[0].content, run.usage.cache_write_tokens) == ("recovered", "Be brief.", 4)
    assert "no hotels" in findings(path)["failure"] and listed(path, "--where", "error:hotels")
    assert steps(path, "wrapper") == ["execute_event_loop_cycle"]


@pytest.mark.parametrize("retried", [False, True])
def test_a_vercel_stream_fails_with_its_last_call(retried, save):
    recording, call = Recording(), {"ai.operationId": "ai.streamText.doStream"}
    stream = recording.span("ai.streamText", None, 0, 9, {"ai.operationId": "ai.streamText"})
    recording.span("ai.streamText.doStream", stream, 0, 1, call, error="APICallError")
    if retried:
        recording.span("ai.streamText.doStream", stream, 2, 9, call)
    run = loaded(save(recording))
    assert (run.status, run.error) == (("recovered", None) if retried else ("error", "APICallError: it broke"))


def test_a_sub_agent_does_not_answer_for_an_agent_whose_span_never_arrived(save):
    recording = Recording()
    lost = recording.span("planner.run", None, 0, 9)
    recording.span("chat", lost, 0, 1, llm([("user", "Plan a trip.")]))
    recording.span("weather", lost, 1, 2, {KIND: "TOOL"})
    scout = recording.span("scout", lost, 2, 5, {KIND: "AGENT"})
    recording.span("chat", scout, 2, 5, llm([("user", "Find hotels.")], "Hotel Água."))
    recording.span("chat", lost, 5, 9, llm([]), error="BadRequestError")
    recording.spans.remove(lost)
    path = save(recording)
    found = loaded(path)
    assert (found.agent, found.status, found.input, found.output) == (None, "error", "Plan a trip.", None)
    assert "Hotel Água." in command("show", path, "--span", scout["spanId"]).stdout


@pytest.mark.parametrize("transfers", [False, True])
def test_an_agent_that_passes_the_run_to_sub_agents_has_their_question_and_answer(transfers, save):
    recording = Recording()
    outer = parent = recording.span("agent_run [desk]", None, 0, 9, {KIND: "AGENT"})
    if transfers:
        asked = llm([("user", "Plan a trip.")], calls=[("c1", "transfer_to_agent", {})])
        parent = recording.span("call_llm", outer, 0, 9, asked)
    for start, name, question, answer in ((1, "scout", "Plan a trip.", "May."), (5, "writer", "Context.", "Go.")):
        agent = recording.span(f"agent_run [{name}]", parent, start, start + 3)
        recording.span("call_llm", agent, start, start + 3, llm([("user", question)], answer))
    path = save(recording)
    run = loaded(path)
    assert (run.agent, run.answered_by, run.input, run.output) == ("desk", "writer", "Plan a trip.", "Go.")
    for options in ([], ["--span", outer["spanId"]], ["--conversation"]):
        assert "No content was recorded" not in command("show", path, *options).stdout


def test_google_adk_through_openinference_has_its_answer_in_an_event(save):
    recording, event = Recording(), {"content": {"parts": [{"text": "Go."}], "role": "model"}, "author": "desk"}
    recording.span("agent_run [desk]", None, 0, 9, {KIND: "AGENT", "output.value": json.dumps(event)})
    assert loaded(save(recording)).output == "Go."


@pytest.mark.parametrize(
    ("message", "status"),
    [
        ("ParentCommand(Command(graph='__parent__'))", "ok"),
        ("GraphInterrupt((Interrupt(value='ok?'),))", "ok"),
        ("(Interrupt(value='ok?'),)", "ok"),
        ("ValueError('no hotels')", "error"),
    ],
)
def test_the_exceptions_by_which_langgraph_hands_off_and_pauses_are_no_failures(message, status, save):
    recording, parent = Recording(), None
    for name, kind in (("planner", "chain"), ("tools", "chain"), ("ask", "tool")):
        metadata = {"thread_id": "t1"} if parent is None else {"langgraph_node": "tools"}
        attributes = {"langsmith.span.kind": kind} | {f"langsmith.metadata.{k}": v for k, v in metadata.items()}
        parent = recording.span(
            name, parent, 0, 9, attributes, events=[("exception", 9, {"exception.message": message})]
        )
        parent["status"] = {"code": 2}
    assert loaded(save(recording)).status == status


@pytest.mark.parametrize(
    ("kind", "output"),
    [({KIND: "AGENT"}, "output.value"), ({"langfuse.observation.type": "agent"}, "langfuse.observation.output")],
)
def test_the_state_of_a_paused_graph_is_not_its_answer(kind, output, save):
    state = {"messages": [{"type": "ai", "content": "", "tool_calls": [{"id": "c1", "name": "ask", "args": {}}]}]}
    recording = Recording()
    recording.span("planner", None, 0, 9, kind | {output: json.dumps(state)})
    assert loaded(save(recording)).output is None


def test_a_failed_strands_tool_in_the_latest_conventions(save):
    def details(key, part):
        return "gen_ai.client.inference.operation.details", 1, {key: json.dumps([{"role": "tool", "parts": [part]}])}

    events = [
        details("gen_ai.input.messages", {"type": "tool_call", "name": "search", "arguments": {"q": "hotels"}}),
        details("gen_ai.output.messages", {"type": "tool_call_response", "response": [{"text": "Error: none"}]}),
    ]
    attributes = {"gen_ai.provider.name": "strands-agents", "gen_ai.operation.name": "execute_tool"}
    recording = Recording()
    recording.span("execute_tool search", None, 0, 9, attributes | {"gen_ai.tool.status": "error"}, events=events)
    (call,) = loaded(save(recording)).tool_calls
    assert (call.arguments, call.result, call.ok) == ({"q": "hotels"}, "Error: none", False)


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        (llm([], "Hi."), "the request of mini in host was not recorded, only its response"),
        (llm([("user", "Hello.")]), "the response of mini in host was not recorded, only its request"),
        (llm([]), "No content was recorded"),
    ],
)
def test_a_replay_export_says_which_half_of_a_call_is_missing(attributes, cause, save):
    recording = Recording()
    recording.span("chat", recording.span("host", None, 0, 9, {KIND: "AGENT"}), 0, 9, attributes)
    assert cause in command("export", save(recording), "--format", "replay", status=2).stderr
