"""Lists the kinds of device, and matches devices with compilation targets."""

from contextlib import suppress

from stridewise.core.targets import GpuTarget, Target
from stridewise.errors import DeviceError, InvalidValueError
from stridewise.forks import keep_to_one_thread_if_forked
from stridewise.passes.compiler.presence import require_compiler
from stridewise.runtime_bench.devices.base import Device
from stridewise.runtime_bench.devices.cpu.device import CpuDevice
from stridewise.runtime_bench.devices.cuda.device import CudaDevice
from stridewise.runtime_bench.devices.drivers import driver_of
from stridewise.runtime_bench.devices.hal.hip import HipDevice
from stridewise.runtime_bench.devices.hal.metal import MetalDevice
from stridewise.runtime_bench.devices.hal.vulkan import VulkanDevice
from stridewise.runtime_bench.devices.simulated.device import SimulatedDevice

# Order matters: a backend's first device is its default, and `auto` takes the first GPU present.
DEVICES: list[type[Device]] = [
    CpuDevice,
    CudaDevice,
    SimulatedDevice,
    HipDevice,
    VulkanDevice,
    MetalDevice,
]


def device_at(uri: str) -> Device:
    """Return the device that a URI names, which need not be present."""
    for kind in DEVICES:
        if driver_of(uri) in kind.schemes:
            return kind(uri)
    known = ", ".join(scheme for kind in DEVICES for scheme in kind.schemes)
    raise InvalidValueError(
        f"unknown device {uri!r}: use one of {known}, or a URI from `stridewise devices`"
    )


def device_for(target: Target, uri: str | None) -> Device:
    """Return the device at `uri`, or else the target's default one. It need not be present."""
    default = next((kind.schemes[0] for kind in DEVICES if kind.backend == target.backend), None)
    if not default:
        raise DeviceError(f"no device runs a binary for {target.name}")
    if (device := device_at(uri or default)).backend != target.backend:
        raise DeviceError(f"a binary for {target.name} cannot run on {uri}: use device {default}")
    return device


def device_name(target: Target, uri: str | None) -> str:
    """Return the name of the hardware that runs `target`. Raises if there is none here."""
    return device_for(target, uri).name_for(target)


def default_target(uri: str | None) -> str:
    """Return the name of the backend that the device at `uri` runs. No URI means the CPU."""
    return device_at(uri or "cpu").backend


def find_target(name: str | None, uri: str | None = None) -> Target:
    """Resolve a target's name. With no name, use what the device runs, or else the CPU."""
    require_compiler()
    keep_to_one_thread_if_forked()
    from stridewise.passes.targets.registry import resolve_target

    name = name or default_target(uri)
    return resolve_target(name, present_gpu(name, uri))


def present_gpu(target: str, uri: str | None) -> GpuTarget | None:
    """Return the target of the GPU on this machine that a target's name may refer to, if any."""
    backend = target.lower().partition(":")[0]
    if uri and backend == "auto":
        return device_at(uri).own_target()
    devices = [device_at(uri)] if uri else [k(k.schemes[0]) for k in DEVICES if not k.simulated]
    for device in devices:
        with suppress(DeviceError):
            wanted = not device.is_emulated() if backend == "auto" else backend == device.backend
            if wanted and (own := device.own_target()):
                return own
    return None


def check_if_present(target: Target, uri: str | None) -> None:
    """Raise if the device is present but cannot run the target. An absent one fails at a call."""
    device = device_for(target, uri)
    try:
        device.own_target()
    except DeviceError:
        return
    device.name_for(target)


def require_clock(uri: str | None, purpose: str) -> None:
    """Raise if the device is simulated, and so cannot time anything for `purpose`."""
    if uri and device_at(uri).simulated:
        raise InvalidValueError(
            f"{purpose} needs a clock, and {uri} has none: it verifies kernels and never times "
            "them. Use a real device."
        )
