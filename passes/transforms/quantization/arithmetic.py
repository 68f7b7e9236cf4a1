"""Emits ATen's arithmetic on tensors that broadcast, leaving out what changes nothing."""

from typing import Any, TypeAlias

from iree.compiler import ir

from stridewise.core.dtypes import I32
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.torch_ir import dtype_of, shape_of

Operand: TypeAlias = ir.Value | float | None


def _binary(name: str, a: ir.Value, b: Any, *rest: Any) -> ir.Value:
    if not isinstance(b, ir.Value):
        return torch_ir.emit(f"aten.{name}.Scalar", torch_ir.type_of(a), a, b, *rest)
    rank = max(len(shape_of(each)) for each in (a, b))
    a, b = (torch_ir.with_rank(each, rank) for each in (a, torch_ir.convert(b, dtype_of(a))))
    shape = [other if size == 1 else size for size, other in zip(shape_of(a), shape_of(b))]
    return torch_ir.emit(f"aten.{name}.Tensor", torch_ir.with_shape(a, shape), a, b, *rest)


def plus(a: ir.Value, b: Operand) -> ir.Value:
    """Return `a + b` in the dtype of `a`."""
    return a if b is None or b == 0 else _binary("add", a, b, 1)


def minus(a: ir.Value, b: Operand) -> ir.Value:
    """Return `a - b` in the dtype of `a`."""
    return a if b is None or b == 0 else _binary("sub", a, b, 1)


def times(a: ir.Value, b: Operand) -> ir.Value:
    """Return `a * b` in the dtype of `a`."""
    return a if b is None or b == 1 else _binary("mul", a, b)


def clamped(x: ir.Value, low: float, high: float) -> ir.Value:
    """Return `x` within these bounds."""
    return torch_ir.emit("aten.clamp", torch_ir.type_of(x), x, low, high)


def widened(x: ir.Value) -> ir.Value:
    """Return integers as int32."""
    return torch_ir.convert(x, I32)


def summed(x: ir.Value, axes: list[int]) -> ir.Value:
    """Return the int32 sums along these axes, which it keeps."""
    shape = [1 if axis in axes else size for axis, size in enumerate(shape_of(x))]
    return torch_ir.emit(
        "aten.sum.dim_IntList", torch_ir.tensor_type(shape, I32), x, axes, True, None
    )


def ones_like(x: ir.Value, shape: tuple[int, ...]) -> ir.Value:
    """Return ones of this shape, in the dtype of `x`."""
    return torch_ir.emit("aten.full", torch_ir.with_shape(x, shape), shape, 1, *[None] * 4)
