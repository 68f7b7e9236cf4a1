"""ONNX's operators that make, reshape, slice, gather and scatter tensors."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from stridewise.core.dtypes import DType
from stridewise.passes.frontend.counts import counted
from stridewise.passes.frontend.onnx.element_types import dtype_of
from stridewise.passes.frontend.onnx.table import Node, choice, operator
from stridewise.passes.frontend.symbolic import is_surely
from stridewise.passes.signatures.tensors import torch_dtype

Ints = Sequence[Any]
# Exporters write "to the end" as a number of at least this size.
_ENDLESS = 2**31 - 1
_REDUCTIONS = {
    "none": None,
    "add": "sum",
    "mul": "prod",
    "max": "amax",
    "min": "amin",
    "mean": "mean",
}


def _single(value: Any) -> Any:
    """Return a number that may have come as a list of one, or a tensor of one with no axes."""
    if isinstance(value, Tensor):
        return value.reshape(())
    return value[0] if isinstance(value, list) else value


def sizes_of(given: Any) -> list[Any]:
    """Return a list of sizes as it is, or the elements of a tensor as counts."""
    if isinstance(given, Tensor):
        return list(map(counted, given.reshape(-1).unbind()))
    return given if isinstance(given, list) else [given]


@operator("ConstantOfShape", either=["shape"])
def _filled(shape: Any, *, value: Any = None) -> Tensor:
    value = np.zeros(1, np.float32) if value is None else value
    return torch.full(sizes_of(shape), value.item(), dtype=torch_dtype(DType(value.dtype.name)))


@operator("Range", either=["start", "limit", "delta"])
def _range(start: Any, limit: Any, delta: Any, *, stash_type: int = 1) -> Tensor:
    start, limit, delta = ends = list(map(_single, (start, limit, delta)))
    if all(isinstance(each, int | torch.SymInt) for each in ends):
        return torch.arange(start, limit, delta)
    if not (tensors := [each for each in ends if isinstance(each, Tensor)]):
        return torch.arange(torch.sym_max(math.ceil((limit - start) / delta), 0)) * delta + start  # type: ignore[no-any-return]
    span, is_float = limit - start + torch.zeros_like(tensors[0]), tensors[0].is_floating_point()
    steps = (span / delta).ceil().long() if is_float else -(-span // delta)
    return torch.arange(counted(steps.clamp(min=0)), device=span.device) * delta + start  # type: ignore[no-any-return]


@operator("EyeLike")
def _eye(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
    return (columns - rows[:, None] == k).to(dtype_of(dtype) if dtype else x.dtype)


@operator("Reshape", deciding=["shape"])
def _reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    copies = (not allowzero and isinstance(size, int) and size == 0 for size in shape)
    return x.reshape([x.shape[at] if copy else shape[at] for at, copy in enumerate(copies)])


@operator("Flatten")
def _flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze", deciding=["axes"])
def _squeeze(x: Tensor, axes: Any = None) -> Tensor:
    if axes is None:
        return x.squeeze()
    for axis in sorted((axis % x.dim() for axis in np.ravel(axes).tolist()), reverse=True):
        torch._check(x.shape[axis] == 1)
        x = x.select(axis, 0)
    return x


@operator("Unsqueeze", deciding=["axes"])
def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    axes = np.ravel(axes).tolist()
    for axis in sorted(axis % (x.dim() + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


@operator("Transpose")
def _transpose(x: Tensor, *, perm: Ints | None = None) -> Tensor:
    return x.permute(list(range(x.dim()))[::-1] if perm is None else list(perm))


@operator("Expand", deciding=["shape"])
def _expand(x: Tensor, shape: Ints) -> Tensor:
    x, shape = x[(None,) * (len(shape) - x.dim())], [*[1] * (x.dim() - len(shape)), *shape]
    pairs = zip(x.shape, shape)
    return x.expand(
        [-1 if is_surely(new == 1) or is_surely(new == old) else new for old, new in pairs]
    )


@operator("Tile", either=["repeats"])
def _tile(x: Tensor, repeats: Any) -> Tensor:
    return x.repeat(sizes_of(repeats))


@operator("Concat")
def _concatenate(*parts: Tensor, axis: int) -> Tensor:
    return torch.cat(parts, axis)


@operator("Split", deciding=["split"])
def _split(
    x: Tensor, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0, node: Node
) -> Any:
    if not split:
        count = len(node.outputs)
        each = (x.shape[axis] + count - 1) // count
        split = [*[each] * (count - 1), x.shape[axis] - each * (count - 1)]
    return x.split(list(split), axis)


@operator("Slice", deciding=["axes", "steps"], either=["starts", "ends"])
def _slice(
    x: Tensor, starts: Any, ends: Any, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    for at, (start, end) in enumerate(zip(starts, ends)):
        axis, step = axes[at] if axes else at, steps[at] if steps else 1
        if step < 0:
            # Position p is -1 - p once the axis is reversed. A start before the first is the first.
            x, start, end, step = x.flip(axis), -1 - start, -1 - end, -step
            start = _at_most(start, x.shape[axis] - 1)
        if isinstance(start, Tensor) or isinstance(end, Tensor):
            first, last = (_within(each, x.shape[axis], x.device) for each in (start, end))
            x = x.index_select(axis, _range(first, last, min(step, _ENDLESS)))
            continue
        is_endless = isinstance(end, int) and end >= _ENDLESS
        x = torch.ops.aten.slice(x, axis, start, None if is_endless else end, min(step, _ENDLESS))
    return x


def _at_most(place: Any, most: int) -> Any:
    return place.clamp(max=most) if isinstance(place, Tensor) else torch.sym_min(place, most)


def _within(place: Any, size: int, device: torch.device) -> Tensor:
    """Return the end of a slice as a position from 0 to `size`."""
    tensor = place if isinstance(place, Tensor) else torch.full([], place, device=device)
    return _wrapped(tensor, size).clamp(0, size)


def padded(x: Tensor, before: Ints, after: Ints, value: float = 0) -> Tensor:
    """Pad the last axes of `x` with a constant. A negative amount crops."""
    sides = list(zip(range(-len(before), 0), before, after))
    for axis, low, high in sides:
        if not (is_surely(low >= 0) and is_surely(high >= 0)):
            x, sides[axis] = _shifted(x, axis, low, high, value), (axis, 0, 0)
    amounts = [each for _, *pair in reversed(sides) for each in pair]
    is_needless = all(is_surely(each == 0) for each in amounts)
    return x if is_needless else functional.pad(x, amounts, value=value)


def _shifted(x: Tensor, axis: int, low: int, high: int, value: float) -> Tensor:
    """Pad or crop one axis, by amounts whose signs may differ from call to call."""
    size = x.shape[axis]
    if is_surely(low <= 0) and is_surely(high <= 0):
        return x.narrow(axis, -low, size + low + high)
    places = torch.arange(size + low + high, device=x.device) - low
    outside = ((places < 0) | (places >= size)).view(-1, *[1] * (-1 - axis))
    return x.index_select(axis, places.clamp(0, size - 1)).masked_fill(outside, value)


@operator("Pad", deciding=["pads", "axes"], either=["value"])
def _pad(
    x: Tensor, pads: Ints, value: Any = None, axes: Ints | None = None, *, mode: str = "constant"
) -> Tensor:
    before, after = [0] * x.dim(), [0] * x.dim()
    for at, axis in enumerate(axes or range(x.dim())):
        before[axis], after[axis] = pads[at], pads[at + len(pads) // 2]
    if mode == "constant" and not isinstance(value, Tensor):
        return padded(x, before, after, _single(value or 0))
    if mode == "constant":
        inside = padded(torch.ones_like(x, dtype=torch.bool), before, after)
        return torch.where(inside, padded(x, before, after), value.reshape(()))
    # Cropping comes first.
    cut = [[torch.sym_min(n, 0) for n in side] for side in (before, after)]
    x = padded(x, cut[0], cut[1])
    for axis, (low, high) in enumerate(zip(before, after)):
        if not (is_surely(low <= 0) and is_surely(high <= 0)):
            size = x.shape[axis]
            places = torch.arange(-max(low, 0), size + max(high, 0), device=x.device)
            x = x.index_select(axis, choice("mode", mode, _FOLDS)(places, size))
    return x


def _reflected(places: Tensor, size: int) -> Tensor:
    period: int = torch.sym_max(2 * size - 2, 1)
    return size - 1 - (places % period - (size - 1)).abs()


_FOLDS = {
    "edge": lambda places, size: places.clamp(0, size - 1),
    "wrap": torch.remainder,
    "reflect": _reflected,
}


def _wrapped(indices: Tensor, size: int) -> Tensor:
    return torch.where(indices < 0, indices + size, indices).long()


@operator("Gather", takes_number=True)
def _gather(x: Tensor, indices: Any, *, axis: int = 0) -> Tensor:
    if not isinstance(indices, Tensor):
        return x.select(axis, indices)
    return torch.ops.aten.index(x, [*[None] * (axis % x.dim()), indices])  # type: ignore[no-any-return]


@operator("GatherElements")
def _gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _wrapped(indices, x.shape[axis]))


@operator("GatherND")
def _gather_slices(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batches = (
        torch.arange(x.shape[axis], device=x.device).view(-1, *[1] * (indices.dim() - 2 - axis))
        for axis in range(batch_dims)
    )
    # An index with no axes would be read as a number.
    return x[tuple(each[None] for each in (*batches, *indices.unbind(-1)))][0]


@operator("ScatterElements", "Scatter")
def _scatter(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    places = _wrapped(indices, x.shape[axis])
    if combining := choice("reduction", reduction, _REDUCTIONS):
        return x.scatter_reduce(axis, places, updates, combining)
    return x.scatter(axis, places, updates)


@operator("ScatterND")
def _scatter_slices(
    x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> Tensor:
    depth = indices.shape[-1]
    count = math.prod(indices.shape[:-1])
    places = indices.reshape(count, depth).unbind(-1)
    rows = updates.reshape(count, *x.shape[depth:])
    if reduction in ("none", "add"):
        return x.index_put(places, rows, accumulate=reduction == "add")
    # Gathering the rows' numbers checks each index against its own axis.
    numbers = torch.arange(math.prod(x.shape[:depth]), device=x.device).view(x.shape[:depth])[
        places
    ]
    flat, rows = (
        x.reshape(math.prod(x.shape[:depth]), -1),
        rows.reshape(rows.shape[0], math.prod(x.shape[depth:])),
    )
    return _scatter(flat, numbers[:, None].expand_as(rows), rows, reduction=reduction).view(x.shape)


@operator("TensorScatter")
def _write_cache(
    cache: Tensor,
    new: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    places = torch.arange(new.shape[axis], device=new.device)
    places = places + (0 if starts is None else starts.view(-1, *[1] * (new.dim() - 1)))
    if choice("mode", mode, {"linear": False, "circular": True}):
        places = places % cache.shape[axis]
    return cache.scatter(axis, places.expand_as(new.movedim(axis, -1)).movedim(-1, axis), new)


@operator("OneHot", deciding=["depth"])
def _one_hot(indices: Tensor, depth: Any, values: Tensor, *, axis: int = -1) -> Tensor:
    count = torch.sym_int(_single(depth))
    hot = _wrapped(indices.long(), count)[..., None] == torch.arange(count, device=indices.device)
    return torch.where(hot, values[1], values[0]).movedim(-1, axis)


@operator("Trilu")
def _triangle(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape[-2:])
    above, diagonal = columns - rows[:, None], 0 if k is None else k.reshape(())
    return torch.where(above >= diagonal if upper else above <= diagonal, x, x.new_zeros(()))


@operator("ReverseSequence")
def reverse_sequences(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    """Reverse the first `lengths[n]` steps of each sequence n."""
    x = x.transpose(0, time_axis)
    steps = torch.arange(x.shape[0], device=x.device)[:, None]
    places = torch.where(steps < lengths, lengths - 1 - steps, steps).long()
    return x.gather(0, places[(..., *[None] * (x.dim() - 2))].expand_as(x)).transpose(0, time_axis)


@operator("DepthToSpace")
def _to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if choice("mode", mode, {"DCR": True, "CRD": False}):
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return functional.pixel_shuffle(x, blocksize)


@operator("SpaceToDepth")
def _to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    x = functional.pixel_unshuffle(x, blocksize)
    if choice("mode", mode, {"DCR": True, "CRD": False}):
        x = x.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2)
    return x
