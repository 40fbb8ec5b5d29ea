"""docs/viewer.md and its picture."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

from tests.support.checks import run_python
from tests.viewer.driving import listed, shown, stats, tree
from tests.viewer.recording import greeting, trip

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs" / "viewer.md").read_text()


def test_the_example_runs(tmp_path):
    (tmp_path / ".traces").mkdir()
    for recording in (greeting(), trip(at=500)):
        recording.write(tmp_path / ".traces" / "spans.jsonl")
    (script,) = re.findall(r"```sh\n(.*?)```", MANUAL, re.DOTALL)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    output = subprocess.check_output(["bash", "-eo", "pipefail", "-c", script], cwd=tmp_path, env=environment)
    assert b"Same behaviour" in output
    assert all("Go in May." in (tmp_path / name).read_text() for name in ("run.json", "run.md", "run.html"))


def test_the_python_example_runs(tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
    run_python(f"import asyncio\nasync def main():\n{textwrap.indent(code, '    ')}\nasyncio.run(main())", tmp_path)


def test_the_json_keys_it_names_exist(save):
    path = save(trip())
    named = set(re.findall(r"`(\w+)`", MANUAL.partition("## JSON")[2].partition("## Speed")[0]))
    assert len(named) > 20
    assert named <= {*stats(path), *tree(path), *tree(path)["spans"][0], *listed(path)[0]}


def test_it_names_every_field_of_a_run(save):
    table = MANUAL.partition("| Field | Holds |")[2].partition("## JSON")[0]
    named = {name for row in table.splitlines() for name in re.findall(r"`(\w+)`", row.partition(" | ")[0])}
    assert named == shown(save(trip())).keys()


def test_the_screenshot_script_pictures_the_demo(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts" / "screenshot.py", tmp_path / "shot.svg"], check=True)
    picture = (tmp_path / "shot.svg").read_text()
    assert all(text in picture for text in ("planner", "fallback", "CONVERSATION"))
    assert "url(http" not in picture.replace('"', "")
