"""ONNX's reductions, scans, softmaxes and top-k."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stridewise.passes.frontend.onnx.movement import sizes_of
from stridewise.passes.frontend.onnx.table import Node, operator
from stridewise.passes.frontend.symbolic import is_surely
from stridewise.passes.signatures.tensors import at_least_f32, dtype_name

Axes = list[int]


def _extreme(function: Callable[..., Tensor], end: int, x: Tensor, axes: Axes) -> Tensor:
    """Reduce by a maximum or a minimum, which over nothing is the other end of the type's range."""
    if not any(is_surely(x.shape[axis] == 0) for axis in axes):
        return function(x, axes, True)
    return torch.full_like(x.sum(axes, True), dtype_name(x.dtype).limits[end], dtype=x.dtype)


def _product(x: Tensor, axes: Axes) -> Tensor:
    return functools.reduce(lambda part, axis: part.prod(axis, True), axes, x)


def _mean(x: Tensor, axes: Axes) -> Tensor:
    if x.is_floating_point():
        return x.mean(axes, True)
    return x.sum(axes, True).div(math.prod(x.shape[axis] for axis in axes), rounding_mode="trunc")


def _widened(x: Tensor) -> Tensor:
    return at_least_f32(x) if x.is_floating_point() else x


def _log_sum_exp(x: Tensor, axes: Axes) -> Tensor:
    most = _extreme(torch.amax, 0, x := _widened(x), axes)
    most = torch.where(most.abs() == math.inf, 0, most)
    return (x - most).exp().sum(axes, True).log() + most


# Each keeps the axes that it reduces.
_REDUCERS: dict[str, Callable[[Tensor, Axes], Tensor]] = {
    "Sum": lambda x, axes: x.sum(axes, True),
    "Mean": _mean,
    "Max": functools.partial(_extreme, torch.amax, 0),
    "Min": functools.partial(_extreme, torch.amin, 1),
    "Prod": _product,
    "L1": lambda x, axes: x.abs().sum(axes, True),
    "L2": lambda x, axes: _widened(x).square().sum(axes, True).sqrt(),
    "SumSquare": lambda x, axes: _widened(x).square().sum(axes, True),
    "LogSum": lambda x, axes: _widened(x).sum(axes, True).log(),
    "LogSumExp": _log_sum_exp,
}


@operator(*(f"Reduce{name}" for name in _REDUCERS), deciding=["axes"])
def _reduce(
    x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0, node: Node
) -> Tensor:
    reducer, axes = (
        _REDUCERS[node.op.removeprefix("Reduce")],
        [axes] if isinstance(axes, int) else axes,
    )
    if not x.dim() or (not axes and noop_with_empty_axes):
        # Each element is a reduction of its own, which may still square it or take its logarithm.
        return reducer(x[None], [0])[0].to(x.dtype)
    axes = [axis % x.dim() for axis in axes or range(x.dim())]
    result = reducer(x, axes).to(x.dtype)
    return result if keepdims else result.squeeze(axes)


@operator("ArgMax", "ArgMin")
def _position(
    x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0, node: Node
) -> Tensor:
    find = torch.argmax if node.op == "ArgMax" else torch.argmin
    if select_last_index:
        return x.shape[axis] - 1 - find(x.flip(axis), axis, bool(keepdims))
    return find(x, axis, bool(keepdims))


@operator("CumSum", "CumProd", deciding=["axis"])
def _scan(x: Tensor, axis: Any, *, exclusive: int = 0, reverse: int = 0, node: Node) -> Tensor:
    axis, is_sum = axis[0] if isinstance(axis, list) else axis, node.op == "CumSum"
    x = x.flip(axis) if reverse else x
    if exclusive:
        x = functional.pad(x.movedim(axis, -1), (1, -1), value=int(not is_sum)).movedim(-1, axis)
    x = (x.cumsum if is_sum else x.cumprod)(axis).to(x.dtype)
    return x.flip(axis) if reverse else x


@operator("LogCumSumExp")
def _log_scan(x: Tensor, *, axis: int = 0) -> Tensor:
    y, reach = at_least_f32(x).movedim(axis, -1), 1
    while reach < y.shape[-1]:
        y, reach = (
            torch.logaddexp(y, functional.pad(y, (reach, -reach), value=-math.inf)),
            2 * reach,
        )
    return y.movedim(-1, axis).to(x.dtype)


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """The largest term is kept out of the sum, where it would absorb a tiny rest."""
    below = (wide := at_least_f32(x)) - _extreme(torch.amax, 0, wide, [axis])
    rest = torch.where(below == 0, 0, below.exp()).sum(axis, True)
    return (below - (rest + ((below == 0).sum(axis, True, dtype=torch.int32) - 1)).log1p()).to(
        x.dtype
    )


def _hardmax(x: Tensor, axis: int) -> Tensor:
    places = torch.arange(x.shape[axis], device=x.device)
    return (x.argmax(axis)[..., None] == places).movedim(-1, axis).to(x.dtype)


@operator("Softmax", "LogSoftmax", "Hardmax")
def _softmax(x: Tensor, *, axis: int | None = None, node: Node) -> Tensor:
    function: Any = {"Softmax": torch.softmax, "LogSoftmax": _log_softmax}.get(node.op, _hardmax)
    axis = (-1 if node.opset >= 13 else 1) if axis is None else axis
    if node.opset >= 13 or axis % x.dim() == x.dim() - 1:
        return function(x, axis)  # type: ignore[no-any-return]
    # Earlier opsets take all the axes from `axis` on as one.
    return function(x.flatten(axis), -1).reshape(x.shape)  # type: ignore[no-any-return]


@operator("TopK", either=["k"])
def _top(x: Tensor, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    if torch.compiler.is_exporting():
        return tuple(x.topk(sizes_of(k)[0], axis, bool(largest)))
    # Of equal values ONNX takes the first, as our kernels do. Eager's `topk` takes any.
    ranked = x.sort(dim=axis, descending=bool(largest), stable=True)
    return tuple(each.narrow(axis, 0, sizes_of(k)[0]) for each in ranked)
