"""Sorting and top-k on a GPU: a stable merge sort, with no atomics and no shared memory.

The first launch sorts short *runs*, in which each element counts those that come before it. Each
further launch merges pairs of runs. A thread finds by bisection where its few results begin in both
runs (the merge path), and then merges them in order. For top-k a run keeps only its best k.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import arith

from stridewise.core.artifact import Dispatch
from stridewise.core.dtypes import I32, signed
from stridewise.core.sizes import dimensions, ends, is_static, largest, smallest, typical
from stridewise.core.spec import TensorSpec, dense
from stridewise.core.targets import GpuTarget
from stridewise.passes.ir.builder import Buffer, Value
from stridewise.passes.ir.index import Condition, Index, ceil_div, unflatten
from stridewise.passes.ir.launch import KernelLibrary, Launch
from stridewise.passes.ir.terms import operand
from stridewise.passes.ir.torch_ir import element_type
from stridewise.passes.kernels.generator import Generator
from stridewise.passes.kernels.topk import TopK, sort_key
from stridewise.passes.targets.gpu.builder import GpuBuilder, require_short_loops, thread_for_each

# The elements in a first run, and the results of one thread in a merge.
_FIRST_RUN, _MERGED_EACH = 32, 8
# A dynamic length gets this many more merges than its example needs. Beyond, first runs grow.
_SPARE_MERGES = 4


class _Runs(NamedTuple):
    """Sorted runs, which stand for `span` elements each and keep the first `kept` of them."""

    number: int
    span: int
    kept: int


@dataclass(frozen=True)
class MergeSort:
    """A sort of `values`, as (outer, length, inner), along its middle axis. It keeps `count`."""

    values: TensorSpec
    grid: tuple[int, ...]
    count: int
    descending: bool

    @property
    def rows(self) -> int:
        """The number of sequences that are sorted."""
        return self.grid[0] * self.grid[2]

    def lower(
        self, library: KernelLibrary, values: ir.Value, result: TensorSpec | None = None
    ) -> list[ir.Value]:
        """Emit the launches, and return each row's keys and places in order, or else `result`."""
        length = self.grid[1]
        merges = (ceil_div(typical(length), _FIRST_RUN) - 1).bit_length()
        span = _FIRST_RUN
        if not is_static(length):
            span = largest(ceil_div(length, 2 ** (merges := merges + _SPARE_MERGES)), 1)
        require_short_loops(library, span, "a sort that has so outgrown its example")
        tensors, specs, before = [values], [self.values], None
        for level in range(merges + 1):
            width = span * 2**level
            runs = _Runs(ceil_div(length, width), width, smallest(width, self.count))
            if is_last := level == merges:
                runs = _Runs(1, width, self.count)
            written = [result] if result and is_last else self._specs(runs)
            tensors = library.launch(self._launch(library, before, runs, specs, written), tensors)
            specs, before = written, runs
        return tensors

    def _specs(self, runs: _Runs) -> list[TensorSpec]:
        kinds = {"keys": signed(self.values.dtype.bits), "places": I32}
        return [
            dense(name, (self.rows, runs.number, runs.kept), kind) for name, kind in kinds.items()
        ]

    def _launch(
        self,
        library: KernelLibrary,
        before: _Runs | None,
        runs: _Runs,
        read: Sequence[TensorSpec],
        written: Sequence[TensorSpec],
    ) -> Launch:
        assert isinstance(library.target, GpuTarget)
        grid = (self.rows, runs.number, ceil_div(runs.kept, _MERGED_EACH)) if before else self.grid

        def emit(b: GpuBuilder, thread: Index, *buffers: Buffer) -> None:
            given, made, place = buffers[: len(read)], buffers[len(read) :], unflatten(thread, grid)
            if before:
                self._merge(b, place, before, runs, given, made)
            else:
                self._count(b, place, runs, given[0], made)

        specs = *read, *written
        name = f"{'merge' if before else 'sort'}_{dimensions((self.rows, runs.number, runs.kept))}"
        dispatch = Dispatch.over(name, "compute", specs, written=len(written))
        body = thread_for_each(library.target, math.prod(grid), specs, (), emit)
        return Launch((self, runs), dispatch, body)

    def _count(
        self,
        b: GpuBuilder,
        place: Sequence[Index],
        runs: _Runs,
        values: Buffer,
        made: Sequence[Buffer],
    ) -> None:
        """Put one element in its place in its run."""
        (outer, at, inner), (_, length, pitch), given = place, self.grid, operand(0, values.dtype)

        def key_at(position: Index) -> Value:
            value = b.load(values, (outer * length + position) * pitch + inner)
            return b.evaluate([sort_key(given, self.descending)], {given: value})[0]

        own, first, rank = key_at(at), at // runs.span * runs.span, {0: Value(b.value(0))}
        for other in b.loop(first, b.min(first + runs.span, length), rank):
            key = key_at(other)
            is_ahead = arith.select(
                b.less(other, at), _at_least(key, own), b.negated(_at_least(own, key))
            )
            rank[0] = Value(b.value(_index(b, rank[0], length) + b.choose(is_ahead, 1, 0)))
        with b.when(b.less(found := _index(b, rank[0], length), runs.kept)):
            run = (outer * pitch + inner) * runs.number + at // runs.span
            _store(b, made, run * runs.kept + found, own, b.to_integer(at, element_type(I32)))

    def _merge(
        self,
        b: GpuBuilder,
        place: Sequence[Index],
        before: _Runs,
        runs: _Runs,
        given: Sequence[Buffer],
        made: Sequence[Buffer],
    ) -> None:
        """Write one thread's part of the merge of two runs. Of equal keys, the left run's lead."""
        (row, pair, part), (keys, places), length = place, given, self.grid[1]
        halves = 2 * pair, 2 * pair + 1
        left, right = (b.clamp(length - half * before.span, 0, before.kept) for half in halves)
        first, last = (
            (row * before.number + 2 * pair) * before.kept,
            self.rows * before.number * before.kept - 1,
        )
        start = b.min(part * _MERGED_EACH, left + right)

        def key_at(at: Index) -> Value:
            return b.load(keys, b.clamp(at, 0, last))

        # How many of the results before this thread's come from the left run.
        found = {
            "low": Value(b.value(b.max(start - right, 0))),
            "high": Value(b.value(b.min(start, left))),
        }

        def is_open() -> Condition:
            return b.less(*(_index(b, each, length) for each in found.values()))

        with b.repeating(is_open, found):
            low, high = (_index(b, each, length) for each in found.values())
            middle = (low + high) // 2
            leads = _at_least(
                key_at(first + middle), key_at(first + before.kept + start - 1 - middle)
            )
            found["low"] = Value(b.value(b.choose(leads, middle + 1, low)))
            found["high"] = Value(b.value(b.choose(leads, high, middle)))
        taken = {0: found["low"]}
        for number in b.loop(
            start, b.min(b.min(start + _MERGED_EACH, left + right), runs.kept), taken
        ):
            i = _index(b, taken[0], length)
            heads = first + i, first + before.kept + number - i
            own, other = map(key_at, heads)
            leads = b.all(
                b.less(i, left), b.any(b.less(right - 1, number - i), _at_least(own, other))
            )
            origin = b.load(places, b.choose(leads, *heads))
            to = (row * runs.number + pair) * runs.kept + number
            _store(b, made, to, b.select(leads, own, other), origin)
            taken[0] = Value(b.value(i + b.choose(leads, 1, 0)))


def _index(b: GpuBuilder, value: Value, most: int) -> Index:
    return b.variable(value, 0, max(ends(most)[1], 1))


def _at_least(a: Value, b: Value) -> ir.Value:
    return arith.cmpi(arith.CmpIPredicate.sge, a, b)


def _store(b: GpuBuilder, made: Sequence[Buffer], at: Index, key: Value, place: Value) -> None:
    """Store a key and its place: in a tensor each, or side by side in `TopK.result`."""
    for number, value in enumerate((key, place)):
        if len(made) == 2:
            b.store(value, made[number], at)
        else:
            kind = element_type(made[0].dtype)
            wide = value if value.type == kind else Value(arith.extsi(kind, value))
            b.store(wide, made[0], 2 * at + number)


class GpuTopK(Generator[TopK, GpuTarget]):
    """Generates sorts and top-k."""

    family = TopK

    def lower(
        self, library: KernelLibrary, problem: TopK, _: None, operands: Sequence[ir.Value]
    ) -> list[ir.Value]:
        sort = MergeSort(problem.rows, (*problem.rows.shape, 1), problem.count, problem.descending)
        return sort.lower(library, operands[0], problem.result)
