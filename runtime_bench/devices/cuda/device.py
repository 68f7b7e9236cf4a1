"""Runs CUDA programs on torch's tensors and streams."""

from functools import partial
from typing import Any

import torch

from stridewise.core.artifact import Artifact
from stridewise.core.targets import GpuTarget
from stridewise.passes.targets.cuda.targets import cuda_mismatch, target_of_capability
from stridewise.runtime_bench.devices import cuda_driver
from stridewise.runtime_bench.devices.cuda.session import (
    CudaSession,
    is_launched_directly,
    prefers_own_launcher,
)
from stridewise.runtime_bench.devices.gpu.session import Gpu
from stridewise.runtime_bench.devices.gpu.torch_gpu import TorchGpuDevice, TorchGpuSession
from stridewise.runtime_bench.devices.session import Session

# torch's limit for the text of an assertion on the device.
_LONGEST_MESSAGE = 250


class CudaDevice(TorchGpuDevice):
    """An NVIDIA GPU."""

    schemes, backend = ("cuda",), "cuda"

    def is_in_torch(self) -> bool:
        return bool(torch.version.cuda)

    def target_of(self, properties: Any) -> GpuTarget:
        return target_of_capability(properties.major, properties.minor)

    def mismatch(self, wanted: GpuTarget, present: GpuTarget) -> str | None:
        return cuda_mismatch(wanted, present)

    def has_streams(self) -> bool:
        return prefers_own_launcher()

    def session_on(self, artifact: Artifact, gpu: Gpu) -> Session:
        kind = TorchCudaSession if is_launched_directly(artifact.manifest) else TorchGpuSession
        return kind(artifact, gpu)


class TorchCudaSession(CudaSession):
    """A CUDA session that queues on torch's current stream and uses torch's allocator."""

    has_stages = True

    def __init__(self, artifact: Artifact, gpu: Gpu) -> None:
        self.torch_device = place = gpu.torch_device
        self.current_stream = partial(torch._C._cuda_getCurrentRawStream, place.index)  # type: ignore[method-assign]
        messages = dict.fromkeys(check.message for check in artifact.manifest.checks)
        self._failure = "; or ".join(messages)[:_LONGEST_MESSAGE]
        super().__init__(artifact, gpu, cuda_driver.installed_driver(place.index))

    def allocate(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.torch_device)

    def is_capturing(self) -> bool:
        return bool(torch.cuda.is_current_stream_capturing())

    def lend(self, allocation: torch.Tensor) -> None:
        allocation.record_stream(torch.cuda.current_stream(self.torch_device))

    def raise_if_failed(self, failed: torch.Tensor) -> None:
        """Queue a device-side assertion, as torch's kernels do. The next synchronize raises."""
        torch._assert_async(failed.logical_not(), self._failure)
