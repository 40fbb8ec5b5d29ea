"""Spellings that the real traces do not cover, written from each convention's names and each SDK's source."""

import json
import shutil
from pathlib import Path

import pytest

import agent_trace
from tests.support.checks import run_python
from tests.viewer.driving import findings, replay, shown, stats, tree
from tests.viewer.recording import Recording, set_attributes

CURRENT_IN = [
    {"role": "system", "parts": [{"type": "text", "content": "Be brief."}]},
    {"role": "user", "parts": [{"type": "text", "content": "[1, 2]"}]},
]
CALL = {"id": "c1", "name": "add", "arguments": '{"a": 1}'}
CURRENT_OUT = [{"role": "assistant", "parts": [{"type": "tool_call", **CALL}]}]
CHAT_IN = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "[1, 2]"}]
CHAT_OUT = {"role": "assistant", "tool_calls": [{"id": "c1", "function": CALL}]}
CURRENT = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "mini", "gen_ai.usage.input_tokens": 9}
OLDER = {"gen_ai.system": "openai", "gen_ai.request.model": "mini", "gen_ai.usage.prompt_tokens": 9}
STRUCTURED = {"gen_ai.input.messages": CURRENT_IN, "gen_ai.output.messages": CURRENT_OUT}

DIALECTS = {
    "structured values": (CURRENT | STRUCTURED, []),
    "details event": (CURRENT, [("gen_ai.client.inference.operation.details", 1, STRUCTURED)]),
    "prompt attributes": (
        OLDER | {"gen_ai.prompt": json.dumps(CHAT_IN), "gen_ai.completion": json.dumps([CHAT_OUT])},
        [],
    ),
    "content events": (
        OLDER,
        [
            ("gen_ai.content.prompt", 0, {"gen_ai.prompt": json.dumps(CHAT_IN)}),
            ("gen_ai.content.completion", 1, {"gen_ai.completion": json.dumps([CHAT_OUT])}),
        ],
    ),
    "message events": (
        OLDER,
        [
            ("gen_ai.system.message", 0, {"content": "Be brief."}),
            ("gen_ai.user.message", 0, {"content": "[1, 2]"}),
            ("gen_ai.choice", 1, {"message": json.dumps(CHAT_OUT)}),
        ],
    ),
    "pydantic-ai's first format": (
        CURRENT
        | {
            "logfire.json_schema": "{}",
            "events": json.dumps(
                [
                    *(each | {"event.name": f"gen_ai.{each['role']}.message"} for each in CHAT_IN),
                    {"event.name": "gen_ai.choice", "message": CHAT_OUT},
                ]
            ),
        },
        [],
    ),
    "older openllmetry": (
        OLDER
        | {"llm.request.type": "chat"}
        | {f"gen_ai.prompt.{n}.{key}": value for n, each in enumerate(CHAT_IN) for key, value in each.items()}
        | {f"gen_ai.completion.0.tool_calls.0.{key}": value for key, value in CALL.items()},
        [],
    ),
    "vercel 4, streaming": (
        {
            "ai.operationId": "ai.streamText.doStream",
            "ai.model.id": "mini",
            "ai.usage.promptTokens": 9,
            "ai.prompt.messages": json.dumps(CHAT_IN),
            "ai.response.toolCalls": json.dumps([{"toolCallId": "c1", "toolName": "add", "args": '{"a": 1}'}]),
        },
        [],
    ),
    "langfuse around the openai client": (
        {
            "langfuse.observation.type": "generation",
            "langfuse.observation.model.name": "mini",
            "langfuse.observation.usage_details": json.dumps({"prompt_tokens": 9, "total_tokens": 9}),
            "langfuse.observation.input": json.dumps({"messages": CHAT_IN, "tools": []}),
            "langfuse.observation.output": json.dumps(CHAT_OUT | {"content": None}),
        },
        [],
    ),
    "langsmith around the openai client": (
        CURRENT
        | {
            "langsmith.span.kind": "llm",
            "gen_ai.prompt": json.dumps({"messages": CHAT_IN, "model": "mini"}),
            "gen_ai.completion": json.dumps({"choices": [{"message": CHAT_OUT}]}),
        },
        [],
    ),
    "litellm's raw span for the responses api": (
        {
            "litellm.call_id": "1",
            "llm.openai.model": "mini",
            "llm.openai.instructions": "Be brief.",
            "llm.openai.input": repr(CHAT_IN[1:]),
            "llm.openai.output": repr([{"type": "function_call", **CALL, "call_id": "c1", "id": "fc_1"}]),
            "llm.openai.usage": repr({"input_tokens": 9}),
        },
        [],
    ),
    "openinference content parts": (
        {
            "openinference.span.kind": "LLM",
            "llm.model_name": "mini",
            "llm.token_count.prompt": 9,
            "llm.input_messages.10.message.role": "user",
            "llm.input_messages.10.message.contents.0.message_content.type": "text",
            "llm.input_messages.10.message.contents.0.message_content.text": "[1, 2]",
            "llm.input_messages.9.message.role": "system",
            "llm.input_messages.9.message.content": "Be brief.",
            "llm.output_messages.0.message.tool_calls.0.tool_call.id": "c1",
            "llm.output_messages.0.message.tool_calls.0.tool_call.function.name": "add",
            "llm.output_messages.0.message.tool_calls.0.tool_call.function.arguments": '{"a": 1}',
        },
        [],
    ),
}


def under_agent(usage=None):
    recording = Recording()
    attributes = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": "solo",
        "gen_ai.usage.input_tokens": usage,
    }
    return recording, recording.span("invoke_agent solo", None, 0, 9, attributes)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_dialect_gives_the_same_call(dialect, save):
    recording, agent = under_agent()
    attributes, events = DIALECTS[dialect]
    recording.span("call", agent, 0, 1, attributes, events=events)
    (call,) = replay(save(recording))["runs"][0]["calls"]
    assert (call["model"], call["instructions"]) == ("mini", "Be brief.")
    assert call["messages"] == [{"type": "input_text", "content": "[1, 2]"}]
    assert call["response"] == {
        "items": [{"type": "tool_use", "tool_use_id": "c1", "name": "add", "content": '{"a": 1}'}],
        "finish_reason": "tool_call",
        "usage": {"input_tokens": 9},
    }


@pytest.mark.parametrize(("outer", "inner"), [(9, 9), (9, None), (None, 9)])
def test_a_call_that_two_instrumentations_recorded_counts_once(outer, inner, save):
    recording, agent = under_agent(usage=9)
    first = recording.span("chat", agent, 0, 5, CURRENT | {"gen_ai.usage.input_tokens": outer})
    recording.span("chat", first, 1, 4, CURRENT | {"gen_ai.usage.input_tokens": inner})
    found = stats(save(recording))
    assert (found["model_calls"], found["input_tokens"], found["by_model"]["mini"]["input_tokens"]) == (1, 9, 9)


def test_a_hosted_agent_counts_its_own_usage_and_the_unknown_stays_unknown(save):
    found = stats(save(under_agent(usage=40)[0]))
    assert (found["by_agent"]["solo"]["input_tokens"], found["output_tokens"], found["cost"]) == (40, None, None)


def tokens(path):
    found = stats(path)
    return [found[f"{name}_tokens"] for name in ("input", "output", "cache_read", "cache_write", "reasoning")]


ADK = {"gen_ai.operation.name": "generate_content", "gcp.vertex.agent.event_id": "e", "gen_ai.usage.input_tokens": 100}
LANGFUSE = {"langfuse.observation.type": "generation"}


def adk(model, output, reasoning_key):
    return ADK | {"gen_ai.request.model": model, "gen_ai.usage.output_tokens": output, reasoning_key: 20}


# Each call had 100 tokens in and 50 out. Where they are given: 30 read from the cache, 10 written, 20 of reasoning.
USAGES = {
    "adk 2, gemini": (adk("gemini-2.5-flash", 50, "gen_ai.usage.reasoning.output_tokens"), [None, None, 20]),
    "adk 2, litellm": (adk("openai/o4-mini", 70, "gen_ai.usage.reasoning.output_tokens"), [None, None, 20]),
    "adk 1, gemini": (adk("gemini-2.5-flash", 30, "gen_ai.usage.experimental.reasoning_tokens"), [None, None, 20]),
    "adk 1, litellm": (adk("openai/o4-mini", 50, "gen_ai.usage.experimental.reasoning_tokens"), [None, None, 20]),
    "langfuse, anthropic": (
        LANGFUSE
        | {
            "langfuse.observation.usage_details": json.dumps(
                {"input": 60, "output": 50, "cache_read_input_tokens": 30, "cache_creation_input_tokens": 10}
            )
        },
        [30, 10, None],
    ),
    "langfuse, priority tier": (
        LANGFUSE
        | {"langfuse.observation.usage_details": json.dumps({"input": 100, "input_priority": 100, "output": 50})},
        [None, None, None],
    ),
    "litellm, anthropic": (
        {
            "llm.anthropic.messages": "[]",
            "llm.anthropic.usage": repr(
                {"input_tokens": 60, "output_tokens": 50}
                | {"cache_read_input_tokens": 30, "cache_creation_input_tokens": 10}
            ),
        },
        [30, 10, None],
    ),
    "pydantic-ai 1": (
        CURRENT
        | {"gen_ai.usage.input_tokens": 100, "gen_ai.usage.output_tokens": 50, "logfire.json_schema": "{}"}
        | {f"gen_ai.usage.details.{name}_tokens": count for name, count in (("cache_read", 30), ("reasoning", 20))},
        [30, None, 20],
    ),
    "an input that cannot hold its cached tokens": (
        CURRENT
        | {"gen_ai.usage.input_tokens": 5, "gen_ai.usage.output_tokens": 50}
        | {"gen_ai.usage.cache_read_input_tokens": 85, "gen_ai.usage.cache_creation_input_tokens": 10},
        [85, 10, None],
    ),
    "litellm, gemini": (
        {
            "llm.gemini.contents": "[]",
            "llm.gemini.usageMetadata": repr(
                {"promptTokenCount": 100, "candidatesTokenCount": 30}
                | {"thoughtsTokenCount": 20, "cachedContentTokenCount": 30}
            ),
        },
        [30, None, 20],
    ),
}


@pytest.mark.parametrize("case", USAGES)
def test_cached_tokens_are_inside_the_input_and_reasoning_inside_the_output(case, save):
    recording, (attributes, parts) = Recording(), USAGES[case]
    recording.span("call", None, 0, 1, attributes)
    assert tokens(save(recording)) == [100, 50, *parts]
    assert stats(save(recording))["model_calls"] == 1


def test_different_calls_that_nest_through_an_unknown_span_all_count(save):
    recording, agent = under_agent()
    outer = recording.span("chat", agent, 0, 9, CURRENT | {"gen_ai.usage.output_tokens": 1})
    unknown = recording.span("acme.tool", outer, 1, 8)
    recording.span("chat", unknown, 2, 7, CURRENT | {"gen_ai.usage.input_tokens": 5, "gen_ai.usage.output_tokens": 2})
    found = stats(save(recording))
    assert (found["model_calls"], found["input_tokens"]) == (2, 14)


def test_three_spans_of_one_call_count_once(save):
    recording, parent = under_agent()
    for usage in (None, 9, None):
        reported = {"gen_ai.usage.input_tokens": usage, "gen_ai.usage.output_tokens": usage}
        parent = recording.span("chat", parent, 0, 5, CURRENT | reported)
    found = stats(save(recording))
    assert (found["model_calls"], found["input_tokens"], found["complete"]) == (1, 9, True)


def test_a_graph_without_a_name_is_an_agent_and_a_node_called_agent_is_not(save):
    def observation(name, parent, kind, node=None):
        metadata = {"langfuse.observation.metadata.langgraph_node": node and json.dumps(node)}
        return recording.span(name, parent, 0, 9, {"langfuse.observation.type": kind} | metadata)

    recording = Recording()
    node = observation("agent", observation("LangGraph", None, "chain"), "agent", "agent")
    observation("ChatOpenAI", node, "generation", "agent")
    assert [span["kind"] for span in tree(save(recording))["spans"]] == ["agent", "wrapper", "model"]


def test_langsmiths_prompt_template_is_no_call_and_its_retriever_has_documents(save):
    recording = Recording()
    chain = recording.span("rag", None, 0, 9, {"langsmith.span.kind": "chain"})
    recording.span("template", chain, 0, 1, {"langsmith.span.kind": "prompt", "gen_ai.operation.name": "chat"})
    found = {"documents": [{"page_content": "Lisbon is sunny.", "metadata": {"score": 0.5}}]}
    retriever = {"langsmith.span.kind": "retriever", "gen_ai.operation.name": "embeddings"}
    recording.span("store", chain, 1, 2, retriever | {"gen_ai.completion": json.dumps(found)})
    path = save(recording)
    assert stats(path)["model_calls"] == 0
    assert [(each["content"], each["score"]) for each in shown(path)["documents"]] == [("Lisbon is sunny.", 0.5)]


def test_litellm_without_its_raw_spans_says_that_calls_may_be_missing(save):
    recording = Recording()
    recording.span("invoke_agent solo", None, 0, 9, CURRENT | {"litellm.call_id": "1", "gen_ai.agent.name": "solo"})
    path = save(recording)
    assert "USE_OTEL_LITELLM_REQUEST_SPAN" in findings(path)["incomplete"]
    assert stats(path)["by_agent"]["solo"]["input_tokens"] == 9


@pytest.mark.parametrize(
    ("attributes", "is_suspect"),
    [
        ({"acme.usage.promptTokens": 9}, True),
        ({"acme.llm.reply": "Hi."}, True),
        ({"user_agent.original": "curl", "auth.token": "x", "http.route": "/prompt"}, False),
    ],
)
def test_an_unknown_dialect_is_told_apart_from_a_trace_that_is_no_agents(attributes, is_suspect, save):
    recording = Recording()
    recording.span("work", None, 0, 9, attributes)
    path = save(recording)
    assert ("dialect that is not known" in findings(path).get("incomplete", "")) == is_suspect
    assert stats(path)["complete"] != is_suspect


def test_one_new_file_adds_a_dialect(save, tmp_path):
    package = shutil.copytree(Path(agent_trace.__file__).parent, tmp_path / "copy" / "agent_trace")
    (package / "dialects" / "sdks" / "acme.py").write_text(
        "from agent_trace.dialects.dialect import Dialect, attribute\n"
        "DIALECT = Dialect(facts={'model': ('acme.engine',)}, usage={'input_tokens': ('acme.in',)},"
        " content={'response': attribute('acme.reply')})"
    )
    recording = Recording()
    recording.span("work", None, 0, 9, {"acme.engine": "mini", "acme.in": 9, "acme.reply": "Hi."})
    script = f"import agent_trace; (r,) = agent_trace.load({str(save(recording))!r}); print(r.usage.tokens, r.output)"
    assert run_python(script, tmp_path, PYTHONPATH=str(package.parent)).stdout == "9 Hi.\n"


@pytest.mark.parametrize(
    ("agent_span", "tool_span"), [("agent run", "running tool"), ("invoke_agent a", "execute_tool t")]
)
def test_agents_and_tools_of_pydantic_ai_1_name_no_operation(agent_span, tool_span, save):
    recording = Recording()
    agent = recording.span(agent_span, None, 0, 9, {"logfire.msg": "a run", "agent_name": "a", "model_name": "mini"})
    group = recording.span("running tools", agent, 1, 2, {"logfire.msg": "running 1 tool", "tools": ["t"]})
    recording.span(tool_span, group, 1, 2, {"logfire.msg": "running tool: t", "gen_ai.tool.name": "t"})
    recording.span("app", agent, 3, 4, {"logfire.msg": "saving", "agent_name": "a"})
    kinds = [(span["kind"], span["label"]) for span in tree(save(recording))["spans"]]
    assert kinds == [("agent", "a"), ("wrapper", "running tools"), ("tool", "t"), ("span", "app")]


@pytest.mark.parametrize(
    ("claimed", "system", "complete"), [(9, "", True), (50, "", False), (50, "strands-agents", True)]
)
def test_an_agent_that_reports_more_than_its_calls_makes_the_total_incomplete(claimed, system, complete, save):
    recording, agent = under_agent(usage=claimed)
    set_attributes(agent, {"gen_ai.system": system})
    recording.span("chat", recording.span("step", agent, 0, 5), 0, 5, CURRENT | {"gen_ai.usage.output_tokens": 1})
    found = stats(save(recording))
    assert (found["input_tokens"], found["complete"]) == (9, complete)
