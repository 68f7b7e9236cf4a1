"""Elementwise ops before and after a fold join it: casts, squares, scales and activations."""

from dataclasses import replace

from iree.compiler import ir

from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.terms import Term, substituted, walk
from stridewise.passes.ir.torch_ir import depending_on_arguments, shape_of
from stridewise.passes.ops.base import KERNEL_OPS
from stridewise.passes.ops.elementwise.reading import CASTS, arguments_of, is_elementwise, term_of
from stridewise.passes.ops.folds.op import FoldOp
from stridewise.passes.ops.folds.problem import levels, without_spreads
from stridewise.passes.ops.maps.op import Operands
from stridewise.passes.transforms.base import Compilation, Pass

_MOST_TENSORS, _MOST_TERMS = 10, 120
# In each pass over the elements an operand is computed again.
_MOST_TERMS_REPEATED = 8
_DEEPEST_MOVE = 6


class FuseFolds(Pass):
    """Runs once layouts are settled, and after the products have taken their epilogues."""

    def apply(self, module: ir.Operation, compilation: Compilation) -> None:
        computed = depending_on_arguments(module)
        weights = {v for op in torch_ir.operations(module) for v in op.results if v not in computed}
        for op in torch_ir.find(module, FoldOp.name):
            if weights.isdisjoint(op.results):
                _Fusion(op, weights).run()
        torch_ir.erase_dead_ops(module)


class _Fusion:
    def __init__(self, op: ir.Operation, weights: set[ir.Value]) -> None:
        self._op, self._fold, self._weights = op, FoldOp.read(op), weights
        self._tensors, self._inside = Operands(), {op}
        self._results = dict(zip(op.results, self._fold.terms))

    def run(self) -> None:
        fold, op = self._fold, self._op
        with torch_ir.before(op):
            read = (term for term in walk(fold.terms) if term.op == "operand")
            terms = substituted(
                fold.terms, {term: self._produced(fold.operands[term.number]) for term in read}
            )
            self._results = dict(zip(op.results, terms))
            while any(map(self._take, self._readers())):
                pass
            if len(self._inside) == 1 and self._tensors.values == [
                fold.operands[t.number] for t in walk(fold.terms) if t.op == "operand"
            ]:
                return
            kept = [
                v
                for v in self._results
                if any(use.owner.operation not in self._inside for use in v.uses)
            ]
            if not kept:
                return
            terms = tuple(self._results[value] for value in kept)
            fused = replace(
                fold,
                operands=tuple(self._tensors.values),
                terms=terms,
                results=tuple(map(shape_of, kept)),
            )
            for old, new in zip(kept, fused.emit_all()):
                old.replace_all_uses_with(new)

    def _produced(self, value: ir.Value) -> Term:
        """What depends on weights alone stays apart, since it runs once, at load."""
        op = None if isinstance(value.owner, ir.Block) else value.owner.operation
        if (
            op
            and is_elementwise(op)
            and value not in self._weights
            and len(self._tensors.values) < _MOST_TENSORS // 2
        ):
            readers = {use.owner.operation for use in value.uses}
            steps = len(walk([term_of(op, Operands().read)]))
            cheap = steps <= (_MOST_TERMS_REPEATED if self._passes > 1 else _MOST_TERMS // 3)
            widens = (
                torch_ir.name_of(op) in CASTS
                and torch_ir.holds_floats(op.operands[0])
                and torch_ir.dtype_of(value) == "float32"
            )
            if widens or (cheap and len(readers) == 1 and shape_of(value) == self._fold.shape):
                return term_of(op, self._produced)
        return self._tensors.read(torch_ir.with_rank(value, len(self._fold.shape)))

    @property
    def _passes(self) -> int:
        return len(levels(without_spreads(self._fold.terms))) + (
            self._fold.shape in self._fold.results
        )

    def _readers(self) -> list[ir.Operation]:
        users = (use.owner.operation for value in self._results for use in value.uses)
        return [op for op in dict.fromkeys(users) if op not in self._inside and is_elementwise(op)]

    def _take(self, op: ir.Operation) -> bool:
        shape, tensors = (
            shape_of(op.result),
            [v for v in arguments_of(op) if isinstance(v, ir.Value)],
        )
        others = [value for value in tensors if value not in self._results]
        fits = shape == self._fold.shape or all(
            shape_of(v) == shape for v in tensors if v in self._results
        )
        room = len(self._tensors.values) + len(others) + len(self._fold.terms) < _MOST_TENSORS
        if not (fits and room) or len(walk(self._results.values())) > _MOST_TERMS:
            return False
        if not all(self._brought_ahead(value, _DEEPEST_MOVE) for value in others):
            return False
        self._results[op.result] = term_of(
            op, lambda v: self._results[v] if v in self._results else self._produced(v)
        )
        self._inside.add(op)
        return True

    def _brought_ahead(self, value: ir.Value, depth: int) -> bool:
        """Whether it is there before the fold, or can be moved there."""
        if isinstance(value.owner, ir.Block) or (op := value.owner.operation).is_before_in_block(
            self._op
        ):
            return True
        if (
            op in self._inside
            or not depth
            or torch_ir.name_of(op) in KERNEL_OPS
            or not op.name.startswith("torch.")
        ):
            return False
        if movable := all(self._brought_ahead(each, depth - 1) for each in op.operands):
            op.move_before(self._op)
        return movable
