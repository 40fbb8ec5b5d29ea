"""One answer as the stream events of each provider's wire format."""

import json
from dataclasses import dataclass, field


@dataclass
class Answer:
    # A string is sent word by word, and a list piece by piece.
    text: str | list = ""
    reasoning: str = ""
    signature: str = ""
    # Each is (id, name, arguments).
    calls: list = field(default_factory=list)
    # Input, of which cached; output, of which reasoning.
    usage: tuple | None = (100, 80, 50, 30)
    finish: str = "stop"
    # After the first three events: "reset", "cut", "stall", "malformed" or "error". Or "empty".
    fault: str | None = None
    pace: float = 0


def words(text):
    if isinstance(text, list):
        return text
    return [word + " " for word in text.split(" ")[:-1]] + text.split(" ")[-1:] if text else []


def halves(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]]


def chat(answer, body):
    def chunk(delta, finish=None):
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return {
            "id": "chatcmpl-1",
            "object": "chat.completion.chunk",
            "created": 1,
            "model": body["model"],
            "choices": [choice],
        }

    yield chunk({"role": "assistant", "content": ""})
    routed = "/" in body["model"]
    for word in words(answer.reasoning):
        details = [{"type": "reasoning.text", "index": 0, "text": word}]
        yield chunk({"reasoning": word, "reasoning_details": details} if routed else {"reasoning_content": word})
    if answer.signature:
        yield chunk({"reasoning_details": [{"type": "reasoning.text", "index": 0, "signature": answer.signature}]})
    for word in words(answer.text):
        yield chunk({"content": word})
    for index, (call_id, name, arguments) in enumerate(answer.calls):
        function = {"name": name, "arguments": ""}
        yield chunk({"tool_calls": [{"index": index, "id": call_id, "type": "function", "function": function}]})
        for half in halves(arguments):
            yield chunk({"tool_calls": [{"index": index, "function": {"arguments": half}}]})
    yield chunk({}, "tool_calls" if answer.calls and answer.finish == "stop" else answer.finish)
    if answer.usage:
        given, cached, produced, reasoning = answer.usage
        usage = {
            "prompt_tokens": given,
            "completion_tokens": produced,
            "total_tokens": given + produced,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }
        yield chunk({}) | {"choices": [], "usage": usage}
    yield "[DONE]"


def responses(answer, body):
    for number, event in enumerate(_responses(answer, body)):
        yield event | {"sequence_number": number}


def _responses(answer, body):
    response = {
        "id": "resp_1",
        "object": "response",
        "created_at": 1,
        "model": body["model"],
        "output": [],
        "tools": [],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
    }
    yield {"type": "response.created", "response": response | {"status": "in_progress"}}
    output = []

    def stream_item(begun, finished, delta_type, pieces, **fields):
        place = {"output_index": len(output)}
        yield {"type": "response.output_item.added", "item": begun} | place
        for piece in pieces:
            yield {"type": f"response.{delta_type}.delta", "item_id": begun["id"], "delta": piece} | place | fields
        output.append(begun | finished)
        yield {"type": "response.output_item.done", "item": output[-1]} | place

    if answer.reasoning or answer.signature:
        item = {"type": "reasoning", "id": "rs_1", "summary": []}
        signed = {"encrypted_content": answer.signature} if answer.signature else {}
        yield from stream_item(item, signed, "reasoning_text", words(answer.reasoning), content_index=0)
    if answer.text:
        item = {"type": "message", "id": "msg_1", "role": "assistant", "status": "in_progress", "content": []}
        content = [{"type": "output_text", "text": "".join(answer.text), "annotations": []}]
        finished = {"status": "completed", "content": content}
        yield from stream_item(item, finished, "output_text", words(answer.text), content_index=0, logprobs=[])
    for index, (call_id, name, arguments) in enumerate(answer.calls, 1):
        item = {"type": "function_call", "id": f"fc_{index}", "call_id": call_id, "name": name, "arguments": ""}
        yield from stream_item(item, {"arguments": arguments}, "function_call_arguments", halves(arguments))
    response["output"] = output
    if answer.usage:
        given, cached, produced, reasoning = answer.usage
        response["usage"] = {
            "input_tokens": given,
            "output_tokens": produced,
            "total_tokens": given + produced,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": reasoning},
        }
    status = "completed" if answer.finish == "stop" else "incomplete"
    if status == "incomplete":
        response["incomplete_details"] = {"reason": answer.finish.replace("length", "max_output_tokens")}
    yield {"type": f"response.{status}", "response": response | {"status": status}}


def anthropic(answer, body):
    given, cached, produced, _ = answer.usage or (0, 0, 0, 0)
    usage = {"input_tokens": given - cached, "cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}
    message = {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": body.get("model", "claude"),
        "content": [],
    }
    yield {"type": "message_start", "message": message | {"usage": usage | {"output_tokens": 0}}}
    blocks = []
    if answer.reasoning:
        deltas = [{"type": "thinking_delta", "thinking": word} for word in words(answer.reasoning)]
        signed = [{"type": "signature_delta", "signature": answer.signature}] if answer.signature else []
        blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas + signed))
    if answer.text:
        blocks.append(
            ({"type": "text", "text": ""}, [{"type": "text_delta", "text": word} for word in words(answer.text)])
        )
    for call_id, name, arguments in answer.calls:
        deltas = [{"type": "input_json_delta", "partial_json": half} for half in halves(arguments)]
        blocks.append(({"type": "tool_use", "id": call_id, "name": name, "input": {}}, deltas))
    for index, (block, deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    reasons = {"length": "max_tokens", "content_filter": "refusal", "stop": "tool_use" if answer.calls else "end_turn"}
    yield {
        "type": "message_delta",
        "delta": {"stop_reason": reasons.get(answer.finish, answer.finish)},
        "usage": {"output_tokens": produced},
    }
    yield {"type": "message_stop"}


def gemini(answer, body):
    def chunk(parts, **more):
        return {"candidates": [{"index": 0, "content": {"role": "model", "parts": parts}, **more}], "responseId": "r1"}

    for word in words(answer.reasoning):
        yield chunk([{"text": word, "thought": True}])
    for word in words(answer.text):
        yield chunk([{"text": word}])
    parts = [
        {"functionCall": {"name": name, "args": json.loads(arguments or "{}")}} for _, name, arguments in answer.calls
    ]
    parts = parts or [{"text": ""}]
    if answer.signature:
        parts[0]["thoughtSignature"] = answer.signature
    reasons = {"stop": "STOP", "length": "MAX_TOKENS", "content_filter": "SAFETY"}
    last = chunk(parts, finishReason=reasons.get(answer.finish, answer.finish))
    if answer.usage:
        given, cached, produced, reasoning = answer.usage
        last["usageMetadata"] = {
            "promptTokenCount": given,
            "cachedContentTokenCount": cached,
            "candidatesTokenCount": produced - reasoning,
            "thoughtsTokenCount": reasoning,
            "totalTokenCount": given + produced,
        }
    yield last


FORMATS = {"chat": chat, "responses": responses, "anthropic": anthropic, "gemini": gemini}


def whole(name, answer, body):
    """The answer as one JSON object, which is what a request without streaming gets."""
    events = list(FORMATS[name](answer, body))
    if name == "responses":
        return events[-1]["response"]
    if name == "gemini":
        calls = events[-1]["candidates"][0]["content"]["parts"] if answer.calls else []
        events[-1]["candidates"][0]["content"]["parts"] = ([{"text": answer.text}] if answer.text else []) + calls
        return events[-1]
    if name == "anthropic":
        message, ending = events[0]["message"], events[-2]
        text = [{"type": "text", "text": answer.text}] if answer.text else []
        calls = [{"type": "tool_use", "id": id, "name": to, "input": json.loads(text)} for id, to, text in answer.calls]
        return message | ending["delta"] | {"content": text + calls, "usage": message["usage"] | ending["usage"]}
    calls = [
        {"id": id, "type": "function", "function": {"name": to, "arguments": text}} for id, to, text in answer.calls
    ]
    message = {"role": "assistant", "content": answer.text or None} | ({"tool_calls": calls} if calls else {})
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if calls else answer.finish}
    return events[-2] | {"object": "chat.completion", "choices": [choice]}


def format_of(path):
    markers = {
        "/responses": "responses",
        "/messages": "anthropic",
        "rawpredict": "anthropic",
        "generatecontent": "gemini",
    }
    return next((name for marker, name in markers.items() if marker in path.lower()), "chat")


OVERLOADED_EVENTS = {
    "chat": {"error": {"message": "Overloaded", "type": "server_error", "code": 503}},
    "responses": {"type": "error", "code": "server_is_overloaded", "message": "Overloaded", "sequence_number": 9},
    "anthropic": {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}},
    "gemini": {"error": {"code": 503, "message": "The model is overloaded.", "status": "UNAVAILABLE"}},
}

OVERFLOW_MESSAGES = {
    "chat": "This endpoint's maximum context length is 8192 tokens. However, you requested 9000 tokens.",
    "responses": "Your input exceeds the context window of this model.",
    "anthropic": "prompt is too long: 210000 tokens > 200000 maximum",
    "gemini": "The input token count (1200000) exceeds the maximum number of tokens allowed (1048576).",
}


def encode(event):
    name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
    return f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()
