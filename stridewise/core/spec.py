"""A tensor's shape, type and layout, without torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from stridewise.core.dtypes import DType
from stridewise.core.layout import layout_name
from stridewise.core.permutation import Permutation
from stridewise.core.sizes import Symbol, ends, is_static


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


def bindable(spec: TensorSpec) -> TensorSpec:
    """Return the spec of a tensor that stands in for an empty one, which no driver binds."""
    return replace(spec, shape=tuple(max(abs(size), 1) for size in spec.shape))


def dense(name: str, shape: Sequence[int], dtype: DType) -> TensorSpec:
    """Return the spec of a tensor in row-major order."""
    return TensorSpec(name, tuple(shape), dtype, tuple(range(len(shape))))


class DynamicAxis(NamedTuple):
    """An axis whose size each call chooses, from `low` to `high`."""

    # Its symbol's name, or an expression in several.
    name: str
    low: int
    high: int

    def __repr__(self) -> str:
        return f"{self.name} ({Symbol(self.name, self.low, self.low, self.high).range})"


class TensorInfo(NamedTuple):
    """An argument or a result, as users see it."""

    name: str
    shape: tuple[int | DynamicAxis, ...]
    dtype: DType
    layout: str

    @classmethod
    def of(cls, spec: TensorSpec) -> "TensorInfo":
        """Describe a spec."""
        shape = (n if is_static(n) else DynamicAxis(str(n), *ends(n)) for n in spec.shape)
        return cls(spec.name, tuple(shape), spec.dtype, spec.layout)
