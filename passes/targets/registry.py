"""The table of backends, and the lookup of a target by its name."""

from typing import Any

from stridewise.core.artifact import Options
from stridewise.core.targets import GpuTarget, Target
from stridewise.errors import InvalidValueError
from stridewise.passes.targets.base import Backend
from stridewise.passes.targets.cpu.backend import CpuBackend
from stridewise.passes.targets.cuda.backend import CudaBackend
from stridewise.passes.targets.metal.backend import MetalBackend
from stridewise.passes.targets.rocm.backend import RocmBackend
from stridewise.passes.targets.vulkan.backend import VulkanBackend

BACKENDS: dict[str, type[Backend[Any]]] = {
    kind.name: kind for kind in (CpuBackend, CudaBackend, RocmBackend, VulkanBackend, MetalBackend)
}


def backend_for(target: Target, options: Options | None = None) -> Backend[Any]:
    """Return the backend that compiles for `target`, with default options if none are given."""
    return BACKENDS[target.backend](target, options or Options())


def resolve_target(name: str, present: GpuTarget | None = None) -> Target:
    """Return the target that a name such as "cpu", "cuda:sm_90" or "auto" stands for.

    `present` describes the GPU of this machine that `name` may mean, if there is one.
    """
    backend, _, architecture = name.lower().partition(":")
    if backend == "auto" and not architecture:
        return present or CpuBackend.resolve(None)
    if present and present.backend == backend and architecture in ("", present.arch):
        return present
    if backend not in BACKENDS:
        known = ", ".join(kind.spelling for kind in BACKENDS.values())
        raise InvalidValueError(f"unknown target {name!r}: use {known} or auto")
    target: Target = BACKENDS[backend].resolve(architecture or None)
    return target
