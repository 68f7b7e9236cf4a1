"""Large copies that IREE does badly become ops of ours, where the backend has kernels for them."""

import math
from contextlib import suppress

from iree.compiler import ir

from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.torch_ir import shape_of
from stridewise.passes.ops.base import KernelOp, is_stored
from stridewise.passes.ops.elementwise.reading import is_elementwise
from stridewise.passes.ops.lookups import LookupOp
from stridewise.passes.ops.splicing import SpliceOp
from stridewise.passes.ops.transposing import TransposeOp
from stridewise.passes.signatures.permutation import Permutation
from stridewise.passes.transforms.base import Compilation, Pass
from stridewise.passes.transforms.lower_indexing import indexing_of

# Below these, IREE does better by fusing the copy into its neighbour.
_FEWEST_ELEMENTS, _SHORTEST_SIDE = 2**14, 8
_MOST_PARTS = 12


class NormalizeCopies(Pass):
    """IREE's transposes take several times as long on a CPU. On a GPU its copies waste sectors."""

    def apply(self, module: ir.Operation, compilation: Compilation) -> None:
        computed = torch_ir.depending_on_arguments(module)
        for op in torch_ir.find(module, *_READERS):
            if op.result in computed and torch_ir.holds_floats(op.result):
                with suppress(torch_ir.NotConstantError), torch_ir.before(op):
                    large = math.prod(shape_of(op.result)) >= _FEWEST_ELEMENTS
                    kernel = large and _READERS[torch_ir.name_of(op)](op)
                    if kernel and any(compilation.backend.serving(kernel.problem())):
                        torch_ir.replace(op, kernel.emit())
        torch_ir.erase_dead_ops(module)


def _transpose(op: ir.Operation) -> KernelOp | None:
    if not (order := torch_ir.reordering(op)):
        return None
    source, layouts = op.operands[0], (Permutation.identity(len(order)), order)
    kernel = TransposeOp(operands=(source,), layouts=layouts, shape=shape_of(source))
    problem = kernel.problem()
    long = all(side == 1 or side >= _SHORTEST_SIDE for side in problem.sides)
    return kernel if long and len(problem.axes) > 1 else None


def _splice(op: ir.Operation, parts: list[ir.Value], axis: int, start: int = 0) -> KernelOp | None:
    """Where there is one row, IREE reads or writes the parts in place."""
    shape = shape_of(op.result)
    axis %= len(shape)
    alike = all(
        torch_ir.holds_floats(part)
        and (torch_ir.dtype_of(part), len(shape_of(part)))
        == (torch_ir.dtype_of(op.result), len(shape))
        for part in parts
    )
    if not alike or len(parts) > _MOST_PARTS or math.prod(shape[:axis]) == 1:
        return None
    lengths = tuple(min(shape_of(part)[axis], shape[axis]) for part in parts)
    return SpliceOp.in_logical_order(
        op.result, *parts, axis=axis, starts=(start,) * len(parts), lengths=lengths
    )


def _is_computed(value: ir.Value) -> bool:
    return not is_stored(value) and is_elementwise(value.owner.operation)


def _concatenation(op: ir.Operation) -> KernelOp | None:
    """IREE writes a part that it computes straight into the whole."""
    parts, axis = map(torch_ir.tensor_or_constant, op.operands)
    return _splice(op, parts, axis) if not all(map(_is_computed, parts)) else None


def _slice(op: ir.Operation) -> KernelOp | None:
    """IREE's elementwise kernels read a slice where it lies."""
    source, axis, start, _, step = map(torch_ir.tensor_or_constant, op.operands)
    users = (use.owner.operation for use in op.result.uses)
    if step != 1 or source.type == op.result.type or all(map(is_elementwise, users)):
        return None
    return _splice(op, [source], axis, range(shape_of(source)[axis])[start:].start)


def _lookup(op: ir.Operation) -> KernelOp | None:
    how, table = indexing_of(op), op.operands[0]
    if (
        not how
        or [*how.indices] != [0]
        or 0 in how.shape
        or math.prod(how.shape[1:]) < _SHORTEST_SIDE
    ):
        return None
    index = torch_ir.with_rank(how.indices[0], max(len(shape_of(how.indices[0])), 1))
    return LookupOp.in_logical_order(op.result, table, index, wraps=int(how.wraps))


_READERS = {"aten.permute": _transpose, "aten.cat": _concatenation, "aten.slice.Tensor": _slice}
_READERS |= dict.fromkeys(("aten.embedding", "aten.index_select", "aten.index.Tensor"), _lookup)
