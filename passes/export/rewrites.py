"""Ops, and forms of ops, that no pass takes, in terms of those that one does."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from stridewise.passes.ir.terms import limits
from stridewise.passes.signatures.tensors import dtype_name

aten = torch.ops.aten

REWRITES: dict[Any, Callable[..., Any]] = {}


def _rewrites(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(rewrite: Callable[..., Any]) -> Callable[..., Any]:
        REWRITES.update(dict.fromkeys(ops, rewrite))
        return rewrite

    return register


def unpooled(rank: int, dy: Tensor, x: Tensor, indices: Tensor) -> Tensor:
    """The gradient of a maximum."""
    flat = x.new_zeros(x.shape).flatten(-rank)
    dx = flat.scatter_add(-1, indices.flatten(-rank), dy.flatten(-rank)).view(x.shape)
    return dx.contiguous(memory_format=suggest_memory_format(x))


REWRITES[aten.adaptive_max_pool2d_backward.default] = partial(unpooled, 2)
REWRITES[aten.adaptive_max_pool3d_backward.default] = partial(unpooled, 3)
REWRITES[aten.max_pool3d_with_indices_backward.default] = lambda dy, x, *rest: unpooled(
    3, dy, x, rest[-1]
)


@_rewrites(aten._native_batch_norm_legit_functional.default)
def _batch_norm_in_inference(
    x: Tensor, w: Any, b: Any, mean: Tensor, variance: Tensor, training: bool, *numbers: float
) -> Any:
    if training:
        return NotImplemented
    results = aten._native_batch_norm_legit_no_training(x, w, b, mean, variance, *numbers)
    return *results, mean.clone(), variance.clone()


@_rewrites(aten.addmm.default)
def _scaled_product(
    addend: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1
) -> Any:
    """With a `beta` of 0 even a NaN is ignored."""
    if beta == alpha == 1:
        return NotImplemented
    if a.dtype.itemsize == 2 and a.is_floating_point():
        return _scaled_product(addend.float(), a.float(), b.float(), beta=beta, alpha=alpha).to(
            a.dtype
        )
    scale, weight = (each if a.is_floating_point() else int(each) for each in (alpha, beta))
    return a @ b * scale + addend * weight if beta else a @ b * scale


@_rewrites(aten.index_put.default)
def _put_under_a_mask(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Any:
    *whole, mask = indices
    if (
        mask is None
        or mask.dtype != torch.bool
        or values.numel() != 1
        or any(each is not None for each in whole)
    ):
        return NotImplemented
    mask, value = (
        mask.reshape(*mask.shape, *[1] * (x.dim() - len(whole) - mask.dim())),
        values.reshape(()),
    )
    return torch.empty_like(x).copy_(torch.where(mask, x + value if accumulate else value, x))


@_rewrites(aten.constant_pad_nd.default)
def _cropped_first(x: Tensor, pads: Sequence[int], value: float = 0) -> Any:
    if min(pads, default=0) >= 0:
        return NotImplemented
    x = aten.constant_pad_nd(x, [max(pad, 0) for pad in pads], value)
    for axis, before, after in zip(range(-1, -x.dim() - 1, -1), pads[::2], pads[1::2]):
        x = x.narrow(axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
    return x.clone()


# The importer takes an axis with no index only in the checked op.
REWRITES[aten._unsafe_index_put.default] = aten.index_put


def _without_wrapping(
    x: Tensor, dim: int, index: Tensor, source: Tensor, accumulate: bool
) -> Tensor:
    """torch's own rewrites wrap a negative index, where its kernels refuse one."""
    base, index = torch.atleast_1d(x), index.reshape(-1)
    index = torch.where(index < 0, base.shape[dim], index)
    places = [*[None] * (dim % base.dim()), index]
    return cast(Tensor, aten.index_put(base, places, source, accumulate).reshape(x.shape))


@_rewrites(aten.index_add.default)
def _add_at(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    return _without_wrapping(
        x, dim, index, source if alpha == 1 else (source * alpha).to(x.dtype), True
    )


REWRITES[aten.index_copy.default] = partial(_without_wrapping, accumulate=False)


@_rewrites(aten.scatter_reduce.two)
def _reduce_at(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    if include_self and reduce != "mean":
        return NotImplemented
    if not include_self:
        low, high = limits(dtype_name(x.dtype))
        x = x.scatter(dim, index, {"prod": 1, "amax": low, "amin": high}.get(reduce, 0))
    if reduce != "mean":
        return x.scatter_reduce(dim, index, source, reduce)
    ones = torch.ones_like(source, dtype=torch.int32)
    counts = torch.full_like(x, include_self, dtype=torch.int32).scatter_add(dim, index, ones)
    rounding = None if x.is_floating_point() else "floor"
    return (
        x.scatter_add(dim, index, source)
        .div(counts.clamp_min(1), rounding_mode=rounding)
        .to(x.dtype)
    )
