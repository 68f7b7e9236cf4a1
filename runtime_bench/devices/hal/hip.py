"""Runs programs on AMD GPUs, through IREE's HIP driver."""

from typing import Any

import torch

from stridewise.core.artifact import Artifact
from stridewise.core.targets import GpuTarget
from stridewise.passes.targets.rocm.targets import rocm_target
from stridewise.runtime_bench.devices.gpu.session import Gpu
from stridewise.runtime_bench.devices.gpu.torch_gpu import TorchGpuDevice, TorchGpuSession
from stridewise.runtime_bench.devices.session import Session


class HipDevice(TorchGpuDevice):
    """An AMD GPU, which works in the memory of a ROCm build of torch."""

    schemes, backend = ("hip",), "rocm"

    def is_in_torch(self) -> bool:
        return bool(torch.version.hip)

    def target_of(self, properties: Any) -> GpuTarget:
        return rocm_target(properties.gcnArchName.partition(":")[0])

    def session_on(self, artifact: Artifact, gpu: Gpu) -> Session:
        """Load a program on torch's current stream. IREE takes the default, null, one for none."""
        stream = torch.cuda.current_stream(gpu.torch_device)
        return TorchGpuSession(artifact, gpu, stream.cuda_stream)
