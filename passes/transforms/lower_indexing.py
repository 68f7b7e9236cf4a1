"""Lower gathers to `stridewise.map`, and scatters to `stridewise.scatter`."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from iree.compiler import ir

from stridewise.core.dtypes import BOOL, I32
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.modules import to_attribute
from stridewise.passes.ir.terms import Term, clamped_index, constant, position
from stridewise.passes.ir.torch_ir import dtype_of, shape_of
from stridewise.passes.kernels.maps.op import Operands
from stridewise.passes.kernels.scatter import scattered
from stridewise.passes.transforms.rewriting import Rewriting, Rules, give, stem
from stridewise.passes.transforms.view_ops import PUT_SLICE

rules = Rules()
_COMBINING = {
    "add": "sum",
    "multiply": "prod",
    "sum": "sum",
    "prod": "prod",
    "amax": "max",
    "amin": "min",
}


class LowerIndexing(Rewriting):
    """Lowers indexing ops so that negative indices wrap where torch's do, and none leaves a tensor.

    An index that is out of range is clamped here, and reported by `add-checks`.
    """

    rules = rules


class Indexing(NamedTuple):
    """The shape of an indexed tensor, its index tensors by axis, and whether negative ones wrap."""

    shape: tuple[int, ...]
    indices: dict[int, ir.Value]
    wraps: bool


def indexing_of(op: ir.Operation) -> Indexing | None:
    """Return how an op indexes its first operand.

    Return None for a mask, which makes the result's size depend on the data.
    """
    base, second, *others = map(torch_ir.tensor_or_constant, op.operands)
    shape = shape_of(base) or (1,)
    if isinstance(second, list):
        indices = {axis: index for axis, index in enumerate(second) if index is not None}
    else:
        indices = {0: second} if stem(op) == "embedding" else {second % len(shape): others[0]}
    whole = all(dtype_of(index).kind == "i" for index in indices.values())
    return Indexing(shape, indices, isinstance(second, list)) if whole else None


def _picked(tensors: Operands, how: Indexing) -> tuple[list[int], list[Term]]:
    """Return the shape and the base's coordinates for advanced indexing, up to the last index.

    The indices' own axes stand where they pick, or first if another axis lies between them.
    """
    first, last = min(how.indices), max(how.indices)
    sizes = itertools.zip_longest(*(shape_of(v)[::-1] for v in how.indices.values()), fillvalue=1)
    own = [next((n for n in each if n != 1), 1) for each in sizes][::-1]
    whole = [axis for axis in range(last) if axis not in how.indices]
    start = first if len(whole) == first else 0
    places = [n + len(own) * (n >= start) for n in range(len(whole))]
    shape = [how.shape[axis] for axis in whole]
    shape[start:start] = own
    coordinates = dict(zip(whole, map(position, places)))
    for axis, index in how.indices.items():
        padding = len(own) - len(shape_of(index))
        at = [
            position(start + padding + n) if size != 1 else constant(0, I32)
            for n, size in enumerate(shape_of(index))
        ]
        coordinates[axis] = clamped_index(tensors.fetch(index, at), how.shape[axis], how.wraps)
    return shape, [coordinates[axis] for axis in range(last + 1)]


def _along(tensors: Operands, how: Indexing) -> tuple[tuple[int, ...], list[Term]]:
    """Return the shape and the base's coordinates for `gather` and `scatter`.

    Their index has the base's rank.
    """
    ((axis, index),) = how.indices.items()
    shape = shape_of(index) or (1,)
    coordinates = list(map(position, range(len(shape))))
    coordinates[axis : axis + 1] = [clamped_index(tensors.read(index), how.shape[axis], False)]
    return shape, coordinates


@rules("embedding", "index_select", "index.Tensor", "_unsafe_index.Tensor", "gather")
def _gather(op: ir.Operation, base: ir.Value, *_: object) -> None:
    if not (how := indexing_of(op)):
        return
    tensors = Operands()
    shape, coordinates = (_along if stem(op) == "gather" else _picked)(tensors, how)
    rest = how.shape[len(coordinates) :]
    coordinates += [position(len(shape) + n) for n in range(len(rest))]
    element = tensors.fetch(torch_ir.view(base, how.shape), coordinates)
    if 0 in (*how.shape, *shape):
        element, shape, rest = element.like(0), shape_of(op.result), ()
    give(op.result, tensors.tabulate(element, (*shape, *rest)))


def _put(
    op: ir.Operation,
    how: Indexing,
    tensors: Operands,
    coordinates: list[Term],
    update: Term,
    shape: Sequence[int],
    combining: str | None,
) -> None:
    """Replace `op` with a scatter of `update`. f16 and bf16 accumulate in f32, and round once."""
    base = torch_ir.view(op.operands[0], how.shape)
    dtype = dtype_of(base).widened if combining else dtype_of(base)
    combining = "max" if (combining, dtype) == ("sum", BOOL) else combining or ""
    axis = next(iter(how.indices)) if "scatter" in stem(op) else None
    updates = tensors.tabulate(update.to(dtype_of(base)).to(dtype), shape)
    base = torch_ir.convert(base, dtype)
    give(op.result, scattered(base, tensors, coordinates, updates, combining, axis))


@rules("index_put")
def _put_at(
    op: ir.Operation, _: ir.Value, indices: object, values: ir.Value, accumulate: bool
) -> None:
    if how := indexing_of(op):
        tensors = Operands()
        shape, coordinates = _picked(tensors, how)
        shape += how.shape[len(coordinates) :]
        surplus = max(len(shape_of(values)) - len(shape), 0)
        update = tensors.read(torch_ir.view(values, shape_of(values)[surplus:]))
        (axis, index), *others = how.indices.items()
        if accumulate or others or math.prod(shape_of(index)) != 1 or 0 in how.shape:
            _put(op, how, tensors, coordinates, update, shape, "sum" if accumulate else None)
            return
        # One index cannot collide with another, so a map writes the slice, as for a KV cache.
        base = torch_ir.view(op.operands[0], how.shape)
        part = tensors.tabulate(update.to(dtype_of(base)), shape)
        part = torch_ir.view(part, (*how.shape[:axis], 1, *how.shape[axis + 1 :]))
        kind, name = torch_ir.type_of(base), to_attribute(PUT_SLICE)
        give(op.result, torch_ir.emit("operator", kind, base, part, index, axis, name=name))


@rules(
    "scatter.src",
    "scatter.value",
    "scatter.reduce",
    "scatter.value_reduce",
    "scatter_add",
    "scatter_reduce.two",
)
def _put_along(
    op: ir.Operation,
    base: ir.Value,
    axis: int,
    index: ir.Value,
    source: Any,
    reduction: str | None = None,
    with_base: bool = True,
) -> None:
    reduction = "sum" if stem(op) == "scatter_add" else reduction
    if 0 in shape_of(index):
        give(op.result, base)
    elif (how := indexing_of(op)) and with_base and reduction != "mean":
        tensors = Operands()
        shape, coordinates = _along(tensors, how)
        if isinstance(source, ir.Value):
            here = [position(n) for n in range(len(shape))]
            update = tensors.fetch(torch_ir.with_rank(source, len(shape)), here)
        else:
            update = constant(source, dtype_of(base))
        _put(op, how, tensors, coordinates, update, shape, reduction and _COMBINING[reduction])
