"""Runs a CUDA program on arrays in host memory, through the driver alone. Needs no torch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from stridewise.core.artifact import Artifact
from stridewise.core.targets import GpuTarget
from stridewise.errors import DeviceError
from stridewise.passes.targets.cuda.targets import cuda_mismatch, target_of_capability
from stridewise.runtime_bench.devices import cuda_driver, drivers
from stridewise.runtime_bench.devices.cuda.session import CudaSession
from stridewise.runtime_bench.devices.cuda_driver import DeviceMemory, Driver
from stridewise.runtime_bench.devices.gpu.session import Gpu, require_match


class HostCudaSession(CudaSession):
    """A CUDA session whose calls copy their inputs to the GPU and wait for their results."""

    def __init__(self, artifact: Artifact, gpu: Gpu, driver: Driver) -> None:
        # The key is a tensor's position in the call, or -1 for the arena.
        self.buffers: dict[int, DeviceMemory] = {}
        super().__init__(artifact, gpu, driver)

    def allocate(self, nbytes: int) -> DeviceMemory:
        return DeviceMemory(self.driver, nbytes)

    def arena(self) -> DeviceMemory:
        return self._buffer(-1, self.arena_bytes)

    def run(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self.queue(inputs, outputs)
        with self.driver.current():
            self.driver.synchronize(self.current_stream())

    def queue(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Queue the copies and the launches of one call."""
        driver, stream, count = self.driver, self.current_stream(), len(inputs)
        buffers = [self._buffer(at, each.nbytes) for at, each in enumerate((*inputs, *outputs))]
        with driver.current():
            for tensor, buffer in zip(inputs, buffers):
                if tensor.nbytes:
                    driver.upload(buffer.data_ptr(), tensor.data_ptr(), tensor.nbytes, stream)
            super().run(buffers[:count], buffers[count:])
            updated = ((inputs[at], buffers[at]) for at in self.manifest.interface.updated)
            for tensor, buffer in *zip(outputs, buffers[count:]), *updated:
                if tensor.nbytes:
                    driver.download(tensor.data_ptr(), buffer.data_ptr(), tensor.nbytes, stream)

    def _buffer(self, position: int, nbytes: int) -> DeviceMemory:
        """Return the device buffer for a position.

        Allocation is slow, so it is kept while it fits.
        """
        if position not in self.buffers or self.buffers[position].nbytes < nbytes:
            self.buffers.pop(position, None)
            self.buffers[position] = self.allocate(nbytes)
        return self.buffers[position]

    def close(self) -> None:
        self.buffers = {}
        super().close()


def open_without_torch(artifact: Artifact, uri: str) -> HostCudaSession:
    """Load an artifact on the GPU at `uri`, which is the first unless the URI names one."""
    driver = cuda_driver.installed_driver(_index(uri))
    capability = map(driver.attribute, (cuda_driver.CAPABILITY_MAJOR, cuda_driver.CAPABILITY_MINOR))
    shared_bytes = driver.attribute(cuda_driver.MAX_SHARED_MEMORY_OPTIN)
    present = replace(target_of_capability(*capability), shared_memory_bytes=shared_bytes)
    gpu, wanted = Gpu(uri, driver.name(), present, 0), cast(GpuTarget, artifact.manifest.target)
    require_match(wanted, gpu, cuda_mismatch(wanted, present))
    return HostCudaSession(artifact, gpu, driver)


def _index(uri: str) -> int:
    if (path := uri.partition("://")[2] or "0").isdecimal():
        return int(path)
    paths = [each["path"] for each in drivers.open_driver("cuda").query_available_devices()]
    if path not in paths:
        raise DeviceError(f"there is no device {uri}")
    return paths.index(path)
