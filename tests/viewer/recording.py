"""Writes traces as docs/trace-format.md describes them, without using the SDK or the viewer. Times are in ms."""

import base64
import itertools
import json

EPOCH = 1_790_000_000 * 10**9
HISTORY = {"spanwise.message.origin": "history"}
_ids = itertools.count(1)


def wrap(value):
    if isinstance(value, list):
        return {"arrayValue": {"values": [wrap(each) for each in value]}}
    if isinstance(value, dict):
        return {"kvlistValue": {"values": pairs(value)}}
    if isinstance(value, bytes):
        return {"bytesValue": base64.b64encode(value).decode()}
    tag = {str: "stringValue", bool: "boolValue", int: "intValue", float: "doubleValue"}[type(value)]
    return {tag: str(value) if tag == "intValue" else value}


def pairs(attributes):
    return [{"key": key, "value": wrap(value)} for key, value in attributes.items() if value is not None]


def request(spans):
    resource = {"attributes": pairs({"service.name": "shop"})}
    return {"resourceSpans": [{"resource": resource, "scopeSpans": [{"scope": {"name": "tests"}, "spans": spans}]}]}


def log_request(records):
    resource = {"attributes": pairs({"service.name": "shop"})}
    return {"resourceLogs": [{"resource": resource, "scopeLogs": [{"logRecords": records}]}]}


def set_attributes(span, attributes):
    span["attributes"] = [each for each in span["attributes"] if each["key"] not in attributes] + pairs(attributes)


class Recording:
    def __init__(self, at=0, capture=True):
        self.trace_id = f"{next(_ids):08x}"[::-1].ljust(32, "a")
        self.spans, self.logs = [], []
        self.at = at
        self.capture = capture

    def time(self, ms):
        return str(EPOCH + (self.at + ms) * 10**6)

    def span(self, name, parent, start, end, attributes=None, error=None, events=()):
        span = {
            "traceId": self.trace_id,
            "spanId": f"{next(_ids):016x}",
            "parentSpanId": parent["spanId"] if parent else "",
            "name": name,
            "startTimeUnixNano": self.time(start),
            "attributes": pairs({**(attributes or {}), "error.type": error}),
        }
        if end is not None:
            span["endTimeUnixNano"] = self.time(end)
        if error:
            span["status"] = {"code": 2}
            exception = {"exception.type": error, "exception.message": "it broke", "exception.stacktrace": "in app.py"}
            events = [*events, ("exception", end, exception)]
        span["events"] = [{"name": n, "timeUnixNano": self.time(ms), "attributes": pairs(a)} for n, ms, a in events]
        self.spans.append(span)
        return span

    def log(self, span, at, name, body=None, attributes=None):
        record = {"timeUnixNano": self.time(at), "eventName": name, "attributes": pairs(attributes or {})}
        record |= {"traceId": self.trace_id, "spanId": span["spanId"] if span else ""}
        self.logs.append(record | ({} if body is None else {"body": wrap(body)}))
        return self.logs[-1]

    def score(self, name, value=None, at=5000, label=None, explanation=None, error=None):
        fields = {"name": name, "score.value": value, "score.label": label, "explanation": explanation}
        attributes = {f"gen_ai.evaluation.{key}": each for key, each in fields.items()} | {"error.type": error}
        self.log(None, at, "gen_ai.evaluation.result", attributes=attributes)
        return self

    def agent(self, name, start, end, question, parent=None, error=None, instructions="Be brief."):
        return Run(self, name, parent, start, end, question, error, instructions)

    def named(self, name):
        return [span for span in self.spans if span["name"] == name]

    def lines(self):
        requests = [request([span]) for span in self.spans] + [log_request([record]) for record in self.logs]
        return "".join(json.dumps(each) + "\n" for each in requests)

    def write(self, path):
        with open(path, "a") as file:
            file.write(self.lines())
        return path


def said(role, text):
    return json.dumps([{"role": role, "parts": [{"type": "text", "content": text}]}])


class Run:
    def __init__(self, recording, name, parent, start, end, question, error, instructions):
        self.recording, self.instructions = recording, instructions
        self.active = name
        self.history, self.indexes, self.holder = [], itertools.count(), None
        attributes = {"spanwise.type": "agent", "gen_ai.agent.name": name}
        attributes |= self.content({"gen_ai.input.messages": said("user", question[:200])})
        self.span = recording.span(f"invoke_agent {name}", parent, start, end, attributes, error)
        self.message("input_text", self.span, start, "user", {"type": "text", "content": question})

    def content(self, attributes):
        return attributes if self.recording.capture else {}

    def message(self, kind, parent, at, role, part):
        self.history.append(next(self.indexes))
        content = json.dumps({"role": role, "parts": [part]})
        attributes = {"spanwise.type": "message", "spanwise.message.type": kind}
        attributes |= self.content({"spanwise.message.index": self.history[-1], "spanwise.message.content": content})
        return self.recording.span(f"message {kind}", parent, at, at, attributes)

    def chat(self, start, end, answer=None, calls=(), model="mini", tokens=(100, 10), error=None, reason="first_try"):
        """`calls` are (id, name, arguments). The previews are nonsense, as a reader must not rely on them."""
        attributes = {
            "spanwise.type": "model",
            "gen_ai.agent.name": self.active,
            "gen_ai.provider.name": "acme",
            "gen_ai.request.model": model,
            "spanwise.attempt.reason": reason,
            "http.response.status_code": 429 if error == "rate_limit" else None,
        }
        if not error and end is not None:
            attributes["gen_ai.usage.input_tokens"], attributes["gen_ai.usage.output_tokens"] = tokens
            attributes["spanwise.cost"] = sum(tokens) / 1e5
        attributes |= self.content(
            {
                "spanwise.request.messages": ",".join(map(str, self.history)),
                "gen_ai.input.messages": said("user", "only a preview"),
                "gen_ai.output.messages": answer and said("assistant", "only a preview"),
                "spanwise.truncated": ["gen_ai.input.messages"],
                "gen_ai.tool.definitions": json.dumps([{"name": "search", "description": "Finds.", "parameters": {}}]),
                "spanwise.request.instructions_span": self.holder and self.holder["spanId"],
                "gen_ai.system_instructions": None
                if self.holder
                else json.dumps([{"type": "text", "content": self.instructions}]),
            }
        )
        span = self.recording.span(f"chat {model}", self.span, start, end, attributes, error)
        self.holder = self.holder or span
        if answer:
            self.message("output_text", span, end, "assistant", {"type": "text", "content": answer})
            if self.recording.capture and not calls:
                self.preview_answer(answer)
        for call_id, name, arguments in calls:
            part = {"type": "tool_call", "id": call_id, "name": name, "arguments": arguments}
            self.message("tool_use", span, end, "assistant", part)
        return span

    def preview_answer(self, answer):
        is_cut = len(answer) > 200
        preview = said("assistant", answer[:200] + "…" if is_cut else answer)
        set_attributes(self.span, {"gen_ai.output.messages": preview})
        if is_cut:
            set_attributes(self.span, {"spanwise.truncated": ["gen_ai.output.messages"]})

    def tool(self, call, start, end, result="done", error=None, events=()):
        call_id, name, arguments = call
        attributes = {"spanwise.type": "tool", "gen_ai.tool.name": name, "gen_ai.tool.call.id": call_id}
        attributes["gen_ai.agent.name"] = self.active
        attributes |= self.content({"gen_ai.tool.call.arguments": json.dumps(arguments)})
        span = self.recording.span(f"execute_tool {name}", self.span, start, end, attributes, error, events)
        if end is not None:
            part = {"type": "tool_call_response", "id": call_id, "response": result, "is_error": bool(error)}
            self.message("tool_result_text", span, end, "tool", part)
        return span

    def hand_off(self, target, start, end, instructions):
        """A model call that asks for the handoff, and the tool span that makes it."""
        call = (f"to-{target}", f"transfer_to_{target}", {})
        self.chat(start, end - 1, calls=[call])
        span = self.tool(call, end - 1, end, f"Transferred to {target}.")
        set_attributes(span, {"gen_ai.transfer.mode": "pass_control", "gen_ai.transfer.target.name": target})
        set_attributes(self.span, {"spanwise.answered_by": target})
        self.active, self.instructions, self.holder = target, instructions, None


def trip(at=0, capture=True, city="Lisbon", answer="Go in May.", ids="call", swap=False, instructions="Be brief."):
    """A planner falls back, then runs a scout and a failing tool in parallel. 600 tokens in, 60 out."""
    recording = Recording(at, capture)
    planner = recording.agent("planner", 0, 1000, "Plan a trip.", instructions=instructions)
    ask, weather = (f"{ids}1", "ask_scout", {"input": "Find hotels."}), (f"{ids}2", "weather", {"city": city})
    planner.chat(10, 60, model="large", error="rate_limit")
    planner.chat(60, 200, calls=[ask, weather], reason="fallback")
    tool = planner.tool(ask, 210 if swap else 200, 800, "Hotel Água.")
    planner.tool(weather, 200 if swap else 210, 300, "The tool failed.", error="TimeoutError")
    scout, search = recording.agent("scout", 220, 790, "Find hotels.", tool), (f"{ids}3", "search", {"q": "hotels"})
    scout.chat(220, 300, calls=[search], tokens=(50, 5))
    scout.tool(search, 300, 700, "Água, 120 euros")
    scout.chat(700, 790, "Hotel Água.", tokens=(150, 15), reason="after_tools")
    planner.chat(800, 1000, answer, tokens=(300, 30), reason="after_tools")
    return recording


def greeting(at=0, name="greeter", question="Hello there.", end=100, tokens=(10, 1), error=None):
    recording = Recording(at)
    recording.agent(name, 0, end, question, error=error).chat(
        0, end, None if error else "Hi.", tokens=tokens, error=error
    )
    return recording


def conversation(questions, conversation_id="chat-1", at=0):
    """One trace for each question. Each run is given what was said before, as its history."""
    recordings = []
    for number, question in enumerate(questions):
        recording = Recording(at + 1000 * number)
        agent = recording.agent("host", 0, 100, questions[0])
        for index in range(number):
            set_attributes(recording.spans[-1], HISTORY)
            answer = {"type": "text", "content": f"Answer {index + 1}."}
            set_attributes(agent.message("output_text", agent.span, 0, "assistant", answer), HISTORY)
            agent.message("input_text", agent.span, 0, "user", {"type": "text", "content": questions[index + 1]})
        asked = {"gen_ai.conversation.id": conversation_id, "gen_ai.input.messages": said("user", question)}
        set_attributes(agent.span, asked)
        agent.chat(0, 100, f"Answer {number + 1}.")
        recordings.append(recording)
    return recordings
