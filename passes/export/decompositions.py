"""The ops that torch rewrites before IREE sees a graph."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions

from stridewise.passes.export.attention import attention, attention_backward
from stridewise.passes.ops.pooling import MOST_TAPS

aten = torch.ops.aten

# Our passes fuse these whole.
_KEPT = (
    aten.hardswish.default,
    aten.silu.default,
    aten._native_batch_norm_legit_no_training.default,
)
# IREE cannot lower these.
_ALSO_DECOMPOSED = (
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_functional,
    aten.adaptive_max_pool2d,
    aten.grid_sampler_2d,
    aten.native_batch_norm,
    aten.native_batch_norm_backward,
    aten.native_group_norm_backward,
    aten.native_layer_norm_backward,
    aten.upsample_bilinear2d.default,
)
_NEAREST = (aten.upsample_nearest1d.vec, aten.upsample_nearest2d.vec, aten.upsample_nearest3d.vec)

_library = torch.library.Library("stridewise", "DEF")
_library.define(
    "max_pool_backward(Tensor dy, Tensor x, int[] size, int[] stride, int[] padding, "
    "int[] dilation) -> Tensor"
)
_library.impl("max_pool_backward", lambda dy, x, *_: torch.empty_like(x), "Meta")


@torch.library.impl(_library, "max_pool_backward", "CompositeExplicitAutograd")
def _pool_backward_in_torch(dy: Tensor, x: Tensor, *window: list[int]) -> Any:
    """For a graph that falls back to torch."""
    _, indices = aten.max_pool2d_with_indices(x, *window)
    return aten.max_pool2d_with_indices_backward(dy, x, *window, False, indices)


def decompositions() -> dict[Any, Callable[..., Any]]:
    return dict(_table())


@functools.cache
def _table() -> dict[Any, Callable[..., Any]]:
    table = torch.export.default_decompositions().materialize()
    table |= get_decompositions(_ALSO_DECOMPOSED)
    # It does not legalize, and unbatched convolutions decompose into it.
    table[aten.squeeze.dims] = _squeeze_as_view
    # torch's takes a remainder, which IREE cannot lower.
    table[aten.roll.default] = _roll_as_slices
    table[aten._scaled_dot_product_flash_attention_for_cpu.default] = attention
    table[aten._scaled_dot_product_flash_attention_for_cpu_backward.default] = attention_backward
    table[aten.max_pool2d_with_indices_backward.default] = _pool_backward_without_indices
    # IREE's variance is in f64, which is slow on a CPU and absent from many GPUs.
    table[aten.var_mean.correction] = _variance_and_mean
    table[aten.var.correction] = lambda *args, **kwargs: _variance_and_mean(*args, **kwargs)[0]
    for op, gather in get_decompositions(_NEAREST).items():
        table[op] = functools.partial(_nearest_as_gather, gather)
    # IREE never finishes these for a tensor with no axes.
    for op in aten._softmax.default, aten._log_softmax.default:
        table[op] = functools.partial(_scalar_as_vector, op)
    return {op: rewrite for op, rewrite in table.items() if op not in _KEPT}


def _nearest_as_gather(
    gather: Callable[..., Tensor], x: Tensor, size: list[int] | None, factors: list[float] | None
) -> Any:
    """IREE rounds to other elements than torch. Images that grow by whole factors are ours."""
    ratios = factors or [new / old for new, old in zip(size or (), x.shape[2:])]
    whole = x.dim() == 4 and all(ratio % 1 == 0 for ratio in ratios)
    return NotImplemented if whole else gather(x, size, factors)


def _scalar_as_vector(op: Callable[..., Tensor], x: Tensor, *args: object) -> Any:
    return NotImplemented if x.dim() else op(x.view(1), *args).view(())


def _squeeze_as_view(tensor: Tensor, dims: Sequence[int]) -> Tensor:
    dropped = {dim % max(tensor.dim(), 1) for dim in dims}
    return tensor.view([n for axis, n in enumerate(tensor.shape) if n != 1 or axis not in dropped])


def _roll_as_slices(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return _roll_as_slices(x.flatten(), shifts, [0]).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        if x.shape[dim] and (kept := -shift % x.shape[dim]):
            x = torch.cat(x.split([kept, x.shape[dim] - kept], dim)[::-1], dim)
    # A copy, in the order that torch's own concatenation gives it.
    return torch.cat([x])


def _variance_and_mean(
    x: Tensor,
    dim: list[int] | None = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
) -> tuple[Tensor, Tensor]:
    axes = dim if dim and x.dim() else list(range(x.dim()))
    count = math.prod(x.shape[axis] for axis in axes)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    mean = wide.sum(axes, keepdim=True) / count
    centred = wide - mean
    squares = (centred.conj() * centred).sum(axes, keepdim=keepdim).real
    variance = squares / torch.sym_max(count - (1 if correction is None else correction), 0)
    return variance.to(x.dtype.to_real()), mean.view(variance.shape).to(x.dtype)


def _pool_backward_without_indices(
    dy: Tensor,
    x: Tensor,
    size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    *_: object,
) -> Any:
    """Finding each maximum again is cheaper than writing and keeping 64-bit indices."""
    size, stride, padding, dilation = (
        [*values, *values][:2] for values in (size, stride or size, padding, dilation)
    )
    reach = math.prod((taps - 1) * spacing + 1 for taps, spacing in zip(size, dilation))
    if x.dim() != 4 or x.dtype == torch.float64 or reach > MOST_TAPS:
        return NotImplemented
    return torch.ops.stridewise.max_pool_backward(dy, x, size, stride, padding, dilation)
