"""Opens a session when torch, and therefore the device registry, cannot be imported."""

from collections.abc import Sequence

from stridewise.core.artifact import Artifact
from stridewise.core.targets import CpuTarget
from stridewise.errors import DeviceError
from stridewise.runtime_bench.devices.cpu.session import SCHEMES, CpuSession
from stridewise.runtime_bench.devices.cuda.arrays import open_without_torch
from stridewise.runtime_bench.devices.cuda.session import is_launched_directly
from stridewise.runtime_bench.devices.drivers import driver_of
from stridewise.runtime_bench.devices.gpu.session import Gpu, require_match
from stridewise.runtime_bench.devices.gpu.staged import StagedSession
from stridewise.runtime_bench.devices.hal.vulkan_devices import vulkan_gpu, vulkan_mismatch
from stridewise.runtime_bench.devices.session import Session
from stridewise.runtime_bench.devices.simulated.session import simulated_session
from stridewise.runtime_bench.devices.simulated.simulated_gpu import SIMULATED

_DRIVERS = {"cpu": SCHEMES, "cuda": ("cuda", SIMULATED), "rocm": ("hip",)}


def session_for_arrays(artifact: Artifact, uri: str | None) -> Session:
    """Load a program on the device at `uri`, or on its target's default one."""
    target = artifact.manifest.target
    schemes: Sequence[str] = _DRIVERS.get(target.backend, (target.backend,))
    if driver_of(uri := uri or schemes[0]) not in schemes:
        raise DeviceError(
            f"without torch, a binary for {target.name} cannot run on {uri}: use {schemes[0]}"
        )
    if isinstance(target, CpuTarget):
        return CpuSession(artifact, uri)
    if uri == SIMULATED:
        return simulated_session(artifact)
    if target.backend == "cuda" and is_launched_directly(artifact.manifest):
        return open_without_torch(artifact, uri)
    if target.backend != "vulkan":
        # These drivers themselves refuse code for another GPU.
        return StagedSession(artifact, Gpu(uri, uri, target, 0))
    gpu = vulkan_gpu(uri)
    require_match(target, gpu, vulkan_mismatch(target, gpu.target))
    return StagedSession(artifact, gpu)
