"""A binary loaded on this machine's processor. Needs no torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

from stridewise.core.artifact import Artifact
from stridewise.core.targets import CpuTarget, host_architecture
from stridewise.errors import DeviceError
from stridewise.machine import require_memory
from stridewise.runtime_bench.devices import drivers
from stridewise.runtime_bench.devices.cpu.launcher import CpuLauncher
from stridewise.runtime_bench.devices.cpu.thread_pool import ThreadPool, has_openmp
from stridewise.runtime_bench.devices.session import IreeSession

if TYPE_CHECKING:
    import torch

SCHEMES = ("cpu", "local-sync", "local-task")
_MOST_LOANS, _MOST_BUFFERS = 32, 4096


def require_processor(target: CpuTarget) -> None:
    if target.architecture != (machine := host_architecture()):
        raise DeviceError(
            f"this was compiled for {target.architecture}, and cannot run on {machine}"
        )
    if missing := sorted(drivers.absent_cpu_features() & set(target.features)):
        raise DeviceError(
            f"this was compiled for {target.name}, but this processor lacks "
            f"{', '.join(missing)}. Compile it for target cpu on this machine."
        )


class CpuSession(IreeSession):
    def __init__(self, artifact: Artifact, uri: str) -> None:
        manifest = artifact.manifest
        require_processor(cast(CpuTarget, manifest.target))
        self._loans: dict[tuple[object, ...], Any] = {}
        self._buffers: dict[tuple[int, int], Any] = {}
        require_memory(manifest.arena_bytes, "the intermediates")
        if uri == "cpu" and (manifest.options.stock or not has_openmp()):
            uri = "local-task"
        mode = {"cpu": "openmp", "local-sync": "serial", "local-task": "iree"}[
            drivers.driver_of(uri)
        ]
        # With OpenMP the calling thread starts the team.
        super().__init__(manifest, drivers.THREADLESS if mode == "openmp" else uri)
        self.pool = ThreadPool(mode, manifest.scratch_bytes)
        # Loading already runs kernels: those that pack frozen weights.
        self.pool.prepare()
        self._load(self.pool.link(artifact.binary), artifact.weights, manifest.packed_weights)
        self._make_arena(manifest.arena_bytes)

    def run(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        """A loan is only an address and a length, and allocators hand out the same ones again."""
        self.pool.prepare()
        tensors = (*inputs, *outputs)
        key = (self.sizes, *[tensor.data_ptr() for tensor in tensors])
        if (arguments := self._loans.get(key)) is None:
            if len(self._loans) >= _MOST_LOANS:
                self._loans.clear()
            arguments = self._loans[key] = self._lent(tensors)
        self._invoke(arguments)

    def launcher(self, smallest_call: Callable[[], object]) -> CpuLauncher:
        """Return a launcher. A call with one workgroup in each step shows their entry points."""
        plan, varying = self.manifest.plan, self.manifest.dynamic
        assert plan and varying
        entries = self.pool.entry_points(smallest_call, len(plan.call))
        return CpuLauncher(plan.call, entries, varying.interface.symbols)

    def _borrowed(self, tensor: torch.Tensor) -> Any:
        """Among a training step's many tensors, some move each time and most do not."""
        if (buffer := self._buffers.get(key := (tensor.data_ptr(), tensor.nbytes))) is None:
            if len(self._buffers) >= _MOST_BUFFERS:
                self._buffers.clear()
            buffer = self._buffers[key] = super()._borrowed(tensor)
        return buffer

    def _make_arena(self, nbytes: int) -> None:
        self._loans.clear()
        super()._make_arena(nbytes)

    def close(self) -> None:
        self._loans, self._buffers = {}, {}
        super().close()
