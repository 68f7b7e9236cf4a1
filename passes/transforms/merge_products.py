"""Merge linear layers that share an input, such as Q, K and V, into one matmul."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from iree.compiler import ir

from stridewise.core.sizes import at_most
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.locations import shared_location
from stridewise.passes.kernels.attention import AttentionOp
from stridewise.passes.kernels.elementwise.reading import is_elementwise
from stridewise.passes.kernels.gemm.op import MatmulOp
from stridewise.passes.transforms import view_ops
from stridewise.passes.transforms.base import Compilation, Pass

# On a GPU it pays only where launches are short, as in decoding.
_FEW_ROWS = 7
_READING_PARTS = AttentionOp.name, torch_ir.LIST, "aten.index_put", "aten.slice_scatter"


class MergeProducts(Pass):
    """Concatenates the weights of matmuls on one input, and slices the merged result.

    It applies only where the weights are joined at load, and each reader takes its slice in place.
    """

    is_optional = True

    def apply(self, module: ir.Operation, compilation: Compilation) -> None:
        groups: defaultdict[Hashable, list[ir.Operation]] = defaultdict(list)
        for op in torch_ir.find(module, MatmulOp.name):
            matmul = MatmulOp.read(op)
            pays = compilation.target.packs_weights or at_most(matmul.shape[0], _FEW_ROWS)
            if pays and _can_join(matmul) and _is_read_in_place(op.result):
                rows, *weights = matmul.operands
                kinds = tuple(map(torch_ir.dtype_of, weights))
                settings = matmul.layouts, matmul.epilogue, matmul.formula, kinds
                source = torch_ir.without_views(rows, view_ops.RESHAPES)
                groups[source, torch_ir.type_of(rows), settings].append(op)
        for ops in (group for group in groups.values() if len(group) > 1):
            with torch_ir.before(ops[0], shared_location([op.location for op in ops])):
                _merge(ops)


def _can_join(matmul: MatmulOp) -> bool:
    _, weights, *extras = matmul.operands
    row = matmul.layouts[-1]((1, matmul.shape[-1])) if len(matmul.shape) == 2 else None
    by_column = row and all(torch_ir.shape_of(extra) == row for extra in extras)
    return bool(by_column) and all(map(torch_ir.is_frozen, (weights, *extras)))


def _is_read_in_place(value: ir.Value) -> bool:
    def takes_part(user: ir.Operation) -> bool:
        if torch_ir.name_of(user) in (*view_ops.RESHAPES, *view_ops.VIEWS):
            return _is_read_in_place(user.result)
        return torch_ir.name_of(user) in _READING_PARTS or is_elementwise(user)

    return all(takes_part(use.owner.operation) for use in value.uses)


def _merge(ops: Sequence[ir.Operation]) -> None:
    first, *_ = matmuls = list(map(MatmulOp.read, ops))
    columns = zip(*(matmul.operands for matmul in matmuls))
    axes = [layout.axes.index(1) for layout in first.layouts]
    joined = [_joined(parts, axis, ops[0]) for parts, axis in [*zip(columns, axes)][1:]]
    shape = first.shape[0], sum(matmul.shape[1] for matmul in matmuls)
    whole, start = replace(first, operands=(first.operands[0], *joined), shape=shape).emit(), 0
    for op, matmul in zip(ops, matmuls):
        kind, end = torch_ir.type_of(op.result), start + matmul.shape[1]
        part = torch_ir.emit("aten.slice.Tensor", kind, whole, axes[-1], start, end, 1)
        op.result.replace_all_uses_with(part)
        start = end


def _joined(parts: Sequence[ir.Value], axis: int, first: ir.Operation) -> ir.Value:
    torch_ir.hoist(parts, first)
    shape = list(torch_ir.shape_of(parts[0]))
    shape[axis] = sum(torch_ir.shape_of(part)[axis] for part in parts)
    listed = torch_ir.emit(torch_ir.LIST, ir.Type.parse("!torch.list<vtensor>"), *parts)
    return torch_ir.emit("aten.cat", torch_ir.with_shape(parts[0], shape), listed, axis)
