"""Runs a binary on this machine's processor. Needs no torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter, methodcaller
from typing import TYPE_CHECKING, Any, cast

from stridewise.core.artifact import Artifact, stage_entry
from stridewise.core.targets import CpuTarget, host_architecture
from stridewise.errors import DeviceError
from stridewise.machine import require_memory
from stridewise.runtime_bench.devices import drivers
from stridewise.runtime_bench.devices.cpu.launcher import CpuLauncher
from stridewise.runtime_bench.devices.cpu.thread_pool import ThreadPool, has_openmp
from stridewise.runtime_bench.devices.session import IreeSession

if TYPE_CHECKING:
    import torch

# The mode of the thread pool for each URI scheme.
_POOL_MODES = {"cpu": "openmp", "local-sync": "serial", "local-task": "iree"}
SCHEMES = tuple(_POOL_MODES)
_MOST_ARGUMENT_LISTS, _MOST_BUFFERS = 32, 16384
_address_of, _bytes_of = methodcaller("data_ptr"), attrgetter("nbytes")


def require_processor(target: CpuTarget) -> None:
    """Raise `DeviceError` unless this processor has the target's architecture and features."""
    if target.architecture != (host := host_architecture()):
        raise DeviceError(f"this was compiled for {target.architecture}, and cannot run on {host}")
    if missing := sorted(drivers.absent_cpu_features() & set(target.features)):
        raise DeviceError(
            f"this was compiled for {target.name}, but this processor lacks "
            f"{', '.join(missing)}. Compile it for target cpu on this machine."
        )


class CpuSession(IreeSession):
    """A CPU binary, which runs on OpenMP's threads, on one thread or on IREE's workers."""

    has_stages = True

    def __init__(self, artifact: Artifact, uri: str) -> None:
        manifest = artifact.manifest
        require_processor(cast(CpuTarget, manifest.target))
        self._argument_lists: dict[tuple[object, ...], Any] = {}
        self._buffers: dict[tuple[int, int], Any] = {}
        require_memory(manifest.arena_bytes, "the intermediates")
        if uri == "cpu" and (manifest.options.stock or not has_openmp()):
            uri = "local-task"
        mode = _POOL_MODES[drivers.driver_of(uri)]
        # With OpenMP the calling thread starts the parallel region, so IREE needs no threads.
        super().__init__(manifest, drivers.THREADLESS if mode == "openmp" else uri)
        self.pool = ThreadPool(mode, manifest.scratch_bytes)
        # Loading already runs kernels: those that pack frozen weights.
        self.pool.prepare()
        self._load(self.pool.link(artifact.binary), artifact.weights, manifest.packed_weights)
        self._make_arena(manifest.arena_bytes)

    def run(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        self._run_entry(None, (*inputs, *outputs))

    def run_stage(self, number: int, tensors: Mapping[int, torch.Tensor]) -> None:
        self._run_entry(stage_entry(number), tuple(tensors.values()))

    def _run_entry(self, entry: str | None, tensors: Sequence[torch.Tensor]) -> None:
        """Call an entry point, reusing the argument list of an earlier call at the same addresses.

        A borrowed buffer is only an address and a length, and allocators hand out the same ones
        again.
        """
        self.pool.prepare()
        key = (entry, self.sizes, *map(_address_of, tensors))
        if (arguments := self._argument_lists.get(key)) is None:
            if len(self._argument_lists) >= _MOST_ARGUMENT_LISTS:
                self._argument_lists.clear()
            arguments = self._argument_lists[key] = self._from_buffers(key[2:], tensors)
        self._invoke(arguments, entry)

    def _from_buffers(self, addresses: Sequence[Any], tensors: Sequence[torch.Tensor]) -> Any:
        """Return an argument list. In a training step some tensors move, but most stay."""
        if len(self._buffers) >= _MOST_BUFFERS:
            self._buffers.clear()
        places, known = zip(addresses, map(_bytes_of, tensors)), self._buffers
        buffers = [
            known[place] if place in known else known.setdefault(place, self._borrowed(tensor))
            for place, tensor in zip(places, tensors)
            if place[1]
        ]
        state = (self._borrowed(each) for each in self._state if each.numel())
        return drivers.call_arguments([*buffers, *state, self._arena], self.sizes)

    def launcher(self, smallest_call: Callable[[], object]) -> CpuLauncher:
        """Return a launcher that bypasses IREE's VM.

        `smallest_call` must run one workgroup in each step, which reveals the steps' entry points.
        """
        plan, dynamic = self.manifest.plan, self.manifest.dynamic
        assert plan and dynamic
        entries = self.pool.entry_points(smallest_call, len(plan.call))
        return CpuLauncher(plan.call, entries, dynamic.interface.symbols)

    def _make_arena(self, nbytes: int) -> None:
        self._argument_lists.clear()
        super()._make_arena(nbytes)

    def close(self) -> None:
        self._argument_lists, self._buffers = {}, {}
        super().close()
