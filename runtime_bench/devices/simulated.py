"""The simulated card, which lives in a child process."""

import ctypes
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from stridewise.errors import DeviceError, InvalidValueError, StridewiseError
from stridewise.passes.artifact import Artifact, plain_symbol
from stridewise.passes.backends.cuda.targets import cuda_target
from stridewise.passes.targets import GpuTarget
from stridewise.runtime_bench.devices.base import DeviceInfo
from stridewise.runtime_bench.devices.clock import Clock
from stridewise.runtime_bench.devices.cuda import CudaDevice
from stridewise.runtime_bench.devices.session import Session, by_dispatch
from stridewise.runtime_bench.devices.simulated_host import Reply, Request
from stridewise.runtime_bench.devices.stand_in_process import binary_of, connection
from stridewise.workers import WorkerLostError

SIMULATED = "cuda-sim"
# What it is where no target says.
_USUAL_ARCH = "sm_90"


_numbers = itertools.count()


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
        self._binary = binary_of(artifact)
        self.counters = [None] * len(manifest.dispatches)

    def run(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        given = [ctypes.string_at(t.data_ptr(), t.nbytes) for t in inputs if t.numel()]
        wanted = [tensor for tensor in outputs if tensor.numel()]
        sizes = [tensor.nbytes for tensor in wanted]
        reply: Reply | StridewiseError
        try:
            reply = connection().call(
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
        connection().closed.append(self._number)
        super().close()
