"""Memory on the host that a session can take in place of a tensor. Needs no torch."""

from typing import Any

import ml_dtypes
import numpy as np

ALIGNMENT_BYTES = 64


class HostMemory:
    """A dense array, with the few members of a tensor that sessions use."""

    is_cpu = True

    def __init__(self, array: np.ndarray[Any, Any]) -> None:
        self.array, self.nbytes, self._address = array, array.nbytes, array.ctypes.data

    @classmethod
    def zeros(cls, nbytes: int) -> "HostMemory":
        """Its pages are only taken when they are touched."""
        room = np.zeros(nbytes + ALIGNMENT_BYTES, np.uint8)
        return cls(room[-room.ctypes.data % ALIGNMENT_BYTES :][:nbytes])

    def data_ptr(self) -> int:
        return int(self._address)

    def numel(self) -> int:
        return self.array.size


def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
