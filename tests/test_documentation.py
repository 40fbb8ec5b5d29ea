"""Every example runs, against a stand-in for the providers."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.support.checks import ROOT, run_python
from tests.support.server import Status, eventually, free_port
from tests.support.wire import Answer

# viewer.md's commands run in tests/viewer, and production.md's, which need real servers, in tests/temporal.
ELSEWHERE = ("viewer", "production")
PAGES = [ROOT / "README.md", *(page for page in sorted((ROOT / "docs").glob("*.md")) if page.stem not in ELSEWHERE)]
ARGUMENTS = {
    "divide": {"left": 144, "right": 12},
    "last_year": {},
    "researcher": {"input": "How long is the Tagus?"},
    "stock": {"product": "tea"},
    "send_email": {"to": "team@example.com", "text": "Hi"},
    "my_orders": {},
    "price": {"product": "Tea"},
    "year_of": {"title": "Dapper"},
    "order_status": {"order": "A1"},
}


def respond(request):
    """Calls a tool once, if it knows one, and then repeats the conversation's end."""
    if "json_schema" in request.text:
        return '{"title": "Dapper", "year": 2010, "name": "Douro"}'
    name = next((name for name in ARGUMENTS if f'"{name}"' in request.text), None)
    if name and "call_a1" not in request.text:
        return Answer(calls=[("call_a1", name, json.dumps(ARGUMENTS[name]))])
    return f"Seen {len(request.body['messages'])}: {request.body['messages'][-1]['content']}"


@pytest.fixture
def variables(server, backup):
    server.default = backup.default = respond
    keys = {"OPENAI_API_KEY": "key", "ANTHROPIC_API_KEY": "key"}
    urls = {"OPENAI_BASE_URL": server.url, "LOCAL_URL": server.url, "ANTHROPIC_API_BASE": backup.url}
    return keys | urls | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


OWN_SCRIPT = ("support_desk", "research_job")
EXPECTED = {
    "quickstart": "12.0",
    "structured_output": "Dapper 2010",
    "files": "south,140",
    "fallback": "Name a river",
    "streaming": "50 tokens",
    "nested_agents": "How long is the Tagus?\n$0.0007 in all",
    "mcp_tools": "Seen 3: 12",
    "middleware": "turn 1: 150 tokens\nSeen 3: Which river",
    "chat": "only pretends",
}


@pytest.mark.parametrize(
    "name", sorted({path.stem for path in (ROOT / "examples").glob("*.py")} - {"existing_service", *OWN_SCRIPT})
)
def test_an_example_program(name, variables, server, tmp_path):
    if name == "fallback":
        server.default = Status(429)
    command = [sys.executable, ROOT / "examples" / f"{name}.py"]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | variables, input="Write.\ny\n", capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "") and EXPECTED[name] in done.stdout


def run_example(name, folder, variables):
    command = [sys.executable, ROOT / "examples" / f"{name}.py"]
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert len(command[1].read_text().splitlines()) < 80
    return done.stdout


def test_the_support_desk_example(variables, server, tmp_path):
    server.script(
        Answer(calls=[("a", "transfer_to_billing", "{}")]),
        Answer(calls=[("b", "refund", '{"order": "A1", "euros": 250}')]),
        "It is refunded.",
        "In three days.",
    )
    printed = run_example("support_desk", tmp_path, variables).splitlines()
    assert printed[0].startswith("A supervisor approves: refund") and "Refunded 250 euros." in server.requests[2].text
    assert printed[1:] == ["billing: It is refunded.", "billing: In three days."]


def test_the_research_job_example(variables, backup, tmp_path):
    briefs = [(f"call_{n}", "researcher", json.dumps({"question": f"River {n}?"})) for n in range(30)]
    reports = [json.dumps({"title": "Rivers", "findings": ["Douro", "Tagus", "Minho"][:n]}) for n in (1, 3)]

    def respond(request):
        if request.body["tools"][0]["name"] == "web_search":
            return "See https://example.com."
        return Answer(calls=briefs) if "tool_choice" in request.body else reports.pop(0)

    backup.default = respond
    printed = run_example("research_job", tmp_path, variables)
    assert printed.endswith("Rivers\n- Douro\n- Tagus\n- Minho\n") and "Finding 3" in printed
    assert len(backup.requests) == 33 and "Give at least three findings." in backup.requests[-1].text
    # A finished job is not done again.
    assert run_example("research_job", tmp_path, variables).endswith("- Minho\n") and len(backup.requests) == 33


async def test_the_existing_service_example(variables, launch, tmp_path):
    port, printed = free_port(), tmp_path / "spans.json"
    with printed.open("w") as output:
        command = [sys.executable, "-m", "uvicorn", "examples.existing_service:app", "--port", port]
        launch(command, port, cwd=ROOT, env=os.environ | variables, stdout=output)
    url = f"http://127.0.0.1:{port}/agent/v1/chat"
    body = httpx.post(url, json={"message": "My orders?"}, headers={"x-user": "ada"}, timeout=60).json()
    assert "tea for ada" in body["answer"]
    await eventually(lambda: "SpanKind.SERVER" in printed.read_text())
    assert set(re.findall(r'"trace_id": "0x(\w+)"', printed.read_text())) == {body["trace_id"]}


def blocks(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_blocks(codes, folder, variables):
    """In one process, since each would otherwise import litellm. A block may use await, as in a notebook."""
    code = f"""
        import ast, asyncio
        for code in {codes!r}:
            result = eval(compile(code, "example", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), {{"__name__": "__main__"}})
            if result:
                asyncio.run(result)
    """
    return run_python(code, folder, check=False, **variables)


def run_page(page, folder, variables, port=None):
    waiting = []
    for language, code in [*blocks(page), ("sh", "")]:
        if named := re.match(r"# file: (\S+)", code):
            (folder / named[1]).write_text(code)
        elif language == "python":
            waiting.append(code)
        else:
            done = run_blocks(waiting, folder, variables)
            assert done.returncode == 0, done.stderr
            waiting = []
            # make and pip are what runs this test, and tests/integration/test_install.py.
            commands = (
                re.sub(r"(?m)^(make|pip) .*", "", code).replace("curl", "curl --fail").replace(":8000", f":{port}")
            )
            subprocess.run(
                ["bash", "-eo", "pipefail", "-c", commands], cwd=folder, env=os.environ | variables, check=True
            )


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page) and page.stem != "testing"], ids=lambda page: page.name
)
def test_a_pages_examples(page, variables, launch, tmp_path):
    port = free_port()
    if "curl" in page.read_text():
        launch([sys.executable, "-m", "spanwise", "serve", "--port", port], port, cwd=tmp_path)
    run_page(page, tmp_path, variables, port)


def test_the_walk_from_a_failing_trace_to_a_regression_test(variables, tmp_path):
    page = ROOT / "docs/testing.md"
    run_page(page, tmp_path, variables)
    test = next(code for _, code in blocks(page) if 'tools="live"' in code).replace('"KeyError" in', '"4" ==')
    shop, fixture = tmp_path / "shop.py", tmp_path / "run.json"
    buggy = shop.read_text()
    shop.write_text(buggy.replace("[product]", "[product.lower()]"))
    assert "shop, turn 2" in run_blocks([test], tmp_path, {}).stderr
    recording = json.loads(fixture.read_text())
    recording["runs"][0]["calls"][1]["messages"][0] |= {"content": "4", "is_error": False}
    fixture.write_text(json.dumps(recording))
    assert run_blocks([test], tmp_path, {}).returncode == 0
    shop.write_text(buggy)
    assert run_blocks([test], tmp_path, {}).returncode == 1


def test_links_and_cited_tests_exist():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").glob("*.md")):
        text = page.read_text()
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            linked = page.parent / target if target else page
            assert linked.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", linked.read_text())
                assert anchor in [heading.lower().replace(" ", "-") for heading in headings], (page.name, anchor)
        for name in re.findall(r"`(test_\w+)`", text):
            assert f"def {name}(" in tests, (page.name, name)


def test_every_attribute_that_we_emit_is_documented():
    source = "".join(path.read_text() for path in (ROOT / "sdk/spanwise/tracing").glob("[!_]*.py"))
    names = set(re.findall(r'"((?:gen_ai|spanwise)\.[\w.]+)"', source)) - {"spanwise.tracing"}
    documented = (ROOT / "docs/trace-format.md").read_text()
    assert len(names) > 50 and not [name for name in names if f"`{name}`" not in documented]
