"""Rewrite linear layers and other matmuls as `stridewise.matmul`."""

from typing import Any

from iree.compiler import ir

from stridewise.core.permutation import Permutation
from stridewise.passes.ir import torch_ir
from stridewise.passes.kernels.gemm.op import MatmulOp
from stridewise.passes.kernels.recurrence import RecurrenceOp
from stridewise.passes.transforms.rewriting import Rewriting, Rules, give, require

rules = Rules()
MATMULS = "mm", "bmm", "addmm"


class NormalizeMatmuls(Rewriting):
    """Rewrites `mm`, `bmm` and `addmm` of f32, f16 and bf16.

    Matmuls of f64 or integers, and empty ones, are left to `normalize-reductions`.
    """

    rules, is_optional = rules, True


@rules(*MATMULS)
def _rewrite(op: ir.Operation, *given: Any) -> None:
    require(all(map(torch_ir.holds_floats, (*given[:3], op.result))))
    torch_ir.replace(op, torch_ir.view(matmul_of(op, *given).emit(), torch_ir.shape_of(op.result)))


def matmul_of(op: ir.Operation, *given: Any) -> MatmulOp:
    """Return one of ATen's matmuls as ours, with any addend in its epilogue."""
    *addends, left, right = given[:3]
    operands = [left, right]
    require(all(scale == 1 for scale in given[3:]))
    shape = whole = torch_ir.shape_of(op.result)
    if len(whole) == 3 and (matrix := _repeated_matrix(operands[1])):
        shape = whole[0] * whole[1], whole[2]
        operands = [torch_ir.view(operands[0], (shape[0], torch_ir.shape_of(matrix)[0])), matrix]
    operands += [torch_ir.with_rank(addend, 2) for addend in addends]
    layouts = (Permutation.identity(len(shape)),) * (len(operands) + 1)
    epilogue = ("add",) * len(addends)
    return MatmulOp(operands=tuple(operands), layouts=layouts, shape=shape, epilogue=epilogue)


def _repeated_matrix(batch: ir.Value) -> ir.Value | None:
    """Return the one matrix that a batch repeats, or None.

    torch repeats a linear layer's weights over an input that it cannot flatten in place.
    """
    size = torch_ir.shape_of(batch)[-2:]
    while op := torch_ir.producer(batch, "aten.view", "aten.expand", "aten.clone"):
        batch = op.operands[0]
        if not torch_ir.is_tensor(batch) or torch_ir.shape_of(batch)[-2:] != size:
            return None
    return batch if torch_ir.shape_of(batch) == size else None


@rules("stridewise.recur")
def _recur(op: ir.Operation, *given: Any) -> None:
    give(op.result, RecurrenceOp(operands=given[:4], cell=given[4]).emit_all()[0])
