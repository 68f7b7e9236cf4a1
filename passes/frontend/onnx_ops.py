"""Adapters for the ops to which IREE's ONNX lowering gives arguments that torch does not take."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten


def _average_pool(
    x: Tensor,
    size: Sequence[int],
    steps: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    counts_padding: bool,
    *divisor: int | None,
) -> Any:
    """Run an average pool whose arguments may hold more than torch's do.

    The dilations may follow the strides, and the trailing padding may follow the leading padding.
    """
    rank = len(size)
    pool, stride = getattr(aten, f"avg_pool{rank}d"), steps[:rank]
    before, after = padding[:rank], padding[rank:] or padding
    if set(steps[rank:]) - {1}:
        raise NotImplementedError("a dilated mean is not implemented")
    if before == after and all(2 * pad <= taps for pad, taps in zip(before, size)):
        return pool(x, size, stride, before, ceil_mode, counts_padding, *divisor)
    sides = [side for pair in zip(before[::-1], after[::-1]) for side in pair]

    def padded_mean(tensor: Tensor) -> Any:
        padded = functional.pad(tensor, sides)
        return pool(padded, size, stride, [0] * rank, ceil_mode, True, *divisor)

    if counts_padding:
        return padded_mean(x)
    return padded_mean(x) / padded_mean(x.new_ones(1, 1, *x.shape[2:]))


def _convolve(x: Tensor, weight: Tensor, *rest: Any) -> Any:
    """Run a convolution whose default output padding has two entries, whatever the rank."""
    *before, extra, groups = rest
    output_padding = extra if any(extra) else [0] * (x.dim() - 2)
    return aten.convolution(x, weight, *before, output_padding, groups)


def _pad(x: Tensor, sides: Sequence[int], value: float) -> Any:
    """Pad with a constant, using -inf for one that is below the dtype's range.

    The lowering pads a max pool with float64's lowest number, whatever the tensor's dtype.
    """
    if x.is_floating_point() and value < torch.finfo(x.dtype).min:
        value = -math.inf
    return aten.constant_pad_nd(x, sides, value)


def _resize(
    x: Tensor,
    size: list[int] | None,
    factors: list[float] | None,
    mode: str,
    aligned: bool,
    *_: Any,
) -> Any:
    """Run `interpolate` for a mode string that has ONNX's own rules appended to it.

    Where torch's rules differ, the check against ONNX Runtime reports it.
    """
    kind = re.split("[_,]", mode)[0].replace("bicubic", "cubic").replace("cubic", "bicubic")
    if kind != "nearest":
        return functional.interpolate(x, size, factors, kind, aligned)
    scales = factors or [new / old for new, old in zip(size or (), x.shape[2:])]
    centred = "half_pixel" in mode and any(scale % 1 for scale in scales)
    return functional.interpolate(x, size, factors, "nearest-exact" if centred else kind)


ADAPTED: dict[str, Callable[..., Any]] = {
    **{f"aten.avg_pool{rank}d": _average_pool for rank in (1, 2, 3)},
    "aten.convolution": _convolve,
    "aten.constant_pad_nd": _pad,
    "aten.__interpolate.size_list_scale_list": _resize,
    "prims.convert_element_type": aten.to.dtype,
    # Tensors in the IR have value semantics, so strides never make a view fail.
    "aten.view": torch.reshape,
}
