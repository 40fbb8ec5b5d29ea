import asyncio
import os
import pty
import re
import select
import signal
import subprocess
import sys
import textwrap
import time

import httpx
import pytest

from tests.support.checks import read_spans, run_python, stats
from tests.support.server import eventually, free_port
from tests.support.wire import Answer

SPANWISE = [sys.executable, "-m", "spanwise"]
APP = """
    import asyncio
    from spanwise import *
    from spanwise.testing import *

    @tool(needs_approval=True)
    async def pay(amount: int):
        return "paid"

    async def nap(seconds: float):
        await asyncio.sleep(seconds)

    def answer(request):
        last = request.messages[-1].content
        steps = {"pay": call("pay", amount=5), "hang": call("nap", seconds=600), "nap": call("nap", seconds=1)}
        steps |= {"escape": "\\x1b]0;owned\\x07\\r", "fail": ModelFailure("client", "Too long.")}
        return steps.get(last, f"Message {len(request.messages)} is <{last}>.")

    down = ScriptedModel(lambda request: ModelFailure("auth"), name="down")
    agent = Agent([down, ScriptedModel(answer)], tools=[pay, nap])
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "app.py").write_text(textwrap.dedent(APP))
    return tmp_path


def spanwise(folder, *arguments, input="", **variables):
    return subprocess.run(
        [*SPANWISE, *arguments], cwd=folder, input=input, env=os.environ | variables, capture_output=True, text=True
    )


class Terminal:
    def __init__(self, folder, *arguments):
        self._screen, child = pty.openpty()
        # Opening the terminal in a new session makes it the controlling one, so Ctrl+C becomes a signal.
        code = "import os, signal, sys; signal.signal(2, signal.SIG_DFL); os.login_tty(0); "
        code += "os.execv(sys.argv[1], sys.argv[1:])"
        environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "COLUMNS": "120", "LINES": "40"}
        self.process = subprocess.Popen(
            [sys.executable, "-c", code, *SPANWISE, *arguments], cwd=folder, stdin=child, env=environment
        )
        os.close(child)
        self._unread = ""

    def type(self, keys):
        os.write(self._screen, keys.encode())

    def expect(self, text):
        deadline = time.monotonic() + 60
        while text not in self._unread:
            assert time.monotonic() < deadline, self._unread
            if select.select([self._screen], [], [], 0.1)[0]:
                self._unread += os.read(self._screen, 65536).decode(errors="replace")
        self._unread = self._unread.partition(text)[2]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()
        os.close(self._screen)


def test_the_demo_prints_its_trace_when_piped(tmp_path):
    done = spanwise(tmp_path, "demo")
    assert done.returncode == 0 and "scripted" in done.stdout.splitlines()[0] and done.stderr == ""
    assert all(text in done.stdout for text in ("agent flights", "agent hotels", "rate_limit", "fallback", "368 euros"))
    totals = stats(tmp_path / ".traces")
    assert [totals[key] for key in ("agents", "model_calls", "tool_calls", "error_spans")] == [3, 8, 5, 2]


def test_the_demo_opens_the_viewer_in_a_terminal(tmp_path):
    with Terminal(tmp_path, "demo") as terminal:
        terminal.expect("\x1b[?1049h")
        terminal.expect("search_hotels")
        terminal.type("q")
        terminal.expect("\x1b[?1049l")


def test_the_demo_on_another_server_sends_no_provider_key(tmp_path, server):
    server.script(Answer(calls=[("a", "hotels", '{"input": "Find one."}')]), "Casa Azul.", "Stay at Casa Azul.")
    done = spanwise(tmp_path, "demo", "--model", "openai:local", "--base-url", server.url, OPENAI_API_KEY="sk-secret")
    assert (
        "Stay at Casa Azul." in done.stdout
        and "agent hotels" in done.stdout
        and "sk-secret" not in str(server.requests)
    )
    refused = spanwise(tmp_path, "demo", "--model", "openai:gpt-4.1-mini")
    assert refused.returncode == 1 and "OPENAI_API_KEY" in refused.stderr and "Traceback" not in refused.stderr


def test_chat_in_a_terminal(folder):
    with Terminal(folder, "chat", "app:agent") as terminal:

        def send(keys, expected):
            terminal.expect("\x1b[?2004h")
            terminal.type(keys)
            terminal.expect(expected)

        send("elo\x1b[Dl\x01h\r", "falling back to scripted:scripted")
        terminal.expect("Message 1 is <hello>.")
        send("\x1b[A\r", "Message 3 is <hello>.")
        send("hang\r", "[nap ")
        terminal.type("\x03")
        terminal.expect("[stopped]")
        send("alive\r", "Message 8 is <alive>.")
        send("/reset\r", "forgotten")
        send("pay\r", 'approval needed: pay {"amount":5}')
        send("y\r", "Message 3 is <paid>.")
        send("/exit\r", "exit")
        assert terminal.process.wait(60) == 0


def test_chat_with_piped_input(folder):
    done = spanwise(folder, "chat", "app.py", input="\ufeffhi\r\n\r\nescape\r\nfail\npay\nno\npay\nwait\n")
    assert re.findall(r"Message (\d+) is <(\w+)", done.stdout) == [("1", "hi"), ("7", "The"), ("12", "wait")]
    assert r"\x1b]0;owned\x07\r" in done.stdout and "Too long." in done.stdout and done.returncode == 1


@pytest.mark.parametrize(
    ("file", "real", "said"),
    [
        ("", {}, "offline model, since AGENT_PROVIDER"),
        ("AGENT_PROVIDER=anthropic\nOPENAI_API_KEY=key", {}, "offline model, since ANTHROPIC_API_KEY"),
        ("\ufeffAGENT_PROVIDER=OpenAI\r\nOPENAI_API_KEY=key\r\n", {}, "Using openai:"),
        ("AGENT_PROVIDER=openai\nOPENAI_API_KEY=key", {"AGENT_PROVIDER": "gemini"}, "GEMINI_API_KEY"),
        ("AGENT_PROVIDER=openai\nOPENAI_API_KEY=key", {"ENV_FILE": "missing"}, "not a file"),
    ],
)
def test_the_starter_needs_a_provider_and_its_own_key(tmp_path, file, real, said):
    (tmp_path / ".env").write_text(file)
    assert said in spanwise(tmp_path, "chat", **real).stderr


def test_mistakes_are_named(folder):
    assert "SPANWISE_TOKEN" in spanwise(folder, "serve", "--host", "0.0.0.0", "--port", "0", "nowhere").stderr
    assert "no module nowhere" in spanwise(folder, "chat", "nowhere:agent").stderr
    assert "no Agent called pay" in spanwise(folder, "chat", "app:pay").stderr
    code = "import sys; sys.modules['redis'] = None; import spanwise; spanwise.RedisStore('redis://127.0.0.1:1')"
    assert 'pip install "spanwise[redis]"' in run_python(code, folder, check=False).stderr


@pytest.mark.parametrize(
    ("command", "options", "said"),
    [
        ("chat", "deps_type=int", "of the type int. To give deps, call spanwise.cli"),
        ("serve", "deps_type=int", "of the type int. To give deps, call spanwise.service.create_app"),
        ("serve", "middleware=[Conversation(DiskStore('own.py/data'))]", "The store cannot be written"),
    ],
)
def test_an_agent_that_could_answer_nothing_is_refused_at_once(tmp_path, command, options, said):
    imports = "from spanwise import *\nfrom spanwise.testing import *\n"
    (tmp_path / "own.py").write_text(f"{imports}agent = Agent(ScriptedModel([]), {options})")
    done = spanwise(tmp_path, command, "own", *(["--port", "0"] if command == "serve" else []))
    assert done.returncode == 1 and said in done.stderr and "Traceback" not in done.stderr


async def test_shutdown_drains_runs_and_flushes_spans(folder, launch):
    port = free_port()
    process = launch([*SPANWISE, "serve", "app:agent", "--port", port, "--approver", "caller"], port, cwd=folder)
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=30) as client:
        both = asyncio.gather(*(client.post(path, json={"message": "nap"}) for path in ("/v1/chat", "/v1/chat/stream")))
        await eventually(
            lambda: sum(span["name"] == "message tool_use" for span in read_spans(folder / ".traces")) == 2
        )
        process.send_signal(signal.SIGTERM)
        buffered, streamed = await both
    process.wait(30)
    assert buffered.json()["iterations"] == 2 and "event: done" in streamed.text
    assert sum(span["name"].startswith("POST") for span in read_spans(folder / ".traces")) == 2


@pytest.mark.integration
async def test_two_replicas_on_redis_continue_one_conversation(folder, launch, redis_url):
    ports = [free_port(), free_port()]
    for port in ports:
        options = ["--port", port, "--store", redis_url, "--approver", "caller"]
        launch([*SPANWISE, "serve", "app:agent", *options], port, cwd=folder)
    async with httpx.AsyncClient(timeout=30) as client:

        async def say(port, **body):
            return (await client.post(f"http://127.0.0.1:{port}/v1/chat", json={"message": "hi", **body})).json()

        conversation_id = (await say(ports[0]))["conversation_id"]
        replies = await asyncio.gather(*(say(port, conversation_id=conversation_id) for port in ports * 2))
    assert sorted(reply["answer"] for reply in replies) == [f"Message {count} is <hi>." for count in (3, 5, 7, 9)]
