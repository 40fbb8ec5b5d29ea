"""Reads the service's responses, and checks what must hold for all of them."""

import json


def frames(response):
    assert response.status_code == 200 and response.headers["content-type"].startswith("text/event-stream")
    blocks = [block.split("\n") for block in response.text.split("\n\n") if block.startswith("event")]
    found = [(event.removeprefix("event: "), json.loads(data.removeprefix("data: "))) for event, data in blocks]
    assert [name for name, _ in found if name in ("done", "error")] == [found[-1][0]]
    return found


def reassemble(found):
    text = ""
    for name, data in found:
        text = text + data["text"] if name == "token" else "" if name == "discard" else text
    return text


def problem(response, status, code):
    body = response.json()
    assert (response.status_code, body["status"], body["code"]) == (status, status, code)
    assert response.headers["content-type"] == "application/problem+json"
    assert body["request_id"] == response.headers["x-request-id"]
    return body


def events(response):
    """Those of a Vercel or AG-UI stream."""
    assert response.status_code == 200 and response.headers["content-type"].startswith("text/event-stream"), (
        response.text
    )
    lines = (line.removeprefix("data: ") for line in response.text.split("\n") if line.startswith("data: "))
    return [json.loads(line) for line in lines if line != "[DONE]"]


async def opened(client, method, path, **options):
    """A stream whose headers have come. Read the rest with `await response.aread()`."""
    return await client.send(client.build_request(method, path, **options), stream=True)
