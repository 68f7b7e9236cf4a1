"""The ops that only pick or rearrange a tensor's elements, as changes to a formula's walks."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from iree.compiler import ir

from stridewise.core.artifact import Guard
from stridewise.core.dtypes import DType
from stridewise.core.sizes import example, is_static, largest
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.locations import place_of
from stridewise.passes.ir.modules import add_guards
from stridewise.passes.ir.terms import Term, constant, index_type, where
from stridewise.passes.ir.terms import walk as each_term
from stridewise.passes.ir.torch_ir import shape_of
from stridewise.passes.kernels.maps.op import Formula, Read
from stridewise.passes.kernels.maps.problem import Strided

# They keep the elements in their order.
RESHAPES = tuple(
    f"aten.{name}"
    for name in """
    view _unsafe_view reshape unsqueeze squeeze.dim alias clone contiguous detach lift_fresh
    lift_fresh_copy
    """.split()  # noqa: SIM905
)
# Each takes the op, its operand's formula, its result's shape, and its other operands.
MOVES: dict[str, Callable[..., Formula]] = {}


def _moves(*names: str) -> Callable[[Callable[..., Formula]], Callable[..., Formula]]:
    def register(move: Callable[..., Formula]) -> Callable[..., Formula]:
        MOVES.update(dict.fromkeys((f"aten.{name}" for name in names), move))
        return move

    return register


def _without(steps: Sequence[int], *axes: int) -> tuple[int, ...]:
    dropped = {axis % len(steps) for axis in axes}
    return tuple(step for axis, step in enumerate(steps) if axis not in dropped)


def narrowed(walk: Strided, axis: int, first: int, step: int = 1) -> Strided:
    steps = list(walk.strides)
    start, steps[axis] = walk.offset + first * steps[axis], steps[axis] * step
    return Strided(start, tuple(steps))


def first_of(op: ir.Operation, start: int | None, size: int, reach: int) -> int:
    """Where a slice begins that spans `reach` elements of an axis.

    torch takes a size that changes to be at least 2, so a call has to be checked.
    """
    start = start or 0
    first = start + size if example(start) < 0 else start
    if is_static(first, size, reach):
        return max(first, 0)
    first = largest(first, 0) if example(first) < 0 else first
    message = f"{place_of(torch_ir.name_of(op), op.location)} would reach past the end of its axis"
    add_guards(op.parent.parent, (Guard(n, message) for n in (first, size - first - reach)))
    return first


@_moves("expand")
def _expand(op: ir.Operation, x: Formula, shape: Sequence[int], *_: Any) -> Formula:
    return x.expanded(shape)


@_moves("permute", "transpose.int", "t")
def _permute(op: ir.Operation, x: Formula, shape: Sequence[int], *_: Any) -> Formula:
    order = torch_ir.reordering(op)
    return x.moved(shape, lambda walk: Strided(walk.offset, order(walk.strides))) if order else x


@_moves("slice.Tensor")
def sliced(
    op: ir.Operation, x: Formula, shape: Sequence[int], axis: int, start: Any, _: Any, step: int
) -> Formula:
    first = first_of(op, start, x.shape[axis], (shape[axis] - 1) * step + 1)
    return x.moved(shape, lambda walk: narrowed(walk, axis, first, step))


@_moves("select.int")
def selected(op: ir.Operation, x: Formula, shape: Sequence[int], axis: int, at: int) -> Formula:
    first = first_of(op, at, x.shape[axis], 1)
    return x.moved(
        shape, lambda w: Strided(narrowed(w, axis, first).offset, _without(w.strides, axis))
    )


@_moves("flip")
def _flip(op: ir.Operation, x: Formula, shape: Sequence[int], axes: list[int]) -> Formula:
    for axis in axes if shape else ():
        x = x.moved(shape, lambda w, axis=axis: narrowed(w, axis, shape[axis] - 1, -1))  # type: ignore[misc]
    return x


@_moves("diagonal")
def _diagonal(
    op: ir.Operation, x: Formula, shape: Sequence[int], offset: int, row: int, column: int
) -> Formula:
    def move(walk: Strided) -> Strided:
        start = narrowed(walk, column if offset > 0 else row, abs(offset)).offset
        return Strided(
            start, (*_without(walk.strides, row, column), walk.strides[row] + walk.strides[column])
        )

    return x.moved(shape, move)


@_moves("unfold")
def _unfold(
    op: ir.Operation, x: Formula, shape: Sequence[int], axis: int, _: int, step: int
) -> Formula:
    if not x.shape:
        return x.expanded(shape)
    return x.moved(
        shape, lambda w: Strided(w.offset, (*narrowed(w, axis, 0, step).strides, w.strides[axis]))
    )


@_moves("repeat")
def _repeat(op: ir.Operation, x: Formula, shape: Sequence[int], counts: list[int]) -> Formula:
    """It has an axis for each count, in front of the one that is repeated."""
    x = x.expanded((1,) * (len(counts) - len(x.shape)) + x.shape)
    grid = [size for pair in zip(counts, x.shape) for size in pair]
    return x.moved(
        grid, lambda w: Strided(w.offset, tuple(n for step in w.strides for n in (0, step)))
    )


def rolled(parts: Sequence[Formula], shape: tuple[int, ...], axis: int) -> Formula | None:
    """Two stretches of one tensor, joined as by `roll`, differ only in where their walks start.

    Along the last axis a vector could straddle them.
    """
    if len(parts) != 2 or axis % len(shape) == len(shape) - 1 or not is_static(*shape):
        return None
    first, second = parts
    forms = [(part.term, [(r.tensor, r.walk.strides) for r in part.reads]) for part in parts]
    starts = [read.walk.offset for part in parts for read in part.reads]
    sizes = [*first.shape, *second.shape, *(n for v in first.tensors for n in shape_of(v))]
    if forms[0] != forms[1] or not is_static(*starts, *sizes) or 0 in sizes:
        return None
    if len(first.shape) != len(shape) or 1 in (first.shape[axis], second.shape[axis]):
        return None
    reads, count, new = list(first.reads), first.shape[axis], dict[Term, Term]()

    def number_of(steps: Strided, dtype: DType) -> Term:
        reads.append(Read(None, steps))
        return Term("position", dtype, [], len(reads) - 1)

    along = Strided(0, tuple(int(a == axis % len(shape)) for a in range(len(shape))))
    is_first = number_of(along, index_type(shape[axis])) < count
    for t in each_term([first.term]):
        new[t] = Term(t.op, t.dtype, map(new.__getitem__, t.args), t.number)
        if t.op in ("operand", "position"):
            (tensor, own), (_, other) = first.reads[t.number], second.reads[t.number]
            dtype = t.dtype if tensor is None else index_type(2 * math.prod(shape_of(tensor)))
            jump = other.offset - own.offset - count * own.strides[axis]
            new[t] = number_of(own, dtype) + where(
                is_first, constant(0, dtype), constant(jump, dtype)
            )
            if tensor is not None:
                reads[t.number] = Read(tensor, Strided(0, (0,) * len(shape)))
                new[t] = Term("fetch", t.dtype, [new[t]], t.number)
    return Formula(shape, new[first.term], tuple(reads)).with_parts({})
