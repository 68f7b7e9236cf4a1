"""This machine's processor, working in torch's own memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, cast

import torch

from stridewise.errors import DeviceError
from stridewise.machine import cpu_name, require_memory
from stridewise.passes.artifact import Artifact, kernel_number
from stridewise.passes.targets import CpuTarget, host_architecture
from stridewise.runtime_bench.devices import drivers
from stridewise.runtime_bench.devices.base import Device, DeviceInfo
from stridewise.runtime_bench.devices.borrowing import borrow
from stridewise.runtime_bench.devices.clock import Clock
from stridewise.runtime_bench.devices.session import IreeSession, Session, by_dispatch
from stridewise.runtime_bench.devices.team import Team, has_openmp

_MOST_EVENTS = 2**16
_MOST_LOANS = 32
_ADDRESS = torch.Tensor.data_ptr


class CpuDevice(Device):
    schemes: ClassVar[tuple[str, ...]] = ("cpu", "local-sync", "local-task")
    backend = "cpu"

    def name_for(self, target: CpuTarget) -> str:
        if target.architecture != (machine := host_architecture()):
            raise DeviceError(
                f"this was compiled for {target.architecture}, and cannot run on {machine}"
            )
        if missing := sorted(drivers.absent_cpu_features() & set(target.features)):
            raise DeviceError(
                f"this was compiled for {target.name}, but this processor lacks "
                f"{', '.join(missing)}. Compile it for target cpu on this machine."
            )
        return cpu_name()

    def open(self, artifact: Artifact) -> Session:
        self.name_for(cast(CpuTarget, artifact.manifest.target))
        return CpuSession(artifact, self.uri)

    def clock(self, session: Any) -> Clock[Any]:
        return CpuClock(session)

    def threads(self) -> int:
        return torch.get_num_threads()

    def listed(self) -> list[DeviceInfo]:
        return [DeviceInfo(scheme, cpu_name()) for scheme in self.schemes]


class CpuSession(IreeSession):
    def __init__(self, artifact: Artifact, uri: str) -> None:
        manifest = artifact.manifest
        self._loans: dict[tuple[object, ...], Any] = {}
        require_memory(manifest.arena_bytes, "the intermediates")
        if uri == "cpu" and (manifest.options.stock or not has_openmp()):
            uri = "local-task"
        mode = {"cpu": "openmp", "local-sync": "serial", "local-task": "iree"}[
            drivers.driver_of(uri)
        ]
        # With OpenMP the calling thread starts the team.
        super().__init__(manifest, drivers.THREADLESS if mode == "openmp" else uri)
        self.team = Team(mode, manifest.scratch_bytes)
        # Loading already runs kernels: those that pack frozen weights.
        self.team.prepare()
        self._load(self.team.link(artifact.binary), artifact.weights, manifest.packed_weights)
        self._make_arena(manifest.arena_bytes)

    def run(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        """A loan is only an address and a length, and allocators hand out the same ones again."""
        self.team.prepare()
        tensors = (*inputs, *outputs)
        key = (self.sizes, *map(_ADDRESS, tensors))
        if (arguments := self._loans.get(key)) is None:
            if len(self._loans) >= _MOST_LOANS:
                self._loans.clear()
            buffers = [borrow(self._device, each) for each in tensors if each.numel()]
            arguments = drivers.call_arguments([*buffers, self._arena], self.sizes)
            self._loans[key] = arguments
        self._invoke(arguments)

    def _make_arena(self, nbytes: int) -> None:
        self._loans.clear()
        super()._make_arena(nbytes)

    def close(self) -> None:
        self._loans = {}
        super().close()


class CpuClock(Clock[CpuSession]):
    def needs_pause(self, on_torchs_threads: bool) -> bool:
        return not (on_torchs_threads and self.session.team.mode == "openmp")

    def time_kernels(self, inputs: Sequence[torch.Tensor], calls: int) -> list[list[float]]:
        (call := self.bind(inputs))()
        with self.session.team.tracing(_MOST_EVENTS) as launches:
            for _ in range(calls):
                call()
        return self._deal(launches)

    @contextmanager
    def watching(self, calls: int) -> Iterator[list[list[float]]]:
        times: list[list[float]] = []
        if self.session.team.mode == "iree":
            # There every workgroup reads the clock.
            yield times
            return
        with self.session.team.tracing(calls * len(self.manifest.dispatches)) as launches:
            yield times
        times += self._deal(launches)

    def _deal(self, launches: Sequence[tuple[int, float]]) -> list[list[float]]:
        symbols = self.manifest.symbols
        names = dict(enumerate(symbols)) | {kernel_number(name): name for name in symbols}
        named = [(names[number], time) for number, time in launches]
        return by_dispatch([d.name for d in self.manifest.dispatches], named)
