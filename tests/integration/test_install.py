"""The distribution works away from its checkout."""

import subprocess
import sys
import tomllib

import pytest

from tests.support.checks import ROOT

pytestmark = [pytest.mark.integration, pytest.mark.timeout(900)]

SETUP = f"""
import asyncio, sys, httpx, spanwise
from spanwise.testing import ScriptedModel
agent = spanwise.Agent(ScriptedModel(["Hello."]))
mcp_server = [sys.executable, {str(ROOT / "tests/tools/mcp_stdio_server.py")!r}]
"""
# For each extra, a program that fails without it.
USES = {
    "mcp": "spanwise.Agent(ScriptedModel(['Hello.']), tools=[spanwise.McpTools(command=mcp_server)]).run_sync('Hi')",
    "postgres": "spanwise.PostgresStore('postgresql://127.0.0.1/unused')",
    "redis": "spanwise.RedisStore('redis://127.0.0.1')",
    "serve": """
from spanwise.service import create_app
client = httpx.AsyncClient(transport=httpx.ASGITransport(create_app(agent)), base_url="http://127.0.0.1")
assert asyncio.run(client.post("/v1/chat", json={"message": "Hi"})).json()["answer"] == "Hello."
""",
    "temporal": "from spanwise.temporal import create_worker, start_run",
    "vertex": """
model = spanwise.models.vertex_model("gemini-3.5-flash", project="unused", credentials={"type": "service_account"})
asyncio.run(model.prepare())
""",
}


def test_the_demo_and_each_extra_run_from_a_wheel_and_from_a_git_url(tmp_path):
    programs = tmp_path / "venv/bin"

    def run(*command, succeeds=True):
        done = subprocess.run(list(map(str, command)), cwd=tmp_path, capture_output=True, text=True)
        assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
        return done.stdout if succeeds else done.stderr

    def install(requirement):
        run(programs / "pip", "install", "--no-compile", "-c", ROOT / "constraints.txt", requirement)

    def installed():
        return set(run(programs / "pip", "list", "--format", "freeze").split())

    def check_the_demo():
        assert "agent planner" in run(programs / "spanwise", "demo")
        assert "planner" in run(programs / "agent-trace", "stats", ".traces")
        assert all(any(tmp_path.glob(f"venv/lib/*/*/{name}/py.typed")) for name in ("spanwise", "agent_trace"))

    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert USES.keys() == extras.keys() - {"dev", "test-model"}
    run(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", ROOT)
    run(sys.executable, "-m", "venv", "venv")
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    install(wheel)
    check_the_demo()
    without_extras = installed()
    for extra, program in USES.items():
        assert f'pip install "spanwise[{extra}]"' in run(programs / "python", "-c", SETUP + program, succeeds=False)
        install(f"{wheel}[{extra}]")
        run(programs / "python", "-c", SETUP + program)
        run(programs / "pip", "uninstall", "-y", *(installed() - without_extras))

    run(programs / "pip", "uninstall", "-y", "spanwise")
    install(f"spanwise[{','.join(USES)}] @ git+file://localhost{ROOT}")
    check_the_demo()
    for program in USES.values():
        run(programs / "python", "-c", SETUP + program)
