"""ONNX's convolutions, matrix products and norms."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stridewise.passes.frontend.onnx.movement import padded
from stridewise.passes.frontend.onnx.table import choice, operator
from stridewise.passes.frontend.onnx.windows import Geometry
from stridewise.passes.signatures.tensors import at_least_f32

Ints = Sequence[Any] | None


@operator("Conv")
def convolve(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    """Return ONNX's convolution, whose padding may differ between the two sides."""
    own = Geometry.of(x.shape[2:], w.shape[2:], strides, dilations, pads, auto_pad)
    padding = zeros = [0] * len(own.kernel)
    if own.is_symmetric:
        padding = list(own.before)
    else:
        x = padded(x, own.before, own.after)
    return torch.convolution(x, w, bias, own.strides, padding, own.dilations, False, zeros, group)


@operator("ConvTranspose")
def _convolve_transposed(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    own = Geometry.of(x.shape[2:], w.shape[2:], strides, dilations, pads, auto_pad)
    zeros = [0] * len(own.kernel)
    more = output_padding or zeros
    if output_shape or auto_pad.startswith("SAME"):
        sizes = list(zip(x.shape[2:], own.strides, own.spans, more))
        wanted = (
            output_shape[-len(sizes) :] if output_shape else [n * step for n, step, *_ in sizes]
        )
        totals = [
            (n - 1) * step + span + extra - end
            for (n, step, span, extra), end in zip(sizes, wanted)
        ]
        # An output that is larger than the whole result grows at its end.
        own = own.sharing([torch.sym_max(each, 0) for each in totals], auto_pad == "SAME_UPPER")
        more = [extra - torch.sym_min(total, 0) for extra, total in zip(more, totals)]
    if own.is_symmetric and all(extra < step for extra, step in zip(more, own.strides)):
        return torch.convolution(
            x, w, bias, own.strides, own.before, own.dilations, True, more, group
        )
    whole = torch.convolution(x, w, None, own.strides, zeros, own.dilations, True, zeros, group)
    y = padded(whole, [-each for each in own.before], [a - b for a, b in zip(more, own.after)])
    return y if bias is None else y + _by_channel(bias, y)


def _by_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 2))


@operator("MatMul")
def _matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    """Return alpha * a @ b + beta * c, with either factor transposed."""
    y = (a.mT if transA and a.dim() > 1 else a) @ (b.T if transB else b)
    y = y if alpha == 1 else y * alpha
    return (y if c is None or not beta else y + (c if beta == 1 else c * beta)).to(a.dtype)


@operator("Einsum")
def _einsum(*given: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *given).to(given[0].dtype)


@operator("BatchNormalization")
def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> Tensor:
    choice("training_mode", training_mode, {0: None})
    choice("spatial", spatial, {1: None})
    mean, variance, scale, bias = (each.to(x.dtype) for each in (mean, variance, scale, bias))
    y = functional.batch_norm(
        x if x.dim() > 1 else x[:, None], mean, variance, scale, bias, eps=epsilon
    )
    return y if x.dim() > 1 else y[:, 0]


@operator("InstanceNormalization")
def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return torch.group_norm(x, x.shape[1], scale, bias, epsilon)


@operator("GroupNormalization")
def _group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    # Before opset 21 it has one scale and one bias for each group.
    if (repeats := x.shape[1] // scale.shape[0]) != 1:
        scale, bias = scale.repeat_interleave(repeats), bias.repeat_interleave(repeats)
    return torch.group_norm(x, num_groups, scale, bias, epsilon)


@operator("LayerNormalization")
def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    shape = x.shape[axis:]
    if all(each is None or each.shape == shape for each in (scale, bias)):
        y, mean, inverse = torch.native_layer_norm(x, shape, scale, bias, epsilon)
    else:
        y, mean, inverse = torch.native_layer_norm(x, shape, None, None, epsilon)
        y = y * scale if bias is None else y * scale + bias
    return y, mean.float(), inverse.float()


@operator("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    """Return `x` over its root mean square along the axes from `axis` on, times `scale`."""
    wide, axes = at_least_f32(x), list(range(axis % x.dim(), x.dim()))
    return (wide * torch.rsqrt(wide.square().mean(axes, True) + epsilon)).to(scale.dtype) * scale


@operator("LpNormalization")
def _unit_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    wide = at_least_f32(x)
    is_square = choice("p", p, {1: False, 2: True})
    norm = wide.square().sum(axis, True).sqrt() if is_square else wide.abs().sum(axis, True)
    return torch.where(norm == 0, 0, wide / norm).to(x.dtype)


@operator("MeanVarianceNormalization")
def _standardized(x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    wide = at_least_f32(x)
    variance, mean = torch.var_mean(wide, list(axes) or None, correction=0, keepdim=True)
    return ((wide - mean) / (variance.sqrt() + epsilon)).to(x.dtype)


@operator("LRN")
def _local_response(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    squares = padded(at_least_f32(x).square().movedim(1, -1), [(size - 1) // 2], [size // 2])
    sums = squares.unfold(-1, size, 1).sum(-1).movedim(-1, 1)
    return (x / (sums * (alpha / size) + bias) ** beta).to(x.dtype)
