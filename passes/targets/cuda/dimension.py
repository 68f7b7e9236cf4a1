"""One dimension of an implicit GEMM, which flattens several axes of a nest into one index."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from stridewise.core.sizes import common_factor, is_static
from stridewise.passes.ir.index import Affine, Condition, Index, IndexMath, bounds, round_up


@dataclass(frozen=True)
class Dimension:
    """A flattened index over the axes `outer` and then `run`, each from slowest to fastest.

    The *run* is the axes that a packed operand holds in whole vectors, so it is padded to a
    multiple of `multiple`. The padding between two runs is a *gap*.
    """

    outer: Mapping[str, int]
    run: Mapping[str, int] = field(default_factory=dict)
    multiple: int = 1

    @property
    def axes(self) -> list[str]:
        """The names of all its axes, slowest first."""
        return [*self.outer, *self.run]

    @cached_property
    def run_length(self) -> int:
        """The elements in one run, without padding."""
        return math.prod(self.run.values())

    @cached_property
    def padded_run(self) -> int:
        """The elements in one run, with padding."""
        return round_up(self.run_length, self.multiple)

    @cached_property
    def has_gaps(self) -> bool:
        """Whether there are several runs with padding between them."""
        return self.padded_run != self.run_length and math.prod(self.outer.values()) != 1

    @cached_property
    def size(self) -> int:
        """The extent of the flattened index, including any gaps."""
        run = self.padded_run if self.has_gaps else self.run_length
        return math.prod(self.outer.values()) * run

    def contains(self, b: IndexMath, index: Index, gaps: bool) -> Condition:
        """Return whether `index` is in range. With `gaps` those count, as in a packed operand."""
        inside = b.less(index, self.size)
        if gaps or not self.has_gaps:
            return inside
        return b.all(inside, b.less(divide(index, self.padded_run)[1], self.run_length))

    def dot(self, index: Index, scales: Mapping[str, int]) -> Index:
        """Return the dot product of the coordinates at `index` with `scales`, such as strides."""
        outer, run = (
            [(extent, scales.get(axis, 0)) for axis, extent in axes.items()]
            for axes in (self.outer, self.run)
        )
        if not self.has_gaps:
            return _dot(index, [*outer, *run])
        if len(merged := _merged(run)) == 1:
            return _dot(index, [*outer, (self.padded_run, merged[0][1])])
        number, within = divide(index, self.padded_run)
        return _dot(number, outer) + _dot(within, run)


def _merged(digits: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """Merge neighbouring (extent, scale) pairs that are contiguous, which saves divisions."""
    merged: list[tuple[int, int]] = []
    for extent, scale in digits:
        if extent != 1 and merged and merged[-1][1] == extent * scale:
            merged[-1] = merged[-1][0] * extent, scale
        elif extent != 1:
            merged.append((extent, scale))
    return merged


def _dot(index: Index, digits: Sequence[tuple[int, int]]) -> Index:
    """Split `index` into mixed-radix digits, given as (extent, scale), and add them up scaled."""
    (_, slowest), *faster = _merged(digits) or [(1, 0)]
    total: Index = 0
    for extent, scale in reversed(faster):
        index, digit = divide(index, extent)
        total += digit * scale
    return total + index * slowest


def divide(index: Index, divisor: int) -> tuple[Index, Index]:
    """Return divmod(index, divisor), with as few terms as possible inside the division.

    Terms that are too small to carry stay out of it, so that it can be hoisted out of a loop.
    """
    if not isinstance(index, Affine) or not is_static(divisor):
        return index // divisor, index % divisor
    units = {divisor, *(common_factor(divisor, n) for _, n in index.terms)}
    for unit in sorted(units, reverse=True):
        terms = tuple(term for term in index.terms if term[1] % unit)
        constant = index.constant % unit
        minor = Affine(index.math, terms, constant) if terms else constant
        low, high = bounds(minor)
        if low >= 0 and high < unit:
            major, count = (index - minor) // unit, divisor // unit
            return major // count, major % count * unit + minor
    return index // divisor, index % divisor
