"""AMD's cards."""

from typing import Any

import torch

from stridewise.passes.backends.rocm.targets import rocm_target
from stridewise.passes.targets import GpuTarget
from stridewise.runtime_bench.devices.torch_gpu import TorchGpuDevice


class HipDevice(TorchGpuDevice):
    schemes, backend = ("hip",), "rocm"

    def is_in_torch(self) -> bool:
        return bool(torch.version.hip)

    def target_of(self, card: Any) -> GpuTarget:
        return rocm_target(card.gcnArchName.partition(":")[0])
