"""AMD's cards."""

from typing import Any

import torch

from stridewise.core.artifact import Artifact
from stridewise.core.targets import GpuTarget
from stridewise.passes.targets.rocm.targets import rocm_target
from stridewise.runtime_bench.devices.gpu.session import Gpu
from stridewise.runtime_bench.devices.gpu.torch_gpu import TorchGpuDevice, TorchGpuSession
from stridewise.runtime_bench.devices.session import Session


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
