"""Each .mlir file here names its passes on a `// PASSES:` line, and holds its own checks."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from stridewise.cli.app import app
from stridewise.passes.compiler.pipeline import NAMED_PASSES

FILES = sorted(Path(__file__).parent.glob("*.mlir"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_output_matches_its_checks(path):
    words = re.search(r"// PASSES: (.+)", path.read_text())[1].split()
    result = CliRunner().invoke(app, ["opt", str(path), "--passes", *words], catch_exceptions=False)
    command = [sys.executable, "-m", "filecheck", str(path)]
    checked = subprocess.run(command, input=result.stdout, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr + result.stdout


def test_every_pass_has_a_file():
    assert {step.name for step in NAMED_PASSES} <= {path.stem for path in FILES}
