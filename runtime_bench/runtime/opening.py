"""Picks the kind of session for a device."""

from stridewise.errors import DeviceError
from stridewise.passes.artifact import Artifact
from stridewise.passes.targets import Target
from stridewise.runtime_bench.runtime.cpu_session import CpuSession, check_processor
from stridewise.runtime_bench.runtime.devices import BACKENDS, cpu_name, driver_of
from stridewise.runtime_bench.runtime.session import Session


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
    check_device(target, device)
    check_processor(target)
    return cpu_name()


def open_session(artifact: Artifact, device: str) -> Session:
    return CpuSession(artifact, artifact.manifest.target, device)
