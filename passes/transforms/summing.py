"""Finds the reductions behind a GEMM whose first stages that GEMM's epilogue can do."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from iree.compiler import ir

from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.launch import KernelLibrary, reshaped
from stridewise.passes.ir.terms import Term
from stridewise.passes.ir.torch_ir import name_of, without_views
from stridewise.passes.kernels.gemm.column_sums import ColumnSums, SumsColumns, with_first_stage
from stridewise.passes.kernels.op import KERNEL_OPS
from stridewise.passes.kernels.reduction.op import ReductionOp


class Summing(NamedTuple):
    """A GEMM that also does the first stages of reductions, and what more it has to read."""

    sums: ColumnSums
    blocks: int
    extras: list[ir.Value]
    # Each reduction op's partial results, by its first result.
    stages: dict[ir.Value, list[Term]]

    def begun(self, partials: Sequence[ir.Value]) -> dict[ir.Value, "Begun"]:
        """Share out the tensors that the GEMM has written beside its result."""
        made = dict(zip(self.sums.terms, partials))
        return {key: Begun(self.blocks, [made[t] for t in own]) for key, own in self.stages.items()}


class Begun(NamedTuple):
    """The partial results of a reduction, from so many blocks of rows."""

    blocks: int
    partials: Sequence[ir.Value]

    def finish(
        self, library: KernelLibrary, generator: Any, problem: Any, operands: Sequence[ir.Value]
    ) -> list[ir.Value]:
        """Emit the reduction's remaining stages, and return its results."""
        rows, columns = (merged := problem.merged()).shape
        given = [*operands, *self.partials]
        results = generator.finish(library, merged, (rows, 1), (self.blocks, columns), given)
        return list(map(reshaped, results, problem.results))


def summing_for(
    op: ir.Operation, generator: Any, problem: Any, schedule: Any, most_bindings: int
) -> Summing | None:
    """Return the reductions that a GEMM can begin, with their operands moved before it."""
    if not isinstance(generator, SumsColumns):
        return None
    found = Summing(ColumnSums(problem, ()), 0, [], {})
    for fold in _folds(op.result):
        merged, given = ReductionOp.read(fold).problem().merged(), list(op.operands)[2:]
        tensors = [without_views(value) for value in (op.result, *given, *found.extras)]
        sizes = [spec.elements for spec in (problem.result, *found.sums.gemm.extras)]
        known = {
            at: tensors.index(root)
            for at, value in enumerate(fold.operands)
            if (root := without_views(value)) in tensors
            if sizes[tensors.index(root)] == sizes[0] == merged.operands[at].elements
        }
        if not (more := with_first_stage(found.sums, merged, known)):
            continue
        sums, terms, extras = more[0], more[1], [fold.operands[at] for at in more[2]]
        is_ready = not any(
            name_of(each) in KERNEL_OPS for each in torch_ir.needed_after(extras, op)
        )
        fits = len(sums.gemm.operands) + 1 + len(sums.terms) <= most_bindings
        if is_ready and fits and (blocks := generator.row_blocks(sums, schedule)):
            torch_ir.hoist(extras, op)
            stages = found.stages | {fold.results[0]: terms}
            found = Summing(sums, blocks, found.extras + extras, stages)
    return found if found.stages else None


def _folds(value: ir.Value) -> Iterator[ir.Operation]:
    for user in [use.owner.operation for use in value.uses]:
        if name_of(user) == "aten.view":
            yield from _folds(user.result)
        elif name_of(user) == ReductionOp.name:
            yield user
