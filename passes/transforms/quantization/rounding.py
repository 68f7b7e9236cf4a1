"""Rewrites a quantize op, `clamp(round(x / scale) + zero).to(byte)`, in the fewest instructions."""

import math
from dataclasses import dataclass
from typing import Any

from iree.compiler import ir

from stridewise.core.dtypes import BYTE_TYPES, F32, I8, I32, U8, DType
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.modules import to_attribute
from stridewise.passes.ir.torch_ir import dtype_of, name_of, shape_of
from stridewise.passes.kernels.elementwise.reading import NEAREST, arguments_of, is_elementwise
from stridewise.passes.transforms.quantization.arithmetic import (
    clamped,
    minus,
    plus,
    times,
    widened,
)
from stridewise.passes.transforms.quantization.reading import integers, number_of, quantized
from stridewise.passes.transforms.rewriting import require, stem
from stridewise.passes.transforms.view_ops import RESHAPES

# No zero point of a byte brings a value beyond this back into a byte's range.
_FAR = 1024


def _arguments(value: Any, *stems: str) -> list[Any]:
    """Return the arguments of the f32 op of one of these names that makes a tensor, or else []."""
    if not isinstance(value, ir.Value) or isinstance(value.owner, ir.Block):
        return []
    op = value.owner.operation
    if not (is_elementwise(op) and stem(op) in stems and dtype_of(value) == F32):
        return []
    first, *_ = given = arguments_of(op)
    return given if isinstance(first, ir.Value) and torch_ir.same_type(first, value) else []


@dataclass(frozen=True)
class Rounding:
    """What a quantize op does to its input: multiplies or divides it, rounds, shifts and clamps."""

    scale: Any
    divides: bool
    zero: Any
    low: int
    high: int
    dtype: DType

    @classmethod
    def before(cls, clamp: Any, dtype: DType) -> tuple["Rounding", ir.Value]:
        """Match the ops before a cast to `dtype`, and return them with their input."""
        require(dtype in BYTE_TYPES and (given := _arguments(clamp, "clamp")))
        x, low, high = given[0], *map(number_of, given[1:])
        require(low is not None and high is not None and low % 1 == high % 1 == 0)
        assert low is not None and high is not None
        require(dtype.limits[0] <= low <= high <= dtype.limits[1])
        x, zero, *alpha = _arguments(x, "add") or (x, 0)
        if (number := number_of(zero)) is not None:
            require(number % 1 == 0 and abs(number) <= 255)
            zero = int(number)
        else:
            require((own := integers(zero)) and max(map(abs, own.range)) <= 255)
        require(alpha in ([], [1]) and len(given := _arguments(x, "round")) == 1)
        scaling = _arguments(given[0], "mul", "div")
        x, scale = scaling if len(scaling) == 2 else (given[0], 1)
        divides = len(scaling) == 2 and stem(given[0].owner.operation) == "div"
        require(isinstance(scale, ir.Value) or number_of(scale))
        return cls(number_of(scale) or scale, divides, zero, int(low), int(high), dtype), x

    def applied(self, x: ir.Value, prefers_unsigned: bool) -> ir.Value:
        """Emit it on `x`.

        Signed codes may be computed as unsigned ones, from which `quantized` then reads them. A
        zero point of -128 so becomes 0, which needs no padding.
        """
        flips = self.dtype == I8 and (prefers_unsigned or self.zero == -128)
        codes = self._codes(x, 128 * flips, U8 if flips else self.dtype)
        return torch_ir.convert(minus(widened(codes), 128), I8) if flips else codes

    def _codes(self, x: ir.Value, shift: int, dtype: DType) -> ir.Value:
        is_uniform = not any(isinstance(each, ir.Value) for each in (self.scale, self.zero))
        if is_uniform and (cat := torch_ir.producer(x, "aten.cat")):
            parts = list(cat.operands[0].owner.operands)
            if all(dtype_of(part) == F32 for part in parts):
                parts = [self._codes(part, shift, dtype) for part in parts]
                listed = torch_ir.emit(torch_ir.LIST, cat.operands[0].type, *parts)
                kind = torch_ir.tensor_type(shape_of(x), dtype)
                return torch_ir.emit("aten.cat", kind, listed, cat.operands[1])
        if is_uniform and (own := quantized(x)) and not own.tensors:
            ratio = own.factor / self.scale if self.divides else own.factor * self.scale
            low, high = (end + self.zero for end in own.range)
            if math.isclose(ratio, 1, rel_tol=1e-6) and self.low <= low and high <= self.high:
                change = self.zero + shift - own.offset
                return torch_ir.convert(
                    plus(widened(own.codes), change) if change else own.codes, dtype
                )
        if isinstance(self.zero, ir.Value):
            whole = plus(_nearest(clamped(self._scaled(x), -_FAR, _FAR)), self.zero)
            return torch_ir.convert(plus(clamped(whole, self.low, self.high), shift), dtype)
        inside = clamped(self._scaled(x), self.low - self.zero, self.high - self.zero)
        return _nearest(inside, self.zero + shift, dtype)

    def _scaled(self, x: ir.Value) -> ir.Value:
        """Scale `x`. A reciprocal errs in the last place, as a computed `x` has already done."""
        if not self.divides:
            return times(x, self.scale)
        root = torch_ir.without_views(x, (*RESHAPES, "aten.permute"))
        is_given = (
            isinstance(root.owner, ir.Block) or name_of(root.owner.operation) in torch_ir.FROZEN
        )
        if isinstance(self.scale, ir.Value) or is_given or not 1e-30 < abs(self.scale) < 1e30:
            overload = "Tensor" if isinstance(self.scale, ir.Value) else "Scalar"
            return torch_ir.emit(f"aten.div.{overload}", torch_ir.type_of(x), x, self.scale)
        return times(x, 1 / self.scale)


def _nearest(x: ir.Value, zero: int = 0, dtype: DType = I32) -> ir.Value:
    kind = torch_ir.tensor_type(shape_of(x), dtype)
    return torch_ir.emit("operator", kind, x, zero, name=to_attribute(NEAREST))
