"""Describes a GPU, and checks that it meets a binary's requirements. Needs no torch."""

import itertools
from dataclasses import dataclass
from typing import Any

from stridewise.core.artifact import SHARED_MEMORY_BYTES, WORKGROUP_SIZE, Manifest
from stridewise.core.targets import GpuTarget
from stridewise.errors import DeviceError
from stridewise.runtime_bench.devices.session import IreeSession


@dataclass(frozen=True)
class Gpu:
    """A GPU on this machine, with its capabilities and the size of its L2 cache."""

    uri: str
    name: str
    target: GpuTarget
    cache_bytes: int
    # The torch device of the tensors that a session takes, or None if they are on the host.
    torch_device: Any = None
    # Whether its driver computes on the CPU.
    software: bool = False


class GpuSession(IreeSession):
    """A session that runs on a GPU through IREE's runtime."""

    def __init__(self, manifest: Manifest, gpu: Gpu, stream: int = 0) -> None:
        check_resources(manifest, gpu)
        self.gpu = gpu
        if gpu.torch_device:
            self.torch_device = gpu.torch_device
        # While one of Mesa's software devices is open, a thread of each of its queues spins.
        super().__init__(manifest, gpu.uri, not gpu.software, stream)


def require_match(target: GpuTarget, gpu: Gpu, mismatch: str | None) -> None:
    """Raise `DeviceError` if there is a `mismatch`: a reason that `gpu` cannot run `target`."""
    if mismatch:
        raise DeviceError(
            f"this was compiled for {target.name}, but {gpu.name} {mismatch}. Compile it for "
            f"target {target.backend} on this machine."
        )


def check_resources(manifest: Manifest, gpu: Gpu) -> None:
    """Raise if a kernel needs more shared memory or threads than the GPU has.

    Vulkan does not check these limits, and exceeding them is undefined behaviour.
    """
    limits = {
        SHARED_MEMORY_BYTES: (gpu.target.shared_memory_bytes, "bytes of shared memory"),
        WORKGROUP_SIZE: (gpu.target.workgroup_threads, "threads in a workgroup"),
    }
    for dispatch, (key, (limit, unit)) in itertools.product(manifest.dispatches, limits.items()):
        if (needed := dispatch.resources.get(key, 0)) > limit:
            raise DeviceError(
                f"{dispatch.name} was compiled for {manifest.target.name} and needs {needed} "
                f"{unit}, but {gpu.name} has {limit}. Compile it for target {gpu.target.backend} "
                "on this machine."
            )
