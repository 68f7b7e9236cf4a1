"""The simulated card, which lives in a child process.

There the stand-in driver can neither hide a real one nor be hidden by it.
"""

import atexit
import ctypes
import itertools
import os
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from stridewise.errors import DeviceError, InvalidValueError, StridewiseError
from stridewise.passes.artifact import Artifact, Manifest, plain_symbol
from stridewise.passes.backends.cuda.targets import cuda_target
from stridewise.passes.targets import GpuTarget
from stridewise.runtime_bench.devices.base import DeviceInfo
from stridewise.runtime_bench.devices.clock import Clock
from stridewise.runtime_bench.devices.cuda import CudaDevice
from stridewise.runtime_bench.devices.lifetime import keep_for_ever
from stridewise.runtime_bench.devices.session import Session, by_dispatch
from stridewise.runtime_bench.devices.simulated_card import readable_bytes
from stridewise.runtime_bench.devices.simulated_host import Binary, Reply, Request, serve
from stridewise.workers import Worker, WorkerLostError

SIMULATED = "cuda-sim"
# What it is where no target says.
_USUAL_ARCH = "sm_90"


class _Connection:
    """One process serves every session. If it is lost, the next call starts another."""

    def __init__(self) -> None:
        self.worker, self._lock = Worker(None), threading.Lock()
        self._loaded: set[int] = set()
        # A session may end in the collector, at any moment, so it only leaves a note.
        self.closed: deque[int] = deque()

    def call(self, request: Request) -> Reply | StridewiseError:
        with self._lock:
            closed = [self.closed.popleft() for _ in range(len(self.closed))]
            self._loaded.difference_update(closed)
            binary = None if request.session in self._loaded else request.binary
            try:
                reply = self.worker.call(serve, replace(request, binary=binary, closed=closed))
            except BaseException:
                # After Ctrl-C its reply would be taken for the next call's.
                self.worker.stop()
                self._loaded.clear()
                raise
            if isinstance(reply, Reply):
                self._loaded.add(request.session)
            return reply


_connection = _Connection()
_numbers = itertools.count()


def _leave_to_parent() -> None:
    global _connection
    keep_for_ever(_connection)
    _connection = _Connection()


os.register_at_fork(after_in_child=_leave_to_parent)
atexit.register(lambda: _connection.worker.stop())


class SimulatedDevice(CudaDevice):
    schemes, simulated = (SIMULATED,), True

    def __init__(self, uri: str) -> None:
        if uri != SIMULATED:
            raise InvalidValueError(
                f"unknown device {uri!r}: use {SIMULATED}, which takes its architecture from "
                "the target"
            )
        super().__init__(uri)

    def name_for(self, target: GpuTarget) -> str:
        return f"simulated {target.arch}"

    def own_target(self) -> GpuTarget:
        return cuda_target(_USUAL_ARCH)

    def open(self, artifact: Artifact) -> Session:
        return SimulatedSession(artifact)

    def clock(self, session: Any) -> Clock[Any]:
        return Clock(session)

    def timing_method(self, effort: str) -> str:
        return "simulated, not timed"

    def listed(self) -> list[DeviceInfo]:
        name = f"simulated {_USUAL_ARCH}, or the target's card: verifies, never times"
        return [DeviceInfo(self.uri, name)]


class SimulatedSession(Session):
    """Takes host tensors."""

    def __init__(self, artifact: Artifact) -> None:
        manifest = artifact.manifest
        self._number = next(_numbers)
        super().__init__(manifest, SIMULATED)
        card = cuda_target(manifest.target.name.partition(":")[2])
        self._binary = Binary(artifact.binary, card, manifest.arena_bytes, _extents(manifest))
        self.counters = [None] * len(manifest.dispatches)

    def run(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        given = [ctypes.string_at(t.data_ptr(), t.nbytes) for t in inputs if t.numel()]
        wanted = [tensor for tensor in outputs if tensor.numel()]
        sizes = [tensor.nbytes for tensor in wanted]
        reply: Reply | StridewiseError
        try:
            reply = _connection.call(
                Request(self._number, self._binary, (), given, sizes, self.sizes)
            )
        except WorkerLostError as error:
            reply = DeviceError(str(error))
        if isinstance(reply, DeviceError):
            raise DeviceError(f"{self.manifest.name} failed on {SIMULATED}: {reply}")
        if isinstance(reply, StridewiseError):
            raise reply
        for tensor, result in zip(wanted, reply.outputs):
            ctypes.memmove(tensor.data_ptr(), result, len(result))
        names = [plain_symbol(dispatch.name) for dispatch in self.manifest.dispatches]
        self.counters = [next(iter(each), None) for each in by_dispatch(names, reply.launches)]

    def close(self) -> None:
        _connection.closed.append(self._number)
        super().close()


def _extents(manifest: Manifest) -> dict[str, list[int]]:
    """A kernel of ours binds its operands in order. IREE's own may bind them in any."""
    return {
        plain_symbol(dispatch.name): [
            *(readable_bytes(spec.nbytes) for spec in dispatch.operands[:-1]),
            dispatch.operands[-1].nbytes,
        ]
        for dispatch in manifest.dispatches
        if dispatch.operands and "_dispatch_" not in dispatch.name
    }
