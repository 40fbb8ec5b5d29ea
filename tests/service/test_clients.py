"""The official JavaScript clients, and a real browser, against the service in its own process."""

import os
import subprocess
import sys

import pytest

from tests.support.checks import ROOT, program
from tests.support.server import free_port

pytestmark = pytest.mark.integration
CLIENTS = ROOT / "tests/service/clients"


@pytest.fixture
def run_script(launch):
    def run(script, *app, **variables):
        assert (CLIENTS / "node_modules").exists(), "`make test-integration` installs the clients"
        port = free_port()
        launch([sys.executable, "-m", "uvicorn", "--app-dir", ROOT, "--no-access-log", "--port", port, *app], port)
        variables |= {"SERVICE_URL": f"http://127.0.0.1:{port}"}
        command = [program("node"), "--test-reporter=spec", CLIENTS / script]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=150)
        assert done.returncode == 0 and "✔" in done.stdout, done.stdout + done.stderr

    return run


@pytest.mark.parametrize("script", ["vercel.test.mjs", "ag_ui.test.mjs"])
def test_an_official_client(run_script, script):
    run_script(script, "--factory", "tests.service.clients.shop:site")


def test_the_web_example_in_a_browser(run_script):
    run_script("browser.test.mjs", "examples.web.server:app", CHROMIUM=program("chromium"))
