"""NVIDIA's cards."""

from dataclasses import replace
from typing import Any

import torch

from stridewise.passes.artifact import Manifest
from stridewise.passes.backends.cuda.known_faults import known_fault
from stridewise.passes.backends.cuda.targets import cuda_target, nearest_cuda_architecture, runs_on
from stridewise.passes.targets import GpuTarget
from stridewise.runtime_bench.devices.torch_gpu import TorchGpuDevice


class CudaDevice(TorchGpuDevice):
    schemes, backend = ("cuda",), "cuda"

    def is_in_torch(self) -> bool:
        return bool(torch.version.cuda)

    def target_of(self, card: Any) -> GpuTarget:
        return cuda_target(nearest_cuda_architecture(10 * card.major + card.minor))

    def mismatch(self, wanted: GpuTarget, present: GpuTarget) -> str | None:
        return None if runs_on(wanted, present.arch) else f"is {present.arch}"

    def known_fault(self, manifest: Manifest) -> str | None:
        return known_fault(manifest)

    def today(self, target: GpuTarget) -> GpuTarget:
        """An earlier release knew neither a card's TF32 nor its own PTX."""
        return replace(
            cuda_target(target.arch), processors=target.processors, device_name=target.device_name
        )
