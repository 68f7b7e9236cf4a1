"""ONNX's pools."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stridewise.passes.frontend.onnx.movement import padded
from stridewise.passes.frontend.onnx.table import Node, operator
from stridewise.passes.frontend.onnx.windows import Geometry
from stridewise.passes.signatures.tensors import dtype_name

Ints = Sequence[Any] | None


def _overhang(x: Tensor, own: Geometry, ceil_mode: int) -> list[Any]:
    """Return how far the last window of each axis reaches past the padding."""
    found = []
    for size, stride, span, low, high in zip(
        x.shape[2:], own.strides, own.spans, own.before, own.after
    ):
        room = size + low + high - span
        # A window may not start in the trailing padding.
        last = torch.sym_min((room + stride - 1) // stride, (size + low - 1) // stride)
        found.append(last * stride - room if ceil_mode else 0)
    return found


def _suits_torch(own: Geometry) -> bool:
    is_narrow = own.is_symmetric and all(
        2 * pad <= taps for pad, taps in zip(own.before, own.kernel)
    )
    return is_narrow and len(own.kernel) <= 3


def _windows(x: Tensor, own: Geometry) -> Tensor:
    """Return the taps of each window of a padded tensor, along one more axis."""
    for axis, (span, stride, apart) in enumerate(zip(own.spans, own.strides, own.dilations), 2):
        x = x.unfold(axis, span, stride)[..., ::apart]
    return x.flatten(-len(own.kernel))


@operator("MaxPool")
def _max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
    node: Node,
) -> Any:
    own = Geometry.of(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    ceil_mode = ceil_mode and auto_pad == "NOTSET"
    is_of_codes = x.dtype in (torch.uint8, torch.int8) and len(own.kernel) == 2
    is_plain = (x.is_floating_point() or is_of_codes) and len(own.kernel) <= 3 and not node.gives(1)
    pool = getattr(functional, f"max_pool{len(own.kernel)}d", None)
    if pool and is_plain and _suits_torch(own):
        # Eager's pool of bytes in channels-last fails on all but small images.
        x = x.contiguous() if is_of_codes else x
        return pool(x, own.kernel, own.strides, own.before, own.dilations, bool(ceil_mode))
    after = [a + b for a, b in zip(own.after, _overhang(x, own, ceil_mode))]
    whole = padded(x, own.before, after, dtype_name(x.dtype).limits[0])
    if pool and is_plain:
        return pool(whole, own.kernel, own.strides, 0, own.dilations)
    values, taps = _windows(whole, own).max(-1, keepdim=True)
    # With `storage_order`, the indices count the spatial axes in reverse.
    axes = [0, 1, *list(range(2, x.dim()))[:: -1 if storage_order else 1]]
    numbers = (
        torch.arange(x.numel(), device=x.device).view([x.shape[a] for a in axes]).permute(axes)
    )
    return values[..., 0], _windows(padded(numbers, own.before, after), own).gather(-1, taps)[
        ..., 0
    ]


@operator("AveragePool")
def _mean_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    own = Geometry.of(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    ceil_mode = ceil_mode and auto_pad == "NOTSET"
    if _suits_torch(own) and max(own.dilations) == 1:
        pool: Callable[..., Tensor] = getattr(functional, f"avg_pool{len(own.kernel)}d")
        return pool(
            x, own.kernel, own.strides, own.before, bool(ceil_mode), bool(count_include_pad)
        )
    zeros, overhang = [0] * len(own.kernel), _overhang(x, own, ceil_mode)
    counted = padded(torch.ones_like(x[:1, :1]), own.before, own.after, count_include_pad)
    sums, counts = (
        _windows(padded(each, zeros, overhang), own).sum(-1)
        for each in (padded(x, own.before, own.after), counted)
    )
    return sums / counts


@operator("LpPool")
def _norm_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    p: int = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    own = Geometry.of(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    after = [a + b for a, b in zip(own.after, _overhang(x, own, ceil_mode))]
    return _windows(padded(x.abs() ** p, own.before, after), own).sum(-1) ** (1 / p)


@operator("GlobalAveragePool")
def _global_mean(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.dim())), True)


@operator("GlobalMaxPool")
def _global_max(x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.dim())), True)


@operator("GlobalLpPool")
def _global_norm(x: Tensor, *, p: int = 2) -> Tensor:
    return (x.abs() ** p).sum(list(range(2, x.dim())), True) ** (1 / p)


@operator("MaxUnpool", deciding=["output_shape"])
def _unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Ints = None,
    *,
    kernel_shape: Sequence[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    own = Geometry.of(x.shape[2:], kernel_shape, strides, None, pads, "NOTSET")
    axes = zip(x.shape[2:], own.strides, own.kernel, own.before, own.after)
    shape = output_shape or [
        *x.shape[:2],
        *((n - 1) * step + taps - low - high for n, step, taps, low, high in axes),
    ]
    return x.new_zeros(math.prod(shape)).scatter(0, indices.flatten(), x.flatten()).view(shape)
