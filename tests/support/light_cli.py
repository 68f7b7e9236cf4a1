"""The command, run as on a machine that has neither torch nor IREE."""

import subprocess
import sys

_SCRIPT = (
    "import sys; sys.modules.update(torch=None, iree=None)\n"
    "from stridewise.cli.app import main; main()"
)


def light_command(*words: object) -> list[str]:
    return [sys.executable, "-c", _SCRIPT, *map(str, words)]


def run_light(*words: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run(light_command(*words), capture_output=True, text=True)
