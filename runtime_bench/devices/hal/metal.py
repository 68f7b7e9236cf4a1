"""Runs programs on Apple GPUs, if IREE's runtime was built with its Metal driver."""

from dataclasses import replace

from stridewise.errors import DeviceError
from stridewise.passes.targets.metal.targets import APPLE
from stridewise.runtime_bench.devices import drivers
from stridewise.runtime_bench.devices.gpu.session import Gpu
from stridewise.runtime_bench.devices.gpu.staged_device import StagedDevice

# Metal does not report its cache size. This is the system cache of a Max chip.
_CACHE_BYTES = 48 * 2**20


class MetalDevice(StagedDevice):
    """The first GPU that the Metal driver finds."""

    schemes, backend = ("metal",), "metal"

    def find(self) -> Gpu:
        if not (found := drivers.open_driver("metal").query_available_devices()):
            raise DeviceError("the metal driver found no device")
        name = found[0]["name"]
        target = replace(APPLE, device_name=name)
        return Gpu(self.uri, name, target, _CACHE_BYTES)
