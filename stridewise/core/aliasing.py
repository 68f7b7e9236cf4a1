"""Finds whether strided tensors share memory, from their addresses alone. Needs no torch."""

from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from stridewise.core.artifact import Interface
from stridewise.errors import InvalidValueError

# Deciding takes exponential time for contrived strides. Past this effort they count as sharing.
_MOST_WORK = 10_000


class Footprint(NamedTuple):
    """Where a tensor's elements lie. The strides are in bytes."""

    address: int
    shape: Sequence[int]
    strides: Sequence[int]
    itemsize: int

    @classmethod
    def of(cls, tensor: Any) -> "Footprint":
        """Return the footprint of a torch tensor or a numpy array."""
        if isinstance(tensor, np.ndarray):
            return cls(tensor.ctypes.data, tensor.shape, tensor.strides, tensor.itemsize)
        strides = [step * tensor.itemsize for step in tensor.stride()]
        return cls(tensor.data_ptr(), tensor.shape, strides, tensor.itemsize)

    def overlaps(self, other: "Footprint") -> bool:
        """Return whether the two have any byte in common."""
        try:
            return bool(np.shares_memory(self._array(), other._array(), max_work=_MOST_WORK))  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True

    def _array(self) -> Any:
        """Return an array over the memory, which may be a GPU's and must never be read."""
        layout = {"shape": tuple(self.shape), "strides": tuple(self.strides), "version": 3}
        where = {"data": (self.address or 1, True), "typestr": f"|V{self.itemsize}"}
        return np.asarray(SimpleNamespace(__array_interface__=layout | where))


def crowded(starts: Sequence[int], lengths: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Yield the positions of each two ranges of bytes that intersect."""
    order = sorted(range(len(starts)), key=starts.__getitem__)
    for place, at in enumerate(order, 1):
        end = starts[at] + lengths[at]
        while place < len(order) and starts[order[place]] < end:
            yield at, order[place]
            place += 1


def shared_update(interface: Interface, first: int, second: int) -> InvalidValueError:
    """Return the error for two arguments that share memory, of which a call updates one."""
    names = " and ".join(repr(interface.inputs[at].name) for at in sorted((first, second)))
    return InvalidValueError(
        f"arguments {names} share memory, and the call updates one of them in place: pass a clone"
    )


def check_updated_arrays(interface: Interface, arrays: Sequence[Any]) -> None:
    """Raise unless each array that a call updates is writable, and has its memory to itself."""
    for at in interface.updated:
        if not arrays[at].flags.writeable:
            name = interface.inputs[at].name
            raise InvalidValueError(f"argument {name!r} is read-only, and the call updates it")
        for other, array in enumerate(arrays):
            if other != at and Footprint.of(arrays[at]).overlaps(Footprint.of(array)):
                raise shared_update(interface, at, other)
