"""Host memory that a session can take in place of a tensor. Needs no torch."""

from typing import Any

import ml_dtypes
import numpy as np

ALIGNMENT_BYTES = 64


class HostMemory:
    """A dense numpy array, with the few members of `torch.Tensor` that sessions use."""

    is_cpu = True

    def __init__(self, array: np.ndarray[Any, Any]) -> None:
        self.array, self.nbytes, self._address = array, array.nbytes, array.ctypes.data

    @classmethod
    def zeros(cls, nbytes: int) -> "HostMemory":
        """Allocate aligned, zeroed bytes. Pages are only committed when they are touched."""
        room = np.zeros(nbytes + ALIGNMENT_BYTES, np.uint8)
        return cls(room[-room.ctypes.data % ALIGNMENT_BYTES :][:nbytes])

    def data_ptr(self) -> int:
        """Return the address of the first element."""
        return int(self._address)

    def item(self) -> Any:
        """Return the only element as a number."""
        return self.array.item()

    def numel(self) -> int:
        """Return the number of elements."""
        return self.array.size


def numpy_dtype(name: str) -> np.dtype[Any]:
    """Return the numpy dtype of this name, including bfloat16 and fp8."""
    return np.dtype(getattr(ml_dtypes, name, name))
