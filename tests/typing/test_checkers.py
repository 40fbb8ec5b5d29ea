import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.checks import ROOT, program

MISTAKES = Path(__file__).with_name("mistakes.py")
FILES = [MISTAKES, *sorted((ROOT / "examples").glob("*.py"))]


def mypy():
    done = subprocess.run([sys.executable, "-m", "mypy", *FILES], cwd=ROOT, capture_output=True, text=True)
    return {(Path(path).name, int(line)) for path, line in re.findall(r"(?m)^(.*?):(\d+): error", done.stdout)}


def pyright():
    command = [program("pyright"), "--outputjson", "--pythonpath", sys.executable, *FILES]
    found = json.loads(subprocess.run(command, cwd=ROOT, capture_output=True).stdout)["generalDiagnostics"]
    return {(Path(one["file"]).name, one["range"]["start"]["line"] + 1) for one in found if one["severity"] == "error"}


@pytest.mark.integration
@pytest.mark.parametrize("checker", [mypy, pyright])
def test_a_type_checker_finds_each_mistake_and_accepts_the_examples(checker):
    lines = enumerate(MISTAKES.read_text().splitlines(), 1)
    assert checker() == {(MISTAKES.name, number) for number, line in lines if line.endswith("# wrong")}
