"""One dimension of an implicit GEMM: several axes of a nest, flattened."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from stridewise.core.sizes import common_factor, is_static
from stridewise.passes.ir.index import Affine, Condition, Index, IndexMath, bounds, round_up


@dataclass(frozen=True)
class Dimension:
    """`outer` goes from slow to fast. After it comes `run`, padded to a multiple of `multiple`.

    A run is what a packed operand holds in whole vectors.
    """

    outer: Mapping[str, int]
    run: Mapping[str, int] = field(default_factory=dict)
    multiple: int = 1

    @property
    def axes(self) -> list[str]:
        return [*self.outer, *self.run]

    @cached_property
    def run_length(self) -> int:
        return math.prod(self.run.values())

    @cached_property
    def padded_run(self) -> int:
        return round_up(self.run_length, self.multiple)

    @cached_property
    def has_gaps(self) -> bool:
        return self.padded_run != self.run_length and math.prod(self.outer.values()) != 1

    @cached_property
    def size(self) -> int:
        run = self.padded_run if self.has_gaps else self.run_length
        return math.prod(self.outer.values()) * run

    def contains(self, b: IndexMath, index: Index, gaps: bool) -> Condition:
        """`gaps` says whether those count, as they do in a packed operand."""
        inside = b.less(index, self.size)
        if gaps or not self.has_gaps:
            return inside
        return b.all(inside, b.less(divide(index, self.padded_run)[1], self.run_length))

    def weigh(self, index: Index, scales: Mapping[str, int]) -> Index:
        """The sum of each axis's position at `index`, times its scale."""
        outer, run = (
            [(extent, scales.get(axis, 0)) for axis, extent in axes.items()]
            for axes in (self.outer, self.run)
        )
        if not self.has_gaps:
            return _weigh(index, [*outer, *run])
        if len(merged := _merged(run)) == 1:
            return _weigh(index, [*outer, (self.padded_run, merged[0][1])])
        number, within = divide(index, self.padded_run)
        return _weigh(number, outer) + _weigh(within, run)


def _merged(digits: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """Of (extent, scale). Neighbours that count on in step become one, which saves a division."""
    merged: list[tuple[int, int]] = []
    for extent, scale in digits:
        if extent != 1 and merged and merged[-1][1] == extent * scale:
            merged[-1] = merged[-1][0] * extent, scale
        elif extent != 1:
            merged.append((extent, scale))
    return merged


def _weigh(index: Index, digits: Sequence[tuple[int, int]]) -> Index:
    (_, slowest), *faster = _merged(digits) or [(1, 0)]
    total: Index = 0
    for extent, scale in reversed(faster):
        index, digit = divide(index, extent)
        total += digit * scale
    return total + index * slowest


def divide(index: Index, divisor: int) -> tuple[Index, Index]:
    """As divmod. Terms too small to carry stay out of the division, and so can leave a loop."""
    if not isinstance(index, Affine) or not is_static(divisor):
        return index // divisor, index % divisor
    for unit in sorted(
        {divisor, *(common_factor(divisor, n) for _, n in index.terms)}, reverse=True
    ):
        terms = tuple(term for term in index.terms if term[1] % unit)
        constant = index.constant % unit
        minor = Affine(index.math, terms, constant) if terms else constant
        low, high = bounds(minor)
        if low >= 0 and high < unit:
            major, count = (index - minor) // unit, divisor // unit
            return major // count, major % count * unit + minor
    return index // divisor, index % divisor
