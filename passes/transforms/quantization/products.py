"""Rewrites a GEMM of two quantized tensors as one of their codes.

The kernels know no zero points. With a and b for those of x and w, and sums over one window,

    sum((x - a) * (w - b)) = sum(x * w) - b * sum(x) - a * sum(w - b)

The last sum depends on the weights alone. The rest becomes the GEMM's epilogue, with the scales.
"""

import math
from dataclasses import dataclass, replace

from iree.compiler import ir

from stridewise.core.dtypes import BYTE_TYPES, F32, FP8_TYPES, I8, U8, DType
from stridewise.core.sizes import ends, is_static
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.torch_ir import dtype_of, shape_of
from stridewise.passes.kernels.gemm.op import ConvOp, GemmOp
from stridewise.passes.kernels.gemm.problem import NARROW
from stridewise.passes.transforms.quantization.arithmetic import (
    Operand,
    minus,
    ones_like,
    plus,
    summed,
    times,
    widened,
)
from stridewise.passes.transforms.quantization.reading import Quantized
from stridewise.passes.transforms.rewriting import require


def as_signed(w: Quantized) -> Quantized:
    """Return unsigned weights as signed ones, which VNNI and a zero point of 128 both want."""
    if dtype_of(w.codes) != U8:
        return w
    codes, (low, high) = torch_ir.convert(minus(widened(w.codes), 128), I8), w.limits
    return replace(w, codes=codes, limits=(low - 128, high - 128), offset=w.offset - 128)


def product_of_codes(gemm: GemmOp, x: Quantized, w: Quantized, dtype: DType) -> ir.Value:
    """Emit `gemm`, without its bias, in int32 if `dtype` is that and else in f32."""
    dtypes = {dtype_of(x.codes), dtype_of(w.codes)}
    require(dtypes <= {*BYTE_TYPES} or dtypes <= {*FP8_TYPES})
    if dtype_of(w.codes) == I8 and max(map(abs, w.limits)) <= NARROW:
        gemm = replace(gemm, narrow=1)
    own = (_Convolution if isinstance(gemm, ConvOp) else _Product)(
        replace(gemm, layouts=(*gemm.layouts[:2], gemm.layouts[-1]), epilogue=()), x, w
    )
    own.require_separable()
    if not dtypes <= {*FP8_TYPES}:
        largest = math.prod(max(map(abs, each.range)) for each in (x, w))
        # A sum of floats would not wrap.
        require(math.isfinite(largest) and (not dtype.is_float or largest * own.terms < 2**31))
    total = own.total()
    if not dtype.is_float:
        return total
    scale: Operand = x.factor * w.factor
    for tensor in (own.by_channel(w.scales) if w.scales else None), x.scales:
        if tensor is not None:
            scale = times(torch_ir.convert(tensor, F32), scale)
    return times(torch_ir.convert(total, F32), scale)


def _zero_point(own: Quantized) -> Operand:
    return own.offset if own.zeros is None else plus(widened(own.zeros), own.offset)


@dataclass
class _Product:
    """A matmul of codes."""

    gemm: GemmOp
    x: Quantized
    w: Quantized

    def require_separable(self) -> None:
        """Require that no zero point and no scale changes within a sum."""
        batch = range(len(self.gemm.shape) - 2)
        require(self.x.varies_only_along(*batch, -2) and self.w.varies_only_along(*batch, -1))

    @property
    def terms(self) -> int:
        """The most products in one sum."""
        return ends(shape_of(self.x.codes)[-1])[1]

    def by_channel(self, tensor: ir.Value) -> ir.Value:
        """View a tensor of the shape of the weights' scale so that it broadcasts to the result."""
        return tensor

    def total(self) -> ir.Value:
        """Emit the sums of the products."""
        total = self._shifted(self.x.codes)
        if not self.x.is_shifted:
            return total
        return minus(total, times(self._weight_sums(), _zero_point(self.x)))

    def _shifted(self, x: ir.Value) -> ir.Value:
        """Emit sum(x * (w - b))."""
        total, zero = self._multiplied(x, self.w.codes), _zero_point(self.w)
        if not self.w.is_shifted:
            return total
        zero = self.by_channel(zero) if isinstance(zero, ir.Value) else zero
        return minus(total, times(self._input_sums(x), zero))

    def _multiplied(self, x: ir.Value, w: ir.Value) -> ir.Value:
        return replace(self.gemm, operands=(x, w)).emit()

    def _input_sums(self, x: ir.Value) -> ir.Value:
        return summed(x, [len(shape_of(x)) - 1])

    def _weight_sums(self) -> ir.Value:
        centred = minus(widened(self.w.codes), _zero_point(self.w))
        return summed(centred, [len(self.gemm.shape) - 2])


class _Convolution(_Product):
    """A convolution of codes, plain or transposed. Its padding stands for the zero point."""

    gemm: ConvOp

    @property
    def _is_transposed(self) -> bool:
        return self.gemm.computes == "image"

    def require_separable(self) -> None:
        channels = [1] * (self.gemm.groups == 1) if self._is_transposed else [0]
        require(self.x.varies_only_along(0) and self.w.varies_only_along(*channels))

    @property
    def terms(self) -> int:
        return math.prod(shape_of(self.w.codes)) // self.gemm.shape[1]

    def by_channel(self, tensor: ir.Value) -> ir.Value:
        ones = [1] * (len(self.gemm.shape) - 2)
        return torch_ir.view(tensor, (1, math.prod(shape_of(tensor)), *ones))

    def total(self) -> ir.Value:
        x, (low, high) = self.x, dtype_of(self.x.codes).limits
        if x.offset and x.zeros is None and low <= x.offset <= high and any(sides := self._sides()):
            shape = list(shape_of(x.codes))
            shape[2:] = [n + sum(sides[-2 * at - 2 :][:2]) for at, n in enumerate(shape[2:])]
            kind = torch_ir.with_shape(x.codes, shape)
            padded = torch_ir.emit("aten.constant_pad_nd", kind, x.codes, sides, x.offset)
            self.x = replace(x, codes=padded)
            self.gemm = replace(self.gemm, padding=(0,) * len(self.gemm.padding))
        return super().total()

    def _sides(self) -> list[int]:
        """Return the padding that a plain convolution may read, in torch's order."""
        if self._is_transposed:
            return []
        sides: list[int] = []
        for window in replace(self.gemm, operands=(self.x.codes, self.w.codes)).problem().windows:
            after = window.reach - window.image
            sides[:0] = window.pad, max(after, 0) if is_static(after) else window.pad
        return sides

    def _multiplied(self, x: ir.Value, w: ir.Value) -> ir.Value:
        channels = self.gemm.shape[1] if self._is_transposed else shape_of(w)[0]
        shape = shape_of(x)[0], channels, *self.gemm.shape[2:]
        return replace(
            self.gemm, operands=(w, x) if self._is_transposed else (x, w), shape=shape
        ).emit()

    def _input_sums(self, x: ir.Value) -> ir.Value:
        shape = shape_of(self.w.codes)
        is_shared = self.gemm.groups == 1 and not self._is_transposed
        return self._multiplied(x, ones_like(self.w.codes, (1, *shape[1:]) if is_shared else shape))

    def _weight_sums(self) -> ir.Value:
        is_padded = any(self.gemm.padding) or any(self._sides())
        if self._is_transposed or is_padded:
            # Each position has its own taps.
            return self._shifted(ones_like(self.x.codes, (1, *shape_of(self.x.codes)[1:])))
        centred = minus(widened(self.w.codes), _zero_point(self.w))
        return self.by_channel(summed(centred, list(range(1, len(self.gemm.shape)))))
