"""Runs iree-compile in a child process, so that its crashes do not end ours."""

import functools
import os
import re
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from iree.compiler.tools.binaries import find_tool

from stridewise.errors import CompileError, InvalidValueError

_TIMEOUT_VARIABLE = "STRIDEWISE_COMPILE_TIMEOUT"
_DEFAULT_TIMEOUT_SECONDS = 900
# This matches a module's path and a source line, as `label_nodes` writes them.
_ORIGIN = re.compile(r": ([^@\s]*)@(.+?:\d+):\d+")


@functools.cache
def iree_version() -> str:
    """Return the version of the installed IREE compiler package."""
    return metadata.version("iree-base-compiler")


def compiler_path() -> str:
    """Return the path of the iree-compile executable."""
    return str(find_tool("iree-compile"))


def run_compiler(
    source: bytes, flags: Sequence[str], subject: str = "", folder: Path | None = None
) -> bytes:
    """Run iree-compile on `source`, and return its output.

    A failure names `subject`, and leaves a reproducer. The compiler runs in `folder`, so that
    sources can be dumped to a relative path: a binary would hold an absolute one.
    """
    seconds = _timeout()
    command = [compiler_path(), "-", *flags]
    try:
        done = subprocess.run(
            command, input=source, capture_output=True, timeout=seconds, cwd=folder
        )
    except subprocess.TimeoutExpired as expired:
        what = f"timed out after {seconds:g} s ({_TIMEOUT_VARIABLE} sets the limit)"
        raise _failure(what, source, flags, expired.stderr or b"") from None
    if done.returncode < 0:
        what = f"crashed ({signal.strsignal(-done.returncode)}){subject and f' on {subject}'}"
        raise _failure(what, source, flags, done.stderr)
    if done.returncode > 0:
        if b"/module_" in done.stderr and _without_dumps(flags) != flags:
            # The error points into the kernels' dumps. Without dumps it points at the user's code.
            run_compiler(source, _without_dumps(flags), subject)
        raise _failure(f"failed{subject and f' on {subject}'}", source, flags, done.stderr)
    return done.stdout


def _timeout() -> float:
    setting = os.environ.get(_TIMEOUT_VARIABLE, _DEFAULT_TIMEOUT_SECONDS)
    try:
        return float(setting)
    except ValueError:
        raise InvalidValueError(f"{_TIMEOUT_VARIABLE} must be seconds, got {setting!r}") from None


def _failure(what: str, source: bytes, flags: Sequence[str], log: bytes) -> CompileError:
    """Save a reproducer for a failed run, and return the error that points to it."""
    lines = log.decode(errors="replace").splitlines()
    reason = next((f": {line.strip()[:400]}" for line in lines if "error" in line.lower()), "")
    if found := _ORIGIN.match(reason):
        what += " on " + " at ".join(filter(None, found.groups()))
        reason = reason[found.end() :]
    try:
        folder = Path(tempfile.mkdtemp(prefix="stridewise-failure-"))
        (folder / "input.mlirbc").write_bytes(source)
        (folder / "stderr.txt").write_bytes(log)
        kept = _without_dumps(flags)
        command = [compiler_path(), str(folder / "input.mlirbc"), *kept, "-o", str(folder / "out")]
        (folder / "reproduce.sh").write_text(shlex.join(command) + "\n")
    except OSError as error:
        return CompileError(f"iree-compile {what}{reason}\nNo reproducer could be saved: {error}")
    return CompileError(
        f"iree-compile {what}{reason}\n"
        f"The IR and the log are in {folder}. To reproduce: sh {folder / 'reproduce.sh'}"
    )


def _without_dumps(flags: Sequence[str]) -> list[str]:
    return [flag for flag in flags if not flag.startswith("--iree-hal-dump")]
