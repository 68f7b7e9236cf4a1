"""Long-lived child processes, so that a crash or a hang costs only the call that met it."""

import importlib
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, Self, TypeVar

from stridewise.errors import StridewiseError
from stridewise.machine import collect_seldom, keep_freed_memory
from stridewise.text import shorten_warnings

T = TypeVar("T")
U = TypeVar("U")

# Start-up has a limit of its own, so that a slow import of torch does not time out the first call.
_START_SECONDS = 600
_MAIN = f"import sys, {__name__} as workers; workers._serve(*sys.argv[1:])"


class WorkerLostError(StridewiseError):
    """The process died or hung. The next call starts another."""


class Worker:
    """A child process that runs functions one at a time, and is restarted if it is lost.

    It is started afresh rather than forked: a fork inherits IREE's locks without their threads.
    """

    def __init__(self, seconds: float | None, unset: Sequence[str] = ()) -> None:
        """Limit each call to `seconds`, and withhold the environment variables in `unset`."""
        self.seconds, self._unset = seconds, unset
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Return `function(*args)` as computed in the child, which is started if need be.

        A crash, a timeout or an exception there raises `WorkerLostError`.
        """
        try:
            if not self._process:
                self._start(getattr(function, "func", function).__module__)
            self._connection.send((function, args))
            succeeded, value = self._receive(self.seconds)
        except (EOFError, OSError):
            raise WorkerLostError(_cause_of_death(self.stop())) from None
        if not succeeded:
            raise WorkerLostError(value)
        result: T = value
        return result

    def attempt(self, function: Callable[..., T], *args: Any) -> T | WorkerLostError:
        """Run `call`, but return a `WorkerLostError` rather than raise it."""
        try:
            return self.call(function, *args)
        except WorkerLostError as error:
            return error

    def _start(self, module: str) -> None:
        self._connection, theirs = Pipe()
        inherited = {name: text for name, text in os.environ.items() if name not in self._unset}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _MAIN, str(theirs.fileno()), str(os.getpid()), module],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=inherited | {"PYTHONPATH": os.pathsep.join(sys.path)},
                # A group of its own spares it Ctrl-C, and lets `stop` end its compiler too.
                process_group=0,
            )
        self._receive(_START_SECONDS)

    def _receive(self, seconds: float | None) -> Any:
        if not self._connection.poll(seconds):
            self.stop()
            raise WorkerLostError(f"it did not finish in {seconds:g} s (--timeout sets the limit)")
        return self._connection.recv()

    def stop(self) -> int:
        """Kill the child and its own children, and return its exit status."""
        process, self._process = self._process, None
        if process is None:
            return 0
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        return process.wait()


class Pool:
    """Workers that start when they are first needed, and end with the `with` block."""

    def __init__(self, size: int, seconds: float | None = None) -> None:
        self.workers = [Worker(seconds) for _ in range(max(size, 1))]
        self._threads = ThreadPoolExecutor(len(self.workers))
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self.workers:
            self._idle.put(worker)

    def map(
        self,
        function: Callable[[U], T],
        items: Iterable[U],
        spoils: Callable[[T | WorkerLostError], bool] = lambda _: False,
    ) -> Iterator[T | WorkerLostError]:
        """Yield each item's result, in order. One that `spoils` its worker ends that process."""

        def call(item: U) -> T | WorkerLostError:
            worker = self._idle.get()
            try:
                if spoils(result := worker.attempt(function, item)):
                    worker.stop()
                return result
            finally:
                self._idle.put(worker)

        return self._threads.map(call, items)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self.workers:
            worker.stop()


def _cause_of_death(status: int) -> str:
    if status == -signal.SIGKILL:
        return "its process was killed, perhaps for lack of memory"
    if status < 0:
        return f"its process crashed ({signal.strsignal(-status)})"
    return f"its process exited with status {status}"


def _serve(descriptor: str, parent: str, module: str) -> None:
    """Run a worker's main loop: receive a function, call it, and send back the outcome."""

    def end_with_parent() -> None:
        while os.getppid() == int(parent):
            time.sleep(1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=end_with_parent, daemon=True).start()
    # From outside the terminal's foreground group, a warning could otherwise stop the process.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    shorten_warnings()
    collect_seldom()
    keep_freed_memory()
    importlib.import_module(module)
    connection = Connection(int(descriptor))
    with suppress(EOFError, BrokenPipeError):
        connection.send(None)
        while True:
            function, args = connection.recv()
            try:
                reply = True, function(*args)
            except Exception as error:  # A fault of ours in one case must not end the sweep.
                reply = False, f"{type(error).__name__}: {error}"
            connection.send(reply)
