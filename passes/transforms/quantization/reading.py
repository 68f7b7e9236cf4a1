"""Recognizes a tensor that is dequantized from bytes, whichever ops a front end used for that."""

import math
from dataclasses import dataclass, replace
from typing import Any

from iree.compiler import ir

from stridewise.core.dtypes import BYTE_TYPES, F32, FP8_TYPES, DType
from stridewise.core.sizes import is_static
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.torch_ir import dtype_of, name_of, shape_of
from stridewise.passes.kernels.elementwise.reading import CASTS, arguments_of, is_elementwise
from stridewise.passes.kernels.gemm.problem import NARROW
from stridewise.passes.kernels.maps.problem import Strided
from stridewise.passes.transforms.rewriting import stem
from stridewise.passes.transforms.view_ops import RESHAPES

_MAX_POOL, _PAD = "aten.max_pool2d_with_indices", "aten.constant_pad_nd"
_SELECTING = "aten.slice.Tensor", "aten.select.int", "aten.expand", _MAX_POOL, _PAD
_DEEPEST = 24


@dataclass(frozen=True)
class Quantized:
    """The tensor `(codes - offset - zeros) * factor * scales`.

    `zeros` and `scales` have the rank of `codes`. Each of their sizes divides its own, and an
    element serves a block of neighbours.
    """

    codes: ir.Value
    # The least and the most that the codes can be, and the same for `zeros`.
    limits: tuple[float, float]
    zero_limits: tuple[float, float] = (0, 0)
    offset: int = 0
    zeros: ir.Value | None = None
    factor: float = 1
    scales: ir.Value | None = None

    @property
    def tensors(self) -> list[ir.Value]:
        """Those of `zeros` and `scales` that it has."""
        return [each for each in (self.zeros, self.scales) if each is not None]

    @property
    def is_scaled(self) -> bool:
        """Whether it has a scale other than 1."""
        return self.factor != 1 or self.scales is not None

    @property
    def is_shifted(self) -> bool:
        """Whether its zero point may be other than 0."""
        return self.offset != 0 or self.zeros is not None

    @property
    def range(self) -> tuple[float, float]:
        """The least and the most that it can be, before its scale."""
        (low, high), (least, most) = self.limits, self.zero_limits
        return low - self.offset - most, high - self.offset - least

    def fits(self, dtype: DType) -> bool:
        """Return whether this dtype holds every value, apart from the rounding of floats."""
        if dtype.is_float or self.is_scaled or dtype_of(self.codes).is_float:
            return dtype.is_float and dtype.bits > 8
        return bool(dtype.limits[0] <= self.range[0] and self.range[1] <= dtype.limits[1])

    def varies_only_along(self, *axes: int) -> bool:
        """Return whether its zero point and scale have no blocks, and vary only on these axes."""
        whole = shape_of(self.codes)
        sizes = (each for t in self.tensors for each in enumerate(shape_of(t)))
        return all(
            n == 1 or (n == whole[a] and a in [b % len(whole) for b in axes]) for a, n in sizes
        )


def number_of(value: Any) -> float | None:
    """Return a number as it is, or the one that fills a tensor, or else None."""
    while isinstance(value, ir.Value):
        if op := torch_ir.producer(value, "aten.full"):
            value = torch_ir.tensor_or_constant(op.operands[1])
        elif op := torch_ir.producer(value, *CASTS, *RESHAPES, "aten.expand", "aten.permute"):
            value = op.operands[0] if name_of(op) not in CASTS or _keeps_values(op) else None
        else:
            return None
    return value if type(value) in (int, float) else None


def _keeps_values(cast: ir.Operation) -> bool:
    if not torch_ir.is_tensor(cast.operands[0]):
        return False
    number, dtype = number_of(cast.operands[0]), dtype_of(cast.result)
    if number is None or dtype == F32:
        return number is not None
    low, high = (-256, 256) if dtype.is_float else dtype.limits
    return dtype.bits > 8 * dtype.is_float and number % 1 == 0 and low <= number <= high


def quantized(value: Any, depth: int = _DEEPEST) -> Quantized | None:
    """Return a tensor as codes with a zero point and a scale, or None if it is not made so.

    Ops that only move the tensor's elements are emitted again, on the codes.
    """
    if not (isinstance(value, ir.Value) and torch_ir.is_tensor(value)) or 0 in shape_of(value):
        return None
    dtype, found = dtype_of(value), None
    if depth and not isinstance(value.owner, ir.Block) and value == value.owner.results[0]:
        op = value.owner.operation
        found = _computed(op, depth - 1) if is_elementwise(op) else _moved(op, depth - 1)
    if found or dtype not in (*BYTE_TYPES, *FP8_TYPES):
        return found
    return Quantized(value, dtype.limits)


def _computed(op: ir.Operation, depth: int) -> Quantized | None:
    name, dtype, (first, *others) = stem(op), dtype_of(op.result), arguments_of(op)
    number = number_of(others[0]) if others else None
    if name == "bitwise_and" and number == 15 and dtype in BYTE_TYPES:
        return Quantized(op.result, (0, 15))
    if name == "clamp" and dtype in BYTE_TYPES and others == [-NARROW, NARROW]:
        return Quantized(op.result, (-NARROW, NARROW))
    if not (name in ("mul", "sub") or name_of(op) in CASTS) or others[1:] not in ([], [1]):
        return None
    if not (own := quantized(first, depth)) or not own.fits(dtype):
        return None
    if not others:
        return own
    is_tensor = isinstance(other := others[0], ir.Value) and number is None
    if shape_of(first) != shape_of(op.result) or not (is_tensor or number is not None):
        return None
    rank = len(shape_of(first))
    if name == "mul" and dtype.is_float:
        if number is not None:
            return replace(own, factor=own.factor * number)
        return replace(own, scales=torch_ir.with_rank(other, rank)) if own.scales is None else None
    if name == "mul" or own.is_scaled or dtype_of(own.codes).is_float:
        return None
    if number is not None and number % 1 == 0:
        own = replace(own, offset=own.offset + int(number))
    elif is_tensor and own.zeros is None:
        limits = zero.range if (zero := integers(other, depth)) else (-math.inf, math.inf)
        own = replace(own, zeros=torch_ir.with_rank(other, rank), zero_limits=limits)
    else:
        return None
    return own if own.fits(dtype) or (dtype.bits >= 32 and math.isinf(own.range[0])) else None


def integers(value: Any, depth: int = _DEEPEST) -> Quantized | None:
    """Return a tensor as `quantized` does, if it holds whole numbers of a known range."""
    own = quantized(value, depth)
    return own if own and not own.is_scaled and math.isfinite(own.range[0]) else None


def _moved(op: ir.Operation, depth: int) -> Quantized | None:
    name = name_of(op)
    order = torch_ir.reordering(op)
    if not (order or name in RESHAPES or name in _SELECTING):
        return None
    if not (own := quantized(op.operands[0], depth)):
        return None
    old, new = shape_of(op.operands[0]), shape_of(op.results[0])
    moved: dict[str, Any] = {}
    for field in ("zeros", "scales"):
        if (tensor := getattr(own, field)) is None:
            continue
        if order:
            moved[field] = torch_ir.permute(tensor, order)
        elif math.prod(shape_of(tensor)) == 1:
            moved[field] = torch_ir.view(tensor, [1] * len(new))
        elif name in RESHAPES and (shape := _reshaped(shape_of(tensor), old, new)):
            moved[field] = torch_ir.view(tensor, shape)
        else:
            return None
    given, is_whole = list(op.operands)[1:], not dtype_of(own.codes).is_float
    # A maximum commutes only with a positive scale.
    if name == _MAX_POOL and not (is_whole and own.scales is None and own.factor > 0):
        return None
    if name == _PAD:
        has_code = own.zeros is None and own.limits[0] <= own.offset <= own.limits[1]
        if not (has_code and number_of(torch_ir.tensor_or_constant(given[1])) == 0):
            return None
        given[1] = torch_ir.constant(own.offset)
    if own.codes == op.operands[0]:
        return replace(own, codes=op.results[0], **moved)
    kinds = [torch_ir.with_shape(own.codes, new), *map(torch_ir.type_of, list(op.results)[1:])]
    attributes = {key: op.attributes[key] for key in op.attributes if key != torch_ir.SHAPES}
    codes, *_ = torch_ir.create(op.name, kinds, [own.codes, *given], attributes)
    return replace(own, codes=codes, **moved)


def _reshaped(own: tuple[int, ...], old: tuple[int, ...], new: tuple[int, ...]) -> list[int] | None:
    """Return the shape of a scale once its tensor goes from the shape `old` to `new`, or None."""
    has_blocks = any(size not in (1, whole) for size, whole in zip(own, old))
    if not has_blocks and (steps := Strided.dense(own).broadcast(len(own)).reshaped(old, new)):
        return [size if step else 1 for size, step in zip(new, steps.strides)]
    for axis in range(1, len(old)) if is_static(*old) else ():
        if own[axis] == 1 and new == (
            *old[: axis - 1],
            old[axis - 1] * old[axis],
            *old[axis + 1 :],
        ):
            return [*own[:axis], *own[axis + 1 :]]
    return None
