"""Rules that express view ops as changes to the strides and offsets of a formula's reads."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from iree.compiler import ir

from stridewise.core.artifact import Guard
from stridewise.core.dtypes import DType
from stridewise.core.sizes import example, is_static, largest
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.locations import place_of
from stridewise.passes.ir.modules import add_guards
from stridewise.passes.ir.terms import (
    Term,
    constant,
    index_type,
    operand,
    position,
    rewritten,
    where,
)
from stridewise.passes.ir.torch_ir import shape_of
from stridewise.passes.kernels.maps.op import Formula, Read
from stridewise.passes.kernels.maps.problem import Strided, work_in

# These ops keep the elements in their order.
RESHAPES = tuple(
    f"aten.{name}"
    for name in """
    view _unsafe_view reshape unsqueeze squeeze.dim alias clone contiguous detach lift_fresh
    lift_fresh_copy
    """.split()  # noqa: SIM905
)
# This op takes a base, a part whose size along an axis is 1, a tensor of one index, and that axis.
PUT_SLICE = "stridewise.put_slice"
# The other view ops. Each rule takes the op, its operand's formula, its result's shape, and its
# other operands.
VIEWS: dict[str, Callable[..., Formula]] = {}


def _view(*names: str) -> Callable[[Callable[..., Formula]], Callable[..., Formula]]:
    def register(view: Callable[..., Formula]) -> Callable[..., Formula]:
        VIEWS.update(dict.fromkeys((f"aten.{name}" for name in names), view))
        return view

    return register


def _without(steps: Sequence[int], *axes: int) -> tuple[int, ...]:
    dropped = {axis % len(steps) for axis in axes}
    return tuple(step for axis, step in enumerate(steps) if axis not in dropped)


def narrowed(strided: Strided, axis: int, first: int, step: int = 1) -> Strided:
    """Return the strides and offset that take every `step`-th element of an axis from `first`."""
    steps = list(strided.strides)
    start, steps[axis] = strided.offset + first * steps[axis], steps[axis] * step
    return Strided(start, tuple(steps))


def first_of(op: ir.Operation, start: int | None, size: int, reach: int) -> int:
    """Return the index at which a slice begins that spans `reach` elements of an axis.

    torch assumes that a dynamic size is at least 2, so this adds guards that each call checks.
    """
    start = start or 0
    first = start + size if example(start) < 0 else start
    if is_static(first, size, reach):
        return max(first, 0)
    first = largest(first, 0) if example(first) < 0 else first
    message = f"{place_of(torch_ir.name_of(op), op.location)} would reach past the end of its axis"
    add_guards(op.parent.parent, (Guard(n, message) for n in (first, size - first - reach)))
    return first


@_view("expand")
def _expand(op: ir.Operation, x: Formula, shape: Sequence[int], *_: Any) -> Formula:
    return x.expanded(shape)


@_view("permute", "transpose.int", "t")
def _permute(op: ir.Operation, x: Formula, shape: Sequence[int], *_: Any) -> Formula:
    order = torch_ir.reordering(op)
    return x.viewed(shape, lambda s: Strided(s.offset, order(s.strides))) if order else x


@_view("slice.Tensor")
def sliced(
    op: ir.Operation, x: Formula, shape: Sequence[int], axis: int, start: Any, _: Any, step: int
) -> Formula:
    """Return the formula for `aten.slice` of `x`."""
    first = first_of(op, start, x.shape[axis], (shape[axis] - 1) * step + 1)
    return x.viewed(shape, partial(narrowed, axis=axis, first=first, step=step))


@_view("select.int")
def selected(op: ir.Operation, x: Formula, shape: Sequence[int], axis: int, at: int) -> Formula:
    """Return the formula for `aten.select` of `x`, which drops the axis."""
    first = first_of(op, at, x.shape[axis], 1)
    return x.viewed(
        shape, lambda s: Strided(narrowed(s, axis, first).offset, _without(s.strides, axis))
    )


@_view("flip")
def _flip(op: ir.Operation, x: Formula, shape: Sequence[int], axes: list[int]) -> Formula:
    for axis in axes if shape else ():
        x = x.viewed(shape, partial(narrowed, axis=axis, first=shape[axis] - 1, step=-1))
    return x


@_view("diagonal")
def _diagonal(
    op: ir.Operation, x: Formula, shape: Sequence[int], offset: int, row: int, column: int
) -> Formula:
    def view(strided: Strided) -> Strided:
        start = narrowed(strided, column if offset > 0 else row, abs(offset)).offset
        step = strided.strides[row] + strided.strides[column]
        return Strided(start, (*_without(strided.strides, row, column), step))

    return x.viewed(shape, view)


@_view("unfold")
def _unfold(
    op: ir.Operation, x: Formula, shape: Sequence[int], axis: int, _: int, step: int
) -> Formula:
    if not x.shape:
        return x.expanded(shape)
    return x.viewed(
        shape, lambda s: Strided(s.offset, (*narrowed(s, axis, 0, step).strides, s.strides[axis]))
    )


@_view("repeat")
def _repeat(op: ir.Operation, x: Formula, shape: Sequence[int], counts: list[int]) -> Formula:
    """Return the formula for `aten.repeat`, with an axis for each count before the repeated one."""
    x = x.expanded((1,) * (len(counts) - len(x.shape)) + x.shape)
    grid = [size for pair in zip(counts, x.shape) for size in pair]
    return x.viewed(
        grid, lambda s: Strided(s.offset, tuple(n for step in s.strides for n in (0, step)))
    )


def rolled(parts: Sequence[Formula], shape: tuple[int, ...], axis: int) -> Formula | None:
    """Return one formula for two slices of a tensor that are concatenated as by `roll`, or None.

    The slices must differ only in their offsets. The last axis is refused, because a vector could
    straddle the two.
    """
    if len(parts) != 2 or axis % len(shape) == len(shape) - 1 or not is_static(*shape):
        return None
    first, second = parts
    forms = [(part.term, [(r.tensor, r.strided.strides) for r in part.reads]) for part in parts]
    starts = [read.strided.offset for part in parts for read in part.reads]
    sizes = [*first.shape, *second.shape, *(n for v in first.tensors for n in shape_of(v))]
    if forms[0] != forms[1] or not is_static(*starts, *sizes) or 0 in sizes:
        return None
    if len(first.shape) != len(shape) or 1 in (first.shape[axis], second.shape[axis]):
        return None
    reads, count = list(first.reads), first.shape[axis]

    def number_of(steps: Strided, dtype: DType) -> Term:
        reads.append(Read(None, steps))
        return position(len(reads) - 1, dtype)

    along = Strided(0, tuple(int(a == axis % len(shape)) for a in range(len(shape))))
    is_first = number_of(along, index_type(shape[axis])) < count

    def rule(t: Term) -> Term:
        if t.op not in ("operand", "position"):
            return t
        (tensor, own), (_, other) = first.reads[t.number], second.reads[t.number]
        dtype = t.dtype if tensor is None else index_type(2 * math.prod(shape_of(tensor)))
        jump = other.offset - own.offset - count * own.strides[axis]
        place = number_of(own, dtype) + where(is_first, constant(0, dtype), constant(jump, dtype))
        if tensor is None:
            return place
        reads[t.number] = Read(tensor, Strided(0, (0,) * len(shape)))
        return Term("fetch", t.dtype, [place], t.number)

    (term,) = rewritten([first.term], rule)
    return Formula(shape, term, tuple(reads)).with_parts({})


def interleaved(parts: Sequence[Formula], axis: int) -> Formula | None:
    """Return the concatenation of two halves of the same tensors, on a grid that splits `axis`.

    An example is `cat(-x2, x1)` in a rotary embedding. Both halves are computed at each position
    and one is chosen, so loads stay contiguous, and the ops that follow can join in.
    """
    if len(parts) != 2 or parts[0].shape != parts[1].shape or not is_static(parts[0].shape[axis]):
        return None
    is_light = all(len(work_in(part.term)) <= 1 for part in parts)
    if not (is_light and parts[0].tensors and {*parts[0].tensors} == {*parts[1].tensors}):
        return None
    axis %= len(parts[0].shape)
    shape = (*parts[0].shape[:axis], 2, *parts[0].shape[axis:])

    def repeated(steps: Strided) -> Strided:
        return Strided(steps.offset, (*steps.strides[:axis], 0, *steps.strides[axis:]))

    half = Read(None, Strided(0, tuple(int(a == axis) for a in range(len(shape)))))
    term = where(position(2) < 1, *(operand(n, parts[0].term.dtype) for n in (0, 1)))
    halves = {n: part.viewed(shape, repeated) for n, part in enumerate(parts)}
    return Formula(shape, term, (half,) * 3).with_parts(halves)
