"""Wraps a tensor's memory in an IREE buffer, without giving IREE a reference to the tensor.

With torch's own DLPack capsule, IREE would release the tensor later, on a thread of its own. That
can need the interpreter lock, and so hang or crash a process that is closing the device.
"""

import ctypes
import sys
import threading
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any

from stridewise.runtime_bench.devices.drivers import ANY_ACCESS

# These are DLPack's device types and type code.
_CPU, _CUDA, _ROCM = 1, 2, 10
_UNSIGNED = 1


class _ManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("type_code", c_uint8),
        ("type_bits", c_uint8),
        ("type_lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", c_void_p),
        ("byte_offset", c_uint64),
        ("manager", c_void_p),
        ("deleter", c_void_p),
    )


_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_CAPSULE_NAME = b"dltensor"

# One record serves every buffer: after the import IREE reads only its deleter, which stays null.
_length = c_int64()
_record = _ManagedTensor(
    ndim=1, type_code=_UNSIGNED, type_bits=8, type_lanes=1, shape=ctypes.pointer(_length)
)
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_record))  # It may be read after this module is gone.
_lock = threading.Lock()


def borrow(device: Any, tensor: Any) -> Any:
    """Return an IREE buffer over a dense tensor or `HostMemory`, which must outlive its use."""
    with _lock:
        _record.data, _length.value = tensor.data_ptr(), tensor.nbytes
        _record.device_type, _record.device_id = _CPU, 0
        if not tensor.is_cpu:
            _record.device_type = _ROCM if sys.modules["torch"].version.hip else _CUDA
            _record.device_id = tensor.device.index or 0
        capsule = _new_capsule(ctypes.addressof(_record), _CAPSULE_NAME, None)
        return device.from_dlpack_capsule(capsule, memory_access=ANY_ACCESS).get_buffer()
