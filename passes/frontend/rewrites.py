"""Decomposes the ops, and forms of ops, that no pass handles into ones that a pass does.

As in torch's own tables, a decomposition returns `NotImplemented` to leave the op as it is.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, cast

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from stridewise.passes.frontend.symbolic import is_surely
from stridewise.passes.signatures.tensors import at_least_f32, dtype_name

aten = torch.ops.aten

REWRITES: dict[Any, Callable[..., Any]] = {}
# This is how ATen's losses spell `reduction="mean"`.
_MEAN = 1


def _rewrites(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(rewrite: Callable[..., Any]) -> Callable[..., Any]:
        REWRITES.update(dict.fromkeys(ops, rewrite))
        return rewrite

    return register


def unpooled(rank: int, dy: Tensor, x: Tensor, indices: Tensor) -> Tensor:
    """Return max pooling's gradient, by scattering `dy` to `indices` over the last `rank` axes."""
    flat = x.new_zeros(x.shape).flatten(-rank)
    dx = flat.scatter_add(-1, indices.flatten(-rank), dy.flatten(-rank)).view(x.shape)
    return dx.contiguous(memory_format=suggest_memory_format(x))


REWRITES[aten.adaptive_max_pool2d_backward.default] = partial(unpooled, 2)
REWRITES[aten.adaptive_max_pool3d_backward.default] = partial(unpooled, 3)


@_rewrites(aten.max_pool3d_with_indices_backward.default)
def _max_pool3d_backward(dy: Tensor, x: Tensor, *rest: Any) -> Tensor:
    return unpooled(3, dy, x, rest[-1])


@_rewrites(aten._native_batch_norm_legit_functional.default)
def _batch_norm_in_inference(
    x: Tensor, w: Any, b: Any, mean: Tensor, variance: Tensor, training: bool, *numbers: float
) -> Any:
    if training:
        return NotImplemented
    results = aten._native_batch_norm_legit_no_training(x, w, b, mean, variance, *numbers)
    return *results, mean.clone(), variance.clone()


@_rewrites(aten.addmm.default)
def _scaled_addmm(
    addend: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1
) -> Any:
    """Decompose an `addmm` that has scale factors. With a `beta` of 0, even a NaN is ignored."""
    if beta == alpha == 1:
        return NotImplemented
    if a.dtype.itemsize == 2 and a.is_floating_point():
        wide = _scaled_addmm(addend.float(), a.float(), b.float(), beta=beta, alpha=alpha)
        return wide.to(a.dtype)
    scale, weight = (each if a.is_floating_point() else int(each) for each in (alpha, beta))
    return a @ b * scale + addend * weight if beta else a @ b * scale


@_rewrites(aten.index_put.default)
def _put_under_a_mask(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Any:
    """Rewrite `x[mask] = values` as a `where`, which avoids a data-dependent size.

    That works unless the values differ along the masked axes.
    """
    *whole, mask = indices
    if mask is None or mask.dtype != torch.bool or any(each is not None for each in whole):
        return NotImplemented
    inner = x.dim() - len(whole) - mask.dim()
    outer = max(values.dim() - inner, 0)
    if not all(is_surely(size == 1) for size in values.shape[:outer]):
        return NotImplemented
    mask, values = mask.reshape((*mask.shape, *[1] * inner)), values.reshape(values.shape[outer:])
    chosen = torch.where(mask, x + values if accumulate else values, x)
    return aten.copy(torch.empty_like(x), chosen)


@_rewrites(aten.constant_pad_nd.default)
def _padded_or_cropped(x: Tensor, pads: Sequence[int], value: float = 0) -> Any:
    if isinstance(value, bool):
        return aten.constant_pad_nd(x, pads, int(value))
    if min(pads, default=0) >= 0:
        return NotImplemented
    x = aten.constant_pad_nd(x, [max(pad, 0) for pad in pads], value)
    for axis, before, after in zip(range(-1, -x.dim() - 1, -1), pads[::2], pads[1::2]):
        x = x.narrow(axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
    return x.clone()


# IREE's importer accepts a `None` index only in the checked op.
REWRITES[aten._unsafe_index_put.default] = aten.index_put


def _without_wrapping(
    x: Tensor, dim: int, index: Tensor, source: Tensor, accumulate: bool
) -> Tensor:
    """Compute `index_add` or `index_copy`, with a negative index treated as out of range.

    torch's own decompositions wrap a negative index, although its kernels refuse one.
    """
    base, index = torch.atleast_1d(x), index.reshape(-1)
    index = torch.where(index < 0, base.shape[dim], index)
    places = [*[None] * (dim % base.dim()), index]
    return cast(Tensor, aten.index_put(base, places, source, accumulate).reshape(x.shape))


@_rewrites(aten.index_add.default)
def _add_at(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    scaled = source if alpha == 1 else (source * alpha).to(x.dtype)
    return _without_wrapping(x, dim, index, scaled, accumulate=True)


REWRITES[aten.index_copy.default] = partial(_without_wrapping, accumulate=False)


@_rewrites(aten.scatter_reduce.two)
def _reduce_at(
    x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, *, include_self: bool = True
) -> Any:
    if include_self and how != "mean":
        return NotImplemented
    if not include_self:
        low, high = dtype_name(x.dtype).limits
        x = x.scatter(dim, index, {"prod": 1, "amax": low, "amin": high}.get(how, 0))
    if how != "mean":
        return x.scatter_reduce(dim, index, source, how)
    ones = torch.ones_like(source, dtype=torch.int32)
    counts = torch.full_like(x, include_self, dtype=torch.int32).scatter_add(dim, index, ones)
    rounding = None if x.is_floating_point() else "floor"
    total = x.scatter_add(dim, index, source)
    return total.div(counts.clamp_min(1), rounding_mode=rounding).to(x.dtype)


@_rewrites(aten.std_mean.correction)
def _deviation_and_mean(
    x: Tensor, dim: list[int] | None = None, *, correction: Any = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    """Compute `std_mean` through `var_mean`.

    Huge values are scaled down first, since their variance overflows where its root does not.
    """
    wide = at_least_f32(x)
    scale = x.new_ones((), dtype=torch.int8)
    if x.numel() and x.dtype in (torch.float32, torch.bfloat16):
        scale = torch.where(wide.abs().amax(dim or (), keepdim=True) > 2.0**48, 2.0**-80, 1.0)
        wide = wide * scale
    variance, mean = torch.var_mean(wide, dim, correction=correction, keepdim=keepdim)
    scale = scale.reshape(mean.shape) if scale.dim() else scale
    return (variance.sqrt() / scale).to(x.real.dtype), (mean / scale).to(x.dtype)


REWRITES[aten.std.correction] = lambda *args, **kwargs: _deviation_and_mean(*args, **kwargs)[0]


@_rewrites(aten.hypot.default)
def _hypotenuse(a: Tensor, b: Tensor) -> Tensor:
    dtype = torch.result_type(a, b)
    a, b = (each.to(torch.promote_types(dtype, torch.float32)).abs() for each in (a, b))
    long, short = torch.maximum(a, b), torch.minimum(a, b)
    length = torch.where(long == 0, 0, long * (1 + (short / long).square()).sqrt())
    return torch.where(a.isinf() | b.isinf(), math.inf, length).to(dtype)


@_rewrites(aten.addbmm.default)
def _addbmm_as_addmm(addend: Tensor, a: Tensor, b: Tensor, **scales: Any) -> Tensor:
    return torch.addmm(addend, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **scales)


@_rewrites(aten._trilinear.default)
def _sum_of_triples(a: Tensor, b: Tensor, c: Tensor, *axes: Any) -> Tensor:
    """Compute `_trilinear`: unsqueeze each tensor at its axes, multiply, and sum over `axes[3]`."""
    x, y, z = (
        reduce(torch.unsqueeze, sorted(own), each.to(torch.promote_types(a.dtype, torch.float32)))
        for each, own in zip((a, b, c), axes)
    )
    return (x * y * z).sum(axes[3]).to(a.dtype)


@_rewrites(aten.ldexp.Tensor)
def _times_power_of_two(x: Tensor, power: Tensor) -> Any:
    """Compute `ldexp` in f32.

    An integer exponent is applied in thirds, which overflow only where the result does.
    """
    if x.dtype == power.dtype == torch.float32:
        return x * power.exp2()
    if x.dtype != torch.float32 or power.is_floating_point():
        return NotImplemented
    third = (power := power.long().clamp(-300, 300)) // 3
    return x * third.float().exp2() * third.float().exp2() * (power - 2 * third).float().exp2()


@_rewrites(
    aten.replication_pad1d_backward.default,
    aten.replication_pad2d_backward.default,
    aten.replication_pad3d_backward.default,
)
def _gradient_of_edges(dy: Tensor, x: Tensor, pads: Sequence[int]) -> Tensor:
    for axis, before in zip(range(x.dim() - 1, -1, -1), pads[::2]):
        places = torch.arange(-before, dy.shape[axis] - before, device=x.device)
        zeros = dy.new_zeros(*dy.shape[:axis], x.shape[axis], *dy.shape[axis + 1 :])
        dy = zeros.index_add(axis, places.clamp(0, x.shape[axis] - 1), dy)
    return aten.copy(torch.empty_like(x), dy)  # type: ignore[no-any-return]


@_rewrites(aten.masked_scatter.default)
def _fill_in_order(x: Tensor, mask: Tensor, source: Tensor) -> Any:
    if not source.numel():
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    places = (mask.flatten().cumsum(0) - 1).clamp_min(0)
    return torch.where(mask, source.flatten().gather(0, places).view(x.shape), x).contiguous()


REWRITES[aten.new_empty_strided.default] = lambda x, size, stride, **given: torch.empty_strided(
    size, stride, dtype=given.get("dtype") or x.dtype, device=given.get("device") or x.device
)
REWRITES[aten._efficientzerotensor.default] = torch.zeros


@_rewrites(aten._weight_norm_interface_backward.default)
def _gradients_of_direction_and_length(
    dw: Tensor, direction: Tensor, length: Tensor, norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    dw, unit = dw.to(norms.dtype), direction / norms
    along = (dw * unit).sum_to_size(norms.shape)
    d_direction = length / norms * (dw - unit * along)
    return d_direction.to(direction.dtype), along.to(length.dtype).view(length.shape)


@_rewrites(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def _gradient_at_targets(
    dy: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, *settings: Any
) -> Any:
    """Compute the gradient of `nll_loss` by a comparison, where torch scatters into zeros."""
    reduction, ignored, total_weight = settings
    if x.dim() < 2:
        return NotImplemented
    counts = target != ignored
    dy = dy / total_weight if reduction == _MEAN else dy
    dy = dy if weight is None else dy * weight[torch.where(counts, target, 0)]
    hits = class_numbers(x) == torch.where(counts, target, -1).unsqueeze(1)
    return torch.where(hits, -dy.expand(target.shape).unsqueeze(1), 0)


def class_numbers(logits: Tensor) -> Tensor:
    """Return the numbers along axis 1, in a shape that broadcasts to `logits`."""
    numbers = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
    return numbers.view(-1, *[1] * (logits.dim() - 2))
