"""The CPU device and its clock."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import torch

from stridewise.core.artifact import Artifact, kernel_number
from stridewise.core.targets import CpuTarget
from stridewise.machine import cpu_name
from stridewise.runtime_bench.devices.base import Device, DeviceInfo
from stridewise.runtime_bench.devices.clock import Clock, Stamp
from stridewise.runtime_bench.devices.cpu.session import SCHEMES, CpuSession, require_processor
from stridewise.runtime_bench.devices.session import Session, by_dispatch

_MOST_EVENTS = 2**16


class CpuDevice(Device):
    """This machine's processor, which works directly in torch's memory."""

    schemes: ClassVar[tuple[str, ...]] = SCHEMES
    backend, is_host = "cpu", True

    def name_for(self, target: CpuTarget) -> str:
        require_processor(target)
        return cpu_name()

    def open(self, artifact: Artifact) -> Session:
        return CpuSession(artifact, self.uri)

    def clock(self, session: Any) -> Clock[Any]:
        return CpuClock(session)

    def threads(self) -> int:
        return torch.get_num_threads()

    def listed(self) -> list[DeviceInfo]:
        return [DeviceInfo(scheme, cpu_name()) for scheme in self.schemes]


class CpuClock(Clock[CpuSession]):
    """Times each kernel from the timestamps that the thread pool records."""

    def needs_pause(self, on_torchs_threads: bool) -> bool:
        return not (on_torchs_threads and self.session.pool.mode == "openmp")

    def time_kernels(self, inputs: Sequence[torch.Tensor], calls: int) -> list[list[float]]:
        (call := self.bind(inputs))()
        with self.session.pool.tracing(_MOST_EVENTS) as launches:
            for _ in range(calls):
                call()
        return self._by_dispatch(launches)

    @contextmanager
    def watching(self, calls: int) -> Iterator[list[list[float]]]:
        times: list[list[float]] = []
        if self.session.pool.mode == "iree":
            # Under IREE's workers every workgroup would read the clock, which slows the calls.
            yield times
            return
        with self.session.pool.tracing(calls * len(self.manifest.dispatches)) as launches:
            yield times
        times += self._by_dispatch(launches)

    @contextmanager
    def recording(self) -> Iterator[list[Stamp]]:
        stamps: list[Stamp] = []
        with self.session.pool.tracing(_MOST_EVENTS) as launches:
            yield stamps
        stamps += self._named(launches)

    def _named(self, launches: Sequence[tuple[int, float, float]]) -> list[Stamp]:
        symbols = self.manifest.symbols
        names = dict(enumerate(symbols)) | {kernel_number(name): name for name in symbols}
        return [Stamp(names[number], *times) for number, *times in launches]

    def _by_dispatch(self, launches: Sequence[tuple[int, float, float]]) -> list[list[float]]:
        named = [(each.name, each.length_us) for each in self._named(launches)]
        return by_dispatch([d.name for d in self.manifest.dispatches], named)
