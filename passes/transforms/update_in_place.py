"""Write the new values of state into the tensors that hold the old ones."""

from dataclasses import replace

from iree.compiler import ir

from stridewise.core.dtypes import I32
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.modules import checks_in, graph_of
from stridewise.passes.ir.terms import Term, constant, operand, substituted, walk, where
from stridewise.passes.ir.torch_ir import name_of, shape_of, without_views
from stridewise.passes.kernels.maps.op import Formula, MapOp, Read
from stridewise.passes.kernels.maps.problem import PREVIOUS, Strided, parts_of_put, put
from stridewise.passes.kernels.scatter import ScatterOp
from stridewise.passes.transforms.base import Compilation, Pass
from stridewise.passes.transforms.lower_moves import changed_operand

# This marks an op that writes to an argument. No launch may be moved past one.
UPDATE = "stridewise.update"


class UpdateInPlace(Pass):
    """Ties each new value to its argument, and writes only what changed where that is safe.

    Up to here the graph is functional: an update is a copy of the argument, and then ops that
    change the copy. The copy goes if nothing reads the old value afterwards. Otherwise the whole
    new value is copied back at the end. No write takes place once a run-time check has failed.
    """

    def apply(self, module: ir.Operation, compilation: Compilation) -> None:
        if not (compilation.updates and (graph := graph_of(module))):
            return
        end, arguments = torch_ir.terminator_of(graph), torch_ir.body_of(graph).arguments
        failed = end.operands[len(end.operands) - 1] if checks_in(module) else None
        first = len(end.operands) - len(compilation.updates) - (failed is not None)
        updates = [
            _Update(arguments[number], end, at, failed)
            for at, number in enumerate(compilation.updates, first)
        ]
        # All ops move before any is tied, while any order of them is still valid.
        for update in updates:
            update.postpone()
        ready = [update.follow_checks() for update in updates]
        safe = [is_ready and update.is_safe() for update, is_ready in zip(updates, ready)]
        for update, is_safe in zip(updates, safe):
            if is_safe:
                update.tie()
            else:
                update.copy_back()


def _readers(value: ir.Value) -> list[ir.Operation]:
    """Return the ops that read a tensor's memory, through any views, once for each use."""
    found = []
    for user in (use.owner.operation for use in value.uses):
        found += _readers(user.result) if name_of(user) == "aten.view" else [user]
    return found


class _Update:
    """One argument, and the result at position `at` of `end` that holds its new value."""

    def __init__(self, old: ir.Value, end: ir.Operation, at: int, failed: ir.Value | None) -> None:
        self._old, self._end, self._at, self._failed = old, end, at, failed
        # The map that makes a new tensor, and then the ops that change that in place.
        self._chain: list[ir.Operation] = []
        value = end.operands[at]
        while op := torch_ir.producer(without_views(value), MapOp.name, ScatterOp.name):
            self._chain.insert(0, op)
            if (base := changed_operand(op)) is None:
                break
            value = op.operands[base]
        else:
            self._chain = []
        source = MapOp.read(self._chain[0]).formula.stored if self._chain else None
        self._is_copy = source is not None and without_views(source) == old
        self._writers = self._chain[self._is_copy :]

    def postpone(self) -> None:
        """Move a lone map that only the return reads to the end, behind the old value's readers."""
        if len(self._chain) == 1 and _readers(self._chain[0].result) == [self._end]:
            for op in torch_ir.needed_after([self._end.operands[self._at]], self._chain[0]):
                op.move_before(self._end)

    def follow_checks(self) -> bool:
        """Move the checks before the first write, and return False if they depend on that."""
        if self._failed is None or not self._writers:
            return True
        return torch_ir.hoist([self._failed], self._writers[0])

    def is_safe(self) -> bool:
        """Return whether the ops that make the new value can write to the argument itself."""
        if not self._chain or _readers(self._chain[-1].result).count(self._end) > 1:
            return False
        if not self._writers:
            return True
        others = [op for op in _readers(self._old) if op != self._chain[0]]
        are_done = all(op.is_before_in_block(self._writers[0]) for op in others)
        return are_done and (self._is_copy or self._over_the_old() is not None)

    def _over_the_old(self) -> Formula | None:
        """Return the first map's formula for writing in place, or None if it reads other places."""
        formula, changes = MapOp.read(self._chain[0]).formula, {}
        for leaf in (t for t in walk([formula.term]) if t.op in ("operand", "fetch")):
            tensor, steps = formula.reads[leaf.number]
            if without_views(tensor) == self._old:
                if leaf.op == "fetch" or steps != Strided.dense(formula.shape):
                    return None
                changes[leaf] = Term(PREVIOUS, leaf.dtype)
        return replace(formula, term=substituted([formula.term], changes)[0])

    def tie(self) -> None:
        """Make the chain of ops start from the argument."""
        origin, *others = self._chain
        with torch_ir.before(origin):
            start = torch_ir.view(self._old, shape_of(origin.result))
            if not self._is_copy and (formula := self._over_the_old()):
                start = self._write(formula, Read(start, Strided.dense(formula.shape)))
        torch_ir.replace(origin, start)
        for op in others:
            with torch_ir.before(op):
                if name_of(op) == MapOp.name:
                    own = MapOp.read(op)
                    assert own.target
                    torch_ir.replace(
                        op, self._write(own.formula, Read(own.operands[-1], own.target))
                    )
                    continue
                op.attributes[UPDATE] = ir.UnitAttr.get()
                if self._failed is not None:
                    rows = Formula.of(op.operands[1])
                    rows, passed = self._with_checks(rows)
                    op.operands[1] = replace(rows, term=where(passed, rows.term, -1)).emit()

    def copy_back(self) -> None:
        """Copy the whole new value into the argument, after everything else."""
        with torch_ir.before(self._end):
            new = Formula.of(self._end.operands[self._at])
            self._end.operands[self._at] = self._write(
                new, Read(self._old, Strided.dense(new.shape))
            )

    def _write(self, formula: Formula, into: Read) -> ir.Value:
        if self._failed is not None:
            formula, passed = self._with_checks(formula)
            value, shift, unit = parts_of_put(formula.term)
            shift = where(passed, constant(0, I32) if shift is None else shift, -1)
            formula = replace(formula, term=put(value, shift, unit))
        written = formula.emit(into)
        written.owner.attributes[UPDATE] = ir.UnitAttr.get()
        return written

    def _with_checks(self, formula: Formula) -> tuple[Formula, Term]:
        """Return a formula that also reads the status word, and the term for "no check failed"."""
        status = Read(self._failed, Strided(0, (0,) * len(formula.shape)))
        passed = operand(len(formula.reads), I32).eq(0)
        return replace(formula, reads=(*formula.reads, status)), passed
