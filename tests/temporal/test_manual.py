"""docs/production.md, run from top to bottom on real servers."""

import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack

import httpx
import pytest

from tests.support.checks import ROOT
from tests.support.server import free_port
from tests.support.wire import Answer
from tests.test_documentation import blocks, run_blocks


def respond(request):
    last = request.body["messages"][-1]
    return last["content"] if last["role"] == "tool" else Answer(calls=[("a", "refund", json.dumps({"order": "A1"}))])


@pytest.mark.integration
def test_the_page_from_a_laptop_to_temporal(address, postgres, postgres_url, server, launch, tmp_path):
    server.default, port = respond, free_port()
    variables = {"OPENAI_API_KEY": "key", "OPENAI_BASE_URL": server.url, "DATABASE_URL": ""}
    with ExitStack() as workers:
        for language, code in blocks(ROOT / "docs/production.md"):
            code = code.replace("localhost:7233", address).replace("8000", str(port))
            if named := re.match(r"# file: (\S+)", code):
                (tmp_path / named[1]).write_text(code)
            elif language == "python":
                own = {"OPENAI_API_KEY": ""} if "start_run" in code else {}
                done = run_blocks([code], tmp_path, variables | own)
                assert (done.returncode, done.stderr) == (0, "")
            else:
                if code.startswith("export DATABASE_URL="):
                    variables["DATABASE_URL"] = postgres_url
                command = [sys.executable, "-m", *shlex.split(code.splitlines()[-1])]
                if "serve" in command:
                    launch(command, port, cwd=tmp_path, env=os.environ | variables)
                    reply = httpx.post(f"http://127.0.0.1:{port}/v1/chat", json={"message": "Refund A1."}, timeout=60)
                    assert reply.json()["pending"]
                else:
                    worker = workers.enter_context(subprocess.Popen(command, cwd=tmp_path, env=os.environ | variables))
                    workers.callback(worker.kill)
    logs = postgres.query("SELECT key FROM spanwise WHERE key LIKE '%.jsonl'", postgres_url)
    assert len(logs) == 2 and (tmp_path / "data/conversations/chat-1.jsonl").exists()
