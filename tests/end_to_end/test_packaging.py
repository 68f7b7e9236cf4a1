import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support.checks import run_python

ROOT = Path(__file__).parents[2]
SUBPACKAGES = ("passes", "runtime_bench", "tui")


def test_the_wheel_holds_every_source_file_under_one_name(tmp_path):
    source = tmp_path / "source"
    litter = shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info")
    shutil.copytree(ROOT, source, symlinks=True, ignore=litter)
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", source]
    subprocess.run(command, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    files = [path for name in ("stridewise", *SUBPACKAGES) for path in (source / name).rglob("*")]
    names = [path.relative_to(source).as_posix() for path in files if path.is_file()]
    assert packed == {"stridewise/" + name.removeprefix("stridewise/") for name in names}


@pytest.mark.parametrize("words", [["--help"], ["run", "--help"]])
def test_help_imports_neither_torch_nor_iree(words):
    done = run_python(f"""
import sys
sys.modules["torch"] = sys.modules["iree"] = None
sys.argv[1:] = {words}
from stridewise.cli.app import main
main()
""")
    assert done.returncode == 0, done.stderr
    assert "Usage" in done.stdout


def test_the_shell_completes_commands():
    asked = {
        "_STRIDEWISE_COMPLETE": "complete_bash",
        "COMP_WORDS": "stridewise tu",
        "COMP_CWORD": "1",
    }
    done = run_python("from stridewise.cli.app import main; main()", env=os.environ | asked)
    assert sorted(done.stdout.split()) == ["tui", "tune"]
