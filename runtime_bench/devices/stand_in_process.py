"""The process in which the stand-in driver can neither hide a real one nor be hidden by it."""

import atexit
import os
import threading
from collections import deque
from dataclasses import replace
from typing import Any

from stridewise.errors import InvalidValueError, StridewiseError
from stridewise.passes.artifact import Artifact
from stridewise.passes.backends.cuda.targets import cuda_target
from stridewise.runtime_bench.devices.cuda_plan import Plan
from stridewise.runtime_bench.devices.lifetime import keep_for_ever
from stridewise.runtime_bench.devices.simulated_host import Binary, Reply, Request, serve
from stridewise.workers import Worker

_LAUNCHER_VARIABLE = "STRIDEWISE_CUDA_LAUNCHER"


class _Connection:
    """One process serves every session. If it is lost, the next call starts another."""

    def __init__(self) -> None:
        self.worker, self._lock = Worker(None), threading.Lock()
        self._loaded: set[int] = set()
        # A session may end in the collector, at any moment, so it only leaves a note.
        self.closed: deque[int] = deque()

    def plan(self, binary: Binary) -> Plan | None:
        """None where only IREE's runtime can run it."""
        with self._lock:
            outcome = None if binary.tensor_bytes is None else self._ask(binary)
        if isinstance(outcome, StridewiseError):
            raise outcome
        return outcome

    def _ask(self, request: Request | Binary) -> Any:
        try:
            return self.worker.call(serve, request)
        except BaseException:
            # After Ctrl-C its reply would be taken for the next call's.
            self.worker.stop()
            self._loaded.clear()
            raise

    def call(self, request: Request) -> Reply | StridewiseError:
        with self._lock:
            closed = [self.closed.popleft() for _ in range(len(self.closed))]
            self._loaded.difference_update(closed)
            binary = None if request.session in self._loaded else request.binary
            reply: Reply | StridewiseError = self._ask(
                replace(request, binary=binary, closed=closed)
            )
            if isinstance(reply, Reply):
                self._loaded.add(request.session)
            return reply


_connection = _Connection()


def _leave_to_parent() -> None:
    global _connection
    keep_for_ever(_connection)
    _connection = _Connection()


os.register_at_fork(after_in_child=_leave_to_parent)
atexit.register(lambda: _connection.worker.stop())


def connection() -> _Connection:
    return _connection


def binary_of(artifact: Artifact) -> Binary:
    """A reorder, whose launches only its binary knows, has no plan."""
    manifest, launcher = artifact.manifest, os.environ.get(_LAUNCHER_VARIABLE) or "stream"
    if launcher not in ("stream", "iree"):
        raise InvalidValueError(f"{_LAUNCHER_VARIABLE} must be stream or iree, got {launcher!r}")
    sizes = [spec.nbytes for spec in (*manifest.interface.inputs, *manifest.written)]
    planned = launcher == "stream" and bool(sizes) and (manifest.varying or not manifest.sizes)
    card = cuda_target(manifest.target.name.partition(":")[2])
    brief = replace(manifest, stages=(), listings={})
    return Binary(artifact.binary, artifact.weights, card, brief, sizes if planned else None)
