"""A tensor's shape, type and layout, without torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from stridewise.core.dtypes import DType
from stridewise.core.layout import layout_name
from stridewise.core.permutation import Permutation


@dataclass(frozen=True)
class TensorSpec:
    """A dense tensor. `shape` is in logical order, and `order` lists its axes outermost first."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    order: tuple[int, ...]

    @property
    def permutation(self) -> Permutation:
        """The memory order as a `Permutation`."""
        return Permutation(self.order)

    @property
    def layout(self) -> str:
        """The name of the memory order, such as NHWC."""
        return layout_name(self.permutation)

    @property
    def strides(self) -> tuple[int, ...]:
        """The strides in elements, in logical order."""
        return self.permutation.strides(self.shape)

    @property
    def memory_shape(self) -> tuple[int, ...]:
        """The sizes in memory order, outermost first."""
        return self.permutation(self.shape)

    @property
    def elements(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size in memory, in bytes."""
        return self.dtype.nbytes(self.elements)


def dense(name: str, shape: Sequence[int], dtype: DType) -> TensorSpec:
    """Return the spec of a tensor in row-major order."""
    return TensorSpec(name, tuple(shape), dtype, tuple(range(len(shape))))
