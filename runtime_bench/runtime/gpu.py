"""A GPU of this machine, and whether a binary can run on it."""

from dataclasses import dataclass

import torch

from stridewise.errors import DeviceError
from stridewise.passes.gpu_targets import runs_on
from stridewise.passes.targets import GpuTarget


@dataclass(frozen=True)
class Gpu:
    uri: str
    name: str
    target: GpuTarget
    cache_bytes: int
    # Where torch keeps the tensors that a session takes.
    torch_device: torch.device
    # A driver that computes on the CPU.
    software: bool = False


def check_gpu(target: GpuTarget, gpu: Gpu) -> None:
    if reason := _mismatch(target, gpu.target):
        raise DeviceError(
            f"this was compiled for {target.name}, but {gpu.name} {reason}. Compile it for target "
            f"{target.backend} on this machine."
        )


def _mismatch(wanted: GpuTarget, present: GpuTarget) -> str | None:
    """Shared memory is not compared: what matters is how much each kernel uses."""
    if wanted.backend == "cuda":
        return None if runs_on(wanted, present.arch) else f"is {present.arch}"
    if wanted.backend == "rocm":
        return f"is {present.arch}" if present.arch != wanted.arch else None
    if "subgroups" in wanted.features and wanted.subgroup_size != present.subgroup_size:
        return f"has subgroups of {present.subgroup_size} threads, not {wanted.subgroup_size}"
    missing = sorted(set(wanted.features) - set(present.features))
    return f"lacks {', '.join(missing)}" if missing else None
