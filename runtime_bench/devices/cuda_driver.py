"""The few functions of CUDA's driver that running a plan takes. Needs neither torch nor IREE."""

import ctypes
import functools
from ctypes import byref, c_char_p, c_int, c_uint64, c_void_p
from typing import Any

from stridewise.errors import DeviceError

# With no types declared, ctypes passes its own objects as they are, which is the fastest.
_Function = ctypes.CFUNCTYPE(c_int)
# The first that has all of them. It settles which version of each the driver gives.
_VERSION = 11040
_MAX_DYNAMIC_SHARED_SIZE = 8


def installed_look_up() -> int:
    return ctypes.cast(ctypes.CDLL("libcuda.so.1").cuGetProcAddress, c_void_p).value or 0


class Driver:
    """For one card, in torch's own context. Modules stay, since graphs may hold them."""

    def __init__(self, look_up: int, index: int) -> None:
        """`look_up` is the address of cuGetProcAddress."""
        self._look_up = _Function(look_up)
        self.function = functools.cache(self._function)
        self.kernel = functools.cache(self._kernel)
        self._module = functools.cache(self._load)
        self.call("cuInit", 0)
        self.call("cuDeviceGet", byref(device := c_int()), index)
        self.context = self.made("cuDevicePrimaryCtxRetain", device)

    def _function(self, name: str) -> Any:
        address = c_void_p()
        if self._look_up(name.encode(), byref(address), _VERSION, c_uint64(0)) or not address.value:
            raise DeviceError(f"the CUDA driver has no {name}: it has to be 11.4 or later")
        return _Function(address.value)

    def call(self, name: str, *args: Any) -> None:
        if status := self.function(name)(*args):
            raise self.error(name, status)

    def made(self, name: str, *args: Any) -> c_void_p:
        """For a function that writes a handle through its first parameter."""
        self.call(name, byref(handle := c_void_p()), *args)
        return handle

    def error(self, subject: str, status: int) -> DeviceError:
        self.function("cuGetErrorName")(status, byref(name := c_char_p()))
        return DeviceError(f"{subject} failed: {(name.value or b'%d' % status).decode()}")

    def _load(self, ptx: str) -> c_void_p:
        return self.made("cuModuleLoadDataEx", ptx.encode(), 0, None, None)

    def _kernel(self, ptx: str, name: str, shared_bytes: int) -> c_void_p:
        kernel = self.made("cuModuleGetFunction", self._module(ptx), name.encode())
        self.call("cuFuncSetAttribute", kernel, _MAX_DYNAMIC_SHARED_SIZE, shared_bytes)
        return kernel
