"""Says which ops work in any memory order, and rewrites them in another."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from iree.compiler import ir

from stridewise.core.permutation import Permutation
from stridewise.passes.ir import torch_ir
from stridewise.passes.kernels.elementwise.reading import NEAREST, is_elementwise
from stridewise.passes.kernels.op import KERNEL_OPS
from stridewise.passes.kernels.reduction.op import ReductionOp

_CAT, _PAD = "aten.cat", "aten.constant_pad_nd"
# The second operand of these ops is an axis, or a list of axes.
_WITH_AXES = ("aten.flip", "aten.slice.Tensor", _CAT)


def has_layouts(op: ir.Operation) -> bool:
    """Return whether this is a kernel op whose `layouts` a pass may choose."""
    kind = KERNEL_OPS.get(torch_ir.name_of(op))
    return kind is not None and not kind.has_one_order


def tensor_operands(op: ir.Operation) -> list[ir.Value]:
    """Return the tensors that an op reads, which for `cat` are the items of its list."""
    if torch_ir.name_of(op) == _CAT and (parts := torch_ir.producer(op.operands[0], torch_ir.LIST)):
        return list(parts.operands)
    return [value for value in op.operands if torch_ir.is_tensor(value)]


def takes_any_order(op: ir.Operation) -> bool:
    """Return whether `restate` can rewrite this op on permuted tensors."""
    if not (name := torch_ir.name_of(op)).startswith(
        ("aten.", "prims.", NEAREST, ReductionOp.name)
    ):
        return False
    tensors = tensor_operands(op)
    if not (tensors and len(op.results) and all(map(torch_ir.is_tensor, (*tensors, *op.results)))):
        return False
    if name in (_PAD, *_WITH_AXES):
        with suppress(torch_ir.NotConstantError):
            ranks = {len(torch_ir.shape_of(value)) for value in tensors}
            if len(ranks) == 1 and ranks != {0}:
                return torch_ir.constant_of(op.operands[1]) not in (None, [])
        return False
    if len(torch_ir.shape_of(op.results[0])) != rank_of(op):
        return False
    return name in (ReductionOp.name, "aten.full_like") or is_elementwise(op)


def rank_of(op: ir.Operation) -> int:
    """Return the highest rank among an op's tensor operands."""
    return max(len(torch_ir.shape_of(value)) for value in tensor_operands(op))


def restate(op: ir.Operation, layout: Permutation, tensors: Sequence[ir.Value]) -> list[ir.Value]:
    """Emit `op` again on `tensors`, its operands permuted by `layout`. The results are so too."""
    name, remaining = torch_ir.name_of(op), list(tensors)
    if name == ReductionOp.name:
        return ReductionOp.read(op).reordered(layout, tensors).emit_all()
    operands: list[Any] = [remaining.pop(0) if torch_ir.is_tensor(v) else v for v in op.operands]
    if name == _CAT:
        operands[0] = torch_ir.emit(torch_ir.LIST, op.operands[0].type, *tensors)
    if name == _PAD:
        sides = layout(torch_ir.pad_sides(op))
        operands[1] = [side for pair in reversed(sides) for side in pair]
    elif name in _WITH_AXES:
        axes, position = torch_ir.constant_of(op.operands[1]), layout.inverse()
        operands[1] = position[axes] if isinstance(axes, int) else sorted(position[a] for a in axes)
    kinds = [torch_ir.with_shape(value, layout(torch_ir.shape_of(value))) for value in op.results]
    values = [v if isinstance(v, ir.Value) else torch_ir.constant(v) for v in operands]
    attributes = {key: op.attributes[key] for key in op.attributes}
    return torch_ir.create(op.name, kinds, values, attributes)
