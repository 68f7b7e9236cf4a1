"""Quantization as plain torch arithmetic, in the forms that `fold-quantization` recognizes.

ONNX's operators, PT2E's ops and torchao's kernels all come to these.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stridewise.errors import UnsupportedError
from stridewise.passes.frontend.fake_tensors import untraced
from stridewise.passes.signatures.tensors import at_least_f32, dtype_name

aten = torch.ops.aten
Number = Tensor | float


def quantize(scaled: Tensor, zero: Number, dtype: torch.dtype, *limits: float) -> Tensor:
    """Round what is already divided by its scale, ties to even, then shift and saturate it."""
    low, high = limits or dtype_name(dtype).limits
    return (at_least_f32(scaled).round() + zero).clamp(low, high).to(dtype)


def centred(codes: Tensor, zero: Number) -> Tensor:
    """Return integer codes less their zero point, in int32."""
    return codes.int() - (zero.int() if isinstance(zero, Tensor) else zero)


def dequantize(codes: Tensor, scale: Number, zero: Number, dtype: torch.dtype) -> Tensor:
    """Return `(codes - zero) * scale`."""
    wide, zero = (each.float() if isinstance(each, Tensor) else each for each in (codes, zero))
    shifted: Any = wide if isinstance(zero, int | float) and not zero else wide - zero
    return (shifted * scale).to(dtype)  # type: ignore[no-any-return]


def nibbles(packed: Tensor) -> Tensor:
    """Return the two halves of each byte along the last axis, the low one first."""
    shifts = (torch.arange(2, device=packed.device) * 4).to(torch.uint8)
    return (packed[..., None] >> shifts & 15).flatten(-2)


def along(values: Tensor, axis: int, like: Tensor) -> Tensor:
    """View a vector so that it broadcasts along one axis of `like`."""
    return values.view(-1, *[1] * (like.dim() - 1 - axis % like.dim()))


def _quantize_tensor(x: Tensor, scale: Any, zero: Any, low: Any, high: Any, dtype: Any) -> Tensor:
    if isinstance(scale, Tensor):
        inverse, zero = (1 / scale.double()).float().reshape(()), zero.to(dtype).reshape(())
        return quantize(at_least_f32(x) * inverse, zero, dtype, low, high)
    return quantize(at_least_f32(x) * (1 / scale), zero, dtype, low, high)


def _dequantize_tensor(
    codes: Tensor, scale: Any, zero: Any, *_: object, out_dtype: Any = None
) -> Tensor:
    if isinstance(scale, Tensor):
        scale, zero = scale.float().reshape(()), zero.to(codes.dtype).reshape(())
    return dequantize(codes, scale, zero, out_dtype or torch.float32)


def _quantize_channels(x: Tensor, scales: Tensor, zeros: Tensor, axis: int, *rest: Any) -> Tensor:
    inverse, (low, high, dtype) = along((1 / scales).float(), axis, x), rest
    return quantize(at_least_f32(x) * inverse, along(zeros, axis, x), dtype, low, high)


def _dequantize_channels(
    codes: Tensor, scales: Tensor, zeros: Any, axis: int, *_: object, out_dtype: Any = None
) -> Tensor:
    zero = 0 if zeros is None else along(zeros.to(codes.dtype), axis, codes)
    return dequantize(codes, along(scales.float(), axis, codes), zero, out_dtype or torch.float32)


def _affine_range(x: Tensor, low: int, high: int, least_scale: float, _: object) -> Any:
    least, most = at_least_f32(x).aminmax()
    least, most = least.clamp(max=0), most.clamp(min=0)
    scale = ((most - least) / (high - low)).clamp(min=least_scale)
    zero = (low - (least / scale).round()).clamp(low, high)
    return scale.double().view(1), zero.long().view(1)


def _scaled_product(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Any = None,
    *rest: Any,
    **named: Any,
) -> Any:
    scale_result, dtype = [*rest, None, None][:2]
    is_by_row = scale_a.numel() in (1, len(a)) and scale_b.numel() in (1, b.shape[1])
    if not is_by_row or named.get("scale_result", scale_result) is not None:
        return NotImplemented
    y = (a.float() * scale_a.reshape(-1, 1)) @ (b.float() * scale_b.reshape(1, -1))
    return (y if bias is None else y + bias).to(named.get("out_dtype", dtype) or a.dtype)


def _int4_columns(packed: Tensor, width: int, is_split: bool) -> Tensor:
    """Return as (K, N) the codes that torch packs for the CPU, in panels of `width` columns.

    A byte holds two neighbouring columns, or if `is_split` two that are half a whole panel apart.
    """
    (columns, half), flat = packed.shape, packed.flatten()
    whole = columns // width * width
    codes = nibbles(flat[: whole * half].view(-1, 2 * half, width // 2))
    codes = codes.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2) if is_split else codes
    return codes.transpose(0, 1).flatten(1)


@functools.cache
def _int4_layout() -> tuple[int, bool] | None:
    """Find how torch packs int4 on this processor, by having it pack a known matrix."""

    def found() -> tuple[int, bool] | None:
        codes = torch.randint(16, (128, 32), dtype=torch.int32, generator=torch.Generator())
        packed = aten._convert_weight_to_int4pack_for_cpu(codes, 1)
        layouts = (64, True), (32, True), (32, False)
        return next(
            (each for each in layouts if _int4_columns(packed, *each).T.int().equal(codes)), None
        )

    return untraced(found)


def _int4_product(x: Tensor, packed: Tensor, block: int, settings: Tensor) -> Any:
    """Compute `x @ ((codes - 8) * scale + addend)`, where each block has its own two numbers."""
    if not (layout := _int4_layout()) or len(packed) % layout[0]:
        return NotImplemented
    codes, (scales, addends) = _int4_columns(packed, *layout), settings.float().unbind(-1)
    weights = dequantize(codes.unflatten(0, (-1, block)), scales[:, None], 8, torch.float32)
    sums = x.float().unflatten(-1, (-1, block)).sum(-1)
    return (x.float() @ weights.flatten(0, 1) + sums @ addends).to(x.dtype)


def quantized_rewrites() -> dict[Any, Callable[..., Any]]:
    """Return the decompositions of quantized ops. PT2E's exist once a model imports them."""
    table: dict[Any, Callable[..., Any]] = {
        aten._int_mm.default: lambda a, b: a.int() @ b.int(),
        aten._scaled_mm.default: _scaled_product,
        aten._weight_int8pack_mm.default: lambda x, w, scales: x @ w.to(x.dtype).T * scales,
        aten._weight_int4pack_mm_for_cpu.default: _int4_product,
    }
    if hasattr(ops := torch.ops.quantized_decomposed, "quantize_per_tensor"):
        for overload in "default", "tensor":
            table[getattr(ops.quantize_per_tensor, overload)] = _quantize_tensor
            table[getattr(ops.dequantize_per_tensor, overload)] = _dequantize_tensor
        table[ops.quantize_per_channel.default] = _quantize_channels
        table[ops.dequantize_per_channel.default] = _dequantize_channels
        table[ops.choose_qparams.tensor] = _affine_range
    return table


def refuse_eager_quantization(module: torch.nn.Module) -> None:
    """Refuse the modules of torch's old quantization, whose weights are opaque to every tracer."""
    for path, each in module.named_modules():
        if type(each).__module__.startswith("torch.ao.nn.quantized") and hasattr(
            each, "_packed_params"
        ):
            raise UnsupportedError(
                f"{path or 'the module'} comes from torch's old eager quantization: quantize the "
                "float model with torchao's `quantize_` or with PT2E, or export it to ONNX"
            )
