"""Runs `stridewise` in a child process, which keeps torch and crashes out of the dashboard."""

import asyncio
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress

# -P keeps the current folder, which may be someone else's, off the import path.
PROGRAM = (sys.executable, "-P", "-m", "stridewise")


async def run_stridewise(arguments: Sequence[str], columns: int) -> tuple[int, str]:
    """The exit status and all that it printed. Cancelling ends the child and its compiler."""
    child = await asyncio.create_subprocess_exec(
        *PROGRAM,
        *arguments,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        env=os.environ | {"COLUMNS": str(columns), "NO_COLOR": "1"},
        start_new_session=True,
    )
    try:
        output, _ = await child.communicate()
    except asyncio.CancelledError:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        await child.wait()
        raise
    return await child.wait(), output.decode(errors="replace")
