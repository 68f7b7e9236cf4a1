"""The session that runs a CUDA launch plan through our own launcher. Needs no torch."""

import os
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from stridewise.core.artifact import Artifact, Manifest
from stridewise.errors import DeviceError, InvalidValueError
from stridewise.runtime_bench.devices.cuda.launcher import Allocation, Launcher
from stridewise.runtime_bench.devices.cuda_driver import Driver
from stridewise.runtime_bench.devices.gpu.session import Gpu, check_resources
from stridewise.runtime_bench.devices.host_memory import HostMemory
from stridewise.runtime_bench.devices.session import Session

_LAUNCHER_VARIABLE = "STRIDEWISE_CUDA_LAUNCHER"


def prefers_own_launcher() -> bool:
    """Return True, unless the environment asks for IREE's runtime to launch CUDA kernels."""
    launcher = os.environ.get(_LAUNCHER_VARIABLE) or "stream"
    if launcher not in ("stream", "iree"):
        raise InvalidValueError(f"{_LAUNCHER_VARIABLE} must be stream or iree, got {launcher!r}")
    return launcher == "stream"


def is_launched_directly(manifest: Manifest) -> bool:
    """Return whether our launcher runs a CUDA binary. Otherwise IREE's runtime does."""
    return prefers_own_launcher() and manifest.plan is not None


class CudaSession(Session):
    """A CUDA program whose calls queue its launch plan on the current stream.

    A subclass supplies memory and streams, from torch or from the driver itself. Each call takes an
    arena of its own, which makes the session safe on several streams.
    """

    _kept_arena: Any = None

    def __init__(self, artifact: Artifact, gpu: Gpu, driver: Driver) -> None:
        manifest, self.gpu, self.driver = artifact.manifest, gpu, driver
        super().__init__(manifest, gpu.uri)
        check_resources(manifest, gpu)
        self.is_capturable = not manifest.interface.counts
        self._known_streams = {stream := self.current_stream()}
        try:
            self._launcher = Launcher(driver, artifact, self.allocate, stream)
        except DeviceError as error:
            raise DeviceError(f"cannot load {manifest.name} on {gpu.uri}: {error}") from None

    @abstractmethod
    def allocate(self, nbytes: int) -> Allocation:
        """Return device memory that the current stream may use."""

    def current_stream(self) -> int:
        """Return the handle of the stream that calls queue on."""
        return 0

    def is_capturing(self) -> bool:
        """Return whether the current stream is being captured into a graph."""
        return False

    def lend(self, allocation: Any) -> None:
        """Keep an allocation's memory from reuse until the current stream is done with it."""

    def resize(self, sizes: tuple[int, ...], arena_bytes: int) -> None:
        """Set the dynamic sizes of the calls that follow, and the size of their arenas."""
        self._launcher.resize(sizes)
        self.sizes, self.arena_bytes = sizes, arena_bytes

    def run(self, inputs: Sequence[Allocation], outputs: Sequence[Allocation]) -> None:
        tensors = [*inputs, *outputs, *self._state]
        if self.arena_bytes:
            tensors.append(self._kept_arena if self.resumes else self.arena())
            self._kept_arena = tensors[-1] if self.manifest.interface.counts else None
        as_graph = self.uses_graphs and not self.is_capturing()
        self._launcher([tensor.data_ptr() for tensor in tensors], self._ready_stream(), as_graph)

    def run_stage(self, number: int, tensors: Mapping[int, Allocation]) -> None:
        plan, arena = self._launcher.plan, self._kept_arena if number else self.arena()
        self._kept_arena = arena if number < len(plan.cuts) else None
        addresses = {n: each.data_ptr() for n, each in (*tensors.items(), (plan.arena, arena))}
        self._launcher.issue_some(plan.stages[number][0], addresses, self._ready_stream())

    def _ready_stream(self) -> int:
        """Return the current stream, to which the weights and the state have been lent."""
        if (stream := self.current_stream()) not in self._known_streams:
            self._known_streams.add(stream)
            for allocation in *self._launcher.resident.values(), *self._state:
                self.lend(allocation)
        return stream

    def _new_state(self, nbytes: int) -> Allocation:
        return self.allocate(nbytes)

    def _transfer(self, storage: Any, host: HostMemory, upload: bool) -> None:
        driver, stream = self.driver, self.current_stream()
        to, source = (storage, host) if upload else (host, storage)
        with driver.current():
            copy = driver.upload if upload else driver.download
            copy(to.data_ptr(), source.data_ptr(), host.nbytes, stream)
            driver.synchronize(stream)

    def arena(self) -> Allocation:
        """Return the memory for one call's intermediates."""
        return self.allocate(self.arena_bytes)

    def close(self) -> None:
        if launcher := vars(self).pop("_launcher", None):
            launcher.close()
        self._kept_arena = None
        super().close()
