"""Fuse casts, squares, scales and activations into the reduction beside them."""

from dataclasses import replace

from iree.compiler import ir

from stridewise.core.dtypes import F32
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.terms import Term, substituted, walk
from stridewise.passes.ir.torch_ir import shape_of
from stridewise.passes.kernels.elementwise.reading import (
    arguments_of,
    is_elementwise,
    scalar_in,
    term_of,
)
from stridewise.passes.kernels.maps.op import Operands
from stridewise.passes.kernels.op import KERNEL_OPS
from stridewise.passes.kernels.reduction.op import ReductionOp, before_widening
from stridewise.passes.kernels.reduction.problem import expand_m2, levels
from stridewise.passes.transforms.rewriting import Context, Rewriting, Rules, require

# A batch norm has ten tensors by itself, and CUDA and HIP bind at most 16 to a kernel.
_MOST_TENSORS, _MOST_TERMS = 13, 120
# A fused producer is computed again in each pass over the elements, so it has to be cheap.
_MOST_TERMS_REPEATED = 8
_DEEPEST_HOIST = 6
rules = Rules()


class FuseFolds(Rewriting):
    """Fuses elementwise producers and consumers into each reduction op.

    It runs once layouts are settled, and after the GEMMs have taken their epilogues.
    """

    rules, is_optional = rules, True


@rules(ReductionOp.name, context=True)
def _fuse(context: Context, op: ir.Operation, *_: object) -> None:
    require(context.constants.isdisjoint(op.results))
    _Fusion(op, context.constants).run()


class _Fusion:
    def __init__(self, op: ir.Operation, weights: set[ir.Value]) -> None:
        self._op, self._reduction, self._weights = op, ReductionOp.read(op), weights
        self._tensors, self._inside = Operands(), {op}
        self._results = dict(zip(op.results, self._reduction.terms))

    def run(self) -> None:
        reduction = self._reduction
        read = {t: reduction.operands[t.number] for t in walk(reduction.terms) if t.op == "operand"}
        terms = substituted(
            reduction.terms, {t: self._produced(value) for t, value in read.items()}
        )
        self._results = dict(zip(self._op.results, terms))
        while any(map(self._take, self._readers())):
            pass
        require(len(self._inside) > 1 or self._tensors.values != [*read.values()])
        kept = {
            value: term
            for value, term in self._results.items()
            if any(use.owner.operation not in self._inside for use in value.uses)
        }
        require(kept)
        operands, shapes = tuple(self._tensors.values), tuple(map(shape_of, kept))
        fused = replace(reduction, operands=operands, terms=tuple(kept.values()), results=shapes)
        for old, new in zip(kept, fused.emit_all()):
            old.replace_all_uses_with(new)

    def _produced(self, value: ir.Value) -> Term:
        """Return the term for an operand, with its producer inlined where that pays.

        What depends on weights alone stays apart, since it runs once, at load.
        """
        if value not in self._weights and (narrow := before_widening(value)) != value:
            return self._produced(narrow).to(F32)
        op = None if isinstance(value.owner, ir.Block) else value.owner.operation
        has_room = len(self._tensors.values) < _MOST_TENSORS - len(self._reduction.terms) - 2
        if op and is_elementwise(op) and value not in self._weights and has_room:
            readers = {use.owner.operation for use in value.uses}
            steps = len(walk([term_of(op, Operands().read)]))
            cheap = steps <= (_MOST_TERMS_REPEATED if self._passes > 1 else _MOST_TERMS // 3)
            if cheap and len(readers) == 1 and shape_of(value) == self._reduction.shape:
                return term_of(op, self._produced)
        return self._tensors.read(torch_ir.with_rank(value, len(self._reduction.shape)))

    @property
    def _passes(self) -> int:
        reduction = self._reduction
        return len(levels(expand_m2(reduction.terms))) + (reduction.shape in reduction.results)

    def _readers(self) -> list[ir.Operation]:
        users = (use.owner.operation for value in self._results for use in value.uses)
        return [op for op in dict.fromkeys(users) if op not in self._inside and is_elementwise(op)]

    def _take(self, op: ir.Operation) -> bool:
        shape = shape_of(op.result)
        tensors = [v for v in arguments_of(op) if isinstance(v, ir.Value)]
        others = [v for v in tensors if v not in self._results and scalar_in(v) is None]
        inner = (value for value in tensors if value in self._results)
        fits = shape == self._reduction.shape or all(shape_of(value) == shape for value in inner)
        room = len(self._tensors.values) + len(others) + len(self._reduction.terms) < _MOST_TENSORS
        if not (fits and room) or len(walk(self._results.values())) > _MOST_TERMS:
            return False
        if not all(self._hoist(value, _DEEPEST_HOIST) for value in others):
            return False
        self._results[op.result] = term_of(
            op, lambda v: self._results[v] if v in self._results else self._produced(v)
        )
        self._inside.add(op)
        return True

    def _hoist(self, value: ir.Value, depth: int) -> bool:
        """Try to move a value's producers before the reduction, and return whether it is there."""
        if isinstance(value.owner, ir.Block) or value.owner.operation.is_before_in_block(self._op):
            return True
        op = value.owner.operation
        is_plain = op.name.startswith("torch.") and torch_ir.name_of(op) not in KERNEL_OPS
        if op in self._inside or not depth or not is_plain:
            return False
        if movable := all(self._hoist(each, depth - 1) for each in op.operands):
            op.move_before(self._op)
        return movable
