"""Apple's GPUs, where IREE's runtime has a driver for them."""

from dataclasses import replace
from typing import Any

from stridewise.core.artifact import Artifact
from stridewise.errors import DeviceError
from stridewise.passes.targets.metal.targets import APPLE
from stridewise.runtime_bench.devices import drivers
from stridewise.runtime_bench.devices.clock import Clock
from stridewise.runtime_bench.devices.gpu.device import GpuDevice
from stridewise.runtime_bench.devices.gpu.session import Gpu
from stridewise.runtime_bench.devices.gpu.staged import StagedSession
from stridewise.runtime_bench.devices.gpu.staged_clock import StagedClock
from stridewise.runtime_bench.devices.session import Session

# Metal does not tell. This is the system cache of a Max chip.
_CACHE_BYTES = 48 * 2**20


class MetalDevice(GpuDevice):
    schemes, backend = ("metal",), "metal"

    def find(self) -> Gpu:
        if not (found := drivers.open_driver("metal").query_available_devices()):
            raise DeviceError("the metal driver found no device")
        name = found[0]["name"]
        target = replace(APPLE, device_name=name)
        return Gpu(self.uri, name, target, _CACHE_BYTES)

    def open(self, artifact: Artifact) -> Session:
        return StagedSession(artifact, self.gpu_for(artifact.manifest.target))

    def clock(self, session: Any) -> Clock[Any]:
        return StagedClock(session)
