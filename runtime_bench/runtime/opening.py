"""Finds the device for a target, and picks the kind of session for it."""

from contextlib import suppress

from stridewise.errors import DeviceError
from stridewise.forks import keep_to_one_thread_if_forked
from stridewise.machine import cpu_name
from stridewise.passes.artifact import Artifact
from stridewise.passes.compiler.presence import require_compiler
from stridewise.passes.gpu_targets import named_gpu_target
from stridewise.passes.targets import CpuTarget, GpuTarget, Target
from stridewise.runtime_bench.runtime.cpu_session import CpuSession, check_processor
from stridewise.runtime_bench.runtime.devices import (
    BACKENDS,
    SIMULATED,
    SIMULATED_ARCH,
    driver_of,
    simulated_name,
)
from stridewise.runtime_bench.runtime.gpu import Gpu, check_gpu
from stridewise.runtime_bench.runtime.known_faults import known_fault, refusal
from stridewise.runtime_bench.runtime.session import Session
from stridewise.runtime_bench.runtime.simulated_session import SimulatedSession
from stridewise.runtime_bench.runtime.torch_devices import torch_gpu
from stridewise.runtime_bench.runtime.torch_session import TorchGpuSession
from stridewise.runtime_bench.runtime.vulkan_devices import vulkan_gpu
from stridewise.runtime_bench.runtime.vulkan_session import VulkanSession

_BEST_FIRST = ("cuda", "hip", "vulkan")


def find_gpu(device: str) -> Gpu:
    driver = driver_of(device)
    if driver == "metal":
        raise DeviceError("stridewise compiles for Metal, but cannot run on it")
    return vulkan_gpu(device) if driver == "vulkan" else torch_gpu(device)


def present_gpu(target: str, device: str | None) -> GpuTarget | None:
    """The GPU here that a target's name may mean. For `auto`, a software driver is none."""
    backend = target.lower().partition(":")[0]
    if device == SIMULATED:
        unnamed = target.lower().rstrip(":") in ("cuda", "auto")
        return named_gpu_target("cuda", SIMULATED_ARCH) if unnamed else None
    for candidate in [device] if device else _BEST_FIRST:
        runs = BACKENDS[driver_of(candidate)]
        if runs == "cpu" or backend not in (runs, "auto"):
            continue
        if device and backend == "auto":
            return find_gpu(device).target
        with suppress(DeviceError):
            gpu = find_gpu(candidate)
            if backend != "auto" or not gpu.software:
                return gpu.target
    return None


def default_target(device: str | None) -> str:
    return BACKENDS[driver_of(device or "cpu")]


def find_target(name: str | None, device: str | None = None) -> Target:
    """What to compile for. With no name, what `device` runs, or else the CPU."""
    require_compiler()
    keep_to_one_thread_if_forked()
    from stridewise.passes.compiler.targets import resolve_target

    name = name or default_target(device)
    return resolve_target(name, present_gpu(name, device))


def check_if_present(target: Target, device: str | None) -> None:
    """Raises if the device cannot run the target. One that is absent fails only a call."""
    if isinstance(target, CpuTarget):
        check_processor(target)
        return
    device = check_device(target, device)
    if device != SIMULATED and present_gpu(target.backend, device):
        check_gpu(target, find_gpu(device))


def check_device(target: Target, device: str | None) -> str:
    """`device`, or the target's default one. It need not be present."""
    default = next(driver for driver, backend in BACKENDS.items() if backend == target.backend)
    if device and BACKENDS[driver_of(device)] != target.backend:
        raise DeviceError(
            f"a binary for {target.name} cannot run on {device}: use device {default}"
        )
    return device or default


def device_name(target: Target, device: str | None) -> str:
    """Raises if the device is absent or cannot run the target."""
    device = check_device(target, device)
    if isinstance(target, GpuTarget):
        return simulated_name(target.arch) if device == SIMULATED else _gpu_for(target, device).name
    check_processor(target)
    return cpu_name()


def open_session(artifact: Artifact, device: str) -> Session:
    target = artifact.manifest.target
    if isinstance(target, CpuTarget):
        return CpuSession(artifact, target, device)
    if device == SIMULATED:
        return SimulatedSession(artifact)
    if fault := known_fault(artifact.manifest):
        raise refusal(artifact.manifest.name, fault)
    kind = VulkanSession if target.backend == "vulkan" else TorchGpuSession
    return kind(artifact, _gpu_for(target, device))


def _gpu_for(target: GpuTarget, device: str) -> Gpu:
    try:
        gpu = find_gpu(device)
    except DeviceError as error:
        raise DeviceError(f"cannot run a binary for {target.name}: {error}") from None
    check_gpu(target, gpu)
    return gpu
