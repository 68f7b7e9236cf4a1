"""Runs a CUDA program on the simulated GPU, through the launcher of a real one. Needs no torch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from stridewise.core.artifact import Artifact
from stridewise.errors import DeviceError, TooLargeError
from stridewise.runtime_bench.devices.cuda.arrays import HostCudaSession
from stridewise.runtime_bench.devices.cuda.session import is_launched_directly
from stridewise.runtime_bench.devices.gpu.session import Gpu
from stridewise.runtime_bench.devices.session import Session
from stridewise.runtime_bench.devices.simulated.mock_driver import MockDriver
from stridewise.runtime_bench.devices.simulated.simulated_gpu import (
    OUT_OF_ROOM,
    SIMULATED,
    SimulatedGpu,
    host_bytes,
    simulated_target,
)
from stridewise.runtime_bench.devices.simulated.simulated_iree import SimulatedIreeSession


def simulated_session(artifact: Artifact) -> Session:
    """Load an artifact on a simulated GPU of its target's architecture."""
    direct = is_launched_directly(artifact.manifest)
    return SimulatedSession(artifact) if direct else SimulatedIreeSession(artifact)


class SimulatedSession(HostCudaSession):
    """A CUDA session with a simulated GPU and a mock driver of its own, in this process."""

    def __init__(self, artifact: Artifact) -> None:
        target = simulated_target(artifact.manifest.target)
        self.mock, self.stream = MockDriver(SimulatedGpu(target)), 0
        # The tensors and buffers of calls that a held stream or a graph has yet to run.
        self.pending: list[object] = []
        gpu = Gpu(SIMULATED, f"simulated {target.arch}", target, 0)
        with self.reporting(artifact.manifest.name):
            super().__init__(artifact, gpu, self.mock.driver())
        self.counters = [None] * len(artifact.manifest.dispatches)

    def current_stream(self) -> int:
        return self.stream

    def is_capturing(self) -> bool:
        return self.stream in self.mock.capturing

    def run(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Simulate a call in new buffers, so that it cannot find the previous call's results."""
        gpu, manifest = self.mock.gpu, self.manifest
        gpu.begin_call(manifest.at(self.sizes) if manifest.dynamic else manifest, self.resumes)
        try:
            with self.reporting(manifest.name):
                self.queue(inputs, outputs)
            if self.stream:
                self.pending.append((inputs, outputs, self.buffers))
                return
            given = [host_bytes(tensor.data_ptr(), tensor.nbytes) for tensor in inputs]
            buffers = [(each.data_ptr(), each.nbytes) for each in self.buffers.values()]
            buffers += [(each.data_ptr(), each.nbytes) for each in self._state]
            gpu.check_call(given, buffers)
            self.counters, self.annotated = gpu.counters_of(manifest), gpu.annotated
        finally:
            self.buffers = {}

    @contextmanager
    def reporting(self, name: str) -> Iterator[None]:
        """Raise what went wrong on the GPU, in place of the status that the driver returned."""
        try:
            try:
                yield
            finally:
                self.mock.raise_any_fault()
        except MemoryError:
            raise TooLargeError(OUT_OF_ROOM) from None
        except DeviceError as error:
            raise DeviceError(f"{name} failed on {SIMULATED}: {error}") from None
