"""Scatters on a GPU, in a deterministic order and with no atomics.

Unless an owner has few updates, they are sorted by their rows, stably. The updates of one row then
form a *segment*, and the thread at a segment's head applies them all. So that a popular row is not
left to one thread, the sorted updates are cut into chunks: a launch before combines the part of
each chunk that continues a segment.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from iree.compiler import ir
from iree.compiler.dialects import arith

from stridewise.core.artifact import Dispatch
from stridewise.core.dtypes import I32
from stridewise.core.sizes import at_most, ends
from stridewise.core.spec import dense
from stridewise.core.targets import GpuTarget
from stridewise.passes.ir.builder import Buffer, Value
from stridewise.passes.ir.index import Condition, Index, ceil_div, unflatten
from stridewise.passes.ir.launch import KernelLibrary, Launch, Loops
from stridewise.passes.kernels.scatter import Scatter, ScatterGenerator
from stridewise.passes.targets.gpu.builder import GpuBuilder, require_short_loops, thread_for_each
from stridewise.passes.targets.gpu.sorting import MergeSort

_FEW_UPDATES, _CHUNK = 64, 256


class GpuScatters(ScatterGenerator[GpuTarget]):
    """Generates scatters in which each element of the result is written by one thread."""

    def loops(self, problem: Scatter) -> Loops:
        """Return the kernel for few updates, which a thread takes in order for one column."""
        width = problem.width

        def emit(b: GpuBuilder, thread: Index, rows: Buffer, updates: Buffer, base: Buffer) -> None:
            owner, column = unflatten(thread, (problem.owners, width))
            for number, row in problem.turns(b, owner, rows):
                problem.put(b, updates, number * width + column, base, row * width + column)

        specs = problem.base, problem.updates
        return thread_for_each(self.target, problem.owners * width, specs, (), emit)

    def lower(
        self, library: KernelLibrary, problem: Scatter, _: None, operands: Sequence[ir.Value]
    ) -> list[ir.Value]:
        (base, rows, updates), turns = operands, problem.grid[1]
        if at_most(turns, _FEW_UPDATES):
            return super().lower(library, problem, None, operands)
        require_short_loops(library, _CHUNK + turns // _CHUNK, "a scatter")
        given = [*MergeSort(problem.rows, problem.grid, turns, True).lower(library, rows), updates]
        order = (problem.owners, turns)
        specs = [
            dense("rows", order, problem.rows.dtype),
            dense("places", order, I32),
            problem.updates,
        ]

        def launch(dispatch: Dispatch, count: int, emit: Callable[..., None]) -> Launch:
            def body(b: GpuBuilder, thread: Index, *buffers: Buffer) -> None:
                owner, at, column = unflatten(thread, (problem.owners, count, problem.width))
                emit(_Segments(b, problem, buffers[:3], owner, column), at, *buffers[3:])

            threads, tensors = problem.owners * count * problem.width, dispatch.operands
            return Launch(
                problem, dispatch, thread_for_each(self.target, threads, tensors, (), body)
            )

        if problem.combining and not at_most(turns, _CHUNK):
            chunks = ceil_div(turns, _CHUNK)
            specs.append(
                dense("chunks", (problem.owners, chunks, problem.width), problem.base.dtype)
            )
            name = problem.dispatch.name.replace("scatter", "scatter_chunks")
            dispatch = Dispatch(
                name, "copy", flops=0, bytes=specs[-1].nbytes, operands=tuple(specs)
            )
            given += library.launch(launch(dispatch, chunks, _Segments.continue_into), given)
        dispatch = replace(problem.dispatch, operands=(*specs, problem.base))
        return library.launch(launch(dispatch, turns, _Segments.apply), [*given, base])


class _Segments:
    """One column of one owner's sorted updates."""

    def __init__(
        self,
        b: GpuBuilder,
        problem: Scatter,
        buffers: Sequence[Buffer],
        owner: Index,
        column: Index,
    ) -> None:
        self._b, self._problem, self._owner, self._column = b, problem, owner, column
        (self._rows, self._places, self._updates), self._turns = buffers, problem.grid[1]

    def continue_into(self, chunk: Index, partials: Buffer) -> None:
        """Combine a chunk's first updates, if they belong to a segment that began before it."""
        b, first = self._b, chunk * _CHUNK
        with b.when(b.negated(self._is_head(first))):
            end = b.min(first + _CHUNK, self._turns)
            total = self._combined(self._update(first), first, first + 1, end, 1, self._update)
            b.store(total, partials, self._partial(first))

    def apply(self, at: Index, *buffers: Buffer) -> None:
        """Write a row, if this is the update that has to: its first, or to overwrite, its last."""
        b, problem, (*partials, base) = self._b, self._problem, buffers
        row = self._row(at)
        is_wanted = arith.cmpi(arith.CmpIPredicate.sge, row, b.splat(row.type, 0))
        is_last = b.any(b.less(self._turns - 2, at), b.negated(self._continues(at + 1, at)))
        with b.when(b.all(is_wanted, self._is_head(at) if problem.combining else is_last)):
            to = (
                b.from_integer(row, problem.base.elements // problem.width) * problem.width
                + self._column
            )
            if not problem.combining:
                b.store(self._update(at), base, to)
                return
            end = (at // _CHUNK + 1) * _CHUNK
            total = self._combined(
                b.load(base, to), at, at, b.min(end, self._turns), 1, self._update
            )
            for buffer in partials:
                total = self._combined(
                    total,
                    at,
                    end,
                    self._turns,
                    _CHUNK,
                    lambda n, own=buffer: b.load(own, self._partial(n)),
                )
            b.store(total, base, to)

    def _combined(
        self,
        start: Value,
        head: Index,
        first: Index,
        end: Index,
        step: int,
        read: Callable[..., Value],
    ) -> Value:
        """Combine `start` with what `read` gives at each step, for as long as the segment lasts."""
        b, held = self._b, {"total": start, "at": Value(self._b.value(first))}

        def at() -> Index:
            return b.variable(held["at"], 0, ends(self._turns)[1] + _CHUNK)

        with b.repeating(lambda: b.all(b.less(at(), end), self._continues(at(), head)), held):
            held["total"] = self._problem.combined(b, held["total"], read(at()))
            held["at"] = Value(b.value(at() + step))
        return held["total"]

    def _row(self, at: Index) -> Value:
        b = self._b
        return b.load(self._rows, self._owner * self._turns + b.clamp(at, 0, self._turns - 1))

    def _continues(self, at: Index, other: Index) -> Condition:
        return arith.cmpi(arith.CmpIPredicate.eq, self._row(at), self._row(other))

    def _is_head(self, at: Index) -> Condition:
        return self._b.any(self._b.less(at, 1), self._b.negated(self._continues(at, at - 1)))

    def _update(self, at: Index) -> Value:
        b, (_, turns, inner), owner = self._b, self._problem.grid, self._owner
        turn = b.load_index(self._places, owner * turns + at)
        number = (owner // inner * turns + turn) * inner + owner % inner
        return b.load(self._updates, number * self._problem.width + self._column)

    def _partial(self, at: Index) -> Index:
        chunk = self._owner * ceil_div(self._turns, _CHUNK) + at // _CHUNK
        return chunk * self._problem.width + self._column
