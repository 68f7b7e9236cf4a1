"""The torch ops that work in any memory order, and how to restate each in another."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from iree.compiler import ir

from stridewise.passes.ir import torch_ir
from stridewise.passes.signatures.permutation import Permutation

_CAT, _PAD = "aten.cat", "aten.constant_pad_nd"
_ELEMENTWISE = frozenset(
    """
    _to_copy abs add bitwise_and bitwise_not bitwise_or ceil clamp clamp_max clamp_min cos div elu
    eq erf exp expm1 floor full_like ge gelu gelu_backward gt hardsigmoid hardswish hardtanh isnan
    le leaky_relu log log1p logical_and logical_not logical_or lt masked_fill maximum minimum mish
    mul ne neg pow reciprocal relu relu6 round rsqrt rsub sigmoid sign silu sin softplus sqrt sub
    tanh threshold threshold_backward to where
    """.split()  # noqa: SIM905
)
# The second operand of these names axes. The value is the position of `keepdim`, if there is one.
_WITH_AXES = {
    "aten.sum.dim_IntList": 2,
    "aten.mean.dim": 2,
    "aten.amax": 2,
    "aten.amin": 2,
    "aten.var.correction": 3,
    "aten.var_mean.correction": 3,
    "aten._softmax": None,
    "aten._log_softmax": None,
    "aten.flip": None,
    "aten.slice.Tensor": None,
    _CAT: None,
}


def tensor_operands(op: ir.Operation) -> list[ir.Value]:
    if torch_ir.name_of(op) == _CAT and (parts := torch_ir.producer(op.operands[0], torch_ir.LIST)):
        return list(parts.operands)
    return [value for value in op.operands if torch_ir.is_tensor(value)]


def takes_any_order(op: ir.Operation) -> bool:
    name, tensors = torch_ir.name_of(op), tensor_operands(op)
    if not tensors or not all(map(torch_ir.is_tensor, (*tensors, *op.results))):
        return False
    if name in (_PAD, *_WITH_AXES):
        with suppress(torch_ir.NotConstantError):
            ranks = {len(torch_ir.shape_of(value)) for value in tensors}
            if len(ranks) == 1 and ranks != {0}:
                _kept_axes(op)
                return torch_ir.constant_of(op.operands[1]) not in (None, [])
        return False
    static = all(torch_ir.is_tensor(v) or "tensor" not in str(v.type) for v in op.operands)
    dialect, stem, *_ = (*name.split("."), "")
    return static and dialect == "aten" and stem in _ELEMENTWISE


def rank_of(op: ir.Operation) -> int:
    return max(len(torch_ir.shape_of(value)) for value in tensor_operands(op))


def _kept_axes(op: ir.Operation) -> list[int]:
    keepdim, rank = _WITH_AXES.get(torch_ir.name_of(op)), rank_of(op)
    if keepdim is None or torch_ir.constant_of(op.operands[keepdim]):
        return list(range(rank))
    summed = {axis % rank for axis in torch_ir.constant_of(op.operands[1]) or ()}
    return [axis for axis in range(rank) if axis not in summed]


def restate(
    op: ir.Operation, layout: Permutation, tensors: Sequence[ir.Value]
) -> tuple[list[ir.Value], Permutation]:
    """`op` on `tensors`, which are its own in `layout`. Returns its results and their layout."""
    name, remaining, kept = torch_ir.name_of(op), list(tensors), _kept_axes(op)
    operands: list[Any] = [remaining.pop(0) if torch_ir.is_tensor(v) else v for v in op.operands]
    if name == _CAT:
        operands[0] = torch_ir.emit(torch_ir.LIST, op.operands[0].type, *tensors)
    if name == _PAD:
        sides = layout(torch_ir.pad_sides(op))
        operands[1] = [side for pair in reversed(sides) for side in pair]
    elif name in _WITH_AXES:
        axes, position = torch_ir.constant_of(op.operands[1]), layout.inverse()
        operands[1] = position[axes] if isinstance(axes, int) else sorted(position[a] for a in axes)
    order = Permutation(kept.index(axis) for axis in layout if axis in kept)
    kinds = [torch_ir.with_shape(value, order(torch_ir.shape_of(value))) for value in op.results]
    values = [v if isinstance(v, ir.Value) else torch_ir.constant(v) for v in operands]
    attributes = {key: op.attributes[key] for key in op.attributes}
    return list(ir.Operation.create(op.name, kinds, values, attributes).results), order
