"""Elementwise ops, casts and constants become linalg ops, by our own formulas."""

from typing import Any

from iree.compiler import ir

from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.generics import Operands
from stridewise.passes.ir.terms import Term, computed_in, constant, index_type, position
from stridewise.passes.ir.torch_ir import dtype_of, shape_of
from stridewise.passes.ops.base import KERNEL_OPS
from stridewise.passes.ops.elementwise.reading import is_elementwise, term_of
from stridewise.passes.transforms.base import Compilation
from stridewise.passes.transforms.rewriting import Rewriting, Rules, give

rules = Rules()
# CUDA and HIP bind 16 tensors to a kernel, its results among them.
_MOST_FUSED_TENSORS = 12
_NOT_FUSED = ("aten.cat", "util.optimization_barrier")


class LowerElementwise(Rewriting):
    """IREE's formulas lose NaNs, read unsigned as signed, and take integers through floats."""

    rules = rules

    def apply(self, module: ir.Operation, compilation: Compilation) -> None:
        super().apply(module, compilation)
        _limit_fusion(module)
        for op in filter(is_elementwise, torch_ir.operations(module)):
            with torch_ir.before(op):
                tensors = Operands()
                term = term_of(op, tensors.read)
                same = (
                    term.op == "operand"
                    and (value := tensors.values[term.number]).type == op.result.type
                )
                op.result.replace_all_uses_with(
                    value if same else tensors.tabulate(term, shape_of(op.result))
                )
        torch_ir.erase_dead_ops(module)


def _limit_fusion(module: ir.Operation) -> None:
    """IREE would fuse a sum of any number of tensors into a kernel that no driver loads."""
    sources: dict[ir.Value, set[ir.Value]] = {}
    for op in torch_ir.operations(module):
        if torch_ir.name_of(op) in (*KERNEL_OPS, *_NOT_FUSED):
            continue
        read = [sources.get(v, {v}) if "tensor" in str(v.type) else set() for v in op.operands]
        while is_elementwise(op) and len(set().union(*read)) > _MOST_FUSED_TENSORS:
            place = read.index(max(read, key=len))
            with torch_ir.before(op):
                stored = torch_ir.to_builtin(value := op.operands[place])
                stored = ir.Operation.create("util.optimization_barrier", [stored.type], [stored])
                op.operands[place] = torch_ir.from_builtin(stored.result, value.type)
            read[place] = {op.operands[place]}
        if (together := set().union(*read)) or torch_ir.name_of(op) != torch_ir.LITERAL:
            sources |= dict.fromkeys(op.results, together)


def _tabulated(op: ir.Operation, term: Term, tensors: Operands | None = None) -> None:
    give(
        op.result,
        (tensors or Operands()).tabulate(term.to(dtype_of(op.result)), shape_of(op.result)),
    )


@rules("full", "full_like", "fill.Scalar")
def _full(op: ir.Operation, _: object, number: float, *options: object) -> None:
    _tabulated(op, constant(number, dtype_of(op.result)))


@rules("scalar_tensor")
def _scalar(op: ir.Operation, number: float, *options: object) -> None:
    _full(op, None, number)


@rules("empty.memory_format", "empty_strided", "empty_permuted")
def _empty(op: ir.Operation, *options: object) -> None:
    _full(op, None, 0)


@rules("arange.start_step")
def _range(op: ir.Operation, start: float, _: float, step: float, *options: object) -> None:
    dtype = computed_in(dtype_of(op.result))
    _tabulated(op, position(0, index_type(shape_of(op.result)[0])).to(dtype) * step + start)


@rules("copy")
def _copy(op: ir.Operation, _: ir.Value, source: Any, blocking: bool) -> None:
    tensors = Operands()
    _tabulated(
        op,
        tensors.read(source)
        if isinstance(source, ir.Value)
        else constant(source, dtype_of(op.result)),
        tensors,
    )


@rules("cat")
def _of_one_type(op: ir.Operation, parts: list[ir.Value], axis: int) -> None:
    """torch promotes the parts, and passes over an empty one of any rank."""
    wanted = [
        torch_ir.convert(part, dtype_of(op.result)) for part in parts if 0 not in shape_of(part)
    ]
    if not wanted:
        _full(op, None, 0)
    elif wanted != parts:
        op.operands[0] = torch_ir.emit(torch_ir.LIST, op.operands[0].type, *wanted)
