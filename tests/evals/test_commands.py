"""`spanwise eval` and `spanwise score`, and the manual's walk."""

import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

import agent_trace
from tests.support.checks import ROOT, run_python
from tests.support.wire import Answer
from tests.test_documentation import run_page

APP = """
from spanwise import Agent, Usage
from spanwise.models import Prices
from spanwise.testing import Reply, ScriptedModel
model = ScriptedModel(lambda request: Reply(request.instructions, usage=Usage(1000, 0)), prices=Prices(1000, 0))
good, bad = Agent(model, instructions=lambda ctx: ctx.deps or "$4"), Agent(model, instructions="Cheap.")
def names_a_price(run): return "$" in run.output
def broken(run): return 1 / 0
def deps(): return "Free."
"""
SCORER = ("--scorer", "app:names_a_price")


@pytest.fixture(autouse=True)
def app(in_a_folder_of_its_own):
    Path("app.py").write_text(APP)
    Path("cases.jsonl").write_text("".join(json.dumps({"input": f"Case {number}"}) + "\n" for number in range(8)))


def spanwise(*arguments, status=0):
    done = subprocess.run([sys.executable, "-m", "spanwise", *arguments], capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_a_worse_version_exits_with_1_and_trouble_with_2():
    printed = spanwise("eval", "app:good", "cases.jsonl", *SCORER, "--name", "v1")
    assert printed.startswith("8 runs of 8 cases\n  names_a_price  1.000\nRuns used 8,000 tokens, $8.0000\n")
    against = ("cases.jsonl", *SCORER, "--name", "v2", "--baseline", "v1")
    assert "B is worse than A in names_a_price." in spanwise("eval", "app:good", *against, "--deps", "app", status=1)
    assert "--resume" in spanwise("eval", "app:good", *against, "--budget", "3", "--concurrency", "1", status=2)
    assert "have changed: instructions" in spanwise("eval", "app:bad", *against, "--resume", status=2)
    assert "No difference" in spanwise("eval", "app:good", *against, "--resume")
    assert "ZeroDivisionError" in spanwise("score", ".evals/v1", "--scorer", "app:broken", status=2)
    assert not Path(".traces").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("app:good", "--baseline", "v0"), "no evaluation in .evals/v0"),
        (("app:missing",), "no Agent called missing"),
    ],
)
def test_a_mistake_runs_nothing(arguments, message):
    assert message in spanwise("eval", *arguments, "cases.jsonl", *SCORER, "--name", "v1", status=2)
    assert not Path(".evals").exists()


def test_a_terminal_gets_a_progress_bar():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "spanwise", "eval", "app:good", "cases.jsonl", *SCORER, "--name", "v1"]
    done = subprocess.run([*command, "--scorer", "app:broken"], stdout=subprocess.PIPE, stderr=theirs, text=True)
    drawn = os.read(ours, 65536).decode()
    os.close(ours), os.close(theirs)
    assert "0/8" in drawn and "8/8  8 not scored" in drawn and "━" not in done.stdout


def test_importing_spanwise_loads_neither_evals_nor_the_viewer(tmp_path):
    code = """
        import sys, spanwise.commands.main
        assert not {"agent_trace", "spanwise.evals", "opentelemetry.sdk.trace"} & sys.modules.keys()
    """
    run_python(code, tmp_path)


def test_the_manuals_walk_finds_the_better_prompt(server, tmp_path, capfd):
    def respond(request):
        if "You judge" in request.text:
            return '{"reason": "It is.", "passed": true}'
        if "call_1" not in request.text:
            return Answer(calls=[("call_1", "price", '{"product": "tea"}')])
        return "It is $4." if "Always give" in request.text else "It is cheap."

    server.default = respond
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    run_page(ROOT / "docs/evals.md", tmp_path, {"OPENAI_API_KEY": "key", "OPENAI_BASE_URL": server.url, "PATH": path})
    printed = capfd.readouterr().out
    assert "helpful=0" in printed and "names_a_price rose in 2 cases" in printed
    assert agent_trace.load(".evals/steps")[0].scores == {"looks_it_up": 1, "is_right": 1, "polite": 1}
    assert [run.scores for run in agent_trace.load(".traces")] == [{"helpful": 0, "names_a_price": 0}] * 2
