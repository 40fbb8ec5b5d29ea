"""SIGTERM: spans are saved when nothing handles it, and it stays the application's when something does."""

import os
import shutil
import signal
import subprocess
import sys
import textwrap
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from tests.support.checks import read_spans, run_python
from tests.support.server import eventually, free_port
from tests.tracing.support import (
    PROTOCOLS,
    Answer,
    assert_each_once,
    cancelled,
    receiving,
    running,
    script,
    signal_when_blocked,
)

OPEN_SPANS = ["execute_tool hang", "invoke_agent agent"]
UNHANDLED = {
    "plain": "configure_tracing(directory='traces'); hanging.run_sync('Go.')",
    "set up on a thread": """
        (thread := threading.Thread(target=lambda: configure_tracing(directory='traces'))).start()
        thread.join()
        hanging.run_sync('Go.')
    """,
    "run on a thread": """
        configure_tracing(directory='traces')
        threading.Thread(target=hanging.run_sync, args=['Go.']).start()
    """,
    "after asyncio's handler is removed": """
        configure_tracing(directory='traces')
        async def main():
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, print)
        asyncio.run(main())
        hanging.run_sync('Go.')
    """,
    "gevent": "configure_tracing(directory='traces'); hanging.run_sync('Go.')",
}


def terminate(process):
    """Signal it once it is ready. Returns what it printed after that, and to stderr."""
    assert process.stdout.readline(), process.stderr.read()
    signal_when_blocked(process.pid)
    return process.communicate(timeout=60)


@pytest.mark.parametrize(("how", "protocol"), [*((how, PROTOCOLS[0]) for how in UNHANDLED), ("plain", "grpc")])
def test_an_unhandled_sigterm_cancels_open_spans_and_still_kills(how, protocol, tmp_path):
    first = "from gevent import monkey; monkey.patch_all()" if how == "gevent" else ""
    with (
        receiving(protocol) as receiver,
        running(UNHANDLED[how], tmp_path, first=first, **receiver.variables) as process,
    ):
        assert terminate(process) == ("", "")
    assert process.returncode == -signal.SIGTERM and cancelled(receiver.spans) == OPEN_SPANS
    assert_each_once(receiver.spans, 5)
    assert_each_once(read_spans(tmp_path / "traces", "*.jsonl"), 5)


@pytest.mark.parametrize("destination", ["collector", "directory"])
def test_sigterm_in_an_outage_reports_the_count_and_the_application_does_no_more(destination, tmp_path):
    (tmp_path / "file").touch()
    arguments = {"collector": f"otlp_endpoint='http://127.0.0.1:{free_port()}'", "directory": "directory='file/traces'"}
    code = f"""
        configure_tracing({arguments[destination]})
        agent.run_sync("Hi")
        job = new_trace("job")
        signal.raise_signal(signal.SIGTERM)
        print("went on", flush=True)
    """
    done = run_python(script(code), tmp_path, check=False)
    (line,) = done.stderr.splitlines()
    assert "dropped 5 spans" in line and (done.returncode, done.stdout) == (-signal.SIGTERM, "")


def test_sigterm_while_the_application_holds_a_spans_lock_loses_nothing(tmp_path):
    code = """
        from opentelemetry import trace
        class Interrupting:
            def __str__(self):
                signal.raise_signal(signal.SIGTERM)
                return "text"
        configure_tracing()
        with with_trace("job"):
            # OTel turns the value into text while it holds the span's lock.
            trace.get_current_span().set_attribute("value", Interrupting())
            time.sleep(600)
    """
    assert run_python(script(code), tmp_path, check=False).returncode == -signal.SIGTERM
    assert [span["attributes"]["spanwise.cancelled"] for span in read_spans(tmp_path / ".traces")] == [True]


def test_sigterm_while_a_span_is_ending_loses_nothing(tmp_path):
    code = """
        class Interrupting:
            def event(self, event):
                signal.raise_signal(signal.SIGTERM)
        register_global_tracer(Interrupting())
        configure_tracing()
        with_trace("job").end()
    """
    assert run_python(script(code), tmp_path, check=False).returncode == -signal.SIGTERM
    assert_each_once(read_spans(tmp_path / ".traces"), 1)


HANDLED = {
    "before": "signal.signal(signal.SIGTERM, stop); configure_tracing()",
    "after": "configure_tracing(); signal.signal(signal.SIGTERM, stop)",
    "only if unhandled": """
        configure_tracing()
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, stop)
    """,
    "calling the earlier one": """
        configure_tracing()
        def chained(number, frame):
            if callable(earlier):
                earlier(number, frame)
            stop()
        earlier = signal.signal(signal.SIGTERM, chained)
    """,
    "asyncio": "configure_tracing(); loop.add_signal_handler(signal.SIGTERM, stop)",
    "ignored": "signal.signal(signal.SIGTERM, signal.SIG_IGN); configure_tracing(); stop()",
    "from C": """
        import ctypes
        native = ctypes.CFUNCTYPE(None, ctypes.c_int)(stop)
        ctypes.CDLL(None).signal(signal.SIGTERM, native)
        configure_tracing()
    """,
}


@pytest.mark.parametrize("how", HANDLED)
def test_an_application_that_handles_sigterm_finishes_its_run_and_keeps_its_status(how, tmp_path):
    if how == "from C" and sys.platform != "linux":
        pytest.skip("only Linux tells of such handlers")
    before = """
        loop, stopping = asyncio.new_event_loop(), asyncio.Event()
        def stop(*arguments):
            loop.call_soon_threadsafe(stopping.set)
    """
    after = """
        async def work():
            signal.raise_signal(signal.SIGTERM)
            await stopping.wait()
        loop.run_until_complete(Agent(ScriptedModel([call("work"), "Done."]), tools=[work]).run("Go."))
        sys.exit(7)
    """
    code = "\n".join(map(textwrap.dedent, (before, HANDLED[how], after)))
    assert run_python(script(code), tmp_path, check=False).returncode == 7
    assert_each_once(spans := read_spans(tmp_path / ".traces"), 8)
    assert "spanwise.cancelled" not in str(spans)


def test_a_terminated_child_dies_at_once_or_with_its_own_spans_saved(tmp_path):
    code = """
        import multiprocessing
        context = multiprocessing.get_context("fork")
        configure_tracing()
        def work():
            with with_trace("child"):
                started.set()
                while True:
                    time.sleep(0.05)
        with with_trace("parent"):
            started = context.Event()
            for target in [lambda: time.sleep(600)] * 20 + [work]:
                (process := context.Process(target=target)).start()
                if target is work:
                    started.wait()
                process.terminate()
                process.join()
                assert process.exitcode == -signal.SIGTERM
    """
    run_python(script(code), tmp_path)
    spans = read_spans(tmp_path / ".traces")
    assert sorted((span["name"], "spanwise.cancelled" in span["attributes"]) for span in spans) == [
        ("child", True),
        ("parent", False),
    ]


def test_an_idle_pool_worker_keeps_the_default_action_so_that_its_pool_can_end_it(tmp_path):
    code = f"""
        import multiprocessing
        configure_tracing(otlp_endpoint="http://127.0.0.1:{free_port()}")
        def has_default_action():
            return signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        def work():
            with with_trace("job"):
                return has_default_action()
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(*(pool.apply(task) for task in (has_default_action, work, has_default_action)))
    """
    (tmp_path / "main.py").write_text(script(code))
    done = run_python("import subprocess, sys; subprocess.call([sys.executable, 'main.py'])", tmp_path)
    assert done.stdout.split() == ["True", "False", "True"], done.stderr


async def test_process_1_outlives_sigterm_as_it_would_without_us_and_sends_before_the_kill(tmp_path):
    unshare = ["unshare", "--map-root-user", "--pid", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs unshare, and the right to make a PID namespace")
    code = """
        from spanwise.tracing import sigterm
        sigterm.INIT_PROCESS_GRACE = 0.1
        assert os.getpid() == 1
        configure_tracing()
        def hang():
            print("hanging", flush=True)
            sys.stdin.readline()
        print(Agent(ScriptedModel([call("hang"), "Done."]), tools=[hang]).run_sync("Go.").output)
    """
    with receiving() as receiver, running(code, tmp_path, through=unshare, **receiver.variables) as process:
        assert process.stdout.readline(), process.stderr.read()
        signal_when_blocked(int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()))
        await eventually(lambda: cancelled(receiver.spans) == OPEN_SPANS)
        assert process.communicate("\n") == ("Done.\n", "") and process.returncode == 0


APP = """
    from fastapi import FastAPI
    configure_tracing()
    async def work():
        open("working", "w").close()
        await asyncio.sleep(0.5)
    def worker():
        return Agent(ScriptedModel([call("work"), "Done."]), tools=[work])

    asgi = FastAPI(telemetry={"tracing": False, "logs": False})
    @asgi.get("/")
    async def answer():
        return (await worker().run("Go.")).output

    def wsgi(environ, start_response):
        start_response("200 OK", [])
        return [worker().run_sync("Go.").output.encode()]
"""
SERVERS = {
    "uvicorn app:asgi --port PORT": -signal.SIGTERM,
    "uvicorn app:asgi --port PORT --workers 2": 0,
    "gunicorn app:wsgi --bind 127.0.0.1:PORT --no-control-socket": 0,
    "gunicorn app:wsgi --bind 127.0.0.1:PORT --no-control-socket --preload": 0,
}


@pytest.mark.parametrize("server", SERVERS)
async def test_a_server_finishes_its_request_and_sends_what_an_outage_held(server, launch, tmp_path):
    (tmp_path / "app.py").write_text(script(APP))
    port = free_port()
    command = [sys.executable, "-m", *server.replace("PORT", str(port)).split()]
    # Only a last flush tries again so soon.
    with receiving(answers=deque([Answer(503, retry_after=600)])) as receiver, ThreadPoolExecutor() as pool:
        process = launch(command, port, cwd=tmp_path, env=os.environ | receiver.variables, stderr=subprocess.DEVNULL)
        try:
            response = pool.submit(httpx.get, f"http://127.0.0.1:{port}", timeout=60)
            await eventually((tmp_path / "working").exists, 60)
        finally:
            process.terminate()
        assert "Done." in response.result().text and process.wait(60) == SERVERS[server]
    assert_each_once(receiver.spans, 8)
    assert not cancelled(receiver.spans)


def test_under_gevent_a_signal_that_interrupts_the_sending_loses_nothing(tmp_path):
    code = """
        from spanwise.tracing import directory
        def interrupted(spans, encode=directory.encode_line):
            directory.encode_line = encode
            os.kill(os.getpid(), signal.SIGTERM)
            return encode(spans)
        directory.encode_line = interrupted
        configure_tracing(directory='traces')
        hanging.run_sync('Go.')
    """
    with running(code, tmp_path, first="from gevent import monkey; monkey.patch_all()") as process:
        assert process.communicate(timeout=60)[1] == "" and process.returncode == -signal.SIGTERM
    assert len(read_spans(tmp_path / "traces")) == 5
