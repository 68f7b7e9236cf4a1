"""Top-k on the CPU, by a binary heap whose root is the worst of the elements chosen so far.

Most of a long row is worse than the root, and is skipped a vector at a time. A heapsort then puts
the chosen elements in order.
"""

from collections.abc import Sequence
from typing import NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import arith, vector

from stridewise.core.sizes import smallest
from stridewise.core.targets import CpuTarget
from stridewise.passes.ir.builder import Buffer, Value
from stridewise.passes.ir.index import UNBOUNDED, Index, bounds, ceil_div, share_of
from stridewise.passes.ir.launch import KernelLibrary, Launch
from stridewise.passes.ir.terms import operand
from stridewise.passes.kernels.generator import Generator
from stridewise.passes.kernels.topk import TopK, sort_key
from stridewise.passes.targets.cpu.builder import CpuBuilder, cpu_loops

_LEAST_FOR_A_WORKGROUP = 4096
_LESS, _EQUAL = arith.CmpIPredicate.slt, arith.CmpIPredicate.eq


class CpuTopK(Generator[TopK, CpuTarget]):
    """Generates CPU top-k kernels, in which each workgroup takes whole rows."""

    family = TopK

    def lower(
        self, library: KernelLibrary, problem: TopK, _: None, operands: Sequence[ir.Value]
    ) -> list[ir.Value]:
        rows = problem.rows.shape[0]
        worthwhile = ceil_div(problem.rows.elements, _LEAST_FOR_A_WORKGROUP)
        workgroups = smallest(rows, worthwhile, self.target.most_workgroups)

        def emit(b: CpuBuilder, values: Buffer, chosen: Buffer) -> None:
            for row in b.loop(*share_of(b.workgroup, workgroups, rows)):
                _HeapRow(b, problem, values, chosen, row).select()

        body = cpu_loops(self.target, workgroups, emit)
        return library.launch(Launch(problem, problem.dispatch, body), operands)


class _Entry(NamedTuple):
    key: Value
    position: Value

    def is_worse_than(self, other: "_Entry") -> ir.Value:
        tied = arith.cmpi(_EQUAL, self.key, other.key)
        later = arith.cmpi(_LESS, other.position, self.position)
        return arith.select(tied, later, arith.cmpi(_LESS, self.key, other.key))


class _HeapRow:
    """The selection from one row. Its heap lies in that row's part of the result."""

    def __init__(
        self, b: CpuBuilder, problem: TopK, values: Buffer, chosen: Buffer, row: Index
    ) -> None:
        self._b, self._problem, self._values, self._chosen = b, problem, values, chosen
        self._start, self._heap = row * problem.rows.shape[1], row * (2 * problem.count)
        self._wide = ir.IntegerType.get_signless(64)

    def select(self) -> None:
        """Build the heap from the first k elements, scan the rest of the row, and sort the heap."""
        b, count, length = self._b, self._problem.count, self._problem.rows.shape[1]
        for back in b.loop(count):
            self._sink(self._candidate(count - 1 - back), count - 1 - back, count)
        for start, lanes in b.pieces(b.max(length - count, 0), b.lanes):
            keys = self._keys(count + start, b.lanes, lanes)
            worst = self._entry(0).key
            worst = worst if keys.element == self._wide else arith.trunci(keys.element, worst)
            better = arith.cmpi(_LESS, vector.broadcast(keys.type, worst), keys)
            with b.when(vector.reduction(better.type.element_type, "or", better)):
                for at in b.loop(count + start, count + start + lanes):
                    with b.when(self._entry(0).is_worse_than(entry := self._candidate(at))):
                        self._sink(entry, 0, count)
        for done in b.loop(count - 1):
            last = self._entry(end := count - 1 - done)
            self._put(self._entry(0), end)
            self._sink(last, 0, end)

    def _keys(self, at: Index, lanes: int = 1, count: Index | None = None) -> Value:
        """Load values as integer keys, which are larger where the values are better."""
        given = operand(0, self._values.dtype)
        values = self._b.load(self._values, self._start + at, lanes, count)
        return self._b.evaluate([sort_key(given, self._problem.descending)], {given: values})[0]

    def _candidate(self, at: Index) -> _Entry:
        key = self._keys(at)
        key = key if key.type == self._wide else Value(arith.extsi(self._wide, key))
        return _Entry(key, self._b.to_integer(at, self._wide))

    def _entry(self, place: Index) -> _Entry:
        return _Entry(*(self._b.load(self._chosen, self._heap + 2 * place + n) for n in (0, 1)))

    def _put(self, entry: _Entry, place: Index) -> None:
        for n, part in enumerate(entry):
            self._b.store(part, self._chosen, self._heap + 2 * place + n)

    def _sink(self, entry: _Entry, place: Index, size: Index) -> None:
        """Sift `entry` down from `place` until no child is worse. A hole at `size` means done."""
        b = self._b
        holes = {"now": Value(b.value(place)), "last": Value(b.value(place))}
        for _ in b.loop(bounds(size)[1].bit_length() - 1, carried=holes):
            hole = b.variable(holes["now"], 0, UNBOUNDED)
            with b.when(b.less(left := 2 * hole + 1, size), holes):
                right = b.min(left + 1, size - 1)
                child = b.choose(self._entry(right).is_worse_than(self._entry(left)), right, left)
                holes["now"] = Value(b.value(size))
                with b.when((rising := self._entry(child)).is_worse_than(entry), holes):
                    self._put(rising, hole)
                    holes["now"] = holes["last"] = Value(b.value(child))
        self._put(entry, b.variable(holes["last"], 0, UNBOUNDED))
