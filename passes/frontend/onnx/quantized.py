"""ONNX's quantized operators, and ONNX Runtime's. Each is a plain one between two conversions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stridewise.passes.frontend import quantizing
from stridewise.passes.frontend.onnx.element_types import cast, dtype_of
from stridewise.passes.frontend.onnx.known import Uniform
from stridewise.passes.frontend.onnx.layers import convolve, gemm
from stridewise.passes.frontend.onnx.table import OPERATORS, Node, choice, operator

Setting = Tensor | Uniform
Zero = Tensor | Uniform | None
quantized = partial(operator, uniform=("scale", "zero"))


def _spread(setting: Zero, like: Tensor, axis: int = 1, block: int = 0) -> Any:
    """Return a scale or a zero point as a number, or as a tensor that broadcasts to `like`."""
    if not isinstance(setting, Tensor):
        return setting.number if setting else 0
    if setting.numel() == 1:
        return setting.reshape(())
    if block:
        return setting.repeat_interleave(block, axis).narrow(axis, 0, like.shape[axis])
    return quantizing.along(setting, axis, like) if setting.dim() == 1 else setting


@quantized("QuantizeLinear", "com.microsoft.QuantizeLinear")
def _quantize(
    x: Tensor,
    scale: Setting,
    zero: Zero = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = dtype_of(output_dtype) if output_dtype else torch.uint8 if zero is None else zero.dtype
    by, shift = (_spread(each, x, axis, block_size) for each in (scale, zero))
    scaled = x.to(dtype_of(precision) if precision else scale.dtype) / by
    if not dtype.is_floating_point:
        return quantizing.quantize(scaled, shift, dtype)
    return cast(
        scaled.float() + (shift.float() if isinstance(shift, Tensor) else shift), dtype, saturate
    )


@quantized("DequantizeLinear", "com.microsoft.DequantizeLinear")
def _dequantize(
    x: Tensor,
    scale: Setting,
    zero: Zero = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype
    if block_size and x.shape[axis := axis % x.dim()] % block_size == 0:
        # With the blocks along an axis of their own, the pass sees which weights share a scale.
        blocks = x.unflatten(axis, (-1, block_size))
        by, shift = (
            each.unsqueeze(axis + 1) if isinstance(each, Tensor) else _spread(each, x)
            for each in (scale, zero)
        )
        return quantizing.dequantize(blocks, by, shift, dtype).flatten(axis, axis + 1)
    by, shift = (_spread(each, x, axis, block_size) for each in (scale, zero))
    return quantizing.dequantize(x, by, shift, dtype)


@operator("DynamicQuantizeLinear")
def _quantize_by_range(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    least, most = x.aminmax()
    span = most.clamp(min=0) - least.clamp(max=0)
    scale = torch.where(span == 0, 1, span / 255)
    zero = quantizing.quantize(-least.clamp(max=0) / scale, 0, torch.uint8)
    return quantizing.quantize(x / scale, zero, torch.uint8), scale, zero


def _centred(x: Tensor, zero: Zero, axis: int) -> Tensor:
    return quantizing.centred(x, _spread(zero, x, axis))


@quantized("MatMulInteger")
def _matmul_of_codes(a: Tensor, b: Tensor, a_zero: Zero = None, b_zero: Zero = None) -> Tensor:
    return _centred(a, a_zero, -2) @ _centred(b, b_zero, -1)


@quantized("ConvInteger")
def _convolve_codes(
    x: Tensor, w: Tensor, x_zero: Zero = None, w_zero: Zero = None, **geometry: Any
) -> Tensor:
    x, w = _centred(x, x_zero, 1), _centred(w, w_zero, 0)
    if torch.compiler.is_exporting():
        return convolve(x, w, **geometry)
    # Eager has no dilated convolution of int32, and these sums are exact in float64.
    return convolve(x.double(), w.double(), **geometry).int()


def _real(x: Tensor, scale: Setting, zero: Zero, axis: int = 1) -> Tensor:
    return quantizing.dequantize(x, _spread(scale, x, axis), _spread(zero, x, axis), torch.float32)


def _coded(y: Tensor, scale: Setting, zero: Zero, like: Tensor) -> Tensor:
    return _quantize(y, scale, Uniform(0, like.dtype) if zero is None else zero, precision=1)


def _real_bias(bias: Tensor, x_scale: Setting, w_scale: Setting) -> Tensor:
    return bias.float() * _spread(x_scale, bias, -1) * _spread(w_scale, bias, -1)  # type: ignore[no-any-return]


@quantized("QLinearMatMul")
def _matmul(
    a: Tensor,
    a_scale: Setting,
    a_zero: Zero,
    b: Tensor,
    b_scale: Setting,
    b_zero: Zero,
    scale: Setting,
    zero: Zero,
) -> Tensor:
    return _coded(_real(a, a_scale, a_zero, -2) @ _real(b, b_scale, b_zero, -1), scale, zero, a)


@quantized("QLinearConv")
def _convolve(
    x: Tensor,
    x_scale: Setting,
    x_zero: Zero,
    w: Tensor,
    w_scale: Setting,
    w_zero: Zero,
    scale: Setting,
    zero: Zero,
    bias: Tensor | None = None,
    **geometry: Any,
) -> Tensor:
    bias = None if bias is None else _real_bias(bias, x_scale, w_scale)
    y = convolve(_real(x, x_scale, x_zero), _real(w, w_scale, w_zero, 0), bias, **geometry)
    return _coded(y, scale, zero, x)


@quantized("com.microsoft.QGemm")
def _gemm(
    a: Tensor,
    a_scale: Setting,
    a_zero: Zero,
    b: Tensor,
    b_scale: Setting,
    b_zero: Zero,
    c: Tensor | None = None,
    scale: Zero = None,
    zero: Zero = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    c = None if c is None else _real_bias(c, a_scale, b_scale)
    factors = _real(a, a_scale, a_zero), _real(b, b_scale, b_zero, 1 - transB)
    y = gemm(*factors, c, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return y if scale is None else _coded(y, scale, zero, a)


@quantized("com.microsoft.MatMulIntegerToFloat")
def _matmul_to_floats(
    a: Tensor,
    b: Tensor,
    a_scale: Setting,
    b_scale: Setting,
    a_zero: Zero = None,
    b_zero: Zero = None,
    bias: Tensor | None = None,
) -> Tensor:
    y = _real(a, a_scale, a_zero, -1) @ _real(b, b_scale, b_zero, -1)
    return (y if bias is None else y + bias).to(a_scale.dtype)


@quantized("com.microsoft.DynamicQuantizeMatMul")
def _matmul_by_range(
    a: Tensor, b: Tensor, scale: Setting, zero: Zero = None, bias: Tensor | None = None
) -> Tensor:
    codes, own_scale, own_zero = _quantize_by_range(a)
    return _matmul_to_floats(codes, b, own_scale, scale, own_zero, zero, bias)


@quantized("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def _binary(
    a: Tensor,
    a_scale: Setting,
    a_zero: Zero,
    b: Tensor,
    b_scale: Setting,
    b_zero: Zero,
    scale: Setting,
    zero: Zero = None,
    *,
    node: Node,
) -> Tensor:
    function: Callable[..., Tensor] = torch.add if node.op.endswith("Add") else torch.mul
    return _coded(function(_real(a, a_scale, a_zero), _real(b, b_scale, b_zero)), scale, zero, a)


@quantized(
    *(
        f"com.microsoft.QLinear{op}"
        for op in ("Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool")
    )
)
def _unary(
    x: Tensor,
    x_scale: Setting,
    x_zero: Zero,
    scale: Setting,
    zero: Zero = None,
    *,
    channels_last: int = 0,
    node: Node,
    **others: Any,
) -> Tensor:
    real, plain = _real(x, x_scale, x_zero), OPERATORS[node.op.partition("QLinear")[2]].function
    y = (
        plain(real.movedim(-1, 1), **others).movedim(1, -1)
        if channels_last
        else plain(real, **others)
    )
    return _coded(y, scale, zero, x)


@quantized("com.microsoft.QLinearSoftmax")
def _softmax(
    x: Tensor,
    x_scale: Setting,
    x_zero: Zero,
    scale: Setting,
    zero: Zero = None,
    *,
    axis: int = -1,
    opset: int,
) -> Tensor:
    real = _real(x, x_scale, x_zero)
    y = real.softmax(axis) if opset >= 13 else real.flatten(axis).softmax(-1).view(x.shape)
    return _coded(y, scale, zero, x)


@quantized("com.microsoft.QLinearConcat")
def _concatenate(scale: Setting, zero: Zero, *given: Any, axis: int) -> Tensor:
    parts = map(_real, given[::3], given[1::3], given[2::3])
    return _coded(torch.cat(list(parts), axis), scale, zero, given[0])


@operator("com.microsoft.MatMulNBits")
def _matmul_in_blocks(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    choice("g_idx", groups is not None, {False: None})
    unpacked: Any = choice("bits", bits, {4: quantizing.nibbles, 8: torch.clone})
    codes, zero = unpacked(packed.reshape(N, -1, block_size * bits // 8)), 2 ** (bits - 1)
    if zeros is not None:
        zeros = zeros.reshape(N, -1)
        zero = (zeros if zeros.is_floating_point() else unpacked(zeros))[:, : codes.shape[1], None]
    weights = quantizing.dequantize(codes, scales.reshape(N, -1, 1), zero, x.dtype).flatten(1)
    return functional.linear(
        functional.pad(x, (0, -K % block_size)) if K % block_size else x, weights, bias
    )
