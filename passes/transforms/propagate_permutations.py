"""Rewrite a function on tensors in memory order, so that permutes cancel or are absorbed."""

from dataclasses import dataclass, replace

from iree.compiler import ir

from stridewise.core.permutation import Permutation
from stridewise.passes.ir import torch_ir
from stridewise.passes.kernels.op import read_kernel_op
from stridewise.passes.kernels.stencil import StencilOp
from stridewise.passes.transforms import layout_rules
from stridewise.passes.transforms.base import Compilation, Pass
from stridewise.passes.transforms.layout_choice import choose_layouts


class PropagatePermutations(Pass):
    """Stores each tensor in the order that `choose_layouts` picks for it.

    Any choice gives the right answer, because a permute is emitted wherever two orders differ.
    """

    is_optional = True

    def apply(self, module: ir.Operation, compilation: Compilation) -> None:
        for function in torch_ir.functions(module):
            rewriter = _Rewriter(choose_layouts(function), compilation.backend.coalesces)
            for op in [op.operation for op in torch_ir.body_of(function)]:
                with torch_ir.before(op):
                    rewriter.visit(op)


@dataclass(frozen=True)
class _Stored:
    """Where a tensor is stored: `value` holds its elements, with its axes in the order `layout`."""

    value: ir.Value
    layout: Permutation


class _Rewriter:
    def __init__(self, chosen: dict[ir.Value, Permutation], coalesces: bool) -> None:
        self._chosen, self._coalesces = chosen, coalesces
        self._stored: dict[ir.Value, _Stored] = {}
        self._copies: dict[tuple[ir.Value, Permutation], ir.Value] = {}

    def visit(self, op: ir.Operation) -> None:
        if order := torch_ir.reordering(op):
            source = self._find(op.operands[0])
            self._stored[op.result] = _Stored(source.value, source.layout * order.inverse())
        elif layout_rules.has_layouts(op):
            self._absorb(op)
        elif layout_rules.takes_any_order(op):
            self._restate(op)
        else:
            for position, value in enumerate(op.operands):
                if value in self._stored:
                    op.operands[position] = self._in_order(value, _logical(value))
                    # A list is visited before the concatenation that reads it.
                    self._stored.setdefault(op.operands[position], self._stored[value])

    def _find(self, value: ir.Value) -> _Stored:
        return self._stored.get(value) or _Stored(value, _logical(value))

    def _layout_for(self, value: ir.Value) -> Permutation:
        return self._chosen.get(value) or _logical(value)

    def _absorb(self, op: ir.Operation) -> None:
        kernel, layout = read_kernel_op(op), self._layout_for(op.result)
        stored = [self._find(value) for value in op.operands]
        if self._coalesces and isinstance(kernel, StencilOp):
            stored = [_Stored(self._in_order(value, layout), layout) for value in op.operands]
        orders = (*(each.layout for each in stored), layout)
        layouts = tuple(order * own for order, own in zip(orders, kernel.layouts))
        operands = tuple(each.value for each in stored)
        result = replace(kernel, operands=operands, layouts=layouts).emit()
        self._stored[op.result] = _Stored(result, layout)

    def _restate(self, op: ir.Operation) -> None:
        layout = self._layout_for(op.results[0])
        tensors = [self._in_order(value, layout) for value in layout_rules.tensor_operands(op)]
        results = layout_rules.restate(op, layout, tensors)
        self._stored |= {old: _Stored(new, layout) for old, new in zip(op.results, results)}

    def _in_order(self, value: ir.Value, wanted: Permutation) -> ir.Value:
        """Return a tensor in the order `wanted`, and emit a copy only if that needs one.

        A tensor of a lower rank gains leading axes, as in broadcasting.
        """
        stored, shape = self._find(value), torch_ir.shape_of(value)
        if not shape:
            return stored.value
        added = len(wanted) - len(shape)
        order = Permutation(axis - added for axis in wanted if axis >= added)
        moved = stored.value
        if not stored.layout.same_layout(order, shape):
            key = (stored.value, order * stored.layout.inverse())
            moved = self._copies[key] = self._copies.get(key) or torch_ir.permute(*key)
        return torch_ir.view(moved, wanted((1,) * added + shape))


def _logical(value: ir.Value) -> Permutation:
    return Permutation.identity(len(torch_ir.shape_of(value)))
