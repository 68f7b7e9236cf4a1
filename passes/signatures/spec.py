"""A tensor's shape, type and layout, without torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from stridewise.passes.signatures.layout import layout_name
from stridewise.passes.signatures.permutation import Permutation

ELEMENT_BYTES = {
    "bool": 1,
    "uint8": 1,
    "int8": 1,
    "int16": 2,
    "int32": 4,
    "int64": 8,
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
}


@dataclass(frozen=True)
class TensorSpec:
    """A dense tensor. `shape` is in logical order, and `order` lists its axes outermost first."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    order: tuple[int, ...]

    @property
    def permutation(self) -> Permutation:
        return Permutation(self.order)

    @property
    def layout(self) -> str:
        return layout_name(self.permutation)

    @property
    def strides(self) -> tuple[int, ...]:
        return self.permutation.strides(self.shape)

    @property
    def memory_shape(self) -> tuple[int, ...]:
        return self.permutation(self.shape)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.elements * ELEMENT_BYTES[self.dtype]


def dense(name: str, shape: Sequence[int], dtype: str) -> TensorSpec:
    """One in row-major order."""
    return TensorSpec(name, tuple(shape), dtype, tuple(range(len(shape))))
