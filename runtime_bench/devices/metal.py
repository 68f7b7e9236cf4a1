"""Apple's GPUs."""

from stridewise.errors import DeviceError
from stridewise.passes.artifact import Artifact
from stridewise.runtime_bench.devices.gpu import Gpu, GpuDevice, GpuSession
from stridewise.runtime_bench.devices.session import Session


class MetalDevice(GpuDevice):
    schemes, backend = ("metal",), "metal"

    def find(self) -> Gpu:
        raise DeviceError("stridewise compiles for Metal, but cannot run on it")

    def open(self, artifact: Artifact) -> Session:
        return GpuSession(artifact.manifest, self.gpu_for(artifact.manifest.target))
