"""Opens IREE's drivers and devices, once per process. Needs no torch."""

import ctypes
import functools
import os
import re
import subprocess
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import iree.runtime as rt
from iree import _runtime_libs

from stridewise.core.weights import Weights
from stridewise.errors import DeviceError
from stridewise.runtime_bench.devices.cuda_driver import installed_look_up
from stridewise.runtime_bench.devices.shim_library import load_shim

THREADLESS = "local-sync"
# The default leaves out DISCARD, which a fill or a copy into the buffer needs, and refuses what is
# not aligned to 64 bytes. The bindings have no name for IREE_HAL_MEMORY_ACCESS_UNALIGNED.
ANY_ACCESS = int(rt.MemoryAccess.ALL) | 1 << 4


def driver_of(device: str) -> str:
    """Return the scheme of a device URI, such as `cuda` for `cuda://0`."""
    return device.partition("://")[0]


def call_arguments(buffers: Sequence[Any], sizes: Sequence[int]) -> Any:
    """Return the argument list for a binary's entry point. The arena is the last of `buffers`."""
    arguments = rt.VmVariantList(len(buffers) + len(sizes))
    for buffer in buffers:
        arguments.push_ref(buffer)
    for size in sizes:
        arguments.push_int(size)
    return arguments


def load(
    device: Any, binary: bytes, weights: Weights | None, streamed: Sequence[str] = ()
) -> tuple[Any, Any]:
    """Load a binary and run its initializers. Return the VM context and the binary's module."""
    instance = vm_instance()
    modules = [rt.create_hal_module(instance, device), rt.VmModule.copy_buffer(instance, binary)]
    if weights:
        modules.insert(1, rt.create_io_parameters_module(instance, weights.provider(streamed)))
    return rt.VmContext(instance, modules), modules[-1]


def first_line(error: Exception) -> str:
    """Return IREE's error message without its source file and call stack."""
    return re.sub(r"^.*?\.\w+:\d+: (UNAVAILABLE; )?", "", str(error).splitlines()[0])


@dataclass(frozen=True, eq=False)
class OpenDevice:
    """An IREE device, which closes with the last reference to this object.

    The device's buffers must be freed before then.
    """

    handle: Any


class _Registry:
    """Holds every IREE object that sessions share, so that exit can release them in order."""

    def __init__(self) -> None:
        self.instance: Any = None
        self.drivers: dict[str, Any] = {}
        self.devices = weakref.WeakValueDictionary[str, OpenDevice]()
        self.kept_open: set[OpenDevice] = set()
        # Drivers that a parent process had opened before it forked this one.
        self.lost: set[str] = set()

    def clear(self) -> None:
        self.kept_open.clear()
        self.drivers.clear()
        self.instance = None


registry = _Registry()


def vm_instance() -> Any:
    """Return the process's one IREE VM instance."""
    registry.instance = registry.instance or rt.VmInstance()
    return registry.instance


def lost_in_fork(device: str) -> DeviceError:
    """Return the error for using a device that the parent process opened before a fork."""
    return DeviceError(
        f"device {device} was in use when this process was forked, and cannot be used in it: "
        "start processes with the spawn method"
    )


def open_driver(name: str) -> Any:
    """Return IREE's HAL driver of this name, creating it on first use."""
    if name in registry.lost:
        raise lost_in_fork(name)
    if name not in registry.drivers:
        if name not in rt.query_available_drivers():
            raise DeviceError(f"this build of the IREE runtime has no {name} driver")
        if prepare := {"hip": _share_hip_runtime, "cuda": _supply_cuda_library}.get(name):
            prepare()
        try:
            registry.drivers[name] = _runtime_libs._runtime.create_hal_driver(name)
        except (RuntimeError, ValueError) as error:
            raise DeviceError(f"the {name} driver is unavailable: {first_line(error)}") from None
    return registry.drivers[name]


def _share_hip_runtime() -> None:
    """Point IREE at the HIP runtime that torch loaded. A second would not know torch's pointers."""
    # It is loaded by now, whether from torch's folder, from AMD's wheels or from the system.
    mapped = re.search(r"/.*/libamdhip64\.so\S*", Path("/proc/self/maps").read_text())
    if mapped:
        os.environ.setdefault("IREE_HIP_DYLIB_PATH", f"file:{mapped[0]}")


def _supply_cuda_library() -> None:
    """Load a shim for libcuda.so if it is missing, as it often is in containers.

    IREE opens the driver only by that name, and takes one symbol from it.
    """
    with suppress(OSError):
        try:
            ctypes.CDLL("libcuda.so")
        except OSError:
            load_shim("libcuda.so", "cuGetProcAddress", installed_look_up())


def open_device(uri: str, keep_open: bool, stream: int = 0) -> OpenDevice:
    """Return the IREE device at `uri`, opening it unless it is already open.

    With `keep_open` it stays open until exit. Only HIP takes a `stream`: each stream gets a device
    of its own, which queues its work there.
    """
    driver, path = open_driver(driver_of(uri)), uri.partition("://")[2]
    if not (device := registry.devices.get(key := f"{uri} {stream}" if stream else uri)):
        try:
            if stream:
                found = driver.query_available_devices()[int(path)]
                made = driver.create_device(found, params={"hip_external_stream": str(stream)})
            else:
                made = driver.create_device_by_uri(uri) if path else driver.create_default_device()
        except (RuntimeError, ValueError, IndexError) as error:
            raise DeviceError(f"cannot open device {uri}: {first_line(error)}") from None
        device = registry.devices[key] = OpenDevice(made)
    if keep_open:
        registry.kept_open.add(device)
    return device


def runtime_tool(name: str) -> str:
    """Return the path of an IREE executable. Its console script would cost a Python start."""
    return str(Path(_runtime_libs.__file__).parent / name)


@functools.cache
def absent_cpu_features() -> frozenset[str]:
    """Return the LLVM names of the features that IREE knows of and this processor lacks."""
    table = subprocess.run([runtime_tool("iree-cpuinfo")], capture_output=True, text=True).stdout
    return frozenset(re.findall(r"^(\S+)\s+0$", table, re.MULTILINE))
