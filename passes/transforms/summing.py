"""Finds the reductions over columns whose first stage an earlier kernel can do on its way."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from iree.compiler import ir

from stridewise.core.dtypes import F32, KERNEL_FLOATS
from stridewise.core.sizes import symbols_in
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.launch import KernelLibrary, reshaped
from stridewise.passes.ir.terms import Term, operand, substituted, walk
from stridewise.passes.ir.torch_ir import name_of, without_views
from stridewise.passes.kernels.column_sums import ColumnSums, SumsColumns
from stridewise.passes.kernels.op import KERNEL_OPS
from stridewise.passes.kernels.reduction.generator import partials_of
from stridewise.passes.kernels.reduction.op import ReductionOp
from stridewise.passes.kernels.reduction.problem import M2, levels


class Summing(NamedTuple):
    """An op that also does the first stages of reductions, and what more it has to read."""

    sums: ColumnSums
    columns: int
    extras: list[ir.Value]
    # Each reduction op's partial results, by its first result.
    stages: dict[ir.Value, list[Term]]
    blocks: int = 0

    def begun(self, partials: Sequence[ir.Value]) -> dict[ir.Value, "Begun"]:
        """Share out the tensors that the op has written beside its results."""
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
    """Return the reductions that an op can begin, with their operands moved before it."""
    if not isinstance(generator, SumsColumns) or symbols_in(problem):
        return None
    found, shared = Summing(ColumnSums(problem), 0, [], {}), [op.results[0]]
    if name_of(op) == ReductionOp.name:
        shared += map(without_views, op.operands)
    size = _elements(op.results[0])
    for fold in (fold for value in shared if _elements(value) == size for fold in _folds(value)):
        if op.is_before_in_block(fold) and fold.results[0] not in found.stages:
            more = _with_first_stage(found, op, fold)
            own = len(op.operands) + len(op.results)
            if more and own + len(more.extras) + len(more.sums.terms) <= most_bindings:
                blocks = generator.row_blocks(more.sums, schedule, more.columns)
                found = more._replace(blocks=blocks) if blocks else found
    torch_ir.hoist(found.extras, op)
    return found if found.stages else None


def _with_first_stage(found: Summing, op: ir.Operation, fold: ir.Operation) -> Summing | None:
    """Add a reduction's first stage, or return None unless it sums the same columns."""
    merged = ReductionOp.read(fold).problem().merged()
    if symbols_in(merged) or merged.scans or not levels(merged.terms):
        return None
    terms = partials_of(merged)[0]
    read = [term for term in walk(terms) if term.op in ("operand", "position")]
    is_plain = all(t.op in ("sum", M2, "count") and t.dtype == F32 for t in terms) and all(
        t.op == "operand" and t.dtype in KERNEL_FLOATS for t in read
    )
    if not is_plain or len(merged.shape) != 2 or merged.spans != (merged.shape[0], 1):
        return None
    if found.columns not in (0, merged.shape[1]):
        return None
    extras, added, numbers = list(found.extras), list(found.sums.added), {}
    for term in read:
        value, spec = fold.operands[term.number], merged.operands[term.number]
        tensors = op.results[0], *op.operands, *extras
        # Only a tensor of full size is sure to line up. A GEMM's own two operands never do.
        apart = () if name_of(op) == ReductionOp.name else (1, 2)
        known = {without_views(each): n for n, each in enumerate(tensors) if n not in apart}
        if spec.shape == merged.shape and without_views(value) in known:
            numbers[term] = operand(known[without_views(value)], term.dtype)
        else:
            numbers[term] = operand(len(tensors), term.dtype)
            extras.append(value)
            added.append(spec)
    if any(name_of(each) in KERNEL_OPS for each in torch_ir.needed_after(extras, op)):
        return None
    own = list(substituted(terms, numbers))
    sums = ColumnSums(
        found.sums.problem, tuple(added), tuple(dict.fromkeys((*found.sums.terms, *own)))
    )
    return Summing(sums, merged.shape[1], extras, found.stages | {fold.results[0]: own})


def _elements(value: ir.Value) -> int:
    return math.prod(torch_ir.shape_of(value))


def _folds(value: ir.Value) -> Iterator[ir.Operation]:
    for user in [use.owner.operation for use in value.uses]:
        if name_of(user) == "aten.view":
            yield from _folds(user.result)
        elif name_of(user) == ReductionOp.name:
            yield user
