"""The routes on the oldest litellm that pyproject.toml allows."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.checks import ROOT

pytestmark = [pytest.mark.integration, pytest.mark.timeout(900)]

# Its table does not say that Claude takes a schema, and has no price for this Claude on Vertex AI.
# On its own route to Gemini it sends a signature twice.
KNOWN_DIFFERENCES = ("structured and anthropic", "cost and vertex_claude", "signatures and litellm_gemini")


def test_the_conformance_suite_passes_on_the_oldest_litellm(tmp_path):
    version = re.search(r'"litellm>=([\d.]+)', (ROOT / "pyproject.toml").read_text())[1]
    assert tuple(map(int, version.split("."))) > (1, 82, 8), "1.82.7 and 1.82.8 must never be installed"
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", tmp_path, f"litellm=={version}"]
    subprocess.run(install, check=True)
    chosen = " and ".join(f"not ({difference})" for difference in KNOWN_DIFFERENCES)
    files = ["tests/models/test_conformance.py", "tests/models/test_options.py"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-n", "2", "-k", chosen, *files],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-5000:]
