"""Affine addressing of a nest's tensors: each element's offset, and whether it is in bounds."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stridewise.passes.ir.index import Affine, Condition, Index, IndexMath, bounds
from stridewise.passes.kernels.gemm.nest import Nest, Tensor, tap_axis
from stridewise.passes.kernels.gemm.phases import PhaseAt
from stridewise.passes.kernels.gemm.problem import Phase

# The widest access that all four GPU targets have, in elements.
VECTOR = 4

Position = Mapping[str, Index]
Phases = Mapping[str, Phase | PhaseAt]


@dataclass(frozen=True)
class Linear:
    """An affine function of loop positions: a constant, and a coefficient for each axis."""

    constant: Index
    scales: Mapping[str, int]

    def at(self, position: Position) -> Index:
        """Evaluate the function at these loop positions."""
        return self.constant + sum(position[axis] * n for axis, n in self.scales.items())


@dataclass(frozen=True)
class Addressing:
    """A tensor's element offset as a function of the loops, with the bounds checks that it needs.

    Each of `guards` is a coordinate and a size. An element exists if 0 <= coordinate < size for
    all.
    """

    offset: Linear
    guards: Sequence[tuple[Linear, int]]

    def exists(self, b: IndexMath, position: Position) -> Condition:
        """Emit the condition that the element at `position` is in bounds, and not padding."""
        return b.all(*(b.within(where.at(position), size) for where, size in self.guards))

    def is_vector(self, axes: Sequence[str], extents: Mapping[str, int], width: int) -> bool:
        """Return whether accesses along `axes`, flattened, can be aligned vectors of `width`."""
        guarded = {axis for where, _ in self.guards for axis in where.scales}
        scales = {axis: n for axis, n in self.offset.scales.items() if extents[axis] != 1}
        run = 1
        for axis in reversed([axis for axis in axes if extents[axis] != 1]):
            if run % width == 0 or scales.get(axis) != run or axis in guarded:
                break
            run *= extents[axis]
            del scales[axis]
        return not any(n % width for n in (run, *scales.values(), *_ends(self.offset.constant)))


def _ends(index: Index) -> Sequence[int]:
    return bounds(index) if isinstance(index, Affine) else [index]


def loop_extents(nest: Nest, phases: Phases) -> dict[str, int]:
    """Return each loop's trip count, with the tap counts of these phases."""
    return {**nest.extents, **{tap_axis(axis): phase.taps for axis, phase in phases.items()}}


def coordinates_of(tensor: Tensor, phases: Phases) -> dict[str, Linear]:
    """Return a tensor's coordinate along each spatial axis, or each tap axis of a filter."""
    coordinates = {}
    for axis, phase in phases.items():
        tap = tap_axis(axis)
        if tensor.kind == "filter":
            coordinates[tap] = Linear(phase.tap, {tap: phase.tap_step})
        elif tensor.kind == "plain":
            coordinates[axis] = Linear(phase.first, {axis: tensor.axes[axis].step})
        else:
            steps = {axis: tensor.axes[axis].step, tap: phase.spacing}
            coordinates[axis] = Linear(phase.feature, steps)
    return coordinates


def offset_of(coordinates: Mapping[str, Linear], strides: Mapping[str, int]) -> Linear:
    """Return the element offset for these coordinates and strides."""
    return Linear(
        sum(where.constant * strides[axis] for axis, where in coordinates.items()),
        {a: n * strides[axis] for axis, at in coordinates.items() for a, n in at.scales.items()},
    )


def addressing(
    nest: Nest, tensor: Tensor, phases: Phases, strides: Mapping[str, int] | None = None
) -> Addressing:
    """Return the addressing of one of a nest's tensors, in these phases.

    `strides` are those of another tensor of this shape, such as one that the epilogue reads.
    """
    coordinates = {a: Linear(0, {a: 1}) for a in tensor.axes} | coordinates_of(tensor, phases)
    offset = offset_of(coordinates, strides or tensor.strides)
    guards = [
        (coordinates[axis], access.size)
        for axis, access in tensor.axes.items()
        if not access.stays_inside(nest.extents[axis])
    ]
    return Addressing(offset, guards)


def vector_width(nest: Nest, tensor: Tensor, axes: Sequence[str], most: int = VECTOR) -> int:
    """Return the widest access along `axes` that works in every phase, as a power of two."""
    for chosen in itertools.product(*nest.phases.values()):
        phases = dict(zip(nest.phases, chosen))
        where, extents = addressing(nest, tensor, phases), loop_extents(nest, phases)
        while not where.is_vector(axes, extents, most):
            most //= 2
    return most


def phase_count(nest: Nest) -> int:
    """Return the number of ways to pick one phase for each spatial axis."""
    return math.prod(map(len, nest.phases.values()))
