"""Lower view ops, pads and concatenations to addressing in maps, and fuse the maps."""

import math
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from iree.compiler import ir

from stridewise.core.dtypes import DType
from stridewise.core.sizes import common_factor, largest, smallest
from stridewise.passes.ir import torch_ir
from stridewise.passes.ir.terms import clamped_index, constant, index_type, operand, walk
from stridewise.passes.ir.torch_ir import name_of, shape_of
from stridewise.passes.kernels.maps.op import Formula, MapOp, Read
from stridewise.passes.kernels.maps.problem import Strided, put, work_in
from stridewise.passes.kernels.op import KERNEL_OPS
from stridewise.passes.kernels.scatter import ScatterOp
from stridewise.passes.transforms import view_ops
from stridewise.passes.transforms.base import Compilation, Pass

_CAT, _PAD = "aten.cat", "aten.constant_pad_nd"
_PUTS = {"aten.slice_scatter": view_ops.sliced, "aten.select_scatter": view_ops.selected}
_WRITING = _CAT, _PAD, *_PUTS, view_ops.PUT_SLICE
_LOWERED = {MapOp.name, *_WRITING, *view_ops.VIEWS, *view_ops.RESHAPES}
_ASSERTION = "aten._assert_tensor_metadata"
# CUDA and HIP bind at most 16 tensors to a kernel.
_MOST_TENSORS, _MOST_TERMS = 12, 600
# Up to this many operations cost less than storing their result and reading it again.
_LIGHT_WORK = 3


class LowerMoves(Pass):
    """Keeps each value as a lazy `Formula`, and emits a map only where one has to be stored.

    A tensor is stored only if another kind of kernel reads it, or if several would each compute it.
    """

    @property
    def lowers(self) -> Collection[str]:
        return *_LOWERED, _ASSERTION

    def apply(self, module: ir.Operation, compilation: Compilation) -> None:
        for op in torch_ir.find(module, _ASSERTION):
            op.erase()
        torch_ir.erase_dead_ops(module)
        computed = torch_ir.depending_on_arguments(module)
        for function in torch_ir.functions(module):
            ops = [op.operation for op in torch_ir.body_of(function)]
            _Lowering(ops, computed).run(copies_results=compilation.has_phases)


def _arguments(op: ir.Operation) -> list[Any] | None:
    """Return the arguments of an op that this pass lowers, or None for any other op."""
    name = name_of(op)
    if name in _LOWERED:
        with suppress(torch_ir.NotConstantError):
            given = op.operands[:1] if name in view_ops.RESHAPES else op.operands
            arguments = list(map(torch_ir.tensor_or_constant, given))
            in_place = "in_place" in op.attributes
            return arguments if torch_ir.is_tensor(op.result) and not in_place else None
    return None


def changed_operand(op: ir.Operation) -> int | None:
    """Return the position of the operand that an op updates in place, or None."""
    if name_of(op) == ScatterOp.name:
        return 0
    return len(op.operands) - 1 if "in_place" in op.attributes else None


def _makes_its_result(op: ir.Operation) -> bool:
    return name_of(op) in KERNEL_OPS or any(map(torch_ir.is_unwritten, op.results))


def _fits(formula: Formula) -> bool:
    return len(formula.tensors) <= _MOST_TENSORS and len(walk([formula.term])) <= _MOST_TERMS


def _readers(value: ir.Value) -> Iterator[tuple[ir.Operation, int]]:
    for use in value.uses:
        user = use.owner.operation
        is_list = name_of(user) == torch_ir.LIST
        yield from _readers(user.result) if is_list else [(user, use.operand_number)]


class _Lowering:
    def __init__(self, ops: list[ir.Operation], computed: set[ir.Value]) -> None:
        self._ops, self._computed = ops, computed
        # Ops are keyed by their results, since an op's hash changes with its operands.
        self._arguments = {op.result: given for op in ops if (given := _arguments(op)) is not None}
        self._readers = {value: list(_readers(value)) for value in self._arguments}
        self._formulas: dict[ir.Value, Formula] = {}
        # A private tensor has no other reader, and may therefore be updated in place.
        made = (op for op in ops if not self._is_lowered(op) and _makes_its_result(op))
        self._private = {v for op in made for v in op.results if len(list(_readers(v))) == 1}
        # The formula of each tensor that was stored only because a view merged the formula's axes.
        self._finer: dict[ir.Value | None, Formula] = {}
        # Each value's home is the value in whose kernel it would be computed.
        self._homes: dict[ir.Value, ir.Value] = {}
        for value in reversed(self._arguments):
            homes = {self._home_of(user, value) for user, _ in self._readers[value]}
            self._homes[value] = homes.pop() if len(homes) == 1 else value

    def _is_lowered(self, op: ir.Operation) -> bool:
        return len(op.results) == 1 and op.result in self._arguments

    def _home_of(self, user: ir.Operation, value: ir.Value) -> ir.Value:
        is_formula = self._is_lowered(user) and name_of(user) not in _WRITING
        return self._homes[user.result] if is_formula else next(iter(user.results), value)

    def run(self, copies_results: bool) -> None:
        for op in self._ops:
            with torch_ir.before(op):
                if self._is_lowered(op):
                    self._lower(op, op.result)
                elif (base := changed_operand(op)) is not None:
                    op.operands[base] = self._own_copy(op.operands[base])
                elif op.name == "func.return":
                    self._return_copies(op, copies_results)

    def _lower(self, op: ir.Operation, result: ir.Value) -> None:
        shape, dtype = torch_ir.type_of(result)
        if 0 in shape:
            formula = Formula(shape, constant(0, dtype))
        else:
            formula = self._reshaped(self._formula(op, *self._arguments[result]), shape)
        readers = self._readers[result]
        whole = [(user, at) for user, at in readers if not self._takes_formula(user, at)]
        if whole or self._is_worth_storing(op, formula):
            is_new = formula.stored is None
            result.replace_all_uses_with(stored := self._stored(formula))
            if is_new or formula.stored in self._private:
                self._private.add(stored)
            if len(readers) > 1:
                self._private.difference_update(formula.tensors)
            formula = self._formulas[stored] = Formula.of(stored)
        self._formulas[result] = formula
        if len(readers) > 1:
            self._private.difference_update(formula.tensors)

    def _takes_formula(self, user: ir.Operation, at: int) -> bool:
        return self._is_lowered(user) or at == changed_operand(user)

    def _is_worth_storing(self, op: ir.Operation, formula: Formula) -> bool:
        work, tensors = len(work_in(formula.term)), formula.tensors
        if op.result not in self._computed and tensors and (work or name_of(op) == "aten.permute"):
            # A constant that is stored is computed once, at load.
            return any(v in self._computed for u, _ in self._readers[op.result] for v in u.results)
        shared = self._homes[op.result] == op.result
        return shared and bool(work) and (work > _LIGHT_WORK or len(tensors) > 1)

    def _formula(self, op: ir.Operation, *given: Any) -> Formula:
        name, (shape, dtype) = name_of(op), torch_ir.type_of(op.result)
        if name == MapOp.name:
            return self._refined(self._fused(MapOp.read(op).formula))
        if name in view_ops.RESHAPES:
            return self._find(given[0])
        if name in view_ops.VIEWS:
            repeats = name in ("aten.expand", "aten.repeat", "aten.unfold")
            source = self._for(given[0], shape) if repeats else self._find(given[0])
            return view_ops.VIEWS[name](op, source, shape, *given[1:])
        if name == _PAD and not any(n != 0 for sides in torch_ir.pad_sides(op) for n in sides):
            return self._find(given[0])
        if name == _CAT:
            parts = [self._as(each, dtype) for each in given[0]]
            if len(parts) == 1:
                return parts[0]
            if rolled := view_ops.rolled(parts, shape, given[1]):
                return rolled
            if halves := view_ops.interleaved(parts, given[1]):
                return halves
        if name in _PUTS:
            base, part = self._own_copy(given[0]), self._as(given[1], dtype)
            place = _PUTS[name](op, Formula.of(base), part.shape, *given[2:])
            part, steps = self._unstored(part, place.reads[0].strided)
            made = part.emit(Read(base, steps))
        elif name == view_ops.PUT_SLICE:
            made = self._put_slice(*given)
        else:
            made = self._concatenated(op, *given) if name == _CAT else self._padded(op, *given)
        self._private.add(made)
        return Formula.of(made)

    def _put_slice(self, base: ir.Value, part: ir.Value, index: ir.Value, axis: int) -> ir.Value:
        """Emit a map that writes `part` at a place along `axis` which is known only at run time."""
        shape, whole = shape_of(base), Strided.dense(shape_of(base))
        values, steps = self._unstored(self._find(part), whole.within(shape_of(part)))
        unit, kind, rank = whole.strides[axis], index_type(math.prod(shape)), len(values.shape)

        def putting(place: Formula) -> Formula:
            place = place.viewed(values.shape, lambda s: Strided(s.offset, (0,) * rank))
            row = clamped_index(operand(1, place.term.dtype), shape[axis], wraps=True).to(kind)
            term = put(operand(0, values.term.dtype), row * unit, common_factor(unit))
            return Formula(values.shape, term).with_parts({0: values, 1: place})

        if not _fits(formula := putting(self._find(index))):
            formula = putting(Formula.of(self._store(index)))
        return formula.emit(Read(self._own_copy(base), steps))

    def _unstored(self, part: Formula, place: Strided) -> tuple[Formula, Strided]:
        """Return a part and its place on a finer grid, if it was stored only to leave that."""
        finer = self._finer.get(part.stored) if part.stored in self._private else None
        steps = finer and place.within(part.shape).reshaped(part.shape, finer.shape)
        return (finer, steps) if finer and steps else (part, place)

    def _concatenated(self, op: ir.Operation, parts: list[ir.Value], axis: int) -> ir.Value:
        """Emit a map for each part that writes it into its place in the result.

        torch promotes the parts, and passes over an empty one of any rank.
        """
        kind, first = torch_ir.type_of(op.result), 0
        whole = torch_ir.unwritten(kind)
        for part in (self._as(each, kind.dtype) for each in parts if 0 not in shape_of(each)):
            place = view_ops.narrowed(Strided.dense(kind.shape), axis, first).within(part.shape)
            whole, first = part.emit(Read(whole, place)), first + part.shape[axis]
        return whole

    def _padded(self, op: ir.Operation, x: ir.Value, _: object, number: float) -> ir.Value:
        """Emit maps that fill the borders and copy `x` between them. Negative amounts crop."""
        (shape, dtype), inner = torch_ir.type_of(op.result), self._find(x)
        filling, place = Formula(shape, constant(number, dtype)), Strided.dense(shape)
        if 0 in inner.shape:
            return filling.emit()
        whole, sides = torch_ir.unwritten(torch_ir.type_of(op.result)), torch_ir.pad_sides(op)
        for axis, (before, after) in enumerate(sides):
            kept = list(inner.shape)
            kept[axis] += smallest(before, 0) + smallest(after, 0)
            cut, before = largest(-before, 0), largest(before, 0)
            inner = inner.viewed(kept, partial(view_ops.narrowed, axis=axis, first=cut))
            for first, count in (0, before), (before + kept[axis], largest(after, 0)):
                border = replace(filling, shape=(*kept[:axis], count, *shape[axis + 1 :]))
                whole = border.emit(Read(whole, view_ops.narrowed(place, axis, first)))
            place = view_ops.narrowed(place, axis, before)
        return inner.emit(Read(whole, place))

    def _fused(self, formula: Formula) -> Formula:
        """Inline each operand that is read element for element, as far as the size limits allow."""
        fetched = {term.number for term in walk([formula.term]) if term.op == "fetch"}
        rank, reads, parts = len(formula.shape), list(formula.reads), dict[int, Formula]()
        for number, (tensor, steps) in enumerate(reads):
            if tensor is None:
                continue
            if number not in fetched and steps == Strided.dense(shape_of(tensor)).broadcast(rank):
                parts[number] = self._for(tensor, formula.shape).expanded(formula.shape)
            else:
                reads[number] = Read(self._store(tensor), steps)
        while True:
            fused = replace(formula, reads=tuple(reads)).with_parts(parts)
            if _fits(fused) or not parts:
                return fused
            del parts[number := max(parts, key=lambda n: len(walk([parts[n].term])))]
            reads[number] = Read(self._store(reads[number].tensor), reads[number].strided)

    def _refined(self, formula: Formula) -> Formula:
        """Move a formula to an operand's finer grid, if that lets it inline the operand.

        An example is the residual sum that follows a reversed window partition.
        """
        dense = Strided.dense(formula.shape)
        fetched = {term.number for term in walk([formula.term]) if term.op == "fetch"}
        for number, (tensor, steps) in enumerate(formula.reads):
            part = self._finer.get(tensor) if tensor in self._private else None
            if not part or number in fetched or steps != dense:
                continue
            alike = math.prod(part.shape) == math.prod(formula.shape)
            finer = formula.reshaped(part.shape) if alike else None
            if finer and _fits(finer := finer.with_parts({number: part})):
                return finer
        return formula

    def _find(self, value: ir.Value) -> Formula:
        return self._formulas.get(value) or Formula.of(value)

    def _as(self, value: ir.Value, dtype: DType) -> Formula:
        return replace(formula := self._find(value), term=formula.term.to(dtype))

    def _for(self, value: ir.Value, shape: tuple[int, ...]) -> Formula:
        """Return a value's formula for a reader of this shape, which may repeat each element.

        The value is stored first if computing it again each time would cost too much.
        """
        formula = self._find(value)
        allowed = 0 if value not in self._computed and formula.tensors else _LIGHT_WORK
        if math.prod(formula.shape) != math.prod(shape) and len(work_in(formula.term)) > allowed:
            self._store(value)
        return self._find(value)

    def _reshaped(self, formula: Formula, shape: tuple[int, ...]) -> Formula:
        if formula.shape == shape:
            return formula
        if not (reshaped := formula.reshaped(shape)):
            self._finer[stored := formula.emit()] = formula
            self._private.add(stored)
            reshaped = Formula.of(stored).reshaped(shape)
        assert reshaped
        return reshaped

    def _stored(self, formula: Formula) -> ir.Value:
        stored = formula.stored
        return formula.emit() if stored is None else torch_ir.view(stored, formula.shape)

    def _store(self, value: ir.Value) -> ir.Value:
        self._formulas[value] = Formula.of(stored := self._stored(self._find(value)))
        return stored

    def _own_copy(self, value: ir.Value) -> ir.Value:
        formula = self._find(value)
        return self._stored(formula) if formula.stored in self._private else formula.emit()

    def _return_copies(self, end: ir.Operation, always: bool) -> None:
        """Copy any result that is an argument, a weight or a repeat: each needs its own buffer.

        With phases all are copied, since only the arena lasts from one phase to the next.
        """
        taken: set[ir.Value] = set()
        # New values of state come last, and are the ones that gain most from keeping their buffers.
        for position, value in reversed(list(enumerate(end.operands))):
            if torch_ir.is_tensor(value):
                root = torch_ir.without_views(value)
                given = isinstance(root.owner, ir.Block)
                if always or given or root in taken or torch_ir.producer(root, *torch_ir.FROZEN):
                    end.operands[position] = Formula.of(value).emit()
                taken.add(root)
