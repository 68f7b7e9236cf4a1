"""A ctypes binding of the CUDA driver API that launch plans use. Needs neither torch nor IREE."""

import ctypes
import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from stridewise.errors import DeviceError, TooLargeError

# With no types declared, ctypes passes its own objects as they are, which is the fastest.
_Function = ctypes.CFUNCTYPE(c_int)
# CUDA 11.4 is the first with every function used here. This selects the version of each.
_VERSION = 11040
# This one is newer, as is every driver for the GPUs that need it.
_LATER = {"cuLaunchKernelEx": 11080}
# This `CUlaunchAttributeID` lets a kernel begin before the previous one on its stream has ended.
PROGRAMMATIC_STREAM_SERIALIZATION = 6
OUT_OF_MEMORY = 2
# The first is a `CUfunction_attribute`, and the others are `CUdevice_attribute` values.
MAX_DYNAMIC_SHARED_SIZE = 8
CAPABILITY_MAJOR, CAPABILITY_MINOR, MAX_SHARED_MEMORY_OPTIN = 75, 76, 97


class LaunchAttribute(ctypes.Structure):
    """CUDA's `CUlaunchAttribute`, whose value is a union of 64 bytes."""

    _fields_ = (("id", c_uint64), ("value", c_uint64 * 8))


class LaunchConfig(ctypes.Structure):
    """CUDA's `CUlaunchConfig`."""

    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(LaunchAttribute)),
        ("count", c_uint),
    )


def installed_look_up() -> int:
    """Return the address of the installed driver's cuGetProcAddress."""
    return ctypes.cast(ctypes.CDLL("libcuda.so.1").cuGetProcAddress, c_void_p).value or 0


@functools.cache
def installed_driver(index: int) -> "Driver":
    """Return the installed driver, bound to the GPU with this index."""
    try:
        return Driver(installed_look_up(), index)
    except (OSError, AttributeError) as error:
        raise DeviceError(f"there is no cuda device: {error}") from None


class Driver:
    """The CUDA driver, bound to one GPU's primary context, which torch uses too.

    Modules are never unloaded, since a CUDA graph may still refer to them.
    """

    def __init__(self, look_up: int, index: int, owner: object = None) -> None:
        """Initialize the driver through cuGetProcAddress, whose address is `look_up`.

        `owner` is an object that keeps that address valid.
        """
        self._look_up, self._owner = _Function(look_up), owner
        self.function = functools.cache(self._function)
        self.kernel = functools.cache(self._kernel)
        self._module = functools.cache(self._load)
        self.call("cuInit", 0)
        self.call("cuDeviceGet", byref(device := c_int()), index)
        self._device, self.context = device, self.made("cuDevicePrimaryCtxRetain", device)

    def _function(self, name: str) -> Any:
        address, version = c_void_p(), _LATER.get(name, _VERSION)
        if self._look_up(name.encode(), byref(address), version, c_uint64(0)) or not address.value:
            raise DeviceError(f"the CUDA driver has no {name}: it has to be 11.4 or later")
        return _Function(address.value)

    def call(self, name: str, *args: Any) -> None:
        """Call the driver function `name`, and raise if it returns an error."""
        if status := self.function(name)(*args):
            raise self.error(name, status)

    def made(self, name: str, *args: Any) -> c_void_p:
        """Call a function that writes a handle through its first parameter, and return that."""
        self.call(name, byref(handle := c_void_p()), *args)
        return handle

    def error(self, subject: str, status: int) -> DeviceError | TooLargeError:
        """Return the exception for a status code that the function or kernel `subject` gave."""
        self.function("cuGetErrorName")(status, byref(name := c_char_p()))
        kind = TooLargeError if status == OUT_OF_MEMORY else DeviceError
        return kind(f"{subject} failed: {(name.value or b'%d' % status).decode()}")

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make the context current: this thread may have another GPU's, or none yet."""
        self.call("cuCtxPushCurrent", self.context)
        try:
            yield
        finally:
            self.function("cuCtxPopCurrent")(byref(c_void_p()))

    def attribute(self, number: int) -> int:
        """Return the value of the `CUdevice_attribute` with this number."""
        self.call("cuDeviceGetAttribute", byref(value := c_int()), number, self._device)
        return value.value

    def name(self) -> str:
        """Return the GPU's product name."""
        self.call("cuDeviceGetName", text := ctypes.create_string_buffer(256), 256, self._device)
        return text.value.decode()

    def upload(self, to: int, source: int, nbytes: int, stream: int) -> None:
        """Queue a copy from the host. The driver has read pageable memory when it returns."""
        places = c_uint64(to), c_void_p(source)
        self.call("cuMemcpyHtoDAsync", *places, c_size_t(nbytes), c_void_p(stream))

    def download(self, to: int, source: int, nbytes: int, stream: int) -> None:
        """Queue a copy from the device to the host."""
        places = c_void_p(to), c_uint64(source)
        self.call("cuMemcpyDtoHAsync", *places, c_size_t(nbytes), c_void_p(stream))

    def synchronize(self, stream: int) -> None:
        """Wait for all work on a stream."""
        self.call("cuStreamSynchronize", c_void_p(stream))

    def _load(self, ptx: bytes) -> c_void_p:
        return self.made("cuModuleLoadDataEx", ptx, 0, None, None)

    def _kernel(self, ptx: bytes, name: str, shared_bytes: int) -> c_void_p:
        kernel = self.made("cuModuleGetFunction", self._module(ptx), name.encode())
        self.call("cuFuncSetAttribute", kernel, MAX_DYNAMIC_SHARED_SIZE, shared_bytes)
        return kernel


class DeviceMemory:
    """A `cuMemAlloc` allocation, which is freed with the last reference to it."""

    def __init__(self, driver: Driver, nbytes: int) -> None:
        with driver.current():
            self._address = driver.made("cuMemAlloc", c_size_t(max(nbytes, 1))).value or 0
        self.nbytes = nbytes
        # At exit the driver may be gone, and the process's memory goes anyway.
        weakref.finalize(self, _free, driver, self._address).atexit = False

    def data_ptr(self) -> int:
        """Return the device address."""
        return self._address


def _free(driver: Driver, address: int) -> None:
    # After a kernel has faulted, or in a forked child, every call fails.
    with suppress(DeviceError), driver.current():
        driver.call("cuMemFree", c_uint64(address))
