"""A binary on this machine's processor, working in torch's own memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from stridewise.errors import DeviceError
from stridewise.machine import cpu_name, require_memory
from stridewise.passes.artifact import Artifact
from stridewise.passes.signatures.tensors import empty
from stridewise.passes.targets import CpuTarget, host_architecture
from stridewise.runtime_bench.runtime import devices
from stridewise.runtime_bench.runtime.session import IreeSession, by_dispatch
from stridewise.runtime_bench.runtime.team import Team, has_openmp

_MOST_EVENTS = 2**16


class CpuSession(IreeSession):
    def __init__(self, artifact: Artifact, target: CpuTarget, uri: str) -> None:
        manifest = artifact.manifest
        check_processor(target)
        require_memory(manifest.arena_bytes, "the intermediates")
        if uri == "cpu" and (manifest.options.stock or not has_openmp()):
            uri = "local-task"
        super().__init__(manifest, uri)
        mode = {"cpu": "openmp", "local-sync": "serial", "local-task": "iree"}
        self._team = Team(mode[devices.driver_of(uri)], manifest.scratch_bytes)
        # Loading already runs kernels: those that pack frozen weights.
        self._team.prepare()
        self._load(self._team.link(artifact.binary))
        arena = torch.empty(max(manifest.arena_bytes, 1), dtype=torch.uint8, device="cpu")
        self._arena = self._share(arena)

    @property
    def device_name(self) -> str:
        return cpu_name()

    def _share(self, tensor: torch.Tensor) -> Any:
        flat = torch._C._to_dlpack(tensor.as_strided((tensor.numel(),), (1,)))
        return self._device.from_dlpack_capsule(flat, memory_access=devices.ANY_ACCESS).get_buffer()

    def run(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        self._team.prepare()
        self._invoke([self._share(tensor) for tensor in (*inputs, *outputs) if tensor.numel()])

    def time_kernels(self, inputs: Sequence[torch.Tensor], calls: int) -> list[list[float]]:
        outputs = [empty(spec) for spec in self.manifest.interface.outputs]
        self.run(inputs, outputs)
        with self._team.tracing(_MOST_EVENTS) as launches:
            for _ in range(calls):
                self.run(inputs, outputs)
        return self._deal(launches)

    @contextmanager
    def watching(self, calls: int) -> Iterator[list[list[float]]]:
        times: list[list[float]] = []
        if devices.driver_of(self.uri) == "local-task":
            # There every workgroup reads the clock.
            yield times
            return
        with self._team.tracing(calls * len(self.manifest.dispatches)) as launches:
            yield times
        times += self._deal(launches)

    def _deal(self, launches: Sequence[tuple[int, float]]) -> list[list[float]]:
        named = [(self.manifest.symbols[number], time) for number, time in launches]
        return by_dispatch([d.name for d in self.manifest.dispatches], named)


def check_processor(target: CpuTarget) -> None:
    machine = host_architecture()
    if target.architecture != machine:
        raise DeviceError(
            f"this was compiled for {target.architecture}, and cannot run on {machine}"
        )
    if missing := sorted(devices.absent_cpu_features() & set(target.features)):
        raise DeviceError(
            f"this was compiled for {target.name}, but this processor lacks {', '.join(missing)}. "
            "Compile it for target cpu on this machine."
        )
