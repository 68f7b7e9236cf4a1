"""AMD's cards."""

from typing import Any

import torch

from stridewise.passes.artifact import Artifact
from stridewise.passes.backends.rocm.targets import rocm_target
from stridewise.passes.targets import GpuTarget
from stridewise.runtime_bench.devices.gpu_session import Gpu
from stridewise.runtime_bench.devices.session import Session
from stridewise.runtime_bench.devices.torch_gpu import TorchGpuDevice, TorchGpuSession


class HipDevice(TorchGpuDevice):
    schemes, backend = ("hip",), "rocm"

    def is_in_torch(self) -> bool:
        return bool(torch.version.hip)

    def target_of(self, card: Any) -> GpuTarget:
        return rocm_target(card.gcnArchName.partition(":")[0])

    def session_on(self, artifact: Artifact, gpu: Gpu) -> Session:
        """torch's default stream is the null one, which IREE takes for none."""
        return TorchGpuSession(
            artifact, gpu, torch.cuda.current_stream(gpu.torch_device).cuda_stream
        )
