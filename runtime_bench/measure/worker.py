"""A long-lived child process that runs cases, so that a crash or a hang costs only one."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from stridewise.errors import StridewiseError
from stridewise.runtime_bench.measure.timing import keep_freed_memory

T = TypeVar("T")

# Importing torch on a cold or busy machine is no fault of the first case.
_START_SECONDS = 600


class WorkerLostError(StridewiseError):
    """The process died or hung. The next call starts another."""


class Worker:
    """Started afresh rather than forked: a fork inherits IREE's locks without their threads."""

    def __init__(self, seconds: float, unset: Sequence[str] = ()) -> None:
        """`unset` names environment variables that the process is not to inherit."""
        self._seconds, self._unset = seconds, unset
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, function: Callable[..., T], *args: Any) -> T:
        try:
            if not self._process:
                self._start()
            self._connection.send((function, args))
            succeeded, value = self._receive(self._seconds)
        except (EOFError, OSError):
            raise WorkerLostError(_cause_of_death(self.stop())) from None
        if not succeeded:
            raise WorkerLostError(value)
        result: T = value
        return result

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        inherited = {name: text for name, text in os.environ.items() if name not in self._unset}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=inherited | {"PYTHONPATH": os.pathsep.join(sys.path)},
                # A group of its own spares it Ctrl-C, and lets `stop` end its compiler too.
                process_group=0,
            )
        self._receive(_START_SECONDS)

    def _receive(self, seconds: float) -> Any:
        if not self._connection.poll(seconds):
            self.stop()
            raise WorkerLostError(f"it did not finish in {seconds:g} s (--timeout sets the limit)")
        return self._connection.recv()

    def stop(self) -> int:
        """Returns the process's exit status."""
        process, self._process = self._process, None
        if process is None:
            return 0
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        return process.wait()


def _cause_of_death(status: int) -> str:
    if status == -signal.SIGKILL:
        return "its process was killed, perhaps for lack of memory"
    if status < 0:
        return f"its process crashed ({signal.strsignal(-status)})"
    return f"its process exited with status {status}"


def _serve(connection: Connection, parent: int) -> None:
    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=end_with_parent, daemon=True).start()
    # From outside the terminal's foreground group, a warning could otherwise stop the process.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    keep_freed_memory()
    import stridewise.runtime_bench.measure.jobs  # noqa: F401

    with suppress(EOFError, BrokenPipeError):
        connection.send(None)
        while True:
            function, args = connection.recv()
            try:
                reply = True, function(*args)
            except Exception as error:  # A fault of ours in one case must not end the sweep.
                reply = False, f"{type(error).__name__}: {error}"
            connection.send(reply)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), int(sys.argv[2]))
