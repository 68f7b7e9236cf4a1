"""Runs `stridewise` in a child process, which keeps torch and crashes out of the dashboard."""

import asyncio
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# -P keeps the current folder, which may be someone else's, off the import path.
PROGRAM = (sys.executable, "-P", "-m", "stridewise")
_LONGEST_LINE = 2**24


class Finished(NamedTuple):
    """The exit status, standard output and standard error of a child process."""

    status: int
    output: str
    # The lines of standard error, which hold progress and errors.
    messages: list[str]


async def run_stridewise(
    arguments: Sequence[str], folder: Path, columns: int, tell: Callable[[str], None]
) -> Finished:
    """Run `stridewise` in `folder`, and pass each line of its standard error to `tell`.

    Cancelling the task kills the child and any compiler that it started.
    """
    child = await asyncio.create_subprocess_exec(
        *PROGRAM,
        *arguments,
        cwd=folder,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        env=os.environ | {"COLUMNS": str(columns), "NO_COLOR": "1", "TTY_COMPATIBLE": "0"},
        start_new_session=True,
        limit=_LONGEST_LINE,
    )
    assert child.stdout and child.stderr
    messages, reading = list[str](), asyncio.ensure_future(child.stdout.read())
    try:
        async for line in child.stderr:
            messages.append(line.decode(errors="replace").rstrip())
            tell(messages[-1])
        output = await reading
    except asyncio.CancelledError:
        reading.cancel()
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        await child.wait()
        raise
    return Finished(await child.wait(), output.decode(errors="replace"), messages)
